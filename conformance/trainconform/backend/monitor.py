"""The monitor part: a thread that shows a running job's variables to a handler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Protocol

from trainconform.backend.net import Array
from trainconform.backend.part import Part, absent

Handler = Callable[[Mapping[str, Array | None]], None]


class Monitor(Protocol):
    def start(self) -> object: ...

    def stop(self) -> object: ...


class MonitorPart(Part, ABC):
    """Each instance has one store of variables, empty at first."""

    @abstractmethod
    def set(self, name: str, value: Array) -> None:
        """Create or overwrite a variable."""

    @abstractmethod
    def watch(self, variables: Mapping[str, str | None], period: float, handler: Handler) -> Monitor:
        """The framework's monitor, not yet started.

        `variables` maps the handler's keys to variable names. A name may never have been set, and
        None is passed on as None. The handler gets the framework's values as they are, uncopied.
        """

    def count(self, first: Mapping[str, Array], keep_going: Callable[[], bool]) -> None:
        """Train these variables in the store, adding 1 to all at each step, while `keep_going()`."""
        raise absent("monitor.count")
