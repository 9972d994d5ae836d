"""A trainer whose `out` is a URL."""

import json
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from reference.distributed.launching import environment, launch
from reference.storage.faults import EachOnce
from reference.training.toy_job import bits, contents, make_trainer, saved, train
from trainconform.harness.waiting import wait_until
from trainconform.stores import Failure, Inject
from trainref.serialization import DamagedFileError
from trainref.storage import object_store
from trainref.training import JsonLog

pytestmark = [pytest.mark.s3, pytest.mark.filterwarnings("error::UserWarning")]


def steps_of(trainer):
    return [iteration + 1 for iteration, *_ in trainer.updater.seen]


def logged(path):
    return [json.loads(line)["iteration"] for line in path.read_text().splitlines()]


def train_with_log(out, stop, **options):
    trainer = make_trainer(out, stop, **options)
    trainer.extend(JsonLog())
    trainer.run()
    return trainer


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": -1},
        {"max_size": 2, "background": True, "loader": "workers"},
        {"max_size": 1, "keep_best": "loss"},
    ],
    ids=str,
)
def test_a_job_resumes_and_rotates_as_on_a_disk_when_listings_come_in_pages(
    url, store, run, tmp_path, options
):
    store.record(run, page_size=2)
    train_with_log(url, 4, every=2, **options)
    resumed, straight = (
        train_with_log(url, 8, every=2, **options),
        train(tmp_path / "disk", 8, every=2, **options),
    )
    assert any(request.truncated for request in store.stop().requests)
    assert (steps_of(resumed), bits(resumed), saved(run)) == (
        [5, 6, 7, 8],
        bits(straight),
        saved(tmp_path / "disk"),
    )
    assert logged(run / "log.jsonl") == list(range(1, 9))
    assert logged(run / "checkpoints/records.jsonl") == saved(run)
    if best := resumed.get_extension("snapshot").best_path:
        assert str(best) == f"{url}/checkpoints/{straight.get_extension('snapshot').best_path.name}"
        resumed.updater.load(best)
        assert resumed.updater.state.iteration == saved(run)[0]


@pytest.mark.parametrize("max_copy", [10**9, 0], ids=["copied", "streamed"])
def test_a_damaged_snapshot_is_set_aside(url, run, s3, monkeypatch, max_copy):
    monkeypatch.setattr(object_store, "_MAX_COPY_BYTES", max_copy)
    train_with_log(url, 2)
    s3.put("checkpoints/snapshot_iter_2.pdz", b"cut")
    with pytest.warns(UserWarning, match="set aside as snapshot_iter_2.pdz.damaged"):
        assert steps_of(train_with_log(url, 2)) == [2]
    assert (run / "checkpoints/snapshot_iter_2.pdz.damaged").read_bytes() == b"cut"
    assert logged(run / "log.jsonl") == [1, 2] and not (run / "log.undone.jsonl").exists()
    for step in (1, 2):
        s3.call("delete_object", f"checkpoints/snapshot_iter_{step}.pdz")
    with pytest.raises(DamagedFileError, match="no good snapshot is left"):
        train(url, 3)


def test_another_jobs_log_is_moved_aside_and_taken_back(url, run, s3):
    train_with_log(url, 2, every=2)
    other = make_trainer(url, 1, seed=1)
    del other.extensions["snapshot"]
    other.extend(JsonLog())
    other.run()
    assert (logged(run / "log.jsonl"), logged(run / "log.1.jsonl")) == ([1], [1, 2])
    train_with_log(url, 3)
    assert (logged(run / "log.jsonl"), logged(run / "log.2.jsonl")) == ([1, 2, 3], [1])


@pytest.mark.parametrize("problem", ["bucket", "keys", "endpoint", "listing", "download"])
def test_a_store_that_fails_is_an_error_before_the_first_step(url, store, run, monkeypatch, problem):
    train(url, 2, every=2)
    before = contents(run)
    faults = {
        "keys": Inject(Failure.DENIED, times=None),
        "listing": Inject(Failure.INTERNAL_ERROR, ["ListObjectsV2"], times=None),
        "download": Inject(Failure.CUT_DOWNLOAD, ["GetObject"], "*.pdz", times=None),
    }
    reasons = {
        "bucket": "does not exist",
        "keys": "refused the keys",
        "endpoint": "cannot be reached",
        "listing": "500",
    }
    store.record(run, faults.get(problem))
    trainer = make_trainer("s3://no-such-bucket/run" if problem == "bucket" else url, 4)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if problem == "endpoint":
            monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(OSError, match=reasons.get(problem, "snapshot_iter_2")):
            trainer.run()
    assert not steps_of(trainer) and contents(run) == before


