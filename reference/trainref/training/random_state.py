"""The three global random streams that a step may draw from: trainref's, `random` and `numpy.random`."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from trainref import rng

RandomState = dict[str, Any]


def get_random_state() -> RandomState:
    """All three states, in plain Python values that compare with `==`."""
    version, words, spare_gauss = random.getstate()
    return {
        "trainref": rng.get_rng_state(),
        "python": {"version": version, "words": list(words), "spare_gauss": spare_gauss},
        "numpy": _with_lists(np.random.get_state(legacy=False)),
    }


def set_random_state(state: RandomState) -> None:
    python = state["python"]
    rng.set_rng_state(state["trainref"])
    random.setstate((python["version"], tuple(python["words"]), python["spare_gauss"]))
    np.random.set_state(state["numpy"])


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value
