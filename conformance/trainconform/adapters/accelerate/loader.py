"""torch's DataLoader, as Accelerate prepares it."""

from dataclasses import replace
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader

from trainconform.adapters.torch.loader import Loader as TorchLoader
from trainconform.adapters.torch.loader import stateful_loader_class
from trainconform.backend import LoaderPlan, Rows, Stream


class Loader(TorchLoader):
    """`prepare_data_loader` is what `prepare` calls, without the Accelerator's reference to each loader."""

    def __init__(self, seedable_sampler: bool) -> None:
        super().__init__("cpu")
        self._seedable_sampler = seedable_sampler
        self._device = Accelerator(cpu=True).device

    def build(self, dataset: Rows, plan: LoaderPlan) -> Any:
        return self._prepare(super().build(dataset, replace(plan, ranks=None)), plan)

    def build_stream(self, stream: Stream, plan: LoaderPlan) -> Any:
        return self._prepare(super().build_stream(stream, plan), plan)

    def build_resumable(self, dataset: Rows, plan: LoaderPlan) -> Any:
        stateful_loader_class()  # says what to install, if torchdata is missing
        return self._prepare(super().build(dataset, plan), plan, stateful=True)

    def _prepare(self, loader: Any, plan: LoaderPlan, stateful: bool = False) -> Any:
        return prepare_data_loader(
            loader,
            self._device,
            num_processes=plan.ranks or 1,
            process_index=plan.rank,
            put_on_device=True,
            use_seedable_sampler=self._seedable_sampler,
            use_stateful_dataloader=stateful,
        )

    def epoch(self, loader: Any, number: int) -> Any:
        loader.set_epoch(number)
        return loader
