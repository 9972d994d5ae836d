"""What the measurements of one backend share."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trainconform.adapters import find_target
from trainconform.bench import disk, machine
from trainconform.bench.settings import Settings
from trainconform.bench.workloads import WideNet
from trainconform.harness.client import ForkServerClient
from trainconform.harness.remote import Remote

T = TypeVar("T")
F = TypeVar("F")


@dataclass(frozen=True)
class Session:
    settings: Settings
    client: ForkServerClient
    net: WideNet
    folder: Path
    filesystem: str
    import_seconds: float
    """To start Python and import the adapter."""

    def remote(self, part: Any) -> Remote[Any]:
        return Remote(self.client, part, self.client.new_folder())

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """On the disk that is measured."""
        folder = Path(tempfile.mkdtemp(prefix="", dir=self.folder))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            disk.sync(self.folder)

    def take_turns(
        self, benchmark: Any, own: Callable[[], T], floor: Callable[[], F]
    ) -> tuple[list[T], list[F]]:
        """The values of both in each round, after one to warm up. `benchmark` is pytest-benchmark's fixture.

        They alternate, so that whatever else the machine does hits both alike. Each times itself, since a
        round also has steps and waits that are no part of any figure.
        """
        owns: list[T] = []
        floors: list[F] = []
        benchmark.pedantic(
            lambda: owns.append(own()),
            setup=lambda: floors.append(floor()),
            rounds=self.settings.rounds,
            warmup_rounds=1,
        )
        return owns[1:], floors[1:]


@contextmanager
def opened(settings: Settings) -> Iterator[Session]:
    target, net = find_target(settings.backend), WideNet.of_size(settings.size)
    if any(name.startswith(("save", "background", "restart")) for name in settings.names):
        machine.check_room(net.size, settings.rounds, settings.folder)
    with disk.own_folder(settings.folder) as folder:
        began = time.perf_counter()
        with closing(ForkServerClient(target, "cpu", settings.patience)) as client:
            yield Session(
                settings, client, net, folder, disk.filesystem_of(folder), time.perf_counter() - began
            )
