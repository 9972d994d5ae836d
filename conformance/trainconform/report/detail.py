"""One result, spelled out as a good compiler spells out an error."""

import json
from collections import Counter

from trainconform.report.masking import masked_finding, masked_scenario
from trainconform.result import Outcome, Result
from trainconform.spec import ALL_CLAUSES

_OUTPUT_LINES = 15
_EXCUSED_SHOWN = 10
_DISCLAIMED = {
    True: "The framework's docs say that it behaves this way.",
    False: "The framework's docs do not mention this.",
    None: "",
}
_LACKING = {
    "framework": "The framework lacks this, so there is nothing to test.",
    "adapter": "The gap is in the adapter. It is no verdict on the framework.",
    "neither": "The clause does not apply.",
}


def label(result: Result) -> str:
    return "stale" if result.stale else result.outcome


def qualifiers(result: Result) -> list[str]:
    """What must be read with the outcome, wherever that is shown."""
    words = [f"partial: {result.partial}"] if result.partial else []
    words += ["incomplete"] if result.incomplete else []
    return words + [f"passes with {option}" for option in result.passes_with]


def heading(result: Result) -> str:
    return "; ".join([f"{label(result)}: {result.clause} ({result.level})", *qualifiers(result)])


def fields(result: Result) -> list[tuple[str, str]]:
    clause = ALL_CLAUSES.get(result.clause)  # a report may be from a later version
    rows = [("clause", clause.sentence)] if clause else []
    if result.outcome.is_failure and result.subject:
        rows += [("scenario", result.scenario), ("checked", result.subject)]
        rows += [("expected", result.expected), ("actual", result.actual)]
        rows += [("timeline", result.timeline), ("cause", result.cause)]
        rows += [("cost", clause.cost)] if clause else []
        # The clause's general advice may be what the script already does.
        has_setting = result.outcome == Outcome.KNOWN and result.known and result.known.get("cure")
        rows.append(("advice" if has_setting else "fix", result.fix or (clause.cure if clause else "")))
    elif result.outcome == Outcome.UNSUPPORTED:
        rows += [("why", result.message), ("so", _LACKING.get(result.lacking_in, ""))]
    else:
        rows.append(("problem", result.message))
    # A violation that its clause's known deviations do not cover must not look explained.
    if (known := result.known) and result.outcome != Outcome.VIOLATION:
        rows += [("known", result.reason), ("docs", _DISCLAIMED[known.get("disclaimed")])]
        rows += [("link", known.get("link", "")), ("fix", known.get("cure", ""))]
    rows += _other_excused(result)
    rows.append(("untried", result.untried))
    rows += [("missing", reason) for reason in result.incomplete if reason != result.message]
    rows += [("glue", job) for job in result.glue]
    rows += [("note", note) for note in result.notes]
    rows += [("output", "\n".join(result.output.splitlines()[-_OUTPUT_LINES:])), ("rerun", result.rerun)]
    return [(name, text) for name, text in rows if text]


def verbatim(result: Result) -> list[str]:
    """The fields whose lines must not be wrapped. A fix for this very cause may hold code."""
    return ["output", "rerun", "timeline", *(["fix"] if result.fix else [])]


def _other_excused(result: Result) -> list[tuple[str, str]]:
    others = result.excused[1:] if result.outcome == Outcome.KNOWN else result.excused
    reasons = Counter(each["reason"] for each in others)
    rows = [
        ("also", f"{count} known, elsewhere in the clause: {reason}") for reason, count in reasons.items()
    ]
    rows += [("excused", f"{each['scenario']}\n{each['finding']}") for each in others[:_EXCUSED_SHOWN]]
    if len(others) > _EXCUSED_SHOWN:
        rows.append(("excused", f"{len(others) - _EXCUSED_SHOWN} more, which the JSON report lists"))
    return rows


def entry_for(violation: Result, on_store: bool = False) -> str:
    """A known deviation, in TOML, that excuses just this."""
    texts = {
        "clause": violation.clause,
        "scenario": masked_scenario(violation.scenario) or "*",
        "finding": masked_finding(violation.message),
        **({"storage": "s3"} if on_store else {}),
        "versions": "*",
        "reason": "Say why here.",
    }
    lines = [f"{key} = {json.dumps(text, ensure_ascii=False)}" for key, text in texts.items()]
    return "\n".join(["[[deviation]]", *lines])


def remarks(result: Result) -> list[str]:
    """All that a pass has to say."""
    lines = [f"partial: {result.partial}"] if result.partial else []
    lines += [f"incomplete: {reason}" for reason in result.incomplete]
    return [*lines, *(f"glue: {job}" for job in result.glue), *result.notes]


def as_text(result: Result) -> str:
    rows = [f"  {name:<9} {text}".replace("\n", "\n" + " " * 12) for name, text in fields(result)]
    return "\n".join([heading(result), *rows])
