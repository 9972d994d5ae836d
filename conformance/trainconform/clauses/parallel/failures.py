"""The end of a job on several ranks, when one of them fails or hangs."""

from trainconform.backend.part import AdapterError
from trainconform.clause import Level, clause
from trainconform.clauses.parallel.ranks import Ranks
from trainconform.clauses.parallel.replicas import RankFault, train_and_fail
from trainconform.harness import processes
from trainconform.harness.expect import expect, require
from trainconform.harness.rank import Launch, Task
from trainconform.harness.rank_monitor import LaunchResult
from trainconform.harness.verdict import Crash, Violation, note, scenario

_HEALTHY = Task(train_and_fail, (None, None))
_SHORT_TIMEOUT, _LONG_TIMEOUT = 2, 20


def _require_clean_exit(result: LaunchResult) -> None:
    fault = "does not end" if result.status is None else processes.describe_exit(result.status)
    who = "the launcher" if result.has_launcher else "a rank"
    require(result.status == 0, f"{who} {fault} after a job in which no rank fails")


def _require_fired(result: LaunchResult, rank: int) -> None:
    require(result.finale_events, f"the fault never fired: rank {rank} did not get to its third step")


def _expect_failure(result: LaunchResult) -> None:
    if result.survivors or result.status is None:
        left = f"ranks {result.survivors} still run" if result.survivors else "the launcher still runs"
        raise Violation("the job", "it comes to an end", left, see_output=True)
    whose = "the launcher's" if result.has_launcher else "the other ranks'"
    expect(result.status != 0, f"{whose} exit status", "a failure", "0")


@clause(
    "parallel.rank-failure-ends-job",
    Level.STRICT,
    source="mpi4py, its docs on exceptions and deadlocks; PyTorch, torchrun's failure modes",
    cost="A dead job holds its machines until its time limit, or is reported as a success.",
    cure="Abort all ranks on an uncaught exception, and have the launcher propagate the failure.",
)
def rank_failure_ends_job(ranks: Ranks) -> None:
    """When one rank raises or dies, all ranks exit promptly and the launcher exits with a nonzero status.

    Under the framework's own launcher, between two steps: rank 1 of 2 raises, rank 0 of 3 raises, and rank 2
    of 3 gets SIGKILL. Nothing catches the exception. Promptly means within the hang timeout (`--patience`).
    """
    _require_clean_exit(ranks.launch(Launch(2, (_HEALTHY,), finale=_HEALTHY)))
    for size, rank, fault in [(2, 1, RankFault.RAISES), (3, 0, RankFault.RAISES), (3, 2, RankFault.DIES)]:
        result = ranks.launch(Launch(size, (_HEALTHY,), finale=Task(train_and_fail, (rank, fault))))
        _require_fired(result, rank)
        with scenario(f"{size} ranks; rank {rank} {fault} after step 2"):
            _expect_failure(result)


@clause(
    "parallel.hang-ends-job",
    Level.STRICT,
    source="PyTorch, the timeout of init_process_group",
    cost="One stuck rank keeps all the job's machines idle until its time limit, and nothing restarts it.",
    cure="Put a timeout on every wait for another rank, and fail the job when it expires.",
)
def hang_ends_job(ranks: Ranks) -> None:
    """With the framework's timeout set, a hung rank ends the job with a nonzero status.

    Between two steps, rank 1 of 2 and then rank 0 of 3 sleeps forever. The timeout is 2 s, or 20 s if a
    healthy job exceeds that. All ranks and the launcher must exit within that timeout plus `--patience`.
    Without a launcher, only the waiting ranks must exit.
    """
    try:
        _expect_hangs_end(ranks, _SHORT_TIMEOUT)
    except (AdapterError, Crash):
        _expect_hangs_end(ranks, _LONG_TIMEOUT)  # a busy machine may hold a rank up for longer than the first


def _expect_hangs_end(ranks: Ranks, timeout: int) -> None:
    def launch(size: int, rank: int | None) -> LaunchResult:
        finale = Task(train_and_fail, (rank, RankFault.HANGS))
        return ranks.launch(Launch(size, (_HEALTHY,), finale=finale, timeout=timeout, hung_rank=rank))

    control = launch(2, None)
    _require_clean_exit(control)
    if not control.has_launcher:
        note("the adapter has no launcher, so only the ranks that wait had to end")
    for size, rank in [(2, 1), (3, 0)]:
        result = launch(size, rank)
        _require_fired(result, rank)
        with scenario(f"{size} ranks, with a timeout; rank {rank} {RankFault.HANGS} after step 2"):
            _expect_failure(result)
