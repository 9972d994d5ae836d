"""Decides which entry of a saved state belongs to which parameter.

The weights are the best evidence, but they may be loaded after the optimizer. A match that is not final is
therefore made again at the first step, and is only then rejected if it rests on parameter order alone.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from trainref.device import DType
from trainref.optimizer.fingerprints import Fingerprint, Fingerprinter, read_fingerprints
from trainref.tensor import Parameter, Tensor


def state_names(parameters: Sequence[Tensor]) -> list[str]:
    """Name each parameter by its place in the model, such as "fc1.weight".

    The layers that all of them lie under are left out, so wrapping a model renames nothing. Parameters with
    one name, as in two separate models, are numbered in their order: "weight", "weight#2".
    """
    paths = [tensor.location.path() if isinstance(tensor, Parameter) else [] for tensor in parameters]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    counts: Counter[str] = Counter()
    names = []
    for path in paths:
        name = ".".join(path[shared:]) or "tensor"
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return names


def base_name(name: str) -> str:
    """Return the name without the number that only its order gave it."""
    return re.sub(r"#\d+$", "", name)


class Match(NamedTuple):
    names: dict[Tensor, str]
    """The saved name of each parameter that has an entry."""
    is_final: bool
    """True if loading weights could not change the match."""
    error: str = ""
    warning: str = ""
    late_warning: str = ""
    """For the first step, if the match is still not final."""


class Matcher(Protocol):
    def match(self, parameters: Mapping[str, Tensor]) -> Match: ...

    def fingerprints(self) -> Mapping[str, Fingerprint]:
        """Return the fingerprints that came with the state, by saved name."""


class ParamInfo(NamedTuple):
    """What matching knows about a saved or a live parameter."""

    name: str
    shape: tuple[int, ...]
    fingerprint: Fingerprint | None
    has_slots: bool = True


@dataclass
class OwnMatcher:
    """For trainref's states, which have an entry for each parameter."""

    entries: list[ParamInfo]

    def fingerprints(self) -> dict[str, Fingerprint]:
        return {entry.name: entry.fingerprint for entry in self.entries if entry.fingerprint}

    def match(self, parameters: Mapping[str, Tensor]) -> Match:
        fingerprints = read_fingerprints(Fingerprinter(parameters).state()) if self.fingerprints() else {}
        own = [ParamInfo(name, each.array.shape, fingerprints.get(name)) for name, each in parameters.items()]
        if fingerprints and list(map(_exactly, own)) == list(map(_exactly, self.entries)):
            return Match({tensor: name for name, tensor in parameters.items()}, is_final=True)
        dtypes = sorted({tensor.dtype for tensor in parameters.values()}, key=lambda each: -each.itemsize)
        pairing = _Pairing(own, self.entries, dtypes)
        pairing.by_weights()
        pairing.by_layer()
        pairing.by_weights(lambda entry: base_name(entry.name))
        proven = set(pairing.pairs)
        pairing.by(lambda entry: base_name(entry.name))
        pairing.by_model()
        pairing.by_nearness()
        pairing.by_model()
        pairing.by(lambda entry: "the only one left of its shape")
        # Equal weights say nothing. They keep their order if they were made in the same order too.
        pairing.by_weights(lambda entry: entry.fingerprint and (entry.name, entry.fingerprint.creation_rank))
        renamed = [
            f"{saved.name} -> {name}"
            for name, saved in pairing.pairs.items()
            if name not in proven and base_name(name) != base_name(saved.name)
        ]
        guessed = pairing.in_order()

        is_final = all(
            _key(fingerprints.get(name), parameters[name].dtype)
            == _key(saved.fingerprint, parameters[name].dtype)
            for name, saved in pairing.pairs.items()
            if saved.has_slots and saved.fingerprint
        )
        match = Match({parameters[name]: saved.name for name, saved in pairing.pairs.items()}, is_final)
        if guessed and fingerprints:
            return match._replace(
                error=f"cannot tell which saved entry belongs to each of {guessed}: their names do not "
                "say, and nor do their weights. Load the weights that were saved with this state. If the "
                "names and the order are as they were, you may delete the state's 'weight_samples' instead."
            )
        if any(pairing.pairs[name].name != name for name in guessed):
            return match._replace(
                error=f"cannot tell which saved entry belongs to each of {guessed}: the state has other "
                f"names, {[pairing.pairs[name].name for name in guessed]}. Rename its entries to match."
            )
        notes = []
        if renamed:
            notes.append(f"the state names parameters differently; matched by shape: {', '.join(renamed)}")
        if guessed:
            notes.append(
                f"the state has no 'weight_samples', so {guessed} are taken to be in the order that they had"
            )
        return match._replace(warning="; ".join(notes))


