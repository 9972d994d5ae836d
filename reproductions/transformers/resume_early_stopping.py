"""By default a restart sets EarlyStoppingCallback's count back to 0, though the checkpoint has it.

Needs transformers 5.27.1, accelerate and torch. Exits with 0 if that shows.
"""

import contextlib
import sys
import tempfile

import torch
from transformers import EarlyStoppingCallback, PrinterCallback, Trainer, TrainingArguments


def train(folder, resume=False, stop_at=None, **options):
    """It evaluates every 4 steps, and returns its last step."""

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            if self.training and trainer.state.global_step == stop_at:
                raise InterruptedError
            return super().forward(x).square().mean(), x

    options |= {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "error", "greater_is_better": False, "disable_tqdm": True}
    rows = [{"x": torch.ones(2), "labels": 0}] * 32
    trainer = Trainer(
        Model(2, 1),
        TrainingArguments(folder, max_steps=40, use_cpu=True, report_to="none", **options),
        train_dataset=rows,
        eval_dataset=rows[:1],
        compute_metrics=lambda _: {"error": abs(trainer.state.global_step - 8)},
        callbacks=[EarlyStoppingCallback(3)],
    )
    trainer.remove_callback(PrinterCallback)
    with contextlib.suppress(InterruptedError):
        trainer.train(resume_from_checkpoint=resume)
    return trainer.state.global_step


def restarted(folder, **options):
    train(folder, stop_at=12, **options)
    return train(folder, resume=True, **options)


with tempfile.TemporaryDirectory() as scratch:
    ends = [
        train(f"{scratch}/uninterrupted"),
        restarted(f"{scratch}/default"),
        restarted(f"{scratch}/restoring", restore_callback_states_from_checkpoint=True),
    ]
print(
    "the last step: uninterrupted {}, restarted {}, and with the callbacks' states restored {}".format(*ends)
)
shown = ends == [20, 24, 20]
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
