"""An installation of the built wheel, for tests of the commands as users run them."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]


class WheelInstallation:
    """A virtual environment under `directory` with the wheel installed, and the dependencies of the running one."""

    def __init__(self, directory):
        self.directory, self.bin_directory = directory, directory / "venv/bin"
        self.python = self.bin_directory / "python"
        build_command = [sys.executable, "-m", "build", "--no-isolation", "-o", directory, ROOT]
        subprocess.run(build_command, check=True, capture_output=True)
        venv.create(directory / "venv", symlinks=True)
        install_command = [sys.executable, "-m", "pip", "--python", self.python, "install", "--no-deps", "--no-index"]
        subprocess.run([*install_command, next(directory.glob("*.whl"))], check=True, capture_output=True)
        site_packages = Path(sysconfig.get_path("purelib", vars={"base": directory / "venv"}))
        (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    def start_python(self, *arguments, cwd=None, **environment):
        """Start the environment's Python outside the checkout, and return the process."""
        return subprocess.Popen(
            [self.python, *map(str, arguments)],
            cwd=cwd or self.directory,
            env=os.environ | {"PYTHONPATH": "", "MPLBACKEND": "agg", "NUMBA_BOUNDSCHECK": "0"} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run_python(self, *arguments, cwd=None, **environment):
        """Run the environment's Python to completion, and return its output."""
        return wait_for_output(self.start_python(*arguments, cwd=cwd, **environment))


def wait_for_output(process):
    """Wait for `process`, assert that it succeeded, and return its output."""
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output
