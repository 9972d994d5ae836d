"""Reports with chosen contents."""

import json

from trainconform.audit.judge import AUDIT_CLAUSES
from trainconform.clauses import CLAUSES
from trainconform.spec import ALL_CLAUSES

MARKUP = (
    "</template></title><img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
)


def result(clause, outcome="pass", **fields):
    level = ALL_CLAUSES[clause].level if clause in ALL_CLAUSES else "core"
    finding = (
        {"subject": "steps", "expected": "4", "actual": "5"} if outcome in ("violation", "known") else {}
    )
    rerun = f"trainconform run mine --select {clause}"
    return {"clause": clause, "level": level, "outcome": outcome, "rerun": rerun, **finding, **fields}


def document(name, *results, among=(), version="1.0", device="cpu", **top):
    """The clauses in `among` pass, unless they have a result."""
    found = {clause: result(clause) for clause in among} | {each["clause"]: each for each in results}
    backend = {"name": name, "version": version, "device": device}
    return {"format": 1, "backend": backend, "results": list(found.values()), **top}


def whole_run(name, *results, **top):
    return document(name, *results, among=CLAUSES, **top)


def audit(command, *results, among=AUDIT_CLAUSES, **top):
    return document(command, *results, among=among, version="", device="", **top)


def hostile(text, device="cpu"):
    """That text in every field that is shown."""
    names = [
        "message",
        "scenario",
        "subject",
        "expected",
        "actual",
        "rerun",
        "output",
        "cause",
        "fix",
        "timeline",
        "partial",
        "untried",
    ]
    texts = dict.fromkeys(names, text) | {
        name: [text] for name in ("notes", "incomplete", "glue", "passes_with")
    }
    point = {"at": 1, "expected": [1], "actual": [2]}
    series = [{"name": text, "shows": text, "points": [point]}]
    texts["comparison"] = {"axis": text, "restart": 0, "first": 1, "series": series}
    known = {"reason": text, "link": "javascript:alert(1)", "cure": text, "disclaimed": True}
    backend = {"name": text, "version": text, "device": device, "store": text, "packages": {text: text}}
    return {
        "format": 1,
        "backend": backend | {name: [text] for name in ("options", "glue", "notes")},
        "selection": {"select": [text], "level": [text]},
        "results": [
            result("state.round-trip", "known", known=known, **texts),
            result(f"{text}.first", "violation", level=text, **texts),
            result(f"later.{text}", "not-run", level=text, message=f"\ud800\x1b[31m{text}"),
        ],
    }


def saved(folder, *documents):
    paths = [folder / f"report-{number}.json" for number in range(len(documents))]
    for path, each in zip(paths, documents, strict=True):
        path.write_text(json.dumps(each))
    return paths
