"""An adapter's `framework_lacks` and `adapter_lacks`: checks them, and words an `unsupported` result."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from trainconform.backend.base import Backend
from trainconform.backend.features import FEATURES
from trainconform.backend.parallel import ParallelPart
from trainconform.backend.part import AdapterError, LackingIn, Part, Unsupported
from trainconform.errors import UsageError, did_you_mean

_DECLARATIONS: dict[LackingIn, str] = {"framework": "framework_lacks", "adapter": "adapter_lacks"}


@dataclass(frozen=True)
class Gap:
    lacking_in: LackingIn
    why: str


@dataclass(frozen=True)
class Explanation:
    lacking_in: LackingIn
    message: str
    notes: list[str]


def declared_gaps(backend: Backend) -> dict[str, Gap]:
    """By feature. Raises `UsageError` for what can be seen to be wrong without making a part."""
    gaps: dict[str, Gap] = {}
    for lacking_in, attribute in _DECLARATIONS.items():
        declared, where = getattr(backend, attribute), f"{type(backend).__name__}.{attribute}"
        if not isinstance(declared, Mapping):
            raise UsageError(f'{where} must be like {{"trainer.hooks": "why"}}; found {declared!r}')
        for key, why in declared.items():
            if key not in FEATURES:
                hint = did_you_mean(str(key), FEATURES)
                raise UsageError(f"{where} lists {key!r}, which is not an optional feature.{hint}")
            if not (isinstance(why, str) and why.strip()):
                raise UsageError(f"{where} must give a reason for {key!r}; found {why!r}")
            if key in gaps:
                raise UsageError(f"{where} lists {key!r}, and so does framework_lacks")
            gaps[key] = Gap(lacking_in, " ".join(why.split()))
    if backend.stores and (where := _own_gaps(backend).get("stores", "")):
        raise UsageError(f"{where} lists 'stores', but `stores` is {backend.stores!r}")
    return gaps


def _own_gaps(backend: Backend) -> dict[str, str]:
    """Where each is declared. Inherited ones are left out, since a subclass may add what its base lacks."""
    return {
        key: f"{type(backend).__name__}.{attribute}"
        for attribute in _DECLARATIONS.values()
        if attribute in vars(type(backend)) or attribute in vars(backend)
        for key in getattr(backend, attribute)
    }


def check_not_declared_lacking(backend: Backend, method: str, part: Part) -> None:
    """Raises `AdapterError` if this part, or something that it has, is declared as lacking."""
    own = _own_gaps(backend)
    parts = {method: part}
    if isinstance(part, ParallelPart) and any(key.startswith("parallel.trainer.") for key in own):
        with suppress(Unsupported):
            parts["parallel.trainer"] = part.trainer()
    for key, where in own.items():
        owner = parts.get(key.rpartition(".")[0])
        if key == method:
            raise AdapterError(f"{where} lists {key!r}, but {method}() returns that part")
        if isinstance(owner, Part) and (evidence := _evidence(owner, key)):
            raise AdapterError(f"{where} lists {key!r}, but {evidence}")


def _evidence(part: Part, key: str) -> str:
    """What shows that the part has the feature; empty if it has not."""
    feature, name = FEATURES[key], type(part).__name__
    if feature.is_field:
        return f"{name}.supports lists it too" if feature.members[0] in part.supports else ""
    base = next(each for each in reversed(type(part).__mro__) if each.__name__ == feature.owner)
    written = all(getattr(type(part), member) is not getattr(base, member) for member in feature.members)
    return f"{name} defines {', '.join(feature.members)}" if written else ""


def explain(reason: Unsupported, framework: str, gaps: Mapping[str, Gap], on_ranks: bool) -> Explanation:
    key = reason.feature
    if on_ranks and key.startswith("trainer.") and (f"parallel.{key}" in gaps or key not in gaps):
        key = f"parallel.{key}"
    gap = gaps.get(key)
    if not key or (reason.lacking_in and not gap):
        return Explanation(reason.lacking_in, str(reason), [])
    name, api = FEATURES[key].name, f"in the adapter API, that is {FEATURES[key].api}"
    if not gap:
        message = f"the adapter does not cover {name}, and does not say whether the framework lacks that too"
        advice = f"to say which, list {key!r} in framework_lacks or adapter_lacks"
        return Explanation("", message, [f"{api}; {advice}"])
    if gap.lacking_in == "framework":
        return Explanation("framework", f"{framework} lacks {name}: {gap.why}", [api])
    return Explanation("adapter", f"the adapter does not cover {name}, so this is untested: {gap.why}", [api])
