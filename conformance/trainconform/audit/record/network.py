"""Runs a job's ranks on a network of loopback alone.

Launchers listen on every interface with no password, often on a fixed port that a real job may be using.
"""

import os
import re
import socket
from collections.abc import Sequence

import psutil

_LAUNCHERS = r"torchrun|torch\.distributed\.(run|launch)|mpi(exec|run)(\.\w+)?|deepspeed|accelerate launch"


def names_a_launcher(command: Sequence[str]) -> bool:
    """It only decides where the first run goes. That run shows whether there are ranks."""
    return bool(re.search(rf"(^|[\s/])({_LAUNCHERS})(\s|$)", " ".join(command)))


def names_this_machine(command: Sequence[str]) -> bool:
    """Whether the ranks are told to meet at an address that a private network lacks. They would hang."""
    interfaces = (each for addresses in psutil.net_if_addrs().values() for each in addresses)
    names = {each.address for each in interfaces if each.family == socket.AF_INET} | {socket.gethostname()}
    words = re.findall(r"[\w.-]+", " ".join([*command, os.environ.get("MASTER_ADDR", "")]))
    return not (names - {"127.0.0.1", "localhost"}).isdisjoint(words)
