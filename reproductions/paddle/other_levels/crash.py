"""PaddleSpeech 1.5.0's snapshots, killed, starved and damaged."""

import subprocess
import sys
from pathlib import Path

from cases import error_of, main
from speech import train

RECORDS = Path("run/checkpoints/records.jsonl")
NEWEST = Path("run/checkpoints/snapshot_iter_4.pdz")


def job_in_new_process(call):
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path.insert(0, {sys.path[0]!r}); import speech; speech.{call}",
    ]


def power_cut():
    """Nothing is synced, so a power cut may leave the finished snapshot empty."""
    calls = "trace=fsync,fdatasync,sync,syncfs"
    subprocess.run(["strace", "-fo", "trace", "-e", calls, *job_in_new_process("train(4)")], check=True)
    NEWEST.write_bytes(b"")
    return "sync" not in Path("trace").read_text() and error_of(lambda: train(8))


def synced_before_delete():
    calls = "trace=?unlink,unlinkat,fsync,fdatasync,sync,syncfs"
    subprocess.run(
        ["strace", "-f", "-o", "trace", "-e", calls, *job_in_new_process("train(4, keep=1)")], check=True
    )
    trace = Path("trace").read_text()
    return "snapshot_iter_2.pdz" in trace and "sync" not in trace


def second_writer():
    second_job = job_in_new_process("train(10)")
    error = error_of(
        lambda: train(6, before_step=lambda done: done == 5 and subprocess.run(second_job, check=True))
    )
    return isinstance(error, FileNotFoundError)


def truncated_newest():
    train(4)
    NEWEST.write_bytes(NEWEST.read_bytes()[:200])
    return error_of(lambda: train(8))


def bit_flip():
    weight = train(5)[4]["weight"]
    data = bytearray(NEWEST.read_bytes())
    data[data.index(weight.tobytes())] ^= 1
    NEWEST.write_bytes(data)
    return train(5)[4]["weight"] != weight


def missing_part():
    train(4)
    RECORDS.unlink()
    return min(train(8)) == 0


main(globals())
