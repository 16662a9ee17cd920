"""The micro-kernels of the GEMMs, written in LLVM IR because numba does not generate them from loops.

Each matrix operand is a tuple `(matrix, row, column)`: a C-contiguous float32 matrix and the offset of a submatrix, as
BLAS passes a pointer and a leading dimension. Docstrings index relative to that offset. Bounds are never checked.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import llvmlite.binding
from llvmlite import ir
from numba import types

from sb3_dpg.compat.numba import unpack_array
from sb3_dpg.jit.simd import (
    FMA_FLAGS,
    INT32,
    INT64,
    SIMD_WIDTH,
    VECTOR,
    ZERO_VECTOR,
    IntrinsicDefinition,
    emit_broadcast,
    emit_reduce_add,
    emit_shuffle,
    intrinsic,
)

CPU_FEATURES = {name for name, is_present in llvmlite.binding.get_host_cpu_features().items() if is_present}

# Only CPUs with 32 AVX-512 registers and a 48 KB L1 data cache have one of these two features.
_HAS_LARGE_L1_CACHE = bool(CPU_FEATURES & {"avx512vp2intersect", "avx512fp16"})
MAX_ACCUMULATORS = 10 if _HAS_LARGE_L1_CACHE else 6
"""The number of vectors of `y` that `masked_axpy` can keep in registers."""
MAX_OPERAND_VECTORS = 20 if _HAS_LARGE_L1_CACHE else 6
"""The number of vectors of `x` that `masked_dot` can keep in registers."""

DENSE_TILE_ROWS, DENSE_TILE_VECTORS = 6, 2 if "avx512f" in CPU_FEATURES else 1
"""The accumulators of `multiply_dense_tile`: 12 registers with AVX2 or AVX-512, and 24 with NEON."""

# Without AVX-512, shuffles are fast only within 128 bits, and a vector occupies two of only 16 registers.
_TRANSPOSE_BLOCK_SIZE = SIMD_WIDTH if "avx512f" in CPU_FEATURES else 4
_N_FMA_CHAINS = 3 if "avx512f" in CPU_FEATURES else 1


class _MatrixPointer(NamedTuple):
    """A pointer to an element of a row-major matrix. Its methods emit IR."""

    builder: ir.IRBuilder
    pointer: ir.Value
    row_stride: ir.Value

    def offset_rows(self, n_rows: ir.Value) -> "_MatrixPointer":
        return self.offset_columns(self.builder.mul(self.row_stride, n_rows))

    def offset_columns(self, n_columns: ir.Value) -> "_MatrixPointer":
        return self._replace(pointer=self.builder.gep(self.pointer, [n_columns]))

    def load_vector(self, vector_index: int = 0) -> ir.Value:
        return self.builder.load(self._get_vector_pointer(vector_index), align=4)

    def store_vector(self, vector: ir.Value, vector_index: int = 0) -> None:
        self.builder.store(vector, self._get_vector_pointer(vector_index), align=4)

    def _get_vector_pointer(self, vector_index: int) -> ir.Value:
        return self.builder.bitcast(self.offset_columns(INT64(SIMD_WIDTH * vector_index)).pointer, VECTOR.as_pointer())


def _define_intrinsic(
    return_type: types.Type,
    emit: Callable[..., Any],
    operand_types: list[types.Tuple],
    scalar_types: tuple[types.Type, ...] = (),
) -> IntrinsicDefinition:
    """Define an intrinsic as `emit(builder, *operands, *scalars)`, with each operand as a `_MatrixPointer`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value | None:
        pointers = []
        for operand_type, operand in zip(operand_types, args, strict=False):
            array, row, column = (builder.extract_value(operand, index) for index in range(3))
            matrix = unpack_array(context, builder, operand_type[0], array)
            origin = _MatrixPointer(builder, matrix.data, row_stride=builder.extract_value(matrix.shape, 1))
            pointers.append(origin.offset_rows(row).offset_columns(column))
        return emit(builder, *pointers, *args[len(pointers) :])

    cast_types = [types.Tuple((operand_type[0], types.int64, types.int64)) for operand_type in operand_types]
    return return_type(*cast_types, *scalar_types), codegen


