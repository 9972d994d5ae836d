"""Chooses the requests to fail, in a save and at the start of a restart on an object store."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.runs import CommandRun
from trainconform.faults.targets import Pattern
from trainconform.faults.write_faults import Trigger
from trainconform.stores import FailedRequest, Failure, Request

_DEFAULT_REQUESTS = 4
# More than a client's and a script's retries together. It ends, for a script that retries for ever.
_LASTING = 30
_RETRIED = (Failure.INTERNAL_ERROR, Failure.SLOW_DOWN, Failure.DROPPED)


def failed_requests(baseline: Baseline, save: Save, thorough: bool) -> tuple[list[FailedRequest], int]:
    """The faults to try, most useful first, and how many there are in all.

    A client retries all but a 403 by itself, so that is the one that shows what the script does.
    """
    history, layout = baseline.history, baseline.layout
    begun = {each.operations for each in baseline.recorded.requests if each.changes}
    every = [at for at in range(save.first, save.last + 1) if at in begun and history.operations[at].changes]
    main = save.main.version.first_op

    def failing(index: int, failure: Failure, times: int = 1) -> FailedRequest:
        return FailedRequest(Trigger.at(history, index, layout.names.pattern), failure, times)

    last = {
        (history.operations[at].kind, layout.names.family(history.operations[at].name)): at for at in every
    }
    some = sorted(
        last.values(), key=lambda at: (at != main, not layout.is_read(history.operations[at].name), -at)
    )
    chosen = every if thorough else some[:_DEFAULT_REQUESTS]
    faults = [failing(at, failure) for failure in (Failure.DENIED, Failure.LOST_REPLY) for at in chosen]
    faults += [failing(at, failure) for failure in _RETRIED for at in (every if thorough else [main])]
    return [*faults, failing(main, Failure.DENIED, _LASTING)], (2 + len(_RETRIED)) * len(every) + 1


@dataclass
class Outage:
    """Fails the reads that are like `like`, or all of them, until the job writes a checkpoint."""

    failure: Failure
    like: Request | None
    pattern: Pattern
    checkpoints: frozenset[str]
    """The patterns of their names."""
    _is_over: bool = field(default=False, init=False)

    def __call__(self, request: Request) -> Failure | None:
        self._is_over |= request.changes and self.pattern(request.key) in self.checkpoints
        is_meant = self.like is None or (request.api, request.key) == (self.like.api, self.like.key)
        if self._is_over or request.changes or not is_meant:
            return None
        self._is_over = self.failure == Failure.CUT_DOWNLOAD
        return self.failure

    def __str__(self) -> str:
        what = f"`{self.like}`" if self.like else "every read"
        return (
            f"{what} is cut short"
            if self.failure == Failure.CUT_DOWNLOAD
            else f"{what} fails with {self.failure}"
        )


def outages(baseline: Baseline, save: Save, restart: CommandRun, thorough: bool) -> tuple[list[Outage], int]:
    """For the requests by which that restart finds its checkpoint; and how many there are in all."""
    reads = list({(each.api, each.key): each for each in _reads_at_the_start(baseline, restart)}.values())
    chosen = reads if thorough else list({each.api: each for each in reversed(reads)}.values())[::-1]
    downloads = [each for each in reads if each.api == "GetObject"]
    largest = sorted(downloads, key=lambda each: -restart.history.start[each.key].size)
    faults: list[tuple[Failure, Request | None]] = [(Failure.DENIED, each) for each in chosen]
    faults += [(Failure.DENIED, each) for each in downloads[-1:] if each not in chosen]
    faults += [(Failure.CUT_DOWNLOAD, each) for each in (largest if thorough else largest[:1])]
    lasting = (Failure.DENIED, Failure.DROPPED, *([Failure.SLOW_DOWN] if thorough else []))
    faults += [(failure, None) for failure in lasting]
    patterns = baseline.layout.names.pattern, save.patterns(baseline.layout)
    return [Outage(*each, *patterns) for each in faults], len(reads) + len(downloads) + 3


def _reads_at_the_start(baseline: Baseline, restart: CommandRun) -> Iterator[Request]:
    first = min((each.version.first_op for each in baseline.layout.main_files(restart.history)), default=None)
    for request in restart.requests:
        if request.changes and first is not None and request.operations >= first:
            return
        is_known = request.api != "GetObject" or request.key in restart.history.start
        if not request.changes and 0 < request.status < 300 and is_known:
            yield request
