from importlib.util import find_spec

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("paddle") and not (find_spec("paddle") and find_spec("paddlespeech")):
        pytest.skip("needs Paddle and PaddleSpeech: see the paddle environment in tox.ini")
