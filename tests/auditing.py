import json
import os
import sys

from verdicts import TESTS, trainconform

JOBS = TESTS / "audit" / "jobs"
EXAMPLES = TESTS.parent / "examples" / "audit"
NO_LOG = {"keeps-history": "unsupported"}


def job(name, *arguments):
    return [sys.executable, JOBS / f"{name}_job.py", "{out}", *arguments]


def run_audit(tmp_path, command, *options, result="final*", path=None, cwd=None, env=(), **keywords):
    """The finished command. Its scratch folders are in tmp_path / "scratch"."""
    (tmp_path / "scratch").mkdir(exist_ok=True)
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch"), "OPENBLAS_NUM_THREADS": "1"}
    environment |= {"PATH": str(path)} if path else {}
    options = ("--result", result, *options) if result else options
    return trainconform(
        "audit", *options, "--", *command, cwd=cwd or tmp_path, env=environment | dict(env), **keywords
    )


def audited(tmp_path, command, *options, **keywords):
    """The JSON results, by clause without its area."""
    done = run_audit(tmp_path, command, "--json", tmp_path / "report.json", *options, **keywords)
    print(done.stdout, done.stderr)
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    outcomes = {each["outcome"] for each in results}
    assert done.returncode == (2 if outcomes <= {"not-run", "unsupported"} else "violation" in outcomes)
    assert "--keep" in options or not any((tmp_path / "scratch").iterdir())
    return {each["clause"].removeprefix("audit."): each for each in results}


def set_up(tmp_path):
    """What the last report says of how it was measured."""
    return "\n".join(json.loads((tmp_path / "report.json").read_text())["backend"]["options"])


def only(*names):
    return [word for name in names for word in ("--select", f"audit.{name}")]
