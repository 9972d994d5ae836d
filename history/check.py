"""Run the general clauses on the release that has a public bug, and on the one that fixed it.

    python history/check.py FOLDER [NAME ...]

Each NAME.toml here describes one pair. A bug is caught only if a clause fails on the first release and passes
on the second. Each release gets an environment in FOLDER, on top of this one, which has torch and the suite.
Exits with 1 if a pair's `expected` clause does not catch it.
"""

import argparse
import json
import os
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from trainconform.adapters import TESTED_VERSIONS

HERE = Path(__file__).resolve().parent
FAILED = ("violation", "known")


def install(folder, requirements):
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "outer.pth").write_text("".join(lines))
    python = folder / "bin" / "python"
    torch = f"torch=={TESTED_VERSIONS['torch']}"
    subprocess.run([python, "-m", "pip", "install", "--quiet", torch, *requirements], check=True)
    return python


def outcomes(pair, release, folder):
    python, report = install(folder, pair[release]), folder / "report.json"
    report.unlink(missing_ok=True)
    selection = [word for glob in pair["clauses"] for word in ("--select", glob)]
    command = [python, "-m", "trainconform", "run", pair["backend"], *selection, "-n", "2", "--json", report]
    environment = os.environ | pair.get("environment", {})
    done = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True)
    if not report.exists():
        sys.exit(f"{folder.name} gave no report:\n{done.stderr}")
    return {result["clause"]: result["outcome"] for result in json.loads(report.read_text())["results"]}


def check(path, folder):
    """Print the pair's row, and return whether it is as its file says."""
    pair = tomllib.loads(path.read_text())
    good = "fixed" if "fixed" in pair else "earlier"  # a bug that has no fix yet
    on_buggy, on_good = (
        outcomes(pair, release, folder / f"{path.stem}-{release}") for release in ("buggy", good)
    )
    catching = [clause for clause in on_buggy if on_buggy[clause] in FAILED and on_good[clause] == "pass"]
    verdict = f"caught by {', '.join(catching)}" if catching else "missed"
    print(f"{path.stem}: {pair['buggy'][0]} against {pair[good][0]} ({good}): {verdict}", flush=True)
    return pair["expected"] in catching if "expected" in pair else not catching


def main():
    pairs = {path.stem: path for path in sorted(HERE.glob("*.toml"))}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the environments go")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"some of {', '.join(pairs)}; by default all"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name.lower() not in pairs]:
        parser.error(f"there is no pair {unknown[0]!r}")
    results = [check(pairs[name.lower()], arguments.folder.resolve()) for name in arguments.names or pairs]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
