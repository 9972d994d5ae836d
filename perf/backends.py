"""Run `trainconform bench` on the shipped backends, and write the table of docs/bench.md from their JSON.

    python perf/backends.py [NAME ...]

The reports stay in build/bench/, so backends can be measured again, or in environments of their own. The
table is written once each has a report, if none has a failure or a warning and their set-ups agree.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from trainconform.adapters import available_backends
from trainconform.report.figures import figures
from trainconform.report.json_report import read_report

ROOT = Path(__file__).parents[1]
PAGE, REPORTS = ROOT / "docs" / "bench.md", ROOT / "build" / "bench"
SIZE = "256MiB"
SHIPPED = {
    name: each
    for name, each in available_backends().items()
    if each.target.module.startswith("trainconform.")
}
GENERATED = re.compile(r"(?<=<!-- generated: backends -->\n).*?(?=\n<!-- end -->)", re.DOTALL)


def objections(reports):
    """Why these figures must not be published."""
    shown = figures(reports)
    found = [f"{column.report.backend.name}: {each}" for column in shown.columns for each in column.warnings]
    for row in shown.rows:
        cells = zip(shown.columns, row.cells, strict=True)
        found += [
            f"{column.report.backend.name}: {row.name}: {cell.reason}"
            for column, cell in cells
            if cell.failed
        ]
    setups = {column.setup for column in shown.columns}
    return found + ([f"the set-ups differ: {' | '.join(sorted(setups))}"] if len(setups) > 1 else [])


def table(reports):
    shown = figures(reports)
    lines = [["Backend", *(f"`{row.name}`" for row in shown.rows)], ["---"] * (1 + len(shown.rows))]
    for index, column in enumerate(shown.columns):
        backend, cells = column.report.backend, (row.cells[index] for row in shown.rows)
        texts = ("-" if cell.ratio is None else f"{cell.value}<br>{cell.ratio_text}" for cell in cells)
        lines.append([f"{backend.name} {backend.version.partition('+')[0]}", *texts])
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{shown.columns[0].setup}.\n\n{body}"


def main():
    parser = argparse.ArgumentParser(description="Benchmark the shipped backends, for docs/bench.md.")
    parser.add_argument("names", metavar="NAME", nargs="*", help="(default: all that are installed)")
    names = parser.parse_args().names or [name for name, each in SHIPPED.items() if each.is_installed]
    if unknown := [name for name in names if name not in SHIPPED]:
        parser.error(f"no shipped backend is named {unknown[0]!r}")
    REPORTS.mkdir(parents=True, exist_ok=True)
    paths = {name: REPORTS / f"{name}.json" for name in SHIPPED}
    for name in names:
        paths[name].unlink(missing_ok=True)
        command = [sys.executable, "-m", "trainconform", "bench", name, "--size", SIZE]
        subprocess.run([*command, "--dir", REPORTS, "--json", paths[name]], check=False)
    reports = [read_report(path) for path in paths.values() if path.exists()]
    missing = [f"{name}: there is no report" for name, path in paths.items() if not path.exists()]
    if problems := missing + objections(reports):
        sys.exit("\n".join([f"{PAGE} is unchanged.", *problems]))
    PAGE.write_text(GENERATED.sub(lambda _: table(reports), PAGE.read_text()))


if __name__ == "__main__":
    main()
