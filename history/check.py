"""Run the general clauses on the release that has a public bug, and on the one that fixed it.

    python history/check.py FOLDER [NAME ...]

Each NAME.toml here describes one pair. A bug is caught only if the pair's `clause` fails on the first
release, with the pair's `finding`, and passes on the second. Each release gets an environment in FOLDER, on
top of this one, which has torch and the suite. With `no_deps`, the first requirement is installed without
those that it declares. Exits with 1 if a bug is missed.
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
from trainconform.harness.excuses import matches

HERE = Path(__file__).resolve().parent
FAILED = ("violation", "known")


def install(folder, requirements, no_deps):
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "outer.pth").write_text("".join(lines))
    python = folder / "bin" / "python"
    pip = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    if no_deps:
        release, *requirements = requirements
        subprocess.run([*pip, "--no-deps", release], check=True)
    subprocess.run([*pip, f"torch=={TESTED_VERSIONS['torch']}", *requirements], check=True)
    return python


def result_of(pair, release, folder):
    python, report = install(folder, pair[release], pair.get("no_deps")), folder / "report.json"
    report.unlink(missing_ok=True)
    command = [
        python,
        "-m",
        "trainconform",
        "run",
        pair["backend"],
        "--select",
        pair["clause"],
        "--json",
        report,
    ]
    environment = os.environ | pair.get("environment", {})
    done = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True)
    if not report.exists():
        sys.exit(f"{folder.name} gave no report:\n{done.stderr}")
    (result,) = json.loads(report.read_text())["results"]
    return result


def finding(result):
    if result["outcome"] not in FAILED:
        return result["message"]
    return f"{result['subject']}: expected {result['expected']}; actual: {result['actual']}"


def check(path, folder):
    """Print the pair's row, and return whether its bug is caught."""
    pair = tomllib.loads(path.read_text())
    good = "fixed" if "fixed" in pair else "earlier"  # a bug that has no fix yet
    before, after = (
        result_of(pair, release, folder / f"{path.stem}-{release}") for release in ("buggy", good)
    )
    # A failure for another reason, such as an old release's quarrel with today's torch, does not count.
    fails = before["outcome"] in FAILED and matches(finding(before), [pair["finding"]])
    is_caught = fails and after["outcome"] == "pass"
    verdict = f"caught by {pair['clause']}" if is_caught else "missed"
    print(f"{path.stem}: {pair['buggy'][0]} against {pair[good][0]} ({good}): {verdict}", flush=True)
    if not is_caught:
        for release, result in (("buggy", before), (good, after)):
            print(f"  {release}: {result['outcome']} {finding(result)}", flush=True)
    return is_caught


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
