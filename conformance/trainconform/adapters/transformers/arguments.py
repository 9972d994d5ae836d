"""A plan as `TrainingArguments`."""

from dataclasses import fields
from typing import Any

from transformers import TrainingArguments

from trainconform.backend import Plan

_KNOWN = {field.name for field in fields(TrainingArguments)}
_FORMER_NAMES = {"eval_strategy": "evaluation_strategy", "use_cpu": "no_cuda"}
_QUIET = {"report_to": "none", "logging_strategy": "no", "disable_tqdm": True}
_KEEP_BEST = {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": False}


def training_arguments(plan: Plan, jit_checkpoint: bool = False) -> Any:
    settings = _QUIET | {
        "output_dir": plan.directory,
        "seed": plan.seed,
        "use_cpu": True,
        "per_device_train_batch_size": plan.batch_size,
        "gradient_accumulation_steps": plan.accumulate,
        "dataloader_num_workers": plan.workers,
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "save_strategy": "steps" if plan.save_every else "no",
        "save_steps": plan.save_every or 1,
        "save_total_limit": plan.keep,
    }
    settings |= {"num_train_epochs": plan.epochs} if plan.epochs else {"max_steps": plan.steps}
    if plan.keep_best:
        settings |= _KEEP_BEST | {"eval_strategy": "steps", "eval_steps": plan.save_every}
    if plan.log:
        settings |= {"logging_strategy": "steps", "logging_steps": 1}
    if jit_checkpoint:
        settings["enable_jit_checkpoint"] = True
    # A release without it always shuffles.
    if "train_sampling_strategy" in _KNOWN:
        settings["train_sampling_strategy"] = "random" if plan.shuffle else "sequential"
    return TrainingArguments(
        **{name if name in _KNOWN else _FORMER_NAMES.get(name, name): each for name, each in settings.items()}
    )
