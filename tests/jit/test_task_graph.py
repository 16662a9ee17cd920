"""Task graphs on the thread pool: results, errors, idling, forks and contention."""

import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from sb3_dpg.jit import contention, thread_pool
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.jit.task_graph import MIN_TASK_COST, Branches, KernelNode, Partition, TaskGraph

SHAPE = (100, 70)


class Operands(NamedTuple):
    source: np.ndarray
    destination: np.ndarray
    limit: int


@kernel
def add_cumulative_sums(operands, tile):
    """Each output depends on a whole column of `source`, so a missing barrier changes it."""
    for column in range(tile.column_start, tile.column_stop):
        total = 0
        for row in range(tile.row_stop):
            total += operands.source[row, column] + operands.source[-1 - row, -1 - column]
            if row >= tile.row_start:
                operands.destination[row, column] = (operands.destination[row, column] + total) % 1009
    if tile.row_stop > operands.limit:
        raise ArithmeticError


def make_chain(seed, n_nodes=5, limit=SHAPE[0]):
    """Return nodes that alternate between the axes, their last array, and its expected value after one run."""
    arrays = [np.random.default_rng(seed).integers(1009, size=SHAPE), *np.zeros((n_nodes, *SHAPE), np.int64)]
    nodes, expected = [], arrays[0]
    for index in range(n_nodes):
        operands, partition = Operands(arrays[index], arrays[index + 1], limit), Partition(index % 2, (seed, index))
        nodes.append(KernelNode(add_cumulative_sums, operands, SHAPE, partition, 99 * MIN_TASK_COST, 0, KeyError))
        expected = np.cumsum(expected + expected[::-1, ::-1], axis=0) % 1009
    return nodes, arrays[-1], expected


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(contention, "_MAX_LOST_FRACTION", 2)  # use every thread, however few cores there are
    pool = thread_pool.ThreadPool(lambda: None)
    yield pool
    pool.stop_workers()


def run_chain(pool, n_threads=3, seed=0):
    nodes, result, expected = make_chain(seed)
    TaskGraph(nodes).run(pool, n_threads)
    np.testing.assert_array_equal(result, expected)


def count_workers():
    return sum(thread.name.startswith("sb3_dpg worker") for thread in threading.enumerate())


@pytest.mark.parametrize("n_threads", [1, 2, 3, 4, 16])
@pytest.mark.parametrize("n_branches", [1, 2, 3])
def test_branches_of_unequal_length_match_numpy(pool, n_threads, n_branches):
    chains = [make_chain(seed, n_nodes=2 + seed) for seed in range(n_branches)]
    TaskGraph([Branches([nodes for nodes, _, _ in chains])]).run(pool, n_threads)
    for _, result, expected in chains:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("size", [1, 7, 16, 25, 100, 300])
@pytest.mark.parametrize("n_parts", [2, 6, 16])
def test_tiles_partition_the_axis_with_a_largest_tile_first(size, n_parts):
    node = make_chain(0)[0][0]
    node = KernelNode(node.kernel, node.operands, (size, 1), Partition(0, None))
    tiles = [range(*words[2:4]) for part in range(n_parts) if (words := node.get_call_words(part, n_parts))]
    assert [index for tile in tiles for index in tile] == list(range(size))
    assert all(tile.start % 16 == 0 and len(tile) <= len(tiles[0]) + 8 for tile in tiles)


def test_callable_runs_between_its_neighbors(pool):
    (nodes, result, expected), snapshots = make_chain(0), []
    nodes.insert(4, lambda: snapshots.append((nodes[3].operands.destination.any(), result.any())))
    TaskGraph([Branches([nodes, make_chain(1)[0]])]).run(pool, 2)
    assert snapshots == [(True, False)] and (result == expected).all()


@pytest.mark.parametrize("n_threads", [1, 3])
def test_error_in_last_tile_stops_the_graph_and_leaves_the_pool_usable(pool, n_threads):
    nodes, result, _ = make_chain(0, limit=SHAPE[0] - 1)
    with pytest.raises(KeyError):
        TaskGraph(nodes).run(pool, n_threads)
    assert not result.any()
    run_chain(pool)


def test_workers_sleep_when_idle_and_restart_after_stop(pool):
    n_other_workers = count_workers()
    run_chain(pool)
    assert count_workers() == n_other_workers + 2
    deadline = time.monotonic() + 30
    while not pool._slots[1:3, thread_pool._IS_ASLEEP // 8].all():
        assert time.monotonic() < deadline
        time.sleep(0.002)
    run_chain(pool)
    pool.stop_workers()
    assert count_workers() == n_other_workers
    run_chain(pool)


def test_concurrent_callers_share_one_pool(pool):
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda seed: run_chain(pool, seed=seed), range(40)))


@pytest.mark.skipif(sys.platform != "linux", reason="requires a safe fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forked_child_starts_its_own_workers(pool):
    def run_child():
        run_chain(pool)
        assert count_workers() == 2

    run_chain(pool)
    with pool._lock:  # as if another thread were in the middle of a run
        child = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
        child.start()
    child.join(60)
    assert child.exitcode == 0


def test_contention_halves_the_threads_for_a_growing_backoff(monkeypatch):
    monitor, clock = contention.ContentionMonitor(), [100.0]
    monkeypatch.setattr(contention.time, "perf_counter", lambda: clock[0])

    def get_limit_after(seconds):
        clock[0] += seconds
        return min(monitor.get_thread_limit(), 8)

    for wall_seconds, cpu_seconds in [(0.001, 0.0009)] * 500 + [(0.01, 0.001), (5.0, 4.5)]:  # small or isolated losses
        monitor.record_run(8, wall_seconds, cpu_seconds)
        assert get_limit_after(wall_seconds) == 8
    for backoff in (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 3.2):
        monitor.record_run(8, 0.05, 0.02)
        assert [get_limit_after(0.9 * backoff), get_limit_after(0.2 * backoff)] == [4, 8]
