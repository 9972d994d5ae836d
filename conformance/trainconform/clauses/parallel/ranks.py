"""The suite's side of runs on several ranks. A launch is slow, so clauses share its results."""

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
    """The argument of a clause that runs on several ranks."""

    def __init__(self, client: ForkServerClient, folder: Path) -> None:
        super().__init__(client, ParallelPart, folder)  # type: ignore[type-abstract]
        # Results may refer to files, so they are cached only as long as the server's scratch folder lasts.
        self._known: dict[object, Any] = client.controls.setdefault(client.scratch, {})

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """Caches a successful result of `make` across clauses."""
        if key not in self._known:
            self._known[key] = make()
        made: T = self._known[key]
        return made

    @contextmanager
    def control_afterwards(self) -> Iterator[None]:
        """Keeps the violation's output while a control, which costs a launch, runs to confirm it."""
        output = self.client.last_output
        yield
        self.client.last_output = output

    def values(self, size: int, task: Task, extra: Iterable[Task] = ()) -> list[Any]:
        """The task's results, by rank. If that takes a launch, the `extra` tasks run in it too."""
        if (size, task) not in self._known:
            tried: set[Task] = self.shared(("tried as spare", size), set)
            others = tuple(each for each in extra if each != task and each not in tried)
            tried.update((task, *others))
            result = self.launch(Launch(size, (task,), others))
            for finished, endings in zip((task, *others), result.done, strict=False):
                self._known[size, finished] = [value_of(ending) for ending in endings]
        values: list[Any] = self._known[size, task]
        return values

    def endings(self, size: int, task: Task) -> list[Ending]:
        """Runs the task alone in new processes, and returns their endings by rank."""
        return self.launch(Launch(size, (task,))).done[0]

    def launch(self, launch: Launch) -> LaunchResult:
        """Raises the violation or error of the first task that fails."""
        result: LaunchResult = self.launch_through(launch_ranks, launch)
        if result.failure is not None and len(result.done) < len(launch.tasks):
            result.failure.output = self.client.last_output
            value_of(result.failure)
        return result

    def launch_through(self, launcher: Callable[..., Any], launch: Launch, *extra: Any) -> Any:
        """What `launch_ranks`, or a function that wraps it and takes `extra` arguments, returns."""
        client = self.client
        arguments = (launch, client.target, client.info, *extra)
        return value_of(client.run(Job(launcher, arguments, client.new_folder(), client.hang_timeout)))
