"""Runs pytest in this process, sealed off from the user's own pytest set-up."""

import contextlib
import io
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import pytest

_SEALED = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_ADDOPTS": "",
    "PYTEST_PLUGINS": "",
    "PYTEST_XDIST_WORKER": "",  # or pytest-benchmark would make one round only
}


def run_pytest(arguments: Sequence[str], plugin: object) -> tuple[int, str]:
    """Its exit status, and what it printed."""
    home = Path(__file__).parent
    status: int = pytest.ExitCode.INTERRUPTED
    chatter = io.StringIO()
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="trainconform-") as scratch,
        mock.patch.dict(os.environ, _SEALED),
        contextlib.redirect_stdout(chatter),
    ):
        (config := Path(scratch, "pytest.ini")).write_text("[pytest]\n")
        own = ["-c", str(config), f"--rootdir={home}", f"--confcutdir={home}", "--noconftest"]
        own += ["-p", "no:cacheprovider", "--import-mode=importlib", "--assert=plain", "--capture=no"]
        status = pytest.main([*arguments, *own, f"--basetemp={scratch}/workers"], plugins=[plugin])
    return status, chatter.getvalue()
