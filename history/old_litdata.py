"""Makes the adapter's sharded stream work on LitData 0.2.45 and 0.2.46."""

import litdata

from trainconform.adapters.litdata import LitdataBackend  # noqa: F401

_StreamingDataset = litdata.StreamingDataset


def _without_transform(folder, transform=None, **settings):
    assert transform is None, "these releases have no transform"
    return _StreamingDataset(folder, **settings)


litdata.StreamingDataset = _without_transform
# Each new dataset would ask PyPI for a newer release, and these releases have no switch for that.
assert hasattr(litdata.helpers, "_get_newer_version")
litdata.helpers._get_newer_version = lambda version: None
