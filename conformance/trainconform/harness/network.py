"""Keeps ranks off the machine's network, where many frameworks would listen with no password."""

import contextlib
import ctypes
import fcntl
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import psutil

from trainconform.harness.processes import Fork

_CLONE_NEWUTS = 0x04000000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def go_private(as_localhost: bool = False) -> None:
    """Move this process, which must have one thread, to a network of loopback alone, if that is allowed.

    `as_localhost` also gives it that host name, since the machine's own may not resolve there.
    """
    wanted = _CLONE_NEWNET | (_CLONE_NEWUTS if as_localhost else 0)
    for flags in (wanted, _CLONE_NEWUSER | wanted):
        # Some systems grant the namespace and then refuse to bring loopback up, and there is no way back.
        if sys.platform == "linux" and Fork(partial(_enter, flags)).wait() == 0:
            _enter(flags)
            return


def is_private() -> bool:
    """Whether this process's network has no address that another machine could reach."""
    addresses = [each for interface in psutil.net_if_addrs().values() for each in interface]
    internet = (socket.AF_INET, socket.AF_INET6)
    return all(_is_loopback(each.address) for each in addresses if each.family in internet)


def _enter(flags: int) -> None:
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), "unshare")
    if flags & _CLONE_NEWUSER:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    if flags & _CLONE_NEWUTS:
        socket.sethostname("localhost")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def free_ports(count: int) -> tuple[int, ...]:
    with contextlib.ExitStack() as stack:
        handles = [stack.enter_context(socket.socket()) for _ in range(count)]
        for handle in handles:
            handle.bind(("127.0.0.1", 0))
        return tuple(handle.getsockname()[1] for handle in handles)


def exposed(processes: Iterable[psutil.Process]) -> list[str]:
    """Which of these processes listen beyond loopback, and where."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            for each in process.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN and not _is_loopback(each.laddr.ip):
                    found.append(f"{process.name()} listens on {each.laddr.ip}")
    return sorted(set(found))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
