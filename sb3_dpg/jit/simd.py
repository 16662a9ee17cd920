"""A SIMD vector type for kernels: `SIMD_WIDTH` float32 lanes.

It supports `+`, `-` and `*` with a vector or a float32 on the right. Numba's auto-vectorized loops check for aliasing
and end in a scalar remainder loop, which costs more than the arithmetic on one row.

The `emit_*` functions generate LLVM IR. The intrinsics are called from kernels, without their first parameter.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types

from sb3_dpg.compat.numba import emit_array_view, unpack_array

SIMD_WIDTH = 16

INT32, INT64 = ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(ir.FloatType(), SIMD_WIDTH)
ZERO_VECTOR = ir.Constant(VECTOR, None)
FMA_FLAGS = ("contract",)
"""LLVM fast-math flags that allow a fused multiply-add and nothing else."""

IntrinsicDefinition = tuple[Any, Callable[..., Any]]
"""A numba signature, and the function that emits the IR for it."""

intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic


class _VectorType(types.Type):
    """The numba type of `VECTOR`."""


_VECTOR_TYPE = _VectorType("vector")


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, VECTOR)


def allocate_aligned(*shape: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line. `torch.zeros` does too, but it can hang in a forked process."""
    memory = np.zeros(math.prod(shape) + SIMD_WIDTH, np.float32)
    return memory[-memory.ctypes.data // memory.itemsize % SIMD_WIDTH :][: math.prod(shape)].reshape(shape)


def emit_shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Iterable[int]) -> ir.Value:
    """Emit a vector of the elements at `lanes` in the concatenation of `first` and `second`."""
    indices = [*map(INT32, lanes)]
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(indices)), indices))


def emit_broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emit a vector with the scalar `value` in every lane. A vector is returned unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, SIMD_WIDTH), None), value, INT32(0))
    return emit_shuffle(builder, vector, vector, [0] * SIMD_WIDTH)


def emit_reduce_add(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Emit the sum of the lanes of `vector`, as a tree reduction."""
    while half := vector.type.count // 2:
        low, high = (emit_shuffle(builder, vector, vector, range(start, start + half)) for start in (0, half))
        vector = builder.fadd(low, high)
    return builder.extract_element(vector, INT32(0))


def _define_intrinsic(return_type: types.Type, emit: Callable[..., Any], *arg_types: types.Type) -> IntrinsicDefinition:
    """Define an intrinsic as `emit(builder, *args)`. A leading (array, index) pair is passed as one vector pointer."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value | None:
        if isinstance(arg_types[0], types.Array):
            array, index, *other_args = args
            pointer = builder.gep(unpack_array(context, builder, arg_types[0], array).data, [index])
            args = builder.bitcast(pointer, VECTOR.as_pointer()), *other_args
        return emit(builder, *args)

    return return_type(*arg_types), codegen


@intrinsic
def load(_: Any, array: Any, index: Any) -> IntrinsicDefinition:
    """Return `array[index : index + SIMD_WIDTH]` of a contiguous float32 array, without a bounds check."""
    return _define_intrinsic(_VECTOR_TYPE, lambda builder, pointer: builder.load(pointer, align=4), array, types.int64)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> IntrinsicDefinition:
    """Write `vector` to `array[index : index + SIMD_WIDTH]`, without a bounds check."""

    def emit(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
        builder.store(vector, pointer, align=4)

    return _define_intrinsic(types.void, emit, array, types.int64, _VECTOR_TYPE)


@intrinsic
def view_matrix(_: Any, array: Any, index: Any, n_rows: Any, n_columns: Any) -> IntrinsicDefinition:
    """Return the matrix of shape (n_rows, n_columns) that starts at `array[index]`, without a bounds check."""
    matrix_type = types.Array(array.dtype, 2, "C")

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        pointer = builder.gep(unpack_array(context, builder, array, args[0]).data, [args[1]])
        return emit_array_view(context, builder, matrix_type, builder.ptrtoint(pointer, INT64), args[2:])

    return matrix_type(array, types.int64, types.int64, types.int64), codegen


@intrinsic
def zero_vector(_: Any) -> IntrinsicDefinition:
    """Return a vector of zeros."""
    return _VECTOR_TYPE(), lambda *_: ZERO_VECTOR


@intrinsic
def reduce_add(_: Any, vector: Any) -> IntrinsicDefinition:
    """Return the sum of the lanes of `vector`."""
    return _define_intrinsic(types.float32, emit_reduce_add, _VECTOR_TYPE)


@intrinsic
def relu_backward(_: Any, outputs: Any, grad_output: Any) -> IntrinsicDefinition:
    """Return `grad_output` in the lanes where `outputs` is positive or NaN, and 0 in the others."""

    def emit(builder: ir.IRBuilder, outputs: ir.Value, grad_output: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_unordered(">", outputs, ZERO_VECTOR), grad_output, ZERO_VECTOR)

    return _define_intrinsic(_VECTOR_TYPE, emit, _VECTOR_TYPE, _VECTOR_TYPE)


@intrinsic
def maximum(_: Any, vector: Any, lower_bound: Any) -> IntrinsicDefinition:
    """Return the lane-wise maximum of `vector` and the scalar `lower_bound`. NaN lanes propagate."""

    def emit(builder: ir.IRBuilder, vector: ir.Value, lower_bound: ir.Value) -> ir.Value:
        bounds = emit_broadcast(builder, lower_bound)
        return builder.select(builder.fcmp_ordered(">", bounds, vector), bounds, vector)

    return _define_intrinsic(_VECTOR_TYPE, emit, _VECTOR_TYPE, types.float32)


@intrinsic
def mask_tail(_: Any, vector: Any, n_lanes: Any) -> IntrinsicDefinition:
    """Return `vector` with all but its first `n_lanes` lanes set to 0."""

    def emit(builder: ir.IRBuilder, vector: ir.Value, n_lanes: ir.Value) -> ir.Value:
        lanes = ir.Constant(ir.VectorType(INT32, SIMD_WIDTH), [*map(INT32, range(SIMD_WIDTH))])
        return builder.select(builder.icmp_signed("<", lanes, emit_broadcast(builder, n_lanes)), vector, ZERO_VECTOR)

    return _define_intrinsic(_VECTOR_TYPE, emit, _VECTOR_TYPE, types.int32)


def _register_operator(operation: Callable[..., Any], opcode: str) -> None:
    """Lower `operation(vector, vector or float32)` to the LLVM instruction `opcode`."""

    @extending.type_callable(operation)
    def make_typer(_: Any) -> Callable[..., types.Type | None]:
        right_types = (_VECTOR_TYPE, types.float32)
        return lambda left, right: _VECTOR_TYPE if left == _VECTOR_TYPE and right in right_types else None

    @extending.lower_builtin(operation, _VECTOR_TYPE, _VECTOR_TYPE)
    @extending.lower_builtin(operation, _VECTOR_TYPE, types.float32)
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return getattr(builder, opcode)(args[0], emit_broadcast(builder, args[1]), flags=FMA_FLAGS)


for _operation, _inplace_operation, _opcode in (
    (operator.add, operator.iadd, "fadd"),
    (operator.sub, operator.isub, "fsub"),
    (operator.mul, operator.imul, "fmul"),
):
    _register_operator(_operation, _opcode)
    _register_operator(_inplace_operation, _opcode)
