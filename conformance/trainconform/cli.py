"""The `trainconform` command."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from trainconform.adapters import available_backends
from trainconform.audit import options as audit_options
from trainconform.audit.conclusion import conclusion
from trainconform.audit.judge import AUDIT_CLAUSES
from trainconform.audit.report import run_audit
from trainconform.clauses import CLAUSES
from trainconform.errors import UsageError
from trainconform.harness.waiting import DEFAULT_HANG_TIMEOUT
from trainconform.judge import Judge
from trainconform.new_backend import write_package
from trainconform.report import catalog, diff, files, json_report, junit, terminal
from trainconform.report.json_report import read_report
from trainconform.report.text import printable
from trainconform.result import Report
from trainconform.settings import Settings
from trainconform.spec import ALL_CLAUSES, find_clause, select_clauses

_USAGE_ERROR = 2
_CUT_SHORT = "The run was interrupted. The clauses that it had not finished are not-run."
_Outputs = list[tuple[Path, Callable[[Report], str]]]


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

    run = commands.add_parser(
        "run",
        help="test a framework through its adapter",
        allow_abbrev=False,
        epilog="Exits with 0 if nothing unexpected happened. Exits with 1 on a violation, a crash, a timeout "
        "or a stale known deviation. Exits with 2 on wrong usage, on an adapter error, or if no clause ran.",
    )
    run.set_defaults(command=_run)
    run.add_argument(
        "backend", metavar="BACKEND", help="a name from `trainconform backends`, or module:Class"
    )
    _add_selection(run)
    run.add_argument(
        "--device", default="cpu", metavar="cpu|cuda", help="the device to run on (default: cpu)"
    )
    run.add_argument(
        "--store",
        metavar="s3|seaweedfs",
        help="save checkpoints to an S3 server that is started on loopback: moto, or SeaweedFS",
    )
    run.add_argument(
        "-n", type=_worker_count, default=1, metavar="N", help="run N clauses in parallel, or `auto`"
    )
    run.add_argument(
        "--known", metavar="FILE", help="a TOML file of expected failures, added to the adapter's own"
    )
    _add_require_all(run)
    _add_reports(run)
    run.add_argument(
        "--patience",
        type=float,
        metavar="SECONDS",
        help="the timeout after which an operation counts as hung "
        f"(default: {DEFAULT_HANG_TIMEOUT['cpu']:g}, and {DEFAULT_HANG_TIMEOUT['cuda']:g} on cuda)",
    )

    audit = commands.add_parser(
        "audit",
        help="check that your training script recovers from kills, full disks and corrupt checkpoints",
        usage=audit_options.USAGE,
        allow_abbrev=False,
        epilog="COMMAND runs in a private copy of the current folder, unless it has {out}, which is replaced "
        "by a temporary folder. Options may also stand in pyproject.toml, under [tool.trainconform.audit]. "
        "Exits with 0 if there is no violation, with 1 if there is one, and with 2 on wrong usage or if the "
        "command cannot be audited.",
    )
    audit.set_defaults(command=partial(_audit, audit))
    audit_options.add_options(audit)
    _add_selection(audit, "audit.*-error")
    audit.add_argument(
        "-n", type=_worker_count, metavar="N", help="make N runs in parallel (default: as many as fit)"
    )
    _add_require_all(audit)
    _add_reports(audit)

    listing = commands.add_parser("list", help="list the clauses", allow_abbrev=False)
    listing.set_defaults(command=_list)
    _add_selection(listing)

    explain = commands.add_parser("explain", help="show what a clause requires and how it is tested")
    explain.set_defaults(command=_explain)
    explain.add_argument("clause", metavar="CLAUSE")

    commands.add_parser("backends", help="list the backends").set_defaults(command=_backends)

    new = commands.add_parser("new-backend", help="create a starter package for your own adapter")
    new.set_defaults(command=_new_backend)
    new.add_argument("name", metavar="NAME")

    report = commands.add_parser(
        "report", help="put JSON reports side by side in a web page", allow_abbrev=False
    )
    report.set_defaults(command=_report)
    report.add_argument("reports", type=Path, nargs="+", metavar="REPORT.json")
    report.add_argument("--html", type=Path, required=True, metavar="FILE", help="the page to write")

    compare = commands.add_parser(
        "diff",
        help="list what changed between two JSON reports",
        epilog="Exits with 1 on a regression: a clause that passed does not pass or is missing, a violation "
        "became a crash, timeout or error, or a known failure has a new violation. "
        "Exits with 2 on wrong usage.",
        allow_abbrev=False,
    )
    compare.set_defaults(command=_diff)
    compare.add_argument("old", type=Path, metavar="OLD.json")
    compare.add_argument("new", type=Path, metavar="NEW.json")
    _add_selection(compare)
    return parser


def _add_selection(parser: argparse.ArgumentParser, example: str = "loader.*") -> None:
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
        metavar="core|strict|paddle",
        help="only clauses of this level; may be repeated (default: all)",
    )


def _add_require_all(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require-all",
        action="store_true",
        help="exit with 1 if a clause could not run in full, for example without strace or MPI",
    )


def _add_reports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="write the report as JUnit XML")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report as a web page")


def _worker_count(text: str) -> int:
    if text == "auto":
        return os.cpu_count() or 1
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number or `auto`; found {text!r}")
    return int(text)


def _run(options: argparse.Namespace) -> int:
    # Only this command needs pytest, which is slow to import.
    from trainconform.runner import run_clauses

    settings = Settings.checked(
        options.backend,
        options.select,
        options.level,
        options.device,
        options.known,
        options.patience,
        store=options.store,
    )
    if options.n > 1 and settings.known and Path(settings.known).is_fifo():
        raise UsageError("with -n, each worker reads the known deviations, so --known cannot be a pipe")
    outputs = _checked_outputs(options, [Path(settings.known)] if settings.known else [])
    _end_as_on_ctrl_c()
    began = time.monotonic()
    with (
        closing(Judge(settings)) as judge,
        terminal.LiveProgress(judge.backend, len(settings.clauses)) as progress,
    ):
        results, was_interrupted = run_clauses(judge, options.n, progress.start, progress.finish)
    seconds = round(time.monotonic() - began, 3)
    report = Report(judge.backend, results, seconds, options.require_all)
    status = _deliver(report, outputs, [_CUT_SHORT] if was_interrupted else [])
    return 128 + signal.SIGINT if was_interrupted else status


def _end_as_on_ctrl_c() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _audit(parser: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    options = audit_options.with_configured(parser, given)
    plan = audit_options.plan_from(options)
    clauses = select_clauses(options.select, options.level, AUDIT_CLAUSES)
    outputs = _checked_outputs(options, [Path(word) for word in plan.command if os.path.isfile(word)])  # noqa: PTH113
    _end_as_on_ctrl_c()
    report, was_interrupted = run_audit(plan, clauses, terminal.LiveProgress)
    status = _deliver(replace(report, require_all=options.require_all), outputs, conclusion(report))
    return 128 + signal.SIGINT if was_interrupted else status


def _checked_outputs(options: argparse.Namespace, inputs: list[Path]) -> _Outputs:
    outputs: _Outputs = [
        (options.json, json_report.render),
        (options.junit, junit.render),
        (options.html, _page),
    ]
    outputs = [(path, render) for path, render in outputs if path is not None]
    files.check_destinations([path for path, _ in outputs], inputs)
    return outputs


def _deliver(report: Report, outputs: _Outputs, advice: Sequence[str] = ()) -> int:
    try:
        for path, render in outputs:
            files.write(path, render(report))
    finally:
        terminal.show_summary(report, advice)
    return report.exit_status


def _page(*reports: Report) -> str:
    from trainconform.report import matrix  # only this needs jinja2

    return matrix.render(reports)


def _report(options: argparse.Namespace) -> int:
    if options.html.suffix.lower() == ".json":  # as in `report --html *.json`
        raise UsageError(f"--html names the page to write, and {options.html} looks like a report")
    files.check_destinations([options.html], options.reports)
    files.write(options.html, _page(*map(read_report, options.reports)))
    return 0


def _diff(options: argparse.Namespace) -> int:
    # With no selection, clauses of a later version are compared too.
    only = None
    if options.select or options.level:
        only = [clause.id for clause in select_clauses(options.select, options.level, ALL_CLAUSES)]
    return diff.show_diff(read_report(options.old), read_report(options.new), only)


def _new_backend(options: argparse.Namespace) -> int:
    print(*write_package(options.name), sep="\n")
    return 0


def _list(options: argparse.Namespace) -> int:
    catalog.show_clauses(
        select_clauses(options.select, options.level, ALL_CLAUSES if options.select else CLAUSES)
    )
    return 0


def _explain(options: argparse.Namespace) -> int:
    catalog.explain(find_clause(options.clause, ALL_CLAUSES))
    return 0


def _backends(options: argparse.Namespace) -> int:
    catalog.show_backends(available_backends())
    return 0
