"""What to audit and how: the user's command and options, validated."""

import math
import shlex
import shutil
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from trainconform.clause import Clause
from trainconform.errors import UsageError
from trainconform.faults import strace
from trainconform.shell import command_line
from trainconform.stores import require_store

OUT = "{out}"
LATEST = "{latest}"
DEFAULT_TIMEOUT = 300.0
DEFAULT_GRACE = 30.0


@dataclass(frozen=True)
class AuditPlan:
    command: Sequence[str]
    results: Sequence[str] = ()
    """Globs, relative to `{out}` or else to the current folder. With none, the audit chooses."""
    resume_args: Sequence[str] = ()
    rtol: float = 0.0
    thorough: bool = False
    keep: bool = False
    timeout: float | None = None
    workers: int | None = None
    """None for as many as fit in the machine."""
    ignore: Sequence[str] = ()
    saves: int | None = None
    allow_write: Sequence[str] = ()
    grace: float = DEFAULT_GRACE
    store: str = ""
    """The kind of object store in which `{out}` is, or "" for a disk."""
    overrides: Collection[str] = ()
    """The options in pyproject.toml that the command line replaces. A rerun reads that file too."""

    def __post_init__(self) -> None:
        if sys.platform != "linux":
            raise UsageError("the audit can inject faults only on Linux; on Windows, use WSL")
        if not self.command:
            raise UsageError("there is no command; give it after `--`, as in: -- python train.py")
        if len(self.command) == 1 and " " in self.command[0] and not shutil.which(self.command[0]):
            raise UsageError("the command is one quoted string, but no shell runs it; leave out the quotes")
        if any(LATEST in word for word in self.command):
            raise UsageError(f"{LATEST} belongs in --resume-args, since a first run has no checkpoint")
        if not self.has_out and any(OUT in word for word in self.resume_args):
            raise UsageError(
                f"--resume-args has {OUT}, but the command does not; use a relative path or {LATEST}"
            )
        if OUT not in self.command[0] and not shutil.which(self.command[0]):
            problem = "is not executable" if Path(self.command[0]).is_file() else "was not found"
            raise UsageError(f"the command cannot start: {self.command[0]!r} {problem}")
        if not self.has_out and (why := strace.why_unavailable()):
            raise UsageError(
                f"the audit needs strace to keep the command away from your files, and {why}. "
                f"Or put {OUT} in place of the command's checkpoint folder"
            )
        if self.store:
            self._check_store()
        if self.saves is not None and self.saves < 2:
            raise UsageError(f"--saves must be 2 or more, and 4 works best; found {self.saves}")
        for folder in map(Path, self.allow_write):
            if Path.cwd().is_relative_to(folder.resolve()):
                raise UsageError(
                    f"--allow-write {folder} would expose the current folder; name a narrower one"
                )
        for glob in map(PurePath, self.globs):
            if glob.is_absolute() or ".." in glob.parts or not glob.parts:
                where = OUT if self.has_out else "the current folder"
                raise UsageError(
                    f"--result names files inside {where}, such as 'final.*'; found {str(glob)!r}"
                )
            if any("**" in part and part != "**" for part in glob.parts):
                raise UsageError(f"in --result, ** must stand alone between slashes; found {str(glob)!r}")
        if not all(key.strip() for key in self.ignore):
            raise UsageError("--ignore needs the name of a value, such as 'config.run_name'")
        if not 0 <= self.rtol < math.inf:
            raise UsageError(f"--rtol must be a number, 0 or more; found {self.rtol}")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout must be a number of seconds above 0; found {self.timeout}")
        if not 0 < self.grace < math.inf:
            raise UsageError(f"--grace must be a number of seconds above 0; found {self.grace}")

    def _check_store(self) -> None:
        require_store(self.store)
        if not self.has_out:
            raise UsageError(f"--store needs {OUT} in the command, in place of its s3:// URL")
        if why := strace.why_unavailable():
            raise UsageError(f"--store needs strace to keep a restart from the first run's files, and {why}")

    @property
    def has_out(self) -> bool:
        return any(OUT in word for word in self.command)

    @property
    def runs_in_a_copy(self) -> bool:
        """Whether the command runs in a private copy of the current folder."""
        return bool(self.store) or not self.has_out

    @property
    def names_latest(self) -> bool:
        return any(LATEST in word for word in self.resume_args)

    @property
    def globs(self) -> list[str]:
        return [glob.removeprefix(f"{OUT}/") for glob in self.results]

    def advice_on_resume_args(self) -> str:
        """For a restart that has read no checkpoint."""
        if not self.resume_args:
            return f"It may need a flag to resume: give that in --resume-args, as in '--resume {LATEST}'."
        advice = "It may need another flag in --resume-args."
        if any(set(word) & set("*?[$`") for word in self.resume_args):
            advice += f" No shell expands them, so write {LATEST} for the newest checkpoint, not a glob."
        script = self.command[self.command.index("-c") + 1 :][:1] if "-c" in self.command else []
        if script and PurePath(self.command[0]).name.endswith("sh"):
            advice += (
                " They are added to the shell's arguments, so its script must pass them on, as in: "
                """sh -c 'python train.py "$@"' sh"""
            )
        return advice

    def rerun_command(self, clause: Clause) -> str:
        def flag(name: str, value: str, is_set: object) -> list[str]:
            return [f"--{name}", value] if is_set or name in self.overrides else []

        words = ["trainconform", "audit", "--select", clause.id, *flag("level", clause.level, False)]
        words += [f"--result={glob}" for glob in self.results]
        if self.resume_args or "resume-args" in self.overrides:
            words.append(f"--resume-args={shlex.join(self.resume_args)}")
        words += [f"--ignore={key}" for key in self.ignore]
        words += [f"--allow-write={folder}" for folder in self.allow_write]
        words += flag("store", self.store, self.store)
        words += ["--saves", str(self.saves)] if self.saves else []
        words += flag("rtol", repr(self.rtol), self.rtol)
        words += ["--timeout", f"{self.timeout:g}"] if self.timeout else []
        words += flag("grace", f"{self.grace:g}", self.grace != DEFAULT_GRACE)
        words += ["--thorough"] if self.thorough else []
        # The command may not be safe to run twice at once.
        words += ["-n", str(self.workers)] if self.workers else []
        return command_line([*words, "--", *self.command])
