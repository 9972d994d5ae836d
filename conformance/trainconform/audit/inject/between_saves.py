"""The restarts after a kill between two saves, which several clauses share."""

from collections.abc import Iterator

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.inject.injector import Injector
from trainconform.audit.runs import CommandRun
from trainconform.faults.kills import KillPoint

_ALL_UP_TO = 5


def saves_to_kill_after(injector: Injector) -> list[Save]:
    """An early save and two consecutive late ones, so that not all of them fall at the end of an epoch."""
    saves, last = injector.baseline.saves, len(injector.baseline.saves)
    if last <= _ALL_UP_TO or injector.plan.thorough:
        return saves
    return [saves[number - 1] for number in sorted({last // 3, last - 2, last - 1})]


def restarts_that_train(injector: Injector) -> Iterator[tuple[Save, CommandRun]]:
    """The restart after each of those saves but the run's last."""
    saves = [save for save in saves_to_kill_after(injector) if save is not injector.baseline.saves[-1]]
    for at, save in enumerate(saves):
        injector.prefetch([KillPoint(each.last) for each in saves[at:]])
        yield save, injector.restart_after(save)


def is_exact(injector: Injector, restart: CommandRun) -> bool:
    baseline = injector.baseline
    ignored = dict(baseline.ignored)
    differs = baseline.why_incomparable() or baseline.compare(baseline.recorded, restart).differences
    baseline.ignored.clear()
    baseline.ignored.update(ignored)
    return not differs
