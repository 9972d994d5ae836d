"""The reference's GPU path on the strict stand-in for CuPy: `trainconform run standin_backend:OnStandIn`.

It all runs on the CPU, and the report says so. A mistake that the stand-in records makes its clause an
`error`, whichever thread, finalizer or fork made it, and whoever caught the exception.
"""

import gc
import json
import os
import traceback
import uuid
from pathlib import Path

import shim  # noqa: F401 (it chooses its cache on import, and children must share one)
import standin
from trainconform.adapters.reference import ReferenceBackend
from trainconform.adapters.reference.device import start_gpu
from trainconform.backend.part import AdapterError
from trainconform.harness import child, link, processes

_send = link.send


def end_the_job(mistake):
    traceback.print_stack()
    processes.flush_output()
    _send(
        link.MessageKind.REPLY, child.Reply(failure=AdapterError(f"the stand-in found a mistake: {mistake}"))
    )
    os._exit(1)


def log_work(gpu):
    """As a link in the folder `$STANDIN_LOG`, since the job may have a limit on the size of files."""
    work = {"launches": gpu.launches, "syncs": gpu.syncs, **gpu.launches_by_kernel}
    for copy in gpu.copies:
        if copy.on_side_stream and copy.pinned:
            work[f"pinned {copy.direction} on a side stream"] = 1
    if folder := os.environ.get("STANDIN_LOG"):
        Path(folder, uuid.uuid4().hex).symlink_to(json.dumps(work))


class OnStandIn(ReferenceBackend):
    name = "reference-on-stand-in"
    devices = ("cpu",)
    options = ("trainref takes its GPU path, on a stand-in for CuPy that computes on the CPU.",)

    def __init__(self, device):
        super().__init__(device)
        self.cupy = standin.install()

    def start(self):
        assert not standin.is_started(self.cupy), "the stand-in was started before the fork"
        gpu = standin.gpu_of(self.cupy)
        gpu.record = end_the_job

        def audit_and_send(kind, value=None):
            if kind == link.MessageKind.REPLY:
                gc.collect()
                log_work(gpu)
            # Some mistakes are only found when asked for, and the job may be killed after any event.
            if kind in (link.MessageKind.EVENT, link.MessageKind.REPLY):
                assert not gpu.mistakes
            _send(kind, value)

        link.send = audit_and_send
        start_gpu()
