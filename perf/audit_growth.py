"""Measure how a default audit's time, scratch space and memory grow with the checkpoint.

    python perf/audit_growth.py [MIB:FILES[:FAULT] ...]

The job is tests/audit/jobs/shards_job.py. Scratch is the most that the audit's files take at once, open ones
with no name included. Memory is the sum of the peaks of the audit's own processes, above that sum for a tiny
job. Both are sampled, and given in checkpoints. Linux only.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

MIB = 2**20
JOB = Path(__file__).parents[1] / "tests" / "audit" / "jobs" / "shards_job.py"


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float
    runs: int
    scratch: int
    memory: int
    violations: int


def bytes_under(folder: str) -> int:
    total = 0
    with suppress(OSError):
        for entry in os.scandir(folder):
            with suppress(OSError):
                is_folder = entry.is_dir(follow_symlinks=False)
                total += bytes_under(entry.path) if is_folder else entry.stat().st_blocks * 512
    return total


def nameless_bytes(process: psutil.Process) -> int:
    statuses = [path.stat() for path in Path(f"/proc/{process.pid}/fd").iterdir()]
    return sum({each.st_ino: each.st_size for each in statuses if not each.st_nlink}.values())


def high_water_mark(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", status))) * 1024


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(mib: str, files: str, fault: str = "") -> Cost:
    job = [
        sys.executable,
        JOB,
        "{out}",
        "--mib",
        mib,
        "--files",
        files,
        *(["--fault", fault] if fault else []),
    ]
    audit = [sys.executable, "-m", "trainconform", "audit", "--result", "final.npz", "--json", "report.json"]
    scratch, peaks, began, cpu = 0, {}, time.monotonic(), cpu_seconds()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as temporary:
        environment = os.environ | {"TMPDIR": temporary}
        main = psutil.Popen([*audit, "--", *job], cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        while main.poll() is None:
            with suppress(psutil.Error, OSError):
                own = [main, *main.children()]
                peaks |= {each.pid: max(high_water_mark(each), peaks.get(each.pid, 0)) for each in own}
                scratch = max(scratch, bytes_under(temporary) + sum(map(nameless_bytes, own)))
            time.sleep(0.03)
        report = json.loads(Path(folder, "report.json").read_text())
    runs = int(re.findall(r"(\d+) runs of the command", " ".join(report["backend"]["options"]))[0])
    violations = sum(each["outcome"] == "violation" for each in report["results"])
    return Cost(time.monotonic() - began, cpu_seconds() - cpu, runs, scratch, sum(peaks.values()), violations)


def main() -> None:
    parser = argparse.ArgumentParser(description="An audit's cost, by the size of the checkpoint.")
    parser.add_argument(
        "jobs", metavar="MIB:FILES[:FAULT]", nargs="*", default=["3:30", "3:300", "20:1", "200:1"]
    )
    jobs = parser.parse_args().jobs
    idle = measure("0.01", "1").memory
    print(f"{'job':<18}  runs       s   CPU s  scratch  memory   MiB  violations")
    for job in jobs:
        cost, size = measure(*job.split(":")), float(job.split(":")[0]) * MIB
        times, memory = f"{cost.seconds:>7.1f} {cost.cpu_seconds:>7.1f}", cost.memory - idle
        space = f"{cost.scratch / size:>8.1f} {memory / size:>7.1f} {memory / MIB:>5.0f}"
        print(f"{job:<18} {cost.runs:>5} {times} {space} {cost.violations:>11}", flush=True)


if __name__ == "__main__":
    main()
