"""Paddle's conventions for configuring autotune."""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from trainconform.backend import LoaderPart
from trainconform.clause import Level, clause
from trainconform.clauses.autotune import tuning
from trainconform.clauses.autotune.tuning import BATCHES_OF_2, TUNING_STEPS
from trainconform.harness.expect import expect_equal
from trainconform.harness.notices import Notices
from trainconform.harness.verdict import note, scenario, under_test
from trainconform.scenarios import loading
from trainconform.scenarios.loading import IndexDataset

_UPSTREAM = "Paddle, TestAutoTune"


def _warnings_from(loader: LoaderPart, config: Mapping[str, Any] | str) -> list[str]:
    notices = Notices()
    with under_test("set_config"):
        loader.set_config(config)
    return list(notices.warnings)


def _as_file(config: Mapping[str, Any]) -> str:
    path = Path("config.json").absolute()
    path.write_text(json.dumps(config))
    return str(path)


@clause(
    "autotune.config-file",
    Level.PADDLE,
    source=_UPSTREAM,
    cost="Settings that were moved into a file stop working.",
    cure="Parse the file into a dict, and use the same code from there.",
)
def config_file(loader: LoaderPart) -> None:
    """A JSON config file has the same effect as the equivalent dict.

    It switches tuning off and on, and gives the same number of warnings.
    """
    enough = tuning.require_detectable(loader)
    for enable in (False, True):
        config = {"dataloader": {"enable": enable, "tuning_steps": TUNING_STEPS}, "kernel": {"enable": 1}}
        effects = []
        for form in (config, _as_file(config)):
            loader.autotune(not enable, TUNING_STEPS)
            warnings = len(_warnings_from(loader, form))
            on = tuning.batches_until_detected(loader, 10 * TUNING_STEPS if enable else enough) is not None
            effects.append(f"tuning {'on' if on else 'off'}, warnings: {warnings}")
        with scenario(json.dumps(config)):
            expect_equal(effects[1], effects[0], "the file's effect, against the dict's")


@clause(
    "autotune.config-warnings",
    Level.PADDLE,
    source="Paddle, TestAutoTuneAPI",
    cost="A mistyped setting is silently ignored, or stops the job.",
    cure="Check each field's type separately, warn, and continue with the rest.",
)
def config_warnings(loader: LoaderPart) -> None:
    """Each field of the wrong type gives one warning: two for `{"kernel": {"enable": 1, "tuning_range":
    true}}`.

    The `layout` and `dataloader` sections are tested too. A valid config must give no warning.
    """
    loader.set_config({"dataloader": {"enable": False, "tuning_steps": TUNING_STEPS}})
    cases: list[tuple[dict[str, Any], int]] = [
        ({"kernel": {"enable": 1, "tuning_range": True}}, 2),
        ({"layout": {"enable": "yes"}}, 1),
        ({"dataloader": {"enable": 0, "tuning_steps": "ten"}}, 2),
        ({"kernel": {"enable": False, "tuning_range": [1, 3]}, "layout": {"enable": False}}, 0),
    ]
    for config, expected in cases:
        with scenario(json.dumps(config)):
            expect_equal(len(_warnings_from(loader, config)), expected, "warnings")


@clause(
    "autotune.platform-rule",
    Level.PADDLE,
    source=_UPSTREAM,
    cost="Code written for Paddle starts workers where it expects none.",
    cure="Apply the platform rule last, after the user's choice and the tuner's.",
)
def platform_rule(loader: LoaderPart) -> None:
    """On macOS and Windows a loader has 0 workers, with tuning off or on.

    Other platforms are simulated by setting `sys.platform` while the loader is built. The report notes this.
    """
    tuning.control(loader)
    # Load lazily loaded libraries, such as CUDA's, before `sys.platform` is patched.
    loading.control(loader, BATCHES_OF_2)
    for platform in ("darwin", "win32"):
        if platform != sys.platform:
            note(f"{platform} was simulated")
        for enable in (False, True):
            loader.autotune(enable, TUNING_STEPS)
            with scenario(f"{platform}, 2 workers asked for, tuning {'on' if enable else 'off'}"):
                with under_test("building the loader"), mock.patch.object(sys, "platform", platform):
                    native = loading.build(loader, IndexDataset(12), replace(BATCHES_OF_2, workers=2))
                expect_equal(tuning.worker_count(loader, native), 0, "workers")
