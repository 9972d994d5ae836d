"""Makes forks of a large process cheaper (Linux 6.1 and later).

A fork copies an entry for each page of the framework's heap, and its exit frees them again. With Lightning
that is a fifth of a short job. A fork that writes to a huge page still copies only 4 KiB of it.
"""

import contextlib
import ctypes
import re
from pathlib import Path

_MADV_COLLAPSE = 25
# Below this, it would gain nothing that can be measured.
_LEAST_KIB = 64 << 10
_PRIVATE = re.compile(
    rb"^(\w+)-(\w+) rw-p 0+ 00:00 0 *(?:\[heap\])?\n(?:[A-Z].*\n)*?Anonymous: +(\d+) kB", re.MULTILINE
)


def used_ranges(smaps: bytes) -> list[range]:
    """Private memory that is mostly in use. A huge page would fill the rest, as in a thread's stack."""
    found = [(range(int(start, 16), int(end, 16)), int(kib)) for start, end, kib in _PRIVATE.findall(smaps)]
    if sum(kib for _, kib in found) < _LEAST_KIB:
        return []
    return [addresses for addresses, kib in found if kib << 10 > len(addresses) / 2]


def collapse_heap() -> None:
    """Moves our heap to huge pages, as far as the kernel can. Its contents stay as they are."""
    with contextlib.suppress(OSError):
        for each in used_ranges(Path("/proc/self/smaps").read_bytes()):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(each.start), ctypes.c_size_t(len(each)), _MADV_COLLAPSE)
