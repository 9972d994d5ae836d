"""loader.no-leftovers under each of multiprocessing's start methods. Python 3.14 defaults to forkserver."""

import pytest

from verdicts import judge_all

pytestmark = pytest.mark.slow
METHODS = ["fork", "forkserver", "spawn"]


def judge(loader, method, **options):
    return judge_all(f"suite.start_methods:{loader}_{method}", "loader.no-leftovers", **options)[0]


@pytest.mark.parametrize(
    ("loader", "method"),
    [
        *((loader, method) for loader in ("Correct", "StartsHelpersLate") for method in METHODS),
        ("WatchesItsParentPid", "fork"),
        ("WatchesItsParentPid", "spawn"),
    ],
)
def test_the_fork_server_and_the_resource_tracker_are_no_leak(loader, method):
    result = judge(loader, method)
    assert result.outcome == "pass", result.message


@pytest.mark.parametrize(
    ("loader", "method", "event", "workers"),
    [
        *(("NeverStopsWorkers", method, "breaks out of the loop", 6) for method in METHODS),
        ("WatchesItsParentPid", "forkserver", "gets SIGKILL", 2),
    ],
)
def test_leaked_workers_are_counted_whoever_their_parent_is(loader, method, event, workers):
    result = judge(loader, method, patience=5)
    assert (result.outcome, result.actual) == ("violation", f"processes: {workers}"), result.message
    assert event in result.scenario
