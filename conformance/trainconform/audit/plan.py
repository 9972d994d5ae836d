"""What to audit and how: the user's command and options, validated."""

import math
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from trainconform.errors import UsageError

OUT = "{out}"
DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True)
class AuditPlan:
    command: Sequence[str]
    results: Sequence[str]
    """Globs, relative to the output folder."""
    resume_args: Sequence[str] = ()
    rtol: float = 0.0
    thorough: bool = False
    keep: bool = False
    timeout: float | None = None
    workers: int = 1
    ignore: Sequence[str] = ()

    def __post_init__(self) -> None:
        if sys.platform != "linux":
            raise UsageError("the audit can inject faults only on Linux; on Windows, use WSL")
        if not self.command:
            raise UsageError(
                f"there is no command; give it after `--`, as in: -- python train.py --out {OUT}"
            )
        if len(self.command) == 1 and " " in self.command[0] and not shutil.which(self.command[0]):
            raise UsageError("the command is one quoted string, but no shell runs it; leave out the quotes")
        if not any(OUT in word for word in self.command):
            raise UsageError(f"the command has no {OUT}; put that in place of its checkpoint folder")
        if OUT not in self.command[0] and not shutil.which(self.command[0]):
            problem = "is not executable" if Path(self.command[0]).is_file() else "was not found"
            raise UsageError(f"the command cannot start: {self.command[0]!r} {problem}")
        for glob in map(PurePath, self.globs):
            if glob.is_absolute() or ".." in glob.parts or not glob.parts:
                raise UsageError(f"--result names files inside {OUT}, such as 'final.*'; found {str(glob)!r}")
            if any("**" in part and part != "**" for part in glob.parts):
                raise UsageError(f"in --result, ** must stand alone between slashes; found {str(glob)!r}")
        if not all(key.strip() for key in self.ignore):
            raise UsageError("--ignore needs the name of a value, such as 'config.run_name'")
        if not 0 <= self.rtol < math.inf:
            raise UsageError(f"--rtol must be a number, 0 or more; found {self.rtol}")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout must be a number of seconds above 0; found {self.timeout}")

    @property
    def globs(self) -> list[str]:
        return [glob.removeprefix(f"{OUT}/") for glob in self.results]

    def rerun_command(self, clause_id: str) -> str:
        words = ["trainconform", "audit", "--select", clause_id]
        words += [word for glob in self.results for word in ("--result", glob)]
        words += [f"--resume-args={shlex.join(self.resume_args)}"] if self.resume_args else []
        words += [f"--ignore={key}" for key in self.ignore]
        words += ["--rtol", repr(self.rtol)] if self.rtol else []
        words += ["--timeout", f"{self.timeout:g}"] if self.timeout else []
        words += ["--thorough"] if self.thorough else []
        return shlex.join([*words, "--", *self.command])
