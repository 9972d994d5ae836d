"""The adapter protocol: all that an adapter's author must import."""

from trainconform.backend.base import Backend, Glue, Missing, Option
from trainconform.backend.graph import GraphPart, GraphPlan, mark_python
from trainconform.backend.loader import LoaderPart, LoaderPlan, Rows, Stream
from trainconform.backend.monitor import Handler, Monitor, MonitorPart
from trainconform.backend.net import Array, Arrays, Net
from trainconform.backend.parallel import Batch, Group, ParallelPart, ReplicaPlan, World
from trainconform.backend.part import NotRun, Unsupported
from trainconform.backend.state import StatePart
from trainconform.backend.tensor import TensorPart
from trainconform.backend.text import TextPart
from trainconform.backend.trainer import (
    Hook,
    LogRow,
    LossScale,
    Plan,
    Probe,
    Snapshot,
    TrainerPart,
    find_snapshots,
)

__all__ = [
    "Array",
    "Arrays",
    "Backend",
    "Batch",
    "Glue",
    "GraphPart",
    "GraphPlan",
    "Group",
    "Handler",
    "Hook",
    "LoaderPart",
    "LoaderPlan",
    "LogRow",
    "LossScale",
    "Missing",
    "Monitor",
    "MonitorPart",
    "Net",
    "NotRun",
    "Option",
    "ParallelPart",
    "Plan",
    "Probe",
    "ReplicaPlan",
    "Rows",
    "Snapshot",
    "StatePart",
    "Stream",
    "TensorPart",
    "TextPart",
    "TrainerPart",
    "Unsupported",
    "World",
    "find_snapshots",
    "mark_python",
]
