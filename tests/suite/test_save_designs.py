"""The clauses on background saves and on syncs accept every correct design, and pass none unseen."""

import pytest

from verdicts import judge_all, needs_strace

KILL, CUT, SYNC = "crash.kill-during-background-save", "crash.power-cut", "crash.sync-error"

pytestmark = [pytest.mark.slow, needs_strace]


@pytest.mark.parametrize(
    ("design", "clause", "outcome", "words"),
    [
        ("WritesSideBySide", KILL, "pass", ""),
        ("SkipsASaveWhileBusy", KILL, "pass", ""),
        ("ForksItsWriter", KILL, "pass", ""),
        ("ForksItsWriter", SYNC, "pass", ""),
        ("KeepsAPointer", CUT, "pass", ""),
        ("SyncsTheFilesystem", CUT, "pass", ""),
        ("SyncsTheFilesystem", SYNC, "pass", ""),
        ("HasTwoSlots", KILL, "pass", ""),
        ("HasTwoSlots", CUT, "pass", ""),
        ("HasTwoSlots", SYNC, "not-run", "makes no sync that could be failed"),
        ("KeepsEverySnapshot", SYNC, "pass", ""),
        ("SavesAgainAfterAFailedSync", SYNC, "pass", ""),
        ("IgnoresAFailedSyncOfItsNotes", SYNC, "pass", ""),
        ("SavesInTheForegroundAnyway", KILL, "not-run", "could not be made to overlap training"),
    ],
)
def test_the_verdict_on_another_way_to_save(design, clause, outcome, words, monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)
    (result,) = judge_all(f"save_designs:{design}", clause)
    assert result.outcome == outcome, (result.scenario, result.message, result.output)
    assert words in result.message
    assert not result.partial
