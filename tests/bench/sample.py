"""Benchmark reports with chosen samples."""

from trainconform.harness.loading import Graded
from trainconform.measurement import Bench, Measurement
from trainconform.result import Report

MIB = 2**20
USUAL = [
    Measurement("save.blocked", [0.9, 1.0, 1.2], [0.5, 0.5, 0.6], note="it wrote 1.00 GiB"),
    Measurement("save.durable", [1.4, 1.5, 1.6], [0.5, 0.5, 0.6]),
    Measurement("save.memory", [0, 128 * MIB, 256 * MIB], [512 * MIB]),
    Measurement("background.blocked", reason="the adapter does not support Plan.background"),
    Measurement("restart", reason="the process was killed by SIGSEGV", failed=True),
    Measurement("loader.workers", [1e-4, 2e-4, 4e-4], [4e-4]),
]


def bench_report(measurements=USUAL, name="toy", size=512 * MIB, machine="2 cores", warnings=()):
    bench = Bench(size, machine, "ext4", 86400.0, list(measurements), list(warnings))
    return Report(Graded(name, "1.0", "cpu"), [], 1.0, bench=bench)
