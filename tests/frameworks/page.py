"""Rewrites the generated tables of docs/frameworks.md. Run: PYTHONPATH=tests python -m frameworks.page"""

import re
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

from frameworks.expected import EXPECTED, deviations, lacks, listed, outcomes, outcomes_on_a_store
from trainconform.adapters import find_target
from trainconform.backend.features import FEATURES
from trainconform.clauses import CLAUSES, RUN_CLAUSES

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "frameworks.md"
GENERATED = re.compile(r"<!-- generated: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
LEVELS = ("core", "strict", "paddle")


def table(*rows):
    header, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def ids(clauses):
    return ", ".join(f"`{clause}`" for clause in clauses)


def summary():
    rows = []
    for backend in EXPECTED:
        counts = Counter(outcomes(backend).values())
        core = {entry.clause for entry in deviations(backend) if CLAUSES[entry.clause].level == "core"}
        version = find_target(backend).tested_versions[backend]
        known = f"{counts['known']} ({len(core)})"
        rows.append([f"[{backend}](#{backend})", version, counts["pass"], known, counts["unsupported"]])
    return table(["Backend", "Tested version", "Pass", "Fail (core)", "Unsupported"], *rows)


def what_happens(entry):
    # The prefix is long for a table, where it would begin every other row.
    text = entry.reason.replace("In PaddleSpeech, not in Paddle itself:", "PaddleSpeech:")
    text = re.sub(r"([*<]|\b_)", r"\\\1", text)
    if entry.cure:
        text += f" **Passes with** {entry.cure.removesuffix('.')}."
    text += " *Documented.*" if entry.disclaimed else ""
    return text + (f" [Details]({entry.link})" if entry.link else "")


def failures(entries):
    rows = defaultdict(list)
    for entry in entries:
        rows[LEVELS.index(RUN_CLAUSES[entry.clause].level), what_happens(entry)].append(entry.clause)
    body = [
        [ids(clauses), LEVELS[level], text]
        for (level, text), clauses in sorted(rows.items(), key=lambda row: (row[0][0], row[1]))
    ]
    return table(["Fails", "Level", "What happens"], *body)


def verdicts(backend):
    paragraphs = [failures(deviations(backend))]
    if left := listed(backend, "left-to-user"):
        paragraphs.append(f"Left to the user, and so `unsupported`: {ids(left)}.")
    for label, keys in zip(("Not in the framework", "Not in the adapter"), lacks(backend), strict=True):
        if keys:
            paragraphs.append(f"{label}: {'; '.join(FEATURES[key].name for key in keys)}.")
    return "\n\n".join(paragraphs)


def on_a_store(backend):
    counts = Counter(outcomes_on_a_store(backend).values())
    words = {"pass": "pass", "known": "fail", "not-run": "are `not-run`"}
    line = ", ".join(f"{counts[outcome]} {word}" for outcome, word in words.items() if counts[outcome])
    return f"Of the clauses that apply, {line}.\n\n{failures(deviations(backend, 's3'))}"


def history():
    rows = []
    for path in sorted(ROOT.glob("history/*.toml")):
        bug = tomllib.loads(path.read_text())
        buggy, good = (
            pins[0].partition("==")[2] for pins in (bug["buggy"], bug.get("fixed") or bug["earlier"])
        )
        fixed = good if "fixed" in bug else f"Not yet; {good} predates it"
        rows.append([f"[{bug['title']}]({bug['link']})", buggy, fixed, ids([bug["clause"]])])
    return table(["Bug", "Buggy", "Fixed", "Caught by"], *rows)


def current_page():
    def generate(match):
        name = match[1]
        if name.endswith("_s3"):
            text = on_a_store(name.removesuffix("_s3"))
        else:
            text = verdicts(name) if name in EXPECTED else {"summary": summary, "history": history}[name]()
        return f"<!-- generated: {name} -->\n{text}\n<!-- end -->"

    return GENERATED.sub(generate, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
