"""The command under audit: what its plain runs show, and how a later run compares with them."""

import re
from collections.abc import Hashable
from functools import cached_property

from trainconform.audit import plain
from trainconform.audit.points import Point
from trainconform.audit.request import Request
from trainconform.audit.running import Order
from trainconform.audit.runs import Run
from trainconform.audit.saves import Layout, Save, Written, find_saves, is_text, learn_layout
from trainconform.audit.states import State
from trainconform.audit.trials import Trials
from trainconform.audit.values.comparing import Comparison, compare
from trainconform.backend import NotRun
from trainconform.faults import strace
from trainconform.harness.notices import news

ALARM = re.compile(
    r"err|fail|warn|exception|corrupt|damag|invalid|mismatch|checksum|bad|"
    r"unable|cannot|could not|skip|denied",
    re.I,
)


class Audit:
    """Making one makes the two plain runs, or raises `UsageError`."""

    def __init__(self, request: Request, trials: Trials) -> None:
        self.request, self.trials = request, trials
        self.first = trials.run(Order({}, trials.seconds))
        plain.require_success(self.first, request.globs)
        self.recorded = trials.record()
        plain.require_success(self.recorded, request.globs)
        self.saves: list[Save] = []
        self._repeating: dict[int, bool] = {}
        if self.recorded.watched:
            self._learn(learn_layout(self.recorded, self.first))
        self._drop_unlike_lanes()

    def _learn(self, layout: Layout | None) -> None:
        if layout is None:
            plain.refuse_for_no_checkpoint(self.recorded)
        self.layout, self.saves = layout, find_saves(self.recorded, layout)

    def _drop_unlike_lanes(self) -> None:
        """A point is an index of operations, and must mean the same on each lane."""

        def course(run: Run) -> list[Hashable]:
            return [
                (each.kind, self.layout.names.pattern(each.name), not each.state) for each in run.operations
            ]

        if len(self.trials.recordings) > 1 and self.saves:
            self.trials.recordings = {
                lane: run
                for lane, run in self.trials.recordings.items()
                if course(run) == course(self.recorded) and not self.compared(self.recorded, run).differences
            }

    def require_saves(self) -> None:
        if not self.saves:
            raise NotRun(f"the command's file operations cannot be seen: {strace.why_unavailable()}")

    def compared(self, expected: Run, actual: Run, read_all: bool = False) -> Comparison:
        """Their results."""
        found = actual.results
        if self.saves and found.keys() != expected.results.keys():
            # A name may hold a time stamp.
            due, given = (list(map(self.layout.names.pattern, each)) for each in (expected.results, found))
            found = dict(zip(expected.results, found.values(), strict=True)) if due == given else found
        return compare(expected.results, found, self.request.rtol, read_all)

    @cached_property
    def repetition(self) -> Comparison:
        return self.compared(self.first, self.recorded, read_all=True)

    def repeats(self, restart: Run) -> bool:
        """Whether it gives the same result again. A command may seed itself only when it starts afresh."""
        if self.repetition.differences:
            return False
        if not self.compared(self.recorded, restart).differences:
            return True
        if id(restart) not in self._repeating:
            again = self.trials.again(restart)
            self._repeating[id(restart)] = not self.compared(restart, again).differences
        return self._repeating[id(restart)]

    def after(self, save: Save) -> Run:
        """The restart after a kill between that save and the next."""
        return self.trials.restart(Point(save.last).state_in(self.recorded))

    def before(self, save: Save) -> Run:
        return self.after(self.saves[save.number - 2]) if save.number > 1 else self.first

    @cached_property
    def probe(self) -> tuple[Save, Run]:
        """A late restart. The files that it reads show which ones are the checkpoint."""
        self.require_saves()
        restart = self.after(self.saves[-2])
        self._learn(learn_layout(self.recorded, self.first, restart.read) or self.layout)
        save, restart = self.saves[-2], self.after(self.saves[-2])
        # A command may save again as it starts, or rightly find its only checkpoint too early to use.
        if restart.status == 0 and not self.progress(restart) and self.progress(self.after(self.saves[-1])):
            return self.saves[-1], self.after(self.saves[-1])
        return save, restart

    @property
    def resumes(self) -> bool:
        return self.probe[1].status == 0 and self.progress(self.probe[1]) > 0

    def require_resuming(self) -> None:
        if not self.resumes:
            raise NotRun("the command does not resume; see audit.resumes")

    def essential(self, save: Save) -> list[Written]:
        """The files of a save that a restart needs, largest first."""
        read = set(map(self.layout.names.family, self.probe[1].read))
        needed = [each for each in save.files if each.family in read or each is save.main]
        return sorted(needed, key=lambda each: (-each.size, -each.finished))

    @cached_property
    def saves_vary(self) -> bool:
        """As they do when a command saves by the clock."""
        return self.layout.count_saves(self.first) != len(self.saves)

    def progress(self, restart: Run) -> int:
        """How many saves it did not have to make again."""
        has_read = bool(self.loaded_by(restart))
        if self.saves_vary:
            return int(has_read)
        # Without strace, native code reads unseen.
        if not has_read and not strace.why_unavailable():
            return 0
        return max(0, len(self.saves) - self.layout.count_saves(restart))

    def loaded_by(self, restart: Run) -> State:
        """The files that it has read, but for logs."""
        logs = self._logs_in(restart.start)
        return {name: restart.start[name] for name in sorted(restart.read) if name not in logs}

    def news_in(self, run: Run, *usual: Run) -> str:
        """What it says, in its output or a log, that it does not say when all is well."""
        known = "\n".join(map(self._said, (self.first, self.recorded, *usual)))
        lines = news(self._said(run), known).splitlines()
        # Where even the plain runs differ in their words, a new word is no notice.
        is_erratic = news(self._said(self.first), self._said(self.recorded))
        alarms = [line for line in lines if ALARM.search(line)]
        return next(iter(alarms if is_erratic else alarms or lines), "").strip()[:200]

    def _said(self, run: Run) -> str:
        logs = [entry for name, entry in self._logs_in(run.end).items() if name not in run.results]
        return "\n".join([run.output, *(entry.read().decode(errors="replace") for entry in logs)])

    def _logs_in(self, state: State) -> State:
        pattern = self.layout.names.pattern
        saved = {
            pattern(name) for save in self.saves for each in save.files for _, name in each.version.names
        }
        return {
            name: entry
            for name, entry in state.items()
            if entry.kind == "file" and pattern(name) not in saved and is_text(entry.read(4096))
        }
