import pytest

from auditing import audited, job, only
from trainconform.audit.judge import AUDIT_CLAUSES
from verdicts import needs_strace, other_than

pytestmark = [pytest.mark.slow, needs_strace]

# The fault, the job's other arguments, the clause that it fails, and words of the explanation.
FAULTS = [
    ("unseeded", "", "repeatable", "out/final.npz, weights: 300 of 300 elements differ"),
    ("never-resumes", "", "resumes", "did not see it open a checkpoint"),
    ("forgets-step", "", "resumes", "opened out/checkpoint, but did not restore the step"),
    ("forgets-rng", "", "exact-resume", "is the first to differ"),
    ("forgets-optimizer", "", "exact-resume", "is the first to differ"),
    ("forgets-position", "", "exact-resume", "gives the same result"),
    ("in-place", "", "kill-during-save", "`create out/checkpoint` overwrites the file in place"),
    ("in-place", "--format h5 --style process", "kill-during-save", "overwrites the file in place"),
    ("deletes-first", "", "kill-during-save", "`delete out/checkpoint` removes the old checkpoint"),
    ("two-files", "", "kill-during-save", "to out/model` comes before out/checkpoint is complete"),
    ("takes-drafts", "--style folders", "kill-during-save", "the unfinished out/.step-"),
    ("sorts-as-text", "--style rotating", "kill-during-save", "it chose out/step-9 as the newest"),
    ("swallows", "", "write-error", "printed and logged nothing about the error"),
    ("swallows", "--style thread", "write-error", "printed and logged nothing about the error"),
    ("in-place", "", "write-error", "the restart: expected it finishes with no manual repair"),
    ("no-checksum", "--format safetensors", "damaged-newest", "with one bit flipped"),
    ("no-checksum", "--format json", "damaged-newest", "with one bit flipped"),
    ("no-sync", "", "synced", "out/checkpoint was not synced"),
    ("no-folder-sync", "--style rotating", "synced", "out/step-6 was in a folder that was not synced"),
    ("no-folder-sync", "", "power-cut", "can be undone, since its folder is not synced"),
    ("swallows", "--style process", "sync-error", "`sync out/draft` failed, and the error is ignored"),
    ("forgets-rotation", "--style folders", "keeps-checkpoints", "the restart never does"),
    ("repeats-rows", "", "keeps-history", "it repeats 3 of 15 rows"),
    ("ignores-sigterm", "", "sigterm", "it trained on, and made 4 more saves"),
]


def explanation(result):
    return "\n".join([result["scenario"], result["message"], result["cause"], *result["notes"]])


def test_every_clause_has_a_fault():
    assert {f"audit.{clause}" for _, _, clause, _ in FAULTS} == set(AUDIT_CLAUSES)


@pytest.mark.parametrize(("fault", "arguments", "clause", "words"), FAULTS)
def test_the_fault_is_caught_and_explained(tmp_path, fault, arguments, clause, words):
    result = audited(tmp_path, job("numpy", "--fault", fault, *arguments.split()), *only(clause))[clause]
    assert result["outcome"] == "violation"
    assert words in explanation(result)


@pytest.mark.parametrize(
    ("fault", "violated", "not_run"),
    [
        ("unseeded", "repeatable", "exact-resume kill-during-save power-cut sigterm"),
        (
            "never-resumes",
            "resumes",
            "exact-resume kill-during-save write-error damaged-newest power-cut sync-error "
            "keeps-checkpoints keeps-history sigterm",
        ),
        ("forgets-rng", "exact-resume", "sigterm"),
    ],
)
def test_one_fault_is_one_violation(tmp_path, fault, violated, not_run):
    results = audited(tmp_path, job("numpy", "--fault", fault))
    assert other_than("pass", results) == {violated: "violation"} | dict.fromkeys(not_run.split(), "not-run")


def test_the_timeline_marks_the_unsafe_window(tmp_path):
    command = job("numpy", "--fault", "deletes-first", "--format", "json")
    result = audited(tmp_path, command, "-n", "2", *only("kill-during-save"))["kill-during-save"]
    assert result["scenario"] == "killed in save 4 of 5, after `delete out/checkpoint`"
    assert result["timeline"].splitlines() == [
        "UNSAFE delete out/checkpoint",
        "UNSAFE create out/draft",
        "UNSAFE write out/draft",
        "UNSAFE sync out/draft",
        "safe   rename out/draft to out/checkpoint",
        "safe   sync out",
    ]


def test_a_restart_that_waits_for_a_stale_lock_is_a_violation(tmp_path):
    result = audited(tmp_path, job("numpy", "--fault", "stale-lock"), "--timeout", "8", *only("resumes"))
    assert result["resumes"]["actual"].startswith("it had not ended after")


def test_a_generator_outside_the_references_snapshots(tmp_path):
    result = audited(tmp_path, job("trainref", "--own-generator"), *only("exact-resume"))["exact-resume"]
    assert "save 2 is the first to differ" in explanation(result)
    assert result["cause"] == ""
