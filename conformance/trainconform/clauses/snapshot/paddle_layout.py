"""Paddle's file names and keys for snapshots."""

import json
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

from trainconform.backend import Plan
from trainconform.clause import Level, clause
from trainconform.harness.expect import brief, expect, expect_equal
from trainconform.harness.verdict import Violation, describe, scenario
from trainconform.scenarios.training.driver import Training


@clause(
    "snapshot.paddle-layout",
    Level.PADDLE,
    source="PaddleSpeech, Snapshot",
    cost="Scripts written for Paddle's layout cannot find the checkpoints.",
    cure="Keep Paddle's names and keys, and add your own beside them.",
)
def paddle_layout(trainer: Training) -> None:
    """Checkpoints are `checkpoints/snapshot_iter_N.pdz`, pickles with the keys `epoch`, `iteration`,
    `main_params` and `main_optimizer`, listed in `checkpoints/records.jsonl` by `time`, `path` and
    `iteration`.

    The suite reads the files itself, without running code from them.
    """
    with scenario("8 steps, a save every 2, keep 3"):
        run = trainer.run(Plan(steps=8, save_every=2, keep=3))
        folder = run.folder / "checkpoints"
        names = {step: f"snapshot_iter_{step}.pdz" for step in (4, 6, 8)}
        found = sorted(path.name for path in folder.glob("*.pdz"))
        expect_equal(found, list(names.values()), "snapshots in checkpoints/")
        for step, name in names.items():
            state = _read(folder / name, "a pickle", _read_pickle_safely)
            _expect_keys(state, ["epoch", "iteration", "main_params", "main_optimizer"], name)
            expect_equal(state["iteration"], step, f"`iteration` in {name}")
        records = _read(folder / "records.jsonl", "JSON lines", _read_json_lines)
        for record in records:
            _expect_keys(record, ["time", "path", "iteration"], "a line of records.jsonl")
        listed = [(record["iteration"], Path(str(record["path"])).name) for record in records]
        expect_equal(listed, list(names.items()), "what records.jsonl lists")


def _expect_keys(found: object, keys: list[str], subject: str) -> None:
    present = list(found) if isinstance(found, dict) else []
    expect(all(key in present for key in keys), f"keys of {subject}", f"at least {keys}", brief(present))


def _read(path: Path, form: str, reader: Any) -> Any:
    try:
        return reader(path)
    except Exception as error:
        raise Violation(path.name, form, describe(error)) from None


def _read_json_lines(path: Path) -> list[object]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


class _Placeholder:
    """Replaces every class and function that a pickle names, so that none of its code runs."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...

    def __setitem__(self, key: object, value: object) -> None: ...


class _PlaceholderUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Placeholder


def _read_pickle_safely(path: Path) -> object:
    with path.open("rb") as file:
        return _PlaceholderUnpickler(file).load()
