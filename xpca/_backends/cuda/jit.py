"""Compile kernels with cupyx.jit, adding the local arrays and 16-bit floats that it lacks.

A GPU keeps an array in registers only if every index is a constant, and cupyx.jit has no local
arrays. `Kernel` therefore rewrites a function first: each loop over ``unrolled(...)`` is
unrolled, and after ``sums = registers()`` the element ``sums[1, 2]`` becomes a scalar named
``sums_1_2``.

The typing rules of cupyx.jit still apply. A variable keeps the type of its first value, a Python
float is a float32, a Python int is an int32, and a loop counter has the type of its stop value.
A condition on a closure variable is evaluated at compile time.
"""

import ast
import copy
import inspect
import itertools
import linecache
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from cupy._core import create_ufunc
from cupyx import jit

from xpca._lib.array import Array

unrolled = range

# Casts inside kernels. They are `Any` so that a type checker treats results as int and float.
int32: Any = np.int32
int64: Any = np.int64
uint32: Any = np.uint32
uint64: Any = np.uint64
float64: Any = np.float64

# cupyx.jit compiles float16 as float, even in arrays, so 16-bit floats are handled as their bits.
encode_float16 = create_ufunc(
    "xpca_encode_float16", ("f->H",), "out0 = __half_as_ushort(__float2half_rn(in0))"
)
decode_float16 = create_ufunc(
    "xpca_decode_float16", ("H->f",), "out0 = __half2float(__ushort_as_half(in0))"
)
decode_bfloat16 = create_ufunc(
    "xpca_decode_bfloat16", ("H->f",), "out0 = __uint_as_float((unsigned int)(in0) << 16)"
)

_serial_numbers = itertools.count()


def registers() -> Any:
    """Declare a local array inside a kernel."""
    raise TypeError("registers() can be called only inside a Kernel.")


def device_function(function: Any) -> Any:
    """Make `function` callable from kernels."""
    return _make_rawkernel(function, is_device_function=True)


class Kernel:
    """Decorator that turns a function into a CUDA kernel, compiled at its first launch."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._parameter_names = list(inspect.signature(function).parameters)
        self._rawkernel = _make_rawkernel(function, is_device_function=False)

    def launch(self, grid_size: int, block_size: int, /, **arguments: Array | int) -> None:
        """Enqueue `grid_size` blocks of `block_size` threads on the current stream.

        Arrays are passed as pointers to their first element, and integers and booleans as int64.
        One compiled kernel then serves every shape and stride, and no offset wraps at 2**31.
        """
        values = tuple(_to_kernel_argument(arguments[name]) for name in self._parameter_names)
        self._rawkernel((grid_size,), (block_size,), values)


def _to_kernel_argument(value: Array | int) -> Any:
    if isinstance(value, int):
        return np.int64(value)
    return cupy.ndarray((1,), np.uint16 if value.itemsize == 2 else value.dtype, value.data)


def _make_rawkernel(function: Callable[..., Any], *, is_device_function: bool) -> Any:
    namespace = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    definition.decorator_list, definition.returns = [], None
    for parameter in definition.args.args:
        parameter.annotation = None
    source = ast.unparse(_Unroller(namespace).visit(definition)) + "\n"
    # cupyx.jit reads the source of a function through linecache.
    filename = f"<xpca kernel {next(_serial_numbers)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), namespace)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # "experimental"
        return jit.rawkernel(device=is_device_function)(namespace[function.__name__])


def _is_call_to(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == name


class _Unroller(ast.NodeTransformer):
    """Unroll the marked loops, and replace the elements of local arrays with scalars."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.loop_indices: dict[str, int] = {}
        self.array_names: set[str] = set()

    def evaluate(self, node: ast.AST) -> Any:
        return eval(ast.unparse(node), self.namespace, self.loop_indices)

    def visit_Assign(self, node: Any) -> Any:
        if not _is_call_to(node.value, "registers"):
            return self.generic_visit(node)
        self.array_names.update(target.id for target in node.targets)
        return None

    def visit_For(self, node: Any) -> Any:
        if not _is_call_to(node.iter, "unrolled"):
            return self.generic_visit(node)
        statements = []
        for index in self.evaluate(node.iter):
            self.loop_indices[node.target.id] = index
            body: Any = self.generic_visit(ast.Module(copy.deepcopy(node.body), []))
            statements += body.body
        self.loop_indices.pop(node.target.id, None)
        return statements or ast.Pass()

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(self.loop_indices[node.id]) if node.id in self.loop_indices else node

    def visit_Subscript(self, node: Any) -> Any:
        if getattr(node.value, "id", None) not in self.array_names:
            return self.generic_visit(node)
        index = self.evaluate(node.slice)
        indices = index if isinstance(index, tuple) else (index,)
        return ast.Name("_".join([node.value.id, *map(str, indices)]), node.ctx)
