"""The time from a restart to the first step, with the checkpoint out of the page cache."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainconform.backend import Plan
from trainconform.bench import disk, floors
from trainconform.bench.durability import Durability
from trainconform.bench.job import Failed
from trainconform.bench.session import Session
from trainconform.bench.training import SAVE_EVERY, saving_plan, training
from trainconform.measurement import Measurement
from trainconform.report.figures import duration

_CACHED_SHARE = 0.05


def measure(session: Session, benchmark: Any) -> list[Measurement]:
    with session.new_folder() as folder, session.new_folder() as floor_folder:
        plan = saving_plan(session, folder, resume=True)
        with training(session, replace(plan, resume=False)) as run:
            before = disk.listing(folder)
            for _ in range(SAVE_EVERY):
                run.step()
            Durability(run.job, folder, session.net.size, before).wait(
                session.settings.patience, lambda: True
            )
        floors.write(floors.random_bytes(session.net.size), floor_folder / "floor")
        restart = partial(_restart, session, replace(plan, net=replace(session.net, blank=True)), folder)
        rounds, reads = session.take_turns(benchmark, restart, partial(floors.read, floor_folder / "floor"))
    seconds, shares = map(list, zip(*rounds, strict=True))
    if max(shares) > _CACHED_SHARE:
        reason = f"{max(shares):.0%} of the checkpoint stays in the page cache on {session.filesystem}"
        return [Measurement("restart", reason=f"{reason}. Name a disk with --dir")]
    note = f"starting Python and importing the adapter take {duration(session.import_seconds)} more"
    return [Measurement("restart", seconds, reads, note)]


def _restart(session: Session, plan: Plan, folder: Path) -> tuple[float, float]:
    """The seconds, and the share of the files that was in the page cache."""
    sizes = {path: version.size for path, version in disk.listing(folder).items() if version.size}
    cached = sum(map(disk.evict, sizes)) / sum(sizes.values())
    with training(session, plan) as run:
        if run.done != SAVE_EVERY:
            raise Failed(f"step {SAVE_EVERY} was saved, and the restart began at step {run.done}")
        first, second = run.step(), run.step()
    # A framework may put off reading, allocating or compiling until the first step.
    put_off = max(0.0, first.seconds - second.seconds)
    adapters_copy = second.rest.seconds if run.start.has_weights and second.update else 0.0
    return max(0.0, run.start.seconds - adapters_copy) + put_off, cached
