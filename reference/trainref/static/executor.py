"""Runs programs on feeds, over a scope that other threads may watch."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from trainref.arguments import check_type
from trainref.device import Place, device_at, device_of, is_gpu_array
from trainref.static.program import CALL, Objective, Program, Variable
from trainref.static.pruning import pruned
from trainref.static.recorder import Recorder
from trainref.static.replay import check_fits, replay
from trainref.static.scope import Publication, Scope, global_scope
from trainref.static.symbol import Symbol
from trainref.tensor import Tensor, autocast, capturing, no_grad, to_tensor


class Executor:
    """Feeds go to `place`, by default the current device."""

    def __init__(self, place: Place | str | None = None) -> None:
        device_at(place)
        self._place = place

    def run(
        self,
        program: Program,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Sequence[Tensor | Variable | str] | None = None,
        *,
        scope: Scope | None = None,
        return_numpy: bool = True,
    ) -> list[Any]:
        """Compute what is fetched, and no more, and return copies. With `minimize`, also take a step.

        `fetch_list` is by default the outputs of a program that came from a layer. Afterwards the scope has
        the program's parameters and the fetched values. A value that you set there takes a parameter's place.
        """
        check_type("program", program, Program, "a static.Program")
        capturing.refuse("Executor.run")
        if calls := [step.attributes["function"].__name__ for step in program.steps if step.operator == CALL]:
            raise ValueError(
                f"an Executor cannot run a program that calls {calls[0]}(); call the captured function"
            )
        autocast.warn_if_on("a static program")
        scope = global_scope() if scope is None else scope
        check_type("scope", scope, Scope)
        check_type("fetch_list", fetch_list, list | tuple | None, "a list")
        fetched = (
            program.fetch_names if fetch_list is None else [_name_in(program, each) for each in fetch_list]
        )
        needed = pruned(program, [*fetched, *(each.loss for each in program.objectives)], as_eager=False)
        feeds = self._feeds(program, needed, {} if feed is None else feed)
        state = _state_in(scope, needed, trains=bool(program.objectives))

        publication, left = Publication(scope, state, copy_at_once=False), dict(state)
        try:
            with nullcontext() if program.objectives else no_grad():
                results = replay(needed, state | feeds)
            copies = [to_tensor(result) for result in results[: len(fetched)]]
            _train(program.objectives, results[len(fetched) :], [*state.values()])
            left = dict(zip(fetched, copies, strict=True)) | state
        finally:
            publication.close(left)
        return [copy.numpy() if return_numpy else to_tensor(copy) for copy in copies]

    def _feeds(self, program: Program, needed: Program, feed: Mapping[str, Any]) -> dict[str, Tensor]:
        check_type("feed", feed, Mapping, "a dict of arrays by name")
        for name in feed:
            if name not in program.feed_names:
                raise ValueError(f"the program has no feed {name!r}.{_hint(name, program.feed_names)}")
        if missing := [name for name in needed.feed_names if name not in feed]:
            raise ValueError(f"the feeds {missing} are missing; what is fetched needs {needed.feed_names}")
        if unused := [name for name in feed if name not in needed.feed_names]:
            raise ValueError(f"the feeds {unused} are unused; what is fetched needs only {needed.feed_names}")
        tensors = {}
        for name, value in feed.items():
            variable = program.variables[name]
            has_dtype = isinstance(value, Tensor | np.ndarray | np.generic) or is_gpu_array(value)
            dtype = None if has_dtype else variable.dtype
            tensors[name] = to_tensor(value, dtype, device_at(self._place).place)
            check_fits(variable, tensors[name])
        return tensors


def _train(objectives: Sequence[Objective], losses: Sequence[Tensor], state: Sequence[Tensor]) -> None:
    """Step each optimizer on its own loss's gradients alone, and leave every `grad` as it was."""
    parameters = [parameter for objective in objectives for parameter in objective.parameters]
    earlier = {tensor: tensor.grad for tensor in (*state, *parameters)}
    try:
        gradients = []
        for loss in losses:  # all of them before any step, which changes the weights that they need
            _set_gradients(dict.fromkeys(earlier))
            loss.backward(retain_graph=True)
            gradients.append({tensor: tensor.grad for tensor in earlier})
        for objective, own in zip(objectives, gradients, strict=True):
            _set_gradients(own)
            objective.step()
    finally:
        _set_gradients(earlier)


def _set_gradients(gradients: Mapping[Tensor, Tensor | None]) -> None:
    for tensor, gradient in gradients.items():
        tensor.grad = gradient


def _name_in(program: Program, wanted: object) -> str:
    if isinstance(wanted, Tensor):
        name = program.recorder.known_name(wanted) if isinstance(program.recorder, Recorder) else None
        name = name or next((name for name, tensor in program.state.items() if tensor is wanted), None)
        if name is None:
            kind = "belongs to another program" if isinstance(wanted, Symbol) else "is not in this program"
            raise ValueError(f"cannot fetch {wanted.name}, which {kind}")
        return name
    if not isinstance(wanted, Variable | str):
        raise TypeError(f"fetch_list holds tensors, variables and names; found {type(wanted).__name__}")
    name = wanted if isinstance(wanted, str) else wanted.name
    computed = {*program.feed_names, *program.state}.union(*(step.outputs for step in program.steps))
    if name not in computed or name not in program.variables:
        raise ValueError(f"the program computes no {name!r}.{_hint(name, computed)}")
    return name


def _state_in(scope: Scope, program: Program, trains: bool) -> dict[str, Tensor]:
    """The program's own tensors, but for those that the user has set in the scope."""
    state = {}
    for name, own in program.state.items():
        given = scope._set_by_user.get(name)
        if given is None:
            state[name] = own
            continue
        state[name] = to_tensor(given, place=device_of(own.array).place)
        check_fits(program.variables[name], state[name])
    for name, own in program.state.items() if trains else ():
        if state[name] is not own:  # the optimizer knows only the layer's own tensor
            with no_grad():
                own.set_value(state[name])
            state[name] = own
            del scope._set_by_user[name]
    return state


def _hint(name: object, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(str(name), sorted(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
