"""What captured code does to Python's state happens at each call, or is refused by name and taken back."""

# ruff: noqa: F401 - the cases are source text, which uses these modules
import collections
import copy
import cProfile
import ctypes
import functools
import gc
import itertools
import json
import logging
import math
import pathlib
import pickle
import queue
import random
import re
import signal
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest

import trainref
from trainref import jit, nn, to_tensor
from trainref.autograd import PyLayer
from trainref.jit import CaptureError, to_static

NS = types.SimpleNamespace
X = to_tensor([1.0])


def model_of(held, body):
    scope = dict(globals())
    exec(
        f"class Model(nn.Layer):\n  def forward(self, x):\n    s = self.s\n    {body}\n    return x * 2",
        scope,
    )
    model = scope["Model"]()
    model.s = eval(held)
    return model


# What the layer holds as `s`, code that changes it or takes from it, and the words of jit.save's refusal.
CHANGES = [
    ("np.random.default_rng(0)", "x = x * s.normal()", "draws from Model.s,"),
    ("np.random.RandomState(0)", "x = x * s.randn()", "draws from Model.s,"),
    ("np.random.default_rng(0).normal", "x = x * s()", "draws from Model.s.__self__,"),
    ("{'rng': random.Random(0)}", "x = x * s['rng'].gauss(0, 1)", "draws from Model.s['rng'],"),
    ("[random.Random(0)]", "x = x * sum(each.random() for each in s)", "draws from Model.s[0],"),
    ("NS(rng=np.random.default_rng(0))", "s.rng.shuffle([1, 2, 3])", "draws from Model.s.rng,"),
    ("NS(calls=0)", "s.calls += 1; x = x * s.calls", "sets Model.s.calls,"),
    ("NS(calls=0)", "setattr(s, 'calls', 1)", "sets Model.s.calls,"),
    ("NS(calls=0)", "object.__setattr__(s, 'calls', 1)", "sets Model.s.calls,"),
    ("NS(calls=0)", "if hasattr(s, 'calls'): del s.calls", "sets Model.s.calls,"),
    ("[NS(calls=0)]", "max(s, key=id).calls += 1", ".calls,"),
    ("{'calls': 0}", "s['calls'] += 1", "sets Model.s['calls'],"),
    ("{'calls': 0}", "s.update(calls=1)", "sets Model.s,"),
    ("[0]", "x = x * s[0]; s[0] += 1", "sets Model.s,"),
    ("[1, 2, 3]", "x = x * s.pop()", "sets Model.s,"),
    ("[]", "s.append(1); x = x * len(s)", "sets Model.s,"),
    ("[]", "x = x * len(s); s.append(1)", "sets Model.s,"),
    ("[]", "s.append(NS(rows=1))", "sets Model.s,"),
    ("collections.deque()", "s.append(1)", "sets Model.s,"),
    ("np.zeros(1, 'f4')", "x = x * s + to_tensor(s); s += 1", "sets Model.s,"),
    ("np.zeros(1, int)", "x = x * to_tensor([1., 2, 3, 4])[s]; s += 1", "sets Model.s,"),
    ("np.zeros(2)", "s[1] += 1", "sets Model.s"),
    ("np.zeros(2)", "s[1:].fill(1)", "sets Model.s["),
]
SOURCES = [
    ("itertools.count()", "x = x * next(s)", "draws from Model.s,"),
    ("(each for each in range(9))", "x = x * sum(s)", "draws from Model.s,"),
    ("[itertools.count()]", "x = x * sum(map(next, s))", "draws from Model.s[0],"),
    ("np.random.default_rng(0)", "x = x * s.spawn(1)[0].normal()", "draws from Model.s.spawn,"),
]


