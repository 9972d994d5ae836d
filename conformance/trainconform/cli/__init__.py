"""The `trainconform` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from trainconform.audit import options as audit_options
from trainconform.cli import audit, bench, catalog, reports, run
from trainconform.errors import UsageError
from trainconform.report.text import printable

_USAGE_ERROR = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        if sys.stdout is None:
            raise UsageError("standard output is closed")
        words = audit_options.with_resume_args_joined(sys.argv[1:] if arguments is None else arguments)
        options = _parser().parse_args(words, argparse.Namespace(arguments=words[1:]))
        status: int = options.command(options)
        sys.stdout.flush()
    except UsageError as error:
        print(f"trainconform: {printable(str(error))}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        print("trainconform: interrupted; no report was written", file=sys.stderr)
        return 128 + signal.SIGINT
    except OSError as error:
        # If it was stdout that failed, Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        print(
            f"trainconform: cannot use the output, the current folder or a scratch file: {error}",
            file=sys.stderr,
        )
        return _USAGE_ERROR
    return status


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: a later flag would make them ambiguous, and break scripts.
    parser = _Parser(
        prog="trainconform",
        description="Test whether a training framework or script saves, resumes and recovers correctly.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('trainconform')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, audit, bench, catalog, reports):
        module.add_to(commands)
    return parser
