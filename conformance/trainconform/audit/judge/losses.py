"""The state and the work that restarts lose, from what the agent saw at each optimizer step."""

from itertools import pairwise

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.inject.injector import Injector
from trainconform.audit.judge.violations import AuditViolation
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.runs import CommandRun
from trainconform.audit.steps.advice import advice, for_loop
from trainconform.audit.steps.diagnosis import Diagnosis, Located, diagnose
from trainconform.audit.steps.findings import Finding
from trainconform.audit.steps.progress import lost_work, steps_done
from trainconform.audit.values.differ import IgnoredKeys
from trainconform.harness.verdict import note

_LEADS = ("generator", "generators", "extra draws", "batch", "count", "number")
"""Kinds of difference that sound jobs have too. They are worth a note only for want of a cause."""


class Losses:
    """What the restarts after these saves have lost. `exact` numbers those that gave the right result."""

    def __init__(self, injector: Injector, saves: list[Save], exact: list[int]) -> None:
        self._ignored = IgnoredKeys(injector.plan.ignore)
        self._faults: list[tuple[Save, Located]] = []
        self._others: list[Located] = []
        self._loop = ""
        for save in saves:
            restart, is_exact = injector.restart_after(save), save.number in exact
            has_nothing_to_compare = injector.baseline.recorded.is_cut and save is injector.baseline.saves[-1]
            if restart.status != 0 or has_nothing_to_compare or not steps_done(restart):
                continue
            diagnosis = _diagnose(injector, restart)
            if not diagnosis.is_compared:
                note(f"the job's own state could not be compared after save {save.number}")
            self._loop = self._loop or diagnosis.loop
            for each in diagnosis.findings:
                if each.finding.is_lasting and is_exact and (key := self._excuse(each.finding)):
                    note(f"ignored: {each.finding}: --ignore {key}")
                elif each.finding.is_lasting if is_exact else each.finding.is_cause:
                    self._faults.append((save, each))
                elif not is_exact or each.finding.kind not in _LEADS:
                    self._others.append(each)
        # State that changed a result comes first.
        self._faults.sort(key=lambda each: each[0].number in exact)
        if len(exact) < len(saves) and all(save.number in exact for save, _ in self._faults):
            # It does not explain the result that differs.
            for each in _once_each([each for _, each in self._faults]):
                note(f"also lost, with no effect on the result: {each}")
            self._faults = []

    def first_lasting(self) -> Save | None:
        """Where all results are right, the first save after which state is lost for good."""
        return self._faults[0][0] if self._faults else None

    def explain(self, violation: AuditViolation) -> AuditViolation:
        """Give it all that was lost after any of the saves, so that one audit is enough."""
        faults = _once_each([each for _, each in self._faults])
        violation.cause = "\n".join(map(str, faults))
        findings = [each.finding for each in faults]
        named = [f"{x.short_name}: " if x.name and len(faults) > 1 else "" for x in findings]
        fixes = [name + advice(each) for name, each in zip(named, findings, strict=True)]
        if any(each.ranks and each.finding.kind == "generator" for each in faults):
            fixes.append("each rank has its own generators, so save and load them for every rank")
        violation.fix = "\n".join(filter(None, dict.fromkeys([*fixes, for_loop(self._loop, findings)])))
        self.note_the_rest()
        return violation

    def note_the_rest(self) -> None:
        faults = {each.finding.name for _, each in self._faults if each.finding.name}
        is_explained = any(
            each.finding.kind not in ("count", "batch", "finished") for _, each in self._faults
        )
        for each in _once_each(self._others):
            if each.finding.name not in faults and not (is_explained and each.finding.kind in _LEADS):
                note(f"not shown to matter: {each}")

    def _excuse(self, finding: Finding) -> str:
        holders = [finding.name, finding.holder.type if finding.holder else ""]
        keys = [self._ignored.matching(*holders, f"{finding.name}.{each}") for each in finding.values]
        return keys[0] if keys and all(keys) else ""


def _diagnose(injector: Injector, restart: CommandRun) -> Diagnosis:
    baseline = injector.baseline
    if not (number := baseline.resume_point(restart).save):
        return Diagnosis()
    save, start = baseline.saves[number - 1], restart.history.start
    files = {each.version.content for each in save.files if not each.version.is_link}
    files |= {
        start[name].content for name in restart.history.reads if name in start and start[name].kind == "file"
    }
    runs = baseline.recorded, baseline.first
    return diagnose(runs, restart, (save.first, save.last), files, injector.plan.rtol)


def _once_each(found: list[Located]) -> list[Located]:
    """The same state is lost after each save."""
    steps: dict[tuple[str, str], int] = {}
    return [x for x in found if steps.setdefault((x.finding.kind, x.finding.name), x.step) == x.step]


def note_lost_work(baseline: Baseline, save: Save, restart: CommandRun) -> None:
    """`restart` followed `save`."""
    run = baseline.recorded
    if lost := lost_work(run, run, restart, operations=save.last):
        saved = [steps_done(run, each.main.version.first_op) or 0 for each in baseline.saves]
        longest = max(later - earlier for earlier, later in pairwise([0, *saved]))
        note(
            f"killed after step {lost.done}, it resumed from step {lost.resumed_from}; "
            f"the longest gap between saves is {longest} step{'s' * (longest != 1)}"
        )
