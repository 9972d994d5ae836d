"""Does a restart leave the checkpoints that an uninterrupted run leaves?"""

import posixpath
from collections.abc import Iterable

from trainconform.audit.checkpoints.kept import CheckpointIndex, KeptFile
from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.inject.between_saves import is_exact, restarts_that_train
from trainconform.audit.inject.injector import Injector
from trainconform.audit.judge.preconditions import require_resuming
from trainconform.audit.judge.violations import SOURCE, AuditViolation
from trainconform.audit.record.usage_errors import short_list
from trainconform.audit.runs import CommandRun
from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.faults.history import Kind
from trainconform.harness.verdict import note, partial, scenario


@clause(
    "audit.keeps-checkpoints",
    Level.CORE,
    source=SOURCE,
    cost="A restart destroys checkpoints that you need, such as the best, or old ones fill the disk.",
    cure="Name each checkpoint by its step, keep the best score in the checkpoint, and choose what to delete "
    "by listing the folder.",
)
def keeps_checkpoints(injector: Injector) -> None:
    """After a restart, the command leaves the same checkpoints as an uninterrupted run: none is overwritten,
    and none is left over.

    It is killed between saves. Every file with weights counts, the best model too, and is known by the save
    that it holds, not by its name. A second copy of a save is allowed. So is an earlier launch's folder, if
    each launch has its own.
    """
    require_resuming(injector)
    baseline = injector.baseline
    if baseline.saves_vary:
        raise NotRun("the number of saves varies between runs, so no set of checkpoints is the right one")
    index = CheckpointIndex(baseline.layout, baseline.saves, [run.history for run in baseline.recordings])
    expected = index.left_by(baseline.history, is_bitwise=True)
    undecided, tried = "", 0
    for save, restart in restarts_that_train(injector):
        tried += 1
        with scenario(f"killed after save {save.number} of {len(baseline.saves)}"):
            undecided = _check(injector, index, expected, save, restart) or undecided
    if undecided:
        raise NotRun(undecided)
    if tried < len(baseline.saves) - 1:
        partial(f"killed after {tried} of {len(baseline.saves)} saves")


def _check(
    injector: Injector, index: CheckpointIndex, expected: list[KeptFile], save: Save, restart: CommandRun
) -> str:
    """Return why the restart gives no verdict, or "" for a pass."""
    baseline = injector.baseline
    if restart.status != 0:
        return f"the restart after save {save.number} {restart.ending}; see audit.exact-resume"
    found = _Difference(injector, index, expected, restart)
    if not found:
        return ""
    # Files that follow the checkpoint, such as a copy of it as the best, are part of the save.
    ahead = baseline.saves[save.number].first
    if late := [x for x in found.lost if x.holds and x.name in _written(injector, save.last + 1, ahead)]:
        later = injector.restart(baseline.history.state_after(ahead - 1))
        if later.status == 0:
            restart, found = later, _Difference(injector, index, expected, later)
        if not found:
            note(f"{late[0].name} is written after the checkpoint, so a kill between the two would lose it")
            return ""
    if _Difference(injector, index, expected, baseline.first):
        return "two uninterrupted runs leave different checkpoints, so no set of them is the right one"
    if not (found.is_exact or found.changes_the_count()):
        return (
            f"after a restart {found}, but that may only be because it trained differently; "
            "see audit.exact-resume"
        )
    violation = AuditViolation("the checkpoints left", found.listing(expected), str(found), restart)
    violation.cause, violation.fix = found.cause_and_fix()
    raise violation


def _written(injector: Injector, first: int, stop: int) -> set[str]:
    return {name for each in injector.baseline.history.operations[first:stop] for name in each.changes}


def _unmatched(files: Iterable[KeptFile], others: Iterable[KeptFile]) -> list[KeptFile]:
    held = {(each.family, each.holds) for each in others}
    return [each for each in files if (each.family, each.holds) not in held]


