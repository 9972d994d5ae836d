"""Programs, the executor that runs them over a scope, and a monitor that reports a scope's values."""

from trainref.static.building import data, program_guard
from trainref.static.executor import Executor
from trainref.static.input_spec import InputSpec
from trainref.static.monitor import FetchHandler, FetchHandlerMonitor
from trainref.static.program import Program, Variable
from trainref.static.scope import Scope, global_scope

__all__ = [
    "Executor",
    "FetchHandler",
    "FetchHandlerMonitor",
    "InputSpec",
    "Program",
    "Scope",
    "Variable",
    "data",
    "global_scope",
    "program_guard",
]