@pytest.mark.parametrize(("held", "body", "words"), CHANGES + SOURCES)
def test_a_change_happens_at_each_call_and_is_refused_for_a_file(held, body, words, tmp_path):
    def state_of(model):
        return None if (held, body, words) in SOURCES else pickle.dumps(model.s)

    eager, captured = model_of(held, body), to_static(model_of(held, body))
    for _ in range(3):
        assert (captured(X).item(), state_of(captured)) == (eager(X).item(), state_of(eager))
    before = state_of(model := model_of(held, body))
    with pytest.raises(CaptureError, match=re.escape(words)):
        jit.save(model, tmp_path / "model", [X])
    assert state_of(model) == before


@pytest.mark.parametrize(
    ("held", "body", "words"),
    [
        ("0", "self.s += 1", "sets Model.s,"),
        ("None", "self.s = nn.Linear(1, 1)", "sets Model.s,"),
        ("{}", "s['head'] = nn.Parameter([1.0])", "sets Model.s['head'],"),
        ("{}", "s['last'] = x + 1", "sets Model.s['last'],"),
        ("NS(calls=0)", "s.calls += 1; s.last = [x + 1]", "sets Model.s.last,"),
        ("[]", "s.append((x + 1, NS()))", "sets Model.s,"),
    ],
)
def test_a_refusal_names_the_value_and_takes_all_back(held, body, words):
    model = model_of(held, body)
    before = pickle.dumps(model.s)
    with pytest.raises(CaptureError, match=re.escape(words)):
        to_static(model)(X)
    assert pickle.dumps(model.s) == before


@pytest.mark.parametrize(
    "draw",
    [
        "np.random.default_rng().normal()",
        "np.random.Generator(np.random.PCG64()).normal()",
        "random.Random().random()",
        "random.SystemRandom().random()",
    ],
)
def test_a_generator_without_a_seed_draws_anew(draw, tmp_path):
    model = to_static(model_of("None", f"x = x * {draw}"))
    assert len({model(X).item() for _ in range(3)}) > 1
    with pytest.raises(CaptureError, match="without a seed"):
        jit.save(model, tmp_path / "model", [X])


def test_files_clocks_and_objects_in_c_are_asked_at_each_call(tmp_path):
    path, numbers, pending = tmp_path / "beta", (ctypes.c_float * 1)(), queue.SimpleQueue()
    reads = [lambda: float(path.read_text()), lambda: path.stat().st_size, lambda: numbers[0], pending.get]
    functions = [to_static(lambda x, read=read: x * read()) for read in reads]
    for value in (1, 2, 3):
        path.write_text(str(value).zfill(value))
        numbers[0] = value
        pending.put(value)
        assert [function(X).item() for function in functions] == [value] * 4
    clock = to_static(lambda x: (x, time.perf_counter_ns()))
    assert len({clock(X)[1] for _ in range(3)}) == 3


def test_a_value_that_keeps_changing_is_named_and_costs_few_captures(caplog):
    model, programs = to_static(model_of("{'beta': 0}", "x = x * s['beta']")), set()
    for beta in range(100):
        model.s["beta"] = beta
        assert model(np.ones(1, "f4")).item() == 2 * beta
        programs.add(model.forward.main_program)
    assert len(programs) == 9
    assert [("because of Model.s['beta']." in each) for each in caplog.messages] == [True]
    assert {model(X).item() for _ in range(30)} == {198}
    assert model.forward.main_program not in programs


CALLS = 0


def test_a_counter_in_a_global_or_a_closure_is_refused():
    calls = 0

    def count_globally():
        global CALLS
        CALLS += 1

    def count_in_closure():
        nonlocal calls
        calls += 1

    for count, name in [(count_globally, "CALLS"), (count_in_closure, "calls")]:
        with pytest.raises(CaptureError, match=f"sets {name},"):
            to_static(lambda x, count: (count(), x)[1])(X, count)
    assert CALLS == calls == 0


