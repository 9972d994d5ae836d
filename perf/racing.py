"""Times the reference and its peers in turns, so that whatever else the machine does hits all alike."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field


class Seconds(float):
    """Returned by a side that times itself."""


@dataclass
class Side:
    run: Callable[[], object]
    before: Callable[[], object] = lambda: None
    """Not timed."""
    seconds: list[float] = field(default_factory=list)

    def timed(self):
        started = time.perf_counter()
        result = self.run()
        self.seconds.append(result if isinstance(result, Seconds) else time.perf_counter() - started)
        # What a load returns is freed outside the timing.
        self.result = result

    def prepare(self):
        self.result = None
        self.before()


@dataclass
class Standing:
    title: str
    ours: float
    others: dict[str, float]
    peer: str
    """The fastest of those that the target is about."""
    target: float | None

    @property
    def ratio(self):
        return self.others[self.peer] / self.ours

    def __str__(self):
        verdict = "" if self.target is None else f"; target {self.target:.2f}"
        verdict += ", MISSED" if self.target and self.ratio < self.target else ""
        lines = [f"{self.title}: {self.ratio:.2f} beside {self.peer}{verdict}"]
        for name, seconds in {"trainref": self.ours, **self.others}.items():
            lines.append(f"    {name:<42} {seconds * 1e3:12.4f} ms {seconds / self.ours:7.2f}")
        return "\n".join(lines)


def run_race(benchmark, title, ours, peers, beside=None, *, target=None, rounds=9, warm=True, per=1):
    """Sides are functions or `Side`s. A ratio is another side's median time over ours, so more is better."""
    others = {name: _as_side(each) for name, each in {**peers, **(beside or {})}.items()}
    ours = _as_side(ours)

    def others_turn():
        ours.result = None
        for side in others.values():
            side.prepare()
            side.timed()
            side.result = None
        ours.prepare()

    gc.collect()
    gc.freeze()  # or each side would pay for walking the imported frameworks
    benchmark.group = title
    benchmark.pedantic(ours.timed, setup=others_turn, rounds=rounds, warmup_rounds=int(warm))
    medians = {name: statistics.median(side.seconds[warm:]) / per for name, side in others.items()}
    benchmark.extra_info.update(medians)
    own = statistics.median(ours.seconds[warm:]) / per
    return Standing(title, own, medians, min(peers, key=medians.get), target)


def _as_side(side):
    return side if isinstance(side, Side) else Side(side)
