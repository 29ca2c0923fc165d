"""SIMD vectors and raw pointers for numba kernels.

LLVM vectorizes only simple inner loops, and does not keep a tile of accumulators in registers.
This module adds a vector type with the usual operators. It emits LLVM's generic vector
instructions, so the same kernels compile for AVX-512, AVX2, NEON or SSE.

There are no bounds checks. Offsets and strides count elements, not bytes.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

type Vector = Any
type Pointer = Any

_FEATURES = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")
_IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
REGISTER_COUNT = 32 if "+avx512f" in _FEATURES or _IS_ARM else 16

_I32 = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(name=f"Vector({dtype}, {lane_count})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        element = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, vector_type.lane_count))


def _make_register_type(dtype: Any, register_count: int = 1) -> VectorType:
    return VectorType(dtype, register_count * REGISTER_BYTES * 8 // dtype.bitwidth)


def _emit_shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def _emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, _I32(0))
    return _emit_shuffle(builder, single, single, [0] * lane_count)


def _emit_call(builder: Any, name: str, vector_type: Any, result_type: Any, args: list[Any]) -> Any:
    """Call the LLVM intrinsic `name`, in which ``{}`` stands for the suffix of `vector_type`."""
    name = name.format(f"v{vector_type.count}{vector_type.element.intrinsic_name}")
    signature = ir.FunctionType(result_type, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _overload(function: Any, arity: int, emit: Callable[..., Any], is_mask: bool = False) -> None:
    """Register `function` as a lanewise operation. One operand may be a scalar, to broadcast."""

    def find_vector_type(operand_types: tuple[Any, ...]) -> VectorType | None:
        return next((each for each in operand_types[::-1] if isinstance(each, VectorType)), None)

    def infer_type(*operand_types: Any) -> VectorType | None:
        vector = find_vector_type(operand_types)
        return VectorType(types.boolean, vector.lane_count) if vector and is_mask else vector

    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        vector: Any = find_vector_type(signature.args)
        operands = []
        for operand_type, operand in zip(signature.args, args, strict=True):
            if not isinstance(operand_type, VectorType):
                scalar = context.cast(builder, operand, operand_type, vector.dtype)
                operand = _emit_broadcast(builder, scalar, vector.lane_count)
            operands.append(operand)
        return emit(builder, *operands)

    typers = {  # numba reads the arity from the typer's signature
        1: lambda a: infer_type(a),
        2: lambda a, b: infer_type(a, b),
        3: lambda a, b, c: infer_type(a, b, c),
    }
    type_callable(function)(lambda context: typers[arity])
    lower_builtin(function, *[VectorType] * arity)(lower)
    for scalar_index in range(arity if arity > 1 else 0):
        pattern = [types.Number if index == scalar_index else VectorType for index in range(arity)]
        lower_builtin(function, *pattern)(lower)


def _define_function(arity: int, emit: Callable[..., Any]) -> Callable[..., Vector]:
    def function(*operands: Vector) -> Vector:
        raise TypeError("Vector functions can be called only inside compiled kernels.")

    _overload(function, arity, emit)
    return function


def _wrap_llvm_intrinsic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *operands: Any) -> Any:
        vector_type = operands[0].type
        return _emit_call(builder, f"llvm.{name}.{{}}", vector_type, vector_type, list(operands))

    return emit


def _emit_exponent_mask(builder: Any, vector: Any) -> Any:
    bit_count = 32 if vector.type.element == ir.FloatType() else 64
    bits = ir.VectorType(ir.IntType(bit_count), vector.type.count)
    mask = builder.bitcast(vector.type([float("inf")] * vector.type.count), bits)
    return builder.bitcast(builder.and_(builder.bitcast(vector, bits), mask), vector.type)


def _emit_minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", b, a), b, a)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def _define_reduction(emit: Callable[..., Any]) -> Callable[[Vector], float]:
    """Return a function that reduces a vector to a scalar by repeatedly combining its halves."""

    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        (vector,) = args
        while half := vector.type.count // 2:
            first = _emit_shuffle(builder, vector, vector, list(range(half)))
            second = _emit_shuffle(builder, vector, vector, list(range(half, 2 * half)))
            vector = emit(builder, first, second)
        return builder.extract_element(vector, _I32(0))

    return intrinsic(lambda typing, vector: (vector.dtype(vector), lower))  # type: ignore[no-any-return]


_overload(operator.add, 2, lambda builder, a, b: builder.fadd(a, b, flags=("contract",)))
_overload(operator.sub, 2, lambda builder, a, b: builder.fsub(a, b, flags=("contract",)))
_overload(operator.mul, 2, lambda builder, a, b: builder.fmul(a, b, flags=("contract",)))
_overload(operator.truediv, 2, lambda builder, a, b: builder.fdiv(a, b))
_overload(operator.or_, 2, lambda builder, a, b: builder.or_(a, b))
_overload(operator.gt, 2, lambda builder, a, b: builder.fcmp_ordered(">", a, b), is_mask=True)
_overload(operator.ne, 2, lambda builder, a, b: builder.fcmp_unordered("!=", a, b), is_mask=True)
_overload(abs, 1, _wrap_llvm_intrinsic("fabs"))

sqrt = _define_function(1, _wrap_llvm_intrinsic("sqrt"))
copysign = _define_function(2, _wrap_llvm_intrinsic("copysign"))
multiply_add = _define_function(3, _wrap_llvm_intrinsic("fmuladd"))
floor_power_of_two = _define_function(1, _emit_exponent_mask)
where = _define_function(3, lambda builder, mask, a, b: builder.select(mask, a, b))
# Both return their first operand where the second is NaN.
minimum = _define_function(2, _emit_minimum)
maximum = _define_function(2, _emit_maximum)
reduce_sum = _define_reduction(lambda builder, a, b: builder.fadd(a, b))
reduce_min = _define_reduction(_emit_minimum)
reduce_max = _define_reduction(_emit_maximum)


@intrinsic
def reduce_any(typing: Any, mask: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(mask.lane_count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), lower


@intrinsic
def get_pointer(typing: Any, array: Any) -> Any:
    """Return a pointer to the first element of `array`."""

    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), lower


@intrinsic
def advance(typing: Any, pointer: Any, offset: Any) -> Any:
    """Return ``pointer + offset``."""

    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        pointer, offset = args
        return builder.gep(pointer, [offset])

    return pointer(pointer, types.intp), lower


@intrinsic(prefer_literal=True)
def zeros(typing: Any, pointer: Any, register_count: Any) -> Any:
    """Return a zero vector of `register_count` registers, with the dtype of `pointer`."""
    result = _make_register_type(pointer.dtype, register_count.literal_value)
    return result(pointer, register_count), lambda context, *_: context.get_value_type(result)(None)


@intrinsic
def count_lanes(typing: Any, vector: Any) -> Any:
    """Return the length of `vector`, as a compile-time constant."""
    lane_count = vector.lane_count
    return types.intp(vector), lambda context, *_: context.get_constant(types.intp, lane_count)


def _emit_address(builder: Any, pointer: Any, offset: Any, value_type: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), value_type.as_pointer())


def _emit_prefix_mask(builder: Any, count: Any, lane_count: int) -> Any:
    index = ir.VectorType(_I32, lane_count)(list(range(lane_count)))
    limit = _emit_broadcast(builder, builder.trunc(count, _I32), lane_count)
    return builder.icmp_signed("<", index, limit)


@intrinsic
def load(typing: Any, template: Any, source: Any, offset: Any) -> Any:
    """Load a vector with the lane count of `template` and the dtype of `source`."""
    result = VectorType(source.dtype, template.lane_count)

    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        _, source, offset = args
        address = _emit_address(builder, source, offset, context.get_value_type(result))
        return builder.load(address, align=1)

    return result(template, source, types.intp), lower


@intrinsic
def load_masked(typing: Any, fill: Any, source: Any, offset: Any, count: Any) -> Any:
    """Load the first `count` lanes, reading no further. The other lanes come from `fill`."""
    lane_count = fill.lane_count

    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        fill, source, offset, count = args
        address = _emit_address(builder, source, offset, fill.type)
        operands = [address, _I32(1), _emit_prefix_mask(builder, count, lane_count), fill]
        return _emit_call(builder, "llvm.masked.load.{}.p0", fill.type, fill.type, operands)

    return fill(fill, source, types.intp, types.intp), lower


@intrinsic
def store(typing: Any, target: Any, offset: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        target, offset, value = args
        builder.store(value, _emit_address(builder, target, offset, value.type), align=1)

    return types.void(types.CPointer(vector.dtype), types.intp, vector), lower


@intrinsic
def store_masked(typing: Any, target: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Store the first `count` lanes, writing no further."""

    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        target, offset, value, count = args
        address = _emit_address(builder, target, offset, value.type)
        operands = [value, address, _I32(1), _emit_prefix_mask(builder, count, vector.lane_count)]
        _emit_call(builder, "llvm.masked.store.{}.p0", value.type, ir.VoidType(), operands)

    return types.void(types.CPointer(vector.dtype), types.intp, vector, types.intp), lower


