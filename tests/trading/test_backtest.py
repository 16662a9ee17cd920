"""`run_backtest`, `sb3-dpg backtest` and their files."""

import csv
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from benchmark.trading_checks import FEATURES, make_planted_market, score_positions
from sb3_dpg.cli import CommandLine, main
from sb3_dpg.trading import TradingModel, metrics, report, run_backtest
from sb3_dpg.trading.costs import Costs
from sb3_dpg.trading.output_directory import OutputDirectory
from sb3_dpg.trading.price_market import PriceMarket
from sb3_dpg.trading.training_env import Dynamics
from tests.trading.helpers import make_bid_ask_bounce, make_random_prices

STRATEGIES = ["forecaster", *(pytest.param(name, marks=pytest.mark.slow) for name in ("copdac", "td3_ln"))]


def run_strategy(prices, name="forecaster", features=FEATURES, **kwargs):
    return run_backtest(prices, features, strategies=[name], progress_bar=False, **kwargs)


def get_positions(result, name="forecaster"):
    return result.positions[result.positions["strategy"] == name].set_index("date")["position"]


@pytest.mark.parametrize("name", STRATEGIES[:2])
def test_strategy_trades_planted_signal_and_is_flat_otherwise(name):
    market = make_planted_market(0, 3000, strength=0.4)
    result = run_strategy(market, name, n_seeds=1)
    assert min(score_positions(market, result, name)) > 0.8 and result.summary.loc[name, "has_edge"]


@pytest.mark.parametrize("name", STRATEGIES)
def test_later_rows_change_no_position_and_model_continues(name, tmp_path):
    market, kwargs = make_planted_market(0, 800, strength=0.8, persistence=0.9), {"effort": 0.02, "n_seeds": 2}
    expected = get_positions(run_strategy(market, name, **kwargs), name)
    assert expected.nunique() > 2 and expected.index[-1] == market.index[-1]

    for first_changed_row in (686, 740):  # the second fit is at row 685
        changed = market.copy()
        changed.iloc[first_changed_row:, :3] *= 3
        actual, last_date = (
            get_positions(run_strategy(changed, name, **kwargs), name),
            market.index[first_changed_row - 1],
        )
        pd.testing.assert_series_equal(actual[:last_date], expected[:last_date], check_exact=True)

    truncated_result = run_strategy(market[:760], name, **kwargs)
    pd.testing.assert_series_equal(get_positions(truncated_result, name), expected[:-40], check_exact=True)
    truncated_result.models["asset", name].save(tmp_path / "model")
    model = TradingModel.load(tmp_path / "model")
    assert [model.predict_position(market[:end]) for end in range(760, 801, 4)] == expected[-41::4].tolist()
    assert model.predict_position(market, expected.iloc[-2]) == expected.iloc[-1]


@pytest.mark.parametrize("has_opens", [False, True])
def test_bid_ask_bounce_has_no_edge_by_default(has_opens):
    default_summary, close_fill_summary = (
        run_strategy(make_bid_ask_bounce(has_opens, 800), features=(), **kwargs).summary
        for kwargs in ({}, {"fill": "close"})
    )
    assert default_summary.loc["forecaster", "profit"] <= 0 and close_fill_summary.loc["forecaster", "has_edge"]


def test_profit_matches_env_and_summary_matches_profit():
    market = make_planted_market(0, 900, strength=0.8)
    result = run_strategy(market, trading_cost=0.001, holding_cost=0.0001)
    positions, profits = get_positions(result).to_numpy(), result.profits["forecaster"]
    env = PriceMarket(market[500:], trading_cost=0.001, holding_cost=0.0001)
    env.reset()
    np.testing.assert_allclose(profits, [env.step([position])[1] for position in positions[:-2]], atol=1e-12)
    summary = result.summary.loc["forecaster"]
    assert summary["sharpe"] == pytest.approx(profits.mean() / profits.std() * 261**0.5, rel=0.01)
    assert summary["turnover"] == pytest.approx(261 * abs(np.diff(positions[:-2], prepend=0)).mean(), rel=0.01)


