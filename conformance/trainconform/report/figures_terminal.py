"""A benchmark's figures in the terminal."""

from collections import defaultdict

from rich import box
from rich.table import Table

from trainconform.report.figures import figures
from trainconform.report.text import new_console, printable, show_fields
from trainconform.result import Report

_PIPE_WIDTH = 110


def show_figures(report: Report) -> None:
    assert report.bench
    console, shown = new_console(), figures([report])
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    (column,) = shown.columns
    console.print(f"\n{printable(report.backend.title)}", style="bold")
    console.print(f"{printable(column.setup)}\n")
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in ("median", "range", "floor", "ratio"):
        table.add_column(name, justify="right")
    floors, notes, reasons = defaultdict(list), [], defaultdict(list)
    for row, measurement in ((row, report.bench.find(row.name)) for row in shown.rows):
        (cell,) = row.cells
        if cell.ratio is not None:
            table.add_row(row.title, cell.value, cell.spread, cell.floor, cell.ratio_text)
            floors[row.floor].append(row.name)
            notes += [("note", f"{row.name}: {cell.note}")] if cell.note else []
        else:
            label = "failed" if cell.failed else "not measured"
            table.add_row(row.title, label, style="bold red" if cell.failed else "dim")
            reasons[label, cell.reason, measurement.output if measurement else ""].append(row.name)
    console.print(table, soft_wrap=False)
    console.print("\nHow it was measured", style="bold")
    rows = [("figures", note) for note in shown.notes]
    rows += [("floor", f"{', '.join(names)}: {floor}") for floor, names in floors.items()]
    show_fields(console, [*rows, *notes, *(("option", option) for option in report.backend.options)])
    for (label, reason, output), names in reasons.items():
        console.print(f"\n{label}: {', '.join(names)}", style="bold red" if label == "failed" else None)
        show_fields(console, [("reason", reason), *([("output", output)] if output else [])], ["output"])
    if column.intervals:
        console.print("\nSave interval", style="bold")
        console.print("\n".join(f"  {line}" for line in column.intervals))
    for warning in column.warnings:
        console.print(f"\nWarning: {printable(warning)}", style="yellow")
    count = sum(bool(each.samples) for each in report.bench.measurements)
    closing = f"\n{count} of {len(shown.rows)} figures measured, in {report.seconds:.1f} s."
    console.print(closing, style="bold red" if report.exit_status else "bold green")
