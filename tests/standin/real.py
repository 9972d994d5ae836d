"""What the installed CuPy offers. It is imported for its names, signatures and exceptions alone."""

import inspect
import re

import cupy

__all__ = ["cupy", "missing", "parameters"]


def parameters(function):
    """Return the names that `function` takes by position, in order, and those it takes only by keyword."""
    try:
        text = str(inspect.signature(function).replace(return_annotation=inspect.Signature.empty))
    except (TypeError, ValueError):
        text = ""
    if not text or text.startswith("(*args, **"):
        # Compiled functions state their signature in the docstring's first line.
        text = function.__doc__.strip().splitlines()[0].replace("\\", "")
    inside = re.sub(r"'[^']*'", "", text[text.index("(") + 1 : text.rindex(")")])
    by_position, by_keyword = [], []
    names = by_position
    for part in inside.split(","):
        words = re.split("[:=]", part)[0].split()  # a C type may come before the name
        if not words or words[-1] in ("self", "/"):
            continue
        if words[-1].startswith("*"):
            names = by_keyword
        else:
            names.append(words[-1])
    return by_position, by_keyword


def missing(original, label, name):
    """Return the error for a name that the stand-in lacks, saying whether CuPy lacks it too."""
    if not name.startswith("_") and hasattr(original, name):
        return AttributeError(f"CuPy has {label}.{name}, but the stand-in does not implement it")
    return AttributeError(f"CuPy has no {label}.{name}")
