"""All that a restart has lost, on every rank."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice

from trainconform.audit.runs import CommandRun
from trainconform.audit.steps.alignment import Alignment, align
from trainconform.audit.steps.findings import Finding, Saved
from trainconform.audit.steps.lost_draws import lost_draws, marks, steps_around
from trainconform.audit.steps.lost_state import lost_state, reset_numbers
from trainconform.audit.steps.progress import with_same_weights
from trainconform.audit.steps.saved_values import SavedValues
from trainconform.audit.steps.trace import count, steps_by_rank
from trainconform.faults.content import Content

_MAX_NUMBERS = 6


@dataclass(frozen=True)
class Located:
    """A finding, and where it was seen."""

    finding: Finding
    step: int
    ranks: list[int]
    """Empty if the job has one rank."""

    def __str__(self) -> str:
        ranks = ", ".join(map(str, self.ranks))
        where = f" on rank{'s' * (len(self.ranks) > 1)} {ranks}" if ranks else ""
        return f"after the restart at step {self.step}{where}, {self.finding}"


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Located] = field(default_factory=list)
    loop: str = ""
    """The library that runs the training loop, if any."""
    is_compared: bool = False
    """Whether the restart's state could be compared on every rank."""


def diagnose(
    uninterrupted: tuple[CommandRun, CommandRun],
    restart: CommandRun,
    save: tuple[int, int],
    files: Iterable[Content],
    rtol: float,
) -> Diagnosis:
    """`save` has the first and last operation, in the first run, of the save that has these `files`."""
    expected, again, actual = map(steps_by_rank, (*uninterrupted, restart))
    ranks = [rank for rank in expected if rank in again and rank in actual]
    if ranks and not uninterrupted[0].is_cut and all(x[-1].operations <= save[0] for x in expected.values()):
        done, more = count(expected[ranks[0]]), count(actual[ranks[0]])
        # A save in the background may hold an earlier step.
        if with_same_weights(expected[ranks[0]], actual[ranks[0]][0], near=0) is None:
            text = f"training goes on to step {done + more}, although it was finished"
            return Diagnosis([Located(Finding("finished", text), done, [])], is_compared=True)
    aligned = {
        rank: x for rank in ranks if (x := align(expected[rank], again[rank], actual[rank], save, rtol))
    }
    saved = SavedValues(files)
    found: dict[tuple[str, str, str], list[tuple[int, Finding]]] = defaultdict(list)
    for rank, alignment in aligned.items():
        others = {x for other, each in aligned.items() if other != rank for x in marks(steps_around(each))}
        # Ranks that were seeded alike share their states.
        others -= marks(steps_around(alignment))
        for each in _on_one_rank(alignment, saved, others):
            found[each.kind, each.name, each.text].append((rank, each))
    findings = [
        Located(
            _merged([x for _, x in same]),
            aligned[same[0][0]].step,
            [x for x, _ in same] * (len(expected) > 1),
        )
        for same in found.values()
    ]
    loop = next((each.pairs[0].expected.loop for each in aligned.values()), "")
    return Diagnosis(findings, loop, bool(aligned) and len(aligned) == len(expected))


def _on_one_rank(alignment: Alignment, saved: SavedValues, other_ranks: set[str]) -> list[Finding]:
    found = [*lost_state(alignment, saved), *lost_draws(alignment, saved, other_ranks)]
    kinds = {each.kind for each in found if each.is_cause}
    if kinds - {"batch"}:
        found = [replace(each, is_cause=False) if each.kind == "batch" else each for each in found]
    expected, again = count(alignment.expected), count(alignment.again)
    actual = alignment.step + count(alignment.actual)
    if expected == again != actual and "replay" not in kinds:
        # Lost state, such as an early stopper's, can change the number of steps too.
        text = f"training takes {actual} steps in all; the uninterrupted run took {expected}"
        found.append(Finding("count", text, is_cause=not kinds))
    return [*found, *islice(reset_numbers(alignment), _MAX_NUMBERS)]


def _merged(same: list[Finding]) -> Finding:
    """Claim about the checkpoint only what holds for every rank."""
    saved = same[0].saved if len({each.saved for each in same}) == 1 else Saved.UNKNOWN
    is_cause, is_lasting = any(each.is_cause for each in same), any(each.is_lasting for each in same)
    return replace(same[0], saved=saved, is_cause=is_cause, is_lasting=is_lasting)
