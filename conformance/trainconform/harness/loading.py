"""Imports an adapter and checks its declarations. Runs only in the server and its children."""

import importlib
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainconform.backend import Backend, Glue, NotRun, Option
from trainconform.backend.gaps import Gap, declared_gaps
from trainconform.errors import UsageError, did_you_mean
from trainconform.harness import cuda

_SET_UP = ("__init__", "warm_up", "fork_safe")


@dataclass(frozen=True)
class Target:
    """Where an adapter is."""

    module: str
    attribute: str
    install: str = ""
    """The command that installs its framework, if we know it."""
    tested_versions: dict[str, str] = field(default_factory=dict)
    """For a shipped adapter, the tested versions of its framework and of the packages that go with it."""

    def __str__(self) -> str:
        return f"{self.module}:{self.attribute}"


@dataclass(frozen=True)
class Graded:
    """What a report says of its backend."""

    name: str
    version: str
    device: str
    packages: dict[str, str] = field(default_factory=dict)
    options: list[str] = field(default_factory=list)
    glue: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    store: str = ""
    """The value of `--store`. Empty if the checkpoints were on a disk."""

    @property
    def title(self) -> str:
        packages = "".join(f", {name} {version}" for name, version in self.packages.items())
        # An audited command has neither a version nor a device.
        title = f"{self.name} {self.version}{packages} on {self.device}" if self.device else self.name
        return f"{title}, saving to {self.store}" if self.store else title


@dataclass(frozen=True, kw_only=True)
class BackendInfo(Graded):
    """A backend's declarations, as plain data."""

    takes_urls: bool = False
    paddle_conventions: bool
    fork_safe: bool
    known_deviations: Path | None
    clause_glue: tuple[Glue, ...] = ()
    """Those of `glue` that name clauses."""
    documented_options: tuple[Option, ...] = ()
    gaps: dict[str, Gap] = field(default_factory=dict)
    guests: tuple[str, ...] = ()
    """The backends of those options that its server can run too, which spares them the framework's import."""


def load_backend(target: Target, device: str, store: str = "") -> tuple[Backend, BackendInfo]:
    try:
        backend_class = _find_class(target)
        if device not in backend_class.devices:
            offered = ", ".join(backend_class.devices)
            raise UsageError(f"{target} does not run on {device!r}; its devices are: {offered}")
        backend = backend_class(device)
        if store and "s3" in backend.stores:
            backend.use_store()
        return backend, _declarations(backend, target, device, store)
    except UsageError:
        raise
    except NotRun as error:
        raise UsageError(cannot_run(device, error)) from None
    except ModuleNotFoundError as error:
        raise UsageError(_missing_module(target, error.name or str(error))) from None
    except (Exception, SystemExit) as error:
        raise UsageError(f"{target} raised while it was loaded:\n{_users_traceback(error)}") from None


def warm_up(backend: Backend, target: Target) -> None:
    try:
        backend.warm_up()
    except (Exception, SystemExit) as error:
        raise UsageError(f"{target} raised in warm_up():\n{_users_traceback(error)}") from None


def cannot_run(device: str, reason: object) -> str:
    return f"the backend cannot run on {device} here: {reason}"


def _find_class(target: Target) -> type[Backend]:
    module = importlib.import_module(target.module)
    if not hasattr(module, target.attribute):
        hint = did_you_mean(target.attribute, dir(module))
        raise UsageError(f"module {target.module!r} has no {target.attribute!r}.{hint}")
    found = getattr(module, target.attribute)
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise UsageError(f"{target} is not a subclass of trainconform.backend.Backend")
    return found


