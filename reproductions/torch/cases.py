"""Runs one reproduction, named after its clause: `python loader.py loader.no-short-epoch`.

It exits with 0 if the deviation shows. These scripts import torch, and nothing of trainconform.
"""

import contextlib
import sys
import tempfile


def error_of(action):
    try:
        action()
    except Exception as error:
        print(f"raised {error!r}")
        return error
    return None


def main(functions):
    reproduce = functions[sys.argv[1].partition(".")[2].replace("-", "_")]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shown = reproduce()
    print("reproduced" if shown else "not reproduced")
    sys.exit(0 if shown else 1)
