"""Who is to blame when something fails.

An exception, a hang or a death inside `under_test` is the framework's violation. Anywhere else it is
an error, a timeout or a crash. So a clause opens `under_test` only after a control has shown that
the same adapter calls work on plain input.
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

from trainconform.backend.part import AdapterError, NotRun, NoVerdict, Part
from trainconform.backend.trainer import Runaway
from trainconform.comparison import Comparison, Trajectories
from trainconform.harness import link
from trainconform.harness.excuses import Excuses, matches

T = TypeVar("T")

# What a typo or a wrong call raises. Straight from the adapter's code, or ours, it is no violation.
_ADAPTER_BUGS = (AttributeError, ImportError, NameError, NotImplementedError, TypeError)
_SUITE = f"{Path(__file__).parents[1]}/"
_ADAPTER_BUG_FILE = Path("adapter-bug")
_LONGEST_DESCRIPTION = 400


class Violation(Exception):
    """The framework broke a clause."""

    def __init__(self, subject: str, expected: str, actual: str, see_output: bool = False) -> None:
        super().__init__(subject, expected, actual)
        self.see_output = see_output
        """Whether the child's output has the traceback or the stacks that explain it."""
        self.subject = subject
        self.expected = expected
        self.actual = actual
        self.scenario = ""
        self.trajectory: Trajectories | None = None
        self.comparison: Comparison | None = None
        """Both are for the report's plot."""
        self.output = ""
        """With `see_output`, what the child printed. Known once the child has ended."""

    @property
    def finding(self) -> str:
        return f"{self.subject}: expected {self.expected}; actual: {self.actual}"


class Crash(NoVerdict):
    """A child died outside the operation under test."""


class Timeout(NoVerdict):
    """A child hung outside the operation under test."""


@dataclass(frozen=True)
class Stage:
    """What a child is doing, so that its supervisor can judge a hang or a death."""

    scenario: str = ""
    operation: str = ""
    """The operation under test, if any."""
    extra_seconds: float = 0.0


@dataclass(frozen=True)
class Remarks:
    """How the running clause was measured, for the report."""

    notes: list[str] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)
    partial: list[str] = field(default_factory=list)
    excused: list[Violation] = field(default_factory=list)
    """Those that it went on after."""
    untried: list[str] = field(default_factory=list)
    """What one of those kept it from trying."""
    tried: list[str] = field(default_factory=list)
    """Its scenarios, if it has known deviations."""


_stage = Stage()
_excuses = Excuses()
_remarks = Remarks()


def note(text: str) -> None:
    add_remarks(Remarks(notes=[text]))


def incomplete(reason: str) -> None:
    """This machine keeps the clause from running in full. The reason says what to install."""
    add_remarks(Remarks(incomplete=[reason]))


def partial(text: str) -> None:
    """The verdict is based on part of its trials, such as "12 of 194 kill points"."""
    add_remarks(Remarks(partial=[text]))


def add_remarks(remarks: Remarks) -> None:
    for name, texts in vars(_remarks).items():
        texts[:] = dict.fromkeys([*texts, *getattr(remarks, name)])


def take_remarks() -> Remarks:
    """Those made so far, which are then forgotten."""
    taken = Remarks(**{name: list(texts) for name, texts in vars(_remarks).items()})
    for texts in vars(_remarks).values():
        texts.clear()
    return taken


@contextmanager
def _entering(stage: Stage) -> Iterator[None]:
    global _stage
    outer, _stage = _stage, stage
    link.send(link.MessageKind.STAGE, _stage)
    try:
        yield
    finally:
        _stage = outer
        link.send(link.MessageKind.STAGE, _stage)


@contextmanager
def excusing(excuses: Excuses) -> Iterator[None]:
    global _excuses
    outer, _excuses = _excuses, excuses
    try:
        yield
    finally:
        _excuses = outer


def excuses() -> Excuses:
    """Those in force. Within a scenario no other is independent, since the outer one may need it."""
    return replace(_excuses, independent=()) if _stage.scenario else _excuses


def goes_on_after(violation: Violation) -> bool:
    """Whether a known deviation covers it. If so, it is kept for the report."""
    if covered := _excuses.cover(violation.scenario, violation.finding):
        violation.scenario = _excuses.full_name(violation.scenario)
        add_remarks(Remarks(excused=[violation]))
    return covered


def has_gone_on() -> bool:
    """Whether the clause, as far as this process knows, has gone past a known deviation."""
    return bool(_remarks.excused)


@contextmanager
def scenario(text: str, independent: bool = False) -> Iterator[None]:
    """Name what is being tried, for any violation that it leads to.

    If nothing later depends on it, a known deviation ends only this block, and the clause goes on.
    """
    independent = independent or matches(text, excuses().independent)
    if _excuses.scopes:
        add_remarks(Remarks(tried=[_excuses.full_name(text)]))
    try:
        with _entering(replace(_stage, scenario=text)):
            yield
    except Violation as violation:
        violation.scenario = violation.scenario or text
        if not (independent and goes_on_after(violation)):
            raise


