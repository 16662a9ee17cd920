"""A directory of results in which only files from an earlier run, unchanged since, are replaced."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from sb3_dpg.serialization import archive

MANIFEST_NAME = ".sb3_dpg_backtest.json"


class OutputDirectory:
    """A directory with a manifest that holds the SHA-256 digests of the files that `write` created."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def _read_manifest(self) -> dict[str, list[str]]:
        path = self.path / MANIFEST_NAME
        if not os.path.lexists(path):
            return {}
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            return {name: [*digests] for name, digests in json.loads(path.read_bytes())["sha256"].items()}
        raise ValueError(f"{path} is not a backtest's manifest and would be overwritten; choose another directory")

    def _is_unchanged(self, name: str, manifest: Mapping[str, list[str]]) -> bool:
        path = self.path / name
        is_inside = path.resolve().is_relative_to(self.path.resolve())
        if name not in manifest or not is_inside or path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() in manifest[name]

    def check_writable(self, names: Iterable[str]) -> None:
        """Create the directories of the files `names`, and raise ValueError if `write` may not replace one of them."""
        manifest = self._read_manifest() if self.path.is_dir() else {}
        paths = {name: self.path / name for name in names}
        for name, path in paths.items():
            if os.path.lexists(path) and not self._is_unchanged(name, manifest):
                cause = "has changed since the last backtest" if name in manifest else "was not written by a backtest"
                raise ValueError(f"{path} {cause} and would be overwritten; move it, or choose another directory")
        for directory in sorted({path.parent for path in paths.values()}):
            directory.mkdir(parents=True, exist_ok=True)
            if not os.access(directory, os.W_OK):
                raise PermissionError(f"the directory {directory} is not writable")

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write `files`, keyed by relative path, and delete the earlier run's other files unless they have changed."""
        self.check_writable(files)
        old_manifest = self._read_manifest()
        manifest = {name: [hashlib.sha256(content).hexdigest()] for name, content in files.items()}
        # Until the last step the manifest accepts both versions of a file, so an interrupted run can be repeated.
        self._write_manifest(old_manifest | {name: [*old_manifest.get(name, ()), *manifest[name]] for name in files})
        for name in old_manifest.keys() - manifest.keys():
            if self._is_unchanged(name, old_manifest):
                (self.path / name).unlink()
        for name, content in files.items():
            self._write_file(name, content)
        self._write_manifest(manifest)

    def _write_manifest(self, manifest: Mapping[str, list[str]]) -> None:
        self._write_file(MANIFEST_NAME, json.dumps({"format": 1, "sha256": manifest}, indent=1).encode())

    def _write_file(self, name: str, content: bytes) -> None:
        with archive.atomic_write(self.path / name) as file:
            file.write(content)
