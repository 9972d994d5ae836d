"""A captured layer computes with the Python values that eager mode would, wherever they are kept."""

# ruff: noqa: F401 - the cases are source text, which uses these modules
import argparse
import array
import collections
import configparser
import contextvars
import copy
import dataclasses
import enum
import functools
import logging
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
import trainref.nn.functional as F
from trainref import nn, to_tensor
from trainref.jit import CaptureError, to_static

NS = types.SimpleNamespace


@dataclasses.dataclass
class Config:
    beta: float = 1.0

    @property
    def doubled(self):
        return 2 * self.beta

    def get(self):
        return self.beta


@dataclasses.dataclass(slots=True)
class Slotted:
    beta: float = 1.0


class AttrDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Lowering(dict):
    def __getitem__(self, key):
        return super().__getitem__(key.lower())


class Proxy:
    def __init__(self, **items):
        self.items = items

    def __getattr__(self, name):
        return self.items[name]


class Intercepting(Config):
    def __getattribute__(self, name):
        return super().__getattribute__(name)


class Inheriting(Config):
    def get(self):
        return super().get()


class Kind(enum.Enum):
    SMALL, LARGE = 1.0, 5.0


def beta_of(config, key="beta"):
    return config[key]


def matched(config):
    match config:
        case Config(beta=found):
            return found


def parser():
    made = configparser.ConfigParser()
    made.read_dict({"loss": {"beta": "1"}})
    return made


def local():
    made = threading.local()
    made.beta = 1.0
    return made


def closed():
    beta = 1.0

    def change():
        nonlocal beta
        beta = 5.0

    return NS(get=lambda: sum([beta for _ in range(1)]), change=change)


def cached():
    return functools.cache(lambda: Config()), functools.lru_cache(8)(lambda name: {"beta": 1.0})


def module():
    made = types.ModuleType("settings")
    exec(
        "BETA = 1.0\ndef get():\n    return BETA\ndef default(beta=1.0, *, by=1):\n    return beta * by",
        vars(made),
    )
    return made


def cls():
    class Base:
        beta = 1.0

        @classmethod
        def get(cls):
            return cls.beta

    return type("Derived", (Base,), {})()


