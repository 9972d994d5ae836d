"""What several commands share: their flags, and how they are interrupted."""

import argparse
import os
import signal
from typing import Any, TypeAlias

from trainconform.result import Selection

Commands: TypeAlias = "argparse._SubParsersAction[Any]"


def add_selection(
    parser: argparse.ArgumentParser, example: str = "loader.*", levels: str = "core|strict|paddle"
) -> None:
    parser.add_argument(
        "--select",
        action="append",
        default=[],
        metavar="GLOB",
        help=f"only clauses that match, such as {example!r}; may be repeated",
    )
    parser.add_argument(
        "--level",
        action="append",
        default=[],
        metavar=levels,
        help="only clauses of this level; may be repeated (default: all)",
    )


def selection_in(options: argparse.Namespace) -> Selection:
    return Selection(options.select, options.level)


def add_require_all(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require-all",
        action="store_true",
        help="exit with 1 if a clause could not run in full, for example without strace or MPI",
    )


def worker_count(text: str) -> int:
    if text == "auto":
        return os.cpu_count() or 1
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number or `auto`; found {text!r}")
    return int(text)


def end_as_on_ctrl_c() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
