"""The options of `trainconform audit`."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from trainconform.audit.config import configured
from trainconform.audit.plan import DEFAULT_GRACE, DEFAULT_TIMEOUT, LATEST, AuditPlan
from trainconform.errors import UsageError

USAGE = "%(prog)s [options] -- COMMAND ..."


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--result",
        action="append",
        default=[],
        metavar="GLOB",
        help="the files to compare, such as 'final.*'; may be repeated (default: the last weights saved)",
    )
    parser.add_argument(
        "--resume-args",
        default="",
        metavar="'ARGS'",
        help=f"arguments to add on a restart; {LATEST} is the newest checkpoint",
    )
    parser.add_argument(
        "--store",
        default="",
        metavar="KIND",
        help="make {out} an s3:// URL on a local test server: s3 for moto, or seaweedfs",
    )
    parser.add_argument("--saves", type=int, metavar="N", help="end each run after N saves, for a long job")
    parser.add_argument(
        "--allow-write",
        action="append",
        default=[],
        metavar="FOLDER",
        help="a cache or log folder outside the current one that the command may change; may be repeated",
    )
    parser.add_argument(
        "--rtol",
        type=float,
        default=0.0,
        metavar="X",
        help="allow a difference of X times the tensor's largest absolute value (default: 0)",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="KEY",
        help="a value in the result to skip, such as 'config.run_name'; may be repeated",
    )
    parser.add_argument("--thorough", action="store_true", help="try every kill point, write error and file")
    parser.add_argument("--keep", action="store_true", help="keep the files and output behind each violation")
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"time limit per run (default: {DEFAULT_TIMEOUT:g}, then ten times an uninterrupted run's time)",
    )
    parser.add_argument(
        "--grace",
        type=float,
        default=DEFAULT_GRACE,
        metavar="SECONDS",
        help=f"how long the job may take to end after SIGTERM (default: {DEFAULT_GRACE:g})",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="run without a shell")


def with_resume_args_joined(arguments: Sequence[str]) -> list[str]:
    """argparse would mistake the value in `--resume-args --resume` for an option, so join them with `=`."""
    words = list(arguments)
    ours = words[: words.index("--")] if "--" in words else words
    if words[:1] == ["audit"] and "--resume-args" in ours[:-1]:
        at = ours.index("--resume-args")
        words[at : at + 2] = [f"--resume-args={words[at + 1]}"]
    return words


def with_configured(parser: argparse.ArgumentParser, given: argparse.Namespace) -> argparse.Namespace:
    """The options with those of pyproject.toml added. The command line wins."""
    flags = given.arguments[: len(given.arguments) - len(given.words)]
    options, command, overridden = configured(parser, flags)
    has_command = given.words not in ([], ["--"])
    words = given.words if has_command else ["--", *command]
    return parser.parse_args([*options, *flags, *words], argparse.Namespace(overrides=overridden))


def plan_from(options: argparse.Namespace) -> AuditPlan:
    try:
        resume_args = shlex.split(options.resume_args)
    except ValueError as error:
        raise UsageError(f"cannot split --resume-args into words: {error}") from None
    command = options.words[1:] if options.words[:1] == ["--"] else options.words
    return AuditPlan(
        command,
        options.result,
        resume_args,
        options.rtol,
        options.thorough,
        options.keep,
        options.timeout,
        options.n,
        options.ignore,
        options.saves,
        [str(Path(each).expanduser()) for each in options.allow_write],
        options.grace,
        options.store,
        options.overrides,
    )
