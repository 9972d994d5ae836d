"""What `trainconform bench` measured. The fields are those of the JSON report: see docs/bench.md."""

import math
import statistics
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Measurement:
    """One sample for each round, in seconds or in bytes. A loader's is the seconds for one row."""

    name: str
    samples: list[float] = field(default_factory=list)
    floor: list[float] = field(default_factory=list)
    """The floor's samples, from the same run."""
    note: str = ""
    reason: str = ""
    """Why there are no samples."""
    failed: bool = False
    """The backend raised, crashed or hung. Otherwise it, or the machine, lacks what `reason` names."""
    output: str = ""
    """After a failure, the end of what the backend printed."""

    def __post_init__(self) -> None:
        if not all(0 <= each < 1e30 for each in (*self.samples, *self.floor)):
            raise ValueError(f"{self.name} has a sample that is negative or not finite")
        if self.samples and not (self.floor and min(self.floor) > 1e-30):
            raise ValueError(f"{self.name} has samples and no floor above 0")

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def floor_median(self) -> float:
        return statistics.median(self.floor)

    @property
    def ratio(self) -> float:
        """The cost over the floor's, so less is better."""
        return self.median / self.floor_median


@dataclass(frozen=True)
class Bench:
    size: int
    """The bytes of the weights and of Adam's two moments."""
    machine: str
    filesystem: str
    """The type of the one that was saved to, such as ext4."""
    mtbf: float
    """The mean seconds between failures, for the save interval."""
    measurements: list[Measurement]
    warnings: list[str] = field(default_factory=list)
    """What makes the figures doubtful, such as other work on the machine."""

    def __post_init__(self) -> None:
        if not (0 < self.size < 1e30 and 0 < self.mtbf < math.inf):
            raise ValueError("size and mtbf must be above 0, and finite")

    def find(self, name: str) -> Measurement | None:
        return next((each for each in self.measurements if each.name == name), None)

    @property
    def exit_status(self) -> int:
        if any(each.failed for each in self.measurements):
            return 1
        return 0 if any(each.samples for each in self.measurements) else 2
