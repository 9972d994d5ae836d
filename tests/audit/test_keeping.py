"""What a restart does to the earlier checkpoints and to the log."""

import pytest

from auditing import audited, job, only
from verdicts import needs_strace

pytestmark = [pytest.mark.slow, needs_strace]

# The job's words, the outcome, and words of the result.
CHECKPOINTS = [
    ("counts", "pass", ""),
    ("random-names rotates opaque", "pass", ""),
    ("random-names rotates saves-at-startup", "pass", ""),
    ("slots", "pass", ""),
    ("numbered rotates inexact", "pass", ""),
    ("numbered rotates run-folders", "pass", "each launch saves to its own folder"),
    ("best", "pass", ""),
    ("best best-last", "pass", "out/best is written after the checkpoint"),
    ("counts forgets-counter", "violation", "wrote save 2 over out/ckpt-1, which held save 1"),
    ("counts forgets-counter inexact opaque", "violation", "Name each checkpoint by its step"),
    ("numbered rotates forgets-rotation", "violation", "save 1 (out/ckpt-3) is left over"),
    ("random-names rotates forgets-rotation inexact", "violation", "and the restart never does"),
    ("numbered clears-folder", "violation", "the restart deleted out/ckpt-3"),
    ("best forgets-best", "violation", "such as the best score"),
    ("best best-last forgets-best opaque", "violation", "over out/best"),
    ("best noisy-score inexact", "not-run", "may only be because it trained differently"),
]
LOGS = [
    ("", "unsupported", "no log"),
    ("binary", "not-run", "its format is unknown"),
    ("text trims announces", "pass", "logs checked: out/train.log"),
    ("text trims inexact no-counter", "pass", ""),
    ("text trims buffers flushes", "pass", ""),
    ("text trims slow-restart", "pass", ""),
    ("csv trims new-log inexact", "pass", ""),
    ("jsonl trims", "pass", ""),
    ("json", "pass", "logs checked: out/history.json"),
    ("events purges", "pass", "logs checked: out/events"),
    ("text", "violation", "it repeats 3 of 15 rows"),
    ("text no-counter inexact", "violation", "the rows written after save 3 stay"),
    ("csv new-log", "violation", "it repeats 3 of 15 rows"),
    ("csv wipes inexact", "violation", "drops the rows that were on disk, with `create out/metrics.csv`"),
    ("text buffers", "violation", "not on disk yet when save 1 was complete"),
    ("jsonl trims logs-last inexact", "violation", "it lacks 1 of 15 rows"),
    ("csv logs-last syncs", "violation", "it lacks 1 of 15 rows"),
    ("json wipes", "violation", "Keep the rows in the checkpoint"),
    ("events", "violation", "purge_step"),
]


@pytest.mark.parametrize(
    ("clause", "habits", "outcome", "words"),
    [("keeps-checkpoints", *each) for each in CHECKPOINTS] + [("keeps-history", *each) for each in LOGS],
)
def test_the_verdict(tmp_path, clause, habits, outcome, words):
    result = audited(tmp_path, job("keeping", *habits.split()), *only(clause))[clause]
    assert result["outcome"] == outcome
    assert words in "\n".join([result["message"], result["cause"], result["fix"], *result["notes"]])


@pytest.mark.parametrize(
    ("habits", "outcome"), [("csv trims", "pass"), ("csv wipes", "violation"), ("text buffers", "not-run")]
)
def test_a_log_in_runs_that_are_cut_short(tmp_path, habits, outcome):
    options = ["--saves", "3", "--ignore", "time", "--ignore", "log*", *only("keeps-history")]
    results = audited(tmp_path, job("keeping", *habits.split()), *options, result="ckpt-")
    assert results["keeps-history"]["outcome"] == outcome
