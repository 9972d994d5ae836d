"""Lays out the plot of an uninterrupted and a resumed run: their samples above, and their loss below."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Steps = Sequence[Mapping[str, Any]]
Point = tuple[float, float]

LEFT, RIGHT = 46, 354
SAMPLES_PANEL, LOSS_PANEL = (22, 132), (162, 242)  # top and bottom
_MOST_TICKS = 12


@dataclass(frozen=True)
class Plot:
    samples: dict[str, list[Point]]
    losses: dict[str, list[Point]]
    ticks: list[tuple[float, str]]
    sample_range: tuple[str, str]
    loss_range: tuple[str, str]
    restart: float | None


def lay_out(trajectories: Mapping[str, Steps]) -> Plot | None:
    entries = [entry for steps in trajectories.values() for entry in steps]
    steps = sorted({entry["step"] for entry in entries})
    ids = [each for entry in entries for each in entry["samples"]]
    losses = [entry["loss"] for entry in entries if entry["loss"] is not None]
    if not (ids and losses):
        return None

    def x_of(step: float) -> float:
        return _scaled(step, (steps[0] - 0.5, steps[-1] + 0.5), (LEFT, RIGHT))

    def samples_of(run: Steps) -> list[Point]:
        points = []
        for step in steps:
            drawn = [each for entry in run if entry["step"] == step for each in entry["samples"]]
            for position, each in enumerate(drawn):
                x = x_of(step + 0.8 * ((position + 0.5) / len(drawn) - 0.5))
                points.append((x, _scaled(each, (max(ids), min(ids)), _inside(SAMPLES_PANEL))))
        return points

    def losses_of(run: Steps) -> list[Point]:
        known = [entry for entry in run if entry["loss"] is not None]
        return [
            (x_of(each["step"]), _scaled(each["loss"], (max(losses), min(losses)), _inside(LOSS_PANEL)))
            for each in known
        ]

    return Plot(
        samples={name: samples_of(run) for name, run in trajectories.items()},
        losses={name: losses_of(run) for name, run in trajectories.items()},
        ticks=[(x_of(step), f"{step:g}") for step in steps[:: -(-len(steps) // _MOST_TICKS)]],
        sample_range=(f"{max(ids):g}", f"{min(ids):g}"),
        loss_range=(f"{max(losses):.3g}", f"{min(losses):.3g}"),
        restart=x_of(trajectories["resumed"][0]["step"] - 0.5) if trajectories["resumed"] else None,
    )


def _inside(panel: tuple[int, int]) -> tuple[int, int]:
    return panel[0] + 6, panel[1] - 6


def _scaled(value: float, source: tuple[float, float], target: tuple[float, float]) -> float:
    share = (value - source[0]) / (source[1] - source[0]) if source[0] != source[1] else 0.5
    return round(target[0] + share * (target[1] - target[0]), 1)
