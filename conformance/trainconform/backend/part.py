"""The base class of an adapter's parts, and the exceptions that leave a clause without a verdict."""

from collections.abc import Collection
from dataclasses import field, fields
from typing import Any, TypeVar

from trainconform.errors import did_you_mean

T = TypeVar("T")


class NoVerdict(Exception):
    """The clause was not measured. Never a pass, and never the framework's fault."""


class Unsupported(NoVerdict):
    """The framework has no such feature."""


class NotRun(NoVerdict):
    """Something that the clause needs is missing here. The message names it, and how to get it."""


class AdapterError(NoVerdict):
    """The adapter broke the protocol."""


def feature(default: T) -> T:
    """An optional field of a plan. It keeps its default unless the adapter lists it in `supports`.

    So a field added later is never silently ignored by an adapter written earlier.
    """
    return field(default=default, metadata={"feature": True})


class Part:
    """One area of a framework. The suite makes a new one in each child process."""

    supports: Collection[str] = ()
    """The optional fields of this part's plan that the adapter honours."""

    def _accepts(self, name: str) -> bool:
        return name in self.supports


def lacks(part: Part, plan: Any) -> str:
    """Why the part cannot run the plan; empty if it can."""
    defaults = {entry.name: entry.default for entry in fields(plan) if entry.metadata}
    for name in part.supports:
        if name not in defaults:
            raise AdapterError(
                f"{type(part).__name__}.supports lists {name!r}, which is not an optional field of "
                f"{type(plan).__name__}.{did_you_mean(str(name), defaults)}"
            )
    for name, default in defaults.items():
        if getattr(plan, name) != default and not part._accepts(name):
            return f"the adapter does not support {type(plan).__name__}.{name}"
    return ""


def check_supported(part: Part, plan: Any) -> None:
    if reason := lacks(part, plan):
        raise Unsupported(reason)
