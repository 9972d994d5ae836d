"""Progress while clauses run, and the summary after. Both read the same without colour."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from trainconform.harness.loading import Graded
from trainconform.report import detail
from trainconform.report.figures_terminal import show_figures
from trainconform.report.text import new_console, printable, show_fields
from trainconform.result import Outcome, Report, Result

_STYLES = {"pass": "green", "known": "yellow", "unsupported": "dim", "not-run": "cyan"}
_KNOWN_IN_BRIEF = (
    "scenario",
    "checked",
    "expected",
    "actual",
    "known",
    "link",
    "fix",
    "also",
    "untried",
    "glue",
)


def _style(label: str) -> str:
    return _STYLES.get(label, "bold red")


class LiveProgress:
    """A line for each result as it comes and, on a terminal, a bar that names the running clauses."""

    def __init__(self, backend: Graded, total: int) -> None:
        self._console = new_console()
        self._running: list[str] = []
        self._bar = Progress(
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description} {task.fields[remark]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
            disable=not self._console.is_interactive,
        )
        self._task = self._bar.add_task("", total=total, remark="")
        clauses = "1 clause" if total == 1 else f"{total} clauses"
        self._console.print(f"{printable(backend.title)}: {clauses}\n", style="bold")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def start(self, clause_id: str) -> None:
        self._running.append(clause_id)
        self._bar.update(self._task, description=", ".join(self._running))

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def remark(self, text: str) -> None:
        """It goes beside the bar, or where there is none, on a line of its own."""
        if self._console.is_interactive:
            self._bar.update(self._task, remark=f"({printable(text)})")
        else:
            self._console.print(f"  {printable(text)}", style="dim")

    def finish(self, result: Result) -> None:
        self._running = [clause_id for clause_id in self._running if clause_id != result.clause]
        label = detail.label(result)
        line = Text.assemble(
            (f"{label:<12}", _style(label)), f"{result.clause:<40}", (f"{result.seconds:5.1f} s", "dim")
        )
        if qualifiers := detail.qualifiers(result):
            line.append(f"  {printable('; '.join(qualifiers))}")
        self._console.print(line)
        self._bar.update(self._task, advance=1, description=", ".join(self._running))


def show_summary(report: Report, advice: Sequence[str] = ()) -> None:
    if report.bench:
        show_figures(report)
        return
    console = new_console()
    _show_set_up(console, report)
    for first, *others in _grouped_by_cause(result for result in report.results if result.outcome.is_skip):
        console.print(
            Text.assemble("\n", (f"{first.outcome}: ", _style(first.outcome)), printable(first.message))
        )
        show_fields(console, [("clauses", ", ".join(result.clause for result in [first, *others]))])
    for result in report.results:
        if result.outcome == Outcome.KNOWN and not result.stale:
            # Whoever reruns one clause wants all of it.
            _show_result(console, result, _KNOWN_IN_BRIEF if len(report.results) > 1 else None)
    said: dict[tuple[str, str], str] = {}
    for first, *others in _grouped_by_cause(result for result in report.results if result.is_unexpected):
        _show_result(console, _without_repeats(first, said))
        show_fields(console, [("also", ", ".join(result.clause for result in others))] if others else [])
        # An audit takes no known deviations.
        if first.outcome == Outcome.VIOLATION and len(report.results) == 1 and not report.is_audit:
            console.print("\nIf you expect this, add it to a file for --known that begins with `format = 2`:")
            console.print(f"\n{detail.entry_for(first, bool(report.backend.store))}")
    console.print()
    console.print(_matrix(report), soft_wrap=False)
    for note in report.backend.notes:
        console.print(f"\nNote: {printable(note)}", style="yellow")
    if advice:
        console.print(f"\n{printable(advice[0])}", style="bold")
        for line in advice[1:]:
            console.print(printable(line))
    colour = "red" if report.exit_status else "yellow" if report.lacking else "green"
    console.print(_closing_line(report), style=f"bold {colour}")


def _grouped_by_cause(results: Iterable[Result]) -> list[list[Result]]:
    """One broken adapter method fails many clauses alike, and is shown once. Verdicts stand alone."""
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        is_verdict = result.outcome in (Outcome.PASS, Outcome.VIOLATION, Outcome.KNOWN)
        groups[result.outcome, result.clause if is_verdict else result.message].append(result)
    return list(groups.values())


def _without_repeats(result: Result, said: dict[tuple[str, str], str]) -> Result:
    """One fault can violate several clauses. `said` has the clause that first showed each explanation."""
    texts = {name: text for name in ("timeline", "cause", "fix") if (text := getattr(result, name))}
    for name, text in texts.items():
        if (first := said.setdefault((name, text), result.clause)) != result.clause:
            texts[name] = f"as for {first}"
    return replace(result, **texts)


def _show_set_up(console: Console, report: Report) -> None:
    rows = [("set-up", option) for option in report.backend.options]
    for job in report.backend.glue:
        touched = ", ".join(result.clause for result in report.results if job in result.glue)
        rows.append(("glue", f"{job} (used by {touched})" if touched else job))
    passes = [result for result in report.results if result.outcome == Outcome.PASS and result.notes]
    rows += [("note", f"{result.clause}: {'; '.join(result.notes)}") for result in passes]
    if rows:
        console.print("\nHow it was measured", style="bold")
        show_fields(console, rows)


def _show_result(console: Console, result: Result, only: Sequence[str] | None = None) -> None:
    console.print(f"\n{detail.heading(result)}", style=_style(detail.label(result)))
    rows = [(name, text) for name, text in detail.fields(result) if only is None or name in only]
    show_fields(console, rows, verbatim=detail.verbatim(result))


def _matrix(report: Report) -> Table:
    outcomes = [outcome for outcome in Outcome if report.counts[outcome]]
    table = Table("area", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for outcome in outcomes:
        table.add_column(outcome, justify="right", style=_style(outcome))
    for area in dict.fromkeys(result.area for result in report.results):
        found = [result.outcome for result in report.results if result.area == area]
        table.add_row(area, *(str(found.count(outcome) or "-") for outcome in outcomes))
    return table


def _closing_line(report: Report) -> str:
    counts = [f"{report.counts[outcome]} {outcome}" for outcome in Outcome if report.counts[outcome]]
    line = f"\n{printable(report.backend.title)}: {', '.join(counts)}, in {report.seconds:.1f} s."
    if stale := sum(result.stale for result in report.results):
        line += f" Stale known deviations: {stale}."
    if report.nothing_ran:
        line += " No clause could run."
    if report.lacking:
        count = sum(bool(result.incomplete) for result in report.results)
        clauses = "1 clause" if count == 1 else f"{count} clauses"
        # A reason may be a launcher's whole paragraph, and this must stay the last line.
        reasons = " | ".join(" ".join(printable(reason).split()) for reason in report.lacking)
        fails = ", which --require-all makes a failure" if report.require_all else ""
        line += f" The run is incomplete{fails}. {clauses} could not run in full on this machine: {reasons}"
    return line
