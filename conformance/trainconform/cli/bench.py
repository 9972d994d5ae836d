"""`trainconform bench`."""

import argparse
from pathlib import Path

from trainconform.bench.settings import DEFAULT_MTBF, DEFAULT_ROUNDS, DEFAULT_SIZE, Settings
from trainconform.cli.arguments import Commands, end_as_on_ctrl_c
from trainconform.cli.outputs import add_reports, checked_outputs, deliver
from trainconform.report.text import new_console


def add_to(commands: Commands) -> None:
    bench = commands.add_parser(
        "bench",
        help="measure what saves, restarts, loading and the loop cost on a framework",
        allow_abbrev=False,
        epilog="Exits with 1 if the backend raised, crashed or hung. Exits with 2 on wrong usage, on too "
        "little memory or space, or if nothing could be measured.",
    )
    bench.set_defaults(command=_bench, junit=None)
    bench.add_argument(
        "backend", metavar="BACKEND", help="a name from `trainconform backends`, or module:Class"
    )
    bench.add_argument(
        "--size",
        default=DEFAULT_SIZE,
        help="the state to save: the weights and Adam's moments (default: %(default)s)",
    )
    bench.add_argument(
        "--dir",
        type=Path,
        default=Path(),
        metavar="FOLDER",
        help="a folder on the disk to measure, which is left as it was (default: the current one)",
    )
    bench.add_argument(
        "--mtbf",
        default=DEFAULT_MTBF,
        metavar="TIME",
        help="the mean time between your job's failures, for the best save interval (default: %(default)s)",
    )
    bench.add_argument(
        "--rounds",
        type=int,
        default=DEFAULT_ROUNDS,
        metavar="N",
        help="how often to take each figure (default: %(default)s)",
    )
    bench.add_argument(
        "--select",
        action="append",
        default=[],
        metavar="GLOB",
        help="only measurements that match, such as 'save.*'; may be repeated",
    )
    add_reports(bench, has_clauses=False)
    bench.add_argument(
        "--patience",
        type=float,
        metavar="SECONDS",
        help="the timeout after which a step or a save counts as hung (default: 60, plus 100 a GB)",
    )


def _bench(options: argparse.Namespace) -> int:
    from trainconform.bench.runner import run_bench  # pytest is slow to import

    settings = Settings.checked(
        options.backend,
        options.size,
        options.dir,
        options.rounds,
        options.mtbf,
        options.select,
        options.patience,
    )
    outputs = checked_outputs(options, [])
    end_as_on_ctrl_c()
    console = new_console()
    report = run_bench(settings, lambda group: console.print(f"measuring {group}", style="dim"))
    return deliver(report, outputs)
