"""The container of every saved file: a zip archive of one JSON manifest and NumPy arrays, written atomically."""

import contextlib
import functools
import io
import json
import math
import os
import re
import shutil
import sysconfig
import uuid
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sb3_dpg.common.errors import check_memory
from sb3_dpg.common.validation import check_bool

FORMAT_VERSION = 3
MANIFEST_NAME = "sb3_dpg.json"
File = str | os.PathLike[str] | io.BufferedIOBase

MAX_DEPTH = 100
"""The maximum nesting depth of a stored value."""
MAX_EXPANSION_BYTES = 128 * 2**20
"""The members that are read may total this many bytes more than the file."""
MAX_DIRECTORY_BYTES = 16 * 2**20
"""The maximum size of the zip archive's central directory."""
BASE_ITEM_LIMIT = 2**20
FILE_BYTES_PER_ITEM = 16
"""A file may hold `BASE_ITEM_LIMIT + file size / FILE_BYTES_PER_ITEM` JSON values or pickle opcodes."""

_ARRAY_PREFIX = "sb3_dpg/"
_CHUNK_BYTES = 2**20
_LIMIT_HINT = "Pass allow_pickle=True to lift this limit, but only if you trust the file."


class FileFormatError(ValueError):
    """A file that is corrupt, exceeds a limit or holds something other than what was requested."""


class PickleRequiredError(ValueError):
    """A value that cannot be restored without running code that the file chooses."""


