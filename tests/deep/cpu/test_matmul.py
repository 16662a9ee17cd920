"""Each implementation of a linear layer's matmuls, against NumPy in float64."""

import os
import subprocess
import sys
import tempfile
from unittest import mock

import numba
import numpy as np
import pytest

from sb3_dpg.deep.cpu import gemm_intrinsics
from sb3_dpg.deep.cpu.matmul import BY_SAMPLE, LinearOperands, MatmulDispatcher, allocate_padded
from sb3_dpg.jit.simd import allocate_aligned
from sb3_dpg.jit.task_graph import KernelNode, Partition, TaskGraph

# (batch_size, in_features, out_features): multiples of the SIMD width, one above them, the minimum, and many panels.
SHAPES = [(64, 64, 64), (65, 129, 161), (16, 16, 1461), (1030, 17, 17), (19, 406, 300), (33, 70, 650), (40, 300, 1)]
SHAPES += [(1, 17, 40), (3, 1, 5), (7, 5, 1), (300, 700, 6)]  # below the SIMD width
CPU_FEATURES = {"avx512": {"avx2", "fma", "avx512f"}, "avx2": {"avx2", "fma"}, "portable": {"neon"}}


def make_random_padded(rng, n_rows, n_columns, density=1.0):
    array = allocate_padded(n_rows, n_columns)
    array[:, :n_columns] = rng.normal(size=(n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < density)
    return array


def run_in_tiles(node, n_tiles):
    """Compute the tiles of `node` separately, last first."""
    for part in reversed(range(n_tiles)):
        with mock.patch.object(KernelNode, "get_call_words", return_value=node.get_call_words(part, n_tiles)) as words:
            if words.return_value:
                TaskGraph([node]).run()


def compute_matmuls(inputs, weight, grad_output, partition, n_tiles):
    (out_features, in_features), batch_size = weight.shape, len(inputs)
    outputs, grad_input = allocate_padded(batch_size, out_features), allocate_padded(batch_size, in_features)
    guarded_buffer = allocate_aligned(out_features + 2, in_features)  # its outer rows detect out-of-bounds writes
    linear, matmul = LinearOperands(inputs, weight, follows_relu=True), MatmulDispatcher()
    nodes = [
        matmul.make_forward(linear, outputs, partition),
        matmul.make_backward_weight(linear, grad_output, guarded_buffer[1:-1]),
        matmul.make_backward_input(linear, grad_output, grad_input, slice(0, in_features), partition),
    ]
    for node in nodes * 2:  # a repeated call must overwrite its result, not accumulate
        run_in_tiles(node, n_tiles)
    assert not guarded_buffer[[0, -1]].any() and not grad_input[:, in_features:].any()
    return outputs[:, :out_features], guarded_buffer[1:-1], grad_input[:, :in_features][inputs[:, :in_features] != 0]


@pytest.mark.parametrize(("cpu", "density"), [("avx512", 0.5), ("avx512", 0.02), ("avx2", 1.0), ("portable", 0.5)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matmuls_match_numpy_and_do_not_depend_on_tiles(shape, cpu, density, monkeypatch):
    monkeypatch.setattr("sb3_dpg.deep.cpu.matmul.CPU_FEATURES", CPU_FEATURES[cpu])
    (batch_size, in_features, out_features), rng = shape, np.random.default_rng(0)
    inputs = make_random_padded(rng, batch_size, in_features, density)
    inputs[:, in_features:] = np.nan  # the padding must not affect any result
    grad_output = make_random_padded(rng, batch_size, out_features)
    weight = rng.normal(size=(out_features, in_features)).astype(np.float32)

    results = compute_matmuls(inputs, weight, grad_output, BY_SAMPLE, n_tiles=1)
    x, dy = inputs[:, :in_features].astype(np.float64), grad_output[:, :out_features].astype(np.float64)
    for result, expected in zip(results, (x @ weight.T, dy.T @ x, (dy @ weight)[x != 0]), strict=True):
        np.testing.assert_allclose(result, expected, atol=3e-4)
    for partition, n_tiles in ((BY_SAMPLE, 3), (Partition(1, "features"), 2), (Partition(1, "features"), 16)):
        np.testing.assert_equal(compute_matmuls(inputs, weight, grad_output, partition, n_tiles), results)


@pytest.mark.parametrize(("bfloat16", "min_error", "max_error"), [(False, 0, 1e-6), (True, 1e-4, 1e-2)])
def test_large_dense_forward_in_a_library(bfloat16, min_error, max_error, monkeypatch):
    """Covers the BLAS and the bfloat16 matmuls, which both run on any CPU."""
    monkeypatch.setattr("sb3_dpg.deep.cpu.matmul._HAS_MATRIX_COPROCESSOR", True)
    rng = np.random.default_rng(0)
    inputs, outputs = make_random_padded(rng, 128, 130), allocate_padded(128, 150)
    weight = rng.normal(size=(150, 130)).astype(np.float32)
    MatmulDispatcher(bfloat16).make_forward(LinearOperands(inputs, weight, follows_relu=False), outputs, BY_SAMPLE)()
    expected = inputs[:, :130].astype(np.float64) @ weight.T
    assert min_error <= np.linalg.norm(outputs[:, :150] - expected) / np.linalg.norm(expected) < max_error


def test_sparse_gemm_propagates_nan_input():
    inputs, outputs = make_random_padded(np.random.default_rng(0), 64, 70, density=0.5), allocate_padded(64, 64)
    inputs[5, 69] = np.nan
    linear = LinearOperands(inputs, np.ones((64, 70), np.float32), follows_relu=True)
    TaskGraph([MatmulDispatcher().make_forward(linear, outputs, BY_SAMPLE)]).run()
    assert np.flatnonzero(np.isnan(outputs[:, :64]).all(axis=1)).tolist() == [5]


@pytest.mark.slow
def test_matmuls_with_avx512_tile_sizes():
    """The tile sizes are fixed at import, so this runs the tests of one shape in a process that reports AVX-512."""
    script = f"""
import llvmlite.binding, pytest, sys
from unittest import mock
import numba
numba.njit(lambda: 0)()  # numba itself must see the real features
features = dict(llvmlite.binding.get_host_cpu_features(), avx512f=True, avx512fp16=True)
with mock.patch("llvmlite.binding.get_host_cpu_features", return_value=features):
    from sb3_dpg.deep.cpu import gemm_intrinsics
assert gemm_intrinsics.DENSE_TILE_VECTORS == 2
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", {__file__!r}, "-k", "tiles and (406 or 650 or 129)"]))
"""
    with tempfile.TemporaryDirectory() as cache_directory:
        subprocess.run(
            [sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": cache_directory}, check=True
        )


@pytest.mark.parametrize("block_size", [4, 16], ids=["avx2", "avx512"])
def test_transpose_tile_with_each_block_size(block_size, monkeypatch):
    @numba.njit
    def transpose_tile(source, destination):
        gemm_intrinsics.transpose_tile((source, 3, 5), (destination, 1, 2))

    monkeypatch.setattr(gemm_intrinsics, "_TRANSPOSE_BLOCK_SIZE", block_size)
    source, destination = np.arange(20 * 23, dtype=np.float32).reshape(20, 23), allocate_aligned(19, 21)
    transpose_tile(source, destination)
    np.testing.assert_array_equal(destination, np.pad(source[3:19, 5:21].T, [(1, 2), (2, 3)]))
