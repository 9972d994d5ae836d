"""Which entry of a saved state belongs to which parameter.

The weights are the best evidence, and they may be loaded after the optimizer. So a match that is not final is
made again at the first step, and only then refused if the order of the parameters is all that it rests on.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from trainref.device import DType
from trainref.optimizer.names import base_name
from trainref.optimizer.samples import Sample, Sampler, read_samples
from trainref.tensor import Tensor


class Match(NamedTuple):
    names: dict[Tensor, str]
    """The saved name of each parameter that has an entry."""
    is_final: bool
    """Whether loading weights could add nothing."""
    refusal: str = ""
    warning: str = ""
    late_warning: str = ""
    """For the first step, if the match is still not final."""


class Matcher(Protocol):
    def match(self, parameters: Mapping[str, Tensor]) -> Match: ...

    def samples(self) -> Mapping[str, Sample]:
        """Return the weights' samples that came with the state, by saved name."""


class Entry(NamedTuple):
    """What a match can know of a parameter, saved or present."""

    name: str
    shape: tuple[int, ...]
    sample: Sample | None
    has_slots: bool = True


@dataclass
class OwnMatcher:
    """For trainref's states, which have an entry for each parameter."""

    entries: list[Entry]

    def samples(self) -> dict[str, Sample]:
        return {entry.name: entry.sample for entry in self.entries if entry.sample}

    def match(self, parameters: Mapping[str, Tensor]) -> Match:
        samples = read_samples(Sampler(parameters).state()) if self.samples() else {}
        own = [Entry(name, tensor.array.shape, samples.get(name)) for name, tensor in parameters.items()]
        if samples and list(map(_exactly, own)) == list(map(_exactly, self.entries)):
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
        pairing.by_weights(lambda entry: entry.sample and (entry.name, entry.sample.age))
        renamed = [
            f"{saved.name} -> {name}"
            for name, saved in pairing.pairs.items()
            if name not in proven and base_name(name) != base_name(saved.name)
        ]
        guessed = pairing.in_order()

        is_final = all(
            _key(samples.get(name), parameters[name].dtype) == _key(saved.sample, parameters[name].dtype)
            for name, saved in pairing.pairs.items()
            if saved.has_slots and saved.sample
        )
        match = Match({parameters[name]: saved.name for name, saved in pairing.pairs.items()}, is_final)
        if guessed and samples:
            return match._replace(
                refusal=f"cannot tell which saved entry belongs to each of {guessed}: their names do not "
                "say, and nor do their weights. Load the weights that were saved with this state. If the "
                "names and the order are as they were, you may delete the state's 'weight_samples' instead."
            )
        if any(pairing.pairs[name].name != name for name in guessed):
            return match._replace(
                refusal=f"cannot tell which saved entry belongs to each of {guessed}: the state has other "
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
    """Rules take turns to pair what the earlier ones have left. None pairs two shapes, or makes a choice."""

    def __init__(self, own: list[Entry], saved: list[Entry], dtypes: list[DType]) -> None:
        self._own, self._saved, self._dtypes = own, saved, dtypes
        self._own_by_name = {entry.name: entry for entry in own}
        self.pairs: dict[str, Entry] = {}

    def by(
        self, key: Callable[[Entry], Hashable], own_key: Callable[[Entry], Hashable] | None = None
    ) -> None:
        """Pair those that are alone on both sides with their key. A key of None is no evidence."""
        self._pair(
            {
                own[0].name: saved[0]
                for own, saved in self._groups(key, own_key)
                if len(own) == len(saved) == 1
            }
        )

    def by_weights(self, also: Callable[[Entry], Hashable] = lambda entry: "") -> None:
        """Weights that are equal in one of the present types, since the model may have been cast."""

        def key(dtype: DType, entry: Entry) -> Hashable:
            return entry.sample and (_key(entry.sample, dtype), also(entry))

        for dtype in self._dtypes:
            self.by(partial(key, dtype))

    def by_layer(self) -> None:
        self._with_others(lambda sample: sample.layer, lambda name: base_name(name).rpartition(".")[2])

    def by_model(self) -> None:
        self._with_others(lambda sample: sample.model, base_name)

    def _with_others(self, holder: Callable[[Sample], int], place: Callable[[str], str]) -> None:
        """A parameter goes where the others of its holder have gone, if they agree."""
        sources = defaultdict(set)
        for name, saved in self.pairs.items():
            if (sample := self._own_by_name[name].sample) and saved.sample:
                sources[holder(sample)].add(holder(saved.sample))
        self.by(
            lambda entry: entry.sample and (place(entry.name), frozenset([holder(entry.sample)])),
            lambda entry: entry.sample and (place(entry.name), frozenset(sources[holder(entry.sample)])),
        )

    def by_nearness(self) -> None:
        """Weights of another step, or averaged ones, can confirm the order if they are much the nearest."""
        for own, saved in self._groups(lambda entry: entry.sample and base_name(entry.name)):
            rows = [[entry.sample.values for entry in side if entry.sample] for side in (own, saved)]
            if len(own) != len(saved) or len({len(values) for side in rows for values in side}) > 1:
                continue
            with np.errstate(all="ignore"):
                distances = np.array([np.linalg.norm(np.array(rows[1]) - row, axis=1) for row in rows[0]])
            in_order = distances.diagonal().copy()
            np.fill_diagonal(distances, np.inf)
            is_clear = 2 * in_order < np.minimum(distances.min(axis=0), distances.min(axis=1))
            self._pair({own[place].name: saved[place] for place in np.flatnonzero(is_clear)})

    def in_order(self) -> list[str]:
        """Pair the rest. Return the names of those for which it matters that this is a guess."""
        at_stake = {entry.shape for entry in self._saved if entry.has_slots}
        guessed = [entry.name for entry in self._own if entry.shape in at_stake]
        self.by(lambda entry: entry.name)
        for own, saved in self._groups(lambda entry: "any"):
            self._pair({one.name: other for one, other in zip(own, saved, strict=False)})
        # These differ in shape, which the caller reports.
        self._pair({one.name: other for one, other in zip(self._own, self._saved, strict=True)})
        return guessed

    def _groups(
        self, key: Callable[[Entry], Hashable], own_key: Callable[[Entry], Hashable] | None = None
    ) -> list[tuple[list[Entry], list[Entry]]]:
        groups: dict[Hashable, tuple[list[Entry], list[Entry]]] = defaultdict(lambda: ([], []))
        for side, (entries, key_of) in enumerate([(self._own, own_key or key), (self._saved, key)]):
            for entry in entries:
                if (found := key_of(entry)) is not None:
                    groups[entry.shape, found][side].append(entry)
        return list(groups.values())

    def _pair(self, pairs: Mapping[str, Entry]) -> None:
        if pairs:
            self.pairs |= pairs
            taken = {entry.name for entry in pairs.values()}
            self._own = [entry for entry in self._own if entry.name not in pairs]
            self._saved = [entry for entry in self._saved if entry.name not in taken]


def _exactly(entry: Entry) -> Hashable:
    return entry.name, entry.shape, entry.sample and (entry.sample.values.tobytes(), entry.sample.age)


def _key(sample: Sample | None, dtype: DType) -> bytes | None:
    with np.errstate(all="ignore"):
        return None if sample is None else sample.values.astype(dtype).tobytes()
