"""Measure the extra memory that `trainref.save`, `trainref.load` and a trainer's snapshots need at their
peak.

    python perf/peak_memory.py [MIB ...]

Each figure is the growth of the kernel's high-water mark of resident memory, in a process of its own, as a
share of the state's size. Linux only. Exits with 1 if a figure is over its limit.
"""

import argparse
import itertools
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from trainref import Tensor, nn
from trainref.optimizer import SGD
from trainref.serialization import load, save
from trainref.training import Snapshot, StandardUpdater, Trainer

MIB = 2**20
SAVE_LIMIT = 0.10
LOAD_LIMIT = 1.10


def one_tensor(mib: int) -> dict[str, Tensor]:
    return {"weight": Tensor(np.ones((mib * 64, 4096), np.float32))}


def one_transposed_tensor(mib: int) -> dict[str, Tensor]:
    return {"weight": Tensor(np.ones((4096, mib * 64), np.float32).T)}


def many_tensors(mib: int) -> dict[str, Tensor]:
    return {f"layer{index}.weight": Tensor(np.ones((128, 128), np.float32)) for index in range(mib * 16)}


STATES = {"one tensor": one_tensor, "one, transposed": one_transposed_tensor, "64 KiB tensors": many_tensors}


def high_water_mark() -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


def peak_growth(action: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # lowers this process's mark to its present use
    before = high_water_mark()
    action()
    return high_water_mark() - before


def measure_save(state_name: str, mib: int, path: Path) -> float:
    state = STATES[state_name](mib)
    return peak_growth(lambda: save(state, path)) / (mib * MIB)


def measure_load(mib: int, path: Path) -> float:
    return peak_growth(lambda: load(path)) / (mib * MIB)


def measure_trainer(mib: int, out: Path, background: bool) -> float:
    """Two saves in a row or, if `out` holds the last of them, only the resume."""
    model = nn.ParameterList([nn.Parameter(np.ones((256, 1024), np.float32)) for _ in range(mib)])
    updater = StandardUpdater(model, SGD(parameters=model.parameters()), itertools.count())
    updater.update_core = lambda batch: None
    trainer = Trainer(updater, (2, "iteration"), out)
    trainer.extend(Snapshot(max_size=1, background=background), trigger=(1, "iteration"))
    return peak_growth(trainer.run) / (mib * MIB)


def main() -> int:
    parser = argparse.ArgumentParser(description="Peak extra memory of save and load.")
    parser.add_argument("sizes", metavar="MIB", type=int, nargs="*", default=[200, 2048])
    sizes = parser.parse_args().sizes
    if min(sizes) < 1:
        parser.error(f"a size is at least 1 MiB, found {min(sizes)}")
    cases = [(mib, name, suffix) for mib in sizes for name in STATES for suffix in (".pdz", ".safetensors")]
    within_limits = True
    print(f"{'MiB':>5}  {'state':<16} {'format':<13} {'save':>6} {'load':>7}")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for mib, name, suffix in cases:
            path = Path(folder, "state" + suffix)
            saving = pool.submit(measure_save, name, mib, path).result()
            loading = pool.submit(measure_load, mib, path).result()
            path.unlink()
            print(f"{mib:>5}  {name:<16} {suffix:<13} {saving:>6.1%} {loading:>7.1%}", flush=True)
            within_limits &= saving < SAVE_LIMIT and loading < LOAD_LIMIT
        for mib in sizes:
            saving, background, resuming = (
                pool.submit(
                    measure_trainer, mib, Path(folder, f"{mib}-{in_background}"), in_background
                ).result()
                for in_background in (False, True, True)
            )
            print(f"{mib:>5}  trainer: save {saving:.1%}, background {background:.1%}, resume {resuming:.1%}")
            within_limits &= saving < SAVE_LIMIT and max(background, resuming) < LOAD_LIMIT
    return 0 if within_limits else 1


if __name__ == "__main__":
    sys.exit(main())
