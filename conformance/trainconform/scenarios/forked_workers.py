"""Spares a loader's spawned workers their imports, in scenarios where a new Python would show nothing more.

A fork has its parent's hashes. So a clause that checks an order or random draws keeps real spawns, at least
for the run that it compares with, and so does one that looks at which processes are left.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

from trainconform.backend import LoaderPart
from trainconform.harness import spawns
from trainconform.harness.remote import Remote, value_of

T = TypeVar("T")


def call_with_forks(loader: Remote[LoaderPart], function: Callable[..., T], *arguments: Any) -> T:
    """Like `loader.call`, with forks for spawned workers if the adapter allows them."""
    value: T = call_with_forks_ready(loader, _with_forks, function, *arguments)
    return value


def call_with_forks_ready(loader: Remote[LoaderPart], function: Callable[..., T], *arguments: Any) -> T:
    """The same, for a function that chooses where with `spawns.as_forks`."""
    allowed = loader.shared("forks for spawn", lambda: bool(loader.call(attrgetter("forks_for_spawn"))))
    value: T = value_of(loader.watch(_prepared, allowed, function, *arguments))
    return value


def _prepared(
    make_part: Callable[[], LoaderPart], allowed: bool, function: Callable[..., T], *arguments: Any
) -> T:
    if allowed:
        spawns.prepare_forks()
    return function(make_part(), *arguments)


def _with_forks(part: LoaderPart, function: Callable[..., T], *arguments: Any) -> T:
    with spawns.as_forks():
        return function(part, *arguments)
