"""The adapter for LitData's StreamingDataset and StreamingDataLoader, on local files."""

import os

# litdata reads this at its import.
os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1")

from pathlib import Path

import litdata

from trainconform.adapters.common import installed_versions, read_lacks
from trainconform.adapters.litdata.loader import Loader
from trainconform.backend import Backend


class LitdataBackend(Backend):
    name = "litdata"
    version = str(litdata.__version__)
    packages = installed_versions("torch")
    options = (
        "Each shard is one chunk. LitData shuffles the chunks and the rows within them, and has no buffer.",
        "A map-style dataset is a StreamingDataset of indices, whose transform reads the sample.",
        "A rank is set by WORLD_SIZE and GLOBAL_RANK.",
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")

    def loader(self) -> Loader:
        return Loader()
