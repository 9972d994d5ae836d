"""The adapter for DeepSpeed's ZeRO, on the CPU."""

import os
from contextlib import suppress
from pathlib import Path

# DeepSpeed reads this once, at its import, and would otherwise take a GPU.
os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed

from trainconform.adapters.common import installed_versions, read_lacks
from trainconform.adapters.deepspeed.parallel import Parallel
from trainconform.adapters.deepspeed.trainer import OneRankTrainer
from trainconform.adapters.torch_loop import POSITION
from trainconform.backend import Backend, Glue

# The first engine would import these in each fork, which takes longer than a short run.
with suppress(ImportError):
    import deepspeed.module_inject.auto_ep_layer
    import deepspeed.runtime.quantization.config
    import deepspeed.runtime.zero.muon.muon_optimizer
    import torch.utils.serialization.config  # noqa: F401


class DeepspeedBackend(Backend):
    name = "deepspeed"
    version = str(deepspeed.__version__)
    packages = installed_versions("torch")
    options = (
        "ZeRO stage 2 in float32, with torch's optimizers. Unsharded replicas are stage 0.",
        "gradient_clipping is 0 unless a clause clips. SGD needs zero_allow_untested_optimizer.",
        "No op is compiled. DeepSpeed's shared-memory op, which serves only inference, is turned off.",
        "A single process is a group of one rank.",
        "Ranks meet through a file store. Their launcher is deepspeed.launcher.launch.",
    )
    glue = (
        Glue(
            "The adapter has the training loop. It calls save_checkpoint and load_checkpoint with no tag.",
            touches=(
                *("snapshot", "crash", "resume.learning-rate", "resume.optimizer", "resume.same-snapshots"),
                *("parallel.one-snapshot-per-step", "parallel.kill-during-save", "parallel.no-mixed-steps"),
                *("parallel.write-error", "parallel.damaged-shard"),
            ),
        ),
        POSITION,
        Glue(
            "For another number of ranks, the adapter runs ds_to_universal and sets load_universal. "
            "Without that, load_checkpoint refuses, and says so.",
            touches=("parallel.reshard",),
        ),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")

    def trainer(self) -> OneRankTrainer:
        return OneRankTrainer()

    def parallel(self) -> Parallel:
        return Parallel()