@intrinsic
def to_float64(typing: Any, vector: Any) -> Any:
    result = VectorType(types.float64, vector.lane_count)

    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        return builder.fpext(args[0], context.get_value_type(result))

    return result(vector), lower


@intrinsic
def prefetch(typing: Any, source: Any, offset: Any) -> Any:
    """Prefetch a cache line into L2. The address need not be valid."""

    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        source, offset = args
        address = _emit_address(builder, source, offset, ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(2), _I32(1)])

    return types.void(source, types.intp), lower


@intrinsic
def transpose(
    typing: Any, source: Any, source_stride: Any, row_count: Any, target: Any, target_stride: Any
) -> Any:
    """Copy the transpose of a square block that is one register wide.

    Only `row_count` rows of `source` are read. The last one is repeated to fill the block.
    """
    register = _make_register_type(source.dtype)
    size, half = register.lane_count, register.lane_count // 2
    interleaved = [lane // 2 + lane % 2 * size for lane in range(size)]
    masks = [interleaved, [lane + half for lane in interleaved]]

    def lower(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        source, source_stride, row_count, target, target_stride = args
        vector_type, index_type = context.get_value_type(register), row_count.type
        last_row = builder.sub(row_count, index_type(1))
        rows = []
        for row in map(index_type, range(size)):
            row = builder.select(builder.icmp_signed("<", row, last_row), row, last_row)
            address = _emit_address(builder, source, builder.mul(row, source_stride), vector_type)
            rows.append(builder.load(address, align=1))
        for _ in range(size.bit_length() - 1):
            rows = [
                _emit_shuffle(builder, rows[row], rows[row + half], mask)
                for row in range(half)
                for mask in masks
            ]
        for row, value in enumerate(rows):
            offset = builder.mul(index_type(row), target_stride)
            builder.store(value, _emit_address(builder, target, offset, vector_type), align=1)

    return types.void(source, types.intp, types.intp, source, types.intp), lower
