"""Runs a state, snapshot or resume clause in eager mode, and again on a captured graph."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from typing import Any

from trainconform.backend import StatePart, Unsupported
from trainconform.backend.part import NoVerdict
from trainconform.harness import verdict
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import Remarks, Violation, note


class Mode(StrEnum):
    EAGER = "eager"
    GRAPH = "graph"

    @property
    def graph(self) -> bool:
        return self is Mode.GRAPH


def in_both_modes(check: Callable[[Any, Mode], None]) -> Callable[[Any], None]:
    """A decorator that goes under `clause`, on a function whose second parameter is the mode.

    The wrapper always runs in the suite's process, so that a hang or a crash is labelled with its mode too.
    """
    first, _ = inspect.signature(check).parameters.values()
    in_child = first.annotation is StatePart

    @functools.wraps(check)
    def both(subject: Any) -> None:
        tried = []
        try:
            for mode in Mode:
                try:
                    with verdict.excusing(replace(verdict.excuses(), opening=f"{mode} mode")):
                        if in_child:
                            subject.call(_unwrapped, both, mode)
                        else:
                            check(subject, mode)
                except Violation as violation:
                    tried.append(mode)
                    violation.scenario = f"{mode} mode; {violation.scenario}".removesuffix("; ")
                    if not verdict.goes_on_after(violation):
                        raise
                    rest = f"in {mode} mode, whatever comes after the known deviation"
                    verdict.add_remarks(Remarks(untried=[rest]))
                except NoVerdict as reason:
                    if not mode.graph:
                        raise
                    if not isinstance(reason, Unsupported):
                        raise type(reason)(f"in graph mode, {reason}") from None
                    note(f"not tried in graph mode: {reason}")
                else:
                    tried.append(mode)
        finally:
            if tried:
                note(f"modes tried: {', '.join(tried)}")

    takes = first.replace(annotation=Remote[StatePart]) if in_child else first
    vars(both)["__signature__"] = inspect.Signature([takes])
    both.__doc__ = f"{inspect.getdoc(check)}\n\nRuns in eager and graph mode."
    return both


def _unwrapped(state: StatePart, both: Callable[[Any], None], mode: Mode) -> None:
    # Only the wrapper can be pickled: it has taken the function's name.
    inspect.unwrap(both)(state, mode)