def test_summary_names_price_column_and_suspect_data():
    closes = make_random_prices()
    closes.iloc[200:] /= 2
    summary = report.render_summary(run_strategy(pd.DataFrame({"Open": closes.shift(), "Last": closes}), features=()))
    for expected in ("column 'Last'", "at the next close. 280 opens are ignored", "on 2020-10-07; check for a split"):
        assert expected in summary


def test_summary_reports_outlier_in_opens():
    prices = pd.DataFrame({"open": make_random_prices(), "close": make_random_prices()})
    prices.loc["2020-10-07", "open"] /= 100
    summary = report.render_summary(run_strategy(prices, features=(), train_rows=200))
    assert re.search(r"The fill price moves by \S+ on 2020-10-0[78]; check", summary)


def test_sharpe_ratio_of_daily_assets_is_independent_of_time_of_day():
    closes = make_random_prices()
    actual, expected = (
        run_strategy(prices, features=(), train_rows=200).summary.loc["buy and hold", "sharpe"]
        for prices in ([closes, closes.shift(16, freq="h")], closes)
    )
    assert actual == pytest.approx(expected)


def test_integer_column_survives_saving_and_is_no_position_in_dataframe(tmp_path):
    prices = pd.DataFrame({"close": make_random_prices(), "volume": 1000})
    prices.to_csv(path := tmp_path / "prices.csv")
    result = run_strategy(path, features=prices.columns[1:], column=np.int64(1), train_rows=200)
    result.models["prices", "forecaster"].save(tmp_path / "model")
    model = TradingModel.load(tmp_path / "model")
    assert model.predict_position(path) == 0
    with pytest.raises(ValueError, match=r"column=1\) matches 0"):
        model.predict_position(prices)


def test_repeated_options_accumulate():
    arguments = "backtest --prices A --prices B --features x --features y --strategies copdac --strategies td3_ln"
    args = CommandLine().parser.parse_args(arguments.split())
    assert ([*map(str, args.prices)], args.features, args.strategies) == (["A", "B"], ["x", "y"], ["copdac", "td3_ln"])


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 299), ("MAX_FEATURE_VALUES", 899)])
def test_size_limits_count_each_label(limit, value, monkeypatch):
    monkeypatch.setattr(f"sb3_dpg.trading.backtest.{limit}", value)
    with pytest.raises(ValueError, match=f"at most.* {value} .*got 300 and 900"):
        run_strategy(pd.DataFrame({"close": make_random_prices(), "label": [*"abc"] * 100}), features=["label"])


def test_metrics_match_closed_forms():
    profits = np.random.default_rng(0).normal(0.1, 1, (10_000, 1))
    assert metrics.resample_sharpe_ratios(profits).std() == pytest.approx(0.01, rel=0.1)  # 1 / sqrt(n_rows)
    assert metrics.compute_max_drawdown(np.array([-1, 3, -1, -1, 5])) == 2
    assert metrics.compute_max_drawdown(np.array([-3, 1])) == 3
    assert metrics.count_periods_per_year(pd.date_range("1700", "2020", freq="QS")) == pytest.approx(4, rel=1e-4)


def test_short_training_run_samples_all_of_long_history():
    rows, rng = np.arange(200_000.0), np.random.default_rng(0)
    dynamics = Dynamics(rows[:, None], rows >= 0, rows, rows + 1, Costs(0, 0, 0, 0), 0.0)
    state, visited_rows = np.zeros(3), []
    with pytest.MonkeyPatch.context() as patch:  # runs the step as Python, without compiling it
        for name in ("apply_dead_zone", "compute_position_cost"):
            patch.setattr(f"sb3_dpg.trading.training_env.{name}", lambda *_: 0.0)
        for samples in rng.random((20_000, 2)):
            dynamics.step_dynamics(state, np.zeros(1), samples)
            visited_rows.append(state[0])
    assert np.histogram(visited_rows, 4, (0, 200_000))[0] == pytest.approx([5000] * 4, rel=0.25)


