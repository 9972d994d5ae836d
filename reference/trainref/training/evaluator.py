"""The extension that evaluates the model on held-out data, without affecting training."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trainref.arguments import check_type
from trainref.distributed.environment import current_group
from trainref.io import DistributedBatchSampler, ShardedStream
from trainref.io.sampler import is_builtin_sampler
from trainref.nn import Layer
from trainref.nn.layer import restoring_modes
from trainref.tensor import no_grad
from trainref.training.batch_reader import check_iterable, has_state, stop_workers
from trainref.training.extension import Extension
from trainref.training.losses import compute_losses
from trainref.training.moving_average import ExponentialMovingAverage
from trainref.training.random_state import restoring_random_state
from trainref.training.reporter import RunningMeans, collecting, numbers_in, report
from trainref.training.trainer import PRIORITY_WRITER, Trainer


class Evaluator(Extension):
    """Calls `evaluate_core` on every batch, and reports the mean of each number that it reported.

    Batches count by their number of rows, so a short last batch does not skew the mean. The model is in
    eval mode and records no gradients. Its mode and the random streams are put back afterwards. With a
    DistributedBatchSampler the means are over all ranks, which must all evaluate, and each row counts once.

    In a trainer it computes in the updater's mixed precision. With `average`, it evaluates those weights.
    """

    trigger = (1, "epoch")
    priority = PRIORITY_WRITER
    name = "validation"
    _average: ExponentialMovingAverage | None = None
    _casts: AbstractContextManager[None] = nullcontext()

    def __init__(
        self, model: Layer, dataloader: Iterable[Any], *, average: ExponentialMovingAverage | None = None
    ) -> None:
        check_type("model", model, Layer)
        check_type("average", average, ExponentialMovingAverage | None, "an ExponentialMovingAverage")
        check_iterable(dataloader)
        if isinstance(dataloader, Iterator):
            raise TypeError("an Evaluator rereads its data: pass a list or a DataLoader, not an iterator")
        self.model = model
        self.dataloader: Any = dataloader
        self._average = average

    def evaluate_core(self, batch: Any) -> None:
        """Report this batch's numbers. By default that is the model's loss, as "eval/loss"."""
        for name, loss in compute_losses(self.model, batch).items():
            report(f"eval/{name}", loss)

    def evaluate(self) -> dict[str, float]:
        """Return the means over one pass. This needs no trainer."""
        averaged = nullcontext() if self._average is None else self._average.apply()
        with averaged, restoring_modes(self.model), restoring_random_state(), no_grad():
            self.model.eval()
            return self._means()

    def _after_restore(self, trainer: Trainer) -> None:
        self._casts = trainer.updater._precision.casts
        if self._average is not None and self._average._model is None:
            raise ValueError("nothing updates the Evaluator's average; add it with trainer.extend(average)")

    def __call__(self, trainer: Trainer) -> None:
        for name, mean in self.evaluate().items():
            report(name, mean)

    def finalize(self, trainer: Trainer) -> None:
        stop_workers(self.dataloader)

    def state_dict(self) -> dict[str, Any]:
        return {"loader": self.dataloader.state_dict() if has_state(self.dataloader) else None}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["loader"] is not None and has_state(self.dataloader):
            self.dataloader.set_state_dict(state["loader"])

    def _means(self) -> dict[str, float]:
        means = RunningMeans()
        is_empty = True
        sampler: Any = getattr(self.dataloader, "batch_sampler", None)
        is_ours = isinstance(sampler, DistributedBatchSampler) and is_builtin_sampler(sampler)
        with sampler._without_padding() if is_ours else nullcontext(()) as padding_only:
            for number, batch in enumerate(self.dataloader):
                is_empty = False
                with collecting() as observation, self._casts:
                    self.evaluate_core(batch)
                if number not in padding_only:
                    means.add(observation, weight=_rows(batch) or 1)
        if is_empty:
            raise ValueError("the evaluator's dataloader is empty")
        stream = getattr(self.dataloader, "dataset", None)
        if getattr(stream if isinstance(stream, ShardedStream) else sampler, "nranks", 1) > 1:
            own = numbers_in(means.sums), means.weights
            means = RunningMeans()
            for sums, weights in current_group().all_gather_object("the end of an evaluation", own):
                for name, weight in weights.items():
                    means.add({name: sums[name] / weight}, weight)
        return means.result()


def _rows(batch: Any) -> int | None:
    """The first dimension of the first array in the batch."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, tuple | list):
        return next(filter(None, map(_rows, batch)), None)
    shape = list(getattr(batch, "shape", ()))
    return int(shape[0]) if shape else None
