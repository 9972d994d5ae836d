"""The names under which an optimizer's state is kept. No counter or construction order goes into them."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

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
