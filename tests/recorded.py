"""Records a few lines of Python that work in a folder."""

import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

from trainconform.audit.plan import AuditPlan
from trainconform.audit.record.command import CommandRunner
from trainconform.audit.runs import Placement, RunSpec

PRELUDE = """
import ctypes, mmap, os, sys
os.chdir(sys.argv[1])
libc = ctypes.CDLL(None)
def sync(path): os.fsync(os.open(path, os.O_RDONLY))
def put(path, data=b"x" * 100, flags=os.O_TRUNC):
    os.write(file := os.open(path, os.O_RDWR | os.O_CREAT | flags), data)
    return file
def exchange(one, other): assert libc.renameat2(-100, one.encode(), -100, other.encode(), 2) == 0
"""


def _run(folder, code, placement, fault):
    plan = AuditPlan([sys.executable, "-S", "-c", PRELUDE + code, "{out}"], ["none"])
    with closing(CommandRunner(plan, folder / "worker", 0, os.pipe()[0])) as runner:
        return runner.run(RunSpec({}, 60, placement, fault=fault))


def record(folder, code, placement=Placement.NEITHER, fault=None):
    # A runner ends every child of its process.
    with ProcessPoolExecutor(1) as pool:
        run = pool.submit(_run, folder, code, placement, fault).result()
    assert run.status == 0 or fault, run.output
    return run


def printed(run):
    return [json.loads(line) for line in run.output.splitlines()]
