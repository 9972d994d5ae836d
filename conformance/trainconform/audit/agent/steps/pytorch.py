"""Hooks PyTorch, and so whatever is built on it."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from . import digests, generators, search
from .framework import SAMPLE, Framework
from .hooks import Hooks
from .watcher import Watcher

_MAX_AHEAD = 4096


class PyTorch(Framework):
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.tensor, self.module, self.optimizer = torch.Tensor, torch.nn.Module, torch.optim.Optimizer
        self.schedulers = (torch.optim.lr_scheduler.LRScheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        self.scalers = (getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler,)

    def _data(self, tensor: Any) -> Any:
        """This rank's values as a plain tensor, or None if there are none in memory."""
        tensor = getattr(tensor, "_local_tensor", tensor)
        if tensor.is_sparse:
            tensor = tensor._values()
        is_readable = tensor.layout == self._torch.strided and not (tensor.is_meta or tensor.is_quantized)
        try:
            # FSDP frees a parameter's storage, and leaves its shape.
            return tensor.detach() if is_readable and tensor.untyped_storage().data_ptr() else None
        except (RuntimeError, ValueError) as error:
            if search.is_from_signal_handler(error):
                raise
            return None

    def fingerprint(self, tensor: Any) -> Any:
        if (data := self._data(tensor)) is None:
            return None
        if data.numel() == 1 and not data.is_complex():
            return data.item()
        sample = data.reshape(-1)[:: digests.stride(data.numel())].contiguous().cpu()
        return digests.of_bytes(ctypes.string_at(sample.data_ptr(), sample.numel() * sample.element_size()))

    def sample(self, tensor: Any) -> list[float]:
        if (data := self._data(tensor)) is None or data.is_complex():
            return []
        return list(data.reshape(-1)[:: data.numel() // SAMPLE + 1].tolist())

    def address(self, tensor: Any) -> int:
        data = self._data(tensor)
        return 0 if data is None else int(data.data_ptr())

    def is_zero(self, tensor: Any) -> bool:
        data = self._data(tensor)
        return data is None or not data.any()

    def members(self, module: Any) -> Iterator[tuple[str, str, Any]]:
        for path, each in self._torch.nn.Module.named_modules(module):
            prefix = f"{path}." if path else ""
            for name, tensor in each._parameters.items():
                if tensor is not None:
                    yield "parameter", prefix + name, tensor
            for name, tensor in each._buffers.items():
                if tensor is not None:
                    yield (
                        "unsaved" if name in each._non_persistent_buffers_set else "buffer",
                        prefix + name,
                        tensor,
                    )

    def parameters(self, optimizer: Any) -> list[Any]:
        return [each for group in vars(optimizer).get("param_groups", ()) for each in group["params"]]

    def scaler_fields(self, scaler: Any) -> dict[str, Any]:
        if not (fields := search.attributes(scaler)).get("_enabled"):
            return {}
        # These tensors are made on first use.
        return {
            name: fields[f"_init_{name}" if fields[f"_{name}"] is None else f"_{name}"]
            for name in ("scale", "growth_tracker")
        }

    def rates(self, optimizer: Any) -> dict[str, Any]:
        groups, defaults = vars(optimizer).get("param_groups", ()), vars(optimizer).get("defaults", ())
        return {
            f"{name} of group {index}" if len(groups) > 1 else name: value
            for index, group in enumerate(groups)
            for name, value in group.items()
            if name in defaults and name != "initial_lr" and not isinstance(value, bool)
        }

    def slots(self, optimizer: Any, parameter: Any) -> dict[str, Any]:
        return dict(vars(optimizer).get("state", {}).get(parameter, {}))

    def generators(self) -> dict[str, tuple[str, int | None]]:
        torch = self._torch
        found = {"PyTorch's global generator": generators.state_of(torch.default_generator)}
        if torch.cuda.is_initialized():
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            found["PyTorch's CUDA generator"] = generators.state_of(generator)
        return found

    def records_gradients(self) -> bool:
        return bool(self._torch.is_grad_enabled())

    def on_backward(self, output: Any, reached: list[bool]) -> None:
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda _: reached.append(True))

    def rank(self) -> int:
        distributed = self._torch.distributed
        is_distributed = distributed.is_available() and distributed.is_initialized()
        return int(distributed.get_rank()) if is_distributed else super().rank()

    def is_off_limits(self) -> bool:
        """Whether reading a tensor would be recorded in a graph, or this is a loader's worker."""
        torch = self._torch
        return bool(
            torch._C._get_tracing_state()
            or torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
            or torch.utils.data.get_worker_info()
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )


def install() -> None:
    torch = sys.modules["torch"]
    framework = PyTorch(torch)
    watcher = Watcher(framework)
    is_traced = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling

    def call(method: Callable[..., Any], *arguments: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return None if framework.is_off_limits() else method(*arguments)

    def run(method: Callable[..., Any], *arguments: Any) -> Any:
        return watcher.quietly(call, method, *arguments)

    def step_hook(method: Callable[[Any], None]) -> Callable[..., None]:
        def hook(optimizer: Any, *_: Any) -> None:
            if not is_traced() and not _is_nested(sys._getframe(1)):
                run(method, optimizer)

        return hook

    optimizers, loaders = sys.modules["torch.optim.optimizer"], sys.modules["torch.utils.data.dataloader"]
    optimizers.register_optimizer_step_pre_hook(step_hook(watcher.before_step))
    optimizers.register_optimizer_step_post_hook(step_hook(watcher.after_step))
    hooks = Hooks(watcher, is_traced, run)
    for kind in (framework.optimizer, *framework.schedulers, *framework.scalers):
        hooks.constructor(kind)
    hooks.module_call(framework.module)
    hooks.backward(torch.autograd)
    hooks.before(framework.module, "state_dict", watcher.may_save)
    hooks.before(framework.module, "load_state_dict", watcher.loads)
    hooks.before(framework.optimizer, "state_dict", watcher.saves)
    _watch_rows(loaders, watcher)
    hooks.loader(loaders._BaseDataLoaderIter, "__init__", "seed")
    hooks.loader(loaders._BaseDataLoaderIter, "__next__", "data")
    hooks.loader(loaders._MultiProcessingDataLoaderIter, "_reset", "data")
    if torch.distributed.is_available():
        hooks.before(torch.distributed.ProcessGroup, "barrier", watcher.may_save)


def hide_from_compiler() -> None:
    """Dynamo would compile each wrapper as a function of its own, which changes the job's graphs."""
    dynamo = sys.modules["torch._dynamo"]
    wrappers: list[Any] = [each for each in vars(Hooks).values() if isinstance(each, FunctionType)]
    wrappers += [Watcher.follows, install, _watch_rows, _is_nested]
    codes = [each.__code__ for each in wrappers]
    while codes:
        dynamo.eval_frame.skip_code(code := codes.pop())
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    Watcher.quietly = dynamo.disable(Watcher.quietly)  # type: ignore[method-assign]


def _watch_rows(loaders: Any, watcher: Watcher) -> None:
    """Tell the watcher which rows a loader's latest batch has. Workers are given theirs well ahead."""
    base, queues = loaders._BaseDataLoaderIter, weakref.WeakKeyDictionary[Any, deque[Any]]()
    next_index, next_batch, reset = base._next_index, base.__next__, base._reset

    @functools.wraps(next_index)
    def watched_index(self: Any) -> Any:
        queues.setdefault(self, deque(maxlen=_MAX_AHEAD)).append(rows := next_index(self))
        return rows

    @functools.wraps(next_batch)
    def watched_batch(self: Any) -> Any:
        batch = next_batch(self)
        rows = queue.popleft() if (queue := queues.get(self)) else None
        rows = rows if type(rows) is list else [rows]
        watcher.rows = rows if all(type(each) is int for each in rows) else None
        watcher.has_workers = bool(self._num_workers)
        return batch

    @functools.wraps(reset)
    def watched_reset(self: Any, *arguments: Any, **keywords: Any) -> None:
        queues.pop(self, None)
        reset(self, *arguments, **keywords)

    base._next_index, base.__next__, base._reset = watched_index, watched_batch, watched_reset


def _is_nested(step: Any) -> bool:
    """Whether another step called this one, as a subclass's or a wrapper's does."""
    frame = step.f_back
    while frame and frame.f_code is not step.f_code:
        frame = frame.f_back
    return frame is not None
