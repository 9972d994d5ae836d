"""Automatic mixed precision, with Paddle's names."""

from trainref.amp.decorating import decorate
from trainref.amp.grad_scaler import GradScaler
from trainref.tensor.autocast import auto_cast

__all__ = ["GradScaler", "auto_cast", "decorate"]
