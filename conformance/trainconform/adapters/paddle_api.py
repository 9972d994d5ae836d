"""Adapter parts for any framework with Paddle's names, which Paddle and the reference both have.

`api` is the framework's top module.
"""

from abc import ABC
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from trainconform.backend import (
    Array,
    Arrays,
    Hook,
    LoaderPart,
    LoaderPlan,
    Net,
    Plan,
    Probe,
    Rows,
    Snapshot,
    StatePart,
    Stream,
    TensorPart,
)


def build_model(api: Any, net: Net, dropout: float = 0.0) -> Any:
    layers = []
    for index, (inputs, outputs) in enumerate(pairwise(net.sizes)):
        if index == 1 and net.batch_norm:
            layers.append(("norm", api.nn.BatchNorm1D(inputs)))
        if index > 0:
            layers.append((f"tanh{index}", api.nn.Tanh()))
        if index == 1 and dropout:
            layers.append(("dropout", api.nn.Dropout(dropout)))
        layers.append((f"dense{index}", api.nn.Linear(inputs, outputs)))
    model = api.nn.Sequential(*layers)
    if net.tied:
        model.dense1.weight = model.dense0.weight
    tensors = named_tensors(model)
    for name, value in net.weights().items():
        tensors[name].set_value(value)
    return model


def named_tensors(model: Any) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name, layer in model.named_children():
        if name.startswith("dense"):
            index = name.removeprefix("dense")
            tensors |= {f"w{index}": layer.weight, f"b{index}": layer.bias}
        elif name == "norm":
            tensors |= {"mean": layer._mean, "variance": layer._variance}
    return tensors


def read_model(model: Any) -> Arrays:
    return {name: tensor.numpy() for name, tensor in named_tensors(model).items()}


class Job:
    """A plan's model, optimizer, schedule and loader, and the first half of its training step."""

    def __init__(self, api: Any, plan: Plan, probe: Probe, capture: Callable[[Any], Any]) -> None:
        api.seed(plan.seed)
        self._api, self._probe = api, probe
        self.model = build_model(api, plan.net, plan.dropout)
        self._dropout = api.nn.Sequential(self.model.dropout) if plan.dropout else None
        if plan.graph:
            self.model = capture(self.model)
            self.model(api.to_tensor(plan.example_inputs()))
            self._dropout = capture(self._dropout) if plan.dropout else None
        self.wrapped = self.model
        """What is called and saved. On several ranks it is the data-parallel wrapper."""
        self.schedule: Any = plan.halve_every and api.optimizer.lr.StepDecay(
            plan.learning_rate, plan.halve_every, 0.5
        )
        self.optimizer = api.optimizer.Adam(
            self.schedule or plan.learning_rate, parameters=self.model.parameters()
        )
        self.limit = (plan.epochs, "epoch") if plan.epochs else (plan.steps, "iteration")
        if plan.endless:
            self.loader: Any = (tuple(map(api.to_tensor, batch)) for batch in plan.endless_batches())
        else:
            self.loader = api.io.DataLoader(
                plan.dataset(), batch_size=plan.batch_size, shuffle=plan.shuffle, num_workers=plan.workers
            )

    def backward(self, done: int, batch: Any) -> None:
        ids, inputs, targets = batch
        draws = None if self._dropout is None else self._dropout(self._api.ones([1, 32])).numpy()
        self._probe.update(done, ids.numpy(), self.optimizer.get_lr(), read_model(self.model), draws)
        self._api.nn.functional.mse_loss(self.wrapped(inputs), targets).backward()


def list_snapshots(directory: Path) -> list[Snapshot]:
    paths = {path: path.stem.rpartition("_")[2] for path in directory.glob("checkpoints/snapshot_iter_*.pdz")}
    return [Snapshot(int(step), path) for path, step in paths.items() if step.isdecimal()]


def snapshot_weights(api: Any, snapshot: Snapshot) -> Arrays:
    model = build_model(api, Net(seed=1))
    model.set_state_dict(api.load(str(snapshot.path))["main_params"])
    return read_model(model)


class Reporting:
    """A trainer's extension that tells the probe when it fires, and under which name."""

    def __init__(self, hook: Hook, probe: Probe) -> None:
        self._hook, self._probe = hook, probe

    def __call__(self, trainer: Any) -> None:
        (name,) = (name for name in trainer.extensions if trainer.get_extension(name) is self)
        self._probe.fired(self._hook, name)


