"""Audits generated scripts, and lists the wrong verdicts. In tests/: `python -m audit.generated 0-99`."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from audit.generated.checking import by_real_kills, by_the_audit, mismatches
from audit.generated.oracle import traits_of, verdicts_of
from audit.generated.recipes import DEFAULT_COUNT, covering_seeds, recipe_of
from audit.generated.scripts import script_of
from auditing import only


def seeds_in(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def show(recipe):
    print(script_of(recipe))
    for clause, outcomes in verdicts_of(recipe).items():
        print(f"# {clause}: {' or '.join(sorted(outcomes))}")


def main():
    parser = argparse.ArgumentParser(prog="python -m audit.generated", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=seeds_in, help="such as 7 or 0-99; by default those of CI")
    parser.add_argument("--show", action="store_true", help="print each script and its right verdicts")
    parser.add_argument("--kills", action="store_true", help="check the oracle by real kills, not the audit")
    parser.add_argument(
        "--select", action="append", default=[], metavar="CLAUSE", help="only this one, such as synced"
    )
    parser.add_argument("--where", nargs="+", default=[], metavar="FEATURE=VALUE", help="only such recipes")
    options = parser.parse_args()
    seeds = [seed for each in options.seeds for seed in each] or covering_seeds(DEFAULT_COUNT, traits_of)
    seeds = [seed for seed in seeds if set(options.where) <= set(str(recipe_of(seed)).split())]
    selection = only(*options.select)
    wrong = Counter()
    for seed in seeds:
        recipe = recipe_of(seed)
        if options.show:
            show(recipe)
            continue
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            found = (
                by_real_kills(recipe, folder) if options.kills else by_the_audit(recipe, folder, *selection)
            )
        if lines := mismatches(recipe, found):
            print(f"seed {seed}: {recipe}", *(line[:300] for line in lines), sep="\n    ", flush=True)
            wrong.update(line.partition(":")[0] for line in lines)
    if not options.show:
        print(f"scripts: {len(seeds)}; wrong verdicts: {dict(wrong) or 0}")
    return bool(wrong)


sys.exit(main())