class _Pairing:
    """Each rule pairs what the earlier ones left. No rule pairs different shapes, or guesses."""

    def __init__(self, own: list[ParamInfo], saved: list[ParamInfo], dtypes: list[DType]) -> None:
        self._own, self._saved, self._dtypes = own, saved, dtypes
        self._own_by_name = {entry.name: entry for entry in own}
        self.pairs: dict[str, ParamInfo] = {}

    def by(
        self, key: Callable[[ParamInfo], Hashable], own_key: Callable[[ParamInfo], Hashable] | None = None
    ) -> None:
        """Pair the entries whose key is unique on both sides. A key of None matches nothing."""
        self._pair(
            {
                own[0].name: saved[0]
                for own, saved in self._groups(key, own_key)
                if len(own) == len(saved) == 1
            }
        )

    def by_weights(self, also: Callable[[ParamInfo], Hashable] = lambda entry: "") -> None:
        """Pair weights that are equal in one of the live dtypes, since the model may have been cast."""

        def key(dtype: DType, entry: ParamInfo) -> Hashable:
            return entry.fingerprint and (_key(entry.fingerprint, dtype), also(entry))

        for dtype in self._dtypes:
            self.by(partial(key, dtype))

    def by_layer(self) -> None:
        self._with_others(lambda each: each.layer, lambda name: base_name(name).rpartition(".")[2])

    def by_model(self) -> None:
        self._with_others(lambda fingerprint: fingerprint.model, base_name)

    def _with_others(self, holder: Callable[[Fingerprint], int], place: Callable[[str], str]) -> None:
        """Pair a parameter as the others of its layer or model were paired, if they agree."""
        sources = defaultdict(set)
        for name, saved in self.pairs.items():
            if (fingerprint := self._own_by_name[name].fingerprint) and saved.fingerprint:
                sources[holder(fingerprint)].add(holder(saved.fingerprint))
        self.by(
            lambda each: each.fingerprint and (place(each.name), frozenset([holder(each.fingerprint)])),
            lambda each: (
                each.fingerprint and (place(each.name), frozenset(sources[holder(each.fingerprint)]))
            ),
        )

    def by_nearness(self) -> None:
        """Confirm the order if each weight is by far the nearest, as another step's would be."""
        for own, saved in self._groups(lambda entry: entry.fingerprint and base_name(entry.name)):
            rows = [[each.fingerprint.values for each in side if each.fingerprint] for side in (own, saved)]
            if len(own) != len(saved) or len({len(values) for side in rows for values in side}) > 1:
                continue
            with np.errstate(all="ignore"):
                distances = np.array([np.linalg.norm(np.array(rows[1]) - row, axis=1) for row in rows[0]])
            in_order = distances.diagonal().copy()
            np.fill_diagonal(distances, np.inf)
            is_clear = 2 * in_order < np.minimum(distances.min(axis=0), distances.min(axis=1))
            self._pair({own[place].name: saved[place] for place in np.flatnonzero(is_clear)})

    def in_order(self) -> list[str]:
        """Pair the rest by order. Return the names for which a wrong guess would matter."""
        with_slots = {entry.shape for entry in self._saved if entry.has_slots}
        guessed = [entry.name for entry in self._own if entry.shape in with_slots]
        self.by(lambda entry: entry.name)
        for own, saved in self._groups(lambda entry: "any"):
            self._pair({one.name: other for one, other in zip(own, saved, strict=False)})
        # These differ in shape, which the caller reports.
        self._pair({one.name: other for one, other in zip(self._own, self._saved, strict=True)})
        return guessed

    def _groups(
        self, key: Callable[[ParamInfo], Hashable], own_key: Callable[[ParamInfo], Hashable] | None = None
    ) -> list[tuple[list[ParamInfo], list[ParamInfo]]]:
        groups: dict[Hashable, tuple[list[ParamInfo], list[ParamInfo]]] = defaultdict(lambda: ([], []))
        for side, (entries, key_of) in enumerate([(self._own, own_key or key), (self._saved, key)]):
            for entry in entries:
                if (found := key_of(entry)) is not None:
                    groups[entry.shape, found][side].append(entry)
        return list(groups.values())

    def _pair(self, pairs: Mapping[str, ParamInfo]) -> None:
        if pairs:
            self.pairs |= pairs
            taken = {entry.name for entry in pairs.values()}
            self._own = [entry for entry in self._own if entry.name not in pairs]
            self._saved = [entry for entry in self._saved if entry.name not in taken]


def _exactly(entry: ParamInfo) -> Hashable:
    found = entry.fingerprint
    return entry.name, entry.shape, found and (found.values.tobytes(), found.creation_rank)


def _key(fingerprint: Fingerprint | None, dtype: DType) -> bytes | None:
    with np.errstate(all="ignore"):
        return None if fingerprint is None else fingerprint.values.astype(dtype).tobytes()
