"""The HTML page, in one file that needs no network: an audit's verdict, or clauses by backends."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from trainconform.audit.conclusion import verdict_of
from trainconform.clauses import AREAS
from trainconform.report import detail, outcomes, plot, problems, selection
from trainconform.report.figures import figures
from trainconform.report.matrix import column_names, matrix_of
from trainconform.report.text import printable
from trainconform.result import Report

_PAGE = Path(__file__).with_name("page")
_STYLES = ("page.css", "evidence.css", "matrix.css", "audit.css")


def render(reports: Sequence[Report]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "detail": detail,
        "outcomes": outcomes,
        "plot": plot,
        "problems": problems,
        "selection": selection,
        "verdict_of": verdict_of,
    }
    matrix, benchmarks = matrix_of(reports), figures(reports)
    is_audit = len(reports) == 1 and reports[0].is_audit
    style = _joined(_STYLES)
    script = _joined(["copy.js", *(("grid.js", "view.js") if matrix.rows and not is_audit else ())])
    return environment.get_template("audit.html" if is_audit else "matrix.html").render(
        reports=reports,
        matrix=matrix,
        areas=AREAS,
        figures=benchmarks,
        figure_names=column_names([column.report for column in benchmarks.columns]),
        style=style,
        script=script,
        # Should text ever get past the escaping, the browser still runs and fetches nothing else.
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}",
    )


def _joined(names: Sequence[str]) -> str:
    return "\n".join((_PAGE / name).read_text("utf-8") for name in names)


def _printable(value: Any) -> Any:
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(value) if is_text else value


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
