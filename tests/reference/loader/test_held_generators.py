"""Draws from a generator that the dataset holds are keyed, wherever it is held."""

import ctypes
import functools
import itertools
import json
import random
import sys
import tempfile
import threading
from collections import deque, namedtuple
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from numpy.random import default_rng

import trainref
from reference.loader.datasets import Calling, Stream, epoch, flat, own_share
from trainref.generators import search
from trainref.io import DataLoader, IterableDataset, Subset, get_worker_info, source


class Holding:
    def __init__(self, held, draw=lambda held: held.random(), length=8):
        self.held, self.draw, self.length = held, draw, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return float(self.draw(self.held))


class Transform:
    __slots__ = ("__rng", "unset")

    def __init__(self):
        self.__rng = default_rng(0)

    def __call__(self, index=None):
        return self.__rng.random()


def from_source(code):
    """A dataset whose function is `draw` of a new module. It can import `far`, which has a generator."""
    far = sys.modules["far"] = ModuleType("far")
    far.RNG, module = default_rng(0), ModuleType("near")
    exec(f"import functools\nfrom numpy.random import default_rng\n{code}", vars(module))
    return Calling(8, module.draw)


def in_closure():
    rng = default_rng(0)
    return Calling(8, lambda _: rng.random())


def in_base_class():
    base = type("Base", (Holding,), {"rng": default_rng(0), "__getitem__": lambda self, _: self.rng.random()})
    return type("Derived", (base,), {})(None)


def in_a_cycle():
    dataset = Holding([default_rng(0)], lambda held: held[0].random())
    dataset.held.append(dataset)
    return dataset


def in_far_row(rng):
    rows = [{"rng": rng if row == 5555 else None} for row in range(6000)]
    return Holding(rows, lambda held: held[5555]["rng"].random())


def endless_noise():
    rng = default_rng(0)
    while True:
        yield rng.random()


def lazily(held):
    if not hasattr(held, "rng"):
        held.rng = default_rng(0)
    return held.rng.random()


def late_and_nested():
    held = SimpleNamespace()
    return Calling(
        8,
        lambda index: (
            lazily(vars(held).setdefault("inner", SimpleNamespace())) if index > 4 else random.random()
        ),
    )


def by_worker(held):
    return held.setdefault(getattr(get_worker_info(), "id", -1), default_rng(0)).random()


def torchs(draw):
    torch = pytest.importorskip("torch")
    return Holding(torch.Generator().manual_seed(0), lambda held: draw(torch, held))


