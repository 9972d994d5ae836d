"""`trainconform run`."""

import argparse
import signal
import time
from pathlib import Path

from trainconform.cli.arguments import (
    Commands,
    add_require_all,
    add_selection,
    end_as_on_ctrl_c,
    selection_in,
    worker_count,
)
from trainconform.cli.outputs import add_reports, checked_outputs, deliver
from trainconform.errors import UsageError
from trainconform.harness.waiting import DEFAULT_HANG_TIMEOUT
from trainconform.result import Report
from trainconform.settings import Settings

_CUT_SHORT = "The run was interrupted. The clauses that it had not finished are not-run."


def add_to(commands: Commands) -> None:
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
    add_selection(run)
    run.add_argument(
        "--device", default="cpu", metavar="cpu|cuda", help="the device to run on (default: cpu)"
    )
    run.add_argument(
        "--store",
        metavar="s3|seaweedfs",
        help="save checkpoints to an S3 server that is started on loopback: moto, or SeaweedFS",
    )
    run.add_argument(
        "-n", type=worker_count, default=1, metavar="N", help="run N clauses in parallel, or `auto`"
    )
    run.add_argument(
        "--known", metavar="FILE", help="a TOML file of expected failures, added to the adapter's own"
    )
    add_require_all(run)
    add_reports(run)
    run.add_argument(
        "--patience",
        type=float,
        metavar="SECONDS",
        help="the timeout after which an operation counts as hung "
        f"(default: {DEFAULT_HANG_TIMEOUT['cpu']:g}, and {DEFAULT_HANG_TIMEOUT['cuda']:g} on cuda)",
    )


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
    outputs = checked_outputs(options, [Path(settings.known)] if settings.known else [])
    end_as_on_ctrl_c()
    began = time.monotonic()
    backend, results, was_interrupted = run_clauses(settings, options.n)
    seconds = round(time.monotonic() - began, 3)
    report = Report(backend, results, seconds, options.require_all, selection=selection_in(options))
    status = deliver(report, outputs, [_CUT_SHORT] if was_interrupted else [])
    return 128 + signal.SIGINT if was_interrupted else status
