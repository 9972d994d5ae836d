"""Translates a `Plan` into `TrainingArguments`."""

from collections.abc import Iterable
from typing import Any

from transformers import TrainingArguments

from trainconform.backend import Plan

_QUIET = {"report_to": "none", "logging_strategy": "no", "disable_tqdm": True}
_BY_SCORE = {"metric_for_best_model": "score", "greater_is_better": False}


def training_arguments(plan: Plan, switches: Iterable[str] = ()) -> Any:
    """`switches` names the documented options to turn on."""
    settings = _QUIET | {
        "output_dir": plan.directory,
        "seed": plan.seed,
        "use_cpu": True,
        "per_device_train_batch_size": plan.batch_size,
        "gradient_accumulation_steps": plan.accumulate,
        "train_sampling_strategy": "random" if plan.shuffle else "sequential",
        "dataloader_num_workers": plan.workers,
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "fp16": plan.precision == "float16",
        "bf16": plan.precision == "bfloat16",
        "save_strategy": "steps" if plan.save_every else "no",
        "save_steps": plan.save_every or 1,
        "save_total_limit": plan.keep,
    }
    settings |= {"num_train_epochs": plan.epochs} if plan.epochs else {"max_steps": plan.steps}
    if plan.keep_best:
        settings |= _BY_SCORE | {"eval_strategy": "steps", "eval_steps": plan.save_every}
        settings["load_best_model_at_end"] = True
    elif plan.patience:
        settings |= _BY_SCORE | {"eval_strategy": "steps", "eval_steps": plan.batches_per_epoch}
    if plan.log:
        settings |= {"logging_strategy": "steps", "logging_steps": 1}
    return TrainingArguments(**settings, **dict.fromkeys(switches, True))