DATASETS = {
    "Generator": lambda: Holding(default_rng(0)),
    "unseeded": lambda: Holding(default_rng()),
    "BitGenerator": lambda: Holding(np.random.Philox(0), lambda held: np.random.Generator(held).random()),
    "RandomState": lambda: Holding(
        np.random.RandomState(0), lambda held: held.randn() if held.rand() < 2 else 0
    ),
    "RandomState on PCG": lambda: Holding(np.random.RandomState(np.random.PCG64(0))),
    "Random": lambda: Holding(random.Random(0), lambda held: held.gauss()),
    "spawned": lambda: Holding(default_rng(0), lambda held: held.spawn(1)[0].random()),
    "two alike": lambda: Holding(
        [default_rng(0), default_rng(0)], lambda held: held[0].random() - held[1].random()
    ),
    "slots": lambda: Calling(8, Transform()),
    "containers": lambda: Holding(
        {"train": [deque([namedtuple("Pair", "a b")(0, {Transform()})])]},
        lambda held: next(iter(held["train"][0][0].b))(),
    ),
    "a dict's key": lambda: Holding({Transform(): 0.5}, lambda held: next(iter(held))()),
    "made by an iterator": lambda: Holding(endless_noise(), next),
    "object array": lambda: Holding(np.array([None, Transform()]), lambda held: held[1]()),
    "one of many transforms": lambda: Holding(
        [abs] * 777 + [Transform()] + [abs] * 99, lambda held: held[777]()
    ),
    "one of many rows": lambda: Holding(
        [{"rng": default_rng(0) if row == 333 else None} for row in range(500)],
        lambda held: held[333]["rng"].random(),
    ),
    "a row that the search leaves out": lambda: in_far_row(default_rng(0)),
    "wrapped": lambda: Subset(Subset(Holding(default_rng(0)), range(8)), range(8)),
    "closure": in_closure,
    "default argument": lambda: Calling(8, lambda _, rng=default_rng(0): rng.random()),  # noqa: B008
    "partial": lambda: Calling(8, functools.partial(lambda _, rng: rng.random(), rng=default_rng(0))),
    "NumPy's method": lambda: Holding(default_rng(0).random, lambda held: held()),
    "builtin method": lambda: Holding(random.Random(0).random, lambda held: held()),
    "bound method": lambda: Calling(8, Transform().__call__),
    "iterator": lambda: Holding(map(Transform(), itertools.count()), next),
    "generator expression": lambda: Holding((rng.random() for rng in itertools.repeat(default_rng(0))), next),
    "class attribute": in_base_class,
    "cycle": in_a_cycle,
    "global": lambda: from_source(
        "RNG = default_rng(0)\nnoise = lambda: RNG.random()\ndraw = lambda _: noise()"
    ),
    "another module's": lambda: from_source("import far\ndraw = lambda _: far.RNG.random()"),
    "imported inside": lambda: from_source("def draw(_):\n from far import RNG\n return RNG.random()"),
    "named by a string": lambda: from_source(
        "import importlib\ndraw = lambda _: getattr(importlib.import_module('far'), 'RNG').random()"
    ),
    "used by a constructor": lambda: from_source(
        "R = default_rng(0)\nclass Row:\n def __init__(self): self.x = R.random()\ndraw = lambda _: Row().x"
    ),
    "context variable": lambda: Holding(
        ContextVar("rng", default=Transform()),  # noqa: B039
        lambda held: held.get()(),
    ),
    "lazy": lambda: Holding(SimpleNamespace(), lazily),
    "lazy in a thread": lambda: Holding(threading.local(), lazily),
    "lazy, late and nested": late_and_nested,
    "lazy by worker": lambda: Holding({}, by_worker),
    "lazy global": lambda: from_source(
        "def draw(_):\n global RNG\n try: RNG\n except NameError: RNG = default_rng(0)\n return RNG.random()"
    ),
    "cached": lambda: from_source(
        "rng = functools.cache(lambda: default_rng(0))\ndraw = lambda _: rng().random()"
    ),
    "torch": lambda: torchs(lambda torch, held: torch.rand((), generator=held)),
    "torch's global": lambda: torchs(lambda torch, _: torch.rand(())),
}
TORCH = [pytest.mark.torch, pytest.mark.sample]


@pytest.fixture(autouse=True)
def no_module_is_left():
    yield
    sys.modules.pop("far", None)


def loader_of(dataset, **options):
    trainref.seed(0)
    return DataLoader(dataset, batch_size=2, **options)


