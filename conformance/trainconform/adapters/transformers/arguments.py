"""Translates a `Plan` into `TrainingArguments`."""

from typing import Any

from transformers import TrainingArguments

from trainconform.backend import Plan

_QUIET = {"report_to": "none", "logging_strategy": "no", "disable_tqdm": True}
_KEEP_BEST = {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": False}


def training_arguments(plan: Plan, jit_checkpoint: bool = False) -> Any:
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
    return TrainingArguments(**settings)
