"""What a clause needs before it can give a verdict."""

from trainconform.audit.inject.injector import Injector
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.record.usage_errors import ADVICE_ON_THE_STEP
from trainconform.audit.runs import Placement
from trainconform.backend import Missing, NotRun
from trainconform.faults import disk
from trainconform.harness.verdict import incomplete, partial


def require_resuming(injector: Injector) -> None:
    if not injector.resumes():
        raise NotRun("the command does not resume; see audit.resumes")
    require_two_saves(baseline := injector.baseline)
    # With `--saves`, where a restart is ended depends on which save it began from.
    if baseline.recorded.is_cut and not baseline.tells_saves_apart():
        raise NotRun(f"its checkpoints differ between runs, and show no step; {ADVICE_ON_THE_STEP}")
    if baseline.saves_vary and baseline.resume_point(injector.probe()[1]).is_assumed:
        partial("starting over could not be told from resuming")


def require_two_saves(baseline: Baseline) -> None:
    if len(baseline.saves) < 2:
        raise NotRun("the command saves only once; see audit.resumes")


def require_full_coverage(baseline: Baseline) -> None:
    """Call it before a pass that relies on having seen the file operations that a cluster would see."""
    if baseline.history.partial:
        incomplete(baseline.history.partial)
    if baseline.moves_from_temporary() and not baseline.needs_one_filesystem:
        why = disk.NO_OTHER_FILESYSTEM
        if baseline.spec.placement == Placement.NEITHER:
            why = "it fails with its temporary folder in /dev/shm (enlarge that, and mount it without noexec)"
        raise Missing(f"the command moves files in from a temporary folder, and {why}")
