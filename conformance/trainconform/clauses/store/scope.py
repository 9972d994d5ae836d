"""Which of the other areas' clauses run on an object store, and why the rest do not."""

from fnmatch import fnmatchcase

from trainconform.clause import Clause

_NO_SYNC = "an object store has no fsync and no page cache: an object is durable once its write is answered"
_NO_STORAGE = "it saves no checkpoint, so its verdict is that of a run without --store"
_LEFT_OUT = {
    "crash.synced-before-delete": _NO_SYNC,
    "crash.power-cut": _NO_SYNC,
    "crash.sync-error": _NO_SYNC,
    "snapshot.ignores-mtime": "an object's time is the store's own, and a user cannot set it",
    "snapshot.paddle-layout": "Paddle's layout is that of a local folder",
    "resume.loader-state": _NO_STORAGE,
    "resume.*stream*": _NO_STORAGE,
    "resume.other-worker-count": _NO_STORAGE,
    "parallel.*": "ranks run in a private network, from which the store cannot be reached",
    "state.*": "only the trainer is given a URL; this saves to a local file, if at all",
    "graph.*": "only the trainer is given a URL; this saves to a local file, if at all",
}
_AREAS = ("snapshot", "resume", "crash", "store")


def why_not_on_a_store(clause: Clause) -> str:
    """Empty if the clause runs there."""
    for pattern, reason in _LEFT_OUT.items():
        if fnmatchcase(clause.id, pattern):
            return reason
    return "" if clause.area in _AREAS else "it does not grade checkpoints, so --store changes nothing in it"
