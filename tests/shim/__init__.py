"""Runs unchanged CUDA source on the CPU, with g++. scheduler.h says how, and language.h how much of CUDA."""

import ctypes
import functools
import hashlib
import itertools
import math
import os
import platform
import re
import subprocess
import tempfile
import threading
from pathlib import Path

_HERE = Path(__file__).parent
# Chosen on import, because a clause's process has a temporary folder of its own.
_CACHE = Path(tempfile.gettempdir()) / f"trainref-shim-{os.getuid()}"
_COMPILER = (
    *("g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-gnu-unique"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fcf-protection=none"),
)
_ENTRY_POINT = re.compile(r'extern\s+"C"\s+__global__\s+void\s+(\w+)')

# CUDA's limits.
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_PARAMETER_BYTES = 4096


class BuildError(RuntimeError):
    """The source does not compile."""


class LaunchError(RuntimeError):
    """A GPU would refuse this launch, or its behaviour would be undefined."""


def _renew_lock():
    global _lock
    _lock = threading.Lock()


_renew_lock()
os.register_at_fork(after_in_child=_renew_lock)


class Library:
    """The kernels of one source."""

    def __init__(self, path, names):
        # PyDLL keeps the interpreter's lock during a call, so no thread forks in the middle of a launch.
        library = ctypes.PyDLL(str(path))
        self._kernels = {name: _Kernel(library, name) for name in names}

    def parameter_sizes(self, name):
        """Return the size in bytes of each parameter."""
        return list(self._kernel(name).sizes)

    def launch(self, name, grid, block, arguments, reverse=False):
        """Run a kernel on its parameters' raw bytes. `reverse` flips the order of threads and blocks."""
        kernel = self._kernel(name)
        sizes = [len(argument) for argument in arguments]
        if sizes != kernel.sizes:
            raise LaunchError(f"{name} takes parameters of {kernel.sizes} bytes, but got {sizes}")
        if kernel.total > _MAX_PARAMETER_BYTES:
            raise LaunchError(f"{name} has {kernel.total} bytes of parameters, over {_MAX_PARAMETER_BYTES}")
        shape = (*_dimensions("grid", grid, _MAX_GRID), *_dimensions("block", block, _MAX_BLOCK))
        if math.prod(block) > _MAX_THREADS:
            raise LaunchError(f"a block of {block} has over {_MAX_THREADS} threads")
        values = (ctypes.c_char_p * len(arguments))(*map(bytes, arguments))
        with _lock:
            error = kernel.launch((ctypes.c_uint * 6)(*shape), values, int(reverse))
        if error:
            raise LaunchError(f"{name}: {error.decode()}")

    def _kernel(self, name):
        if name not in self._kernels:
            raise LaunchError(f"no kernel is named {name!r}; there are {sorted(self._kernels)}")
        return self._kernels[name]


class _Kernel:
    def __init__(self, library, name):
        self.launch = library[f"shim_launch_{name}"]
        self.launch.restype = ctypes.c_char_p
        layout = library[f"shim_layout_{name}"]
        layout.restype = ctypes.POINTER(ctypes.c_int)
        numbers = list(itertools.takewhile(bool, layout()))
        self.sizes = numbers[::2]
        self.total = 0
        for size, alignment in zip(self.sizes, numbers[1::2], strict=True):
            self.total += -self.total % alignment + size


def _dimensions(what, given, limits):
    full = (*given, 1, 1)[:3]
    if not 1 <= len(given) <= 3 or not all(1 <= n <= limit for n, limit in zip(full, limits, strict=True)):
        raise LaunchError(f"a {what} of {given} is not between (1, 1, 1) and {limits}")
    return full


@functools.cache
def build(source):
    """Compile CUDA source, unless this process or an earlier one has."""
    names = _ENTRY_POINT.findall(re.sub(r"//.*", "", source))
    program = "\n".join(
        [
            (_HERE / "language.h").read_text(),
            'namespace cuda {\n#line 1 "source.cu"',
            source,
            '}\n#line 1 "scheduler.h"',
            (_HERE / "scheduler.h").read_text(),
            *(f"SHIM_ENTRY({name})" for name in names),
        ]
    )
    digest = hashlib.sha256(repr((program, _COMPILER, platform.machine())).encode()).hexdigest()
    path = _CACHE / f"{digest[:32]}.so"
    _CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    if _CACHE.stat().st_uid != os.getuid():
        raise BuildError(f"{_CACHE} belongs to another user, so its libraries are not loaded")
    if not path.exists():
        _compile(program, path)
    return Library(path, names)


def _compile(program, path):
    with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
        partial = Path(folder) / path.name
        command = [*_COMPILER, "-x", "c++", "-", "-o", partial]
        try:
            done = subprocess.run(command, input=program, capture_output=True, text=True)
        except FileNotFoundError:
            raise BuildError("running CUDA source on the CPU needs g++, which is not on the PATH") from None
        if done.returncode:
            raise BuildError(done.stderr)
        partial.replace(path)
