"""Lowers the number of threads while other work competes for the cores."""

import sys
import time

_WINDOW_SECONDS = 1.0 if sys.platform == "win32" else 0.1  # Windows counts CPU time in ticks of 16 ms
_MAX_LOST_FRACTION = 0.2
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 3.2


class ContentionMonitor:
    """Halves the thread limit when parallel runs lose time to the scheduler, and lifts it after a growing backoff.

    Time is lost when the calling thread is not on a core: it is descheduled, or it sleeps for a worker that is.
    """

    def __init__(self) -> None:
        self._thread_limit, self._retry_time, self._backoff_seconds = 1, 0.0, _MIN_BACKOFF_SECONDS
        self._wall_seconds = self._lost_seconds = 0.0

    def get_thread_limit(self) -> int:
        """Return the maximum number of threads for the next run."""
        return self._thread_limit if time.perf_counter() < self._retry_time else sys.maxsize

    def record_run(self, n_threads: int, wall_seconds: float, cpu_seconds: float) -> None:
        """Record a run on `n_threads` > 1 threads, during which the calling thread used `cpu_seconds`."""
        self._wall_seconds += wall_seconds
        self._lost_seconds += wall_seconds - cpu_seconds
        if self._lost_seconds > _MAX_LOST_FRACTION * max(self._wall_seconds, _WINDOW_SECONDS):
            self._thread_limit, self._retry_time = n_threads // 2, time.perf_counter() + self._backoff_seconds
            self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
        elif self._wall_seconds < _WINDOW_SECONDS:
            return
        elif time.perf_counter() >= self._retry_time:
            self._backoff_seconds = max(self._backoff_seconds / 2, _MIN_BACKOFF_SECONDS)
        self._wall_seconds = self._lost_seconds = 0.0
