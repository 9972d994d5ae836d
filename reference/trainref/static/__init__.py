"""Named values in a scope, and a monitor that reports them while training goes on."""

from trainref.static.monitor import FetchHandler, FetchHandlerMonitor
from trainref.static.program import Program, Variable
from trainref.static.scope import Scope

__all__ = ["FetchHandler", "FetchHandlerMonitor", "Program", "Scope", "Variable"]
