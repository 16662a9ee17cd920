"""Persistent worker threads that run tables of kernel calls without the GIL.

A call is `CALL_WORDS` int64 words: the address of a kernel, the address of its packed operands, and a packed second
argument. A task is the address of consecutive calls, which end at a zero word. A stage is one task per thread, and ends
at a barrier.

The calling thread posts each task to one worker's slot, runs the first, and then takes back any that has not been
started. So a worker that is asleep or descheduled delays nothing, unless it is in the middle of a task.
"""

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable

import numpy as np

from sb3_dpg.jit import atomics
from sb3_dpg.jit.atomics import acquire_lock, compare_exchange, load_word, pause, release_lock, store_word
from sb3_dpg.jit.compilation import bind_kernel, kernel
from sb3_dpg.jit.contention import ContentionMonitor

CALL_WORDS = 8
MAX_THREADS = 64

_SPIN_SECONDS = 1e-3
"""A worker spins for this long before it sleeps. It exceeds the time between the updates on a fast env."""
_CALLER_SPIN_DIVISOR = 5
"""The calling thread sleeps this much sooner, so that a wait for a descheduled worker counts as contention."""
_POLL_MICROSECONDS = 0 if sys.platform == "win32" else 50  # Windows would round a sleep up to 16 ms
_N_CALIBRATION_SPINS = 5000

# Byte offsets in a slot. Each written word has its own pair of cache lines.
_STATE, _IS_ASLEEP, _LOCK, _SLOT_BYTES = 0, 128, 136, 384
# A slot's state is one of these, a task that is not yet started, or the negated address of a call that failed.
_IDLE, _RUNNING, _STOP = 0, 1, 2


@kernel
def _run_task(call: int) -> int:
    """Run a task up to its first call that raises an exception, and return that call's address, or 0."""
    while load_word(call) != 0:
        if not atomics.call_kernel(load_word(call), load_word(call + 8), call + 16):
            return call
        call += 8 * CALL_WORDS
    return 0


@kernel
def _spin(word: np.ndarray, n_spins: int) -> None:
    for _ in range(n_spins):
        load_word(word.ctypes.data)
        pause()


@kernel
def _serve_slot(slot: int, max_spins: int) -> None:
    """Run the tasks that are posted to `slot`, until `_STOP` is."""
    n_spins = 0
    while True:
        state = load_word(slot + _STATE)
        n_spins += 1
        if state == _STOP:
            return
        if state > _STOP and compare_exchange(slot + _STATE, state, _RUNNING):
            store_word(slot + _STATE, -_run_task(state))
            n_spins = 0
        elif n_spins < max_spins:
            pause()
        else:
            # A task that is posted during these lines may miss the flag. Its caller then runs it.
            store_word(slot + _IS_ASLEEP, 1)
            acquire_lock(load_word(slot + _LOCK), -1, 0)
            n_spins = 0


@kernel
def _post_state(slot: int, state: int) -> None:
    store_word(slot + _STATE, state)
    if load_word(slot + _IS_ASLEEP) and compare_exchange(slot + _IS_ASLEEP, 1, 0):
        release_lock(load_word(slot + _LOCK))


@kernel
def _finish_task(slots: int, thread_index: int, task: int, max_spins: int) -> int:
    """Wait for a posted task, or run it if its worker has not started it. Return as `_run_task` does."""
    address, n_spins = slots + thread_index * _SLOT_BYTES + _STATE, 0
    if compare_exchange(address, task, _IDLE):
        return _run_task(task)
    while load_word(address) == _RUNNING:
        n_spins += 1
        if n_spins * _CALLER_SPIN_DIVISOR < max_spins:
            pause()
        else:
            acquire_lock(load_word(slots + _LOCK), _POLL_MICROSECONDS, 0)  # never released
    return -load_word(address)


@kernel
def _run_stages(stages: np.ndarray, slots: int, max_spins: int) -> int:
    """See `ThreadPool.run_stages`."""
    for stage in range(len(stages)):
        n_tasks = 1
        while n_tasks < stages.shape[1] and stages[stage, n_tasks]:
            _post_state(slots + n_tasks * _SLOT_BYTES, stages[stage, n_tasks])
            n_tasks += 1
        failed_call = _run_task(stages[stage, 0])
        for index in range(1, n_tasks):
            failed_call = max(failed_call, _finish_task(slots, index, stages[stage, index], max_spins))
        if failed_call:
            return failed_call
    return 0


