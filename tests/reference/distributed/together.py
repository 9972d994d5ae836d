"""Checks that every rank runs, in one launch: together.py FOLDER [DEVICE]. Rank 0 prints each that passes."""

import copy
import gc
import itertools
import json
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest

import trainref
import trainref.distributed as dist
from reference.distributed.jobs import (
    RANK,
    SIZE,
    Net,
    OwnAccumulation,
    bits,
    build,
    is_same_everywhere,
    make_adamw,
    make_loader,
    make_trainer,
    rows,
    run,
    train,
)
from trainref import nn, to_tensor
from trainref.distributed import transport
from trainref.distributed.environment import current_group
from trainref.optimizer import SGD, Adam
from trainref.training import Evaluator, report

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


@check
def gradients_are_the_mean_and_an_unused_parameter_counts_as_zero(folder):
    model, alone = build(False, dtype="float64")[0], Net(0, "float64")
    assert bits(model) == bits(alone)
    model(rows(0, dtype="float64"), branch=RANK == 1).backward()
    for rank in range(SIZE):
        (alone(rows(0, rank, "float64"), branch=rank == 1) / SIZE).backward()
    assert [each.grad is None for each in model.parameters()] == [
        each.grad is None for each in alone.parameters()
    ]
    for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
        if expected.grad is not None:
            np.testing.assert_allclose(found.grad, expected.grad, atol=1e-14, strict=True)


@check
def a_rank_that_reaches_no_parameter_still_takes_part(folder):
    model, stranger = build(False)[0], nn.Parameter(np.float32(1))
    loss = model(rows(0))
    (loss if RANK == 0 else stranger * 2).backward()
    assert is_same_everywhere(model._layers.scale.grad.item())


@check
def no_sync_keeps_gradients_local(folder):
    model = build(False)[0]
    with model.no_sync():
        model(rows(0)).backward()
    assert not is_same_everywhere(model._layers.scale.grad.item())
    model(rows(1)).backward()
    assert is_same_everywhere(model._layers.scale.grad.item())


@check
def a_step_averages_what_is_still_local(folder):
    assert train(*build(False), range(2), (True, True)) == train(*build(False), range(2), (True, False))


@check
def a_stray_forward_of_another_model_is_harmless(folder):
    other, (model, optimizer) = build(False)[0], build(False)
    if RANK == 0:
        other(rows(0))
    assert train(model, optimizer, range(2)) == train(*build(False), range(2))


@check
def replicas_that_differ_are_noticed(folder):
    for sharded in (False, True):
        model, optimizer = build(sharded)
        train(model, optimizer, [0])
        scale = model._layers.scale
        if RANK == 1:
            scale.set_value(scale)
        train(model, optimizer, [1])
        if RANK == 1:
            scale.zero_()
        with pytest.raises(RuntimeError, match="differs between rank 0 and rank 1"):
            train(model, optimizer, [2])
    model, optimizer = build(False)
    model(rows(0)).backward()
    if RANK == 0:
        optimizer.step()
    with pytest.raises(RuntimeError, match="step the same optimizers"):
        model(rows(0)).backward()
    with pytest.warns(UserWarning, match="outside the DataParallel model"):
        SGD(parameters=[*build(False)[0].parameters(), nn.Parameter([1.0])]).step()


@check
def sharding_gives_the_replicas_bits(folder):
    def make_sgd(model):
        return SGD(0.1, parameters=model.parameters(), weight_decay=0.1)

    for make in (make_adamw, make_sgd):
        for held in [(False,), (False, False, False), (True, True, False)]:
            replicated, sharded = (train(*build(each, make), range(4), held) for each in (False, True))
            assert replicated == sharded
            assert is_same_everywhere(sharded)
    halves = [train(*build(each, dtype="float16"), range(3), dtype="float16") for each in (False, True)]
    assert halves[0] == halves[1]


@check
def a_captured_step_gives_eagers_bits(folder):
    def outcome(wrap_step, wrap_model, is_sharded):
        model, optimizer = build(is_sharded, make_adamw)
        wrap_model(model)

        def step(x):
            optimizer.clear_grad()
            model(x).backward()
            optimizer.step()

        step = wrap_step(step)
        for seed in range(5):
            step(rows(seed))
        return bits(model)

    for is_sharded in (False, True):
        modes = [lambda same: same, trainref.jit.to_static]
        eager, *others = (outcome(*each, is_sharded) for each in itertools.product(modes, modes))
        assert others == [eager] * 3


