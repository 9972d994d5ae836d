"""The commands that read JSON reports: `report` and `diff`."""

import argparse
from pathlib import Path

from trainconform.cli.arguments import Commands, add_selection
from trainconform.cli.outputs import add_markdown, page
from trainconform.errors import UsageError
from trainconform.report import diff, files, markdown
from trainconform.report.json_report import read_report
from trainconform.spec import ALL_CLAUSES, select_clauses


def add_to(commands: Commands) -> None:
    report = commands.add_parser(
        "report", help="put JSON reports side by side, in a web page or in Markdown", allow_abbrev=False
    )
    report.set_defaults(command=_report)
    report.add_argument("reports", type=Path, nargs="+", metavar="REPORT.json")
    report.add_argument("--html", type=Path, metavar="FILE", help="write a web page")
    add_markdown(report)

    compare = commands.add_parser(
        "diff",
        help="list what changed between two JSON reports",
        epilog="Exits with 1 on a regression: a clause that passed does not pass or is missing, a violation "
        "became a crash, timeout or error, or a known failure has a new violation. For two benchmarks, "
        "that is a ratio that rose by more than its noise, or a figure that is no longer measured. "
        "Exits with 2 on wrong usage.",
        allow_abbrev=False,
    )
    compare.set_defaults(command=_diff)
    compare.add_argument("old", type=Path, metavar="OLD.json")
    compare.add_argument("new", type=Path, metavar="NEW.json")
    add_selection(compare)


def _report(options: argparse.Namespace) -> int:
    outputs = [("--html", options.html, page), ("--markdown", options.markdown, markdown.render)]
    outputs = [(flag, path, render) for flag, path, render in outputs if path is not None]
    if not outputs:
        raise UsageError("name the file to write, with --html FILE or --markdown FILE")
    for flag, path, _ in outputs:
        if path.suffix.lower() == ".json":  # as in `report --html *.json`
            raise UsageError(f"{flag} names the page to write, and {path} looks like a report")
    files.check_destinations([path for _, path, _ in outputs], options.reports)
    reports = list(map(read_report, options.reports))
    for _, path, render in outputs:
        files.write(path, render(reports))
    return 0


def _diff(options: argparse.Namespace) -> int:
    # With no selection, clauses of a later version are compared too.
    only = None
    if options.select or options.level:
        only = [clause.id for clause in select_clauses(options.select, options.level, ALL_CLAUSES)]
    return diff.show_diff(read_report(options.old), read_report(options.new), only)
