"""Shards as JSON Lines files, for the loaders that read those."""

import json
from collections.abc import Sequence
from pathlib import Path

from trainconform.backend import Array


def write_json_lines(shards: Sequence[Array], folder: Path) -> None:
    """A file for each shard, with a line `{"row": [...]}` for each row."""
    for index, shard in enumerate(shards):
        lines = [json.dumps({"row": row}) + "\n" for row in shard.tolist()]
        (folder / f"{index:03}.jsonl").write_text("".join(lines))


def json_lines_in(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.jsonl")))
