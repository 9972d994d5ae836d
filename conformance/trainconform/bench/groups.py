"""Which measurements are made together, and what stands in their place if that fails."""

import errno
from collections.abc import Callable
from functools import partial
from typing import Any

from trainconform.backend import NotRun, Unsupported
from trainconform.backend.gaps import explain
from trainconform.bench import loops, restarts, saves
from trainconform.bench.job import Failed
from trainconform.bench.session import Session
from trainconform.errors import UsageError
from trainconform.harness.verdict import Crash
from trainconform.measurement import Measurement

_LOADERS = ("loader.serial", "loader.workers", "loader.tuned")
GROUPS: dict[str, Callable[[Session, Any], list[Measurement]]] = {
    "save": partial(saves.measure, background=False),
    "background": partial(saves.measure, background=True),
    "restart": restarts.measure,
    **{name: partial(loops.measure_loader, name=name) for name in _LOADERS},
    "step": loops.measure_step,
}


def selected_in(group: str, session: Session) -> list[str]:
    return [name for name in session.settings.names if group in (name, name.partition(".")[0])]


def measure(group: str, session: Session, benchmark: Any) -> list[Measurement]:
    """The group's selected measurements. `benchmark` is pytest-benchmark's fixture."""
    names = selected_in(group, session)
    try:
        return [each for each in GROUPS[group](session, benchmark) if each.name in names]
    except Unsupported as reason:
        backend = session.client.info
        text = explain(reason, backend.name, backend.gaps, on_ranks=False).message
        return [Measurement(name, reason=text) for name in names]
    except NotRun as reason:
        return [Measurement(name, reason=str(reason)) for name in names]
    except Failed as failure:
        text = f"{failure}{_hint(str(failure))}"
        return [Measurement(name, reason=text, failed=True, output=failure.output) for name in names]
    except Crash as crash:  # of the harness's server
        return [Measurement(name, reason=str(crash), failed=True) for name in names]
    except MemoryError:
        raise UsageError("there is not enough memory for the floor. Use a smaller --size") from None
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = ". Use a smaller --size or another --dir" if is_full else ""
        raise UsageError(f"cannot measure in {session.settings.folder}: {error}{cure}") from None


def _hint(reason: str) -> str:
    if "SIGKILL" in reason:
        return ", as when memory runs out"
    return ". If it is only slow, raise --patience" if "hung" in reason or "no progress" in reason else ""