@check
def master_weights_are_sharded_and_load_either_way(folder):
    def make_sgd(model):
        return SGD(1e-3, parameters=model.parameters())

    for make, saver in [(make_adamw, True), (make_sgd, True), (make_adamw, False)]:
        model, optimizer = build(saver, make, "bfloat16")
        train(model, optimizer, range(3), dtype="bfloat16")
        state = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        whole = sum(master.size for master in state["optimizer"]["master_weights"].values())
        own = sum(slots["master_weight"].size for slots in optimizer._slots.values() if slots)
        assert (own < whole) == saver
        resumed = build(not saver, make, "bfloat16", seed=9)
        resumed[1].set_state_dict(state["optimizer"])
        resumed[0].set_state_dict(state["model"])
        ends = []
        for each in ((model, optimizer), resumed):
            train(*each, range(3, 5), dtype="bfloat16")
            ends.append([master.tolist() for master in each[1].state_dict()["master_weights"].values()])
        assert make is make_adamw or ends[0] == ends[1]  # a sharded norm is summed in another order
        for one, other in zip(*ends, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-6)


@check
def half_precision_gradients_add_up_in_float32(folder):
    model = trainref.DataParallel(nn.Linear(1, 1).astype("bfloat16"))
    for scale in (256, 1, 1, 1):
        (model(trainref.ones([1, 1], "bfloat16")) * scale).backward()
    assert model._layers.bias.grad.item() == 259


@check
def a_share_survives_a_later_no_sync(folder):
    results = [
        train(*build(each, dtype="float64"), range(3), (False, True, False), "float64")
        for each in (False, True)
    ]
    for replicated, sharded in zip(*results, strict=True):
        np.testing.assert_allclose(np.frombuffer(sharded), np.frombuffer(replicated), rtol=1e-12)
    assert train(*build(True), range(2), (True, True)) == train(*build(True), range(2), (True, False))


@check
def a_sharded_state_is_whole_and_loads_either_way(folder):
    straight = train(*build(False), range(5))
    for saver, loader in [(True, True), (True, False), (False, True)]:
        model, optimizer = build(saver)
        train(model, optimizer, range(2))
        path = folder / f"state{RANK}.pdz"
        trainref.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        model, optimizer = build(loader, seed=9)
        model.set_state_dict(trainref.load(path)["model"])
        optimizer.set_state_dict(trainref.load(path)["optimizer"])
        assert train(model, optimizer, range(2, 5)) == straight


@check
def an_optimizer_may_be_sharded_after_some_steps(folder):
    model, optimizer = build(False)
    train(model, optimizer, range(2))
    dist.group_sharded_parallel(model, optimizer, "os_g")
    assert train(model, optimizer, range(2, 4)) == train(*build(False), range(4))


@check
def a_rank_keeps_its_share_of_the_memory(folder):
    def kept_bytes(sharded):
        model = nn.Sequential(
            nn.Linear(700, 901), nn.Linear(901, 333), nn.Linear(333, 2000), nn.Linear(2000, 3)
        )
        model[2].weight.stop_gradient = True
        optimizer = Adam(parameters=model.parameters())
        model = (
            dist.group_sharded_parallel(model, optimizer, "os_g")[0]
            if sharded
            else trainref.DataParallel(model)
        )
        tracemalloc.start()
        model(trainref.ones([2, 700])).sum().backward()
        optimizer.step()
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return kept

    if trainref.get_device() == "cpu":
        shard = kept_bytes(True) / kept_bytes(False)
        print(f"rank {RANK} of {SIZE} keeps {shard:.2%}", file=sys.stderr)
        assert shard == pytest.approx(1 / SIZE, rel=0.02)


@check
def dropout_differs_by_rank_and_other_draws_do_not(folder):
    trainref.seed(0)
    assert not is_same_everywhere(trainref.DataParallel(nn.Dropout())(trainref.ones([64])).tolist())
    assert is_same_everywhere(trainref.rand([4]).tolist())


@check
def all_reduce_sums_in_rank_order(folder):
    terms = np.float32([1e8, 1, -1e8][:SIZE])
    total = to_tensor(np.full((2, 3), terms[RANK])).T
    dist.all_reduce(total)
    assert (total == np.add.accumulate(terms)[-1]).all()


class SmallCounts:
    """A communicator whose counts overflow at 2**8 bytes, as Open MPI's do at 2**31."""

    def __init__(self, comm):
        self._comm = comm

    def __getattr__(self, name):
        def call(buffer, *rest):
            assert isinstance(buffer, bytes) or buffer.nbytes < 2**8, name  # the bytes are a meeting's
            return getattr(self._comm, name)(buffer, *rest)

        return call


