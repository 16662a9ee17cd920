"""The package's exports and declared dependencies."""

import ast
import importlib.metadata
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import sb3_dpg

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def parse_requirements(lines):
    return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}


def find_imported_packages(directory):
    names = set()
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                names.add(node.module)
    return {name.split(".")[0] for name in names} - sys.stdlib_module_names - {directory.name}


def test_every_imported_package_is_declared():
    extras = PROJECT["optional-dependencies"]
    declared = parse_requirements(PROJECT["dependencies"] + extras["dask"] + extras["table1"])
    distributions = importlib.metadata.packages_distributions()
    imported = find_imported_packages(ROOT / "sb3_dpg")
    undeclared = [
        name for name in imported if declared.keys().isdisjoint(map(canonicalize_name, distributions.get(name, [name])))
    ]
    assert "torch" in imported and undeclared == []


@pytest.mark.parametrize("name", ["gymnasium", "llvmlite", "numba", "rl-zoo3", "stable-baselines3", "torch"])
def test_package_with_private_api_use_is_capped_at_minor_release(name):
    constraints = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    (pin,) = parse_requirements(constraints)[name].specifier
    specifier, pinned_version = parse_requirements(PROJECT["dependencies"])[name].specifier, Version(pin.version)
    assert pinned_version in specifier
    assert Version(f"{pinned_version.major}.{pinned_version.minor + 2}") not in specifier


def test_every_export_resolves():
    assert all(getattr(sb3_dpg, name) and name in dir(sb3_dpg) for name in sb3_dpg.__all__)
    assert not hasattr(sb3_dpg, "TD3")
