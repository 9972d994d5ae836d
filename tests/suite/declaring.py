"""Backends that declare glue and options, or that this machine keeps from running in full."""

import os
from pathlib import Path

from faulty import RoundsToHalf
from plain import PlainBackend
from plain.state import PlainState
from trainconform.backend import Glue, Missing, NotRun, Option
from trainconform.harness import verdict


def _doing(action):
    class State(PlainState):
        def build(self, *arguments):
            action()
            return super().build(*arguments)

    return type("Doing", (PlainBackend,), {"state": lambda self: State()})


def _raise(error):
    raise error


Lacking = _doing(lambda: _raise(Missing("needs libfoo:\npip install foo")))
LackingAsDocumentedBefore = _doing(lambda: _raise(NotRun("needs libfoo: pip install foo")))
Incomplete = _doing(lambda: verdict.incomplete("no tracer; apt install tracer"))
Partial = _doing(lambda: verdict.partial("2 of 9 points"))


class Glued(PlainBackend):
    glue = (
        "names the files",
        Glue("copies the buffers", touches=["state.round-*"], does="state.buffers"),
    )


class WithOptions(RoundsToHalf):
    documented_options = (
        Option("exact=True", "plain:PlainBackend", ["state.*"]),
        Option("useless=True", "faulty:RoundsToHalf", ["state.round-trip"]),
        Option("absent=True", "plain:Absent", ["state.round-trip"]),
        Option("untraced=True", "suite.declaring:Incomplete", ["state.round-trip"]),
        Option("elsewhere=True", "plain:PlainBackend", ["loader"]),
    )


class MisspeltGlue(PlainBackend):
    glue = (Glue("copies", does=["state.bufers"]),)


class MisspeltOption(PlainBackend):
    documented_options = (Option("x", "plain:PlainBackend", ["stat.*"]),)


class OptionGivenAsClass(PlainBackend):
    documented_options = (Option("x", PlainBackend, ["state.*"]),)


_IMPORTED_BY = os.getpid()
_set_up = []


def _tell(name):
    with Path(os.environ["BACKEND_LOG"]).open("a") as log:
        print(name, _IMPORTED_BY, *_set_up, file=log)


class Host(RoundsToHalf):
    """Each of these tells `BACKEND_LOG` which process imported it, and what was set up there."""

    documented_options = tuple(
        Option(name, f"{__name__}:{name}", ["state.round-trip"])
        for name in ("Guest", "SameFault", "NamelessGuest", "WithInit")
    )

    def warm_up(self):
        _set_up.append("warm")

    def start(self):
        _tell(type(self).__name__)


class Guest(Host):
    state = PlainBackend.state


class SameFault(Host):
    pass


class NamelessGuest(Host):
    name = ""


class WithInit(Guest):
    def __init__(self, device):
        super().__init__(device)
        _set_up.append("init")


class HostWithInit(WithInit):
    state = RoundsToHalf.state
    documented_options = Host.documented_options[:1]


class FailsToWarmUp(PlainBackend):
    def warm_up(self):
        raise ValueError("no cache")
