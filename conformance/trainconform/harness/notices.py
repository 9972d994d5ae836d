"""Hears all the ways in which a framework may tell its user something. For use in a child."""

import logging
import warnings
from typing import Any

from trainconform.harness import child


class Notices(logging.Handler):
    """Warnings, log records of level WARNING and up, and output, from now until the child ends."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.warnings: list[str] = []
        self.logged: list[str] = []
        child.flush_output()
        self._start = child.log_path.stat().st_size
        logging.getLogger().addHandler(self)
        warnings.simplefilter("always")
        warnings.showwarning = self._hear_warning

    def _hear_warning(self, message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        # Python hides these from users, and they are not about the operation.
        if not issubclass(category, DeprecationWarning | PendingDeprecationWarning | ResourceWarning):
            self.warnings.append(str(message))

    def emit(self, record: logging.LogRecord) -> None:
        self.logged.append(self.format(record))

    def text(self) -> str:
        child.flush_output()
        printed = child.log_path.read_bytes()[self._start :].decode(errors="replace")
        return "\n".join([*self.warnings, *self.logged, printed]).strip()