# What the layer holds as `s`, how it reads a number from that, and a change that alters the number.
CASES = [
    ("{'beta': 1.0}", "s['beta']", "s['beta'] = 5.0"),
    ("{}", "s.get('beta', 1.0)", "s['beta'] = 5.0"),
    ("{'a': {'b': [1.0]}}", "s['a']['b'][-1]", "s['a']['b'].append(5.0)"),
    ("{'a': 1.0}", "sum(s.values())", "s['b'] = 4.0"),
    ("{'a': 1.0}", "sum(v for _, v in s.items())", "s['a'] = 4.0"),
    ("{'a': 1.0}", "1 + ('b' in s)", "s['b'] = 4.0"),
    ("{'beta': 1.0}", "beta_of(s)", "s['beta'] = 5.0"),
    ("{'beta': 1.0}", "beta_of(config=s)", "s['beta'] = 5.0"),
    ("{'beta': 1.0}", "Config(**s).beta", "s['beta'] = 5.0"),
    ("{'beta': 1.0}", "(lambda beta: beta)(**s)", "s['beta'] = 5.0"),
    ("{'beta': 1.0}", "(lambda *given: dict(*given))(s)['beta']", "s['beta'] = 5.0"),
    ("{'beta': 1.0}", "{**s}['beta']", "s['beta'] = 5.0"),
    ("{'beta': 1.0}", "copy.deepcopy(s)['beta']", "s['beta'] = 5.0"),
    ("{'beta': 1.0}", "(s or {})['beta']", "s['beta'] = 5.0"),
    ("{'beta': 1.0}", "functools.partial(beta_of, s)()", "s['beta'] = 5.0"),
    ("{'beta': 1}", "s['beta'] / 2 + isinstance(s['beta'], bool)", "s['beta'] = True"),
    ("{'beta': 0.0}", "np.copysign(1, s['beta'])", "s['beta'] = -0.0"),
    ("{Kind.SMALL: 1.0}", "s[Kind.SMALL]", "s[Kind.SMALL] = 5.0"),
    ("{(0, 1): 1.0}", "s[0, len('a')]", "s[0, 1] = 5.0"),
    ("collections.defaultdict(float)", "s['beta']", "s['beta'] = 5.0"),
    ("collections.Counter()", "s['beta']", "s['beta'] += 5"),
    ("collections.OrderedDict(a=1.0, b=5.0)", "next(iter(s.values()))", "s.move_to_end('a')"),
    ("collections.ChainMap({}, {'beta': 1.0})", "s['beta']", "s['beta'] = 5.0"),
    ("collections.UserDict(beta=1.0)", "s['beta']", "s['beta'] = 5.0"),
    ("(d := {'beta': 1.0}), types.MappingProxyType(d)", "s[1]['beta']", "s[0]['beta'] = 5.0"),
    ("(d := {'beta': 1.0}), d.values()", "sum(s[1])", "s[0]['beta'] = 5.0"),
    ("(d := {'beta': 1.0}), d.get", "s[1]('beta')", "s[0]['beta'] = 5.0"),
    ("AttrDict(beta=1.0)", "s.beta", "s.beta = 5.0"),
    ("OwnDict(beta=1.0)", "s.beta", "s['beta'] = 5.0"),
    ("Lowering(beta=1.0)", "s['BETA']", "s['beta'] = 5.0"),
    ("Proxy(beta=1.0)", "s.beta", "s.items['beta'] = 5.0"),
    ("Intercepting()", "s.beta", "s.beta = 5.0"),
    ("Inheriting()", "s.get()", "s.beta = 5.0"),
    ("parser()", "s.getfloat('loss', 'beta')", "s['loss']['beta'] = '5'"),
    ("[1.0]", "s[0]", "s[0] = 5.0"),
    ("[1.0]", "len(s)", "s.append(5.0)"),
    ("[]", "5 if s else 1", "s.append(5.0)"),
    ("[1.0, 2.0]", "sum(s[1:])", "s.reverse()"),
    ("[1.0, 2.0]", "[*s][0]", "s.sort(reverse=True)"),
    ("[[1.0]]", "to_tensor(s).sum()", "s[0][0] = 5.0"),
    ("[Config()]", "sum([each.beta for each in s])", "s[0].beta = 5.0"),
    ("[Config()]", "max(s, key=id).beta", "s[0].beta = 5.0"),
    ("[Config()]", "max(s, key=id).doubled", "s[0].beta = 5.0"),
    ("[Config()]", "sum(map(Config.get, s))", "s[0].beta = 5.0"),
    ("[NS()]", "getattr(max(s, key=id), 'beta', 1.0)", "s[0].beta = 5.0"),
    ("[Config()]", "vars(max(s, key=id))['beta']", "s[0].beta = 5.0"),
    ("[to_tensor(1.0)]", "s[0]", "s[0] = to_tensor(5.0)"),
    ("[to_tensor([1.0])]", "s[0].shape[0]", "s[0].array = trainref.ones([2]).array"),
    ("([1.0],)", "s[0][0]", "s[0][0] = 5.0"),
    ("collections.deque([1.0], 1)", "s[0]", "s.append(5.0)"),
    ("{'a'}", "1 + ('b' in s)", "s.add('b')"),
    ("{1.0}", "sum(s)", "s.add(4.0)"),
    ("argparse.Namespace(beta=1.0)", "s.beta", "s.beta = 5.0"),
    ("argparse.Namespace(beta=1.0)", "vars(s)['beta']", "s.beta = 5.0"),
    ("argparse.Namespace()", "getattr(s, 'beta', 1.0)", "s.beta = 5.0"),
    ("argparse.Namespace()", "1 + hasattr(s, 'beta')", "s.beta = 5.0"),
    ("NS(beta1=1.0)", "getattr(s, f'beta{len([0])}')", "s.beta1 = 5.0"),
    ("NS(beta=1.0)", "getattr(s, 'BETA'.lower())", "s.beta = 5.0"),
    ("NS(beta=1.0)", "len(repr(s))", "s.beta = 1.25"),
    ("NS(a=NS(b=Config()))", "s.a.b.beta", "s.a.b.beta = 5.0"),
    ("NS(a=NS(b=Config()))", "s.a.b.beta", "s.a = NS(b=Config(5.0))"),
    ("Proxy(a=Config())", "s.a.beta", "s.a.beta = 5.0"),
    ("Config(Config())", "operator.attrgetter('beta.beta')(s)", "s.beta.beta = 5.0"),
    ("Config(Config())", "functools.reduce(getattr, ['beta', 'beta'], s)", "s.beta.beta = 5.0"),
    ("Config()", "s.doubled", "s.beta = 5.0"),
    ("Config()", "s.get()", "s.beta = 5.0"),
    ("Config()", "s.get()", "s.get = lambda: 5.0"),
    ("Config()", "s.beta", "s.__dict__ = {'beta': 5.0}"),
    ("Config()", "dataclasses.asdict(s)['beta']", "s.beta = 5.0"),
    ("Config()", "dataclasses.replace(s).beta", "s.beta = 5.0"),
    ("Config()", "copy.copy(s).beta", "s.beta = 5.0"),
    ("Config()", "matched(s)", "s.beta = 5.0"),
    ("Config()", "1 + (s == Config())", "s.beta = 5.0"),
    ("Config()", "float('{0.beta}'.format(s))", "s.beta = 5.0"),
    ("Config()", "eval('s.beta')", "s.beta = 5.0"),
    ("Config(Kind.SMALL)", "s.beta.value", "s.beta = Kind.LARGE"),
    ("Config(np.float32(1))", "s.beta", "s.beta = np.float32(5)"),
    ("Config(trainref.tanh)", "s.beta(to_tensor(1.0))", "s.beta = trainref.exp"),
    ("Slotted()", "s.beta", "s.beta = 5.0"),
    ("(c := Config()), weakref.ref(c)", "s[1]().beta", "s[0].beta = 5.0"),
    ("(c := Config()), weakref.proxy(c)", "s[1].doubled", "s[0].beta = 5.0"),
    ("(c := Config()), functools.partial(Config.get, c)", "s[1]()", "s[0].beta = 5.0"),
    ("np.ones(2, 'f4')", "to_tensor(s).sum()", "s[1] = 5"),
    ("np.ones(2, 'f4')", "(trainref.ones([2]) * s).sum()", "s *= 5"),
    ("np.ones(2, 'f4')", "s[1]", "s[1] = 5"),
    ("np.ones((2, 2), 'f4')", "s[1:, 0].sum()", "s[1, 0] = 5"),
    ("np.ones((2, 2), 'f4')", "s.T[0, 1]", "s[1, 0] = 5"),
    ("np.ones(2, 'f4')", "s[[1]].mean()", "s[1] = 5"),
    ("np.ones((1, 2), 'f4')", "s.shape[0]", "s.resize((2, 1), refcheck=False)"),
    ("np.array(1.0)", "float(s)", "s[...] = 5"),
    ("np.array([Config()])", "s[0].beta", "s[0].beta = 5.0"),
    ("array.array('f', [1])", "s[0]", "s[0] = 5"),
    ("np.ma.array([1.0, 2.0])", "s.sum()", "s[0] = np.ma.masked"),
    ("np.poly1d([1.0, 0])", "s(1)", "s.coeffs[0] = 5"),
    ("np.ones(1, [('a', 'f4')])[0]", "s['a']", "s['a'] = 5"),
    ("{'beta': 1.0}", "locals()['s']['beta']", "s['beta'] = 5.0"),
    ("Config()", "1 + isinstance(s, Inheriting)", "s.__class__ = Inheriting"),
    ("threading.Lock()", "1 + s.locked()", "s.acquire()"),
    ("logging.Logger('a')", "1 + s.isEnabledFor(10)", "s.disabled = True"),
    ("nn.Parameter([1.0])", "len(s.name)", "s.name += 'x'"),
    ("None", "abs(-1)", "abs = lambda _: 5"),
    ("(d := [1.0]), (f := functools.cache(lambda: d[0])), f()", "s[1]()", "d[0] = 5.0; f.cache_clear()"),
    ("cls()", "s.beta", "type(s).__base__.beta = 5.0"),
    ("cls()", "s.beta", "s.beta = 5.0"),
    ("cls()", "type(s).beta", "type(s).beta = 5.0"),
    ("cls()", "s.__class__.beta", "type(s).beta = 5.0"),
    ("cls()", "s.get()", "type(s).beta = 5.0"),
    ("cls()", "s.get()", "type(s).get = lambda self: 5.0"),
    ("module()", "s.BETA", "s.BETA = 5.0"),
    ("module()", "s.get()", "s.BETA = 5.0"),
    ("module()", "trainref.no_grad()(s.get)()", "s.BETA = 5.0"),
    ("module()", "s.get()", "s.get.__code__ = (lambda: 5.0).__code__"),
    ("module()", "s.default()", "s.default.__defaults__ = (5.0,)"),
    ("module()", "s.default()", "s.default.__kwdefaults__['by'] = 5"),
    ("(d := {'beta': 1.0}), lambda given=d: given['beta']", "s[1]()", "s[0]['beta'] = 5.0"),
    ("closed()", "s.get()", "s.change()"),
    ("cached()", "s[0]().beta", "s[0]().beta = 5.0"),
    ("cached()", "s[1]('a')['beta']", "s[1]('a')['beta'] = 5.0"),
    ("local()", "s.beta", "s.beta = 5.0"),
    ("threading.Event()", "1 + s.is_set()", "s.set()"),
    ("contextvars.ContextVar('beta', default=1.0)", "s.get()", "s.set(5.0)"),
    ("trainref.optimizer.lr.StepDecay(1.0, 1)", "s()", "s.step()"),
    ("nn.Linear(1, 1)", "len(s.parameters())", "s.extra = nn.Linear(1, 1)"),
    ("nn.LayerList([nn.Tanh()])", "sum(each(to_tensor(1.0)) for each in s)", "s.append(nn.Tanh())"),
    ("[nn.Dropout(1.0)]", "s[0](to_tensor(1.0))", "s[0].eval()"),
    ("nn.Tanh()", "s(to_tensor(1.0))", "s.forward = F.relu"),
]


