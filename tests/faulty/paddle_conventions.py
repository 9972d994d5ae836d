"""Backends that claim Paddle's conventions: the reference, with one of them spoiled."""

import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

from faulty.registry import fails
from plain import PlainTrainer
from trainconform.adapters.reference import Loader, State, Trainer
from trainref import nn


@fails("snapshot.paddle-layout", "snapshots in checkpoints/")
class HasItsOwnLayout(PlainTrainer):
    pass


@fails("snapshot.paddle-layout", "keys of a line of records.jsonl")
class RecordsHaveOtherKeys(Trainer):
    def train(self, plan, probe):
        weights = super().train(plan, probe)
        for records in Path(plan.directory).glob("checkpoints/records.jsonl"):
            records.write_text(records.read_text().replace('"iteration"', '"step"'))
        return weights


@fails("trainer.extension-order", "order of calls")
class LowestPriorityFirst(Trainer):
    def train(self, plan, probe):
        flipped = {replace(hook, priority=-hook.priority): hook for hook in plan.hooks}
        fired = probe.fired
        probe.fired = lambda hook, name: fired(flipped[hook], name)
        return super().train(replace(plan, hooks=tuple(flipped)), probe)


@fails("trainer.extension-order", "their names")
class GivesNoSuffix(Trainer):
    def train(self, plan, probe):
        fired = probe.fired
        probe.fired = lambda hook, name: fired(hook, hook.name)
        return super().train(plan, probe)


@fails("state.live-view", "weights after zeroing the state")
class StateIsACopy(State):
    def get_state(self, model):
        return {key: self.tensor(value.numpy()) for key, value in model.state_dict().items()}


@fails("state.live-view", "the model's load_dict")
class LacksAnAlias(State):
    def __init__(self):
        del nn.Layer.load_dict


@fails("state.wrapper-keys", "module.dense0.weight")
class WrapperAddsAPrefix(State):
    def wrap(self, model):
        return nn.Sequential(("module", model))


@fails("loader.paddle-sampler-order", "rank 0's batches in epoch 1")
class NeverAdvancesTheEpoch(Loader):
    def epoch(self, loader, number):
        loader.batch_sampler.set_epoch(0)
        return loader


@fails("autotune.config-file", "the file's effect")
class ReadsOnlyTheKernelSectionOfAFile(Loader):
    def set_config(self, config):
        is_file = isinstance(config, str)
        super().set_config({"kernel": json.loads(Path(config).read_text())["kernel"]} if is_file else config)


@fails("autotune.config-warnings", "expected 2; actual: 1")
class WarnsOfTheFirstFlawOnly(Loader):
    def set_config(self, config):
        with warnings.catch_warnings(record=True) as caught:
            super().set_config(config)
        for warning in caught[:1]:
            warnings.warn(warning.message, stacklevel=1)


@fails("autotune.platform-rule", "win32")
class ForgetsWindows(Loader):
    def build(self, dataset, plan):
        with mock.patch.object(sys, "platform", sys.platform.replace("win32", "linux")):
            return super().build(dataset, plan)
