"""Contract tests for the private state and undocumented interfaces of numba."""

import os
import re
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba import extending, types
from numba.core import caching, compiler

from sb3_dpg.compat import numba as numba_compat
from sb3_dpg.jit.atomics import call_kernel
from sb3_dpg.jit.compilation import bind_kernel, get_kernel_address, kernel
from sb3_dpg.jit.struct_ref import pack_struct

SIGNATURE = (types.int64,)


def increment(value):
    return value + 1


def test_entry_point_options_disable_allocation():
    assert numba.njit(**numba_compat.ENTRY_POINT_OPTIONS)(increment)(1) == 2
    with pytest.raises(numba.NumbaError, match="NRT"):
        numba.njit(**numba_compat.ENTRY_POINT_OPTIONS)(lambda: [1.0][0:1][0])()


def test_internal_function_has_no_python_wrapper():
    inner = numba.njit(**numba_compat.INTERNAL_FUNCTION_OPTIONS)(increment)
    outer = numba.njit(lambda value: inner(value))
    assert outer(1) == 2
    assert "cpython" in outer.inspect_llvm(SIGNATURE) and "cpython" not in inner.inspect_llvm(inner.signatures[0])


@pytest.mark.parametrize(
    ("pipeline_class", "linkage"),
    [(compiler.Compiler, "linkonce_odr"), (numba_compat.SelfContainedCompiler, "internal")],
)
def test_self_contained_compiler_internalizes_callees(pipeline_class, linkage):
    @numba.njit("int64(int64)")
    def compute_fibonacci(index):  # LLVM does not inline it completely
        return index if index < 2 else compute_fibonacci(index - 1) + compute_fibonacci(index - 2)

    outer = numba.njit(pipeline_class=pipeline_class)(lambda index: compute_fibonacci(index))
    assert outer(10) == 55
    assert re.search(rf"define {linkage} .*compute_fibonacci", outer.inspect_llvm(SIGNATURE))


def test_is_boundscheck_enabled_follows_environment():
    assert numba_compat.is_boundscheck_enabled() == (os.environ["NUMBA_BOUNDSCHECK"] == "1")


def test_get_configured_cache_directory_follows_environment():
    assert numba_compat.get_configured_cache_directory() == os.environ.get("NUMBA_CACHE_DIR", "")


def test_enable_caching_uses_directory_and_restores_global_setting(tmp_path):
    configured_directory = numba_compat.get_configured_cache_directory()
    for expected_hit_count in (0, 1):
        dispatcher = numba.njit(increment)
        numba_compat.enable_caching(dispatcher, tmp_path)
        assert numba_compat.get_configured_cache_directory() == configured_directory
        assert dispatcher(1) == 2
        assert dispatcher.stats.cache_hits.total() == expected_hit_count
        assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_enable_caching_raises_without_writable_directory(tmp_path, monkeypatch):
    def raise_permission_error(self):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba_compat.enable_caching(numba.njit(increment), tmp_path)


def test_get_fastmath_flags():
    assert numba_compat.get_fastmath_flags(numba.njit(increment)) is False
    assert numba_compat.get_fastmath_flags(numba.njit(fastmath={"reassoc"})(increment)) == {"reassoc"}


def test_get_entry_point_bypasses_dispatch():
    dispatcher = numba.njit(increment)
    dispatcher.compile(SIGNATURE)
    assert numba_compat.get_entry_point(dispatcher, SIGNATURE)(True) == 2
    assert dispatcher.signatures == [SIGNATURE]


def test_register_attribute_types():
    """`StructRefType` registers its fields through this function."""

    class Config(NamedTuple):
        scale: float

    assert bind_kernel(kernel(lambda config: config.scale), Config(scale=2.5))() == 2.5
    with pytest.raises(numba.TypingError, match="offset"):
        bind_kernel(kernel(lambda config: config.offset), Config(scale=2.5))


def test_emit_array_view_has_c_contiguous_layout():
    array_type = types.Array(types.float32, 2, "C")

    @extending.intrinsic
    def view_matrix(typing_context, address, n_rows, n_columns):
        def emit(context, builder, signature, args):
            return numba_compat.emit_array_view(context, builder, array_type, args[0], args[1:])

        return array_type(types.int64, types.int64, types.int64), emit

    @numba.njit(**numba_compat.ENTRY_POINT_OPTIONS)
    def describe_matrix(address):
        view = view_matrix(address, 2, 3)
        return view.shape, view.strides, view.size, view[1, 1]

    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert describe_matrix(matrix.ctypes.data) == (matrix.shape, matrix.strides, 6, 4.0)


def test_unpack_array_exposes_data_and_shape():
    @extending.intrinsic
    def read_second_row_start(typing_context, matrix_type):
        def emit(context, builder, signature, args):
            matrix = numba_compat.unpack_array(context, builder, matrix_type, args[0])
            return builder.load(builder.gep(matrix.data, [builder.extract_value(matrix.shape, 1)]))

        return types.float32(matrix_type), emit

    assert numba.njit(lambda matrix: read_second_row_start(matrix))(np.arange(6, dtype=np.float32).reshape(2, 3)) == 3


class Counter(NamedTuple):
    value: np.ndarray


def test_native_address_is_callable_and_reports_exceptions():
    @kernel
    def add_positive(total, addend):
        if addend.value[0] < 0:
            raise ValueError
        total.value[0] += addend.value[0]

    total, addend = Counter(np.array([1])), Counter(np.array([2]))
    (struct_type, total_table), (_, addend_table) = pack_struct(total), pack_struct(addend)
    addresses = (
        get_kernel_address(add_positive, struct_type, struct_type),
        total_table.ctypes.data,
        addend_table.ctypes.data,
    )
    call = bind_kernel(kernel(lambda function, first, second: call_kernel(function, first, second)), *addresses)
    assert call() and total.value[0] == 3
    addend.value[0] = -1
    assert not call() and total.value[0] == 3


def test_python_call_of_a_kernel_raises():
    inner = kernel(increment)
    assert bind_kernel(inner, 1)() == numba.njit(lambda value: inner(value))(1) == 2
    with pytest.raises(TypeError, match="increment can be called only from other kernels"):
        inner(1)
