import pytest
from racing import Standing, run_race

from trainconform.bench import groups
from trainconform.bench.session import opened
from trainconform.bench.settings import Settings
from trainconform.report.figures import KINDS

STANDINGS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--chart", metavar="FILE", help="draw the ratios that have a target, growth apart")


@pytest.fixture
def race(benchmark, request):
    def record(*arguments, **keywords):
        standing = run_race(benchmark, *arguments, **keywords)
        request.config.stash.setdefault(STANDINGS, []).append(standing)

    return record


@pytest.fixture
def bench(benchmark, request, tmp_path):
    """For a figure that `trainconform bench reference` has. Its floor is the peer."""

    def record(title, name, *, target):
        with opened(Settings.checked("reference", folder=tmp_path, rounds=9, select=[name])) as session:
            (group,) = (each for each in groups.GROUPS if groups.selected_in(each, session))
            (found,) = groups.measure(group, session, benchmark)
        assert found.samples, found.reason
        floor = KINDS[name].floor
        standing = Standing(title, found.median, {floor: found.floor_median}, floor, target)
        request.config.stash.setdefault(STANDINGS, []).append(standing)

    return record


def pytest_terminal_summary(terminalreporter, config):
    if standings := config.stash.get(STANDINGS, []):
        terminalreporter.section("median times, and their ratios to ours")
        terminalreporter.write_line("\n".join(map(str, standings)))
        if path := config.getoption("chart"):
            from chart import draw

            draw([each for each in standings if each.target and not each.title.startswith("Ten times")], path)