def scope_of(held, read):
    scope = dict(globals())
    exec(
        f"class Model(nn.Layer):\n  def forward(self, x):\n    s = self.s\n    return x * ({read})\n"
        f"model = Model()\nmodel.s = s = ({held})",
        scope,
    )
    return scope


@pytest.mark.parametrize(("held", "read", "change"), CASES)
def test_a_change_takes_effect_and_nothing_else_captures_again(held, read, change):
    scope, x = scope_of(held, read), trainref.ones([])
    model, eager = to_static(scope["model"]), functools.partial(scope["Model"].forward, scope["model"], x)
    results = []
    for step in ("", change):
        exec(step, scope)
        results += [model(x).item(), model(x).item()]
        program = model.forward.main_program
        assert results[-2:] == [model(x).item()] * 2 == [eager().item()] * 2
        assert model.forward.main_program is program
    assert results[0] != results[-1]


@pytest.mark.parametrize(
    ("held", "read", "change"),
    [
        (
            "{'beta': 1.0, 'step': 0}",
            "s['beta'] + s.get('gamma', 0) + ('x' in s)",
            "s['step'] += 1; s['new'] = 1",
        ),
        ("{'beta': 1.0, 'step': 0}", "beta_of(s) + beta_of(key='beta', config=s)", "s['step'] += 1"),
        ("{'beta': 1.0}", "s['beta']", "s['beta'] = float('1')"),
        ("NS(beta=1.0, step=0)", "s.beta", "s.step += 1; model.step = 1"),
        ("Config({'beta': 1.0})", "s.get()['beta']", "s.beta['step'] = 1"),
        ("Proxy(beta=1.0)", "s.beta", "s.items['step'] = 1"),
        ("AttrDict(beta=1.0)", "s.beta", "s.step = 1"),
        (
            "NS(a0=1.0, step=0)",
            "sum([getattr(s, f'a{i}') + getattr(s, 'a' + str(i)) for i in [0]])",
            "s.step += 1",
        ),
        ("[1.0, 2.0]", "s[0] + len(s)", "s[1] = 5.0"),
        ("np.ones((4, 2))", "len(s) + s.shape[1] + s[0, 0] + s[: x.ndim + 1].sum()", "s[1:] = 5"),
        ("nn.Linear(1, 1)", "len(s.parameters())", "s.step = 1"),
        ("[Config()]", "sum([each.beta for each in s])", "s[0].step = 1"),
    ],
)
def test_a_value_that_is_not_read_leads_to_no_capture(held, read, change):
    scope = scope_of(held, read)
    model = to_static(scope["model"])
    model(trainref.ones([]))
    program = model.forward.main_program
    exec(change, scope)
    model(trainref.ones([]))
    assert model.forward.main_program is program


