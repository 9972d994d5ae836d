"""The base class of an adapter's parts, and the exceptions that leave a clause without a verdict."""

from collections.abc import Collection
from dataclasses import field, fields
from typing import Any, Literal, TypeVar, get_args

from trainconform.backend.features import FEATURES, KEYS
from trainconform.errors import did_you_mean

T = TypeVar("T")
LackingIn = Literal["framework", "adapter", "neither", ""]


class NoVerdict(Exception):
    """The clause was not measured. Never a pass, and never the framework's fault."""


class Unsupported(NoVerdict):
    """A feature is absent. `lacking_in` says from what, or is "neither" if the clause does not apply."""

    lacking_in: LackingIn = ""
    feature: str = ""
    """Its key in `FEATURES`, if it has one. What the adapter declares of it then words the result."""

    def __init__(self, *message: object, lacking_in: LackingIn = "", feature: str = "") -> None:
        if lacking_in not in get_args(LackingIn):
            raise AdapterError(
                f'`lacking_in` must be "framework", "adapter" or "neither"; found {lacking_in!r}'
            )
        if feature and feature not in FEATURES:
            raise AdapterError(f"{feature!r} is not an optional feature.{did_you_mean(feature, FEATURES)}")
        super().__init__(*message)
        self.lacking_in, self.feature = lacking_in, feature


def absent(key: str) -> Unsupported:
    """For a feature that the adapter left out. The text is for a note, if the clause can do without it."""
    return Unsupported(f"the adapter does not cover {FEATURES[key].name} ({FEATURES[key].api})", feature=key)


class NotRun(NoVerdict):
    """Something that the clause needs is missing here. The message names it, and how to get it."""


class AdapterError(NoVerdict):
    """The adapter broke the protocol."""


def feature(default: T) -> T:
    """An optional field of a plan. It keeps its default unless the adapter lists it in `supports`.

    So a field added later is never silently ignored by an adapter written earlier. Give each one a plain
    name in `FEATURES`.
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
    try:
        check_supported(part, plan)
    except Unsupported as reason:
        return str(reason)
    return ""


def check_supported(part: Part, plan: Any) -> None:
    defaults = {entry.name: entry.default for entry in fields(plan) if entry.metadata}
    for name in part.supports:
        if name not in defaults:
            raise AdapterError(
                f"{type(part).__name__}.supports lists {name!r}, which is not an optional field of "
                f"{type(plan).__name__}.{did_you_mean(str(name), defaults)}"
            )
    for name, default in defaults.items():
        if getattr(plan, name) != default and not part._accepts(name):
            raise absent(KEYS[type(plan).__name__, name])
