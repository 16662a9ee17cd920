"""`python -m benchmark`: what it adds to the `sb3-dpg` command."""

from pathlib import Path

import pytest

from benchmark.__main__ import RepositoryCommandLine
from sb3_dpg.benchmark import records
from tests.benchmark.helpers import make_record
from tests.trading.helpers import make_random_prices

ROOT = Path(__file__).parents[2]


def run_command(*arguments):
    return RepositoryCommandLine().execute([str(argument) for argument in arguments])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run", ROOT / "benchmark/results"),
        ("report", ROOT / "benchmark/results"),
        ("tune", Path("logs/tuned")),
        ("trading", Path("logs/trading")),
        ("speed", None),
    ],
)
def test_default_output_directory(command, expected):
    assert RepositoryCommandLine().parser.parse_args([command]).out == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "mujoco, pixels, quick, silver2014"),
        (["speed", "unknown"], "section"),
        (["trading", "--prices", ROOT / "tests/data/prices/clean.csv"], "at least 200 prices"),
    ],
)
def test_invalid_input_prints_error(arguments, message, tmp_path, capsys):
    assert run_command(*arguments, "--out", tmp_path) == 2
    assert message in capsys.readouterr().err


def test_report_uses_repository_suite_and_reference_returns(tmp_path):
    directory = tmp_path / "lillicrap2016"
    records.write_record(directory / "env/ddpg_bn/seed0.json", make_record("ddpg_bn", 0, [-450], env="Pendulum-v1"))
    (directory / "references.json").write_text('{"Pendulum-v1": [-1200.0, -200.0]}')
    assert run_command("report", "--out", tmp_path) == 0
    page = (directory / "README.md").read_text()
    assert page.startswith("# Lillicrap et al. 2016") and "| 0.75 | 0.75 |" in page


@pytest.mark.slow
def test_trading_on_price_file(tmp_path, capsys):
    make_random_prices(400).rename("Close").rename_axis("Date").to_csv(tmp_path / "my|prices.csv")
    assert run_command("trading", "--prices", tmp_path / "my|prices.csv", "--effort", 0.01, "--out", tmp_path) == 0
    output = capsys.readouterr().out
    assert r"## my\|prices.csv" in output and "| always flat | 0 (0 to 0) |" in output
    assert "No strategy shows a provable edge" in output
    assert (tmp_path / "equity.png").exists()
