"""An extension is what runs between two steps: any callable that takes the trainer.

The attributes and methods of `Extension` are all optional on a plain callable.
"""

from collections.abc import Callable
from types import TracebackType

from trainref.training.trainer import DEFAULT_TRIGGER, PRIORITY_READER, Hook, Trainer, TriggerSpec
from trainref.training.triggers import IntervalTrigger, as_trigger

ErrorHook = Callable[[Trainer, BaseException, TracebackType | None], object]


class Extension:
    """The base class of extensions. `trigger`, `priority` and `name` are defaults for `Trainer.extend`.

    Add `state_dict()` and `set_state_dict(state)` to have state kept in snapshots. On a resume,
    `set_state_dict` is called after `initialize`.
    """

    trigger: TriggerSpec = DEFAULT_TRIGGER
    priority: float = PRIORITY_READER
    name: str | None = None

    @property
    def default_name(self) -> str:
        return type(self).__name__

    def initialize(self, trainer: Trainer) -> None:
        """Called before the first step. A resumed run's weights and counters are already in place."""

    def __call__(self, trainer: Trainer) -> None:
        """Called after each step at which the trigger fires."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, trainer)")

    def on_error(self, trainer: Trainer, exc: BaseException, tb: TracebackType | None) -> None:
        """Called when training fails or is interrupted, before any `finalize`."""

    def finalize(self, trainer: Trainer) -> None:
        """Called when training ends, in whatever way."""


class _FunctionExtension(Extension):
    def __init__(self, function: Hook) -> None:
        self._function = function

    def __call__(self, trainer: Trainer) -> None:
        self._function(trainer)


def make_extension(
    trigger: TriggerSpec | None = None,
    default_name: str | None = None,
    priority: float | None = None,
    finalizer: Hook | None = None,
    initializer: Hook | None = None,
    on_error: ErrorHook | None = None,
) -> Callable[[Hook], Extension]:
    """A decorator that makes an Extension of a function: `@make_extension(trigger=(1, "epoch"))`."""
    hooks = {"initialize": initializer, "on_error": on_error, "finalize": finalizer}
    for hook_name, hook in hooks.items():
        if hook is not None and not callable(hook):
            raise TypeError(f"the {hook_name} hook must be callable, found {hook!r}")
    checked_trigger = as_trigger(Extension.trigger if trigger is None else trigger, IntervalTrigger)

    def decorate(function: Hook) -> Extension:
        if not callable(function):
            raise TypeError("make_extension is called first, then applied: write @make_extension()")
        extension = _FunctionExtension(function)
        extension.name = default_name or getattr(function, "__name__", type(function).__name__)
        extension.trigger = checked_trigger
        extension.priority = PRIORITY_READER if priority is None else priority
        for hook_name, hook in hooks.items():
            if hook is not None:
                setattr(extension, hook_name, hook)
        return extension

    return decorate
