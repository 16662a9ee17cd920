"""SBX's algorithms as peers: `sbx_NAME` is SBX's class for the Zoo's `NAME`, with that algorithm's Zoo entries."""

import importlib
import importlib.util

import rl_zoo3

PREFIX = "sbx_"
CLASS_NAMES = {PREFIX + name.lower(): name for name in ("CrossQ", "DDPG", "PPO", "SAC", "TD3", "TQC")}


def register_sbx_algorithm(algo: str) -> None:
    """Add `algo` to the Zoo's algorithms if it is one of SBX's."""
    if algo in CLASS_NAMES:
        if importlib.util.find_spec("sbx") is None:
            raise ValueError(f"algo {algo!r} needs the package sbx-rl; install sb3_dpg's extra 'sbx'")
        rl_zoo3.ALGOS[algo] = getattr(importlib.import_module("sbx"), CLASS_NAMES[algo])


def get_distributions(algo: str) -> tuple[str, ...]:
    """Return the installed distributions of SBX that `algo` runs on, for a record's versions."""
    return ("sbx-rl", "jax") if algo in CLASS_NAMES and importlib.util.find_spec("sbx") else ()
