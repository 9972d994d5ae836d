"""Checks of sharded snapshots that every rank runs, in one launch: sharded.py FOLDER [DEVICE]."""

import copy
import errno
import itertools
import os
import shutil
import sys
import threading
import tracemalloc
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import trainref
import trainref.distributed as dist
from reference.distributed.jobs import RANK, SIZE, bits, is_same_everywhere, make_trainer, run
from trainref import nn
from trainref.optimizer import SGD, Adam
from trainref.serialization import DamagedFileError
from trainref.serialization.manifest import read_manifest
from trainref.serialization.shard_reader import ShardFiles
from trainref.training import ExponentialMovingAverage, Snapshot, StandardUpdater, Trainer, report

CHECKS = []
LAST = SIZE - 1


def check(function):
    CHECKS.append(function)
    return function


def manifest(out, step):
    return out / f"checkpoints/snapshot_iter_{step}.pdz"


def shard(out, step, rank):
    return out / "checkpoints" / read_manifest(manifest(out, step)).folder_name / f"rank_{rank}.safetensors"


def contents(out):
    """The steps that have a manifest, and those that have a folder of shards."""
    dist.barrier()
    found = [
        sorted(int(path.name.split(".")[0].rpartition("_")[2]) for path in out.glob(f"checkpoints/{pattern}"))
        for pattern in ("snapshot*.pdz", "*.shards")
    ]
    dist.barrier()
    return found


def on_first_rank(function, *arguments):
    dist.barrier()
    if RANK == 0:
        function(*arguments)
    dist.barrier()


def resumed_at(trainer):
    """Run the trainer, and return the step after which it began."""
    steps = []
    trainer.extend(lambda _: steps.append(trainer.updater.state.iteration), name="steps")
    trainer.run()
    return steps[0] - 1


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 4
    path.write_bytes(data)


def flip_a_moment(path):
    data = path.read_bytes()
    moments = trainref.load(path, return_numpy=True)
    flip(path, data.index(next(each for name, each in moments.items() if "moment2" in name).tobytes()))


def wide_trainer(out, steps, sharded=True, width=512, order=1, **options):
    trainref.seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(5)))
    optimizer = Adam(parameters=model.parameters()[::order])
    model = (
        dist.group_sharded_parallel(model, optimizer, "os_g")[0] if sharded else trainref.DataParallel(model)
    )
    updater = StandardUpdater(model, optimizer, [trainref.ones([2, width]) * (RANK + 1)] * 50)

    def update_core(batch):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    updater.update_core = update_core
    trainer = Trainer(updater, (steps, "iteration"), out)
    trainer.extend(Snapshot(max_size=2, **options), trigger=(1, "iteration"))
    return trainer


def wide_run(out, steps, **options):
    trainer = wide_trainer(out, steps, **options)
    trainer.run()
    return bits(trainer.updater.model)


@check
def one_process_loads_the_whole_state(folder):
    for sharded in (False, True):
        trainer = make_trainer(folder / str(sharded), 3, sharded)
        trainer.run()
        live, path = trainer.updater.state_dict(), folder / f"{RANK}.pdz"
        trainref.save(live, path)
        live, loaded = (trainref.load(each, True) for each in (path, manifest(folder / str(sharded), 3)))
        np.testing.assert_equal(loaded["main_optimizer"], live["main_optimizer"])
        part = loaded["ranks"][RANK - 1] if RANK else loaded
        np.testing.assert_equal({**loaded["main_params"], **part["main_params"]}, dict(live["main_params"]))
        np.testing.assert_equal(part["loader"], live["loader"])


@check
def the_shards_are_even_and_hold_nothing_twice(folder):
    for sharded in (False, True):
        wide_run(folder / str(sharded), 1, sharded=sharded)
        whole = 3 * 5 * 513 * 512 * 4
        assert shard(folder / str(sharded), 1, RANK).stat().st_size == pytest.approx(whole / SIZE, rel=0.01)