class _Difference:
    """How the checkpoints that a run left differ from the expected ones. False if they do not."""

    def __init__(
        self, injector: Injector, index: CheckpointIndex, expected: list[KeptFile], run: CommandRun
    ) -> None:
        self._baseline, self._index, self._run, self._expected = injector.baseline, index, run, expected
        self._main, self._written = self._baseline.layout.main, index.files_in(run.history)
        self.is_exact = is_exact(injector, run)
        self._is_bitwise = self.is_exact and not injector.plan.rtol
        self._actual = index.left_by(run.history, self._is_bitwise)
        # The result may differ only because it includes the file that was overwritten.
        self.is_exact = self.is_exact or (
            index.has_telling_tensors(self._main)
            and all(index.identify(each, self._written, True) for each in self._written[self._main])
        )
        lost, extra = _unmatched(expected, self._actual), _unmatched(self._actual, expected)
        # Two slots may have changed places.
        swapped = {each.holds for each in lost} & {each.holds for each in extra}
        self.lost = self._without_displaced([each for each in lost if each.holds not in swapped])
        self.extra = [each for each in extra if each.holds not in swapped]
        if self.extra and (folder := self._new_launch_folder()):
            note(f"each launch saves to its own {folder}, and the earlier launch's checkpoints stay")
            self.extra = []

    def __bool__(self) -> bool:
        return bool(self.lost or self.extra)

    def __str__(self) -> str:
        lost = self._of_one_family(self.lost)
        extra = self._of_one_family(self.extra)
        if len(lost) == len(extra) == 1 and lost[0].name == extra[0].name:
            describe = self._index.describe
            return f"{lost[0].name} holds {describe(extra[0].holds)}, not {describe(lost[0].holds)}"
        parts = [(lost, "lost"), (extra, "left over")]
        return "; ".join(
            f"{self.listing(files)} {'is' if len(files) == 1 else 'are'} {what}"
            for files, what in parts
            if files
        )

    def _of_one_family(self, files: list[KeptFile]) -> list[KeptFile]:
        """The other files of a checkpoint would only repeat the finding."""
        families = [each.family for each in self.lost + self.extra]
        family = self._main if self._main in families else families[0]
        return [each for each in files if each.family == family]

    def listing(self, files: list[KeptFile]) -> str:
        names = [f"{self._index.describe(each.holds)} ({each.name})" for each in self._of_one_family(files)]
        return short_list(names, 4)

    def _without_displaced(self, lost: list[KeptFile]) -> list[KeptFile]:
        """In a rotation, a second copy of a save pushes the oldest out early."""
        kept = [each for each in self._expected if each.family == self._main and each.holds]
        ours = [each.holds for each in self._actual if each.family == self._main]
        is_rotation = 1 < len(kept) < len(self._baseline.saves)
        if not (is_rotation and len(ours) == len(kept) == len(set(ours)) + 1):
            return lost
        oldest = min(self._index.save_with(each.holds) for each in kept)
        return [each for each in lost if self._index.save_with(each.holds) != oldest]

    def _new_launch_folder(self) -> str:
        """Say "folder" or "file", if the name that all of a run's saves share is a new one in the restart."""
        names = [save.main.name for save in self._baseline.saves]
        depth = posixpath.commonpath(names).count("/") + 1
        homes = {"/".join(each.name.split("/")[:depth]) for each in self._written[self._main]}
        if not homes or homes & self._run.history.start.keys() or not posixpath.commonpath(names):
            return ""
        is_beside = posixpath.dirname(min(homes)) in {"", *self._run.history.start}
        return "file" if len(set(names)) == 1 and is_beside else "folder"

    def changes_the_count(self) -> bool:
        """Other weights can change which saves are the best or when to stop, but not how many are kept."""
        saves, family = self._baseline.saves, self._baseline.layout.names.family
        if len(self._written[self._main]) != len(saves) - self._baseline.resume_point(self._run).save:
            return False
        # With hard links, the checkpoint has several names.
        names = set.intersection(*({family(name) for _, name in save.main.version.names} for save in saves))

        def count(files: list[KeptFile], of: str) -> int:
            return len({each.holds for each in files if each.family == of})

        differing = names & {each.family for each in self.lost + self.extra}
        return any(count(self._expected, each) != count(self._actual, each) for each in differing)

    def cause_and_fix(self) -> tuple[str, str]:
        start, describe = self._run.history.start, self._index.describe
        for file in self._of_one_family(self.lost):
            if found := self._overwritten(file) or self._deleted(file):
                return found
        for file in self._of_one_family(self.extra):
            removed = {x.name for x in self._baseline.history.operations if x.kind == Kind.REMOVE}
            if file.name in start and start[file.name] == self._run.history.end[file.name] and removed:
                return (
                    f"{file.name} holds {describe(file.holds)}, from before the kill. An uninterrupted run "
                    "deletes it later, and the restart never does",
                    "Choose the checkpoints to delete by listing the folder, or restore the list of them.",
                )
        return "", ""

    def _held_at_start(self, file: KeptFile) -> list[str]:
        family, holds = self._baseline.layout.names.family, self._index.holder_of
        return [
            name
            for name, entry in self._run.history.start.items()
            if entry.kind == "file" and family(name) == file.family and holds(entry.content) is file.holds
        ]

    def _overwritten(self, file: KeptFile) -> tuple[str, str] | None:
        names, describe = self._held_at_start(file), self._index.describe
        new = next((each for each in self._written[file.family] if each.name in names), None)
        if new is None:
            return None
        holds = self._index.identify(new, self._written, self._is_bitwise)
        cause = f"the restart wrote {describe(holds)} over {new.name}, which held {describe(file.holds)}"
        if holds and holds.family == file.family and holds.name != file.name:
            return (
                f"{cause}. An uninterrupted run writes it to {holds.name}",
                "Name each checkpoint by its step, or restore the counter that the names come from.",
            )
        return (
            f"{cause}. An uninterrupted run does not write that file again",
            "Keep what decides whether to write this file, such as the best score, in the checkpoint, and "
            "restore it.",
        )

    def _deleted(self, file: KeptFile) -> tuple[str, str] | None:
        names = self._held_at_start(file)
        for operation in self._run.history.operations:
            if operation.kind == Kind.REMOVE and operation.name in names and not operation.error:
                return (
                    f"the restart deleted {operation.name}, which an uninterrupted run keeps",
                    "Delete checkpoints by the same rule after a restart: restore what the rule depends on, "
                    "and do not clear the folder at startup.",
                )
        return None
