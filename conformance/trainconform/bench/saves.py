"""What a save costs: the time that it blocks training, the time until it is durable, and its memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from trainconform.bench import disk, floors, timed
from trainconform.bench.durability import Durability
from trainconform.bench.memory import PeakMemory
from trainconform.bench.session import Session
from trainconform.bench.training import Step, Training, saving_plan, training
from trainconform.measurement import Measurement
from trainconform.report.figures import amount, duration

_UNMARKED = "a difference of whole steps, since the adapter does not call Probe.stepped"
_MASKED = "over the step's own peak, since the adapter does not call Probe.stepped"
_COPIED = "up to a third of the state too low, since the adapter ignores Probe.is_timed"


@dataclass(frozen=True)
class Round:
    saving: Step
    overlapped: Step | None
    """The step after a background save."""
    peak_until_durable: int
    plain: Step
    """A step with no save."""
    until_durable: float
    """From the end of `saving`."""
    syncing: float
    written: int


def measure(session: Session, benchmark: Any, background: bool) -> list[Measurement]:
    size = session.net.size
    with session.new_folder() as folder, session.new_folder() as floor_folder:
        plan = saving_plan(session, folder, background=background)
        data = floors.random_bytes(size)
        kept = data.copy() if background else None

        def floor() -> tuple[float, float]:
            writing = floors.write(data, floor_folder / "floor")
            (floor_folder / "floor").unlink()
            disk.sync(floor_folder)  # or the save's first fsync would pay for the deletion
            return writing, writing if kept is None else floors.copy(data, kept)

        with training(session, plan) as run, PeakMemory(run.job.pid) as memory:
            run.step()  # it allocates the moments, and may compile
            # Before any save, since a framework may keep the buffers of its first.
            baseline = run.step(peak=memory.take)
            one_round = partial(_round, session, run, memory, folder, background)
            rounds, floor_pairs = session.take_turns(benchmark, one_round, floor)
    writes, blocks = map(list, zip(*floor_pairs, strict=True))
    way = "background" if background else "save"
    blocked, durable = times(way, rounds, blocks, writes)
    if session.filesystem in disk.IN_MEMORY:
        reason = f"the folder is on {session.filesystem}, where nothing is durable. Name a disk with --dir"
        durable = Measurement(durable.name, reason=reason)
    caveat = _MASKED if baseline.update is None else _COPIED if run.start.has_weights else ""
    extra = [float(_extra_memory(each, baseline)) for each in rounds]
    return [blocked, durable, Measurement(f"{way}.memory", extra, [float(size)], caveat)]


def _round(session: Session, run: Training, memory: PeakMemory, folder: Path, background: bool) -> Round:
    before = disk.listing(folder)
    saving = run.step(peak=memory.take)
    save = Durability(run.job, folder, session.net.size, before)
    is_listed = partial(run.job.ask, partial(timed.is_listed, folder, run.done))
    # A step beside the save competes with it, and changes the weights that the save must keep.
    overlapped = run.step(save.poll, memory.take) if background else None
    peaks = []

    def is_complete() -> bool:
        peaks.append(memory.take())
        answer = not background or is_listed()
        memory.take()  # to list a checkpoint, an adapter may load it
        return bool(answer)

    save.wait(session.settings.patience, is_complete, background)
    if not background:
        run.step()
    plain = run.step()
    save.check_ended()
    return Round(saving, overlapped, max(peaks), plain, save.seconds, save.syncing, save.written)


def times(way: str, rounds: Sequence[Round], blocks: list[float], writes: list[float]) -> list[Measurement]:
    """What a step takes with no save is taken off. That includes the next batch, and the adapter's work."""
    usual = [each.plain.rest.seconds for each in rounds]
    blocked = [max(0.0, each.saving.rest.seconds - median(usual)) for each in rounds]
    durable = [seconds + each.until_durable for seconds, each in zip(blocked, rounds, strict=True)]
    caveats = [_UNMARKED] if rounds[0].plain.update is None else []
    written = f"it writes {amount(median(each.written for each in rounds))}"
    syncing = f"the benchmark's fsync takes {duration(median(each.syncing for each in rounds))}"
    low, _, high = quantiles(usual, method="inclusive")
    noise = 2 * (high - low)

    def unless_noise(name: str, samples: list[float], floor: list[float], note: str) -> Measurement:
        if median(samples) <= noise:
            reason = f"it is within the noise between steps, {duration(noise)}"
            return Measurement(name, reason="; ".join([reason, *caveats]))
        return Measurement(name, samples, floor, "; ".join([note, *caveats]))

    return [
        unless_noise(f"{way}.blocked", blocked, blocks, written),
        unless_noise(f"{way}.durable", durable, writes, syncing),
    ]


def _extra_memory(each: Round, baseline: Step) -> int:
    """Each span is set against the same span of a step before any save."""
    extras = [0, max(each.saving.rest.peak, each.peak_until_durable) - baseline.rest.peak]
    if each.overlapped:
        extras.append(each.overlapped.rest.peak - baseline.rest.peak)
        if each.overlapped.update and baseline.update:
            extras.append(each.overlapped.update.peak - baseline.update.peak)
    return max(extras)
