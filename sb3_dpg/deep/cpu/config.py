"""The floating-point mode and the threads with which CPU updates run."""

import contextlib
import functools
import sys
from collections.abc import Iterator

import joblib
import torch

from sb3_dpg.compat.torch import has_cpu_bfloat16
from sb3_dpg.jit.thread_pool import ThreadPool

THREAD_POOL = ThreadPool(initialize_worker=functools.partial(torch.set_flush_denormal, True))
"""Use it only under `flush_denormals`, so that every thread rounds alike."""


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 matmuls in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported()
    return device.type == "cpu" and has_cpu_bfloat16()


def get_max_threads() -> int:
    """Return torch's number of threads, or fewer if the process's affinity or CPU quota allows fewer."""
    return min(torch.get_num_threads(), joblib.cpu_count())


@contextlib.contextmanager
def flush_denormals() -> Iterator[None]:
    """Flush denormals to zero in this context. Unused weights and Adam's moments decay into them, and they are slow."""
    was_enabled = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_enabled)
