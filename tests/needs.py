"""What tests need of the machine. Without it they are skipped, but under CI they fail."""

import functools
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from trainconform.faults import strace

_MODULES = {
    "browser": ["playwright"],
    "cupy": ["cupy"],
    "heavy_audit": ["lightning", "transformers", "accelerate"],
    "mpi": ["mpi4py"],
    "paddle": ["paddle", "paddlespeech"],
    "torch": ["torch", "torchdata"],
    "fsdp": ["torch", "torchdata"],
    "transformers": ["transformers", "accelerate"],
    "deepspeed": ["deepspeed", "torchdata"],
    "lightning": ["lightning"],
    "ignite": ["ignite"],
    "accelerate": ["accelerate"],
    "ppe": ["pytorch_pfn_extras"],
    "mmengine": ["mmengine"],
    "datasets": ["datasets", "torchdata"],
    "litdata": ["litdata"],
    "keras": ["keras"],
    "orbax": ["orbax"],
    "s3": ["moto", "flask_cors", "boto3", "obstore", "s3fs"],
    "store_runs": ["moto", "s3fs", "lightning", "torchdata"],
    "seaweedfs": ["boto3", "obstore", "s3fs"],
}
# Any one of these will do.
_PROGRAMS = {
    "browser": ["chromium", "google-chrome", "chromium-browser"],
    "cupy": ["g++"],
    "seaweedfs": ["weed"],
    "mpi": ["mpiexec", str(Path(sys.executable).with_name("mpiexec"))],
}


def under_ci():
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


@functools.cache
def missing_for(marker):
    """The modules and programs that tests with this marker need, and that are not installed."""
    missing = [module for module in _MODULES.get(marker, []) if not find_spec(module)]
    if marker in _PROGRAMS and not any(map(shutil.which, _PROGRAMS[marker])):
        missing.append(_PROGRAMS[marker][0])
    return missing


def missing_tools():
    """Why tests with no marker would be skipped, or would check less."""
    reasons = [strace.why_unavailable(), not shutil.which("g++") and "g++ is not installed"]
    return list(filter(None, reasons))
