import platform
import subprocess
import sys

import pytest

FAULTS_IN_A_STEP = """
import resource, trainref

layer, x = trainref.nn.Linear(8, 1024), trainref.ones([256, 8])
optimizer = trainref.optimizer.SGD(parameters=layer.parameters())
for _ in range(5):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    optimizer.minimize(layer(x).tanh().tanh().tanh().mean())
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the behaviour is glibc's")
def test_a_step_reuses_the_memory_of_the_last():
    # In a new process, since any large array that this one has freed has the same effect.
    assert int(subprocess.check_output([sys.executable, "-c", FAULTS_IN_A_STEP])) < 256  # one array's pages
