"""Two jobs at one URL. A job on another machine is played by a lease that names another machine."""

import json
import re
import threading

import pytest

from reference.training.toy_job import contents, make_trainer, saved, train
from trainconform.harness.waiting import wait_until
from trainconform.stores import Failure, Inject
from trainref.storage import lease, locate, storage_of

pytestmark = [pytest.mark.s3, pytest.mark.filterwarnings("error::UserWarning")]

LOCK = "checkpoints/.lock"


def hold(url):
    folder = locate(url) / "checkpoints"
    return storage_of(folder).lock_folder(folder, re.compile("nothing"))


@pytest.fixture
def elsewhere(url, monkeypatch):
    """Takes the lock as a job on another machine. One that is not alive never answers."""
    held = []

    def take(is_alive):
        with monkeypatch.context() as patch:
            patch.setattr(lease, "_machine", lambda: "another machine")
            patch.setattr(lease, "_process_id", lambda pid: f"process {id(held)} {len(held)}")
            if not is_alive:
                patch.setattr(lease.Lease, "_watch", lambda self: None)
            held.append(hold(url))
        return held[-1]

    monkeypatch.setattr(lease, "WATCH_SECONDS", 0.2)
    monkeypatch.setattr(lease, "_silent", set())
    yield take
    for each in held:
        each.release()


def test_a_second_job_here_is_refused_and_changes_nothing(url, run):
    def second_job(_):
        before = contents(run)
        with pytest.raises(RuntimeError, match=f"another job is using {url}/checkpoints"):
            train(url, 5)
        assert contents(run) == before

    first = make_trainer(url, 2)
    first.extend(second_job)
    first.run()
    assert saved(run) == [1, 2]


def test_a_live_job_elsewhere_answers_and_keeps_the_lock(url, elsewhere, monkeypatch):
    monkeypatch.setattr(lease, "ANSWER_SECONDS", 600)
    first = elsewhere(is_alive=True)
    with pytest.raises(RuntimeError, match="another job is using"):
        train(url, 1)
    first.check()


def test_a_silent_job_elsewhere_is_taken_over_and_fenced(url, run, elsewhere, monkeypatch, caplog):
    monkeypatch.setattr(lease, "ANSWER_SECONDS", 0.1)
    first = elsewhere(is_alive=False)
    train(url, 1)
    assert saved(run) == [1] and "for a sign of life" in caplog.text
    second = hold(url)
    with pytest.raises(RuntimeError, match="another job has taken over"):
        first.check()
    first.release()
    second.check()
    second.release()


def test_one_of_several_jobs_that_start_together_gets_the_lock(url, monkeypatch):
    monkeypatch.setattr(lease.Lease, "_is_alive", lambda self, holder: True)
    outcomes, gate = [], threading.Barrier(4)

    def start():
        gate.wait()
        try:
            outcomes.append(hold(url))
        except RuntimeError as error:
            outcomes.append(error)

    threads = [threading.Thread(target=start) for _ in range(4)]
    for call in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            call(thread)
    (winner,) = (each for each in outcomes if isinstance(each, lease.Lease))
    winner.release()
    assert sum("another job is using" in str(each) for each in outcomes) == 3


@pytest.mark.parametrize(
    ("api", "width"),
    [
        ("HeadObject", 6),  # before its check of the lock
        ("PutObject", 6),  # after it
        ("CreateMultipartUpload", 33_000),
    ],
)
def test_a_job_that_is_taken_over_in_a_save_spoils_nothing(url, store, run, s3, api, width):
    def take_over():
        wait_until(store.held, 120)
        s3.put(LOCK, json.dumps(json.loads(s3.get(LOCK)) | {"token": "the successor's"}).encode())
        s3.put("checkpoints/snapshot_iter_2.pdz", b"the successor's")
        store.release()

    store.record(run, Inject(Failure.HOLD, [api], "*iter_2.pdz"))
    (successor := threading.Thread(target=take_over)).start()
    with pytest.raises(RuntimeError, match="another job has taken over"):
        train(url, 3, max_size=1, width=width)
    successor.join()
    assert (saved(run), s3.get("checkpoints/snapshot_iter_2.pdz")) == ([1, 2], b"the successor's")
    assert json.loads(s3.get(LOCK))["token"] == "the successor's" and not store.uploads()


def test_a_takeover_aborts_an_upload_that_is_about_to_complete(url, store, run, monkeypatch):
    def take_over():
        wait_until(store.held, 120)
        folder = locate(url) / "checkpoints"
        storage_of(folder).lock_folder(folder, re.compile(".*pdz")).release()
        store.release()

    monkeypatch.setattr(lease.Lease, "_is_alive", lambda self, holder: False)
    store.record(run, Inject(Failure.HOLD, ["CompleteMultipartUpload"], "*iter_2.pdz"))
    (successor := threading.Thread(target=take_over)).start()
    with pytest.raises(OSError, match="snapshot_iter_2"):
        train(url, 3, max_size=1, width=33_000)
    successor.join()
    assert saved(run) == [1]


def test_a_predecessors_late_snapshot_does_not_displace_the_jobs_own(url, run, s3):
    trainer = make_trainer(url, 2, max_size=1)
    trainer.extend(lambda _: s3.put("checkpoints/snapshot_iter_9.pdz", b"late"))
    trainer.run()
    assert saved(run) == [2, 9]


def test_a_job_that_is_taken_over_deletes_nothing(url, run, s3):
    folder = locate(url) / "checkpoints"
    first = storage_of(folder).lock_folder(folder, re.compile("x"))
    s3.put("checkpoints/x")
    s3.put(LOCK, b"{}")
    with pytest.raises(RuntimeError, match="another job has taken over"):
        storage_of(folder).remove(folder / "x")
    first.release()
    assert (run / "checkpoints/x").exists()


@pytest.mark.parametrize("content", [b"", b"\xff\0", b"[1]", b'{"token": 1}', "a copy"])
def test_a_damaged_or_copied_lock_keeps_no_one_out(url, run, s3, content):
    original = hold(f"{url}/original")
    s3.put(LOCK, s3.get(f"original/{LOCK}") if content == "a copy" else content)
    hold(url).release()
    original.release()
    assert s3.get(LOCK) == b"{}"