@contextlib.contextmanager
def atomic_write(destination: File, suffix: str = "") -> Iterator[Any]:
    """Yield a binary file that replaces `destination` once the block completes.

    :param destination: A path or a writable binary file.
    :param suffix: Appended to a path that has no suffix.
    """
    if not isinstance(destination, str | os.PathLike):
        staged = io.BytesIO()
        yield staged
        destination.write(staged.getbuffer())
        return
    path = Path(destination)
    path = (path if path.suffix else Path(f"{path}{suffix}")).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name[:100]}.{uuid.uuid4().hex[:12]}.partial")
    try:
        with temporary.open("x+b", buffering=2**20) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_archive(
    destination: File, suffix: str, type_tag: str, values: dict[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """Write an archive atomically.

    :param suffix: Appended to a path that has no suffix.
    :param type_tag: Identifies what the file holds, such as "COPDAC model".
    :param values: JSON data for the manifest.
    :param arrays: Arrays by name. Each becomes a member in `.npy` format.
    """
    header = {"format": FORMAT_VERSION, "kind": type_tag, "python": sysconfig.get_python_version()}
    manifest = json.dumps(header | {"values": values}, allow_nan=False)
    with atomic_write(destination, suffix) as file, zipfile.ZipFile(file, "w") as zip_file:
        zip_file.writestr(MANIFEST_NAME, manifest)
        for name, array in arrays.items():
            array = np.asarray(array, order="C")
            with zip_file.open(_ARRAY_PREFIX + name, "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, np.lib.format.header_data_from_array_1_0(array))
                member.write(array.reshape(-1).view(np.uint8).data)  # np.save would copy the array


@functools.lru_cache(maxsize=256)
def _parse_array_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


class _BoundedFile:
    """A file wrapper that rejects large reads, because `zipfile` reads the central directory in one call."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, lambda: True

    def read(self, n_bytes: int = -1) -> bytes:
        if n_bytes > MAX_DIRECTORY_BYTES:
            raise zipfile.BadZipFile(f"its directory exceeds the limit of {MAX_DIRECTORY_BYTES:,} bytes")
        return self._file.read(n_bytes)


class FileReader:
    """An open file, with the limits on what may be parsed from it and the wording of its errors.

    :param file: A seekable binary file.
    :param source: The path or file object, for error messages.
    :param type_tags: The accepted type tags. Error messages name the first.
    :param allow_pickle: Whether the caller trusts the file. This also lifts the size limits.
    """

    def __init__(self, file: Any, source: Any, type_tags: Sequence[str], allow_pickle: bool) -> None:
        self.file, self.source, self.type_tags = file, source, type_tags
        self.allow_pickle = check_bool("allow_pickle", allow_pickle)
        self._file_size = file.seek(0, os.SEEK_END) or file.tell()
        self._item_limit = math.inf if allow_pickle else BASE_ITEM_LIMIT + self._file_size // FILE_BYTES_PER_ITEM
        self._n_items = 0

    @contextlib.contextmanager
    def report_corruption(self) -> Iterator[None]:
        """Convert any error from parsing the file into a `FileFormatError`."""
        try:
            yield
        except (FileFormatError, PickleRequiredError):
            raise
        except Exception as error:
            raise FileFormatError(
                f"{self.source} is truncated or corrupt, or is not a saved {self.type_tags[0]} ({error!r})"
            ) from error

    @contextlib.contextmanager
    def report_attribute_errors(self, name: str) -> Iterator[None]:
        """Add the attribute's `name` and the file to any error from decoding that attribute."""
        try:
            yield
        except FileFormatError:
            raise
        except PickleRequiredError as error:
            raise PickleRequiredError(
                f"Cannot load {name!r} from {self.source}: {error}. If you trust the file, pass allow_pickle=True, "
                "which lets it run arbitrary code."
            ) from None
        except Exception as error:
            raise FileFormatError(f"Cannot load {name!r} from {self.source}: {error!r}") from error

    def count_items(self, n_items: int) -> None:
        """Count `n_items` JSON values, pickle opcodes or expanded references against the file's limit."""
        self._n_items += n_items
        if self._n_items > self._item_limit:
            raise FileFormatError(f"{self.source} exceeds the limit of {self._item_limit:,} values. {_LIMIT_HINT}")

    def check_depth(self, depth: int) -> None:
        """Raise `FileFormatError` if `depth` exceeds `MAX_DEPTH`."""
        if depth > MAX_DEPTH:
            raise FileFormatError(f"{self.source} exceeds the nesting limit of {MAX_DEPTH} levels")

    def check_bytecode(self, name: str, data: bytes) -> None:
        """Check the Python version of bytecode in the pickle `data`. Only an archive records that version."""


class ArchiveReader(FileReader):
    """An open zip archive. Members are read on demand, checksummed as they are read and counted against the limits.

    :param max_expansion_bytes: How many bytes more than the file's size may be read.
    """

    def __init__(
        self,
        file: Any,
        source: Any,
        type_tags: Sequence[str],
        allow_pickle: bool,
        max_expansion_bytes: int = MAX_EXPANSION_BYTES,
    ) -> None:
        super().__init__(file, source, type_tags, allow_pickle)
        self._byte_limit = math.inf if allow_pickle else self._file_size + max_expansion_bytes
        self._n_bytes_read = 0
        with self.report_corruption():
            self._zip_file = zipfile.ZipFile(file if allow_pickle else _BoundedFile(file))  # type: ignore[arg-type]
            # In a truncated file, zipfile can find the directory of an archive that is nested in it.
            if any(info.header_offset for info in self._zip_file.infolist()[:1]):
                raise zipfile.BadZipFile("its end is missing")
        self.member_names = self._zip_file.namelist()
        self.array_names = {
            name.removeprefix(_ARRAY_PREFIX) for name in self.member_names if name.startswith(_ARRAY_PREFIX)
        }

    def check_bytecode(self, name: str, data: bytes) -> None:
        """Raise `FileFormatError` if the pickle `data` has another Python version's bytecode, which can segfault."""
        if b"CodeType" not in data:
            return
        if "system_info.txt" in self.member_names:  # formats 1 and 2
            match = re.search(r"Python: (\d+\.\d+)", self.read_bytes("system_info.txt").decode())
            version = match and match[1]
        else:
            version = self.read_json(MANIFEST_NAME).get("python")
        if version not in (None, sysconfig.get_python_version()):
            raise FileFormatError(
                f"Cannot load {name!r} from {self.source}: it holds bytecode for Python {version}. "
                f"Load it with Python {version}, or replace it through custom_objects."
            )

    def check_header(self, header: Mapping[str, Any]) -> None:
        """Raise `FileFormatError` unless `header` has a supported "format" and an accepted type tag in "kind"."""
        with self.report_corruption():
            if "format" not in header:
                raise FileFormatError(
                    f"{self.source} is not a saved {self.type_tags[0]}: another algorithm or program wrote it"
                )
            if header["format"] > FORMAT_VERSION:
                raise FileFormatError(
                    f"{self.source} has format version {header['format']}, newer than the version {FORMAT_VERSION} "
                    "that this release reads. Upgrade sb3_dpg."
                )
            if header["kind"] not in self.type_tags:
                raise FileFormatError(f"{self.source} holds a {header['kind']!s:.100}, not a {self.type_tags[0]}")

    def read_manifest(self) -> dict[str, Any]:
        """Return the checked manifest, with the keys "format", "kind" and "values"."""
        manifest = self.read_json(MANIFEST_NAME) if MANIFEST_NAME in self.member_names else {}
        self.check_header(manifest)
        with self.report_corruption():
            return {"format": manifest["format"], "kind": manifest["kind"], "values": dict(manifest["values"])}

    def _open_member(self, name: str) -> tuple[Any, int]:
        info = self._zip_file.getinfo(name)
        # zipfile cannot bound the output of the other decompressors.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile(f"{name!r} has an unsupported compression method")
        self._n_bytes_read += info.file_size
        if self._n_bytes_read > self._byte_limit:
            raise FileFormatError(
                f"{self.source} is corrupt or expands beyond the limit of {self._byte_limit:,} bytes at member "
                f"{name!r}. {_LIMIT_HINT}"
            )
        return self._zip_file.open(info), info.file_size

    def _check_memory(self, name: str, n_bytes: int) -> None:
        if n_bytes <= MAX_EXPANSION_BYTES:
            return
        try:
            check_memory(f"The member {name!r} of {self.source}", n_bytes, "Free some memory.")
        except ValueError as error:
            raise FileFormatError(str(error)) from None

    def read_bytes(self, name: str, *, is_json: bool = False) -> bytearray:
        """Return the contents of the member `name`. With `is_json`, count its values before they are parsed."""
        with self.report_corruption():
            member, member_size = self._open_member(name)
            self._check_memory(name, member_size)
            data = bytearray()
            while chunk := member.read(_CHUNK_BYTES):
                if is_json:
                    self.count_items(sum(map(chunk.count, (b",", b"[", b"{"))))
                data += chunk
            return data

    def read_json(self, name: str) -> Any:
        """Return the parsed JSON document in the member `name`."""
        with self.report_corruption():
            try:
                return json.loads(self.read_bytes(name, is_json=True))
            except RecursionError:
                self.check_depth(MAX_DEPTH + 1)

    def read_array(self, name: str, out: np.ndarray | None = None) -> np.ndarray:
        """Return the array `name`.

        :param out: A C-contiguous array of the stored shape to read into, which avoids a second copy in memory.
        """
        if name not in self.array_names:
            raise FileFormatError(f"{self.source} is truncated or corrupt: the array {name!r} is missing")
        with self.report_corruption():
            member, member_size = self._open_member(_ARRAY_PREFIX + name)
            if np.lib.format.read_magic(member) != (1, 0):
                raise ValueError(f"the array {name!r} has an unsupported .npy version")
            length_field = member.read(2)
            header = length_field + member.read(int.from_bytes(length_field, "little"))
            shape, is_fortran_order, dtype = _parse_array_header(header)
            if dtype.hasobject:
                raise ValueError(f"the array {name!r} holds Python objects")
            if math.prod(shape) * dtype.itemsize != member_size - np.lib.format.MAGIC_LEN - len(header):
                raise ValueError(f"the size of the array {name!r} does not match its shape {shape}")
            if out is not None and out.shape != shape:
                raise ValueError(f"the array {name!r} has shape {shape}, expected {out.shape}")
            if out is not None and out.dtype == dtype and out.flags.c_contiguous and not is_fortran_order:
                array = out
            else:
                self._check_memory(name, member_size)
                array = np.empty(shape, dtype, order="F" if is_fortran_order else "C")
            array_bytes = array.ravel("K").view(np.uint8).data
            for start in range(0, len(array_bytes), _CHUNK_BYTES):
                array_bytes[start : start + _CHUNK_BYTES] = member.read(_CHUNK_BYTES)
            if out is not None and array is not out:
                out[...] = array
            return array if out is None else out


@contextlib.contextmanager
def open_file(source: File, suffix: str, type_tags: Sequence[str], allow_pickle: bool) -> Iterator[FileReader]:
    """Yield a `FileReader` if `source` is a plain pickle, and otherwise an `ArchiveReader`.

    :param source: A path or a seekable binary file, which is left open.
    :param suffix: Appended to a path that does not exist without it.
    """
    with contextlib.ExitStack() as stack:
        file: Any = source
        if isinstance(source, str | os.PathLike):
            suffixed = Path(f"{os.fspath(source)}{suffix}")
            path = suffixed if suffixed.is_file() and not os.path.isfile(source) else source
            file = stack.enter_context(open(path, "rb"))
        file.seek(0)
        is_pickle = file.read(1) == b"\x80"  # the opcode that starts a pickle
        yield (FileReader if is_pickle else ArchiveReader)(file, source, type_tags, allow_pickle)


@contextlib.contextmanager
def open_archive(source: File, suffix: str, type_tags: Sequence[str], allow_pickle: bool) -> Iterator[ArchiveReader]:
    """Like `open_file`, but raise `FileFormatError` for a plain pickle."""
    with open_file(source, suffix, type_tags, allow_pickle) as reader:
        if not isinstance(reader, ArchiveReader):
            raise FileFormatError(
                f"{source} is a plain pickle, as Stable-Baselines3's save_replay_buffer writes, not a saved "
                f"{type_tags[0]}"
            )
        yield reader
