"""Private state and undocumented interfaces of numba."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir
from numba import extending, types
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import AttributeTemplate
from numba.np.arrayobj import populate_array

ENTRY_POINT_OPTIONS: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True}
"""`njit` options that disable reference counting (and thus allocation) and omit the C wrapper."""

INTERNAL_FUNCTION_OPTIONS: dict[str, Any] = ENTRY_POINT_OPTIONS | {"no_cpython_wrapper": True}
"""`njit` options that also omit the Python wrapper, for a function that only compiled code calls."""

_config: Any = numba.config
_CACHE_DIR_LOCK = threading.Lock()


class _InternalDispatcher(CPUDispatcher):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"The kernel {self.py_func.__name__} can be called only from other kernels; "
            "from Python, call the result of compile_kernel or bind_kernel"
        )


def forbid_python_calls(dispatcher: Any) -> Any:
    """Return a dispatcher with `INTERNAL_FUNCTION_OPTIONS`, after making a call from Python raise and not segfault."""
    dispatcher.__class__ = _InternalDispatcher
    return dispatcher


class _LibraryCompiler(Compiler):
    """An `njit` `pipeline_class` that replaces the optimization of its function's LLVM module, callees included."""

    def optimize_module(self, library: Any) -> None:
        raise NotImplementedError

    def compile_extra(self, func: Any) -> Any:
        state: Any = self.state
        library = state.library = state.targetctx.codegen().create_library(func.__qualname__)
        library.enable_object_caching()
        library._optimize_final_module = lambda: self.optimize_module(library)
        return super().compile_extra(func)


class SelfContainedCompiler(_LibraryCompiler):
    """Compiles a function that calls its own copies of its callees.

    numba links those copies as weak symbols, which would resolve to whichever copy the process loaded first. Their
    reassociated sums round differently.
    """

    def optimize_module(self, library: Any) -> None:
        for function in library._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr:
                function.linkage = binding.Linkage.internal
        type(library)._optimize_final_module(library)


class LinkOnlyCompiler(_LibraryCompiler):
    """Compiles a function to unoptimized LLVM IR for its callers to copy, and to no machine code.

    numba would optimize and emit each callee again at every level of the call tree, a third of the compile time.
    """

    def optimize_module(self, library: Any) -> None:
        library._finalized = True
        library._get_module_for_linking()  # this caches the copy that callers link
        for function in library._final_module.functions:
            if not function.is_declaration:
                function.linkage = binding.Linkage.available_externally


def is_boundscheck_enabled() -> bool:
    """Return whether NUMBA_BOUNDSCHECK enables bounds checks, which numba's own cache key ignores."""
    return bool(_config.BOUNDSCHECK)


@contextlib.contextmanager
def force_jit() -> Iterator[None]:
    """Ignore NUMBA_DISABLE_JIT in this context. Kernels use LLVM intrinsics, and so cannot run as Python functions."""
    with global_compiler_lock:
        saved_value, _config.DISABLE_JIT = _config.DISABLE_JIT, 0
        try:
            yield
        finally:
            _config.DISABLE_JIT = saved_value


def get_configured_cache_directory() -> str:
    """Return NUMBA_CACHE_DIR, or "" if it is not set."""
    with _CACHE_DIR_LOCK:
        return _config.CACHE_DIR


def enable_caching(dispatcher: Any, directory: Path) -> None:
    """Cache the machine code of `dispatcher` under `directory`, without affecting other dispatchers.

    :raises RuntimeError: If numba finds no writable directory.
    """
    # numba has no per-function option, and reads the global one only during this call.
    with _CACHE_DIR_LOCK:
        saved_directory, _config.CACHE_DIR = _config.CACHE_DIR, str(directory)
        try:
            dispatcher.enable_caching()
        finally:
            _config.CACHE_DIR = saved_directory


def get_fastmath_flags(dispatcher: Any) -> bool | set[str]:
    """Return the `fastmath` option that `dispatcher` was created with."""
    return dispatcher.targetoptions.get("fastmath", False)


def get_entry_point(dispatcher: Any, signature: tuple[types.Type, ...]) -> Callable[..., Any]:
    """Return the compiled function for `signature`. Calling it bypasses the dispatcher's type check."""
    return dispatcher.get_overload(signature)


def get_native_address(dispatcher: Any, signature: tuple[types.Type, ...]) -> int:
    """Return the address of the machine code for `signature`, which has numba's own calling convention."""
    result = dispatcher.overloads[signature]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def emit_kernel_call(context: Any, builder: ir.IRBuilder, address: ir.Value, pointers: Sequence[ir.Value]) -> ir.Value:
    """Emit a call of a function from `get_native_address` that returns None, and return whether it did not raise.

    :param address: A 64-bit integer.
    :param pointers: The arguments, each a pointer to 64-bit integers.
    """
    arg_types = [types.CPointer(types.int64)] * len(pointers)
    function = builder.inttoptr(address, context.call_conv.get_function_type(types.none, arg_types).as_pointer())
    status, _ = context.call_conv.call_function(builder, function, types.none, arg_types, pointers)
    return status.is_ok


def register_attribute_types(owner_class: type, get_attribute_type: Callable[[Any, str], types.Type | None]) -> None:
    """Register type inference for the attributes of a numba type class.

    :param get_attribute_type: Maps an instance of `owner_class` and an attribute name to the attribute's numba type,
        or to None if there is no such attribute.
    """

    @extending.infer_getattr
    class Attributes(AttributeTemplate):
        key = owner_class

        def generic_resolve(self, owner_type: Any, name: str) -> types.Type | None:  # type: ignore[override]
            return get_attribute_type(owner_type, name)


def unpack_array(context: Any, builder: ir.IRBuilder, array_type: types.Array, array: ir.Value) -> Any:
    """Return a proxy of an array's struct, whose `data` and `shape` attributes emit loads of those fields."""
    return context.make_array(array_type)(context, builder, array)


def emit_array_view(
    context: Any, builder: ir.IRBuilder, array_type: types.Array, address: ir.Value, shape: Sequence[ir.Value]
) -> ir.Value:
    """Emit a C-contiguous array that does not own its memory.

    :param address: Address of the first element, as a 64-bit integer.
    :param shape: Length of each axis, as 64-bit integers.
    """
    array = context.make_array(array_type)(context, builder)
    itemsize = address.type(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
    strides = [itemsize]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    populate_array(array, builder.inttoptr(address, array.data.type), shape, strides, itemsize, meminfo=None)
    return array._getvalue()