def check_keyed(build):
    """Three epochs have no draw twice, and are the same for any workers and after a resume."""
    loader = build()
    due = flat(loader) + flat(loader) + flat(loader)
    assert len(set(due)) == len(due) == 24
    for options in ({"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}):
        loader = build(**options)
        head = flat(loader) + flat(islice(loader, 1))
        resumed = build(num_workers=options["num_workers"] % 2)
        resumed.set_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert head + flat(resumed) + flat(resumed) == due


@pytest.mark.parametrize("name", [pytest.param(name, marks=TORCH * ("torch" in name)) for name in DATASETS])
def test_a_map_style_datasets_draws_are_keyed(name):
    check_keyed(lambda **options: loader_of(DATASETS[name](), **options))


@pytest.mark.parametrize(
    "name", ["Generator", "unseeded", "RandomState", "Random", "closure", "global", "lazy"]
)
def test_a_streams_draws_are_keyed(name):
    def build(**options):
        rows = DATASETS[name]()
        return loader_of(Stream(lambda: map(rows.__getitem__, range(8))), **options)

    check_keyed(build)


def test_the_collate_functions_draws_are_keyed():
    def build(**options):
        rng = default_rng(0)
        return loader_of(range(8), collate_fn=lambda samples: rng.random(len(samples)), **options)

    check_keyed(build)


def test_a_generator_from_worker_init_fn_is_keyed():
    def init(worker):
        get_worker_info().dataset.held = default_rng(worker)

    loader = loader_of(Holding(None), num_workers=2, worker_init_fn=init)
    assert flat(loader) == flat(loader_of(Holding(default_rng(0))))


def test_worker_init_fn_draws_apart_in_each_worker_and_epoch():
    def init(_):
        get_worker_info().dataset.held = np.random.rand()

    loader = loader_of(Holding(None, float), num_workers=2, worker_init_fn=init)
    assert len(set(flat(loader) + flat(loader))) == 4


def test_a_transform_that_is_put_in_between_epochs_is_found():
    dataset = Holding(lambda: 0.0, lambda held: held())
    loader = loader_of(dataset, num_workers=2)
    flat(loader)
    dataset.held = Transform()
    assert len(set(flat(loader) + flat(loader))) == 16


@pytest.mark.parametrize(
    "wrap", [lambda rows: rows, lambda rows: Stream(lambda: map(rows.__getitem__, range(8)))]
)
def test_the_generator_is_left_as_it_was(wrap):
    rng = default_rng(0)
    between = [rng.random() for _ in loader_of(wrap(Holding(rng)))]
    assert between == default_rng(0).random(4).tolist()


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_generator_that_each_read_seeds_keeps_its_draws(workers, is_stream):
    held = SimpleNamespace()

    def read(index):
        held.rng = default_rng(index)
        return held.rng.random()

    loader = loader_of(
        Stream(lambda: map(read, range(8))) if is_stream else Calling(8, read), num_workers=workers
    )
    assert flat(loader) == flat(loader) == [default_rng(index).random() for index in range(8)]


@pytest.mark.parametrize("name", ["Generator", "lazy"])
def test_shards_that_draw_from_copies_are_refused(name):
    rows = DATASETS[name]()
    stream = Stream(lambda: map(rows.__getitem__, own_share(8)), shards_itself=True)
    with pytest.raises(ValueError, match=r"copies of one generator, dataset\.generate\.rows\.held"):
        flat(loader_of(stream, num_workers=2))


class Sharded(IterableDataset):
    shards_itself = True

    def __init__(self):
        self.noise, self.unused = default_rng(0), default_rng(0)

    def __iter__(self):
        self.shuffler = default_rng(get_worker_info().seed)
        order = self.shuffler.permutation(8)
        return ([order[place], self.noise.random()] for place in own_share(8))


def test_shards_with_their_own_generators_differ_and_can_agree_on_a_shuffle():
    def init(worker):
        get_worker_info().dataset.noise = default_rng(worker)

    loader = loader_of(Sharded(), num_workers=2, worker_init_fn=init, collate_fn=np.array)
    rows, draws = zip(*flat(loader), *flat(loader), strict=True)
    assert (sorted(rows[:8]), sorted(rows[8:]), len(set(draws))) == ([*range(8)], [*range(8)], 16)


def test_ranks_that_shuffle_a_stream_alike_still_agree_and_an_unseeded_one_resumes(monkeypatch):
    def build(rank, seed):
        for module in (source, trainref.io.prefetch):
            monkeypatch.setattr(module, "get_world_size", lambda: 2)
        monkeypatch.setattr(source, "get_rank", lambda: rank)
        rng = default_rng(seed)
        return DataLoader(Stream(lambda: rng.permutation(20)[rank::2]), num_workers=rank)

    first, second = ([flat(loader), flat(loader)] for loader in map(build, [0, 1], [7, 7]))
    assert sorted(first[0] + second[0]) == sorted(first[1] + second[1]) == [*range(20)]
    assert first[0] != first[1]
    loader, resumed = build(0, None), build(0, None)
    batches = iter(loader)
    next(batches)
    resumed.set_state_dict(loader.state_dict())
    assert flat(resumed) == flat(batches)


def test_a_stream_that_makes_its_generator_late_is_refused():
    rows = late_and_nested()
    with pytest.raises(ValueError, match="after its first batch"):
        flat(loader_of(Stream(lambda: map(rows.__getitem__, range(8))), num_workers=1))


def test_a_generator_for_each_row_is_refused():
    with pytest.raises(ValueError, match="more than 1000 random generators"):
        flat(loader_of(Holding([{"rng": random.Random(row)} for row in range(3000)])))
    kept = {}
    with pytest.raises(ValueError, match="more than 64 random generators"):
        flat(loader_of(Calling(99, lambda index: kept.setdefault(index, random.Random(0)).random())))


@dataclass
class Row:
    fields: dict


def test_a_fields_default_is_searched_and_its_annotation_is_not():
    default, made = default_rng(0), default_rng(1)

    class OnlyNamed:
        rng = default_rng(2)

    @dataclass(slots=True)
    class Settings:
        named: OnlyNamed | None = None
        plain: object = default
        fresh: object = field(default_factory=lambda: made)

    finder = search.GeneratorFinder({"settings": Settings})
    finder.update()
    found = {id(each.native) for each in finder.found.values()}
    assert [id(each.bit_generator) in found for each in (default, made, OnlyNamed.rng)] == [True, True, False]


def test_the_search_does_not_grow_with_the_rows_or_come_again(monkeypatch):
    visits = []
    monkeypatch.setattr(
        search, "holders_in", lambda thing, inner=search.holders_in: visits.append(1) or inner(thing)
    )
    rows = [Row({"x": [index]}) for index in range(50_000)]
    rows[31_337] = default_rng(0)
    loader = loader_of(Holding(rows, lambda held: held[31_337].random()), num_workers=2)
    draws = flat(loader)
    searched = len(visits)
    assert len(set(draws + flat(loader))) == 16
    assert len(visits) == searched < 6000


def test_a_generator_that_is_not_the_datasets_is_left_alone():
    mine = default_rng(0)
    dataset = in_far_row(random.Random(0))
    assert [mine.random() for _ in loader_of(dataset)] == default_rng(0).random(4).tolist()
    other = default_rng(1)
    address = id(other)  # out of any search's reach, as another thread's would be
    dataset = in_far_row(None)
    dataset.draw = lambda _: ctypes.cast(address, ctypes.py_object).value.random()
    assert flat(loader_of(dataset)) == default_rng(1).random(8).tolist()


def test_draws_from_known_generators_do_not_set_off_a_search_of_all_rows(monkeypatch):
    def draw(held):
        with tempfile.NamedTemporaryFile():
            return held[0].rand() + np.random.rand() + random.random() + float(trainref.rand([]))

    def continue_until(_, wanted):
        assert not wanted

    monkeypatch.setattr(search._Search, "continue_until", continue_until)
    dataset = Holding([np.random.RandomState(0), in_far_row(None)], draw)
    assert flat(loader_of(dataset)) == flat(loader_of(dataset, num_workers=1))


def test_the_search_runs_none_of_the_datasets_code():
    class Touchy(list):
        def __getattribute__(self, name):
            raise SystemExit(name)

        __iter__ = __len__ = __eq__ = __bool__ = __hash__ = None

    assert (
        len(set(flat(loader_of(Holding([Touchy([1]), default_rng(0)], lambda held: held[1].random()))))) == 8
    )


class Sampler:
    def __init__(self, shuffle, keeps_order=False):
        self.shuffle, self.order, self.keeps_order = shuffle, list(range(12)), keeps_order

    def __iter__(self):
        order = self.order if self.keeps_order else list(self.order)
        self.shuffle(order)
        return (order[start : start + 3] for start in range(0, 12, 3))


@pytest.mark.parametrize("cut", [0, 2])
@pytest.mark.parametrize(
    "kind",
    [default_rng, np.random.RandomState, random.Random, lambda: np.random.Generator(np.random.SFC64())],
)
def test_a_samplers_own_generator_is_saved(kind, cut):
    loader, resumed = (
        DataLoader(range(12), batch_sampler=Sampler(kind().shuffle), num_workers=1) for _ in "ab"
    )
    epoch(loader)
    batches = iter(loader)
    epoch(islice(batches, cut))
    resumed.set_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert epoch(resumed) + epoch(resumed) == epoch(batches) + epoch(loader)


def test_a_sampler_that_does_not_repeat_its_order_is_refused():
    loader, resumed = (
        DataLoader(range(12), batch_sampler=Sampler(random.shuffle, keeps_order=True)) for _ in "ab"
    )
    epoch(loader)
    epoch(islice(loader, 2))
    resumed.set_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="does not repeat the first 2 batches"):
        epoch(resumed)
