"""The shipped adapter for `datasets`, on streams with no shuffle and no workers."""

from trainconform.adapters.datasets import DatasetsBackend
from trainconform.adapters.datasets.loader import Loader


class PlainLoader(Loader):
    supports = ()


class PlainStream(DatasetsBackend):
    options = (
        *DatasetsBackend.options,
        "No shuffle and no workers. That avoids two other bugs of both releases: a resume loses a shuffle "
        "buffer's rows, and a second resume with workers repeats rows.",
    )

    def loader(self) -> Loader:
        return PlainLoader()
