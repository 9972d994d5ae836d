"""`trainconform audit`."""

import argparse
import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainconform.audit import options as audit_options
from trainconform.audit.conclusion import conclusion
from trainconform.audit.judge import AUDIT_CLAUSES
from trainconform.audit.report import run_audit
from trainconform.cli.arguments import (
    Commands,
    add_require_all,
    add_selection,
    end_as_on_ctrl_c,
    selection_in,
    worker_count,
)
from trainconform.cli.outputs import add_reports, checked_outputs, deliver
from trainconform.report import terminal
from trainconform.spec import select_clauses


def add_to(commands: Commands) -> None:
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
    add_selection(audit, "audit.*-error", "core|strict")
    audit.add_argument(
        "-n", type=worker_count, metavar="N", help="make N runs in parallel (default: as many as fit)"
    )
    add_require_all(audit)
    add_reports(audit)


def _audit(parser: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    options = audit_options.with_configured(parser, given)
    plan = audit_options.plan_from(options)
    clauses = select_clauses(options.select, options.level, AUDIT_CLAUSES)
    outputs = checked_outputs(options, [Path(word) for word in plan.command if os.path.isfile(word)])  # noqa: PTH113
    end_as_on_ctrl_c()
    report, was_interrupted = run_audit(plan, clauses, terminal.LiveProgress)
    report = replace(report, require_all=options.require_all, selection=selection_in(options))
    status = deliver(report, outputs, conclusion(report))
    return 128 + signal.SIGINT if was_interrupted else status
