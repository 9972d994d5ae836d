"""Puts `*` for the parts of a scenario or a finding that differ from run to run."""

import re

_VOLATILE = re.compile(
    r"""
      [^\s'"(\[=]*/trainconform-\w{8}(?:/tmp\b)?(?:/[a-z0-9_]{8}\b){0,2}  # a scratch folder
    | (?<![a-z])tmp[a-z0-9_]{8}\b                                         # a name from tempfile
    | \b0x[0-9a-f]{8,}\b                                                  # an address
    | (?<![0-9a-f])[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}          # a UUID
    | (?:(?<=\bpid\ )|(?<=\bpid=)|(?<=\bpid\(s\)\ ))\d+
    | [\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]+                      # what a terminal cannot show
    """,
    re.VERBOSE,
)
_DURATION = re.compile(r"\b\d+(?:\.\d+)?(?:e[+-]\d+)?(?= ?(?:s|ms|seconds)\b)")


def masked_scenario(scenario: str) -> str:
    """Durations stay: in a scenario they are settings."""
    return _VOLATILE.sub("*", " ".join(scenario.split()))


def masked_finding(finding: str) -> str:
    return _DURATION.sub("*", masked_scenario(finding))
