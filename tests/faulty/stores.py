"""Faults of a store like Orbax's, which compresses, and writes from a pool of threads."""

import contextlib
import os
import pickle
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from faulty.registry import fails
from plain import PlainTrainer


@fails("crash.bit-flip", "with large tensors; a bit of byte")
class ChecksOnlySmallTensors(PlainTrainer):
    """No weight can be found by its bytes, and the largest file is the optimizer's."""

    def write_part(self, path, arrays):
        data = bytes(byte ^ 0x55 for byte in pickle.dumps(arrays))
        path.write_bytes(zlib.crc32(data).to_bytes(4) + data)

    def read(self, snapshot, name):
        stored = (snapshot.path / f"{name}.npz").read_bytes()
        if len(stored) < 5000 and zlib.crc32(stored[4:]).to_bytes(4) != stored[:4]:
            raise ValueError("a wrong checksum")
        return pickle.loads(bytes(byte ^ 0x55 for byte in stored[4:]))


@fails("crash.write-error-reported", "`rename draft to step-4` fails with EACCES", needs_strace=True)
class IgnoresAFailedRenameInItsPool(PlainTrainer):
    """The thread has made other renames before, elsewhere, and their number differs from run to run."""

    def commit(self, draft, path):
        def work():
            with tempfile.NamedTemporaryFile() as elsewhere:
                for _ in range(os.getpid() % 97):
                    Path(elsewhere.name).rename(elsewhere.name)
            with contextlib.suppress(PermissionError):
                draft.rename(path)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
