"""Each figure of a backend whose costs are known. The bounds hold under any load: see toys.py."""

import os
import time
from itertools import islice, pairwise
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from bench import toys
from trainconform.adapters.reference import ReferenceBackend
from trainconform.backend import Plan
from trainconform.bench import disk, floors, groups, saves
from trainconform.bench.session import opened
from trainconform.bench.settings import Settings
from trainconform.bench.training import Span, Step
from trainconform.bench.workloads import ROWS_PER_BATCH, WideNet

pytestmark = pytest.mark.slow


class Rounds:
    """In place of pytest-benchmark's fixture, which makes one round only under xdist."""

    def pedantic(self, target, setup, rounds, warmup_rounds):
        for _ in range(warmup_rounds + rounds):
            setup()
            target()


def measure(toy, group, folder, size="1MiB", **options):
    with opened(Settings.checked(f"bench.toys:{toy}Backend", size, folder, 3, **options)) as session:
        return groups.measure(group, session, Rounds())


def about(seconds):
    return pytest.approx([seconds] * 3, abs=toys.SLACK)


@pytest.mark.parametrize(
    ("toy", "is_marked"),
    [("Trainer", True), ("Considerate", True), ("NoHooks", False), ("HookAfterSave", False)],
)
def test_a_save_is_not_billed_for_its_step_or_for_the_adapters_work(toy, is_marked, folder):
    blocked, durable, _ = measure(toy, "save", folder)
    assert blocked.samples == about(toys.SAVE)
    assert durable.samples == about(toys.SAVE)
    assert len(blocked.floor) == 3
    assert ("Probe.stepped" not in blocked.note) == is_marked


def test_a_save_that_is_never_synced_is_durable_only_after_our_sync(folder, monkeypatch):
    synced, fsync = [], os.fsync

    def slowly(descriptor):
        synced.append(path := Path(f"/proc/self/fd/{descriptor}").resolve())
        time.sleep(toys.PAUSE if path.name.startswith("step-") else 0)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", slowly)
    blocked, durable, _ = measure("Considerate", "save", folder)
    assert min(np.subtract(durable.samples, blocked.samples)) >= toys.PAUSE
    files = [(path, after) for path, after in pairwise(synced) if "step-" in path.name]
    assert [path.name for path, _ in files] == ["step-3", "step-6", "step-9", "step-12"]
    assert all(after == path.parent for path, after in files)


def test_a_background_save_is_durable_only_once_it_is_complete(folder):
    blocked, durable, memory = measure("InBackground", "background", folder, "24MiB")
    assert blocked.samples == about(toys.SAVE)
    assert min(np.subtract(durable.samples, blocked.samples)) >= 3 * toys.PAUSE
    assert memory.ratio == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("toy", "states"),
    [
        ("Trainer", 0),
        ("CopiesTwice", 2),
        ("KeepsItsBuffer", 1),
        ("MapsItsFile", 0),
        ("SavesInAFork", 0),
        ("CopiesInAFork", 1),
    ],
)
def test_extra_memory(toy, states, folder):
    *_, memory = measure(toy, "save", folder, "24MiB")
    assert memory.ratio == pytest.approx(states, abs=0.2)
    assert ("Probe.is_timed" in memory.note) == (toy == "Trainer")


def test_a_difference_within_the_noise_between_steps_is_no_figure():
    rounds = [
        saves.Round(Step(None, Span(saving, 0)), None, 0, Step(None, Span(plain, 0)), 5.0, 5.0, 2**20)
        for saving, plain in [(1.3, 1.0), (1.2, 1.2), (1.4, 1.4)]
    ]
    blocked, durable = saves.times("save", rounds, [1.0] * 3, [1.0] * 3)
    assert (blocked.samples, blocked.failed) == ([], False)
    assert "within the noise between steps, 400 ms" in blocked.reason
    assert durable.samples == pytest.approx([5.1, 5.0, 5.2])


@pytest.mark.parametrize("toy", ["Trainer", "Considerate"])
def test_a_restart_includes_what_is_put_off_and_not_the_step_itself(toy, folder):
    (restart,) = measure(toy, "restart", folder)
    assert restart.samples == about(toys.BUILD + toys.LOAD + toys.COMPILE)


def test_a_restart_from_the_page_cache_is_no_figure(folder, monkeypatch):
    monkeypatch.setattr(os, "posix_fadvise", lambda *_: None)
    (restart,) = measure("Considerate", "restart", folder)
    assert not restart.samples
    assert "of the checkpoint stays in the page cache" in restart.reason


def test_nothing_is_durable_in_memory(folder, monkeypatch):
    monkeypatch.setattr(disk, "filesystem_of", lambda _: "tmpfs")
    blocked, durable, _ = measure("Considerate", "save", folder)
    assert blocked.samples
    assert (durable.samples, "tmpfs" in durable.reason) == ([], True)


@pytest.mark.parametrize(("name", "workers"), [("serial", 1), ("workers", 2), ("tuned", 4)])
def test_a_loader_is_billed_for_its_batches_alone(name, workers, folder):
    (rows,) = measure("Loader", f"loader.{name}", folder)
    assert rows.samples == about(toys.BATCH / workers / ROWS_PER_BATCH)
    assert rows.note == ("workers chosen: 4" if name == "tuned" else "")


def test_a_step_leaves_out_the_start_and_says_if_it_includes_the_adapters_work(folder):
    (step,) = measure("Considerate", "step", folder)
    assert (step.samples, step.note) == (about(toys.UPDATE), "")
    (step,) = measure("Trainer", "step", folder)
    assert "ignores Probe.is_timed" in step.note


@pytest.mark.parametrize(
    ("toy", "group", "failed", "reason"),
    [
        ("Trainer", "background", False, "does not cover background saves"),
        ("Trainer", "loader.serial", False, "does not cover data loading"),
        ("Loader", "restart", False, "does not cover model training"),
        ("Crashes", "save", True, "killed by SIGKILL, as when memory runs out"),
        ("FindsTheDiskFull", "save", True, "No space left on device"),
        ("Hangs", "save", True, "it hung for 2 s"),
        ("WritesNothing", "save", True, "had written 0 MiB"),
        ("SavesInEveryStep", "save", True, "in a step that has no save"),
        ("StartsAfresh", "restart", True, "the restart began at step 0"),
        ("ShortBatches", "loader.serial", True, "expected a batch of shape (32, 1024)"),
    ],
)
def test_what_is_lacking_or_fails_has_a_reason_and_no_number(toy, group, failed, reason, folder):
    found = measure(toy, group, folder, patience=2 if toy in ("Hangs", "WritesNothing") else None)
    assert {(bool(each.samples), each.failed) for each in found} == {(False, failed)}
    assert reason in found[0].reason


def test_the_bare_loop_does_the_same_work_as_a_framework(tmp_path):
    plan = Plan(directory=str(tmp_path), steps=8)
    expected = ReferenceBackend().trainer().train(plan, Mock(score=0.0))
    *_, found = islice(floors.steps(plan), plan.steps)
    for name, weight in zip(("w0", "b0", "w1", "b1"), found, strict=True):
        np.testing.assert_allclose(weight, expected[name], atol=1e-5)


@pytest.mark.parametrize("size", [2**20, 10**7, 2**29, 2**36])
def test_the_net_has_the_size_that_was_asked_for(size):
    assert WideNet.of_size(size).size == pytest.approx(size, rel=0.005)
