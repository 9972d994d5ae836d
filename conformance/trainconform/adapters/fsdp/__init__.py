"""The adapter for FSDP2 with torch.distributed.checkpoint (DCP). The rest of PyTorch is graded as torch."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from trainconform.adapters.common import WithOption, read_lacks, use_s3fs
from trainconform.adapters.fsdp.checkpoints import Setup
from trainconform.adapters.fsdp.parallel import Parallel
from trainconform.adapters.fsdp.trainer import OneRankTrainer
from trainconform.adapters.torch.parallel import CLIPPING
from trainconform.adapters.torch_loop import POSITION
from trainconform.backend import Backend, Glue, Option

# torch imports these for the first step or save. Importing them here does that once, before the forks.
with suppress(ImportError):
    import fsspec.implementations.chained
    import fsspec.implementations.local  # noqa: F401
    import torch.distributed.checkpoint._fsspec_filesystem
    import torch.profiler._cupti_monitor
    import torch.utils.serialization.config

_SAVES = (
    *("snapshot", "crash", "store", "resume.learning-rate", "resume.optimizer"),
    *("parallel.one-snapshot-per-step", "parallel.kill-during-save", "parallel.no-mixed-steps"),
    *("parallel.write-error", "parallel.async-isolated", "parallel.damaged-shard"),
)


class FsdpBackend(Backend):
    name = "fsdp"
    version = str(torch.__version__)
    stores = ("s3",)
    options: Sequence[str] = (
        "As in DCP's two recipes, dcp.save writes to one folder, and dcp.async_save to a folder per step.",
        "async_save has a process group of its own, since training is on gloo too.",
        "A single process is a group of one rank.",
        "Ranks meet through a file store, and listen on loopback alone.",
        "Unsharded replicas, which the sharded ones are compared with, are DistributedDataParallel.",
    )
    glue = (
        Glue(
            "The adapter has the training loop. It names what DCP saves: the two dicts of get_state_dict, "
            "the scheduler and the step. It waits for a background save before the next one, and at the end.",
            touches=(*_SAVES, "parallel.sharded-round-trip", "parallel.reshard"),
        ),
        Glue(
            "DCP does not look for a checkpoint. The adapter loads the newest folder that has .metadata, as "
            "torchtitan does, and warns of a newer one that has none.",
            touches=_SAVES,
            does=(
                *("snapshot.ignores-mtime", "resume.same-snapshots"),
                *("crash.truncated-newest", "crash.missing-part", "crash.second-writer"),
                *("store.resumes", "store.unreachable"),
            ),
        ),
        POSITION,
        Glue(CLIPPING, touches=("parallel.equals-one-process", "parallel.sharded-equals-replicated")),
    )
    documented_options = (
        Option(
            "a folder per step",
            f"{__name__}:FolderPerStep",
            (
                *("snapshot.keeps-last-good", "*.kill-during-save"),
                *("crash.write-error-keeps-previous", "crash.sync-error", "parallel.write-error"),
                "store.transient-errors",
            ),
        ),
        Option(
            "a folder per step and FileSystemWriter(overwrite=False)",
            f"{__name__}:NeverOverwrites",
            ("parallel.no-mixed-steps",),
        ),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")
    setup = Setup()

    def use_store(self) -> None:
        use_s3fs(self)

    def trainer(self) -> OneRankTrainer:
        return OneRankTrainer(self.setup)

    def parallel(self) -> Parallel:
        return Parallel(self.setup)


class FolderPerStep(WithOption, FsdpBackend):
    setup = Setup(folder_per_step=True)


class NeverOverwrites(WithOption, FsdpBackend):
    setup = Setup(folder_per_step=True, overwrite=False)
