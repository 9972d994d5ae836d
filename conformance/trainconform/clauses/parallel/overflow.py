"""An overflow of float16 gradients on one rank of several."""

from dataclasses import replace

from trainconform.backend.part import check_supported
from trainconform.clause import Level, clause
from trainconform.clauses.parallel.rank_jobs import call_trainer, run_job, start_job
from trainconform.clauses.parallel.ranks import Ranks
from trainconform.harness.expect import expect_equal
from trainconform.harness.verdict import as_control, scenario
from trainconform.scenarios.training import overflows

_SIZE = 2


@clause(
    "parallel.overflow-skips-step",
    Level.CORE,
    source="PyTorch, ShardedGradScaler; Paddle, GroupShardedScaler",
    cost="The ranks' weights or loss scales drift apart, or the job hangs.",
    cure="Look for an overflow after the gradients are reduced. If they are sharded, reduce the flag too.",
)
def overflow_skips_step(ranks: Ranks) -> None:
    """When one rank's float16 gradients overflow, all ranks skip that step and keep the same loss scale.

    On 2 ranks, steps 3 to 6 each have an outlier on one rank only, by turns. Each rank is checked as in
    precision.overflow-skips-step.
    """
    faulty, clean = overflows.overflow_plans(replace(overflows.SCALED, batch_size=2), _SIZE)
    call_trainer(ranks, check_supported, clean)
    with as_control("a run in float16 fails without an outlier", see="parallel.equals-one-process"):
        controls = run_job(ranks, _SIZE, clean).runs
    overflows.require_float16(controls[0])
    overflows.require_outliers_on_time(controls)
    with scenario(f"{_SIZE} ranks in float16; steps 3 to 6 overflow on one of them"):
        runs = start_job(ranks, _SIZE, faulty, (), "the run").runs
        first, second = ([update.loss_scale for update in run.updates] for run in runs)
        for rank, (run, control) in enumerate(zip(runs, controls, strict=True)):
            overflows.expect_overflows_skipped(run, control, f"rank {rank}, ")
        expect_equal(second, first, "rank 1's loss scales, beside rank 0's")
