"""Each case runs on the reference and on Paddle, which share their names, in one process."""

import importlib

import pytest


@pytest.fixture(params=["trainref", "paddle"])
def framework(request):
    return (
        pytest.importorskip(request.param)
        if request.param == "paddle"
        else importlib.import_module(request.param)
    )
