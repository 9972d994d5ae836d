"""Which line of the script, and of which library, made a file operation."""

import re
from dataclasses import dataclass, replace
from enum import Enum
from itertools import takewhile
from pathlib import Path, PurePath
from weakref import WeakKeyDictionary

from trainconform.audit import agent
from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.stacks import READ, Frame, Occurrence, StackProbe, occurrences_in
from trainconform.audit.runs import RunSpec
from trainconform.faults.history import Kind

_MAX_STACKS = 40
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_STANDARD = re.compile(r"^<frozen |/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)")
_CLIENT = re.compile(r"/(botocore|s3transfer|s3fs|fsspec|obstore)/")
_AGENT = str(Path(agent.__file__).parent)


class Framework(Enum):
    """Those that choose the names and the order of a save's operations. Each has the files that do so."""

    LIGHTNING = r"(lightning/(pytorch|fabric)|pytorch_lightning|lightning_fabric)/.*"
    TRAINER = r"transformers/trainer\w*\.py"
    ACCELERATE = r"accelerate/(checkpointing\.py|accelerator\.py:(save|load)_state)"

    def has(self, frame: Frame) -> bool:
        return bool(re.search(rf"(^|/){self.value}(:|$)", f"{frame.file}:{frame.function}"))


@dataclass(frozen=True)
class Origin:
    script: Frame | None = None
    """The innermost line of the user's own code."""
    libraries: tuple[Frame, ...] = ()
    """The lines that it called, innermost first, without the standard library's."""

    @classmethod
    def of(cls, stack: list[Frame]) -> "Origin":
        frames = [each for each in stack if not (_STANDARD.search(each.file) or each.file.startswith(_AGENT))]
        libraries = tuple(takewhile(_is_in_library, frames))
        return cls(next(iter(frames[len(libraries) :]), None), libraries)

    @property
    def framework(self) -> Framework | None:
        """The outermost: the Trainer calls Accelerate."""
        return next((each for frame in self.libraries[::-1] for each in Framework if each.has(frame)), None)

    @property
    def package(self) -> str:
        """The library that the script called, if any."""
        return _shown(self.libraries[-1]).partition("/")[0].partition(".")[0] if self.libraries else ""

    def __str__(self) -> str:
        framework = self.framework
        inside = [frame for frame in self.libraries if framework and framework.has(frame)]
        frames = dict.fromkeys(filter(None, [*self.libraries[:1], *inside[:1], self.script]))
        return ", called from ".join(map(_shown, frames))


def _is_in_library(frame: Frame) -> bool:
    # A framework may be installed from a clone.
    return bool(_INSTALLED.match(frame.file)) or any(each.has(frame) for each in Framework)


def _shown(frame: Frame) -> str:
    path = PurePath(_INSTALLED.sub("", frame.file))
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{frame.line}"


_known: WeakKeyDictionary[Injector, dict[Occurrence, Origin]] = WeakKeyDictionary()


def of_operation(injector: Injector, index: int) -> Origin:
    """For an operation of the uninterrupted run. It costs a run, which also serves the other clauses."""
    baseline, known = injector.baseline, _known.setdefault(injector, {})
    occurrences = occurrences_in(baseline.history, baseline.layout.names.pattern)
    if occurrences[index] not in known:
        wanted = [occurrences[at] for at in [index, *_likely_causes(injector, index)][:_MAX_STACKS]]
        known |= _probe(injector, baseline.spec, wanted)
    return known[occurrences[index]]


def _likely_causes(injector: Injector, index: int) -> list[int]:
    """Those of this save, and of the second, in which a checkpoint is first replaced."""
    saves, operations = injector.baseline.saves, injector.baseline.history.operations
    chosen = [save for save in saves if save.first <= index <= save.last] + saves[1:2]
    indices = (at for save in chosen for at in range(save.first, save.last + 1))
    return [at for at in indices if operations[at].changes and operations[at].kind != Kind.WRITE]


def in_run(injector: Injector, spec: RunSpec, occurrence: Occurrence) -> Origin:
    return _probe(injector, spec, [occurrence])[occurrence]


def of_read(injector: Injector, spec: RunSpec, name: str) -> Origin:
    """For the first time that a restart opens the file."""
    return in_run(injector, spec, (READ, injector.baseline.layout.names.pattern(name), 0))


def _probe(injector: Injector, spec: RunSpec, wanted: list[Occurrence]) -> dict[Occurrence, Origin]:
    baseline = injector.baseline
    if baseline.history.partial:
        return dict.fromkeys(wanted, Origin())
    run = injector.run_watched(spec, StackProbe(wanted, baseline.layout.names.pattern))
    probe = run.spec.watcher
    assert isinstance(probe, StackProbe)
    # Without {out}, the script runs from a private copy of the current folder.
    copy = f"{run.local_root if injector.plan.runs_in_a_copy else Path.cwd()}/"

    def in_original(frame: Frame) -> Frame:
        is_copied = frame.file.startswith(copy)
        return replace(frame, file=str(Path.cwd() / frame.file.removeprefix(copy))) if is_copied else frame

    stacks = probe.stacks
    if injector.plan.store:
        # A request is traced to a process, whose main thread may be training while another thread saves.
        stacks = {key: stack for key, stack in stacks.items() if any(_CLIENT.search(x.file) for x in stack)}
    return {each: Origin.of(list(map(in_original, stacks.get(each, [])))) for each in wanted}
