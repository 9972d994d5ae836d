"""Optimizers, and in `lr` their learning-rate schedules."""

from trainref.optimizer import lr
from trainref.optimizer.adam import Adam, AdamW
from trainref.optimizer.optimizer import Optimizer
from trainref.optimizer.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "lr"]
