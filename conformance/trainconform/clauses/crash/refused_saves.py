"""What a failed write is on an object store: a request that is refused, as when keys expire."""

from collections.abc import Iterator

from trainconform.clauses.crash.failed_saves import FailedSave, with_weights_of
from trainconform.harness.expect import require
from trainconform.harness.verdict import Violation, partial
from trainconform.scenarios.training.on_store import FailRequests, StoreTraining
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.save_cases import SaveCase
from trainconform.stores import Failure, Inject


def refused_saves(trainer: StoreTraining, save: SaveCase) -> Iterator[FailedSave]:
    at = save.step - 1
    plain, writes = trainer.writes_from(save.plan, at)
    require(writes, f"the fault never fired: no object changed from step {save.step} on")
    for index, request in enumerate(writes):
        for times, others in [(1, ""), (None, ", and so is each later write")]:
            failure = f"`{request}` is refused with 403{others}"
            fault = Inject(Failure.DENIED, changes_only=True, skip=index, times=times)
            try:
                run, recording = trainer.recorded(
                    save.plan, RunOptions(FailRequests(at, trainer.store, fault))
                )
            except Violation as violation:
                yield FailedSave(failure, violation)
                continue
            if recording.struck:
                yield FailedSave(failure, with_weights_of(plain, run))
            else:
                partial("some requests differ from run to run, and could not be refused")
