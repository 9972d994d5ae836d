"""Freed memory is used again. Each check has a new process, since glibc adapts to earlier allocations."""

import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the behaviour is glibc's")

START = """
import resource, trainref

def faults_in(work):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    work()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
"""
STEPS = """
layer, x = trainref.nn.Linear(8, 1024), trainref.ones([256, 8])
optimizer = trainref.optimizer.SGD(parameters=layer.parameters())
faults = [faults_in(lambda: optimizer.minimize(layer(x).tanh().tanh().tanh().mean())) for _ in range(5)]
"""
BATCHES_IN_A_WORKER = """
def collate(_):
    return faults_in(lambda: [bytearray(1 << 20) for _ in range(100)])

faults = list(trainref.io.DataLoader(range(5), num_workers=1, collate_fn=collate))
"""


@pytest.mark.parametrize("code", [STEPS, BATCHES_IN_A_WORKER], ids=["steps", "batches in a worker"])
def test_later_rounds_get_no_new_pages(code):
    last = subprocess.check_output([sys.executable, "-c", f"{START}{code}print(faults[-1])"])
    assert int(last) < 256  # the pages of one of its arrays
