"""The adapter for Hugging Face's transformers: its Trainer and its BERT tokenizer. Nothing is downloaded."""

import os

# The hub's client reads these at its import.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

from importlib.util import find_spec
from pathlib import Path

import transformers

from trainconform.adapters import install_command
from trainconform.adapters.common import WithOption, installed_versions, read_lacks
from trainconform.adapters.transformers.text import Text
from trainconform.backend import Backend, Glue, Missing, Option, TrainerPart

_MISSING = [name for name in ("torch", "accelerate") if not find_spec(name)]
if not _MISSING:
    from trainconform.adapters.transformers.trainer import Trainer


class TransformersBackend(Backend):
    name = "transformers"
    version = str(transformers.__version__)
    packages = installed_versions("tokenizers", "accelerate", "torch")
    options = (
        "Saves go by steps, and a restart is train(resume_from_checkpoint=...).",
        "The best snapshot is kept by load_best_model_at_end, with an evaluation at each save.",
        "EarlyStoppingCallback has an evaluation after each epoch's last step, by eval_steps.",
        "Mixed precision is fp16=True or bf16=True.",
        'Unshuffled plans have train_sampling_strategy="sequential".',
        "Adam and StepLR come through `optimizers`, and max_grad_norm is 0.",
        "Reports and progress bars are off. The log is log_history, with logging_steps=1.",
    )
    glue = (
        Glue(
            "A restart asks get_last_checkpoint for the folder, and starts afresh if there is none. "
            "resume_from_checkpoint=True picks the same one, and raises if there is none.",
            touches=("crash.kill-during-save",),
        ),
    )
    documented_options = (
        Option("enable_jit_checkpoint=True", f"{__name__}:JitCheckpoint", ("resume.sigterm",)),
        Option(
            "restore_callback_states_from_checkpoint=True",
            f"{__name__}:RestoresCallbacks",
            ("resume.early-stopping", "resume.stays-stopped"),
        ),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")
    switches: tuple[str, ...] = ()

    def trainer(self) -> TrainerPart:
        if _MISSING:
            raise Missing(f"the Trainer needs {' and '.join(_MISSING)}: {install_command('transformers')}")
        return Trainer(self.switches)

    def text(self) -> Text:
        return Text()


class JitCheckpoint(WithOption, TransformersBackend):
    switches = ("enable_jit_checkpoint",)


class RestoresCallbacks(WithOption, TransformersBackend):
    switches = ("restore_callback_states_from_checkpoint",)