def test_a_list_that_is_only_appended_to_gets_each_calls_items(tmp_path):
    model = to_static(model_of("['old']", "s.append({'hidden': x + 1, 'shape': x.shape}); s.append(0)"))
    x = to_tensor([1.0], stop_gradient=False)
    model(x)
    program = model.forward.main_program
    model(x * 2)
    assert model.forward.main_program is program
    old, first, zero, second, _ = model.s
    assert (old, zero, first["shape"], first["hidden"].item(), second["hidden"].item()) == (
        "old",
        0,
        [1],
        2,
        3,
    )
    second["hidden"].backward()
    assert x.grad.item() == 2
    jit.save(model, tmp_path / "model", [X])
    assert len(model.s) == 5
    model.s = []
    model(x)
    assert len(model.s) == 2


@pytest.mark.parametrize(
    ("held", "body"),
    [
        ("{}", "if 1 not in s: s[1] = np.ones(1, 'f4')\n    x = x * s[1]"),
        ("{}", "if 1 not in s: s[1] = trainref.ones([1]) * 1\n    x = x * s[1]"),
        ("functools.cache(lambda n: trainref.ones([n]) * 1)", "x = x * s(len(x))"),
        ("None", "if s is None: self.s = trainref.ones([1])\n    x = x * self.s"),
        ("{}", "if not s: s[1] = len(pathlib.Path(__file__).read_text())"),
        ("NS(rows=0)", "s.rows = len(x)"),
        ("pathlib.Path('a') / 'b'", "x = x * len(str(s)) / 3 * len(s.name)"),
        ("threading.Lock()", "with s: x = x * math.sqrt(1) + 0 * np.finfo(x.dtype).eps"),
        ("re.compile('a')", "x = x * len(s.findall('a')) * json.loads('1')"),
        ("nn.LayerList([nn.ReLU()] * 2)", "for a, b in itertools.pairwise(s): x = a(b(x))"),
        ("{}", "x = x * s.setdefault('a', 1)"),
        ("set()", "if 'a' not in s: s.add('a')"),
        ("type('Lazy', (), {'a': functools.cached_property(lambda self: 1)})()", "x = x * s.a"),
        ("NS(busy=False)", "s.busy = True; x = x * s.busy; s.busy = False"),
        ("NS(parts=None)", "s.parts = []; s.parts.append(x); x = s.parts.pop(); s.parts = None"),
        ("[]", "s.append(x); x = s[0]; s.clear()"),
        (
            "None",
            "np.random.default_rng(0).normal(); np.random.RandomState(0).randn(); random.Random(0).random()",
        ),
        (
            "None",
            "logging.getLogger('a').warning('%s', x); print(x, flush=True); re.match('new pattern', 'a')",
        ),
        ("None", "with warnings.catch_warnings(record=True): warnings.warn('a')"),
        ("None", "import colorsys; gc.collect(); x = nn.ReLU()(x)"),
    ],
)
def test_caches_logs_and_passing_changes_settle_on_one_program(held, body):
    model = to_static(model_of(held, body))
    assert [model(X).item(), model(X).item()] == [2, 2]
    program = model.forward.main_program
    assert model(X).item() == 2
    assert model.forward.main_program is program
    assert model(to_tensor([[1.0]])).item() == 2


def test_a_py_layer_counts_and_draws_once_a_call():
    class Noise(PyLayer):
        calls = 0

        @staticmethod
        def forward(ctx, x, generator):
            Noise.calls += 1
            return x + generator.normal() + 0 * time.time()

    def outcome(wrap):
        Noise.calls, generator = 0, np.random.default_rng(0)
        function = wrap(lambda x: Noise.apply(x, generator))
        results = [(function(X).item(), getattr(function, "main_program", None)) for _ in range(3)]
        assert len({program for _, program in results}) == 1
        return [value for value, _ in results], Noise.calls

    assert outcome(to_static) == outcome(lambda function: function)


def test_a_signal_handlers_change_during_a_capture_stays():
    state = NS(stop=False)
    outer = signal.signal(signal.SIGUSR1, lambda *_: setattr(state, "stop", True))
    try:
        to_static(lambda x: (signal.raise_signal(signal.SIGUSR1), x)[1])(X)
    finally:
        signal.signal(signal.SIGUSR1, outer)
    assert state.stop


