"""The software and hardware metadata stored in every record."""

import functools
import importlib.metadata
import platform
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import threadpoolctl
import torch

_PACKAGES = ("sb3_dpg", "stable-baselines3", "rl_zoo3", "gymnasium", "mujoco", "torch", "numba", "numpy")


def get_commit(source_root: Path) -> str:
    """Return the abbreviated HEAD commit if `source_root` is the root of an sb3_dpg checkout, and "" otherwise.

    Parent directories are not searched: an installed package often lies inside the user's own repository.
    """
    try:
        with (source_root / "pyproject.toml").open("rb") as file:
            if tomllib.load(file).get("project", {}).get("name") != "sb3_dpg":
                return ""
        command = ["git", f"--git-dir={source_root / '.git'}", "rev-parse", "--short", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, ValueError, subprocess.CalledProcessError):
        return ""


def _get_cpu_name() -> str:
    if hasattr(torch.cpu, "get_capabilities"):  # absent from the oldest supported torch releases
        return str(torch.cpu.get_capabilities()["cpu_name"])
    return platform.processor() or platform.machine()


@functools.cache
def get_run_metadata(*extra_packages: str) -> dict[str, Any]:
    """Return the record fields `versions`, `commit` and `hardware` for this process."""
    blas_architectures = {
        str(library["architecture"])
        for library in threadpoolctl.threadpool_info()
        if "architecture" in library and "numpy" in library["filepath"]
    }
    versions = {name: importlib.metadata.version(name) for name in (*_PACKAGES, *extra_packages)}
    return {
        "versions": {"python": platform.python_version()} | versions,
        "commit": get_commit(Path(__file__).parents[2]),
        "hardware": {"cpu": _get_cpu_name(), "machine": platform.machine(), "blas": sorted(blas_architectures)},
    }
