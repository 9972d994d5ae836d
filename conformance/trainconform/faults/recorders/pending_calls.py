"""What the system calls that have begun, and are not yet recorded, do to the folder."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainconform.faults import strace
from trainconform.faults.history import Kind, Operation
from trainconform.faults.recorders.arguments import destination, opens_to_write, with_real_folder
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.mirror import FolderMirror
from trainconform.faults.strace import SystemCall

_CHANGES_A_NAME = {
    **dict.fromkeys(strace.OPENS, Kind.CREATE),
    **dict.fromkeys(strace.RENAMES, Kind.RENAME),
    **dict.fromkeys(strace.LINKS, Kind.LINK),
    **dict.fromkeys(strace.MKDIRS, Kind.MKDIR),
    **dict.fromkeys(strace.REMOVALS, Kind.REMOVE),
}


class PendingCalls:
    def __init__(
        self, writer: HistoryWriter, mirror: FolderMirror, in_flight: Callable[[], list[SystemCall]]
    ) -> None:
        self._writer, self._mirror, self._in_flight = writer, mirror, in_flight

    def preview(self, call: SystemCall) -> Operation | None:
        """What a call that has not returned is about to do to the folder, if anything."""
        with suppress(OSError, IndexError, ValueError):
            if call.name in strace.WRITES:
                if (node := self._mirror.node_of(Path(destination(call)).stat())) is not None:
                    return Operation(Kind.WRITE, self._mirror.name_of(node), node=node)
                shown = self._writer.shown(os.path.realpath(destination(call)))
                return Operation(Kind.WRITE, shown) if shown else None
            kind = _CHANGES_A_NAME.get(call.name)
            if kind is None or (kind == Kind.CREATE and not opens_to_write(call)):
                return None
            name = self._writer.shown(with_real_folder(call.paths()[-1]))
            is_there = name == "." or name in self._writer.state
            return None if name is None or (kind == Kind.MKDIR and is_there) else Operation(kind, name)
        return None

    def may_change(self, node: int | None = None, latest: SystemCall | None = None) -> bool:
        """Whether a call that is not yet recorded changes that file, or with None, anything in the folder."""
        is_write = latest is not None and latest.name in strace.WRITES
        for call in [*self._in_flight(), *([latest] if latest and is_write else [])]:
            with suppress(OSError, IndexError, ValueError):
                if call.name in strace.WRITES + strace.RESIZES:
                    changed = self._mirror.node_of(Path(destination(call)).stat())
                    if changed is not None and node in (None, changed):
                        return True
                elif node is None and any(
                    self._writer.name_of(with_real_folder(path)) for path in call.paths()
                ):
                    return True
        return False