def test_custom_regressor_requires_allow_pickle(tmp_path):
    market = make_planted_market(0, 700, strength=0.8)
    model = run_strategy(market, regressor=LinearRegression()).models["asset", "forecaster"]
    model.save(path := tmp_path / "model.zip")
    with pytest.raises(ValueError, match="allow_pickle=True"):
        TradingModel.load(path)
    assert TradingModel.load(path, allow_pickle=True).predict_position(market) == model.predict_position(market)


def test_command_writes_positions_models_and_report(tmp_path, capsys):
    stock = make_planted_market(0, 700, strength=0.8)
    crypto = stock.set_axis(pd.date_range("2001", periods=700, name="date")).replace({"regime": {0: "off", 1: "on"}})
    paths = [tmp_path / "stock.csv", tmp_path / "=1+1|<b>.csv"]
    stock.to_csv(paths[0])
    crypto.to_csv(paths[1], sep=";", decimal=",")
    arguments = ["--prices", *paths, "--features", *FEATURES, "--strategies", "forecaster", "--out", tmp_path]
    assert main(["backtest", *map(str, arguments)]) == 0
    assert "100%" in capsys.readouterr().err

    with (tmp_path / "positions.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["date", "asset", "strategy", "position"]
    last_rows = {asset: (date, float(position)) for date, asset, strategy, position in rows if strategy == "forecaster"}
    next_position = TradingModel.load(tmp_path / "models/stock/forecaster.zip").predict_position(paths[0])
    assert last_rows == {"stock": ("2002-09-06", next_position), "'=1+1|<b>": ("2002-12-01", next_position)}
    page = (tmp_path / "README.md").read_text()
    assert r"| =1+1\|\<b\> | forecaster |" in page and "| 2002 |" in page and "signal where regime \\> 0.5" in page
    assert {path.stem for path in tmp_path.glob("*.png")} == {"equity", "calibration", "abstention"}


def test_output_directory_replaces_only_its_own_unchanged_files(tmp_path):
    output = OutputDirectory(tmp_path)
    output.write({"kept.csv": b"1", "edited.csv": b"1", "models/stale.zip": b"1"})
    (tmp_path / "edited.csv").write_text("user edit")
    (tmp_path / "notes.md").write_text("user notes")
    for name, message in {"edited.csv": "has changed", "notes.md": "was not written by a backtest"}.items():
        with pytest.raises(ValueError, match=f"{name} {message}"):
            output.write({"kept.csv": b"2", name: b"2"})
    output.write({"kept.csv": b"3"})
    contents = {path.name: path.read_text() for path in tmp_path.rglob("[!.]*.*")}
    assert contents == {"kept.csv": "3", "edited.csv": "user edit", "notes.md": "user notes"}


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"prices": make_random_prices(199)}, "at least 200 prices, got 199"),
        ({"prices": make_random_prices() * 0 + 1}, "the first 300 are constant"),
        ({"prices": make_random_prices().reset_index(drop=True)}, "DatetimeIndex"),
        ({"features": "signal"}, "a list of column names"),
        ({"features": None}, "a list of column names"),
        ({"prices": pd.concat({"A": make_random_prices()})}, "index must have one level"),
        ({"prices": make_random_prices().to_frame("close").assign(x="0,5"), "features": ["x"]}, "'x' value '0,5'"),
        ({"strategies": ["ppo"]}, "strategies must be"),
        ({"regressor": LinearRegression}, "an instance"),
        ({"trading_cost": -1}, "trading_cost must be"),
        ({"train_rows": 280}, "at least 380 prices"),
    ],
)
def test_invalid_input_raises_before_writing(kwargs, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_backtest(**{"prices": make_random_prices(), "output_directory": tmp_path / "out"} | kwargs)
    assert not (tmp_path / "out").exists()
