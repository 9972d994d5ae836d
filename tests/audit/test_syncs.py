"""audit.power-cut and audit.sync-error."""

import json
import sys
from types import SimpleNamespace

import pytest

from auditing import JOBS, audited, job, only, run_audit, set_up
from trainconform.audit.inject.sync_errors import SyncFailures
from trainconform.faults.history import Kind, Operation
from verdicts import needs_seccomp, needs_strace, other_than

pytestmark = [pytest.mark.slow, needs_strace]
CUT, ERROR = "power-cut", "sync-error"

# The way to sync, the clause that it violates, and words of the finding, of the cause and of the fix.
FAULTS = [
    ("never-syncs", CUT, "exited with status 1", "out/checkpoint, whose data is not synced", "file.flush()"),
    ("skips-the-folder", CUT, "which the job had finished", "to out/checkpoint` can be undone", "os.open("),
    ("syncs-the-folder-first", CUT, "actual: from save 2", "to out/checkpoint` can be undone", "os.open("),
    ("syncs-after-the-rename", CUT, "exited with status 1", "whose data is not synced", "before any rename"),
    ("falls-back-on-unsynced", CUT, "actual: from save 2", "out/step-3, whose data", "file.flush()"),
    ("syncs-only-at-the-end", CUT, "which the job had finished", "whose data is not synced", "file.flush()"),
    ("overlaps-and-skips-the-folder", CUT, "which the job had finished", "can be undone", "os.open("),
    ("marks-before-it-syncs", CUT, "exited with status 1", "whose data is not synced", "file.flush()"),
    ("marks-before-it-syncs-the-names", CUT, "exited with status 1", "can be undone", "os.open("),
    ("reads-its-log", CUT, "exited with status 1", "log.jsonl, which the saves do not sync", "cope"),
    ("overwrites", CUT, "exited with status 1", "overwrites the file in place", "temporary name"),
    ("ignores-a-files-error", ERROR, "logged nothing", "`sync out/draft` failed, and the error is", "EINVAL"),
    ("ignores-a-folders-error", ERROR, "logged nothing", "`sync out` failed, and the error is", "EINVAL"),
    ("syncs-again", ERROR, "logged nothing", "is called again on the same data", "Write\nthe file again"),
    ("warns-and-goes-on", ERROR, "exited with status 1", "to out/checkpoint` still runs after", "skip the"),
    ("removes-a-failed-save", ERROR, "from the start", "`delete out/checkpoint` still runs", "skip the"),
    ("updates-in-place", ERROR, "exited with status 1", "no longer finds the old", "temporary name"),
    ("syncs-after-the-rename", ERROR, "exited with status 1", "no longer finds the old", "temporary name"),
]


@pytest.mark.parametrize(("way", "clause", "finding", "cause", "fix"), FAULTS)
def test_the_fault_is_caught_and_explained(tmp_path, way, clause, finding, cause, fix):
    result = audited(tmp_path, job("syncs", way), *only(clause))[clause]
    assert result["outcome"] == "violation"
    assert finding in result["message"]
    assert cause in result["cause"]
    assert fix in result["fix"]


@pytest.mark.parametrize(
    "way",
    [
        "sound",
        "writes-again",
        "numbered",
        "marks-its-folder",
        "two-slots",
        "journal",
        "in-a-pool",
        "overlaps",
    ],
)
def test_a_sound_design_passes(tmp_path, way):
    results = audited(tmp_path, job("syncs", way), *only(CUT, ERROR))
    assert other_than("pass", results) == {}
    assert results[ERROR]["partial"] == ("6 of 10 failures" if way == "marks-its-folder" else "")


@needs_seccomp
@pytest.mark.parametrize(
    ("way", "cause"),
    [
        ("deletes-its-own-first", "no longer finds the old checkpoint"),
        ("deletes-its-own-first-in-a-child", "no longer finds the old checkpoint"),
        ("warns-and-deletes-its-own", "`delete out/step-2` still runs after"),
    ],
)
def test_a_fault_that_only_a_second_thread_or_child_shows(tmp_path, way, cause):
    result = audited(tmp_path, job("syncs", way), *only(ERROR))[ERROR]
    assert result["outcome"] == "violation"
    assert "where the restart resumed" in result["message"]
    assert cause in result["cause"]


