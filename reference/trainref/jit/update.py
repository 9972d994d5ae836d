"""`backward()` and `step()` as one: the optimizer reads the gradients where the plan has left them."""

from collections.abc import Sequence

from trainref.jit.plan.run import Run
from trainref.nn import ClipGradByGlobalNorm
from trainref.optimizer import SGD, Adam, AdamW, Optimizer
from trainref.optimizer.optimizer import OWN_STEP
from trainref.static.program import Ref, Step
from trainref.tensor import Tensor, engine
from trainref.tensor.grad_mode import mode


class Update:
    """Stands for `length` deferred calls: `backward()`, `step()` and perhaps `clear_grad()`."""

    def __init__(self, loss: str, optimizer: Optimizer, length: int, clears: bool) -> None:
        self.loss, self.length, self._optimizer, self._clears = loss, length, optimizer, clears

    @classmethod
    def at_start_of(cls, steps: Sequence[Step]) -> "Update | None":
        calls = [(step.attributes["function"], *step.inputs) for step in steps[:3]]
        match calls:
            case [(engine.backward, Ref(loss), None, False), (step, optimizer), *rest] if step is OWN_STEP:
                length = 2
            case [(Optimizer.minimize, optimizer, Ref(loss)), *rest] if Optimizer.step is OWN_STEP:
                length = 1
            case _:
                return None
        # A subclass could keep a gradient, which the next run would overwrite.
        if type(optimizer) not in (SGD, Adam, AdamW) or "step" in vars(optimizer):
            return None
        match rest:
            case [(Optimizer.clear_grad, cleared, False), *_] if cleared is optimizer:
                return cls(loss, optimizer, length + 1, clears=True)
        return cls(loss, optimizer, length, clears=False)

    def run(self, planned: Run) -> None:
        """Take the step from the forward pass that gave the loss, if it `fits`."""
        optimizer, totals = self._optimizer, planned.compute_totals()
        is_cleared = False
        try:
            optimizer._apply(optimizer.get_lr(), totals)
            is_cleared = self._clears
        finally:
            if not is_cleared:
                for parameter, gradient in totals.items():
                    parameter.grad = Tensor(gradient.array.copy())

    def fits(self, planned: Run) -> bool:
        """Whether nothing but this optimizer would see the gradients, or add to them."""
        optimizer = self._optimizer
        if not planned.has_totals_for(optimizer._slots.keys()):
            return False
        if mode.scaler or mode.has_scaled_loss or mode.expected_reducers or optimizer._unconfirmed:
            return False
        for group in optimizer._groups:
            if (clip := group.options["grad_clip"]) is not None and type(clip) is not ClipGradByGlobalNorm:
                return False
        for parameter in optimizer._slots:
            if parameter.grad is not None or parameter.reducer is not None:
                return False
        return not optimizer._sharding.is_sharded
