"""Hears all the ways in which a framework may tell its user something. For use in a child."""

import calendar
import logging
import re
import warnings
from typing import Any

from trainconform.harness import child, processes

_DATE_WORDS = {*calendar.day_abbr, *calendar.month_abbr}


class Notices:
    """Warnings, log records of level WARNING and up, and output, from now on."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._about_the_future: set[str] = set()
        self._logged: list[logging.LogRecord] = []
        processes.flush_output()
        self._start = child.log_path.stat().st_size
        # A handler would miss loggers that do not propagate.
        self._make_record = logging.getLogRecordFactory()
        logging.setLogRecordFactory(self._hear_record)
        warnings.simplefilter("always")
        warnings.showwarning = self._hear_warning

    def _hear_warning(self, message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        # Python hides these from users, and they are not about the operation.
        if not issubclass(category, DeprecationWarning | PendingDeprecationWarning | ResourceWarning):
            self.warnings.append(str(message))
        if issubclass(category, FutureWarning):
            self._about_the_future.add(str(message))

    def _hear_record(self, *arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = self._make_record(*arguments, **keywords)
        if (record.levelno or 0) >= logging.WARNING:
            self._logged.append(record)
        return record

    def warned(self) -> str:
        """The warnings and log records, without the output and what announces a later release."""
        present = [each for each in self.warnings if each not in self._about_the_future]
        return "\n".join([*present, *map(logging.Formatter().format, self._logged)])

    def text(self) -> str:
        processes.flush_output()
        printed = child.log_path.read_bytes()[self._start :].decode(errors="replace")
        return "\n".join([*self.warnings, *map(logging.Formatter().format, self._logged), printed]).strip()


def wording(text: str) -> str:
    """The text without what changes from run to run: numbers, dates and a progress bar's drawing."""
    return " ".join(word for word in re.findall(r"[A-Za-z]{3,}", text) if word not in _DATE_WORDS)


def news(text: str, usual: str) -> str:
    """The lines that a framework does not also say when all is well."""
    known = {"", *map(wording, usual.splitlines())}
    return "\n".join(line for line in text.splitlines() if wording(line) not in known)
