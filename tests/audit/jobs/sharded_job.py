"""For mpiexec or launcher.py: each rank saves a shard, and rank 0 commits them. Sound without --fault."""

import json
import math
import os
import socket
import sys
import threading
import time
import zlib
from array import array
from pathlib import Path

SIZE = 100
out, flags = Path(sys.argv[1]).resolve(), dict(zip(sys.argv[2::2], sys.argv[3::2], strict=True))
design, fault = flags.get("--design", "marker"), flags.get("--fault")
has_marker = design != "no-marker" and fault != "reused-names"


class Group:
    """All ranks talk through rank 0. As with gloo, a dead peer raises an error."""

    def __init__(self, name):
        os.chdir(os.environ["TMPDIR"])  # a socket's path must be short
        peers = [socket.socket(socket.AF_UNIX)]
        if rank == 0:
            peers[0].bind(name)
            peers[0].listen()
            peers = [peers[0].accept()[0] for _ in range(size - 1)]
        while rank and peers[0].connect_ex(name):
            time.sleep(0.005)
        self.peers = [each.makefile("rw", 1) for each in peers]

    def send(self, value):
        for peer in self.peers:
            print(json.dumps(value), file=peer, flush=True)

    def allgather(self, value):
        if rank:
            self.send([rank, value])
        if not all(lines := [peer.readline() for peer in self.peers]):
            raise ConnectionError("connection closed by peer")
        if rank:
            return json.loads(lines[0])
        self.send(values := [value] + [each for _, each in sorted(map(json.loads, lines))])
        return values


if "PMI_RANK" in os.environ:
    from mpi4py import MPI

    world, savers, rank, size = MPI.COMM_WORLD, MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
else:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    world, savers = Group("world"), Group("savers")
writers = 1 if design == "gathered" else size


def folders():
    return sorted(out.glob("step-*"), reverse=True)


def sync(path):
    os.fsync(descriptor := os.open(path, os.O_RDONLY))
    os.close(descriptor)


def write(path, data):
    (draft := path.with_suffix(".tmp")).write_bytes(data)
    sync(draft)
    if fault == "deletes-early":
        savers.allgather(None)  # the only barrier, where it is one step too early
    draft.replace(path)
    sync(path.parent)


def remove(folder):
    for path in sorted(folder.iterdir()):  # the marker first
        path.unlink()
    folder.rmdir()


def save(step, shard):
    folder, checksum = out / ("step-0" if fault == "reused-names" else f"step-{step}"), 0
    if rank < writers:
        folder.mkdir(parents=True, exist_ok=True)
        checksum = zlib.crc32(data := array("d", [*shard, step]).tobytes())
        try:
            write(folder / f"rank{rank}.bin", data + checksum.to_bytes(4, "big"))
        except OSError as error:
            if fault != "commits-anyway":
                raise
            print(error)
    if fault in ("no-barrier", "deletes-early"):
        checksums = time.sleep(0.1 * (rank == 0))  # that is usually enough
    else:
        checksums = savers.allgather(checksum)
    if rank == 0:
        if has_marker:
            write(folder / "done.json", json.dumps({"step": step, "checksums": checksums}).encode())
        sync(out)
        for old in [each for each in folders() if each < folder][fault == "falls-back-alone" :]:
            remove(old)
    savers.allgather(None)


def read(folder):
    """This rank's weights and the step, or None if they are damaged."""
    path = folder / f"rank{rank % writers}.bin"
    if fault in ("no-barrier", "commits-anyway"):
        return array("d", path.read_bytes()[:-4])
    try:
        data, expected = (whole := path.read_bytes())[:-4], int.from_bytes(whole[-4:], "big")
        if has_marker and fault != "own-checksum":
            expected = json.loads((folder / "done.json").read_text())["checksums"][rank % writers]
    except (OSError, ValueError, KeyError):
        return None
    values = array("d", data) if data and zlib.crc32(data) == expected else None
    return None if values and design == "no-marker" and values[-1] != int(folder.name[5:]) else values


def load():
    for folder in folders():
        if has_marker and not (folder / "done.json").exists():
            continue
        values = read(folder)
        if values if fault == "falls-back-alone" else all(world.allgather(bool(values))):
            start = rank * SIZE if design == "gathered" else 0
            return world.allgather(int(values[-1]))[0], list(values[start : start + SIZE])
    return 0, [math.cos(rank * SIZE + at) for at in range(SIZE)]


def train():
    (step, weights), saving = load(), None
    while step < 6:
        step += 1
        time.sleep(0.1 * (fault == "no-copy"))  # its writer is usually done by now
        gradients = world.allgather([math.sin(each + step) for each in weights])
        weights[:] = [0.9 * each + 0.1 * sum(rest) for each, *rest in zip(weights, *gradients, strict=True)]
        if step % 2 == 0 and design == "background":
            saving and saving.join()
            saving = threading.Thread(target=save, args=(step, weights if fault == "no-copy" else weights[:]))
            saving.start()
        elif step % 2 == 0:
            save(step, [x for each in world.allgather(weights) for x in each] if writers == 1 else weights)
    saving and saving.join()
    final = world.allgather(weights)
    if rank == 0:
        (out / "final.json").write_text(json.dumps(final))


threading.excepthook = lambda error: (print(error.exc_value), os._exit(1))
try:
    train()
except ConnectionError:
    for each in folders() if fault == "cleans-up" and rank == 0 else []:
        remove(each)
    raise