@check
def every_kind_of_damage_sends_all_ranks_to_the_older_snapshot(folder):
    straight = run(folder / "straight", 5)
    run(folder / "whole", 3)
    damages = {
        "has [0-9]+ bytes, not": lambda path: os.truncate(path, path.stat().st_size // 2),
        "is missing": Path.unlink,
        "does not match its checksum": flip_a_moment,
        "header does not match": lambda path: flip(path, 60),
        "not the manifest's": lambda path: flip(path, -1),
        "from another save|bytes, not": lambda path: shutil.copy(shard(path.parents[2], 2, rank), path),
    }
    for number, ((words, damage), rank) in enumerate(itertools.product(damages.items(), (0, LAST))):
        out = folder / str(number)
        on_first_rank(shutil.copytree, folder / "whole", out)
        on_first_rank(damage, damaged := shard(out, 3, rank))
        trainer = make_trainer(out, 5)
        with pytest.warns(UserWarning, match=rf"rank_{rank}\.safetensors.*({words}).*from snapshot_iter_2"):
            assert resumed_at(trainer) == 2
        assert bits(trainer.updater.model) == straight
        assert contents(out) == [[4, 5], [3, 4, 5]]
        assert damaged.parent.is_dir()


@check
def damage_that_only_the_moments_show_is_found(folder):
    straight = wide_run(folder / "straight", 3)
    wide_run(folder, 2)
    on_first_rank(lambda path: flip(path, path.stat().st_size // 4), shard(folder, 2, LAST))
    with pytest.warns(UserWarning, match="does not match its checksum"):
        assert wide_run(folder, 3) == straight


@check
def a_shard_of_the_same_step_of_another_run_is_not_mixed_in(folder):
    run(folder / "other", 2, accumulate=2)
    run(folder, 2)
    on_first_rank(shutil.copy, shard(folder / "other", 2, LAST), shard(folder, 2, LAST))
    with pytest.warns(UserWarning, match="Resuming from snapshot_iter_1"):
        assert resumed_at(make_trainer(folder, 3)) == 1


@check
def the_shards_of_a_damaged_manifest_are_set_aside_with_it(folder):
    run(folder, 2)
    shards = shard(folder, 2, 0).parent
    on_first_rank(flip, manifest(folder, 2), -20)
    with pytest.warns(UserWarning, match="Resuming from snapshot_iter_1"):
        run(folder, 5)
    assert contents(folder) == [[4, 5], [4, 5]]
    assert len(list(shards.with_name(f"{shards.name}.damaged").iterdir())) == SIZE


@check
def with_no_good_snapshot_all_ranks_refuse(folder):
    run(folder, 2)
    on_first_rank(shutil.rmtree, shard(folder, 2, 0).parent)
    on_first_rank(flip_a_moment, shard(folder, 1, LAST))
    with pytest.raises(DamagedFileError, match=r"(?s)no good snapshot.*only a manifest.*checksum"):
        run(folder, 3)
    assert contents(folder) == [[1, 2], [1]]


@contextmanager
def failing_sync(rank, is_target):
    def fsync(descriptor, real=os.fsync):
        if is_target(os.readlink(f"/proc/self/fd/{descriptor}")):  # noqa: PTH115
            raise OSError(errno.EIO, "Input/output error")
        real(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        if rank == RANK:
            patch.setattr(os, "fsync", fsync)
        yield


@check
def one_ranks_failed_sync_fails_the_save_on_all(folder):
    if sys.platform != "linux":
        return
    straight = run(folder / "straight", 4)
    places = [(0, ".safetensors"), (LAST, ".safetensors"), (0, ".shards"), (0, ".partial")]
    for number, ((rank, suffix), background) in enumerate(itertools.product(places, (False, True))):
        run(out := folder / str(number), 2)
        with (
            failing_sync(rank, lambda name, suffix=suffix: "iter_3" in name and name.endswith(suffix)),
            pytest.raises(OSError, match="Input/output error"),
        ):
            run(out, 4, background=background)
        assert contents(out) == [[1, 2], [1, 2, 3] if suffix == ".partial" else [1, 2]]
        assert run(out, 4) == straight
        assert contents(out) == [[3, 4], [3, 4]]


@contextmanager
def file_size_limit(rank):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == RANK:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@check
def one_ranks_failed_write_fails_the_save_on_all(folder):
    wide_run(folder, 1)
    with file_size_limit(LAST), pytest.raises(OSError, match=rf"too large.*rank_{LAST}\.safetensors"):
        wide_run(folder, 2)
    assert contents(folder) == [[1], [1]]


@check
def what_one_rank_cannot_save_fails_the_save_on_all(folder):
    trainer = make_trainer(folder, 2)
    extension = type("Odd", (), {"__call__": print, "state_dict": lambda _: {1} if RANK else 1})()
    extension.set_state_dict = print
    trainer.extend(extension, trigger=lambda _: False)
    with pytest.raises(TypeError, match="of type set"):
        trainer.run()
    assert contents(folder) == [[], []]


@check
def a_background_save_holds_every_ranks_state_at_its_call(folder):
    went_on = threading.Event()

    def late_mkdir(path, mode, real=os.mkdir):
        assert not str(path).endswith(".shards") or went_on.wait(60)
        return real(path, mode)

    trainer = make_trainer(folder / "late", 4, background=True)
    trainer.extensions["snapshot"].trigger = lambda _: trainer.updater.state.iteration == 2
    trainer.extend(lambda _: dist.barrier() or went_on.set(), trigger=(4, "iteration"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "mkdir", late_mkdir)
        trainer.run()
    run(folder / "plain", 2)
    late, plain = (trainref.load(manifest(folder / name, 2), True) for name in ("late", "plain"))
    for one, other in zip([late, *late["ranks"]], [plain, *plain["ranks"]], strict=True):
        for key in ("main_params", "main_optimizer", "loader"):
            np.testing.assert_equal(one.get(key), other.get(key))
        assert one["trainer"]["random"]["trainref"] == other["trainer"]["random"]["trainref"]


@check
def a_background_save_is_finished_after_an_error(folder):
    trainer = make_trainer(folder, 5, background=True)
    trainer.extend(lambda _: 1 / 0, trigger=(3, "iteration"))
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    assert contents(folder) == [[1, 2], [1, 2]]


@check
def a_step_that_is_saved_twice_gets_new_shards(folder):
    for number, (limit, background) in enumerate([(1, False), (-1, False), (1, True)]):
        out, first = folder / str(number), []
        trainer = make_trainer(out, 2)
        trainer.extensions["snapshot"].extension = snapshot = Snapshot(limit, background=background)

        def note(trainer, out=out, first=first, snapshot=snapshot):
            assert snapshot.best_path is None  # which waits for a background save
            first.append(shard(out, trainer.updater.state.iteration, RANK))

        trainer.extend(note, priority=-200)
        trainer.run()
        assert contents(out) == [[1, 2] if limit == -1 else [2]] * 2
        assert shard(out, 2, RANK) != first[-1]
        assert trainref.load(manifest(out, 2))["trainer"]["pending"] == []


@check
def the_best_snapshot_keeps_its_shards(folder):
    for background in (False, True):
        out = folder / str(background)
        for steps in (4, 7):
            trainer = make_trainer(out, steps, keep_best="score", background=background)
            trainer.extend(lambda each: report("score", abs(each.updater.state.iteration - 2 - RANK)))
            snapshot = trainer.get_extension("snapshot")
            trainer.extend(lambda _, snapshot=snapshot: RANK or snapshot.best_path, name="asks alone")
            trainer.run()
        assert contents(out) == [[2, 6, 7]] * 2
        assert RANK or trainref.load(snapshot.best_path)["iteration"] == 2


@check
def users_files_and_the_shards_of_their_copies_stay(folder):
    run(folder, 2)
    kept = [shard(folder, 1, 0).with_name("notes.txt"), folder / "checkpoints/snapshot_iter_1.mine.shards/a"]

    def add_files():
        for path in kept:
            path.parent.mkdir(exist_ok=True)
            path.write_text("mine")
        shutil.copy(manifest(folder, 2), folder / "checkpoints/good.pdz")

    on_first_rank(add_files)
    run(folder, 5)
    assert [list(path.parent.iterdir()) for path in kept] == [[path] for path in kept]
    assert trainref.load(folder / "checkpoints/good.pdz")["iteration"] == 2


@check
def a_value_that_is_not_finite_on_one_rank_is_refused_on_all(folder):
    def spoil_a_moment(trainer):
        if RANK == LAST:
            slots = [each for each in trainer.updater.optimizer._slots.values() if each["moment1"].size]
            slots[0]["moment1"].array[...] = np.inf

    def spoil_a_weight(trainer):
        trainer.updater.model.parameters()[-1].array[...] = np.nan

    for number, (spoil, background) in enumerate(itertools.product([spoil_a_moment, spoil_a_weight], (0, 1))):
        trainer = make_trainer(out := folder / str(number), 2, background=bool(background))
        trainer.extend(spoil, trigger=(2, "iteration"))
        with pytest.raises(FloatingPointError, match="after step 2"):
            trainer.run()
        assert contents(out) == [[1], [1]]


@check
def a_mask_of_infinities_is_saved_in_pieces_and_resumed(folder):
    def masked(steps):
        model = nn.Linear(2, 2)
        model.mask = nn.Parameter(np.full(999, np.inf, "f4"))
        model.mask.stop_gradient = True
        updater = StandardUpdater(trainref.DataParallel(model), Adam(parameters=model.parameters()), range(9))
        updater.update_core = lambda _: None
        Trainer(updater, (steps, "iteration"), folder, [Snapshot()]).run()

    masked(1), masked(2)
    assert np.isinf(trainref.load(manifest(folder, 2), True)["main_params"]["mask"]).all()


@check
def a_model_that_does_not_fit_is_refused_with_nothing_changed(folder):
    wide_run(folder, 1, width=8)
    trainer = wide_trainer(folder, 2, width=8, sharded=False)
    trainer.updater.optimizers["main"] = SGD(parameters=trainer.updater.model.parameters())
    before = bits(trainer.updater.model)
    with pytest.raises(ValueError, match="is from Adam"):
        trainer.run()
    assert (bits(trainer.updater.model), contents(folder)) == (before, [[1], [1]])


@check
def tied_weights_and_odd_arrays_come_back(folder):
    odd = {
        "a/b[0:1]": np.arange(3, dtype=">i4") + RANK,
        1: np.array([1j]),
        "1": (np.zeros((0, 2)), np.array(True), np.arange(6.0).reshape(2, 3).T, np.float16(2), b"x"),
        "\udc80": trainref.ones([3], "bfloat16"),
    }

    def start(seed, state):
        trainref.seed(seed)
        model = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9))
        model[1].weight = model[0].weight
        updater = StandardUpdater(trainref.DataParallel(model), Adam(parameters=model.parameters()), range(9))
        updater.update_core = lambda _: None
        extension = type("Odd", (), {"__call__": id, "state_dict": lambda _: state})()
        extension.set_state_dict = state.update
        trainer = Trainer(updater, (1, "iteration"), folder, [Snapshot()])
        trainer.extend(extension, trigger=lambda _: False)
        trainer.run()
        return bits(model)

    def described(state):
        trainref.save(state, path := folder / f"odd{RANK}.pdz")
        return repr(trainref.load(path, True))

    assert start(0, odd) == start(1, loaded := {})
    assert described(loaded) == described(odd)
    weights = trainref.load(manifest(folder, 1))["main_params"]
    assert weights["0.weight"] is weights["1.weight"]


@check
def an_updater_may_convert_its_state(folder):
    class Copying(StandardUpdater):
        def state_dict(self):
            state = super().state_dict()
            for slots in state["main_optimizer"]["parameters"].values():
                slots["moment1"] = slots["moment1"].clone()
            return state

        def set_state_dict(self, state):
            super().set_state_dict(copy.deepcopy(state))

    class Renaming(StandardUpdater):
        def state_dict(self):
            state = super().state_dict()
            state["main_params"]["scale"] = state["main_params"].pop("layers.3.bias")
            return state

        def set_state_dict(self, state):
            state["main_params"]["layers.3.bias"] = state["main_params"].pop("scale")
            super().set_state_dict(state)

    straight = run(folder / "straight", 4)
    for updater in (Copying, Renaming):
        assert [run(folder / updater.__name__, steps, updater=updater) for steps in (2, 4)][1] == straight


@check
def replicas_that_differ_are_saved_as_rank_0_has_them(folder):
    def change(trainer):
        for parameter in trainer.updater.model.parameters():
            parameter.set_value(parameter * 0 + RANK + 7)

    trainer = wide_trainer(folder / "weights", 1, width=8)
    trainer.extend(change)
    trainer.run()
    weights = trainref.load(manifest(folder / "weights", 1), True)["main_params"]
    assert all((each == 7).all() for each in weights.values())

    def average_on_rank_0(out, steps):
        trainer, average = make_trainer(out, steps), ExponentialMovingAverage(0.5)
        if RANK == 0:
            trainer.extend(average)
        trainer.run()
        return RANK or [each.tolist() for each in average.averaged_state_dict().values()]

    average_on_rank_0(folder / "cut", 2)
    assert average_on_rank_0(folder / "cut", 4) == average_on_rank_0(folder / "straight", 4)


@check
def moments_follow_their_parameters_into_other_shards(folder):
    straight = wide_run(folder / "straight", 4, width=9)
    for steps, options in enumerate([{}, {"order": -1}, {"sharded": False}, {}], start=1):
        found = wide_run(folder, steps, width=9, **options)
    assert found == straight


@check
def ranks_that_share_no_folder_go_through_rank_0(folder):
    straight, own = wide_run(folder / "straight", 4), folder / f"host{RANK}"
    wide_run(own, 1)
    wide_run(own, 2, background=True)
    assert RANK == 0 or list(own.iterdir()) == []
    assert contents(folder / "host0") == [[1, 2], [1, 2]]
    with file_size_limit(0), pytest.raises(OSError, match="too large"):
        wide_run(own, 3)
    assert wide_run(own, 4) == straight
    on_first_rank(lambda path: flip(path, path.stat().st_size // 2), shard(folder / "host0", 4, LAST))
    with pytest.warns(UserWarning, match=f"rank_{LAST}.*Resuming from snapshot_iter_3"):
        assert wide_run(own, 4) == straight


@check
def a_ranks_bad_copy_of_the_folder_is_no_damage(folder):
    straight, own = run(folder / "straight", 4), folder / ("copy" if RANK == LAST else "first")
    run(folder / "first", 2)
    on_first_rank(shutil.copytree, folder / "first", folder / "copy")
    on_first_rank(flip_a_moment, shard(folder / "copy", 2, LAST))
    trainer = make_trainer(own, 4)
    assert (resumed_at(trainer), bits(trainer.updater.model)) == (2, straight)
    assert contents(folder / "first") == [[3, 4], [3, 4]]


@check
def a_rank_reads_little_but_its_own_shard(folder):
    wide_run(folder, 1)
    read = [0] * SIZE

    def fetch(files, rank, offset, out, real=ShardFiles.fetch):
        read[rank] += len(out)
        real(files, rank, offset, out)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardFiles, "fetch", fetch)
        wide_run(folder, 1)
    size = shard(folder, 1, RANK).stat().st_size
    assert size <= read[RANK] < 1.3 * size
    assert sum(read) - read[RANK] < 400_000  # rank 0's state, and the block that it starts in


@check
def a_save_and_a_load_hold_only_the_ranks_share(folder):
    if trainref.get_device() != "cpu":
        return
    weights = 5 * 1025 * 1024 * 4
    for name, out in [("shared", folder), ("relayed", folder / f"host{RANK}")]:
        trainer = wide_trainer(out, 1, width=1024)
        trainer.extend(lambda _: tracemalloc.start(), name="before the save")
        trainer.run()
        saving = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        trainer = wide_trainer(out, 1, width=1024)
        tracemalloc.start()
        trainer.run()
        kept, loading = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert saving < 0.1 * 3 * weights / SIZE, (name, saving)
        assert 0 < kept - 2 * weights / SIZE < 2**20, (name, kept)
        # Room for the weights is reserved, though never touched, and freed before the moments are read.
        assert loading < max(weights, 2 * weights / SIZE) + 5 * 2**20, (name, loading)


def main(folder, device="cpu"):
    warnings.simplefilter("error")
    if device != "cpu":
        from reference.distributed import gpus

        finish = gpus.start(device)
    dist.init_parallel_env()
    for function in CHECKS:
        function(Path(folder, function.__name__))
        assert is_same_everywhere(function.__name__)
        on_first_rank(shutil.rmtree, Path(folder, function.__name__), True)
        if RANK == 0:
            print(function.__name__, flush=True)
    if device != "cpu":
        finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
