import json
from pathlib import Path

import pytest

from sb3_dpg.benchmark import aggregation, records, training
from tests.benchmark.helpers import make_run

FORMAT_1_RECORD = Path(__file__).parents[1] / "data/format1/record.json"


def test_format_1_record_loads_with_its_run_spec(tmp_path):
    record = records.read_record(FORMAT_1_RECORD)
    assert aggregation.aggregate_records([record])["Pendulum-v1"].agents["copdac"].values.shape == (1, 2)
    records.write_record(tmp_path / "Pendulum-v1/copdac/seed0.json", record)
    result = records.read_result(records.get_record_path(tmp_path, make_run()))
    assert result.items() >= records.build_run_spec(make_run()).items()


def test_new_record_has_format_1_keys(tmp_path):
    record = training.build_record(records.build_run_spec(make_run()), training.CurveRecorder(), None)
    records.write_record(tmp_path / "record.json", record)
    actual, expected = records.read_record(tmp_path / "record.json"), records.read_record(FORMAT_1_RECORD)
    assert actual.keys() == expected.keys() | {"fingerprint", "time", "untrained"}
    assert all(actual[key].keys() == expected[key].keys() for key in ("curve", "versions", "hardware"))


def test_newer_format_raises(tmp_path):
    (tmp_path / "record.json").write_text(json.dumps(records.read_record(FORMAT_1_RECORD) | {"format": 3}))
    with pytest.raises(ValueError, match="format version 3, newer"):
        records.read_record(tmp_path / "record.json")
