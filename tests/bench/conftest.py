import sys

import pytest

from trainconform.bench import disk


@pytest.fixture
def folder(tmp_path):
    """To measure in. Nothing may be left there."""
    if sys.platform != "linux":
        pytest.skip("bench needs Linux")
    if disk.filesystem_of(tmp_path) in disk.IN_MEMORY:
        pytest.skip("needs a TMPDIR on a disk")
    (folder := tmp_path / "disk").mkdir()
    yield folder
    assert list(folder.iterdir()) == []
