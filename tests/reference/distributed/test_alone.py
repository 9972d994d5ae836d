"""With no launcher it is one process and needs no MPI. Under one it never runs as unconnected copies."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
import trainref.distributed as dist
from reference.distributed import jobs
from reference.distributed.launching import launch
from trainref import nn
from trainref.distributed.buckets import make_buckets
from trainref.distributed.group import ProcessGroup
from trainref.optimizer import SGD


def test_one_process_trains_as_if_nothing_were_wrapped():
    assert jobs.train(*jobs.build(True), range(3)) == jobs.train(*jobs.build(False), range(3))
    total = trainref.ones([2])
    dist.all_reduce(total)
    dist.barrier()
    assert (dist.get_rank(), dist.get_world_size(), total.tolist()) == (0, 1, [1, 1])


def test_mpi_is_not_imported():
    code = (
        "import sys, trainref; trainref.DataParallel(trainref.nn.Layer()); assert 'mpi4py' not in sys.modules"
    )
    assert launch(1, "-c", code).returncode == 0


@pytest.mark.parametrize(
    ("set_up", "variable", "words"),
    [
        ("sys.modules['mpi4py'] = None", "PMI_SIZE", "run: pip install mpi4py mpich"),
        ("pass", "WORLD_SIZE", "start the script with: mpiexec -n 2"),
        pytest.param("pass", "OMPI_COMM_WORLD_SIZE", "but MPI connects 1", marks=pytest.mark.mpi),
    ],
)
def test_ranks_that_cannot_meet_are_refused(set_up, variable, words):
    done = launch(
        1,
        "-c",
        f"import sys, trainref; {set_up}; trainref.distributed.init_parallel_env()",
        **{variable: "2"},
    )
    assert f"a launcher started 2 ranks ({variable}=2)" in done.stderr
    assert words in done.stderr


def test_bad_arguments_change_nothing():
    model = nn.Linear(2, 2)
    optimizer = SGD(parameters=model.parameters())
    for arguments, error, words in [
        ((model, optimizer, "p_g_os"), ValueError, "only 'os_g'"),
        ((model, optimizer, "os_g", object()), TypeError, "must be an amp.GradScaler"),
        ((optimizer, model, "os_g"), TypeError, "model must be a Layer, found SGD"),
        ((nn.Linear(2, 2), optimizer, "os_g"), ValueError, "2 tensors that are no parameters"),
        ((model, SGD(parameters=model.parameters(), grad_clip=list), "os_g"), TypeError, "clips only with"),
    ]:
        with pytest.raises(error, match=words):
            dist.group_sharded_parallel(*arguments)
    optimizer.minimize(model(trainref.ones([2])).sum())
    dist.group_sharded_parallel(model, optimizer, "os_g")
    with pytest.raises(RuntimeError, match=r"optimizer\.step\(\)"):
        optimizer.minimize(model(trainref.ones([2])).sum())


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.integers(0, 4), max_size=2), min_size=1, max_size=6),
    st.integers(1, 5),
    st.integers(1, 99),
)
def test_the_ranks_shares_make_up_each_parameter(shapes, size, max_bytes):
    parameters = [nn.Parameter(trainref.rand(shape)) for shape in shapes]
    pieces = {parameter: [] for parameter in parameters}
    for rank in range(size):
        group = ProcessGroup()
        group.rank, group.size = rank, size
        for bucket in make_buckets(parameters, group, max_bytes):
            chunk = bucket.rows_of({each: each.array for each in bucket.parameters}, trainref.float32)[rank]
            shards = dict(bucket.shards_in(chunk))
            assert (bucket.chunk_of(shards, trainref.float32) == chunk).all()
            for parameter, shard in shards.items():
                assert shard.ndim > parameter.ndim
                pieces[parameter].append(trainref.Tensor(shard).numpy().ravel())
    for parameter in parameters:
        np.testing.assert_array_equal(np.concatenate(pieces[parameter]), parameter.numpy().ravel())