@pytest.mark.parametrize(
    "failure",
    [
        Failure.LOST_REPLY,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (Failure.SLOW_DOWN, Failure.DROPPED)),
    ],
)
def test_each_request_may_fail_once(url, store, run, tmp_path, failure):
    """With a lost reply, each conditional write is repeated and finds its own object."""
    store.record(run, EachOnce(failure))
    train_with_log(url, 1, max_size=1)
    resumed = train_with_log(url, 2, max_size=1)
    struck = {(request.api, request.key) for request in store.stop().struck}
    assert {("PutObject", "checkpoints/.lock"), ("PutObject", "checkpoints/snapshot_iter_2.pdz")} <= struck
    assert (steps_of(resumed), bits(resumed)) == ([2], bits(train(tmp_path / "disk", 2)))
    assert (saved(run), logged(run / "log.jsonl")) == ([2], [1, 2])
    assert (run / "checkpoints/.lock").read_text() == "{}"


def test_a_failed_save_deletes_nothing(url, store, run):
    store.record(run, Inject(Failure.DENIED, ["PutObject"], "*iter_2.pdz", times=None))
    with pytest.raises(PermissionError, match="snapshot_iter_2"):
        train(url, 3, max_size=1, background=True)
    assert saved(run) == [1]


WIDE = 33_000  # a snapshot of two parts
KILLED = f"""
import sys
from reference.storage.faults import EachOnce
from reference.training.toy_job import make_trainer
from trainref.storage import upload
from trainref.training import JsonLog
upload.PART_BYTES = 5 * 2**20
trainer = make_trainer(sys.argv[1], 3, max_size=1, width={WIDE})
trainer.extend(JsonLog())
trainer.run()
"""


def test_killed_jobs_lose_no_save_and_leave_no_uploads(url, store, run, s3, tmp_path):
    strangers = ["checkpoints/notes.bin", "checkpoints2/snapshot_iter_1.pdz"]
    store.record(run)
    for key in strangers:
        s3.start_upload(key)
    store.stop()
    kills = [
        (Inject(Failure.HOLD, ["UploadPart"], "*iter_2.pdz"), [1], 1),
        (Inject(Failure.HOLD, ["CompleteMultipartUpload"]), [1], 1),
        (Inject(Failure.HOLD_REPLY, ["CompleteMultipartUpload"]), [1, 2], 0),
    ]
    for fault, snapshots, uploads in kills:
        store.record(run, fault)
        with subprocess.Popen([sys.executable, "-c", KILLED, url], env=environment()) as job:
            try:
                assert wait_until(lambda: store.held() or job.poll() is not None, 120)
            finally:
                job.kill()
        store.stop()
        assert (job.returncode, saved(run)) == (-signal.SIGKILL, snapshots)
        assert len(store.uploads()) == len(strangers) + uploads
    resumed = train_with_log(url, 3, max_size=1, width=WIDE)
    assert (steps_of(resumed), bits(resumed)) == ([3], bits(train(tmp_path / "disk", 3, every=3, width=WIDE)))
    assert (saved(run), logged(run / "log.jsonl")) == ([3], [1, 2, 3])
    assert sorted(key.removeprefix("run/") for key in store.uploads()) == strangers


def test_an_upload_whose_start_got_no_reply_is_aborted_at_the_end(url, store, run):
    store.record(run, Inject(Failure.LOST_REPLY, ["CreateMultipartUpload"]))
    train(url, 1, width=WIDE)
    assert store.stop().struck and saved(run) == [1] and not store.uploads()


def test_uploads_that_cannot_be_listed_get_a_warning(url, store, run):
    store.record(run, Inject(Failure.DENIED, ["ListMultipartUploads"], times=None))
    with pytest.warns(UserWarning, match=r"cannot be removed \(AccessDenied\)"):
        train(url, 1, width=WIDE)
    assert saved(run) == [1]


RANKS = """
    from reference.distributed.sharded import *
    from trainref.storage import upload
    from trainref.training import shard_relay

    del shard_relay.send_writes, shard_relay.fetch_through_first
    url, mirror, disk = sys.argv[1], *map(Path, sys.argv[2:])
    upload.PART_BYTES = 5 * 2**20
    straight = wide_run(disk, 3, width=450)
    wide_run(url, 2, width=450, background=True)
    assert contents(mirror) == [[1, 2], [1, 2]] and shard(mirror, 2, RANK).stat().st_size > upload.PART_BYTES
    trainref.load(shard(mirror, 2, RANK))  # verifies the checksums in its header
    name = str(shard(mirror, 2, LAST).relative_to(mirror))
    on_first_rank(trainref.save, {}, f"{url}/{name}")
    with pytest.warns(UserWarning, match="rank_1.safetensors has"):
        trainer = wide_trainer(url, 3, width=450)
        assert resumed_at(trainer) == 1
    assert bits(trainer.updater.model) == straight
    newest = "checkpoints/snapshot_iter_3.pdz"
    whole, expected = (trainref.load(f"{out}/{newest}")["main_params"] for out in (url, disk))
    assert all(np.array_equal(whole[key].numpy(), expected[key].numpy()) for key in expected)
    assert contents(mirror) == [[2, 3], [2, 2, 3]]  # the damaged save's shards are kept
"""


@pytest.mark.mpi
def test_two_ranks_upload_their_own_shards_and_fall_back_together(url, store, run, tmp_path):
    done = launch(2, "-c", textwrap.dedent(RANKS), url, run, tmp_path / "disk")
    assert done.returncode == 0, done.stdout + done.stderr
    assert not store.uploads()
