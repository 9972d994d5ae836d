"""Which modes a state, snapshot or resume clause tries, and what it says of them."""

import sys
from importlib import import_module

import numpy as np
import pytest

from plain import PlainState, PlainTrainer
from plain.model import Traced
from trainconform.backend import Net, StatePart
from trainconform.clauses.state.models import ModelHandle
from trainconform.scenarios.both_modes import Mode
from unusual import having
from verdicts import TESTS, judge_all

CLAUSES = ["state.round-trip", "state.parameter-list", "state.optimizer-round-trip", "resume.optimizer"]


class _EagerState(PlainState):
    capture, outputs = StatePart.capture, StatePart.outputs
    captured_square_gradients = StatePart.captured_square_gradients


class _EagerTrainer(PlainTrainer):
    supports = tuple(name for name in PlainTrainer.supports if name != "graph")


class EagerOnly(having("state", _EagerState)):
    def trainer(self):
        return _EagerTrainer()


class _Doubling(Traced):
    def outputs(self, inputs, training):
        return 2 * super().outputs(inputs, training)


class _WrongGraph(PlainState):
    def capture(self, model):
        return _Doubling(model)


class _ReturnsNothing(PlainState):
    def capture(self, model):
        pass


WrongGraph, ReturnsNothing = having("state", _WrongGraph), having("state", _ReturnsNothing)


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "suite")


def test_an_adapter_with_a_graph_mode_is_tried_in_both():
    for result in judge_all("plain:PlainBackend", *CLAUSES):
        assert result.outcome == "pass"
        assert "modes tried: eager, graph" in result.notes


def test_an_adapter_without_one_is_graded_in_eager_mode_and_the_notes_say_so():
    *results, crossing = judge_all("test_mode_axis:EagerOnly", *CLAUSES, "state.crosses-modes")
    for result in results:
        assert result.outcome == "pass"
        assert "modes tried: eager" in result.notes
        assert any(note.startswith("not tried in graph mode: the adapter") for note in result.notes)
    assert crossing.outcome == "unsupported"


def test_a_violation_in_eager_mode_names_it_and_ends_the_clause():
    (result,) = judge_all("faulty:LeavesOutBiases", "state.round-trip")
    assert (result.scenario, result.notes) == ("eager mode; two dense layers", ["modes tried: eager"])


@pytest.mark.parametrize(
    ("backend", "outcome", "words"),
    [("WrongGraph", "not-run", "see modes.same-results"), ("ReturnsNothing", "error", "capture() must")],
)
def test_a_graph_that_fails_its_control_is_neither_a_pass_nor_a_violation(backend, outcome, words):
    (result,) = judge_all(f"test_mode_axis:{backend}", "state.round-trip")
    assert result.outcome == outcome
    assert result.message.startswith("in graph mode, ") and words in result.message


def calls_a_layer(state, model):
    """Whether a call that is not the first still runs a dense layer's Python."""
    inputs, layers = np.ones((2, 4), np.float32), set()
    state.outputs(model, inputs, True)
    sys.setprofile(lambda frame, *_: layers.add(frame.f_code.co_qualname))
    try:
        state.outputs(model, inputs, True)
    finally:
        sys.setprofile(None)
    return "Linear.forward" in layers


@pytest.mark.parametrize(
    "backend",
    ["reference", *(pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("paddle", "torch"))],
)
def test_a_shipped_adapters_graph_mode_is_a_graph(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # Paddle's adapter moves it, and this puts it back
    adapter = import_module(f"trainconform.adapters.{backend}")
    state = getattr(adapter, f"{backend.title()}Backend")().state()
    in_python = {mode: calls_a_layer(state, ModelHandle(state, Net(), mode).native) for mode in Mode}
    assert in_python == {"eager": True, "graph": False}
