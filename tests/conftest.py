"""Process-wide test configuration."""

import gc
import os
import shutil
import signal

import pytest

# These must be set before numba, torch and pygame are imported. `make test-unchecked` sets NUMBA_BOUNDSCHECK=0.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["SDL_VIDEODRIVER"] = "dummy"


def pytest_report_header():
    return f"NUMBA_BOUNDSCHECK={os.environ['NUMBA_BOUNDSCHECK']}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Schedule by file, with one group first for the wheel, so that two workers seldom compile the same kernel."""
    for item in items:
        group = (
            "wheel" if "installation" in item.fixturenames else item.path.relative_to(item.config.rootpath).as_posix()
        )
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: ("installation" not in item.fixturenames, item.path.name != "test_resuming.py"))


def pytest_collection_finish():
    gc.freeze()  # each full collection would otherwise traverse every imported module


@pytest.fixture(scope="session")
def installation(tmp_path_factory):
    """The wheel, installed inside a user's git repository."""
    from tests.benchmark.helpers import init_git_repository
    from tests.wheel import WheelInstallation

    directory = tmp_path_factory.mktemp("installation")
    if shutil.which("git"):
        init_git_repository(directory)
    return WheelInstallation(directory)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("requires a CUDA GPU")


@pytest.fixture(autouse=True)
def restore_sigint_handler():
    """Install Python's default SIGINT handler, because a shell starts background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