@needs_seccomp
@pytest.mark.parametrize(
    ("way", "saves", "outcome"),
    [
        ("keeps-its-own-newest", "4", "pass"),
        ("keeps-its-own-newest", "2", "pass"),
        ("deletes-its-own-first", "2", "violation"),
    ],
)
def test_a_second_save_is_tried_however_few_there_are(tmp_path, way, saves, outcome):
    result = audited(tmp_path, job("syncs", way, saves), *only(ERROR))[ERROR]
    assert (result["outcome"], result["partial"]) == (outcome, "")


def test_a_second_save_that_cannot_be_tried_is_no_pass(tmp_path):
    result = audited(tmp_path, job("syncs", "deletes-its-own-first-and-saves-at-its-start"), *only(ERROR))[
        ERROR
    ]
    assert result["outcome"] == "not-run"
    assert "no fsync could be failed in its second" in result["message"]


@pytest.mark.parametrize(("done", "overtakes"), [(1, True), (2, True), (3, False)])
def test_a_failure_may_come_while_another_rank_is_in_the_save_before(done, overtakes):
    def save(rank):
        return [Operation(kind, "shard", rank=rank) for kind in (Kind.CREATE, Kind.SYNC, Kind.RENAME)]

    control = SimpleNamespace(history=SimpleNamespace(operations=[*save(0), *save(1), *save(0), *save(1)]))
    layout = SimpleNamespace(names=SimpleNamespace(pattern=str, family=str), logs=())
    second = SyncFailures(None, control, [7, 10], [], earlier=5)
    assert second.overtakes([*save(0), *save(1)[:done], *save(0)], layout) == overtakes


def test_a_sound_job_needs_few_runs_beyond_the_kills(tmp_path):
    def runs(*clauses):
        results = audited(tmp_path, job("syncs", "sound"), "-n", "1", *only("kill-during-save", *clauses))
        return results, int(set_up(tmp_path).splitlines()[-1].split()[0])

    results, count = runs(CUT, ERROR)
    assert count - runs()[1] <= 9
    assert " of at least " in results[CUT]["partial"]


def test_thorough_tries_every_state(tmp_path):
    result = audited(tmp_path, job("syncs", "sound"), "--thorough", *only(CUT))[CUT]
    assert (result["outcome"], result["partial"]) == ("pass", "")
    assert int(result["notes"][0].removeprefix("power cuts tried: ")) >= 16


def test_a_job_that_never_syncs_is_told_once_what_to_do(tmp_path):
    options = ["--json", "report.json", "--require-all", *only("synced", CUT, ERROR)]
    said = run_audit(tmp_path, job("syncs", "never-syncs"), *options).stdout
    synced, cut, error = json.loads((tmp_path / "report.json").read_text())["results"]
    assert cut["fix"] == synced["fix"] != ""
    assert said.partition("Change first")[0].count("file.flush()") == 1
    assert "as for audit.synced" in said
    assert (error["outcome"], error["lacking_in"], error["incomplete"]) == ("unsupported", "neither", [])
    assert "calls no fsync" in error["message"]


@pytest.mark.parametrize(("way", "outcome"), [("overlaps", "pass"), ("skips-the-folder", "violation")])
def test_a_run_that_is_cut_short_in_a_private_copy(tmp_path, way, outcome):
    (tmp_path / "out").mkdir()
    command = [sys.executable, JOBS / "syncs_job.py", "out", way]
    assert audited(tmp_path, command, "--saves", "3", *only(CUT), result=None)[CUT]["outcome"] == outcome


@pytest.mark.parametrize(
    ("way", "saves", "clause"),
    [
        ("skips-a-failed-save", "2", ERROR),
        ("skips-a-failed-save", "3", "write-error"),
        ("writes-again", "2", ERROR),
    ],
)
def test_a_save_past_the_cut_is_told_from_a_retry(tmp_path, way, saves, clause):
    result = audited(tmp_path, job("syncs", way, "8"), "--saves", saves, *only(clause), result=None)[clause]
    assert result["outcome"] == "pass", result["message"]
