"""Each .cu file compiles as it stands with NVRTC, which needs no GPU."""

import functools
import re
from typing import NamedTuple

import pytest

import shim
from trainref.device.cuda.launcher import OPTIONS, read_sources
from trainref.device.cuda.signatures import read_signatures

SOURCES = read_sources()
every_file = pytest.mark.parametrize("name", SOURCES)


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


@functools.cache
def compiled(name, architecture="sm_90"):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(SOURCES[name], name, [], [])
    try:
        # CuPy adds -ftz=true to every compilation.
        nvrtc.compileProgram(program, [*OPTIONS, f"-arch={architecture}", "-ftz=true"])
        return Compiled(nvrtc.getCUBIN(program), nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def test_the_files_are_installed():
    assert "adam.cu" in SOURCES


@every_file
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_it_compiles_without_a_warning(name, architecture):
    result = compiled(name, architecture)
    assert result.cubin.startswith(b"\x7fELF")
    assert result.log == ""


@every_file
def test_nvrtc_lays_out_the_parameters_as_the_shim_does(name):
    """The other tests show that the launcher's bytes suit the shim."""
    sizes = {
        kernel: [
            int(bits) // 8 * int(length or 1)
            for bits, length in re.findall(r"\.param .*?\.[a-z](\d+) .*?_param_\d+(?:\[(\d+)\])?", parameters)
        ]
        for kernel, parameters in re.findall(r"\.entry (\w+)\(([^)]*)\)", compiled(name).ptx)
    }
    library = shim.build(SOURCES[name])
    assert sizes == {kernel: library.parameter_sizes(kernel) for kernel in read_signatures(SOURCES[name])}


@every_file
def test_it_has_no_atomics_and_copies_no_table_to_local_memory(name):
    assert not re.search(r"\b(atom|red)\.|\.local\b", compiled(name).ptx)


@pytest.mark.parametrize("name", ["adam.cu", "philox.cu", "scatter.cu", "sgd.cu"])
def test_bit_equal_kernels_round_every_operation_as_numpy_does(name):
    """Without `.rn` an operation is approximate, or may yet be fused with another."""
    operations = set(
        re.findall(r"\b((?:add|sub|mul|div|sqrt|rsqrt|rcp|fma|mad)\b\S*)\.f\d\d", compiled(name).ptx)
    )
    assert operations
    exact = {"add.rn", "sub.rn", "mul.rn", "div.rn", "sqrt.rn"}
    assert {operation.removesuffix(".ftz") for operation in operations} <= exact