def _emit_variable(builder: ir.IRBuilder, initial_value: ir.Value) -> ir.Value:
    """Emit a mutable variable and return its address. LLVM promotes it to a register only from the entry block."""
    with builder.goto_entry_block():
        address = builder.alloca(initial_value.type)
    builder.store(initial_value, address)
    return address


def _emit_count_cases(builder: ir.IRBuilder, count: ir.Value, max_count: int) -> Iterator[range]:
    """Emit the caller's `for` body once per value of `count` in 1..`max_count`, and yield `range(value)` to it.

    Each case is then fully unrolled, so that its vectors stay in registers.
    """
    exit_block = builder.append_basic_block()
    dispatch = builder.switch(count, exit_block)
    for value in range(1, max_count + 1):
        dispatch.add_case(INT64(value), case_block := builder.append_basic_block())
        builder.position_at_end(case_block)
        yield range(value)
        builder.branch(exit_block)
    builder.position_at_end(exit_block)


def _emit_set_bit_loop(builder: ir.IRBuilder, mask: ir.Value) -> Iterator[ir.Value]:
    """Emit the caller's `for` body as a runtime loop over the set bits of `mask`, and yield the bit index to it."""
    mask_variable = _emit_variable(builder, mask)
    loop_block, exit_block = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_unsigned("!=", mask, INT64(0)), loop_block, exit_block)
    builder.position_at_end(loop_block)
    remaining, is_zero_poison = builder.load(mask_variable), ir.IntType(1)(1)
    yield builder.cttz(remaining, is_zero_poison)
    remaining = builder.and_(remaining, builder.sub(remaining, INT64(1)))  # clears the lowest set bit
    builder.store(remaining, mask_variable)
    builder.cbranch(builder.icmp_unsigned("!=", remaining, INT64(0)), loop_block, exit_block)
    builder.position_at_end(exit_block)


def _emit_range_loop(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """Emit the caller's `for` body as a runtime loop over `range(count)`, with `count` > 0, and yield the index."""
    index_variable = _emit_variable(builder, INT64(0))
    loop_block, exit_block = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop_block)
    builder.position_at_end(loop_block)
    yield (index := builder.load(index_variable))
    builder.store(next_index := builder.add(index, INT64(1)), index_variable)
    builder.cbranch(builder.icmp_signed("<", next_index, count), loop_block, exit_block)
    builder.position_at_end(exit_block)


