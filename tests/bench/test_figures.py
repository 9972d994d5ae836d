import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.sample import MIB, bench_report
from trainconform.errors import UsageError
from trainconform.measurement import Measurement
from trainconform.report import json_report
from trainconform.report.figures import Cell, best_interval, duration, figures, wasted_share
from trainconform.result import Report


def cells(*reports):
    return {row.name: row.cells for row in figures(reports).rows}


def test_a_figure_has_its_spread_floor_and_ratio():
    found = cells(bench_report())
    assert found["save.blocked"] == [
        Cell("1.00 s", "900 ms to 1.20 s", "500 ms", "2.00x", 2.0, "it wrote 1.00 GiB")
    ]
    assert found["save.memory"] == [Cell("128 MiB", "0 to 256 MiB", "512 MiB", "0.25x", 0.25)]
    assert found["loader.workers"] == [
        Cell("5,000 rows/s", "2,500 to 10,000 rows/s", "2,500 rows/s", "0.50x", 0.5)
    ]


def test_what_was_not_measured_has_a_reason_and_no_number():
    found = cells(bench_report(), bench_report([Measurement("later", [2.0], [1.0])]))
    absent = Cell(reason="the report does not have it")
    assert found["restart"] == [Cell(reason="the process was killed by SIGSEGV", failed=True), absent]
    assert [cell.value for cell in found["later"]] == ["", "2.00"]


def test_only_benchmarks_get_a_column_and_unlike_ones_a_note():
    one = bench_report()
    assert figures([Report(one.backend, [])]) == figures([])
    assert len(figures([one, Report(one.backend, []), one]).notes) == 1
    assert "differs" in figures([one, bench_report(size=MIB)]).notes[1]


def test_an_interval_is_given_for_each_way_of_saving_that_was_measured():
    (line,) = figures([bench_report()]).columns[0].intervals
    assert line.startswith("With a failure every 24.0 h, save every 6.92 min.")
    assert "0.48%" in line


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(1e-3, 1e3), st.floats(2e3, 1e7))
def test_no_interval_wastes_noticeably_less(save, mtbf):
    # The expected wall time for a second of training, with failures at exponential intervals.
    tried = np.geomspace(1e-3, 2 * mtbf, 20_000)
    least = 1 - 1 / (mtbf * math.exp(30 / mtbf) * np.expm1((tried + save) / mtbf) / tried).min()
    assert wasted_share(best_interval(save, mtbf), save, 30, mtbf) == pytest.approx(least, rel=1e-4)


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0, "0 µs"), (0.9999, "1.00 s"), (0.012345, "12.3 ms"), (9000, "2.50 h")]
)
def test_durations(seconds, shown):
    assert duration(seconds) == shown


def test_a_report_is_read_as_it_was_written(tmp_path):
    (path := tmp_path / "bench.json").write_text(json_report.render(bench_report()))
    assert json_report.read_report(path) == bench_report()


@pytest.mark.parametrize(
    "change", [{"samples": [math.nan]}, {"samples": [-1]}, {"floor": []}, {"floor": [0]}]
)
def test_impossible_samples_are_refused(tmp_path, change):
    document = json.loads(json_report.render(bench_report()))
    document["bench"]["measurements"][0] |= change
    (path := tmp_path / "bench.json").write_text(json.dumps(document))
    with pytest.raises(UsageError, match=r"not a trainconform report: save\.blocked has"):
        json_report.read_report(path)
