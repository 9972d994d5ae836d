"""Chooses the moments at which to send SIGTERM, and searches for the one with the longest delay."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.inject.injector import Injector
from trainconform.audit.runs import CommandRun, Mark, RunSpec, Sigterm, Source, Termination
from trainconform.faults.history import Kind
from trainconform.faults.write_faults import Trigger

_IN_SAVE = 6
_MAX_EVEN = 12
_MAX_HALVINGS = 7
# Less than this is noise.
_LEAST_STALL = 0.05


@dataclass(frozen=True, eq=False)
class Trial:
    spec: RunSpec
    """As it was sent. In the run's own, the trigger has been used up."""
    where: str
    run: CommandRun
    sent: Termination
    at: float | None
    """The matching time in the uninterrupted run, if the trial began with an empty folder too."""
    in_save: bool


class SigtermTrials:
    def __init__(self, injector: Injector) -> None:
        self._injector, self._baseline, self._grace = injector, injector.baseline, injector.plan.grace
        self.done: list[Trial] = []
        self.missed = 0
        """How many runs ended before their moment came."""
        self.resolution = 0.0
        """A stall shorter than this may lie between the moments that were tried."""
        history, saves = self._baseline.history, self._baseline.saves
        # With --saves, nothing is known of what follows the last one.
        end = saves[-1].first + 1 if self._baseline.recorded.is_cut else len(history.operations)
        marks = self._baseline.recorded.marks
        first = next(at for at, each in enumerate(marks) if _has_reached(each, saves[0].last))
        last = next(at for at, each in enumerate(marks) if _has_reached(each, end - 1))
        self._marks = marks[first : last + 1]
        if not self._baseline.recorded.is_cut:
            self._marks = [*marks[first:], Mark(Source.OPERATION, end, self._baseline.recorded.seconds, end)]

    def after_operation(self, index: int, save: Save) -> Trial | None:
        history = self._baseline.history
        moment = Sigterm(self._grace, Trigger.at(history, index, self._baseline.layout.names.pattern))
        where = f"in save {save.number} of {len(self._baseline.saves)}, after `{history.operations[index]}`"
        at = next(each.seconds for each in self._baseline.recorded.marks if _has_reached(each, index))
        return self._from_the_start(moment, where, at, in_save=True)

    def as_it_loads(self) -> Trial | None:
        """A handler that is already in place may save a model that has not been loaded yet."""
        save, restart = self._injector.probe()
        state = self._baseline.history.state_after(save.last)
        loaded = self._baseline.resume_point(restart).loaded
        if not (name := next((each for each in loaded if each in state and state[each].kind == "file"), "")):
            return None
        spec = replace(self._injector.restart_spec(state, True, ""), sigterm=Sigterm(self._grace, read=name))
        return self._run(spec, f"in a restart, as it opened {name}", None)

    def again(self, trial: Trial) -> Trial | None:
        return self._run(trial.spec, trial.where, trial.at, trial.in_save)

    def _from_the_start(self, moment: Sigterm, where: str, at: float, in_save: bool = False) -> Trial | None:
        return self._run(replace(self._baseline.spec, sigterm=moment), where, at, in_save)

    def _run(self, spec: RunSpec, where: str, at: float | None, in_save: bool = False) -> Trial | None:
        # --saves would take a save on SIGTERM for one too many.
        run = self._injector.run(replace(spec, limit=None, what=f"SIGTERM {where}"))
        if run.termination is None:
            self.missed += 1
            return None
        self.done.append(trial := Trial(spec, where, run, run.termination, at, in_save))
        return trial

    def operations_to_try(self, save: Save) -> list[int]:
        """The first change, the first write to the main file, and some of those that change a name."""
        operations = self._baseline.history.operations
        changing = [at for at in range(save.first, save.last + 1) if operations[at].changes]
        names = [at for at in changing if operations[at].kind != Kind.WRITE]
        if self._injector.plan.thorough:
            return changing
        spread = names[:: math.ceil(len(names) / _IN_SAVE) or 1]
        return list(dict.fromkeys([*changing[:1], save.main.version.first_write, *spread, *names[-2:-1]]))

    def between_saves(self) -> Iterator[Trial]:
        """Just after the longest gaps begin, and evenly through the longest stretch with no save."""
        baseline = self._baseline
        ends = [
            next((x.seconds for x in self._marks if _has_reached(x, save.last)), None)
            for save in baseline.saves
        ]
        times = [*(each for each in ends if each is not None), self._marks[-1].seconds]
        stretches = sorted(pairwise(times), key=lambda each: each[0] - each[1])
        moments = []
        for sources in (set(Source), {Source.STEP}, {Source.OPERATION}):
            marks = [each.seconds for each in self._marks if each.source in sources]
            # The run's own exit is a gap too, but only a long one can hold a stall.
            gaps = [gap for gap in pairwise(marks) if gap[1] < times[-1] or gap[1] - gap[0] > self._grace / 2]
            if gaps:
                start, stop = max(gaps, key=lambda gap: gap[1] - gap[0])
                moments.append(start + min((stop - start) / 2, _LEAST_STALL / 2))
        between = [each for each in stretches if each[1] < times[-1]] or stretches
        for start, stop in dict.fromkeys([between[0], *(x for x in stretches if x[1] - x[0] > self._grace)]):
            wanted = max(2 * (stop - start) / self._grace, 4 if stop - start > 4 * _LEAST_STALL else 2)
            count = min(math.ceil(wanted), _MAX_EVEN)
            moments += [start + (stop - start) * part / count for part in range(1, count)]
            self.resolution = max(self.resolution, (stop - start) / count)
        tried: list[float] = []
        for at in moments:
            if all(abs(at - other) > _LEAST_STALL / 2 for other in tried):
                tried.append(at)
                yield from filter(None, [self._at_time(at)])

    def towards_the_stall(self) -> Iterator[Trial]:
        """The delay grows as the moment moves back, until the moment falls before the stall begins."""
        timed = [(each.at, each.sent.delay) for each in self.done if each.at is not None]
        (high, delay), least = max(timed, key=lambda each: each[1]), min(each[1] for each in timed)
        low = max((at for at, _ in timed if at < high), default=high)
        for _ in range(_MAX_HALVINGS if delay - least > _LEAST_STALL else 0):
            could_be_late = delay <= self._grace < delay + high - low
            if high - low < (_LEAST_STALL / 4 if could_be_late else max(_LEAST_STALL, delay / 5)):
                return
            if not (trial := self._at_time(middle := (low + high) / 2)):
                return
            yield trial
            if trial.sent.delay > delay:
                high, delay = middle, trial.sent.delay
            else:
                low = middle

    def _at_time(self, at: float) -> Trial | None:
        """Counted from the last thing that the job did, since its pace varies."""
        mark = next(each for each in reversed(self._marks) if each.seconds <= at or each is self._marks[0])
        history, seconds = self._baseline.history, max(at - mark.seconds, 0)
        if mark.source == Source.OPERATION:
            index = min(mark.count, len(history.operations)) - 1
            trigger = Trigger.at(history, index, self._baseline.layout.names.pattern)
            moment, what = Sigterm(self._grace, trigger, seconds=seconds), f"`{history.operations[index]}`"
        else:
            moment = Sigterm(self._grace, source=mark.source, count=mark.count, seconds=seconds)
            what = f"it printed `{mark.text}`" if mark.source == Source.OUTPUT else "an optimizer step"
        saved = sum(save.main.finished < mark.operations for save in self._baseline.saves)
        return self._from_the_start(moment, f"after save {saved}, {seconds:.2f} s after {what}", at)


def _has_reached(mark: Mark, index: int) -> bool:
    return mark.source == Source.OPERATION and mark.count > index
