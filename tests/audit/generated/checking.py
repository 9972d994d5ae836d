"""Holds the audit's verdicts, or those of real kills, against the oracle's."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from audit.generated.oracle import verdicts_of
from audit.generated.scripts import command_for
from auditing import run_audit

OTHER_FILESYSTEM = Path("/dev/shm")


def by_the_audit(recipe, folder, *options, has_flags=True):
    """Each clause's outcome, and what the audit said of it."""
    out, result = ("{out}", "final*") if has_flags else (folder / "out", None)
    done = run_audit(
        folder, [*command_for(recipe, folder), out], "--json", "report.json", *options, result=result
    )
    if not (folder / "report.json").exists():
        return dict.fromkeys(verdicts_of(recipe), (f"status {done.returncode}", done.stderr.strip()))
    results = json.loads((folder / "report.json").read_text())["results"]
    return {each["clause"].removeprefix("audit."): (each["outcome"], each["message"]) for each in results}


def has_other_filesystem(folder):
    return os.access(OTHER_FILESYSTEM, os.W_OK) and OTHER_FILESYSTEM.stat().st_dev != folder.stat().st_dev


def by_real_kills(recipe, folder):
    command = [sys.executable, "-I", "-S", Path(__file__).with_name("crashing.py")]
    # The checkpoints are the ones in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=OTHER_FILESYSTEM) as elsewhere:
        command += [command_for(recipe, folder)[-1], f"{elsewhere}/out"]
        found = subprocess.check_output(command, env=os.environ | {"TMPDIR": str(folder)}, timeout=600)
    return {clause: (outcome, "") for clause, outcome in json.loads(found).items()}


def mismatches(recipe, found):
    right = verdicts_of(recipe)
    return [
        f"{clause}: {outcome}, not {' or '.join(sorted(right[clause]))}. {' '.join(said.split())}"
        for clause, (outcome, said) in found.items()
        if outcome not in right[clause]
    ]
