"""Reading the state of Paddle's Adam, AdamW and SGD.

Its keys, such as "linear_0.w_0_moment1_0", come from counters in the process that wrote it and say nothing
of the model. But Paddle's file of weights has the same names, and a parameter remembers the name that it was
loaded from. Failing that, the keys are in the order of the optimizer's parameters, and the counters in the
order in which those were made.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainref.arguments import check_type
from trainref.device import is_half
from trainref.optimizer.fingerprints import Fingerprint, creation_ranks
from trainref.optimizer.matching import Match
from trainref.optimizer.sharding import MASTER, Slots
from trainref.tensor import Parameter, Tensor

_KEY = re.compile(
    r"(?P<parameter>.+?)(_fp32_master_\d+)?_(?P<slot>moment1|moment2|beta1_pow_acc|beta2_pow_acc)_\d+"
)
_NUMBER = re.compile(r"\d+")


def read_paddle_slots(state: Mapping[str, Any], kind: str, has_moments: bool) -> dict[str, Slots]:
    """Return the moments, powers and master weights, by Paddle's name. The caller checks them."""
    entries: dict[str, Slots] = defaultdict(dict)
    for key, value in state.items():
        if key == "master_weights":
            continue
        match = _KEY.fullmatch(str(key))
        if match is None or not has_moments:
            raise ValueError(f"the state is not from {kind}, trainref's or Paddle's: it has the key {key!r}")
        slots = entries[match["parameter"]]
        if match["slot"].startswith("moment"):
            slots[match["slot"]] = value
        else:
            power = np.asarray(value)
            slots[match["slot"].replace("pow_acc", "power")] = power.item() if power.size == 1 else value
    masters = state.get("master_weights", {})
    check_type("the state's 'master_weights'", masters, Mapping)
    for name, master in masters.items():
        entries[str(name)][MASTER] = master
    return dict(entries)


def owners(count: int, parameters: Sequence[Tensor], has_moments: bool) -> list[Tensor]:
    """Return the parameters that Paddle keeps a state for: none that is frozen, and for SGD only halves."""
    stateful = [parameter for parameter in parameters if has_moments or is_half(parameter.dtype)]
    trainable = [parameter for parameter in stateful if not parameter.stop_gradient]
    for candidates in (stateful, trainable):
        if len(candidates) == count:
            return candidates
    found, own = ("moments", "") if has_moments else ("master weights", " in half precision")
    raise ValueError(
        f"Paddle's state has {found} for {count} parameters, but the optimizer trains {len(trainable)}{own}"
    )


@dataclass
class PaddleMatcher:
    names: list[str]
    owners: list[Tensor]

    def fingerprints(self) -> dict[str, Fingerprint]:
        return {}

    def match(self, parameters: Mapping[str, Tensor]) -> Match:
        sources = {each: each.loaded_from for each in self.owners if isinstance(each, Parameter)}
        if sorted(sources.values()) == sorted(self.names):
            return Match(dict(sources.items()), is_final=True)
        names = dict(zip(self.owners, self.names, strict=True))
        # Each kind of layer has a counter of its own.
        alike: dict[object, list[Tensor]] = defaultdict(list)
        for parameter, name in names.items():
            alike[parameter.array.shape, _NUMBER.sub("", name)].append(parameter)
        own_name = {parameter: name for name, parameter in parameters.items()}
        advice = "First load the weights from Paddle's file, as tensors, whose names settle it."
        for group in alike.values():
            counters = [list(map(int, _NUMBER.findall(names[each]))) for each in group]
            if creation_ranks(group) != [sorted(counters).index(each) for each in counters]:
                return Match(
                    names,
                    is_final=True,
                    error=f"cannot tell which of Paddle's entries belongs to each of "
                    f"{[own_name[each] for each in group]}: they were built or listed in another order. "
                    + advice,
                )
        if len({each.array.shape for each in self.owners}) == len(self.owners):
            return Match(names, is_final=True)
        warning = f"Paddle's state was matched to parameters of one shape by their order alone. {advice}"
        return Match(names, is_final=False, late_warning=warning)
