import pytest
from racing import run_race

STANDINGS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--chart", metavar="FILE", help="draw the ratios that have a target, growth apart")


@pytest.fixture
def race(benchmark, request):
    def record(*arguments, **keywords):
        standing = run_race(benchmark, *arguments, **keywords)
        request.config.stash.setdefault(STANDINGS, []).append(standing)

    return record


def pytest_terminal_summary(terminalreporter, config):
    if standings := config.stash.get(STANDINGS, []):
        terminalreporter.section("median times, and their ratios to ours")
        terminalreporter.write_line("\n".join(map(str, standings)))
        if path := config.getoption("chart"):
            from chart import draw

            draw([each for each in standings if each.target and not each.title.startswith("Ten times")], path)
