"""The `sb3-dpg` command, in process and from a built wheel."""

import subprocess
import sys

import pytest
import yaml

from sb3_dpg.benchmark import records
from sb3_dpg.cli import main
from tests.benchmark.helpers import DICT_ENV_ID, DICT_ENV_SOURCE, InProcessExecutor
from tests.wheel import ROOT

SHORT_PROTOCOL = ["--evaluations", "2", "--eval-episodes", "1", "--jobs", "1"]


@pytest.mark.slow
def test_quick_suite_runs_from_wheel_and_is_not_repeated(installation, tmp_path):
    arguments = ["run", "quick", "--steps", "560", *SHORT_PROTOCOL]
    assert "10 finished\n" in installation.run_python(installation.bin_directory / "sb3-dpg", *arguments, cwd=tmp_path)
    assert "10 already done\n" in installation.run_python("-m", "sb3_dpg", *arguments, cwd=tmp_path)
    directory = tmp_path / "logs/benchmark/quick"
    page = (directory / "README.md").read_text()
    for algo in ("copdac", "ddpg_bn", "td3_ln", "ddpg", "td3"):
        assert f"| Pendulum-v1 | {algo} | 560 | 2 | 0 |" in page
    assert r"P(X \> td3)" in page and len(list(tmp_path.rglob("*.png"))) == 3
    record = records.read_record(directory / "Pendulum-v1/td3/seed1.json")
    assert record["curve"]["steps"] == [280, 560] and record["versions"]["torch"] and record["hardware"]["cpu"]
    assert record["commit"] == ""


@pytest.mark.slow
def test_run_tune_and_report_on_dict_env_in_working_directory(installation, tmp_path):
    def run_command(*arguments):
        return installation.run_python(installation.bin_directory / "sb3-dpg", *arguments, cwd=tmp_path)

    (tmp_path / "my_envs.py").write_text(DICT_ENV_SOURCE)
    expected_policies = {"copdac": "MlpPolicy", "td3_ln": "MlpPolicy", "td3": "MultiInputPolicy"}
    arguments = ["--algos", *expected_policies, "--envs", DICT_ENV_ID, "--gym-packages", "my_envs"]
    arguments += ["--seeds", "1", "--steps", "120", *SHORT_PROTOCOL]
    assert "3 finished\n" in run_command("run", *arguments)
    report_path = tmp_path / "logs/benchmark/adhoc/README.md"
    page = report_path.read_text()
    report_path.unlink()
    run_command("report")
    assert report_path.read_text() == page
    run_command("tune", *arguments, "--trials", "2")
    for algo, policy in expected_policies.items():
        assert f"| {DICT_ENV_ID} | {algo} | " in page
        assert yaml.safe_load((tmp_path / f"logs/tuned/{algo}.yml").read_text())[DICT_ENV_ID]["policy"] == policy
    assert "policy: MultiInputPolicy" in page


def test_report_reproduces_report_of_suite_file(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_dpg.benchmark.executors.LocalExecutor", lambda *_: InProcessExecutor())
    suite_path, report_path = tmp_path / "quick.yml", tmp_path / "quick/README.md"  # the name of a built-in suite
    group = {"envs": ["Pendulum-v1"], "seeds": 1, "steps": 200, "agents": {"copdac": None}}
    suite_path.write_text(yaml.safe_dump({"title": "Custom", "levels": {"Pendulum-v1": -123}, "groups": [group]}))
    assert main(["run", str(suite_path), *SHORT_PROTOCOL, "--out", str(tmp_path)]) == 0
    page = report_path.read_text()
    suite_path.unlink()
    report_path.unlink()
    assert main(["report", "--out", str(tmp_path)]) == 0
    assert report_path.read_text() == page and page.startswith("# Custom") and "| -123 |" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Specify a suite"),
        (["run", "classic"], "suite='classic'"),
        (["run", "quick", "--algos", "ppo"], "--algos ['ppo']"),
        (["run", "--algos", "copdak", "--envs", "Pendulum-v1"], "copdak"),
        (["run", "--algos", "ppo", "--envs", "Unregistered-v0"], "--gym-packages"),
        (["report"], "contains no records"),
    ],
)
def test_invalid_input_prints_error(arguments, message, tmp_path, capsys):
    assert main([*arguments, "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("value", ["0", "1.5", "inf", "many"])
def test_invalid_count_is_usage_error(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "quick", "--steps", value])
    assert f"--steps: must be an integer >= 1, got '{value}'" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("package", ["sb3_dpg", "benchmark"])
def test_help_does_not_import_torch_or_numba(package):
    command = [sys.executable, "-X", "importtime", "-m", package, "run", "--help"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "--gym-packages" in process.stdout and "argparse" in imported_modules
    assert not imported_modules & {"torch", "numba", "pandas"}
