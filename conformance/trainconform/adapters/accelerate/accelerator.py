"""Makes an `Accelerator`, in the same way for every part."""

from typing import Any

import accelerate
from accelerate import utils


def new_accelerator(loading: dict[str, bool] | None = None, **settings: Any) -> Any:
    """`loading` has fields of `DataLoaderConfiguration`. A release without that class goes without them."""
    if loading and hasattr(utils, "DataLoaderConfiguration"):
        settings["dataloader_config"] = utils.DataLoaderConfiguration(**loading)
    return accelerate.Accelerator(cpu=True, **settings)
