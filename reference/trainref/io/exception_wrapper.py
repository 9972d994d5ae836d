"""Carries a worker's exception to the main process, with its type, message and traceback."""

import contextlib
import os
import pickle
import traceback
from typing import Any


class ExceptionWrapper:
    """Always picklable, even when the exception or its class is not."""

    def __init__(self, error: BaseException) -> None:
        self._pickled = _try_pickle(error)
        # A forked process has each class at its parent's address: that finds local classes too.
        self._mro = [(id(cls), cls.__qualname__) for cls in type(error).__mro__]
        self._attributes = {name: _try_pickle(value) for name, value in vars(error).items()}
        self._message = str(error)
        lines = "".join(traceback.format_exception(error)).rstrip()
        self._note = f"Raised in a DataLoader worker (pid {os.getpid()}):\n{lines}"

    def rebuild(self) -> BaseException:
        error: BaseException = _try_unpickle(self._pickled)
        if not self._has_message(error):
            error = self._lookalike(self._nearest_class())
        error.add_note(self._note)
        return error

    def _has_message(self, error: object) -> bool:
        with contextlib.suppress(Exception):
            return isinstance(error, BaseException) and str(error) == self._message
        return False

    def _nearest_class(self) -> type[BaseException]:
        known = [BaseException]
        for cls in known:
            known.extend(type.__subclasses__(cls))
        by_identity = {(id(cls), cls.__qualname__): cls for cls in known}
        return next(by_identity[identity] for identity in self._mro if identity in by_identity)

    def _lookalike(self, cls: type[BaseException]) -> BaseException:
        """Return an instance of `cls` if it shows the original message, or else of a subclass that does."""
        message = self._message
        try:
            error = self._bare_instance(cls)
            if self._has_message(error):
                return error
            members = {"__str__": lambda _: message, "__module__": cls.__module__}
            return self._bare_instance(type(cls.__name__, (cls,), members))
        except Exception:
            return RuntimeError(f"{cls.__name__}: {message}")

    def _bare_instance(self, cls: type[BaseException]) -> BaseException:
        error = cls.__new__(cls)  # the arguments that __init__ wants are unknown
        error.args = (self._message,)
        vars(error).update({name: _try_unpickle(value) for name, value in self._attributes.items()})
        return error


def _try_pickle(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _try_unpickle(pickled: bytes | None) -> Any:
    try:
        return None if pickled is None else pickle.loads(pickled)
    except Exception:
        return None