def test_the_check_does_not_grow_with_what_is_not_read():
    def calls_made(size):
        scope = scope_of(
            f"{{'beta': 1.0, 'rows': [Config() for _ in range({size})]}}", "s['beta'] * len(s['rows'])"
        )
        model, x, events = to_static(scope["model"]), trainref.ones([]), []
        model(x)
        sys.setprofile(lambda *event: events.append(None))
        model(x)
        sys.setprofile(None)
        return len(events), len(model.forward._latest._guards._reads)

    assert calls_made(1) == calls_made(1000)


BETA = 1.0


def test_globals_imports_and_the_environment(monkeypatch):
    settings = module()
    monkeypatch.setitem(sys.modules, "settings", settings)
    monkeypatch.setenv("TEST_BETA", "1")

    @to_static
    def function(x):
        from settings import BETA as IMPORTED

        return x * BETA * globals()["BETA"] * IMPORTED * float(os.environ["TEST_BETA"]) * F.relu(x)

    x = trainref.ones([])
    assert function(x).item() == 1
    monkeypatch.setitem(globals(), "BETA", 2.0)
    assert function(x).item() == 4
    settings.BETA = 3.0
    assert function(x).item() == 12
    monkeypatch.setenv("TEST_BETA", "5")
    assert function(x).item() == 60
    monkeypatch.setattr(F, "relu", operator.neg)
    assert function(x).item() == -60


