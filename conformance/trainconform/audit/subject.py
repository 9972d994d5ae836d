"""The command under audit: what its uninterrupted runs show, and how a later run compares with them.

Its attributes are data. Only its methods may run the command.
"""

from collections.abc import Hashable

from trainconform.audit import plain
from trainconform.audit.layout import Layout, learn_layout
from trainconform.audit.progress import Progress, Tracker
from trainconform.audit.request import Request
from trainconform.audit.runs import CommandRun, Placement
from trainconform.audit.saves import Save, find_saves
from trainconform.audit.trials import Trials
from trainconform.audit.values import Comparer, Comparison
from trainconform.backend import Missing, NotRun
from trainconform.faults import disk
from trainconform.harness.verdict import incomplete

_MOST_PLAIN_RUNS = 4


class Audit:
    """Making one makes the two uninterrupted runs, or raises `UsageError`."""

    def __init__(self, request: Request, trials: Trials) -> None:
        self.request, self.trials = request, trials
        self.first, self.needs_one_filesystem = plain.first_run(trials)
        plain.require_success(self.first, request.globs)
        self.recorded = trials.record()
        plain.require_success(self.recorded, request.globs)
        self.history = self.recorded.history
        self.plain_runs = [self.first, self.recorded]
        self.comparer = Comparer(request.rtol, request.ignore, request.resume_args)
        self.repetition = self.comparer.learn(self.first.produced(), self.recorded.produced())
        self.ignored: dict[str, None] = {}
        """The values that comparisons have passed over, for the running clause's note."""
        self.saves: list[Save] = []
        self._probe: tuple[Save, CommandRun] | None = None
        self._repeating: dict[int, bool] = {}
        if self.recorded.watched and not self.history.blind_spots:
            self._learn(
                learn_layout(self.recorded, self.first) or plain.refuse_for_no_checkpoint(self.recorded)
            )
            self._drop_unlike_workers()

    def _learn(self, layout: Layout) -> None:
        self.layout, self.saves = layout, find_saves(self.history, layout)
        self.saves_vary = len(layout.mains(self.first.history)) != len(self.saves)
        """As they do when a command saves by the clock."""
        self._tracker = Tracker(layout, self.saves, self.saves_vary)
        self._progress: dict[int, tuple[CommandRun, Progress]] = {}

    def _drop_unlike_workers(self) -> None:
        """A point is an index of operations, and must mean the same on each worker."""

        def shape(run: CommandRun) -> list[Hashable]:
            names, logs = self.layout.names, self.layout.logs
            # A log's lines hold times, whose lengths vary, and no point cuts one.
            return [
                (each.kind, names.pattern(each.name), names.family(each.name) in logs or each.span, each.seen)
                for each in run.history.operations
            ]

        self.trials.recordings[1:] = [
            run
            for run in self.trials.recordings[1:]
            if shape(run) == shape(self.recorded)
            and not self.comparer.compare(self.recorded.produced(), run.produced()).differences
        ]

    def run_plain_again(self) -> CommandRun:
        self.plain_runs.append(run := self.trials.run())
        if run.status == 0:
            self.comparer.learn(self.recorded.produced(), run.produced())
        return run

    def compare(self, expected: CommandRun, actual: CommandRun) -> Comparison:
        """Their results."""
        resumed = expected.spec.resume or actual.spec.resume
        found = self.comparer.compare(expected.produced(), actual.produced(), resumed)
        is_in_doubt = found.differences and all(each.may_be_a_clock for each in found.differences)
        if is_in_doubt and len(self.plain_runs) < _MOST_PLAIN_RUNS:
            # Two quick runs may have shared the reading of a coarse clock, which a later one will not.
            self.run_plain_again()
            found = self.comparer.compare(expected.produced(), actual.produced(), resumed)
        self.ignored |= dict.fromkeys(found.ignored)
        return found

    def why_incomparable(self) -> str:
        if self.repetition.differences:
            return "two uninterrupted runs differ, so seed the command or give --rtol; see audit.repeatable"
        return (
            ""
            if self.repetition.compared
            else "the result has no value left to compare; see audit.repeatable"
        )

    def repeats(self, restart: CommandRun) -> bool:
        """Whether it gives the same result again. A command may seed itself only when it starts afresh."""
        if self.why_incomparable():
            return False
        if not self.compare(self.recorded, restart).differences:
            return True
        if id(restart) not in self._repeating:
            self._repeating[id(restart)] = not self.compare(restart, self.trials.again(restart)).differences
        return self._repeating[id(restart)]

    def restart_after(self, save: Save) -> CommandRun:
        """The restart after a kill between that save and the next."""
        return self.trials.restart(self.history.state_after(save.last))

    def restart_before(self, save: Save) -> CommandRun:
        return self.restart_after(self.saves[save.number - 2]) if save.number > 1 else self.first

    def progress(self, restart: CommandRun) -> Progress:
        if id(restart) not in self._progress:
            self._progress[id(restart)] = restart, self._tracker.progress(restart)
        return self._progress[id(restart)][1]

    def probe(self) -> tuple[Save, CommandRun]:
        """A late restart. The files that it reads show which ones are the checkpoint."""
        if not self.recorded.watched:
            raise Missing(f"the command's file operations cannot be seen: {self.history.partial}")
        if self.history.blind_spots:
            raise NotRun(f"not every write can be seen: {self.history.blind_spots[0]}")
        if self._probe is None:
            read = list(self.restart_after(self.saves[-2:][0]).history.reads)
            self._learn(learn_layout(self.recorded, self.first, read) or self.layout)
            self._probe = (save := self.saves[-2:][0]), self.restart_after(save)
            # A command may rightly find its only checkpoint too early to use.
            if self._probe[1].status == 0 and not self.progress(self._probe[1]).number:
                last = self.restart_after(self.saves[-1])
                self._learn(
                    learn_layout(self.recorded, self.first, [*read, *last.history.reads]) or self.layout
                )
                if len(self.saves) == 2 and last.status == 0 and self.progress(last).number:
                    self._probe = self.saves[-1], last
        return self._probe

    def resumes(self) -> bool:
        restart = self.probe()[1]
        return restart.status == 0 and self.progress(restart).number > 0

    def require_resuming(self) -> None:
        if not self.resumes():
            raise NotRun("the command does not resume; see audit.resumes")
        self.require_two_saves()

    def require_two_saves(self) -> None:
        if len(self.saves) < 2:
            raise NotRun("the command saves only once; see audit.resumes")

    def require_whole_sight(self) -> None:
        """For a clause that is about to pass on what a save's operations were seen to be."""
        if self.history.partial:
            incomplete(self.history.partial)
        if plain.moves_from_temporary(self.recorded) and not self.needs_one_filesystem:
            cause = (
                "it fails with its temporary folder in /dev/shm (make that larger, and let it run programs)"
            )
            cause = cause if self.first.spec.placement == Placement.NEITHER else disk.NO_OTHER_FILESYSTEM
            raise Missing(f"the command moves files in from a temporary folder, and {cause}")
