"""The trainer's part of a snapshot: extensions, triggers, random streams and how far the step has got."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from trainref.serialization import frozen_copy
from trainref.training.batch_reader import has_state
from trainref.training.implicit_state import ImplicitState
from trainref.training.random_state import get_random_state, set_random_state
from trainref.training.reporter import lazy_numbers_in, numbers_in
from trainref.training.trainer import ExtensionEntry, Trainer

logger = logging.getLogger(__name__)


def trainer_state(trainer: Trainer, implicit: ImplicitState) -> dict[str, Any]:
    entries = trainer.extensions.values()
    return {
        "elapsed_time": trainer.elapsed_time,
        "observation": lazy_numbers_in(trainer.observation),
        "pending": [entry.name for entry in trainer._pending],
        "only_epoch_ended": trainer._only_epoch_ended,
        "extensions": _states({entry.name: entry.extension for entry in entries}),
        "triggers": _states({entry.name: entry.trigger for entry in entries}),
        "stop_trigger": _states({"stop": trainer.stop_trigger}),
        "random": get_random_state(),
        "unlisted": implicit.state_dict(),
    }


def frozen_stop_state(trainer: Trainer) -> Callable[[], dict[str, Any]]:
    return frozen_copy(state) if (state := _states({"stop": trainer.stop_trigger})) else dict


def restore_extensions(
    trainer: Trainer, implicit: ImplicitState, state: Mapping[str, Any], entries: list[ExtensionEntry]
) -> list[ExtensionEntry]:
    """Load `state`, and return the extensions that had yet to run when it was saved.

    States are matched by name, so an extension may be added or dropped between two runs.
    """
    if dropped := sorted(state["extensions"].keys() - trainer.extensions.keys()):
        logger.warning("The snapshot holds the state of %s, which this run lacks or names otherwise", dropped)
    implicit.set_state_dict(state.get("unlisted", {}))
    _set_states({entry.name: entry.extension for entry in entries}, state["extensions"])
    _set_states({entry.name: entry.trigger for entry in entries}, state["triggers"])
    _set_states({"stop": trainer.stop_trigger}, state["stop_trigger"])
    trainer._elapsed = state["elapsed_time"]
    trainer._only_epoch_ended = state["only_epoch_ended"]
    trainer.observation = dict(numbers_in(state["observation"]))
    set_random_state(state["random"])
    return [entry for entry in entries if entry.name in state["pending"]]


def _states(owners: Mapping[str, Any]) -> dict[str, Any]:
    return {name: owner.state_dict() for name, owner in owners.items() if has_state(owner)}


def _set_states(owners: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name, owner in owners.items():
        if name in states and has_state(owner):
            owner.set_state_dict(states[name])
