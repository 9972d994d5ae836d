import logging
import warnings

import numpy as np

from faulty.registry import fails
from plain import PlainParallel, PlainTrainer
from plain.precision import Scaler, are_finite
from plain.rank_trainer import PlainRankTrainer


@fails("precision.as-requested", "4 steps in float16 a dense layer's output: expected float16, a warning")
class StaysInFloat32(PlainTrainer):
    def dtype(self):
        return None


@fails("precision.as-requested", "actual: bfloat16, in silence")
class TakesTheOtherHalf(PlainTrainer):
    """It warns of something in every run, and of an old name in both half types."""

    def dtype(self):
        logging.warning("no GPU was found")
        if self.plan.precision:
            warnings.warn("`precision` will be renamed", FutureWarning, stacklevel=1)
            logging.warning("mixed precision is experimental")
        return self.plan.precision and "bfloat16"


@fails("precision.as-requested", "4 steps in float16, and a restart to 6")
class RestartsInFloat32(PlainTrainer):
    def dtype(self):
        return None if self.began else self.plan.precision


@fails("precision.as-requested", "graph mode; 4 steps in float16")
class CapturesInFloat32(PlainTrainer):
    def dtype(self):
        return None if self.plan.graph else self.plan.precision


@fails("precision.overflow-skips-step", "weights after step 3, which overflowed")
class ZeroesTheOverflow(PlainTrainer):
    def skip(self, gradients):
        self.adam.step({name: np.nan_to_num(each, posinf=0, neginf=0) for name, each in gradients.items()})


@fails("precision.overflow-skips-step", "weights after step 7, beside a run without the skipped steps")
class CountsASkippedStepInAdam(PlainTrainer):
    def skip(self, gradients):
        self.adam.state["t"] = self.adam.state["t"] + 1


@fails("precision.overflow-skips-step", "weights after step 7, beside a run without the skipped steps")
class ResetsAdamAfterAnOverflow(PlainTrainer):
    def skip(self, gradients):
        self.adam.state = {name: np.zeros_like(each) for name, each in self.adam.state.items()}


@fails("precision.overflow-skips-step", "weights after step 7, beside a run without the skipped steps")
class RestoresOnlyTheWeights(PlainTrainer):
    def skip(self, gradients):
        weights = {name: each.copy() for name, each in self.model.values.items()}
        self.adam.step(gradients)
        self.model.values = weights

    def refuse_divergence(self):
        pass


class _NeverFalls(Scaler):
    def update(self, overflowed):
        super().update(False)


@fails("precision.overflow-skips-step", "the loss scale over 4 overflows: expected it falls")
class KeepsItsScale(PlainTrainer):
    scaler_class = _NeverFalls


@fails("precision.overflow-skips-step", "2 batches to an update; steps 3 to 6 overflow weights after step 3")
class ChecksOnlyTheLastBatch(PlainTrainer):
    def overflowed(self, by_batch):
        return not are_finite(by_batch[-1])


class _SkipsAlone(PlainRankTrainer):
    def overflowed(self, by_rank):
        return not are_finite(by_rank[self.rank])

    def average(self, gradients):
        return np.nan_to_num(super().average(gradients), posinf=0, neginf=0)


@fails("parallel.overflow-skips-step", "rank 0, weights after step 4, which overflowed")
class SkipsOnOneRank(PlainParallel):
    trainer_class = _SkipsAlone


class _ScalesAlone(PlainRankTrainer):
    def update_scale(self, by_rank):
        super().update_scale(by_rank)
        if not are_finite(by_rank[self.rank]):
            self.scaler.state["scale"] /= 2


@fails("parallel.overflow-skips-step", "rank 1's loss scales, beside rank 0's")
class ScalesEachRankApart(PlainParallel):
    trainer_class = _ScalesAlone
