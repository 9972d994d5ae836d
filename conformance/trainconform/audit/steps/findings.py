"""One way in which a restart does not go on from where the uninterrupted run was."""

from dataclasses import dataclass, field
from enum import Enum, auto

from trainconform.audit.steps.trace import Holder


class Saved(Enum):
    """What the checkpoint shows about the lost state."""

    UNKNOWN = auto()
    NO = auto()
    NOT_LOADED = auto()
    AT_ANOTHER_TIME = auto()
    """The checkpoint holds the restart's value, and not the uninterrupted run's."""


@dataclass(frozen=True)
class Finding:
    kind: str
    """A holder's kind, "number", or one that advice.py has a fixed sentence for."""
    text: str
    """What differs. It follows the holder's name, if there is one."""
    name: str = ""
    holder: Holder | None = None
    saved: Saved = Saved.UNKNOWN
    values: list[str] = field(default_factory=list)
    """The names of the holder's values that differ, for `--ignore`."""
    is_lasting: bool = False
    """Whether it is training state that is still wrong at the last step that can be compared."""
    is_cause: bool = True
    """False if nothing shows that training depends on it."""

    @property
    def is_variable(self) -> bool:
        """Whether `name` is an expression of the script."""
        return bool(self.holder and self.holder.type) and not self.name.startswith("<")

    @property
    def short_name(self) -> str:
        return self.holder.type if self.holder and self.name.startswith("<") else self.name

    @property
    def subject(self) -> str:
        if not self.holder or not self.holder.type:
            return self.name
        made = f"made at {self.holder.place}" if self.holder.place else ""
        if self.is_variable:
            return f"`{self.name}` ({', '.join(filter(None, [self.holder.type, made]))})"
        return f"the {self.holder.type} ({made})" if made else f"the {self.holder.type}"

    def __str__(self) -> str:
        return f"{self.subject} {self.text}".strip()
