import signal

import pytest

import needs

pytest.register_assert_rewrite("verdicts")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "stand-in", "cuda"],
        default="cpu",
        help="the device for tests/reference; cuda also selects the tests marked gpu",
    )


def pytest_configure(config):
    if needs.under_ci() and (missing := needs.missing_tools()):
        raise pytest.UsageError(f"CI is set, so no test may be skipped for these: {'; '.join(missing)}")
    # A run in the background inherits an ignored SIGINT, and would pass it on to the jobs that we interrupt.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # Before collection, at which some modules make tensors.
    if (device := config.getoption("device")) != "cpu":
        import trainref

        if device == "stand-in":
            import standin

            standin.install()
        try:
            trainref.set_device("gpu")
        except trainref.device.DeviceUnavailable as error:
            raise pytest.UsageError(str(error)) from None


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") != "cuda":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


# Before a test's own `skipif`.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    for marker in item.iter_markers():
        if missing := needs.missing_for(marker.name):
            message = f"tests marked {marker.name} need {' and '.join(missing)}: see tox.ini"
            if needs.under_ci():
                pytest.fail(message, pytrace=False)
            pytest.skip(message)
    return (yield)


@pytest.fixture(autouse=True)
def _no_mistake_on_the_stand_in(request):
    yield
    if request.config.getoption("device") == "stand-in":
        import cupy

        import standin

        mistakes = standin.gpu_of(cupy).mistakes
        found, mistakes[:] = list(mistakes), []
        assert not found
