"""Converts a checkpoint for another number of ranks, as DeepSpeed's Universal Checkpointing tutorial does."""

from argparse import Namespace
from pathlib import Path

from deepspeed.checkpoint import aio_io, ds_to_universal

# Where libaio is installed, the converter would compile an op for it in the user's home.
aio_io._available = False


def saved_by(folder: Path) -> int:
    """The number of ranks that wrote the folder's newest checkpoint."""
    return len(list(_newest(folder).glob("zero_pp_rank_*_optim_states.pt")))


def convert(folder: Path, into: Path) -> None:
    ds_to_universal.main(
        Namespace(
            input_folder=str(_newest(folder)),
            output_folder=str(into / "universal"),
            num_extract_workers=1,
            num_merge_workers=1,
            keep_temp_folder=False,
            strict=True,
            inject_missing_state=False,
        )
    )


def _newest(folder: Path) -> Path:
    return folder / (folder / "latest").read_text()