def _declarations(backend: Backend, target: Target, device: str, store: str) -> BackendInfo:
    for name in ("name", "version"):
        value = getattr(backend, name)
        if not (isinstance(value, str) and value):
            raise UsageError(f"{target} must set `{name}` to a string; found {value!r}")
    for name, items in (("options", "strings"), ("glue", "strings"), ("documented_options", "Option")):
        value = getattr(backend, name)
        if not isinstance(value, list | tuple):
            raise UsageError(f"{target} must set `{name}` to a list or tuple of {items}; found {value!r}")
    return BackendInfo(
        name=str(backend.name),
        version=str(backend.version),
        device=device,
        packages={str(name): str(version) for name, version in backend.packages.items()},
        options=[str(option) for option in backend.options],
        glue=[str(job.text if isinstance(job, Glue) else job) for job in backend.glue],
        notes=_untested_versions(backend, target),
        store=store,
        takes_urls="s3" in backend.stores,
        paddle_conventions=bool(backend.paddle_conventions),
        fork_safe=bool(backend.fork_safe) and not cuda.has_started(),
        known_deviations=Path(backend.known_deviations).absolute() if backend.known_deviations else None,
        clause_glue=tuple(
            Glue(str(job.text), _globs(job, "touches", target), _globs(job, "does", target))
            for job in backend.glue
            if isinstance(job, Glue)
        ),
        documented_options=_documented_options(backend, target),
        gaps=declared_gaps(backend),
        guests=() if store else _guests(backend, target),
    )


def _guests(backend: Backend, target: Target) -> tuple[str, ...]:
    """Two classes of one module leave a server in the same state, if they set up nothing of their own."""
    classes = {f"{target.module}:{name}": each for name, each in vars(sys.modules[target.module]).items()}

    def is_guest(kind: Any) -> bool:
        is_backend = isinstance(kind, type) and issubclass(kind, Backend)
        return is_backend and all(getattr(kind, name) is getattr(type(backend), name) for name in _SET_UP)

    # The same `__init__` may still act on its class's attributes.
    options = backend.documented_options if type(backend).__init__ is Backend.__init__ else ()
    return tuple(each.backend for each in options if is_guest(classes.get(each.backend)))


def _untested_versions(backend: Backend, target: Target) -> list[str]:
    return [
        f"trainconform was tested with {name} {tested}, and this is {version}. "
        "Known deviations that are listed for other versions do not apply."
        for name, version in {backend.name: backend.version, **backend.packages}.items()
        # A build such as 2.0+cpu is the same release as 2.0.
        if (tested := target.tested_versions.get(name)) and str(version).partition("+")[0] != tested
    ]


def _documented_options(backend: Backend, target: Target) -> tuple[Option, ...]:
    options: dict[str, Option] = {}
    for each in backend.documented_options:
        if not (isinstance(each, Option) and isinstance(each.name, str) and isinstance(each.backend, str)):
            raise UsageError(
                f"each of the `documented_options` of {target} must be like "
                f'Option("safe=True", "module:Class", ["crash.*"]); found {each!r}'
            )
        if not each.name or each.name in options:
            raise UsageError(f"each option of {target} needs a name of its own; found {each.name!r}")
        options[each.name] = Option(each.name, each.backend, _globs(each, "clauses", target))
    return tuple(options.values())


def _globs(declaration: Glue | Option, name: str, target: Target) -> tuple[str, ...]:
    value = getattr(declaration, name)
    globs = [value] if isinstance(value, str) else value
    if not (isinstance(globs, list | tuple) and all(isinstance(glob, str) for glob in globs)):
        raise UsageError(f"in {target}, `{name}` must list clause ids or globs; found {declaration!r}")
    return tuple(globs)


def _missing_module(target: Target, missing: str) -> str:
    if f"{target.module}.".startswith(f"{missing}."):
        return f"no module {missing!r} in the current folder or on the import path"
    cure = f" Install it with: {target.install}" if target.install else ""
    return f"{target} needs the module {missing!r}, which is not installed.{cure}"


def _users_traceback(error: BaseException) -> str:
    shown = traceback.TracebackException.from_exception(error)
    ours = (__file__, importlib.__file__, "<frozen importlib")
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(ours)]
    return "".join(shown.format()).rstrip()
