"""Decorators that define numba kernels, and functions that compile them for calls from Python."""

import contextlib
import functools
import hashlib
import time
import types
from collections.abc import Callable
from typing import Any, TypeVar

import llvmlite.binding
import numba
from numba.extending import overload

from sb3_dpg.compat import numba as numba_compat
from sb3_dpg.jit.cache import BUILD_ID, prepare_cache_directory
from sb3_dpg.jit.struct_ref import StructRefType, pack_struct

Function = TypeVar("Function", bound=Callable[..., Any])
Signature = tuple[numba.types.Type, ...]

# Kernels never allocate, so they run without numba's reference counting, which costs more than a tile-coded update.
_ENTRY_POINT_OPTIONS: Any = numba_compat.ENTRY_POINT_OPTIONS | {
    "error_model": "numpy",
    "pipeline_class": numba_compat.SelfContainedCompiler,
}
_KERNEL_OPTIONS: Any = numba_compat.INTERNAL_FUNCTION_OPTIONS | {
    "error_model": "numpy",
    "pipeline_class": numba_compat.LinkOnlyCompiler,
}
_compile_durations: list[float] = []


@numba_compat.force_jit()
def _njit(function: Any, **options: Any) -> Any:
    return numba.njit(**options)(function)


def _define_kernel(function: Any, **options: Any) -> Any:
    return numba_compat.forbid_python_calls(_njit(function, **options, **_KERNEL_OPTIONS))


def kernel(function: Function) -> Function:
    """Make `function` callable from other kernels. To call it from Python, use `compile_kernel` or `bind_kernel`."""
    return _define_kernel(function)


def view_kernel(function: Function) -> Function:
    """Define a kernel that returns an array view. It is inlined, as numba requires without reference counting."""
    return _define_kernel(function, inline="always")


def vector_kernel(function: Function) -> Function:
    """Define a kernel whose floating-point operations may be reassociated for SIMD. NaN and infinity are preserved."""
    return _define_kernel(function, fastmath={"reassoc", "contract", "nsz"})


def method_kernel(stub: Function) -> Function:
    """Make kernels resolve `stub(instance, ...)` to the method of the NamedTuple `instance` that has `stub`'s name."""

    @overload(stub, jit_options=_KERNEL_OPTIONS, strict=False)
    def resolve_method(struct_type: StructRefType, *_: Any) -> Any:
        return getattr(struct_type.instance_class, stub.__name__)

    return stub


def _is_cacheable(numba_type: numba.types.Type) -> bool:
    """Return False if `numba_type` refers to a class that is defined outside this package.

    Its cache entry would be stale after an edit to the class, and would fail to load without the class's module.
    """
    if not isinstance(numba_type, StructRefType):
        return True
    return numba_type.instance_class.__module__.startswith("sb3_dpg.") and all(
        _is_cacheable(field.numba_type) for field in numba_type.fields.values()
    )


def _make_dispatcher(function: Any, signature: Signature, releases_gil: bool) -> Any:
    """Return an uncompiled entry point for the kernel `function`, with a name that is unique to `signature`."""
    # numba keeps one cache index per name, and processes that add different entries to one index can corrupt it.
    # BUILD_ID matters if the cache directory is read-only, where numba falls back to a directory shared by all builds.
    key = f"{BUILD_ID} {llvmlite.binding.get_host_cpu_name()} {numba_compat.is_boundscheck_enabled()} {signature}"
    key += " nogil" * releases_gil
    clone = types.FunctionType(function.py_func.__code__, function.py_func.__globals__)
    clone.__qualname__ = f"{function.py_func.__qualname__}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    return _njit(clone, fastmath=numba_compat.get_fastmath_flags(function), nogil=releases_gil, **_ENTRY_POINT_OPTIONS)


@functools.cache
@numba_compat.force_jit()
def _compile_signature(function: Any, signature: Signature, releases_gil: bool) -> Any:
    """Return a dispatcher that accepts only `signature`, loading it from the on-disk cache if possible."""
    start_time = time.thread_time()
    dispatcher = _make_dispatcher(function, signature, releases_gil)
    if all(map(_is_cacheable, signature)):
        with contextlib.suppress(OSError, RuntimeError):  # no writable cache directory
            numba_compat.enable_caching(dispatcher, prepare_cache_directory())
    try:
        dispatcher.compile(signature)
    except OSError:  # the disk is full, or another process evicted the directory during the write
        dispatcher = _make_dispatcher(function, signature, releases_gil)
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    _compile_durations.append(time.thread_time() - start_time)
    return dispatcher


def get_compile_seconds() -> float:
    """Return the CPU time that this process has spent on compiling and loading kernels."""
    return sum(_compile_durations)


def compile_kernel(function: Function, *example_args: Any) -> Function:
    """Return the kernel `function` as a Python callable that checks its argument types on each call.

    :param example_args: Arrays and scalars of the types to compile for.
    """
    return _compile_signature(function, tuple(map(numba.typeof, example_args)), False)


def bind_kernel(
    function: Callable[..., Any], *bound_args: Any, example_args: tuple[Any, ...] = (), releases_gil: bool = False
) -> Callable[..., Any]:
    """Return the kernel `function` as a Python callable with its leading arguments bound, like `functools.partial`.

    :param bound_args: The leading arguments. NamedTuples are passed by reference (see `struct_ref`).
    :param example_args: Examples of the remaining arguments. Calls are not type-checked, so each argument must have
        the dtype, number of dimensions and memory layout of its example.
    :param releases_gil: Let other Python threads run during a call.
    """
    bound_types, call_args, tables = [], [], []
    for value in bound_args:
        if isinstance(value, tuple):
            struct_type, table = pack_struct(value)
            bound_types.append(struct_type)
            call_args.append(table.ctypes.data)
            tables.append(table)
        else:
            bound_types.append(numba.typeof(value))
            call_args.append(value)
    signature = (*bound_types, *map(numba.typeof, example_args))
    entry_point = numba_compat.get_entry_point(_compile_signature(function, signature, releases_gil), signature)
    bound_kernel = functools.partial(entry_point, *call_args)
    vars(bound_kernel)["_keepalive"] = bound_args, tables  # `call_args` holds only their addresses
    return bound_kernel


def get_kernel_address(function: Callable[..., None], *struct_types: StructRefType) -> int:
    """Return the address of the kernel `function`, compiled for packed NamedTuples, for `atomics.call_kernel`."""
    return numba_compat.get_native_address(_compile_signature(function, struct_types, False), struct_types)
