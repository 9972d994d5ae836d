"""Detects replicas that have diverged. Only a step on averaged gradients is sure to keep them equal."""

from collections.abc import Collection, Iterable, Sequence

import xxhash

from trainref.distributed.group import ProcessGroup
from trainref.tensor import Tensor


class ReplicaCheck:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._last_writes = {parameter: parameter.last_write[0] for parameter in parameters}
        self._steps = 0
        self._was_written = False

    def before_step(self) -> None:
        self._was_written |= any(each.last_write[0] != time for each, time in self._last_writes.items())

    def after_step(self, changed: Collection[Tensor]) -> None:
        self._steps += 1
        self._last_writes.update({each: each.last_write[0] for each in changed if each in self._last_writes})

    def history(self) -> tuple[int, bool]:
        """Return the number of steps since the last check, and whether anything else wrote a parameter."""
        self.before_step()
        return self._steps, self._was_written

    def check(self, group: ProcessGroup, histories: Sequence[tuple[int, bool]]) -> None:
        """Compare the weights, unless the ranks' histories prove them equal. All ranks call this."""
        self._steps = 0
        if len(set(histories)) == 1 and not self._was_written:
            return
        own = [xxhash.xxh3_64_intdigest(parameter.numpy().tobytes()) for parameter in self._last_writes]
        first, *others = group.all_gather_object("the comparison of weights", own)
        for rank, other in enumerate(others, start=1):
            for parameter, expected, found in zip(self._last_writes, first, other, strict=True):
                if found != expected:
                    raise RuntimeError(
                        f"{parameter.name} differs between rank 0 and rank {rank}. After the wrapping, every "
                        "rank must load the same weights and step the same optimizers."
                    )
        self._last_writes = {parameter: parameter.last_write[0] for parameter in self._last_writes}
        self._was_written = False
