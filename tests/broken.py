"""Adapters that are broken themselves. None of them may be taken for a pass, or for the framework's fault."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from plain import PlainBackend, PlainLoader, PlainMonitor, PlainState, PlainTrainer
from trainconform.backend import NotRun, Snapshot


def having(part, method, replacement):
    """The plain backend with one method of one part replaced."""
    name = {PlainState: "state", PlainTrainer: "trainer", PlainLoader: "loader", PlainMonitor: "monitor"}[
        part
    ]
    changed = type(part.__name__, (part,), {method: replacement, "__module__": __name__})
    return type("Broken", (PlainBackend,), {name: lambda _: changed()})


def raising(error):
    def fail(*_):
        raise error

    return fail


def returning(value):
    return lambda *_: value


def hang(*_):
    time.sleep(600)


def segfault(*_):
    ctypes.string_at(0)


def hang_with_descendants(*_):
    """Starts a child, and a daemon that leaves our session, and lists them in the file $PIDS."""
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    pids = [os.getppid(), os.getpid(), subprocess.Popen(sleeper).pid]
    pids.append(subprocess.Popen(sleeper, start_new_session=True).pid)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    draft = Path(f"{os.environ['PIDS']}.{os.getpid()}")
    draft.write_text(" ".join(map(str, pids)))
    draft.rename(os.environ["PIDS"])
    hang()


def kill_the_supervisor(*_):
    os.kill(os.getppid(), signal.SIGKILL)
    hang()


def typo_under_test(self, model, state):
    return self.no_such_method() if len(state) < 4 else PlainState.set_state(self, model, state)


def segfault_under_test(self, model, state):
    return segfault() if len(state) < 4 else PlainState.set_state(self, model, state)


# Only state.wrapper-round-trip calls `wrap`.
Hangs = having(PlainState, "wrap", hang)
HangsWithDescendants = having(PlainState, "wrap", hang_with_descendants)
Segfaults = having(PlainState, "wrap", segfault)
Exits = having(PlainState, "wrap", lambda *_: os._exit(3))
CallsSysExit = having(PlainState, "wrap", raising(SystemExit(0)))
Raises = having(PlainState, "wrap", raising(KeyError("wrap is broken")))
RaisesMarkup = having(PlainState, "wrap", raising(ValueError("[bold]x[/] <a>&\x1b[2J\x00 \udcff é")))
KillsTheSupervisor = having(PlainState, "wrap", kill_the_supervisor)
LacksALibrary = having(PlainState, "wrap", raising(NotRun("needs libfoo: pip install foo")))

TypoUnderTest = having(PlainState, "set_state", typo_under_test)
SegfaultsUnderTest = having(PlainState, "set_state", segfault_under_test)

ReadsNothing = having(PlainState, "read", returning(None))
ReadsOtherNames = having(PlainState, "read", returning({"weight": 1}))
StateIsAList = having(PlainState, "get_state", returning([1, 2]))
ArraysAreText = having(PlainState, "array", returning("1.0"))
StepsDoNothing = having(PlainState, "step", returning(None))
OverwritesNothing = having(PlainState, "overwrite", returning(None))
OverwritesNothing.paddle_conventions = True
AlwaysFailsToTrain = having(PlainTrainer, "train", raising(OSError("no such device")))
TrainsNothing = having(PlainTrainer, "train", lambda self, plan, probe: plan.net.weights())
CountsFromOne = having(
    PlainTrainer,
    "train",
    lambda self, plan, probe: probe.update(1, [0], 0.1, plan.net.weights()) or plan.net.weights(),
)
ListsNoSnapshots = having(PlainTrainer, "snapshots", returning([]))
ListsSteps = having(
    PlainTrainer, "snapshots", lambda self, directory: [] if hasattr(self, "plan") else [960, 970]
)
ListsInventedFiles = having(
    PlainTrainer,
    "snapshots",
    lambda self, directory: [] if hasattr(self, "plan") else [Snapshot(2, directory / "x")],
)
MisspellsAFeature = having(PlainTrainer, "supports", ("save_evry",))
SupportsNothing = having(PlainTrainer, "supports", ())
BatchesAreNone = having(PlainLoader, "epoch", returning([None]))
HasNoBatches = having(PlainLoader, "epoch", returning([]))
WorkerCountIsText = having(PlainLoader, "workers", returning("many"))
WatchesWithNothing = having(PlainMonitor, "watch", returning(None))


class LoaderWithATypo(PlainLoader):
    def draw(self):
        return self.generator.random() if os.getpid() == os.getsid(0) else self.generater.random()


class TypoInAWorker(PlainBackend):
    def loader(self):
        return LoaderWithATypo()


class SavesAtTheEnd(PlainTrainer):
    """It writes nothing while the suite watches its save."""

    def save(self):
        if self.done == self.limit() - 1:
            self.pending = self.done, self.state()

    def finalize(self):
        if self.plan.save_every:
            self.write(*self.pending)


class IsNeverHit(PlainBackend):
    def trainer(self):
        return SavesAtTheEnd()


class PartIsAClass(PlainBackend):
    def state(self):
        return PlainState


class Nameless(PlainBackend):
    name = ""


class FailsToStart(PlainBackend):
    def __init__(self, device):
        raise ValueError("no licence")


class ImportsAfresh(PlainBackend):
    """A framework that does not survive a fork."""

    fork_safe = False
    imported_in = os.getpid()

    def state(self):
        assert os.getpid() == self.imported_in
        return super().state()
