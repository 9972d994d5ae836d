"""The folders and calls of DCP's recipes. A run's directory stays a string, since DCP also takes a URL."""

import posixpath
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from fsspec.core import url_to_fs
from torch import distributed
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from trainconform.backend import Plan
from trainconform.pytorch import Job

_NAME = re.compile(r"checkpoint(?:_step(\d+))?")


@dataclass(frozen=True)
class Setup:
    folder_per_step: bool = False
    """For plain saves too."""
    overwrite: bool = True


class Folder(NamedTuple):
    step: int
    """0 if its name has none."""
    path: str
    has_metadata: bool
    """DCP writes that file last."""


class CheckpointError(RuntimeError):
    """The cause of a `CheckpointException`, whose own text begins with each rank's whole traceback."""


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"on rank {rank}, {type(cause).__name__}: {cause}") from error


class AppState:
    """The recipes' wrapper. DCP calls these two methods itself."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.step = 0

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._job.model, self._job.optimizer)
        schedule = {"scheduler": self._job.scheduler.state_dict()} if self._job.scheduler else {}
        return {"model": model, "optimizer": optimizer, "step": self.step, **schedule}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        job, self.step = self._job, state["step"]
        set_state_dict(
            job.model, job.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        if job.scheduler:
            job.scheduler.load_state_dict(state["scheduler"])


class Checkpoints:
    """One rank's saves and loads, in one start of a job."""

    def __init__(self, plan: Plan, app: AppState, setup: Setup) -> None:
        self._plan, self._app, self._setup = plan, app, setup
        # In the group of the training, the writer's collectives would interleave with FSDP's.
        self._writers = distributed.new_group(backend="gloo") if plan.background else None
        self._pending: Any = None

    def load_newest(self) -> None:
        for folder in reversed(find_folders(self._plan.directory)):
            if folder.has_metadata:
                dcp.load({"app": self._app}, checkpoint_id=folder.path)
                return
            # dcp.load would raise here, so silence would be the adapter's fault.
            warnings.warn(f"skipping {folder.path}, which has no .metadata", stacklevel=1)

    def save(self) -> None:
        suffix = f"_step{self._app.step}" if self._setup.folder_per_step or self._plan.background else ""
        state, folder = {"app": self._app}, posixpath.join(self._plan.directory, f"checkpoint{suffix}")
        writer = None if self._setup.overwrite else dcp.FileSystemWriter(folder, overwrite=False)
        if self._plan.background:
            self._wait()
            self._pending = dcp.async_save(
                state, checkpoint_id=folder, storage_writer=writer, process_group=self._writers
            )
        else:
            dcp.save(state, checkpoint_id=folder, storage_writer=writer)

    def finish(self) -> None:
        self._wait()
        if self._writers is not None:
            distributed.destroy_process_group(self._writers)

    def _wait(self) -> None:
        if self._pending is not None:
            self._pending.result()


def find_folders(directory: str) -> list[Folder]:
    """Oldest first."""
    filesystem, root = url_to_fs(directory)
    try:
        names = [posixpath.basename(path) for path in filesystem.ls(root, detail=False)]
    except FileNotFoundError:
        return []
    found = [
        Folder(
            int(match[1] or 0), posixpath.join(directory, name), filesystem.exists(f"{root}/{name}/.metadata")
        )
        for name in names
        if (match := _NAME.fullmatch(name))
    ]
    return sorted(found)


def read_entry(folder: str, key: str, template: Any) -> Any:
    """One entry of a saved `AppState`, loaded without any other rank."""
    state = {"app": {key: template}}
    with plain_errors():
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state["app"][key]
