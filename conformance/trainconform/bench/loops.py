"""The pace of a loader and of the training loop, each beside a bare loop."""

from dataclasses import replace
from functools import partial
from typing import Any

from trainconform.backend import LoaderPart, LoaderPlan, TrainerPart
from trainconform.bench import floors, timed, tree
from trainconform.bench.job import started
from trainconform.bench.session import Session
from trainconform.bench.workloads import ROWS_PER_BATCH, STEP_PLAN, WINDOW, CostlyRows, seconds_for_each
from trainconform.measurement import Measurement

_COPIED = "with the adapter's reading of the weights, since it ignores Probe.is_timed"


def measure_loader(session: Session, benchmark: Any, name: str) -> list[Measurement]:
    plan = LoaderPlan(batch_size=ROWS_PER_BATCH, workers=2 if name == "loader.workers" else 0)
    batches = floors.batches(CostlyRows())
    with started(session.remote(LoaderPart), timed.load, plan, name == "loader.tuned") as job:

        def floor() -> float:
            # Workers and threads would read ahead, which takes time from the floor and gives it to them.
            with tree.suspended(job.pid):
                return seconds_for_each(batches) / ROWS_PER_BATCH

        halts, bare = session.take_turns(benchmark, job.advance, floor)
    note = "" if halts[-1].workers is None else f"workers chosen: {halts[-1].workers}"
    return [Measurement(name, [each.seconds for each in halts], bare, note)]


def measure_step(session: Session, benchmark: Any) -> list[Measurement]:
    floor = partial(seconds_for_each, floors.steps(STEP_PLAN))
    with session.new_folder() as folder:
        plan = replace(STEP_PLAN, directory=str(folder))
        with started(session.remote(TrainerPart), timed.train, plan, WINDOW) as job:
            job.advance()  # the start, after which the round to warm up takes any compiling
            halts, bare = session.take_turns(benchmark, job.advance, floor)
    return [
        Measurement("step", [each.seconds for each in halts], bare, _COPIED if halts[0].has_weights else "")
    ]
