"""The flags that name report files, and the writing of those files."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from trainconform.report import files, json_report, junit, markdown, terminal
from trainconform.result import Report

Outputs = list[tuple[Path, Callable[[Report], str]]]


def add_reports(parser: argparse.ArgumentParser, has_clauses: bool = True) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    if has_clauses:
        parser.add_argument("--junit", type=Path, metavar="FILE", help="write the report as JUnit XML")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report as a web page")
    add_markdown(parser)


def add_markdown(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--markdown", type=Path, metavar="FILE", help="write Markdown, for a comment or a CI job's summary"
    )


def checked_outputs(options: argparse.Namespace, inputs: list[Path]) -> Outputs:
    outputs: Outputs = [
        (options.json, json_report.render),
        (options.junit, junit.render),
        (options.html, lambda report: page([report])),
        (options.markdown, lambda report: markdown.render([report])),
    ]
    outputs = [(path, render) for path, render in outputs if path is not None]
    files.check_destinations([path for path, _ in outputs], inputs)
    return outputs


def deliver(report: Report, outputs: Outputs, advice: Sequence[str] = ()) -> int:
    try:
        for path, render in outputs:
            files.write(path, render(report))
    finally:
        terminal.show_summary(report, advice)
    return report.exit_status


def page(reports: Sequence[Report]) -> str:
    from trainconform.report import html_report  # only this needs jinja2

    return html_report.render(reports)
