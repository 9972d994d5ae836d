"""The training loop, its extensions, and snapshots that resume it exactly."""

from trainref.training.early_stopping import EarlyStopping
from trainref.training.evaluator import Evaluator
from trainref.training.extension import Extension, make_extension
from trainref.training.json_log import JsonLog
from trainref.training.moving_average import ExponentialMovingAverage
from trainref.training.progress_bar import ProgressBar
from trainref.training.publisher import Publisher
from trainref.training.reporter import report
from trainref.training.snapshot import Snapshot
from trainref.training.trainer import PRIORITY_EDITOR, PRIORITY_READER, PRIORITY_WRITER, Trainer
from trainref.training.triggers import IntervalTrigger, LimitTrigger, TimeTrigger
from trainref.training.updater import StandardUpdater

__all__ = [
    "PRIORITY_EDITOR",
    "PRIORITY_READER",
    "PRIORITY_WRITER",
    "EarlyStopping",
    "Evaluator",
    "ExponentialMovingAverage",
    "Extension",
    "IntervalTrigger",
    "JsonLog",
    "LimitTrigger",
    "ProgressBar",
    "Publisher",
    "Snapshot",
    "StandardUpdater",
    "TimeTrigger",
    "Trainer",
    "make_extension",
    "report",
]