def _emit_concat(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """Emit the concatenation of a power-of-two number of equal-length `vectors`."""
    while len(vectors) > 1:
        lanes = range(2 * vectors[0].type.count)
        vectors = [emit_shuffle(builder, *pair, lanes) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _emit_interleave(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> list[ir.Value]:
    """Emit x86's `unpacklo` and `unpackhi`, on each block of `_TRANSPOSE_BLOCK_SIZE` lanes."""
    size = _TRANSPOSE_BLOCK_SIZE
    low_lanes = [lane - lane % size + lane % size // 2 + lane % 2 * SIMD_WIDTH for lane in range(SIMD_WIDTH)]
    return [emit_shuffle(builder, first, second, [lane + offset for lane in low_lanes]) for offset in (0, size // 2)]


def _emit_transpose_tile(builder: ir.IRBuilder, source: _MatrixPointer, destination: _MatrixPointer) -> None:
    size, half = _TRANSPOSE_BLOCK_SIZE, _TRANSPOSE_BLOCK_SIZE // 2
    segment_pointer_type = ir.VectorType(VECTOR.element, size).as_pointer()
    for column in range(0, SIMD_WIDTH, size):
        # Load the square blocks of these `size` columns side by side, into `size` vectors.
        starts = (source.offset_rows(INT64(row)).offset_columns(INT64(column)) for row in range(SIMD_WIDTH))
        segments = [builder.load(builder.bitcast(start.pointer, segment_pointer_type), align=4) for start in starts]
        vectors = [_emit_concat(builder, segments[row::size]) for row in range(size)]
        # log2(size) rounds of interleaving transpose every block.
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [vector for pair in pairs for vector in _emit_interleave(builder, *pair)]
        for row, vector in enumerate(vectors, column):
            destination.offset_rows(INT64(row)).store_vector(vector)


def _emit_prefetch(builder: ir.IRBuilder, source: _MatrixPointer, is_write: bool = False) -> None:
    pointer = builder.bitcast(source.pointer, ir.IntType(8).as_pointer())
    function_type = ir.FunctionType(ir.VoidType(), [pointer.type, INT32, INT32, INT32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], function_type)
    max_locality, data_cache = INT32(3), INT32(1)
    builder.call(function, [pointer, INT32(int(is_write)), max_locality, data_cache])


def _emit_nonzero_mask(builder: ir.IRBuilder, source: _MatrixPointer) -> ir.Value:
    is_nonzero = builder.fcmp_unordered("!=", source.load_vector(), ZERO_VECTOR)
    return builder.zext(builder.bitcast(is_nonzero, ir.IntType(SIMD_WIDTH)), INT64)


def _emit_masked_axpy(
    builder: ir.IRBuilder,
    y: _MatrixPointer,
    x: _MatrixPointer,
    panel: _MatrixPointer,
    mask: ir.Value,
    n_vectors: ir.Value,
    accumulate: ir.Value,
) -> None:
    for vector_indices in _emit_count_cases(builder, n_vectors, MAX_ACCUMULATORS):
        accumulators = [_emit_variable(builder, ZERO_VECTOR) for _ in vector_indices]
        with builder.if_then(accumulate):
            for index, accumulator in enumerate(accumulators):
                builder.store(y.load_vector(index), accumulator)
        for k in _emit_set_bit_loop(builder, mask):
            x_k, panel_row = emit_broadcast(builder, builder.load(x.offset_columns(k).pointer)), panel.offset_rows(k)
            for index, accumulator in enumerate(accumulators):
                product = builder.fmul(x_k, panel_row.load_vector(index), flags=FMA_FLAGS)
                builder.store(builder.fadd(builder.load(accumulator), product, flags=FMA_FLAGS), accumulator)
        for index, accumulator in enumerate(accumulators):
            y.store_vector(builder.load(accumulator), index)


def _emit_masked_dot(
    builder: ir.IRBuilder,
    y: _MatrixPointer,
    x: _MatrixPointer,
    panel: _MatrixPointer,
    mask: ir.Value,
    n_vectors: ir.Value,
    accumulate: ir.Value,
) -> None:
    emit_add = functools.partial(builder.fadd, flags=FMA_FLAGS)
    for vector_indices in _emit_count_cases(builder, n_vectors, MAX_OPERAND_VECTORS):
        x_vectors = [x.load_vector(index) for index in vector_indices]
        for k in _emit_set_bit_loop(builder, mask):
            panel_row = panel.offset_rows(k)
            products = [
                builder.fmul(x_vectors[index], panel_row.load_vector(index), flags=FMA_FLAGS)
                for index in vector_indices
            ]
            # Independent dependency chains hide the FMA latency.
            partial_sums = [
                functools.reduce(emit_add, products[chain::_N_FMA_CHAINS]) for chain in vector_indices[:_N_FMA_CHAINS]
            ]
            dot, y_k = emit_reduce_add(builder, functools.reduce(emit_add, partial_sums)), y.offset_columns(k).pointer
            builder.store(builder.select(accumulate, emit_add(builder.load(y_k), dot), dot), y_k)


def _emit_dense_tile(
    builder: ir.IRBuilder,
    c: _MatrixPointer,
    a: _MatrixPointer,
    panel: _MatrixPointer,
    n_rows: ir.Value,
    n_vectors: ir.Value,
    depth: ir.Value,
    is_a_transposed: ir.Value,
    accumulate: ir.Value,
) -> None:
    # The rows past `n_rows` repeat the last one, so that there is one case for all row counts.
    last_row = builder.sub(n_rows, INT64(1))
    rows = [
        builder.select(builder.icmp_signed("<", row, n_rows), row, last_row)
        for row in map(INT64, range(DENSE_TILE_ROWS))
    ]
    row_step, k_step = (
        builder.select(is_a_transposed, *pair) for pair in ((INT64(1), a.row_stride), (a.row_stride, INT64(1)))
    )
    a_rows, c_rows = [a.offset_columns(builder.mul(row, row_step)) for row in rows], [*map(c.offset_rows, rows)]
    for vector_indices in _emit_count_cases(builder, n_vectors, DENSE_TILE_VECTORS):
        accumulators = {
            (row, index): _emit_variable(builder, ZERO_VECTOR) for row in range(len(rows)) for index in vector_indices
        }
        with builder.if_then(accumulate):
            for (row, index), accumulator in accumulators.items():
                builder.store(c_rows[row].load_vector(index), accumulator)
        for k in _emit_range_loop(builder, depth):
            b_vectors, offset = [*map(panel.offset_rows(k).load_vector, vector_indices)], builder.mul(k, k_step)
            for (row, index), accumulator in accumulators.items():
                a_k = emit_broadcast(builder, builder.load(a_rows[row].offset_columns(offset).pointer))
                product = builder.fmul(a_k, b_vectors[index], flags=FMA_FLAGS)
                builder.store(builder.fadd(builder.load(accumulator), product, flags=FMA_FLAGS), accumulator)
        for (row, index), accumulator in accumulators.items():
            c_rows[row].store_vector(builder.load(accumulator), index)


@intrinsic
def multiply_dense_tile(
    _: Any, c: Any, a: Any, panel: Any, n_rows: Any, n_vectors: Any, depth: Any, is_a_transposed: Any, accumulate: Any
) -> IntrinsicDefinition:
    """Compute `c[:n_rows, :n] += a[:n_rows, :depth] @ panel[:depth, :n]`, adding the products in order.

    :param n_rows: Rows past `DENSE_TILE_ROWS` are not computed.
    :param n_vectors: n / SIMD_WIDTH, at most `DENSE_TILE_VECTORS`.
    :param is_a_transposed: Read `a[:depth, :n_rows].T` instead.
    :param accumulate: False zeroes `c[:n_rows, :n]` first.
    """
    scalar_types = (types.int64, types.int64, types.int64, types.boolean, types.boolean)
    return _define_intrinsic(types.void, _emit_dense_tile, [c, a, panel], scalar_types)


@intrinsic
def transpose_tile(_: Any, source: Any, destination: Any) -> IntrinsicDefinition:
    """Compute `destination[:SIMD_WIDTH, :SIMD_WIDTH] = source[:SIMD_WIDTH, :SIMD_WIDTH].T`."""
    return _define_intrinsic(types.void, _emit_transpose_tile, [source, destination])


@intrinsic
def prefetch(_: Any, source: Any) -> IntrinsicDefinition:
    """Prefetch the cache line of `source[0, 0]`, which may lie outside the matrix."""
    return _define_intrinsic(types.void, _emit_prefetch, [source])


@intrinsic
def prefetch_for_write(_: Any, destination: Any) -> IntrinsicDefinition:
    """Like `prefetch`, and also remove the line from the other cores' caches."""
    return _define_intrinsic(types.void, functools.partial(_emit_prefetch, is_write=True), [destination])


@intrinsic
def get_nonzero_mask(_: Any, source: Any) -> IntrinsicDefinition:
    """Return a mask of `SIMD_WIDTH` bits, in which bit k is set if `source[0, k]` is nonzero or NaN."""
    return _define_intrinsic(types.int64, _emit_nonzero_mask, [source])


@intrinsic
def masked_axpy(_: Any, y: Any, x: Any, panel: Any, mask: Any, n_vectors: Any, accumulate: Any) -> IntrinsicDefinition:
    """Compute `y[0, :n] += x[0, k] * panel[k, :n]` for each set bit k of `mask`.

    :param n_vectors: n / SIMD_WIDTH, at most `MAX_ACCUMULATORS`.
    :param accumulate: False zeroes `y[0, :n]` first, as beta=0 does in BLAS.
    """
    return _define_intrinsic(types.void, _emit_masked_axpy, [y, x, panel], (types.int64, types.int64, types.boolean))


@intrinsic
def masked_dot(_: Any, y: Any, x: Any, panel: Any, mask: Any, n_vectors: Any, accumulate: Any) -> IntrinsicDefinition:
    """Compute `y[0, k] += x[0, :n] @ panel[k, :n]` for each set bit k of `mask`.

    :param n_vectors: n / SIMD_WIDTH, at most `MAX_OPERAND_VECTORS`.
    :param accumulate: False overwrites `y[0, k]` instead.
    """
    return _define_intrinsic(types.void, _emit_masked_dot, [y, x, panel], (types.int64, types.int64, types.boolean))