@functools.cache
def _bind_run_stages() -> Callable[[np.ndarray, int, int], int]:
    return bind_kernel(_run_stages, example_args=(np.zeros((1, 1), np.int64), 0, 0), releases_gil=True)


def run_serially(stages: np.ndarray) -> int:
    """Run `stages` of shape (n_stages, 1) in the calling thread. Return as `ThreadPool.run_stages` does."""
    return _bind_run_stages()(stages, 0, 0)


@functools.cache
def _measure_max_spins() -> int:
    """Return the number of spins in `_SPIN_SECONDS`. A spin takes from 10 to 160 cycles, depending on the CPU."""
    spin, durations = bind_kernel(_spin, np.zeros(1, np.int64), example_args=(0,)), []
    for _ in range(3):
        start_time = time.perf_counter()
        spin(_N_CALIBRATION_SPINS)
        durations.append(time.perf_counter() - start_time)
    return round(_N_CALIBRATION_SPINS * _SPIN_SECONDS / min(durations))


class ThreadPool:
    """Workers that start on first use. One thread uses them at a time; any other runs its stages alone.

    :param initialize_worker: Called in each new worker thread.
    """

    def __init__(self, initialize_worker: Callable[[], object]) -> None:
        self._initialize_worker = initialize_worker
        self._reset()
        atexit.register(self.stop_workers)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)  # a child process has none of the threads

    def _reset(self) -> None:
        self._lock, self._monitor = threading.Lock(), ContentionMonitor()
        self._workers: list[threading.Thread] = []
        self._slots = np.zeros((MAX_THREADS, _SLOT_BYTES // 8), np.int64)
        self._slots_address = self._slots.ctypes.data

    def run_stages(self, get_stages: Callable[[int], np.ndarray], max_threads: int) -> int:
        """Run stages up to the first in which a kernel raises an exception. Return that call's address, or 0.

        :param get_stages: Maps a number of threads to the tasks, shape (n_stages, at most that number). A stage with
            fewer tasks ends with zeros.
        :param max_threads: Fewer threads are used while other work competes for the cores.
        """
        if max_threads == 1 or self._lock.locked():
            return run_serially(get_stages(1))
        with self._lock:
            stages = get_stages(min(max_threads, MAX_THREADS, self._monitor.get_thread_limit()))
            n_threads = stages.shape[1]
            if n_threads == 1:
                return run_serially(stages)
            while len(self._workers) < n_threads - 1:
                self._start_worker()
            run, max_spins = _bind_run_stages(), _measure_max_spins()
            start_time, start_cpu_time = time.perf_counter(), time.thread_time()
            failed_call = run(stages, self._slots_address, max_spins)
            self._monitor.record_run(n_threads, time.perf_counter() - start_time, time.thread_time() - start_cpu_time)
            return failed_call

    def _start_worker(self) -> None:
        index = len(self._workers) + 1
        for lock_owner in (0, index):
            self._slots[lock_owner, _LOCK // 8] = (
                self._slots[lock_owner, _LOCK // 8] or atomics.allocate_acquired_lock()
            )
        self._post_state = bind_kernel(_post_state, example_args=(0, 0))  # compiled now, rather than at exit
        serve = bind_kernel(_serve_slot, self._slots[index].ctypes.data, _measure_max_spins(), releases_gil=True)

        caller_id = threading.get_native_id()

        def run_worker() -> None:
            if threading.get_native_id() != caller_id:  # under gevent it is not a thread, and would block the caller
                self._initialize_worker()
                serve()

        worker = threading.Thread(target=run_worker, name=f"sb3_dpg worker {index}", daemon=True)
        self._workers.append(worker)
        worker.start()

    def stop_workers(self) -> None:
        """End the worker threads. They start again when needed."""
        with self._lock:
            while self._workers:
                slot, worker = self._slots[len(self._workers)], self._workers.pop()
                while worker.is_alive():
                    self._post_state(slot.ctypes.data, _STOP)
                    worker.join(_SPIN_SECONDS)
                slot[_STATE // 8] = _IDLE
