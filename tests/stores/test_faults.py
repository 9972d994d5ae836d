"""Each fault looks to a real client as the real one does, and leaves the bucket as that would."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainconform.harness.waiting import wait_until
from trainconform.stores import Failure, Inject

pytestmark = pytest.mark.s3
KEYS = ["a", "b-c", "b/1", "b/2", "c d+e/1", "c d+e/2/3", "f/", "é"]


@pytest.mark.parametrize(
    ("failure", "error", "takes_effect"),
    [
        (Failure.INTERNAL_ERROR, "InternalError", False),
        (Failure.SLOW_DOWN, "SlowDown", False),
        (Failure.DENIED, "AccessDenied", False),
        (Failure.DROPPED, "Connection was closed", False),
        (Failure.LOST_REPLY, "Connection was closed", True),
    ],
)
def test_the_chosen_write_fails_once(store, s3, run, failure, error, takes_effect):
    store.record(run, Inject(failure, changes_only=True, skip=1))
    s3.put("first")
    assert s3.listed() == ["first"]
    with pytest.raises(Exception, match=error):
        s3.put("second")
    s3.put("third")
    assert s3.listed() == ["first", *["second"] * takes_effect, "third"]
    recording = store.stop()
    assert [(str(each), each.operations) for each in recording.struck] == [("PUT second", 1)]
    assert recording.history.operations[1].error == ("" if takes_effect else failure)
    assert not recording.history.blind_spots


def test_a_lasting_fault_spreads_to_every_request_until_it_is_cleared(store, s3, run):
    store.record(run, Inject(Failure.DENIED, key="*.pt", times=None, then_all=True))
    s3.put("log")
    for request in (lambda: s3.put("last.pt"), s3.listed, lambda: s3.get("log")):
        with pytest.raises(s3.client.exceptions.ClientError, match="AccessDenied"):
            request()
    store.inject(None)
    assert s3.listed() == ["log"]


def test_a_download_is_cut_in_the_middle(store, s3, run):
    s3.put("weights", bytes(1000))
    store.record(run, Inject(Failure.CUT_DOWNLOAD, apis=["GetObject"]))
    with pytest.raises(Exception, match="500 bytes read"):
        s3.get("weights")
    assert s3.get("weights") == bytes(1000)


@pytest.mark.parametrize("api", ["list_objects", "list_objects_v2"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"Prefix": "run/"}, KEYS),
        ({"Prefix": "run/", "Delimiter": "/"}, ["a", "b-c", "b/", "c d+e/", "f/", "é"]),
        ({"Prefix": "run/c d+e/", "Delimiter": "/"}, ["c d+e/1", "c d+e/2/"]),
        ({"Prefix": "run/b", "Delimiter": "/"}, ["b-c", "b/"]),
    ],
)
def test_short_pages_hold_each_name_once(store, s3, run, api, options, expected):
    for key in KEYS:
        s3.put(key)
    store.record(run, page_size=1)
    pages = s3.client.get_paginator(api).paginate(Bucket="trainconform", **options)
    found = [
        [
            each.get("Key") or each["Prefix"]
            for each in page.get("Contents", []) + page.get("CommonPrefixes", [])
        ]
        for page in pages
    ]
    assert found == [[f"run/{name}"] for name in expected]
    assert [each.truncated for each in store.stop().requests] == [True] * (len(expected) - 1) + [False]


@pytest.mark.parametrize(("hold", "meanwhile"), [(Failure.HOLD, []), (Failure.HOLD_REPLY, ["slow"])])
def test_other_requests_overtake_a_held_one(store, s3, run, hold, meanwhile):
    store.record(run, Inject(hold, key="slow"))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(s3.put, "slow")
        try:
            assert wait_until(store.held)
            assert (str(store.held()), s3.listed(), slow.done()) == ("PUT slow", meanwhile, False)
        finally:
            store.release()
        slow.result()
    assert s3.listed() == ["slow"]


JOB = """
import http.client, sys
connection = http.client.HTTPConnection(input())
connection.request("PUT", "/trainconform/run/last", b"data")
connection.getresponse()
"""


def start_job():
    return subprocess.Popen([sys.executable, "-S", "-c", JOB], stdin=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("hold", "left"), [(Failure.HOLD, []), (Failure.HOLD_REPLY, ["last"])])
def test_a_job_is_killed_at_a_request(store, s3, run, hold, left):
    store.record(run, Inject(hold))
    with start_job() as job:
        store.kill_at_hold(job.pid)
        job.communicate(store.endpoint.removeprefix("http://"))
    assert (job.returncode, s3.listed()) == (-9, left)


def test_a_dead_jobs_request_does_not_land_later(store, s3, run):
    store.record(run, Inject(Failure.HOLD))
    with start_job() as job:
        print(store.endpoint.removeprefix("http://"), file=job.stdin, flush=True)
        assert wait_until(store.held)
        job.kill()
    store.record(run)
    assert s3.listed() == []
    assert store.stop().history.operations == []
