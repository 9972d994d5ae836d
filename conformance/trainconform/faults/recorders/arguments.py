"""What a system call's arguments refer to. The caller is paused, so /proc shows what it has open."""

import os
import re

from trainconform.faults.blocks import read_range
from trainconform.faults.recorders.maps import spans_in
from trainconform.faults.strace import SystemCall


def opens_to_write(call: SystemCall) -> bool:
    return call.name == "creat" or "O_WRONLY" in call.text or "O_RDWR" in call.text


def with_real_folder(path: str) -> str:
    """The last part is not followed, since the call is on the link itself."""
    folder, _, base = path.rstrip("/").rpartition("/")
    return f"{os.path.realpath(folder or '/').rstrip('/')}/{base}"


def destination(call: SystemCall) -> str:
    if call.name == "truncate":
        return call.paths()[0]
    return call.handle(call.arguments[2 if call.name in ("copy_file_range", "splice") else 0].rstrip(","))


def spans_synced(call: SystemCall) -> list[tuple[int, tuple[int, int]]]:
    """For an `msync`: the inode of each mapped file, and its bytes."""
    address, length = (int(each, 0) for each in call.arguments[:2])
    return list(spans_in(call.thread, address, length)) if "MS_SYNC" in call.text else []


def span_written(
    call: SystemCall, handle: str, status: os.stat_result
) -> tuple[tuple[int, int] | None, bool]:
    """The range written, or None if the call does not show it, and whether the write was synced."""
    position, flags = read_range(handle.replace("/fd/", "/fdinfo/"), 0, 256).split()[1:4:2]
    end, arguments = int(position), call.arguments
    synced = bool(int(flags, 8) & os.O_DSYNC or re.search(r"RWF_D?SYNC", call.text))
    if call.name in ("copy_file_range", "splice") and arguments[3] != "NULL":
        return None, synced
    if call.name.startswith("pwrite"):
        offset = int(arguments[-2 if call.name == "pwritev2" else -1])
        if int(flags, 8) & os.O_APPEND or "RWF_APPEND" in call.text:
            end = status.st_size
        elif offset >= 0:
            end = offset + call.result
    return (max(end - call.result, 0), end), synced
