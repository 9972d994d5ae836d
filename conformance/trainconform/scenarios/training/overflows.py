"""Jobs in float16 whose gradients overflow at chosen steps, and the check that those steps are skipped."""

from dataclasses import replace
from itertools import pairwise

from trainconform.arrays import Tolerance
from trainconform.backend import LossScale, NotRun, Plan
from trainconform.harness.expect import expect, expect_same_bits, expect_within, require, same_bits
from trainconform.scenarios.training.probe import LayerOutput, Update
from trainconform.scenarios.training.runs import Run

SCALED = Plan(precision="float16", loss_scale=LossScale())
# Several in a row, since a scaler may wait for a second overflow before it lowers the scale.
_OVERFLOWS = range(2, 6)
_STEPS = 10


def overflow_plans(plan: Plan, ranks: int = 1) -> tuple[Plan, Plan]:
    """A plan whose steps 3 to 6 each have one outlier, and its control, which has none.

    Two sets of rows alternate from step to step. So the job without those steps is the control.
    """
    rows = plan.batch_size * plan.accumulate * ranks
    control = replace(plan, steps=_STEPS, samples=2 * _STEPS * rows, distinct=2 * rows)
    # A step's first row and its last by turns, which are in different batches and on different ranks.
    outliers = tuple(step * rows + step % 2 * (rows - 1) for step in _OVERFLOWS)
    return replace(control, outliers=outliers), control


def require_float16(run: Run) -> None:
    dtypes = {output.dtype for output in run.all(LayerOutput)}
    require(dtypes, "with Plan.precision, train() never called probe.computed")
    if dtypes != {"float16"}:
        found = " and ".join(sorted(dtypes))
        raise NotRun(f"the layers compute in {found}, where nothing overflows; see precision.as-requested")


def require_outliers_on_time(runs: list[Run]) -> None:
    """Across the ranks, the steps must have read the rows that `overflow_plans` meant them to."""
    plan = runs[0].plan
    rows = plan.batch_size * plan.accumulate * len(runs)
    for step in range(_STEPS):
        batches = slice(step * plan.accumulate, (step + 1) * plan.accumulate)
        read = sorted(row for run in runs for update in run.updates[batches] for row in update.ids)
        if read and read != list(range(step * rows, (step + 1) * rows)):
            raise NotRun(f"step {step + 1} of an unshuffled job does not read the next {rows} samples")


def expect_overflows_skipped(run: Run, control: Run, who: str = "") -> None:
    """Steps are counted by their batches, since a framework may leave a skipped one out of its own count."""
    steps, clean = _step_starts(run), _step_starts(control)
    if any(same_bits(before.weights, after.weights) for before, after in pairwise(clean)):
        raise NotRun("a step without an outlier changes no weight")
    expect(len(steps) >= _STEPS, f"{who}steps made", str(_STEPS), str(len(steps)))
    for step in _OVERFLOWS:
        subject = f"{who}weights after step {step + 1}, which overflowed"
        expect_same_bits(steps[step + 1].weights, steps[step].weights, subject)
    scales = [update.loss_scale or 0.0 for update in steps[_OVERFLOWS.start : _OVERFLOWS.stop + 1]]
    falls = scales == sorted(scales, reverse=True) and scales[0] > scales[-1] > 0
    shown = ", ".join(f"{scale:g}" for scale in scales)
    expect(falls, f"{who}the loss scale over {len(_OVERFLOWS)} overflows", "it falls", shown)
    # Another scale rounds the smallest gradients differently. One more count in Adam moves 10 times as far.
    tolerance = Tolerance(atol=run.plan.learning_rate / 100)
    for step in range(_OVERFLOWS.stop + 1, _STEPS):
        for name, expected in clean[step - len(_OVERFLOWS)].weights.items():
            subject = f"{who}weights after step {step}, beside a run without the skipped steps"
            expect_within(steps[step].weights[name], expected, tolerance, subject, name)


def _step_starts(run: Run) -> list[Update]:
    return run.updates[:: run.plan.accumulate]
