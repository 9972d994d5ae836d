"""The adapter for Lightning: its Trainer, and the loaders and replicas that Fabric sets up."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partialmethod
from pathlib import Path

import lightning

from trainconform.adapters.common import WithOption, import_ahead, installed_versions, read_lacks, use_s3fs
from trainconform.adapters.lightning.caches import fill_caches
from trainconform.adapters.lightning.loader import Loader
from trainconform.adapters.lightning.parallel import Parallel
from trainconform.adapters.lightning.trainer import Setup, Trainer
from trainconform.backend import Backend, Glue, Option

# ModelCheckpoint imports each of these that is installed, even for a local folder.
import_ahead("adlfs", "gcsfs", "s3fs", "fsspec.implementations.local")


class LightningBackend(Backend):
    name = "lightning"
    version = str(lightning.__version__)
    packages = installed_versions("torch", "torchdata")
    stores = ("s3",)
    options: Sequence[str] = (
        'ModelCheckpoint has every_n_train_steps and save_last=True, and a restart is fit(ckpt_path="last").',
        'The newest are kept by save_top_k with monitor="global_step"; the best by a second ModelCheckpoint.',
        "Where a clause asks for them, saves on failure are save_on_exception's, and background saves "
        "AsyncCheckpointIO's.",
        "The log is CSVLogger's, with log_every_n_steps=1.",
        "Mixed precision is Trainer(precision=...). For a loss scale it is the MixedPrecision plugin with "
        'GradScaler("cpu"), since precision="16-mixed" means bfloat16 on a CPU.',
        "The average is WeightAveraging's, with torch's get_ema_avg_fn. EarlyStopping watches validation.",
        "LightningEnvironment is given, so that Lightning does not look for SLURM or start MPI.",
        'Ranks have strategy="ddp". They are started outside Lightning, and meet through a file store.',
        "Unshuffled ranks have their own DistributedSampler, since the one that Lightning adds shuffles.",
        "loader.* grade torch's DataLoader after seed_everything and Fabric.setup_dataloaders.",
    )
    glue: Sequence[Glue] = (
        Glue(
            "The training step logs global_step, so that ModelCheckpoint can rank snapshots by it.",
            touches=("snapshot", "resume.same-snapshots", "parallel.one-snapshot-per-step"),
        ),
    )
    documented_options = (
        Option(
            "StatefulDataLoader",
            f"{__name__}:StatefulLoader",
            ("resume.*-order", "resume.accumulation", "resume.exact-mid-epoch", "parallel.resume-*"),
        ),
        Option(
            "save_on_exception=True", f"{__name__}:SaveOnException", ("resume.sigterm", "resume.interrupt")
        ),
        Option("detect_anomaly=True", f"{__name__}:DetectAnomaly", ("snapshot.keeps-last-good",)),
        Option('save_last="link"', f"{__name__}:LinkedLast", ("crash.kill-during-save",)),
        Option(
            "the URL of last.ckpt as ckpt_path",
            f"{__name__}:ResumesByUrl",
            ("store.resumes", "snapshot.holds-its-step"),
        ),
        Option(
            "save_on_train_epoch_end=False and check_on_train_epoch_end=False",
            f"{__name__}:SavesAfterValidation",
            ("resume.early-stopping", "resume.stays-stopped"),
        ),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")
    setup = Setup()

    def use_store(self) -> None:
        files = use_s3fs(self).S3FileSystem
        # Lightning saves with pipe, whose part size no setting reaches. It is 50 MiB, and a save needs two.
        files._pipe_file = partialmethod(files._pipe_file, chunksize=5 << 20)
        self.options = (*self.options, "s3fs's pipe has parts of 5 MiB, so that a small save has several.")

    def warm_up(self) -> None:
        # Another release may keep them elsewhere, and is then only slower.
        with suppress(AttributeError, ImportError, KeyError, TypeError):
            fill_caches()

    def trainer(self) -> Trainer:
        return Trainer(self.setup)

    def loader(self) -> Loader:
        return Loader(self.setup.seeds_workers)

    def parallel(self) -> Parallel:
        return Parallel(self.setup)


class StatefulLoader(WithOption, LightningBackend):
    setup = Setup(stateful_loader=True)


class SaveOnException(WithOption, LightningBackend):
    setup = Setup(save_on_exception=True)


class DetectAnomaly(WithOption, LightningBackend):
    setup = Setup(detect_anomaly=True)


class LinkedLast(WithOption, LightningBackend):
    setup = Setup(save_last="link")


class ResumesByUrl(WithOption, LightningBackend):
    glue = (
        *LightningBackend.glue,
        Glue(
            "The adapter gives fit the path of last.ckpt, if fsspec finds that file.",
            touches=("snapshot", "resume", "crash", "store"),
            does=("store.unreachable", "crash.missing-part"),
        ),
    )
    setup = Setup(resumes_by_url=True)


class SavesAfterValidation(WithOption, LightningBackend):
    setup = Setup(saves_after_validation=True)
