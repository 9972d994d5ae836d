"""Runs a backend's measurements as tests of pytest-benchmark, and makes their report."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import pytest

from trainconform import sealed
from trainconform.adapters import install_command
from trainconform.bench import collected, disk, groups, machine
from trainconform.bench.session import Session, opened
from trainconform.bench.settings import Settings
from trainconform.errors import UsageError
from trainconform.measurement import Bench, Measurement
from trainconform.result import Report


class _Controller:
    """A pytest plugin that gives each group to a test, and gathers the measurements."""

    def __init__(self, session: Session, on_start: Callable[[str], None]) -> None:
        self.measurements: list[Measurement] = []
        self.error: BaseException | None = None
        self._session, self._on_start = session, on_start

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize(
            "group", [each for each in groups.GROUPS if groups.selected_in(each, self._session)]
        )
        metafunc.parametrize("measure", [self._measure])

    def _measure(self, group: str, benchmark: Any) -> None:
        try:
            self._on_start(group)
            self.measurements += groups.measure(group, self._session, benchmark)
        except BaseException as error:
            self.error = error
            pytest.exit("the benchmark cannot go on")


def run_bench(settings: Settings, on_start: Callable[[str], None] = lambda group: None) -> Report:
    if find_spec("pytest_benchmark") is None:
        raise UsageError(f"bench needs pytest-benchmark. Install it with: {install_command('bench')}")
    began, other_work = time.monotonic(), machine.OtherWork()
    with opened(settings) as session:
        controller = _Controller(session, on_start)
        arguments = [collected.__file__, "-p", "pytest_benchmark.plugin", "--benchmark-quiet"]
        arguments += [f"--benchmark-storage={session.folder}", "--disable-warnings", "-W", "ignore"]
        status, chatter = sealed.run_pytest(arguments, controller)
    if controller.error:
        raise controller.error
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if status != pytest.ExitCode.OK:
        raise RuntimeError(f"pytest did not run the benchmark:\n{chatter}")
    warnings = other_work.warnings()
    if session.filesystem in disk.IN_MEMORY:
        warnings.append(f"The folder is on {session.filesystem}, which is memory. Name a disk with --dir.")
    bench = Bench(
        session.net.size,
        machine.describe(),
        session.filesystem,
        settings.mtbf,
        controller.measurements,
        warnings,
    )
    return Report(session.client.info, [], round(time.monotonic() - began, 3), bench=bench)