def test_a_debugger_and_a_profiler_go_on_through_a_capture():
    config, lines, outer = {"beta": 1.0}, [], sys.gettrace()

    def scaled(x):
        return x * config["beta"]

    def debugger(frame, event, argument):
        lines.extend([event] if frame.f_code is scaled.__code__ else [])
        return debugger

    function = to_static(scaled)
    with cProfile.Profile():
        sys.settrace(debugger)
        try:
            function(X)
            assert sys.gettrace() is debugger
        finally:
            sys.settrace(outer)
    assert lines == ["call", "line", "return"]
    config["beta"] = 5.0
    assert function(X).item() == 5


def test_a_capture_that_a_debugger_took_over_is_not_used_again():
    config = {"beta": 1.0}
    function = to_static(lambda x: (sys.settrace(None), x * config["beta"])[1])
    function(X)
    config["beta"] = 5.0
    assert function(X).item() == 5


def test_another_thread_may_run_the_same_code_during_a_capture():
    pause, resume = threading.Lock(), threading.Lock()
    configs = [{"beta": 1.0}, {"beta": 1.0}]

    def scaled(x, depth):
        if depth == 1:  # the other thread has a turn
            pause.release()
            resume.acquire()
        x = x * configs[depth]["beta"]
        return scaled(x, 0) if depth else x

    def other():
        for _ in range(2):
            pause.acquire()
            scaled(X, 0)
            resume.release()

    pause.acquire(), resume.acquire()
    function, thread = to_static(scaled), threading.Thread(target=other, daemon=True)
    thread.start()
    assert function(X, 1).item() == 1
    configs[1]["beta"] = 5.0
    assert function(X, 1).item() == 5
    thread.join()


def test_an_object_that_poses_as_a_dict_gives_eagers_result():
    config = collections.OrderedDict(beta=1.0)
    proxy = weakref.proxy(config)
    function = to_static(lambda x: x * proxy["beta"])
    assert function(X).item() == 1
    config["beta"] = 5.0
    assert function(X).item() == 5


def unnamed(function):
    return lambda *args: function(*args)


class Plain(nn.Layer):
    def __init__(self):
        super().__init__()
        self.scale, self.head = 1.0, nn.ReLU()

    def forward(self, x):
        return self.head(x) * self.scale


class Decorated(Plain):
    @to_static
    def forward(self, x):
        return super().forward(x)


class DecoratedTwice(Decorated):
    @to_static
    def forward(self, x):
        return Decorated.forward(self, x) * 0 + super().forward(x)


class Wrapped(Plain):
    forward = unnamed(Plain.forward)


class Slotted(Plain):
    __slots__ = ("scale",)


def with_captured_forward():
    model = Plain()
    model.forward = to_static(model.forward)
    return model


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("make", [Plain, Decorated, DecoratedTwice, Wrapped, Slotted, with_captured_forward])
def test_a_copy_computes_with_itself(make, is_wrapped, copier):
    first = to_static(make()) if is_wrapped else make()
    first(X)
    second = copier(first)
    assert second(X).item() == 1
    second.scale, second.head = 10.0, nn.Sequential(nn.Dropout(1.0))
    assert (second(X).item(), second.eval()(X).item(), first(X).item()) == (0, 10, 1)
    first.scale = 3.0
    assert (second.forward(X).item(), first(X).item()) == (10, 3)
    assert type(second.forward) is type(first.forward)


def test_a_copy_of_a_loaded_layer_computes_with_itself(tmp_path):
    jit.save(nn.Linear(1, 1), tmp_path / "model", [X])
    first = jit.load(tmp_path / "model")
    before = first(X).item()
    second = copy.copy(first)
    second.bias = nn.Parameter([5.0])
    assert (second(X).item(), first(X).item()) == (pytest.approx(before + 5), before)
