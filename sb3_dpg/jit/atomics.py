"""Intrinsics for threads that run without the GIL: atomic words, CPython's locks and calls through addresses.

Every address is an int64. Atomic operations are sequentially consistent, unless stated.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types

from sb3_dpg.compat.numba import emit_kernel_call
from sb3_dpg.jit.simd import INT32, INT64, IntrinsicDefinition, intrinsic

_PAUSE_INTRINSICS = {"x86_64": ("llvm.x86.sse2.pause", []), "aarch64": ("llvm.aarch64.isb", [INT32(15)])}
_PAUSE_INTRINSICS["arm64"] = _PAUSE_INTRINSICS["aarch64"]

acquire_lock: Any = types.ExternalFunction(
    "PyThread_acquire_lock_timed", types.intc(types.intp, types.int64, types.intc)
)
"""Takes the lock, a timeout in microseconds (-1 for none) and 0."""
release_lock: Any = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))


def allocate_acquired_lock() -> int:
    """Return the address of a lock that is held and never freed, so that `acquire_lock` sleeps until its release."""
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 0)
    return lock


def _define_intrinsic(return_type: types.Type, emit: Callable[..., Any], n_values: int) -> IntrinsicDefinition:
    """Define an intrinsic of an address and `n_values` integers as `emit(builder, pointer, *values)`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value | None:
        return emit(builder, builder.inttoptr(args[0], INT64.as_pointer()), *args[1:])

    return return_type(*[types.int64] * (1 + n_values)), codegen


@intrinsic
def load_word(_: Any, address: Any) -> IntrinsicDefinition:
    """Return the int64 at `address`."""
    return _define_intrinsic(types.int64, lambda builder, pointer: builder.load_atomic(pointer, "seq_cst", 8), 0)


@intrinsic
def store_word(_: Any, address: Any, value: Any) -> IntrinsicDefinition:
    """Write `value` to `address`, with release ordering only."""

    def emit(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
        builder.store_atomic(value, pointer, "release", 8)

    return _define_intrinsic(types.void, emit, 1)


@intrinsic
def compare_exchange(_: Any, address: Any, expected: Any, value: Any) -> IntrinsicDefinition:
    """Write `value` to `address` if it holds `expected`, and return whether it did."""

    def emit(builder: ir.IRBuilder, pointer: ir.Value, expected: ir.Value, value: ir.Value) -> ir.Value:
        return builder.extract_value(builder.cmpxchg(pointer, expected, value, "seq_cst", "seq_cst"), 1)

    return _define_intrinsic(types.boolean, emit, 2)


@intrinsic
def pause(_: Any) -> IntrinsicDefinition:
    """Tell the processor that this is a spin loop."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        if (architecture := binding.get_process_triple().partition("-")[0]) in _PAUSE_INTRINSICS:
            name, operands = _PAUSE_INTRINSICS[architecture]
            function_type = ir.FunctionType(ir.VoidType(), [INT32] * len(operands))
            builder.call(builder.module.declare_intrinsic(name, fnty=function_type), operands)

    return types.void(), codegen


@intrinsic
def call_kernel(_: Any, function: Any, first_struct: Any, second_struct: Any) -> IntrinsicDefinition:
    """Call the kernel at the address `function` on two packed structs. Return False if it raised an exception."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        structs = [builder.inttoptr(address, INT64.as_pointer()) for address in args[1:]]
        return emit_kernel_call(context, builder, args[0], structs)

    return types.boolean(types.int64, types.int64, types.int64), codegen