class Cleaning:
    """A trainer's extension with an error hook and a finalizer."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def __call__(self, trainer: Any) -> None:
        """It has nothing to do after a step."""

    def on_error(self, trainer: Any, exc: BaseException, tb: object) -> None:
        self._probe.on_error()

    def finalize(self, trainer: Any) -> None:
        self._probe.on_finalize()


def add_hooks(trainer: Any, hooks: Sequence[Hook], cleanup: bool, probe: Probe) -> None:
    for hook in hooks:
        trigger = (hook.period, hook.unit)
        trainer.extend(Reporting(hook, probe), name=hook.name, trigger=trigger, priority=hook.priority)
    if cleanup:
        trainer.extend(Cleaning(probe), name="cleanup")


class State(StatePart):
    api: Any

    def build(self, net: Net) -> Any:
        return build_model(self.api, net)

    def read(self, model: Any) -> Arrays:
        return read_model(model)

    def get_state(self, model: Any) -> Any:
        return model.state_dict()

    def set_state(self, model: Any, state: Mapping[str, Any]) -> object:
        return model.set_state_dict(state)

    def tensor(self, array: Array) -> Any:
        return self.api.to_tensor(array)

    def array(self, tensor: Any) -> Any:
        return tensor.numpy()

    def overwrite(self, tensor: Any, array: Array) -> None:
        tensor.value().get_tensor().set(array, self.place_of(tensor))

    def place_of(self, tensor: Any) -> Any:
        return tensor.place

    def save(self, state: Any, path: str) -> None:
        self.api.save(state, path)

    def load(self, path: str) -> Any:
        return self.api.load(path)

    def optimizer(self, model: Any, learning_rate: float) -> Any:
        return self.api.optimizer.Adam(learning_rate, parameters=model.parameters())

    def joint_optimizer(self, models: Mapping[str, Any], learning_rate: float) -> Any:
        parameters = [each for model in models.values() for each in model.parameters()]
        return self.api.optimizer.Adam(learning_rate, parameters=parameters)

    def step(self, model: Any, optimizer: Any, inputs: Array, targets: Array) -> None:
        self.api.nn.functional.mse_loss(model(self.tensor(inputs)), self.tensor(targets)).backward()
        optimizer.step()
        optimizer.clear_grad()

    def get_optimizer_state(self, optimizer: Any) -> Any:
        return optimizer.state_dict()

    def set_optimizer_state(self, optimizer: Any, state: Any) -> object:
        return optimizer.set_state_dict(state)

    def outputs(self, model: Any, inputs: Array, training: bool) -> Any:
        if not training:
            model.eval()
        outputs = model(self.tensor(inputs))
        model.train()
        return outputs.numpy()

    def wrap(self, model: Any) -> Any:
        self.api.distributed.init_parallel_env()
        return self.api.DataParallel(model)

    def parameter(self, array: Array) -> Any:
        parameter = self.api.nn.Layer().create_parameter(list(array.shape), dtype=array.dtype.name)
        parameter.set_value(array)
        return parameter

    def parameter_list(self, parameters: Sequence[Any]) -> Any:
        return self.api.nn.ParameterList(parameters)

    def square_gradients(self, parameter_list: Any) -> list[Array]:
        return gradients_of(self.squares(parameter_list))

    def captured_square_gradients(self, parameter_list: Any) -> list[Array]:
        return gradients_of(self.capture(self.squares(parameter_list)))

    def squares(self, parameter_list: Any) -> Any:
        class Squares(self.api.nn.Layer):  # type: ignore[name-defined, misc]
            def forward(self) -> Any:
                total = 0
                for entry in self.entries:
                    total = total + (entry * entry).sum()
                return total

        squares = Squares()
        squares.entries = parameter_list
        return squares


def gradients_of(layer: Any) -> list[Array]:
    layer().backward()
    return [entry.grad.numpy() for entry in layer.parameters() if entry.grad is not None]


class Tensors(TensorPart, ABC):
    def fill(self, tensor: Any, value: bool | int | float) -> None:
        tensor.fill_(value)

    def view(self, tensor: Any, index: tuple[slice, ...]) -> Any:
        return tensor[index]


class Loader(LoaderPart):
    api: Any
    supports = ("workers", "shuffle", "drop_last", "ranks", "batches")

    def build(self, dataset: Rows, plan: LoaderPlan) -> Any:
        self.api.seed(plan.seed)
        io = self.api.io
        batching = {"batch_size": plan.batch_size, "shuffle": plan.shuffle, "drop_last": plan.drop_last}
        if plan.ranks is not None:
            sampler = io.DistributedBatchSampler(dataset, num_replicas=plan.ranks, rank=plan.rank, **batching)
            return io.DataLoader(dataset, batch_sampler=sampler, num_workers=plan.workers)
        if plan.batches is not None:
            sampler = [list(batch) for batch in plan.batches]
            return io.DataLoader(dataset, batch_sampler=sampler, num_workers=plan.workers)
        return io.DataLoader(dataset, num_workers=plan.workers, **batching)

    def build_stream(self, stream: Stream, plan: LoaderPlan) -> Any:
        class Wrapped(self.api.io.IterableDataset):  # type: ignore[name-defined, misc]
            # The reference's declaration. Paddle has none, and does not look.
            shards_itself = stream.shards_itself

            def __iter__(self) -> Iterator[Array]:
                return iter(stream)

        return self.api.io.DataLoader(Wrapped(), batch_size=plan.batch_size, num_workers=plan.workers)

    def array(self, batch: Any) -> Array:
        return np.asarray(batch.numpy())

    def draw(self) -> float:
        return float(self.api.rand([1]).numpy()[0])

    def worker(self) -> tuple[int, int]:
        info = self.api.io.get_worker_info()
        return (0, 1) if info is None else (info.id, info.num_workers)

    def autotune(self, enable: bool, steps: int | None) -> None:
        self.set_config(
            {"dataloader": {"enable": enable} | ({} if steps is None else {"tuning_steps": steps})}
        )

    def workers(self, loader: Any) -> Any:
        return loader.num_workers
