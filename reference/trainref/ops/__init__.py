"""Every operator, defined once on plain arrays: its forward computation and its gradient rules."""

from trainref.ops import creation, elementwise, layout, network, reduction
from trainref.ops.registry import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator", "creation", "elementwise", "layout", "network", "reduction"]
