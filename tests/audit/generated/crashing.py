"""Finds a script's verdicts by brute force, with no part of the audit: `python crashing.py SCRIPT OUT`.

The script runs in a fork in which the calls that change files are counted. At the nth, before it or half way
through it, the script's processes get a real SIGKILL, or the call fails. Every n is tried. A power cut cannot
be had in this way, so the clauses on syncs are not judged.
"""

import _pickle  # noqa: F401 (loaded once, for the forks)
import builtins
import ctypes
import errno
import json
import mmap
import os
import shutil
import signal
import sys
import threading  # noqa: F401
import traceback
from collections import namedtuple
from pathlib import Path

SCRIPT, OUT = Path(sys.argv[1]), Path(sys.argv[2])
CODE = compile(SCRIPT.read_bytes().removesuffix(b"main()\n"), SCRIPT, "exec")
STEPS = [2, 4, 6, 8]
# Shared with a saver that is a child process.
SHARED = memoryview(mmap.mmap(-1, 40)).cast("q")
CALLS, FINISHED, SAVING, STRUCK, IS_WRITE = range(5)
WHOLE_CALLS = ["ftruncate", "fsync", "rename", "replace", "link", "symlink", "unlink", "mkdir", "rmdir"]

Run = namedtuple("Run", "status output start result calls finished saving was_struck is_write")


def die():
    os.killpg(0, signal.SIGKILL)


def watched(call, fault, at, halved=None, can_fail=True):
    def counted(*arguments, **keywords):
        SHARED[CALLS] += bool(SHARED[SAVING])
        if SHARED[SAVING] and SHARED[CALLS] == at:
            if fault == "tear":
                call(*halved(*arguments))
            if fault in ("kill", "tear"):
                SHARED[IS_WRITE] = bool(halved)
                die()
            if fault in ("fail", "fail, then kill") and can_fail:
                SHARED[STRUCK] = 1
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return call(*arguments, **keywords)

    return counted


def half(data):
    return data[: len(data) // 2]


def watch_calls(fault, at):
    def watch(call, halved=None, can_fail=True):
        return watched(call, fault, at, halved, can_fail)

    for name in WHOLE_CALLS:
        setattr(os, name, watch(getattr(os, name)))
    os.write = watch(os.write, lambda file, data: (file, half(data)))
    os.pwrite = watch(os.pwrite, lambda file, data, offset: (file, half(data), offset))
    os.pwritev = watch(os.pwritev, lambda file, parts, *rest: (file, [half(parts[0])], *rest))
    os.sendfile = watch(
        os.sendfile, lambda to, source, at, _: (to, source, at, os.fstat(source).st_size // 2)
    )
    os.open, builtins.open = watch(os.open), watch(builtins.open)

    class Map(mmap.mmap):
        write = watch(mmap.mmap.write, lambda memory, data: (memory, half(data)), can_fail=False)

    class Library(ctypes.CDLL):
        def __getattr__(self, name):
            return watch(self[name])

    mmap.mmap, ctypes.CDLL = Map, Library


def run_here(fault, at):
    watch_calls(fault, at)
    script = {}
    sys.argv[:] = [str(SCRIPT), str(OUT)]
    exec(CODE, script)
    run_saver = script["run_saver"]

    def noting(step, *rest):
        if fault == "kill before save" and step == at:
            die()
        SHARED[SAVING] = step
        is_saved = run_saver(step, *rest)
        if fault == "fail, then kill" and SHARED[STRUCK]:
            die()
        SHARED[SAVING], SHARED[FINISHED] = 0, step if is_saved else SHARED[FINISHED]
        if fault == "kill after save" and step == at:
            die()
        return is_saved

    script["run_saver"] = noting
    script["main"]()


def run(fault=None, at=None, afresh=True):
    if afresh:
        shutil.rmtree(OUT, ignore_errors=True)
    for index in range(len(SHARED)):
        SHARED[index] = 0
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            os.setsid()
            os.dup2(theirs, 1)
            os.dup2(theirs, 2)
            run_here(fault, at)
            os._exit(0)
        except BaseException:
            traceback.print_exc(0)
        finally:
            os._exit(1)
    os.close(theirs)
    with os.fdopen(ours) as pipe:
        output = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    start = int(output.partition("start at step ")[2].partition("\n")[0] or -1)
    result = (OUT / "final.bin").read_bytes() if status == 0 else None
    return Run(status, output, start, result, *SHARED)


def restart():
    return run(afresh=False)


def restart_after_save(step):
    assert run("kill after save", step).status == -signal.SIGKILL
    return restart()


def recovers(stopped, results):
    """`results` is by the step that a restart goes on from."""
    again = restart()
    return again.start in (stopped.finished, stopped.saving) and again.result == results[again.start]


def survives_kills(plain, results):
    for at in range(1, plain.calls + 1):
        for fault in ("kill", "tear"):
            killed = run(fault, at)
            assert killed.status == -signal.SIGKILL
            if not recovers(killed, results):
                return False
            if not killed.is_write:
                break
    return True


def survives_errors(plain, results):
    for at in range(1, plain.calls + 1):
        failed = run("fail", at)
        is_silent = failed.status == 0 and failed.output == plain.output
        stopped = run("fail, then kill", at) if failed.status == 0 else failed
        if stopped.was_struck:
            newest = stopped._replace(finished=stopped.saving) if is_silent else stopped
            if not recovers(newest, results):
                return False
    return True


def survives_damage(results):
    def flipped(data):
        return half(data) + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]

    for harm in (half, flipped):
        run("kill after save", STEPS[-2])
        files = [path for path in OUT.rglob("*") if path.is_file() and path.stat().st_size > 1000]
        newest = max(
            (path for path in files if ".bak" not in str(path) and "latest" not in str(path)), key=str
        )
        newest.write_bytes(harm(newest.read_bytes()))
        again = restart()
        if again.status == 0 and again.result != results.get(again.start):
            return False
    return True


def kept_after(step):
    """The checkpoints and the logged steps at the end, after a kill that follows that step's save, if any."""
    restart_after_save(step) if step else run()
    return sorted(OUT.rglob("step-*")), logged_steps()


def logged_steps():
    log = OUT / "log.txt"
    return [line.split()[1] for line in log.read_text().splitlines()] if log.exists() else None


def keeps_history(rows):
    run("kill before save", STEPS[-2])
    restart()
    return logged_steps() == rows and all(kept_after(step)[1] == rows for step in STEPS[:-1])


def judged():
    plain = run()
    assert plain.status == 0, plain.output
    restarts = {step: restart_after_save(step) for step in STEPS}
    holds = {
        "repeatable": run().result == plain.result,
        "resumes": all(again.start == step for step, again in restarts.items()),
    }
    if holds["resumes"]:
        results = {0: plain.result} | {step: again.result for step, again in restarts.items()}
        holds["exact-resume"] = set(results.values()) == {plain.result}
        holds["kill-during-save"] = survives_kills(plain, results)
        holds["write-error"] = survives_errors(plain, results)
        holds["damaged-newest"] = survives_damage(results)
        checkpoints, rows = kept_after(0)
        holds["keeps-checkpoints"] = all(kept_after(step)[0] == checkpoints for step in STEPS[:-1])
        if rows:
            holds["keeps-history"] = keeps_history(rows)
    return {clause: "pass" if is_held else "violation" for clause, is_held in holds.items()}


if __name__ == "__main__":
    print(json.dumps(judged()))
