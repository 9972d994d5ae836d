"""The commands that describe clauses and backends, and `new-backend`."""

import argparse

from trainconform.adapters import available_backends
from trainconform.clauses import CLAUSES
from trainconform.cli.arguments import (
    Commands,
    add_selection,
)
from trainconform.new_backend import write_package
from trainconform.report import catalog
from trainconform.spec import ALL_CLAUSES, find_clause, select_clauses


def add_to(commands: Commands) -> None:
    listing = commands.add_parser("list", help="list the clauses", allow_abbrev=False)
    listing.set_defaults(command=_list)
    add_selection(listing)

    explain = commands.add_parser("explain", help="show what a clause requires and how it is tested")
    explain.set_defaults(command=_explain)
    explain.add_argument("clause", metavar="CLAUSE")

    commands.add_parser("backends", help="list the backends").set_defaults(command=_backends)

    new = commands.add_parser("new-backend", help="create a starter package for your own adapter")
    new.set_defaults(command=_new_backend)
    new.add_argument("name", metavar="NAME")


def _list(options: argparse.Namespace) -> int:
    catalog.show_clauses(
        select_clauses(options.select, options.level, ALL_CLAUSES if options.select else CLAUSES)
    )
    return 0


def _explain(options: argparse.Namespace) -> int:
    catalog.explain(find_clause(options.clause, ALL_CLAUSES))
    return 0


def _backends(options: argparse.Namespace) -> int:
    catalog.show_backends(available_backends())
    return 0


def _new_backend(options: argparse.Namespace) -> int:
    print(*write_package(options.name), sep="\n")
    return 0