@contextmanager
def sweep(what: str) -> Iterator[Callable[[str], AbstractContextManager[None]]]:
    """Gives an independent `scenario` that counts, and notes how many were tried."""
    tried = 0

    def point(text: str) -> AbstractContextManager[None]:
        nonlocal tried
        tried += 1
        return scenario(text, independent=True)

    try:
        yield point
    finally:
        if tried:
            note(f"{what} tried: {tried}")


@contextmanager
def under_test(operation: str, extra_seconds: float = 0.0) -> Iterator[None]:
    """The operation must end, and must not raise. `extra_seconds` lengthens the deadline.

    An empty `operation` marks nothing, so that one function can serve as its own control.
    """
    try:
        with _entering(replace(_stage, operation=operation, extra_seconds=extra_seconds)):
            yield
    except BaseException as error:  # torch.distributed.checkpoint's error is no Exception
        if not operation or isinstance(error, KeyboardInterrupt | GeneratorExit):
            raise
        _reraise_unless_frameworks(error)
        traceback.print_exception(error)
        raise Violation(operation, "it succeeds", f"it raised {describe(error)}", see_output=True) from error


@contextmanager
def as_control(failure: str, see: str) -> Iterator[None]:
    """A violation in here is another clause's, and leaves this one unmeasured."""
    try:
        with excusing(Excuses()):
            yield
    except Violation as violation:
        raise NotRun(f"{failure} ({violation.subject}: {violation.actual}); see {see}") from None


def attempt(
    action: Callable[[], T], catch: tuple[type[BaseException], ...] = (Exception, SystemExit)
) -> tuple[T | None, BaseException | None]:
    """The action's value or the framework's exception, for operations that may rightly raise."""
    try:
        return action(), None
    except catch as error:
        _reraise_unless_frameworks(error)
        return None, error


def _reraise_unless_frameworks(error: BaseException) -> None:
    if isinstance(error, Violation | NoVerdict | Runaway):
        raise error
    if _is_adapter_bug(error):
        traceback.print_exception(error)
        raise AdapterError(f"the adapter raised {describe(error)}") from error


class Guarded(Generic[T]):
    """An adapter's method that a framework's worker will call. The framework would hide whose bug it was."""

    def __init__(self, method: Callable[[], T]) -> None:
        self._method = method
        self._ledger = _ADAPTER_BUG_FILE.absolute()

    def __call__(self) -> T:
        try:
            return self._method()
        except Exception as error:
            if _is_adapter_bug(error):
                # Renamed into place: the framework may kill a second worker in the middle of its write.
                draft = self._ledger.with_suffix(f".{os.getpid()}.{threading.get_native_id()}")
                draft.write_text(describe(error), errors="replace")
                draft.replace(self._ledger)
            raise


def raise_recorded_adapter_bug() -> None:
    if _ADAPTER_BUG_FILE.exists():
        raise AdapterError(f"the adapter raised {_ADAPTER_BUG_FILE.read_text()} in a worker")


def _is_adapter_bug(error: BaseException) -> bool:
    origin = traceback.extract_tb(error.__traceback__)[-1].filename
    return isinstance(error, _ADAPTER_BUGS) and (origin.startswith(_SUITE) or origin in _adapter_files(Part))


def is_adapters(error: BaseException) -> bool:
    """Whether an adapter raised it, a shipped one or not, rather than a clause or the harness."""
    origin = traceback.extract_tb(error.__traceback__)[-1].filename
    return not origin.startswith(_SUITE) or origin.startswith((f"{_SUITE}adapters/", f"{_SUITE}pytorch/"))


def _adapter_files(base: type[Part]) -> set[str | None]:
    files = {getattr(sys.modules.get(base.__module__), "__file__", None)}
    return files.union(*(_adapter_files(subclass) for subclass in base.__subclasses__()))


def describe(error: BaseException) -> str:
    """An exception on one line."""
    text = " ".join(str(error).split())
    if len(text) > _LONGEST_DESCRIPTION:
        text = text[:_LONGEST_DESCRIPTION] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def messages_of(error: BaseException | None) -> str:
    """All that an exception says, with its causes and notes, but without source lines."""
    chain: list[BaseException] = []
    pending = [error]
    while pending:
        current = pending.pop()
        if current is not None and not any(current is seen for seen in chain):
            chain.append(current)
            pending += [current.__cause__, current.__context__, *getattr(current, "exceptions", ())]
    return "".join(line for each in chain for line in traceback.format_exception_only(each))
