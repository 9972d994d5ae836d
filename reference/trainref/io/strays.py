"""The process's generators that a search has not found. They may be in the rows that it left out."""

import gc
import pickle
import random
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import numpy as np

from trainref.io.generators import Generator, is_global, kind_of


def living_generators() -> dict[int, Generator]:
    """By the id of each. The global ones and `tempfile`'s are left out."""
    classes: list[type] = [random.Random, np.random.RandomState, np.random.BitGenerator]
    for cls in classes:
        classes += cls.__subclasses__()
    kinds = {cls: kind for cls in classes if (kind := kind_of(cls))}
    things = gc.get_objects()
    natives = list(compress(things, map(kinds.__contains__, map(type, things))))
    inner = {id(each._bit_generator) for each in natives if isinstance(each, np.random.RandomState)}
    tempfiles = getattr(getattr(sys.modules.get("tempfile"), "_name_sequence", None), "_rng", None)
    others = (each for each in natives if not (id(each) in inner or each is tempfiles or is_global(each)))
    return {id(each): kinds[type(each)](each) for each in others}


@contextmanager
def noting_draws(generators: Collection[Generator]) -> Iterator[list[tuple[Generator, Any]]]:
    """The list is filled at the end, with each generator that was drawn from and its state before."""
    drawn: list[tuple[Generator, Any]] = []
    before = [(each, each.get_state()) for each in generators]
    yield drawn
    # Some states have arrays, which == cannot compare.
    drawn += [
        (each, state) for each, state in before if pickle.dumps(each.get_state()) != pickle.dumps(state)
    ]
