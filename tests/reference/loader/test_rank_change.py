"""A loader's state, resumed on another number of ranks. Here all ranks' loaders are in one process."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
from reference.loader.datasets import Stream, epoch, flat, noisy
from trainref.io import DataLoader, DistributedBatchSampler
from trainref.training.batch_reader import BatchReader


def job(dataset, ranks, size, state=None, workers=0, **options):
    """Each rank's loader. With `ranks` None there is one, with no distributed sampler."""
    loaders = [DataLoader(dataset, batch_size=size, num_workers=workers, **options)]
    if ranks is not None:
        samplers = [DistributedBatchSampler(dataset, size, ranks, rank, **options) for rank in range(ranks)]
        loaders = [DataLoader(dataset, batch_sampler=each, num_workers=workers) for each in samplers]
    for loader in loaders if state else ():
        loader.set_state_dict(json.loads(json.dumps(state)))
    return loaders


def cut(loaders, batches):
    return [row for loader in loaders for row in flat(islice(loader, batches))], loaders[0].state_dict()


layouts = st.tuples(st.sampled_from([None, 1, 2, 3, 5]), st.integers(1, 4), st.integers(0, 4))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(20, 60), st.lists(layouts, min_size=2, max_size=5), st.booleans(), st.booleans())
def test_any_chain_of_changes_reads_each_row_once(length, chain, shuffle, drop_last):
    trainref.seed(0)
    seen, state, layout, has_ended, most_padding = [], None, None, False, 0
    for ranks, size, batches in [*chain[:-1], (*chain[-1][:2], length)]:
        if layout is None or (ranks or 1) != (layout[0] or 1):
            layout = ranks, size
            most_padding += (ranks or 1) - 1
        readers = list(map(BatchReader, job(range(length), *layout, shuffle=shuffle, drop_last=drop_last)))
        for reader in readers if state else ():
            reader.check_state_dict(state)
            reader.set_state_dict(state, epoch=0)
        for _ in range(batches):
            taken = [reader.take() if reader.has_next() else (None, True) for reader in readers]
            assert len({(batch is None or len(batch), is_last) for batch, is_last in taken}) == 1
            seen += flat(batch for batch, _ in taken if batch is not None)
            if has_ended := taken[0][1]:
                break
        state = json.loads(json.dumps(readers[0].state_dict()))
        if has_ended:
            break
    assert (state["state"]["epoch"], state["position"], state["state"]["format"]) == (1, 0, 1)
    assert length - len(set(seen)) < ((layout[0] or 1) * layout[1] if drop_last else 1)
    assert len(seen) - len(set(seen)) <= most_padding


def test_the_rest_keeps_the_epochs_order():
    _, state = cut(job(range(13), 2, 2), 2)
    assert [epoch(loader) for loader in job(range(13), 3, 1, state)] == [
        [[8], [11]],
        [[9], [12]],
        [[10], [8]],
    ]


def test_the_next_epoch_is_that_of_a_job_that_began_on_the_new_ranks():
    _, state = cut(job(range(20), 2, 2, shuffle=True), 3)
    for resumed, straight in zip(
        job(range(20), 3, 2, state, shuffle=True), job(range(20), 3, 2, shuffle=True), strict=True
    ):
        assert len(flat(resumed)) == 3 < len(flat(straight))
        assert epoch(resumed) == epoch(straight)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_restart_after_a_change_is_exact_and_no_draw_repeats(workers):
    before, state = cut(job(noisy(30), 3, 2, shuffle=True), 2)
    straight = [flat(loader) for loader in job(noisy(30), 2, 3, state, shuffle=True)]
    _, later = cut(job(noisy(30), 2, 3, state, workers, shuffle=True), 1)
    assert [flat(loader) for loader in job(noisy(30), 2, 3, later, workers, shuffle=True)] == [
        rows[3:] for rows in straight
    ]
    for column in zip(*before, *straight[0], *straight[1], strict=True):
        assert Counter(Counter(column).values()) == {1: 30}


def test_a_rest_that_drop_last_drops_leads_into_the_next_epoch():
    _, state = cut(job(range(12), 2, 2, drop_last=True), 2)
    assert [epoch(loader) for loader in job(range(12), 3, 4, state, drop_last=True)] == [
        [[0, 1, 2, 3]], [[4, 5, 6, 7]], [[8, 9, 10, 11]]
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: job(range(21), 3, 2), "dataset_length is 20 in the state and 21 here"),
        (lambda: job(range(20), 3, 2, shuffle=True), "shuffle is False in the state and True here"),
        (lambda: job(range(20), 2, 3), "batch_size is 2 in the state and 3 here"),
        (
            lambda: [DataLoader(range(20), batch_sampler=[[0], [1]])],
            r"this batch_sampler \(list\) has its own order",
        ),
    ],
)
def test_another_loader_is_still_refused(build, message):
    _, state = cut(job(range(20), 2, 2), 1)
    with pytest.raises(ValueError, match=message):
        build()[0].set_state_dict(state)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: DataLoader(Stream(lambda: range(4))), "a stream does not tell"),
        (lambda: DataLoader(range(4), batch_sampler=[[0], [1], [2], [3]]), "has its own order"),
    ],
)
def test_an_order_that_cannot_be_shared_changes_ranks_only_between_epochs(build, reason):
    loader = build()
    with pytest.raises(ValueError, match=f"from 2 to 1 ranks 3 batches into an epoch.*{reason}"):
        build().set_state_dict({**cut([loader], 3)[1], "world_size": 2})
    flat(loader)
    resumed = build()
    resumed.set_state_dict({**loader.state_dict(), "world_size": 2})
    assert (resumed.state_dict()["epoch"], flat(resumed)) == (2, [0, 1, 2, 3])


def test_ranks_that_split_the_dataset_themselves_are_refused():
    state = {**cut([DataLoader(range(0, 20, 2))], 3)[1], "world_size": 2}
    with pytest.raises(ValueError, match="the dataset's length has changed with the ranks"):
        DataLoader(range(20)).set_state_dict(state)


def test_stored_states_of_both_formats_give_the_rows_that_were_left():
    first = json.loads(Path(__file__).with_name("state_format_1.json").read_text())
    loaders = job(range(5), 3, 1, first["state"], shuffle=True)
    assert [flat(loader) for loader in loaders] == [[row[0]] for row in first["samples"][:3]]
    second = json.loads(Path(__file__).with_name("state_format_2.json").read_text())
    assert [epoch(loader) for loader in job(range(23), 2, 2, second["state"], shuffle=True)] == second[
        "batches"
    ]