@check
def what_mpi_cannot_count_travels_in_pieces(folder):
    group, whole = current_group(), [train(*build(each), range(2)) for each in (False, True)]
    values = [
        {"own": np.arange(9000.0 + rank).reshape(-1, 1).T, "text": "a" * 300 * rank} for rank in range(SIZE)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group._transport, "_comm", SmallCounts(group._transport._comm))
        patch.setattr(transport, "MAX_BYTES", 37)
        assert [train(*build(each), range(2)) for each in (False, True)] == whole
        assert is_same_everywhere(bits(trainref.DataParallel(nn.Linear(30, 30))))
        patch.setattr(transport, "MAX_BYTES", 251)
        total = to_tensor(np.arange(999) * (RANK + 1))
        dist.all_reduce(total)
        assert total.tolist() == (np.arange(999) * sum(range(SIZE + 1))).tolist()
        np.testing.assert_equal(group.all_gather_object("a check", values[RANK]), values)
        if RANK == 1:
            group.send_object("a check", values[1], 0)
        elif RANK == 0:
            np.testing.assert_equal(group.receive_object("a check", 1), values[1])
        np.testing.assert_equal(group.broadcast_object("a check", values[RANK]), values[0])


@check
def misuse_is_refused_on_every_rank(folder):
    with pytest.raises(
        ValueError, match=r"rank 0 has weight \(float32\[2, 1\].* rank 1 has weight \(float32\[2, 2\]"
    ):
        trainref.DataParallel(nn.Linear(2, 1 + RANK))
    with pytest.raises(ValueError, match="same kind of tensor"):
        dist.all_reduce(trainref.ones([1 + RANK]))
    model, optimizer = build(True)
    with pytest.raises(RuntimeError, match=r"optimizer\.step\(\)"):
        optimizer.minimize(model(rows(0)))
    with pytest.raises(ValueError, match="already has a sharded optimizer"):
        dist.group_sharded_parallel(model, make_adamw(model), "os_g")
    with pytest.raises(RuntimeError, match="scale was added, replaced or copied"):
        copy.deepcopy(model)(rows(0))
    with pytest.raises(ValueError, match="snapshot_on_error needs one rank"):
        make_trainer(folder, 1, snapshot_on_error=True).run()


@check
def each_rank_resumes_exactly(folder):
    for number, options in enumerate([{"background": True}, {"accumulate": 3}, {"updater": OwnAccumulation}]):
        straight, out = run(folder / f"straight{number}", 12, **options), folder / f"resumed{number}"
        assert not is_same_everywhere(straight)  # running statistics are each rank's own
        assert run(folder / f"replicated{number}", 12, sharded=False, **options) == straight
        assert [run(out, steps, **options) for steps in (2, 7, 12)][-1] == straight
        assert sorted(path.stem[-2:] for path in out.glob("checkpoints/*.pdz")) == ["11", "12"]
        lines = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
        assert [line["iteration"] for line in lines] == list(range(1, 13))


@check
def ranks_agree_on_triggers_and_may_have_extensions_of_their_own(folder):
    def fired_steps(stop_at):
        fired = []
        trainer = make_trainer(folder / "own", 99)
        trainer.stop_trigger = lambda _: RANK == 1 and trainer.updater.state.iteration == stop_at
        trainer.extensions["snapshot"].trigger = lambda _: (
            RANK == 0 and trainer.updater.state.iteration % 2 == 0
        )
        if RANK == 1:
            trainer.extend(lambda _: fired.append(trainer.updater.state.iteration), priority=-200)
        trainer.run()
        return fired

    assert fired_steps(2) + fired_steps(4) == ([1, 2, 3, 4] if RANK == 1 else [])


@check
def an_evaluation_counts_each_row_of_all_ranks_once(folder):
    class Rows(Evaluator):
        def evaluate_core(self, batch):
            report("first", batch[0][:, 0].mean())
            dist.barrier()

    for samples, shuffle in itertools.product((1, 13, 17, 18, 19), (False, True)):
        loader = make_loader(samples, shuffle=shuffle)
        expected = np.asarray(loader.dataset.tensors[0])[:, 0].mean()
        assert Rows(nn.Layer(), loader).evaluate()["first"] == pytest.approx(expected, abs=1e-6)
        assert sum(len(labels) for _, labels in loader) == -(-samples // SIZE), "training still pads"


def main(folder, device="cpu"):
    warnings.simplefilter("error")
    if device != "cpu":
        from reference.distributed import gpus

        finish = gpus.start(device)
    dist.init_parallel_env()
    for function in CHECKS:
        function(Path(folder))
        dist.barrier()
        if RANK == 0:
            print(function.__name__, flush=True)
    if device != "cpu":
        finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
