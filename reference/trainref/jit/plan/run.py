"""One run of a plan. But for `compute_totals`, no array that it gives to its caller is in the workspace."""

from collections.abc import Iterator, Mapping, Set
from operator import is_
from typing import Any
from weakref import ref

import numpy as np

from trainref.device import Array
from trainref.device.base import HostArray
from trainref.jit.plan.binding import Binder, view_of
from trainref.jit.plan.instructions import View
from trainref.jit.plan.plan import Plan, is_plannable
from trainref.jit.plan.workspace import Workspace
from trainref.tensor import Tensor


class _BoundPlan:
    """A plan's calls on one workspace and one set of weights. It must not refer to the plan."""

    def __init__(self, plan: Plan, memory: HostArray, tensors: list[Tensor]) -> None:
        self.state = [tensor.array for tensor in tensors[plan.feed_count :]]
        self.binder = binder = Binder(memory, plan.layout.offsets, plan.values[: plan.feed_count], self.state)
        self.feeds = [(number, binder.array(view)) for number, view in plan.copied_feeds.items()]
        self.seeds, self.loss_seeds = ([*map(binder.array, each)] for each in (plan.seeds, plan.loss_seeds))
        (self.forward,), self.backward = binder.stages(plan.forward), binder.stages(plan.backward)
        self.summed = [call for stage in binder.stages(plan.summed) for call in stage.calls]
        self.totals = {tensors[number]: Tensor(binder.array(view)) for number, view in plan.totals.items()}


class Run:
    """Holds a workspace, with the values that the backward pass needs, for as long as it lives."""

    __slots__ = ("__weakref__", "_bound", "_feeds", "_plan", "_workspace")
    _bound: _BoundPlan

    def __init__(self, plan: Plan, workspaces: list[Workspace]) -> None:
        """Raises IndexError if no workspace is idle."""
        for workspace in workspaces:
            if workspace.take(self):
                self._plan, self._workspace = plan, workspace
                return
        raise IndexError("no workspace is idle")

    def forward(self, tensors: list[Tensor], values: list[Any]) -> bool:
        """Put the outputs in `values`, which start with the tensors' arrays. With False, nothing was done."""
        plan, workspace = self._plan, self._workspace
        for number in range(plan.feed_count):
            if values[number].strides != plan.strides[number]:
                return False
        bound: _BoundPlan | None = workspace.bindings.get(plan)
        if bound is None or not all(map(is_, bound.state, values[plan.feed_count :])):
            state = values[plan.feed_count : len(tensors)]
            if not is_plannable(state) or [each.strides for each in state] != plan.strides[plan.feed_count :]:
                return False
            workspace.reserve(plan.layout.nbytes)
            bound = workspace.bindings[plan] = _BoundPlan(plan, workspace.memory, tensors)
        self._bound, self._feeds = bound, values[: plan.feed_count]
        bound.binder.feeds[:] = map(ref, self._feeds)
        for number, feed in bound.feeds:
            feed[...] = values[number]
        calls, export, _ = bound.forward
        for call in calls:
            call()
        for number, output in zip(plan.exported, export(), strict=True):
            values[number] = output
        for number, owner, view in plan.views_of_given:
            values[number] = view_of(values[owner], view)
        return True

    def has_totals_for(self, weights: Set[Tensor]) -> bool:
        """Whether `compute_totals` gives all gradients of the loss, and only for some of these weights."""
        return bool(self._bound.totals) and self._bound.totals.keys() <= weights

    def compute_totals(self) -> Mapping[Tensor, Tensor]:
        """Return each weight's gradient. They are in the workspace, and valid only while this run lives."""
        self._bound.loss_seeds[0][...] = 1
        for call in self._bound.summed:
            call()
        return self._bound.totals

    def gradients(self, of_outputs: dict[int, Array]) -> Iterator[tuple[int, Array]]:
        """As `ArrayProgram.gradients`, which does the work if the plan is not for gradients like these."""
        plan, bound, lock = self._plan, self._bound, self._workspace.backward_lock
        pairs = list(zip(bound.seeds, of_outputs.values(), strict=False))
        is_planned = [*of_outputs] == plan.seeded and all(
            seed.strides == gradient.strides and seed.dtype == gradient.dtype for seed, gradient in pairs
        )
        if not (is_planned and lock.acquire(blocking=False)):
            yield from plan.program.gradients(self._saved_values(), of_outputs)
            return
        try:
            for seed, gradient in pairs:
                seed[...] = gradient
            for calls, export, number in bound.backward:
                for call in calls:
                    call()
                yield number, export()[0]
        finally:
            lock.release()

    def _saved_values(self) -> list[Any]:
        """Of a value that is not saved, the rules read only the shape, the strides and the type."""
        values, saved = list(self._plan.values), self._plan.saved
        views = {number: each for number, each in enumerate(values) if isinstance(each, View)}
        zeros = np.zeros(max(view.buffer.nbytes for view in views.values()), np.uint8)
        for number, view in views.items():
            values[number] = self._bound.binder.array(view) if view.buffer in saved else view_of(zeros, view)
        return values
