"""Mixed precision: float32 parameters, layers that compute in half precision, and a loss scale."""

from dataclasses import replace
from typing import Literal

from trainconform.backend import NotRun, Plan, Unsupported
from trainconform.backend.part import check_supported
from trainconform.clause import Level, clause
from trainconform.harness.expect import brief, require
from trainconform.harness.notices import news
from trainconform.harness.verdict import Violation, as_control, note, scenario
from trainconform.scenarios.both_modes import Mode, in_both_modes
from trainconform.scenarios.training import overflows
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import LayerOutput, RunOptions
from trainconform.scenarios.training.runs import Run

_HALVES: tuple[Literal["float16", "bfloat16"], ...] = ("float16", "bfloat16")
_LISTENING = RunOptions(may_raise=True, record_notices=True)


@clause(
    "precision.as-requested",
    Level.CORE,
    source="Lightning, Trainer(precision); PyTorch, autocast",
    cost="The job takes float32's time and memory, and a test of mixed precision tests nothing.",
    cure="Where the device cannot compute in the type that was asked for, raise an error or warn.",
)
@in_both_modes
def as_requested(trainer: Training, mode: Mode) -> None:
    """Asked for float16 or bfloat16, layers compute in it, or the framework says that they do not.

    The type is read from a dense layer's output in each of 4 steps, and in 2 more after a restart. For any
    other type there must be an exception, or a warning that a float32 run does not give. A note quotes it.
    If there is only new printed text, which may say either thing, the clause is `not-run`.
    """
    plain = Plan(steps=4, graph=mode.graph)
    if trainer.lacks(mixed := replace(plain, precision="float16")):
        trainer.call(check_supported, mixed)
    if not trainer.lacks(saving := replace(plain, save_every=2, keep=5, resume=True)):
        plain = replace(saving, resume=False)
    usual = trainer.run(plain, RunOptions(record_notices=True))
    runs, lacking = [], []
    for dtype in _HALVES:
        try:
            runs.append(trainer.run_without_control(replace(plain, precision=dtype), _LISTENING))
        except Unsupported as why:
            lacking.append(why)
            note(f"{dtype} was not tried: {why}")
    if not runs:
        raise lacking[0]
    # What the framework also says when a request is met is not about a request that it cannot meet.
    controls = [usual, *filter(_is_as_requested, runs)]
    for run in runs:
        with scenario(f"4 steps in {run.plan.precision}", independent=True):
            _expect_requested_or_told(run, controls)
        if plain.save_every and _is_as_requested(run):
            with scenario(f"4 steps in {run.plan.precision}, and a restart to 6", independent=True):
                _expect_restart_as_requested(trainer, run, usual)


def _dtypes(run: Run) -> list[str]:
    return sorted({output.dtype for output in run.all(LayerOutput)})


def _is_as_requested(run: Run) -> bool:
    return not run.end.raised and _dtypes(run) == [run.plan.precision]


def _expect_restart_as_requested(trainer: Training, run: Run, plain: Run) -> None:
    restart = trainer.restart(run, _LISTENING, steps=6)
    if restart.end.raised or not restart.updates:
        note(f"the restart in {run.plan.precision} was not tried: it did not train")
    elif not _is_as_requested(restart):
        with as_control("a restart in float32 fails", see="snapshot.holds-its-step"):
            usual = trainer.restart(plain, RunOptions(record_notices=True), steps=6)
        _expect_requested_or_told(restart, [usual, run])


def _expect_requested_or_told(run: Run, controls: list[Run]) -> None:
    dtype, found = run.plan.precision, " and ".join(_dtypes(run))
    if run.end.raised:
        if len(run.updates) > 1:
            raise NotRun(f"a run in {dtype} fails after its first step: {run.end.raised}")
        note(f"{dtype} is refused with {run.end.raised}")
        return
    unseen = {update.done + 1 for update in run.updates} - {each.step for each in run.all(LayerOutput)}
    require(not unseen, f"with Plan.precision, call probe.computed in each step; missed {sorted(unseen)}")
    if found == dtype:
        return
    if warning := news(run.end.warnings, "\n".join(each.end.warnings for each in controls)):
        note(f"asked for {dtype} it computes in {found}, and warns: {brief(warning)}")
    elif text := news(run.end.notices, "\n".join(each.end.notices for each in controls)):
        raise NotRun(f"asked for {dtype} it computes in {found}, with no warning; it prints {brief(text)}")
    else:
        raise Violation("a dense layer's output", f"{dtype}, a warning or an error", f"{found}, in silence")


@clause(
    "precision.overflow-skips-step",
    Level.CORE,
    source="PyTorch, GradScaler; Paddle, amp.GradScaler",
    cost="One outlier turns the weights into NaN, or distorts the updates that follow it.",
    cure="Check the whole update's gradients before the optimizer sees them. If one is not finite, skip the "
    "optimizer's step, clear the gradients and lower the scale.",
)
@in_both_modes
def overflow_skips_step(trainer: Training, mode: Mode) -> None:
    """When float16 gradients overflow, the weights and the optimizer's state stay as they were, and the loss
    scale falls.

    Steps 3 to 6 each have one sample whose loss is finite and whose gradient is not. They must change no
    weight, and the scale must fall over them. The next updates must be those of a run without these steps,
    within 1% of the learning rate, which shows that the moments and Adam's count were left alone. It is
    repeated with two batches to an update, one of which has the outlier.
    """
    plan = replace(overflows.SCALED, graph=mode.graph)
    for each in dict.fromkeys([plan, trainer.with_supported(plan, accumulate=2)]):
        faulty, clean = overflows.overflow_plans(each)
        with as_control("a run in float16 fails without an outlier", see="precision.as-requested"):
            control = trainer.run(clean)
        overflows.require_float16(control)
        overflows.require_outliers_on_time([control])
        batches = f", {each.accumulate} batches to an update" if each.accumulate > 1 else ""
        with scenario(f"float16{batches}; steps 3 to 6 overflow", independent=True):
            overflows.expect_overflows_skipped(trainer.run(faulty), control)
