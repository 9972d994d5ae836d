"""The options of `trainconform audit`."""

import argparse
import shlex
from collections.abc import Sequence

from trainconform.audit.request import DEFAULT_TIMEOUT, OUT, Request
from trainconform.errors import UsageError

USAGE = f"%(prog)s --result GLOB [options] -- COMMAND ... {OUT} ..."


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--result",
        action="append",
        required=True,
        metavar="GLOB",
        help=f"what a finished run leaves in {OUT}, such as 'final.*'; may be repeated",
    )
    parser.add_argument(
        "--resume-args", default="", metavar="'ARGS'", help="added to the command in restarts"
    )
    parser.add_argument(
        "--rtol",
        type=float,
        default=0.0,
        metavar="X",
        help="let values differ by X times their tensor's largest magnitude (default: 0)",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="KEY",
        help="a value that training does not decide, such as 'config.run_name'; may be repeated",
    )
    parser.add_argument("--thorough", action="store_true", help="try every kill point and call of every save")
    parser.add_argument("--keep", action="store_true", help="keep the folders of failing trials")
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"when a run counts as hung (default: {DEFAULT_TIMEOUT:g}, then ten times an uninterrupted run)",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="it runs with no shell")


def with_resume_args_joined(arguments: Sequence[str]) -> list[str]:
    """argparse would take the value in `--resume-args --resume` for an option."""
    words = list(arguments)
    ours = words[: words.index("--")] if "--" in words else words
    if words[:1] == ["audit"] and "--resume-args" in ours[:-1]:
        at = ours.index("--resume-args")
        words[at : at + 2] = [f"--resume-args={words[at + 1]}"]
    return words


def request_from(options: argparse.Namespace) -> Request:
    try:
        resume_args = shlex.split(options.resume_args)
    except ValueError as error:
        raise UsageError(f"cannot split --resume-args into words: {error}") from None
    command = options.words[1:] if options.words[:1] == ["--"] else options.words
    return Request(
        command,
        options.result,
        resume_args,
        options.rtol,
        options.thorough,
        options.keep,
        options.timeout,
        options.n,
        options.ignore,
    )
