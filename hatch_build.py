"""Compiles trainref's CPU kernels into the wheel. With no C++ compiler the wheel is pure, and uses NumPy."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = Path("reference/trainref/device")
LIBRARY = "libcpu_kernels.so"
# No fused multiply-add, which would round differently from NumPy. errno and traps would keep loops scalar.
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
FLAGS += ["-shared", "-fPIC"]
# Python's own functions are found when the library is loaded.
FLAGS += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []


class CompileKernels(BuildHookInterface):
    def initialize(self, version, build_data):
        folder = Path(self.root, FOLDER)
        (folder / LIBRARY).unlink(missing_ok=True)
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        try:
            subprocess.run([*compiler, *FLAGS, "cpu_kernels.cpp", "-o", LIBRARY], cwd=folder, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"trainref's CPU kernels were not compiled, so it uses NumPy's: {error}")
            return
        if version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["artifacts"].append(f"/{FOLDER.as_posix()}/{LIBRARY}")
