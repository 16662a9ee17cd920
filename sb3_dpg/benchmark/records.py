"""Run records: one JSON file per run, at DIRECTORY/ENV/LABEL/seedN.json."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sb3_dpg.benchmark.fingerprints import compute_digest
from sb3_dpg.benchmark.runs import Run
from sb3_dpg.serialization import archive

RECORD_FORMAT = 2
"""Format 2 adds the fields `fingerprint`, `time` and `untrained`."""
Record = dict[str, Any]
RunSpec = dict[str, Any]

_RECORD_PATTERN = "*/*/seed*.json"


def build_run_spec(run: Run) -> RunSpec:
    """Return the record fields that define `run`, as JSON data. A run is repeated if any of them changes."""
    spec = {
        "label": run.label,
        "algo": run.algo,
        "env": run.env,
        "seed": run.seed,
        "settings": run.get_hyperparams(),
        "evaluations": run.evaluations,
        "eval_episodes": run.eval_episodes,
    }
    return json.loads(json.dumps(spec))


def escape_path_component(name: str) -> str:
    """Convert an env id or a label to a single file name that is not hidden."""
    return quote(name.replace("/", "."), safe=" ,()").lstrip(".")


def get_record_path(directory: Path, run: Run) -> Path:
    """Return the path of the record of `run` under a suite's `directory`."""
    return directory / escape_path_component(run.env) / escape_path_component(run.label) / f"seed{run.seed}.json"


def get_crash_path(path: Path) -> Path:
    """Return the path of the crashed record of the run whose result belongs at `path`."""
    return path.with_suffix(".crashed.json")


def write_record(path: Path, record: Record) -> None:
    """Write `record` to `path` atomically, with the format version."""
    with archive.atomic_write(path) as file:
        file.write(json.dumps({"format": RECORD_FORMAT} | record).encode() + b"\n")


def read_record(path: Path) -> Record:
    """Read the record at `path`.

    :raises ValueError: If the file is not a record, or has a newer format.
    """
    try:
        record = json.loads(path.read_bytes())
        version = record["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is corrupt or is not a benchmark record; delete it to repeat its run") from error
    if version > RECORD_FORMAT:
        raise ValueError(f"{path} has format version {version}, newer than the supported version {RECORD_FORMAT}")
    return record


def read_result(path: Path) -> Record | None:
    """Return the record at `path` if its run finished or diverged, and None if it crashed or the file is missing."""
    record = read_record(path) if path.exists() else None
    return record if record and record["status"] != "crashed" else None


def store_record(path: Path, record: Record) -> None:
    """Store the `record` of the run whose result belongs at `path`, without losing an earlier result.

    A crashed record is written beside `path`. Any other replaces it, after a result there is copied to `superseded/`.
    """
    if record["status"] == "crashed":
        write_record(get_crash_path(path), record)
        if read_result(path) is None:
            path.unlink(missing_ok=True)  # format 1 stored a crash at `path`
        return
    if previous := read_result(path):
        write_record(path.parent / "superseded" / f"{path.stem}-{compute_digest(previous)}.json", previous)
    write_record(path, record)
    get_crash_path(path).unlink(missing_ok=True)


def read_records(directory: Path) -> list[Record]:
    """Read all records of a suite's `directory`, sorted by path."""
    return [read_record(path) for path in sorted(directory.glob(_RECORD_PATTERN))]


def find_record_directories(root: Path) -> list[Path]:
    """Return the suite directories that contain records, among `root` and its immediate subdirectories."""
    return [directory for directory in (root, *sorted(root.glob("*/"))) if any(directory.glob(_RECORD_PATTERN))]
