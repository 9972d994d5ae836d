import signal
from importlib.util import find_spec

import pytest

pytest.register_assert_rewrite("verdicts")

NEEDED_MODULES = {
    "browser": ["playwright"],
    "cupy": ["cupy"],
    "heavy_audit": ["lightning", "transformers", "accelerate"],
    "mpi": ["mpi4py"],
    "paddle": ["paddle", "paddlespeech"],
    "torch": ["torch", "torchdata"],
    "transformers": ["transformers", "accelerate"],
    "lightning": ["lightning"],
    "ignite": ["ignite"],
    "accelerate": ["accelerate"],
    "ppe": ["pytorch_pfn_extras"],
    "keras": ["keras"],
    "orbax": ["orbax"],
}


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "stand-in", "cuda"],
        default="cpu",
        help="the device for tests/reference; cuda also selects the tests marked gpu",
    )


def pytest_configure(config):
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


def pytest_runtest_setup(item):
    for marker, modules in NEEDED_MODULES.items():
        if item.get_closest_marker(marker) and not all(map(find_spec, modules)):
            pytest.skip(f"needs {' and '.join(modules)}: see the {marker} environment in tox.ini")


@pytest.fixture(autouse=True)
def _no_mistake_on_the_stand_in(request):
    yield
    if request.config.getoption("device") == "stand-in":
        import cupy

        import standin

        mistakes = standin.gpu_of(cupy).mistakes
        found, mistakes[:] = list(mistakes), []
        assert not found
