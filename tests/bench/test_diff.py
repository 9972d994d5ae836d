import pytest

from bench.sample import MIB, bench_report
from trainconform.cli import main
from trainconform.measurement import Measurement
from trainconform.report import json_report
from trainconform.report.figures_diff import Move, move
from trainconform.result import Report


def timed(*samples, floor=(1.0, 1.0, 1.0), name="restart"):
    return Measurement(name, list(samples), list(floor))


def memory(*shares):
    return timed(*shares, floor=[1.0], name="save.memory")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (timed(1, 1.1, 1.2), timed(1.5, 1.6, 1.7), Move.WORSE),
        (timed(1.5, 1.6, 1.7), timed(1, 1.1, 1.2), Move.BETTER),
        pytest.param(timed(1, 1.1, 1.55), timed(1.5, 1.6, 1.7), None, id="the ranges overlap"),
        pytest.param(timed(1, 1, 1), timed(1.1, 1.1, 1.1), None, id="steady, but little"),
        pytest.param(timed(1, 1, 1), timed(3, 3, 3, floor=[3, 3, 3]), None, id="a slower machine"),
        (memory(0, 0, 0), memory(0.01, 0.01, 0.01), None),
        (memory(0, 0, 0), memory(0.3, 0.3, 0.3), Move.WORSE),
        (timed(1, 1, 1), Measurement("restart", reason="why"), Move.LOST),
        (Measurement("restart", reason="why"), timed(1, 1, 1), Move.NEW),
        (Measurement("restart", reason="why"), Measurement("restart", reason="because"), None),
    ],
)
def test_moves(old, new, expected):
    assert move(old, new) == expected


@pytest.fixture
def diff(tmp_path, capsys):
    def diff(old, new, *arguments):
        for name, report in (("old", old), ("new", new)):
            (tmp_path / name).write_text(json_report.render(report))
        status = main(["diff", str(tmp_path / "old"), str(tmp_path / "new"), *arguments])
        return status, " ".join("".join(capsys.readouterr()).split())

    return diff


def test_a_worse_ratio_fails_and_a_better_one_does_not(diff):
    fast, slow = (
        bench_report([timed(1, 1.1, 1.2)]),
        bench_report([timed(2, 2.2, 2.4)], warnings=["It was busy."]),
    )
    status, shown = diff(fast, slow)
    assert status == 1
    assert "worse: restart was 1.10x: 1.10 s (1.00 to 1.20 s), beside 1.00 s now 2.20x" in shown
    assert "warning It was busy." in shown
    status, shown = diff(slow, fast)
    assert (status, "better: restart" in shown) == (0, True)


def test_a_report_equals_itself(diff):
    status, shown = diff(bench_report(), bench_report())
    assert (status, "Figures compared: 4; worse: 0, lost: 0, better: 0, new: 0." in shown) == (0, True)


@pytest.mark.parametrize(
    ("new", "arguments", "message"),
    [
        (bench_report(size=MIB), [], "ratios depend on --size"),
        (Report(bench_report().backend, []), [], "the other is not"),
        (bench_report([timed(1, name="step")]), [], "nothing to compare"),
        (bench_report(), ["--level", "core"], "which a benchmark does not have"),
    ],
)
def test_what_cannot_be_compared(new, arguments, message, diff):
    status, shown = diff(bench_report(), new, *arguments)
    assert (status, message in shown) == (2, True)
