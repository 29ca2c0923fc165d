"""Transpile kernels to CUDA C++ with CuPy, and compile that for a GPU or for the host."""

import ctypes
import fcntl
import functools
import hashlib
import io
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import cupy
import numpy as np
from cupy._core import core
from cupyx.jit import _compile, _cuda_types

from tests.references import ROOT

HEADER = Path(__file__).with_name("host.h")
CACHE_DIRECTORY = ROOT / "build" / "simulator"  # shared by test workers, and keyed by content
SHARED_ARRAY = re.compile(r"(?:__align__\(\d+\) )?__shared__ (\w+) (\w+)\[(\d+)\];")
BARRIER = re.compile(r"__sync(?:threads|warp)\(\);")
LIBRARY_FLAGS = (
    "-O1",
    "-shared",
    "-fPIC",
    "-fno-semantic-interposition",
    "-fcf-protection=none",
    "-Wl,-Bsymbolic",
)
# Kernels have no local arrays, and the stacks of coroutines would confuse the address sanitizer.
SANITIZER_FLAGS = "-DSANITIZED", "-O1", "-fcf-protection=none", "--param=asan-stack=0"


class SanitizerError(AssertionError):
    pass


@functools.cache
def transpile(kernel, dtypes):
    """Return the translation unit and argument types. `dtypes` has None for each integer."""
    types = [
        _cuda_types.Scalar(np.int64) if dtype is None else _cuda_types.CArray(dtype, 1, True, True)
        for dtype in dtypes
    ]
    attributes = ['extern "C"', "__global__"]
    unit = _compile.transpile(kernel._func, attributes, kernel._mode, types, _cuda_types.void)
    return unit._replace(return_type=None), types


def build_once(key, build):
    """Return the cache directory for `key`, after ``build(directory)`` has run in some worker."""
    directory = CACHE_DIRECTORY / hashlib.sha256(key.encode()).hexdigest()[:24]
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "complete").exists():
            build(directory)
            (directory / "complete").touch()
    return directory


@functools.cache
def get_header_directory(architecture):
    """Return where NVRTC keeps precompiled headers, which save most of its time."""
    return tempfile.TemporaryDirectory(prefix=f"xpca-{architecture}-")


def get_gpu_resources(unit, architecture):
    """Compile with NVRTC as CuPy would, and return the resource usage that ptxas reports."""

    def build(directory):
        includes = "".join(f"#include <{header}>\n" for header in core._cupy_header_list)
        options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(unit.options))
        options += (f"-arch={architecture}", "-ftz=true", "-default-device")
        options += ("--pch", f"--pch-dir={get_header_directory(architecture).name}")
        log = io.StringIO()
        program = cupy.cuda.compiler._NVRTCProgram(includes + unit.code, method="cubin")
        program.compile((*options, "--ptxas-options=-v", "--no-cache"), log)
        (directory / "log").write_text(log.getvalue())

    key = f"{cupy.__version__} {cupy.cuda.nvrtc.getVersion()} {architecture} {unit.code}"
    log = (build_once(key, build) / "log").read_text()
    names = "registers|bytes smem|bytes stack frame|bytes spill stores|bytes spill loads"
    return {name: int(count) for count, name in re.findall(rf"(\d+) ({names})", log)}


@functools.cache
def make_host_source(unit, type_names, removed_barrier=None):
    """Return C++ for the host. `type_names` has the C++ type of each argument."""
    code = unit.code.replace('#include "cupy/float16.cuh"', "")
    if removed_barrier is not None:
        barrier = list(BARRIER.finditer(code))[removed_barrier]
        code = code[: barrier.start()] + code[barrier.end() :]
    shared_arrays = SHARED_ARRAY.findall(code)
    arguments = ", ".join(
        f"{name}{{(decltype({name}::data))arguments[{index}], {index}}}"
        if name.startswith("CArray")
        else f"arguments[{index}]"
        for index, name in enumerate(type_names)
    )
    fill = "".join(f"memset({name}, 0xFF, sizeof {name});" for _, name, _ in shared_arrays)
    return "\n".join(
        [
            *(f"{type_name} {name}[{size}];" for type_name, name, size in shared_arrays),
            SHARED_ARRAY.sub("", code),
            f"void fill_shared_memory() {{ {fill} }}",
            f"void call_kernel(const long long* arguments) {{ {unit.func_name}({arguments}); }}",
        ]
    )


def run_compiler(directory, *arguments):
    command = ["g++", "-std=c++17", "-w", *arguments]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@functools.cache
def compile_for_host(source, *flags):
    """Compile `source` after a precompiled host.h, and return the path of the binary."""

    def build_header(directory):
        shutil.copy(HEADER, directory)
        compile_flags = [flag for flag in flags if not flag.startswith("-Wl")]
        run_compiler(directory, *compile_flags, "-c", "-x", "c++-header", "host.h")

    def build_binary(directory):
        (directory / "kernel.cc").write_text(source)
        header = build_once(header_key, build_header) / "host.h"
        run_compiler(directory, *flags, "-include", header, "kernel.cc")

    header_key = f"{flags} {HEADER.read_text()}"
    return build_once(header_key + source, build_binary) / "a.out"


@functools.cache
def load_standalone_library(path):
    """Compile a C++ file that does not use host.h, and load it."""
    flags = *LIBRARY_FLAGS, "-O3", "-march=native", "-fopenmp-simd", "-fno-trapping-math"
    key = f"{platform.node()} {path.read_text()}"
    directory = build_once(key, lambda directory: run_compiler(directory, *flags, path))
    return ctypes.CDLL(directory / "a.out")


load_library = functools.cache(ctypes.PyDLL)  # holds the GIL, as the libraries have global state


def run_in_process(source, grid_size, block_size, arguments):
    """Run a kernel, and return the number of bytes that it accessed through each argument."""
    flushes_subnormals = "CArray<float" in source and platform.machine() == "x86_64"
    flags = ["-DFLUSH_SUBNORMALS"] if flushes_subnormals else []
    library = load_library(compile_for_host(source, *LIBRARY_FLAGS, *flags))
    values = np.array([getattr(argument, "ptr", argument) for argument in arguments], np.int64)
    accessed_bytes = np.zeros_like(values)
    launch_arguments = grid_size, block_size, values.ctypes.data, accessed_bytes.ctypes.data
    library.launch(*map(ctypes.c_longlong, launch_arguments))
    return accessed_bytes.tolist()


def run_sanitized(source, grid_size, block_size, arguments, sanitizer):
    """Run a kernel in a subprocess, on exactly sized copies of the allocations that it uses."""
    program = compile_for_host(source, *SANITIZER_FLAGS, f"-fsanitize={sanitizer}")
    buffers = list(dict.fromkeys(item.allocation for item in arguments if hasattr(item, "ptr")))
    header = [grid_size, block_size, len(buffers), len(arguments)]
    header += [stop - start for start, stop in buffers]
    for item in arguments:
        if hasattr(item, "ptr"):
            header += [buffers.index(item.allocation), item.ptr - item.allocation[0]]
        else:
            header += [-1, item]
    options = {f"{name}SAN_OPTIONS": "halt_on_error=1:symbolize=0" for name in ("T", "UB", "A")}
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(np.array(header, np.int64).tobytes())
        for start, stop in buffers:
            file.write(ctypes.string_at(start, stop - start))
        command = [program, file.name]
        result = subprocess.run(command, env=options, capture_output=True, text=True, timeout=600)
        if result.returncode:
            raise SanitizerError(result.stderr[:2000])
        file.seek(8 * len(header))
        for start, stop in buffers:
            ctypes.memmove(start, file.read(stop - start), stop - start)
