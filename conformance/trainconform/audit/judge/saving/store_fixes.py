"""The fixes for a job on an object store, which has no rename, no link and no fsync."""

from enum import Enum

from trainconform.audit.judge.saving.defects import Flaw

_COMMIT = """\
Give each save keys of its own. PUT one small object last, such as a manifest,
and let a restart take only a save that has it. Or save a single object, which
appears whole."""
_DELETE_LAST = """\
Delete the old checkpoint last, once the new one is complete. A PUT or a
CopyObject replaces an object in one step, and needs no DELETE before it."""
_STOP = """\
Once a request has failed, skip the rest of the save. Move the pointer and
delete only after success, not in a `finally` or after an `except`."""
_RANKS = """\
Let each rank upload to keys that are new in each save. After a barrier, let
one rank PUT a manifest, and only then delete the old save. On a restart, all
ranks take the newest save that has a manifest."""

_BY_FLAW: dict[Enum | None, str] = {
    **dict.fromkeys([Flaw.FINAL_NAME, Flaw.IN_PARTS], _COMMIT),
    **dict.fromkeys([Flaw.MIXED, Flaw.NO_BARRIER], _RANKS),
    Flaw.DRAFT_PICKED: """\
PUT to the final key: an object appears whole, so it needs no temporary one.
If a save has several objects, PUT a manifest last, and require it.""",
    Flaw.DELETED_EARLY: _DELETE_LAST,
    Flaw.HALF_DELETED: """\
A delete of many keys can stop between them. Delete an old save's manifest
first, and let a restart ignore a save that has none.""",
    Flaw.DANGLING: """\
Upload the new checkpoint, then PUT the pointer to it, and only then delete the
old checkpoint.""",
    Flaw.GOES_ON: _STOP,
    Flaw.ONE_PAGE: """\
S3 may end a page before MaxKeys, and always ends it at 1,000 keys. Follow it
until IsTruncated is false:
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=b, Prefix=p)""",
    Flaw.ERROR_AS_ABSENT: """\
Start from step 0 only after a 404 or an empty listing, and let every other
error end the job. Some helpers, such as fsspec's isfile and isdir, answer
False on any error: use info or ls, and catch only FileNotFoundError.""",
}
_BY_CLAUSE = {
    "audit.kill-during-save": f"{_COMMIT}\n{_DELETE_LAST}",
    "audit.write-error": f"Let a failed request end the job, or log it.\n{_STOP}",
}
_LOG = """\
An object cannot be appended to. Keep the rows in the checkpoint, or GET the
log at startup and drop the rows after the checkpoint's step. PUT the log
before each save."""


def store_fix(clause_id: str, flaw: Enum | None, usual: str) -> str:
    """`usual` is the fix for a job on a disk, which stays if it holds for a store too."""
    if clause_id == "audit.keeps-history":
        return _LOG
    return _BY_FLAW.get(flaw) or usual or _BY_CLAUSE.get(clause_id, "")
