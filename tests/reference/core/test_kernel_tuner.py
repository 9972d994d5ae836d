"""Autotune's kernel section tries each variant within its range, keeps the fastest, and changes no bit."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest

import trainref
from trainref import autotune, nn
from trainref.device import current_device
from trainref.optimizer import AdamW


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    monkeypatch.setattr(autotune, "_settings", {})


def train(steps, size=70_000):
    random = np.random.default_rng(0)
    parameter = nn.Parameter(random.random(size, np.float32))
    optimizer = AdamW(0.1, parameters=[parameter])
    variants = []
    for _ in range(steps):
        parameter.grad = trainref.to_tensor(random.random(size, np.float32))
        optimizer.step()
        variants.append(optimizer.kernel_variant)
    return variants, parameter.numpy().tobytes(), optimizer


def test_tuning_changes_no_bit():
    all_variants = current_device().kernels.adam_variants
    plain_variants, plain_bits, _ = train(12)
    autotune.set_config({"kernel": {"enable": True}})
    variants, bits, optimizer = train(12)
    assert set(plain_variants) == {all_variants[0]}
    assert set(variants[:10]) == set(all_variants)
    assert bits == plain_bits
    assert copy.deepcopy(optimizer).state_dict().keys() == optimizer.state_dict().keys()


@pytest.mark.parametrize("fastest", range(4))
def test_the_fastest_is_kept_though_its_first_call_was_slow(monkeypatch, fastest):
    names = list(current_device().kernels.adam_variants)
    seconds = iter([100] * len(names) + [1 if name == names[fastest] else 2 for name in names])

    @contextmanager
    def timed(device):
        taken = next(seconds)
        yield lambda: taken

    monkeypatch.setattr(type(current_device()), "timed", timed)
    autotune.set_config({"kernel": {"enable": True, "tuning_range": [3, 2 + 2 * len(names)]}})
    assert train(5 + 2 * len(names), size=5)[0] == [names[0]] * 2 + names * 2 + [names[fastest]] * 3
