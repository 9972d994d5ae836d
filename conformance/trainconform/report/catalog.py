"""Describes clauses and backends for `list`, `explain` and `backends`, and in the spec page.

`python -m trainconform.report.catalog > docs/spec.md` writes the page.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from rich.text import Text

from trainconform.adapters import Listing
from trainconform.audit.judge import AUDIT_CLAUSES
from trainconform.clause import Clause
from trainconform.clauses import STORE_CLAUSES
from trainconform.report.text import new_console, printable, show_fields
from trainconform.spec import ALL_CLAUSES


def _description(clause: Clause) -> list[tuple[str, str]]:
    rows = [("test", clause.method), ("cost", clause.cost), ("fix", clause.cure), ("source", clause.source)]
    return [(name, text) for name, text in rows if text]


def show_clauses(clauses: Sequence[Clause]) -> None:
    """One line per clause, for grep. In a terminal, lines are truncated to its width."""
    console = new_console()
    width = max(len(clause.id) for clause in clauses)
    for clause in clauses:
        line = Text.assemble(
            (f"{clause.id:<{width}}  ", "bold"), (f"{clause.level:<8}", "dim"), clause.sentence
        )
        if console.is_terminal:
            line.truncate(console.width, overflow="ellipsis")
        console.print(line)


def explain(clause: Clause) -> None:
    console = new_console()
    console.print(f"{clause.id} ({clause.level})", style="bold")
    run = ("run", f"trainconform run BACKEND --select {clause.id}")
    if clause.id in STORE_CLAUSES:
        run = ("run", f"trainconform run BACKEND --store s3 --select {clause.id}")
    elif clause.id in AUDIT_CLAUSES:
        run = ("run", f"trainconform audit --select {clause.id} --result GLOB -- COMMAND ... {{out}} ...")
    show_fields(console, [("clause", clause.sentence), *_description(clause), run], verbatim=["run"])


def show_backends(backends: Mapping[str, Listing]) -> None:
    console = new_console()
    width = max(map(len, backends))
    for name, listing in backends.items():
        hint = "" if listing.is_installed else f" (not installed: {listing.target.install})"
        console.print(printable(f"{name:<{width}}  {listing.description}{hint}"))


def spec_page() -> str:
    blocks = []
    for area, clauses in groupby(ALL_CLAUSES.values(), lambda clause: clause.area):
        blocks.append(f"## {area}")
        for clause in clauses:
            facts = "\n".join(f"- {name.capitalize()}: {text}" for name, text in _description(clause))
            blocks += [f"### {clause.id}", f"**{clause.level}.** {clause.sentence}", facts]
    template = (Path(__file__).parent / "page/spec.md.in").read_text(encoding="utf-8")
    return template.replace("$clauses", "\n\n".join(blocks))


if __name__ == "__main__":
    print(spec_page(), end="")
