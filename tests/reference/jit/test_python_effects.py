"""What captured code does to Python's state happens at each call, or is refused by name and taken back."""

# ruff: noqa: F401 - the cases are source text, which uses these modules
import collections
import copy
import cProfile
import functools
import gc
import itertools
import logging
import pickle
import random
import re
import signal
import sys
import time
import types
import warnings

import numpy as np
import pytest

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


@pytest.mark.parametrize(
    ("held", "body", "words"),
    [
        ("np.random.default_rng(0)", "s.normal()", "draws from Model.s,"),
        ("np.random.RandomState(0)", "s.randn()", "draws from Model.s,"),
        ("{'rng': random.Random(0)}", "s['rng'].gauss(0, 1)", "draws from Model.s['rng'],"),
        ("[random.Random(0)]", "[each.random() for each in s]", "draws from Model.s[0],"),
        ("NS(rng=np.random.default_rng(0))", "s.rng.shuffle([1, 2, 3])", "draws from Model.s.rng,"),
        ("NS(calls=0)", "s.calls += 1", "sets Model.s.calls,"),
        ("NS(calls=0)", "setattr(s, 'calls', 1)", "sets Model.s.calls,"),
        ("NS(calls=0)", "object.__setattr__(s, 'calls', 1)", "sets Model.s.calls,"),
        ("NS(calls=0)", "del s.calls", "sets Model.s.calls,"),
        ("[NS(calls=0)]", "max(s, key=id).calls = 1", ".calls,"),
        ("{'calls': 0}", "s['calls'] += 1", "sets Model.s['calls'],"),
        ("{'calls': 0}", "s.update(calls=1)", "sets Model.s,"),
        ("{}", "s['last'] = x + 1", "sets Model.s['last'],"),
        ("[0]", "s[0] += 1", "sets Model.s,"),
        ("[1, 2]", "s.pop()", "sets Model.s,"),
        ("[]", "s.append(1); x = x * len(s)", "sets Model.s,"),
        ("[]", "x = x * len(s); s.append(1)", "sets Model.s,"),
        ("[]", "s.append(np.ones(1))", "appends a ndarray to Model.s,"),
        ("collections.deque()", "s.append(1)", "sets Model.s,"),
        ("np.zeros(2)", "s += 1", "sets Model.s,"),
        ("np.zeros(2)", "s[1] += 1", "sets Model.s"),
        ("np.zeros(2)", "s[1:].fill(1)", "sets Model.s["),
        ("iter([1, 2])", "next(s)", "uses Model.s,"),
        ("iter([1, 2])", "x = x * sum(s)", "uses Model.s,"),
        ("None", "np.random.default_rng().normal()", "uses default_rng() without a seed"),
        ("None", "random.Random().random()", "uses Random() without a seed"),
        ("None", "time.time()", "uses time.time()"),
        ("None", "open(__file__).close()", "uses open()"),
    ],
)
def test_a_change_is_refused_by_name_and_taken_back(held, body, words, tmp_path):
    model = model_of(held, body)
    before = pickle.dumps(model.s)
    with pytest.raises(CaptureError, match=re.escape(words)):
        to_static(model)(X)
    assert pickle.dumps(model.s) == before
    if "appends" not in words:
        with pytest.raises(CaptureError, match=re.escape(words)):
            jit.save(model, tmp_path / "model", [X])


@pytest.mark.parametrize("held", ["itertools.count()", "(each for each in range(9))"])
def test_an_iterator_is_refused_before_it_moves_even_if_the_code_catches_that(held):
    model = to_static(model_of(held, "try: next(s)\n    except RuntimeError: pass"))
    with pytest.raises(CaptureError, match=r"uses Model\.s,"):
        model(X)
    assert next(model.s) == 0


CALLS = 0


def test_a_counter_in_a_global_a_closure_or_a_class():
    calls = 0

    def count_globally():
        global CALLS
        CALLS += 1

    def count_in_closure():
        nonlocal calls
        calls += 1

    class Counter:
        calls = 0

        @classmethod
        def count(cls):
            cls.calls += 1

    for count, name in [(count_globally, "CALLS"), (count_in_closure, "calls"), (Counter.count, ".calls")]:
        with pytest.raises(CaptureError, match=f"sets \\w*{name},"):
            to_static(lambda x, count: (count(), x)[1])(X, count)
    assert CALLS == calls == Counter.calls == 0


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
