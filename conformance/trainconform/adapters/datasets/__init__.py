"""The adapter for Hugging Face's datasets, under PyTorch's loaders. Nothing is downloaded."""

import os

# datasets and the hub's client read these at their import.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

from pathlib import Path

import datasets

from trainconform.adapters.common import installed_versions, read_lacks
from trainconform.adapters.datasets.loader import Loader
from trainconform.backend import Backend, Glue


class DatasetsBackend(Backend):
    name = "datasets"
    version = str(datasets.__version__)
    packages = installed_versions("torch", "torchdata")
    options = (
        "resume.* grade torchdata's StatefulDataLoader, as the docs advise, and loader.* torch's own.",
        "A map-style dataset is Dataset.with_transform, and a plain stream is from_generator.",
        'A sharded stream is load_dataset("json", streaming=True), with split_dataset_by_node for ranks.',
    )
    glue = (
        Glue(
            "set_epoch is called on a stream or a DistributedSampler before each epoch, as their docs ask.",
            touches=("loader.ranks-partition", "resume.*stream*", "resume.other-worker-count"),
        ),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")

    def loader(self) -> Loader:
        return Loader()