def test_objects_as_arguments():
    function, x = to_static(lambda x, config, names=(): x * config.beta + ("a" in names)), trainref.ones([])
    first, second, names = Config(), Config(), set()
    assert [function(x, each).item() for each in (first, second)] == [1, 1]
    first.beta = 5.0
    assert [function(x, each).item() for each in (first, second)] == [5, 1]
    assert function(x, second, names).item() == 1
    names.add("a")
    assert function(x, second, names).item() == 2
    assert [function(x, AttrDict(beta=beta)).item() for beta in (2, 3)] == [2, 3]
    with pytest.raises(CaptureError, match=r"holds a tensor as Slotted\.beta"):
        function(x, Slotted(x))


def test_code_with_more_names_than_one_byte_counts():
    holder = NS(**{f"a{number}": 0 for number in range(300)})
    scope = {"s": holder}
    exec(
        "def total(x):\n  for _ in 'ab':\n"
        + "".join(f"    x = x + s.{name}\n" for name in vars(holder))
        + "  return x",
        scope,
    )
    function = to_static(scope["total"])
    assert function(trainref.zeros([])).item() == 0
    holder.a299 = 1
    assert function(trainref.zeros([])).item() == 2


# Each wraps a value: how to build that, and ways to get the value back from the expression `{}`.
WRAPPERS = [
    (
        lambda v: {"k": v},
        ["{}['k']", "{}.get('k')", "[*{}.values()][0]", "dict({})['k']", "beta_of({}, 'k')"],
    ),
    (
        lambda v: [v],
        ["{}[0]", "{}[-1:][0]", "next(iter({}))", "[e for e in [{}]][0][0]", "(lambda e: e)(*{})"],
    ),
    (Config, ["{}.beta", "{}.get()", "getattr({}, 'beta')", "vars({})['beta']", "copy.copy({}).beta"]),
    (Slotted, ["{}.beta", "(None or {}).beta", "operator.attrgetter('beta')({})"]),
    (lambda v: Proxy(k=v), ["{}.k", "(lambda **e: e['a'].k)(a={})"]),
    (lambda v: AttrDict(k=v), ["{}.k", "{}['k']"]),
    (lambda v: lambda: v, ["{}()", "functools.partial({})()"]),
]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([(wrap, way) for wrap, ways in WRAPPERS for way in ways]), min_size=1, max_size=4
    )
)
def test_a_change_is_seen_through_any_nesting(path):
    held, read = (leaf := [1.0]), "s"
    for wrap, _ in reversed(path):
        held = wrap(held)
    for _, way in path:
        read = way.format(read)
    model = to_static(scope_of("None", f"{read}[0]")["model"])
    model.s, x = held, trainref.ones([])
    assert [model(x).item(), model(x).item()] == [1, 1]
    leaf[0] = 5.0
    assert model(x).item() == 5
