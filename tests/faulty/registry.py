from dataclasses import dataclass

from plain.bucket import BucketTrainer, OnBoto3
from trainconform.backend import Backend
from trainconform.harness.remote import PART_METHODS


@dataclass(frozen=True)
class Fault:
    clause: str
    evidence: str
    backend: type[Backend]
    needs_strace: bool


FAULTS = {}


def fails(clause, evidence, needs_strace=False):
    """Register a part as a backend that must violate `clause`, with `evidence` in the scenario or message."""

    def register(part):
        (method,) = (method for kind, method in PART_METHODS.items() if issubclass(part, kind))
        on_store = issubclass(part, BucketTrainer)
        members = {
            "name": part.__name__,
            "version": "1.0",
            "paddle_conventions": True,
            **({"stores": ("s3",), "use_store": OnBoto3.use_store} if on_store else {}),
            method: lambda _: part(),
        }
        assert part.__name__ not in FAULTS
        FAULTS[part.__name__] = Fault(
            clause, evidence, type(part.__name__, (Backend,), members), needs_strace
        )
        return part

    return register
