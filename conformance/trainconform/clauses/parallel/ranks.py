"""The suite's side of runs on several ranks. A launch is costly, so clauses share its results."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from trainconform.backend import ParallelPart
from trainconform.harness.child import Job
from trainconform.harness.client import ForkServerClient
from trainconform.harness.launching import launch_ranks
from trainconform.harness.rank import Launch, Task
from trainconform.harness.rank_monitor import LaunchResult
from trainconform.harness.remote import Remote, value_of
from trainconform.harness.supervisor import Ending

T = TypeVar("T")

SIZES = (2, 3)


class Ranks(Remote[ParallelPart]):
    """What a clause on several ranks takes."""

    def __init__(self, client: ForkServerClient, folder: Path) -> None:
        super().__init__(client, ParallelPart, folder)  # type: ignore[type-abstract]
        # Results may point to files, which go with the server's folder.
        self._known: dict[object, Any] = client.controls.setdefault(client.scratch, {})

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """What `make` gave for this key in an earlier clause, if it has worked."""
        if key not in self._known:
            self._known[key] = make()
        made: T = self._known[key]
        return made

    @contextmanager
    def control_afterwards(self) -> Iterator[None]:
        """For a control that costs a launch, and so runs only once there is a violation to confirm."""
        output = self.client.last_output
        yield
        self.client.last_output = output

    def values(self, size: int, task: Task, spare: Iterable[Task] = ()) -> list[Any]:
        """What the task returns, by rank. If that takes a launch, it also does the spare tasks."""
        if (size, task) not in self._known:
            tried: set[Task] = self.shared(("tried as spare", size), set)
            others = tuple(each for each in spare if each != task and each not in tried)
            tried.update((task, *others))
            result = self.launch(Launch(size, (task,), others))
            for finished, endings in zip((task, *others), result.done, strict=False):
                self._known[size, finished] = [value_of(ending) for ending in endings]
        values: list[Any] = self._known[size, task]
        return values

    def endings(self, size: int, task: Task) -> list[Ending]:
        """By rank, from new processes that do nothing else."""
        return self.launch(Launch(size, (task,))).done[0]

    def launch(self, launch: Launch) -> LaunchResult:
        """Raises what the failure of one of its tasks amounts to."""
        client = self.client
        arguments = (launch, client.target, client.info)
        job = Job(launch_ranks, arguments, client.new_folder(), client.hang_timeout)
        result: LaunchResult = value_of(client.run(job))
        if result.failure is not None and len(result.done) < len(launch.tasks):
            result.failure.output = client.last_output
            value_of(result.failure)
        return result
