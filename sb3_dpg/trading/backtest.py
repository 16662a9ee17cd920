"""`run_backtest`: validation of its arguments, the loop over assets and the output."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from sb3_dpg.common import validation
from sb3_dpg.trading import report
from sb3_dpg.trading.assets import Asset, Prices, load_assets
from sb3_dpg.trading.costs import validate_costs
from sb3_dpg.trading.features import (
    DEFAULT_HORIZONS,
    FILLS,
    Decisions,
    count_feature_values,
    make_decisions,
    validate_horizons,
)
from sb3_dpg.trading.forecaster import MIN_ROWS
from sb3_dpg.trading.model import STRATEGIES, TradingModel
from sb3_dpg.trading.output_directory import OutputDirectory
from sb3_dpg.trading.result import BASELINE_POSITIONS, AssetResult, BacktestResult
from sb3_dpg.trading.strategies import FitOptions
from sb3_dpg.trading.walk_forward import Fold, plan_folds, run_walk_forward

MAX_ROWS, MAX_FEATURE_VALUES = 2_000_000, 50_000_000
DEFAULT_TRAIN_ROWS, SHORT_TRAIN_ROWS, MIN_TEST_ROWS = 500, 100, 40


def run_backtest(
    prices: Prices,
    features: Sequence[str] = (),
    output_directory: str | os.PathLike[str] | None = None,
    *,
    strategies: Sequence[str] = ("forecaster", "copdac"),
    fill: str = "next",
    trading_cost: float = 0.0005,
    holding_cost: float = 0.0,
    risk_penalty: float | None = None,
    regressor: Any = None,
    select_features: bool = True,
    n_seeds: int = 3,
    effort: float = 1.0,
    train_rows: int | None = None,
    horizons: Sequence[int] = DEFAULT_HORIZONS,
    column: str | int | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    progress_bar: bool = True,
) -> BacktestResult:
    """Backtest strategies walk-forward, on each asset separately, against buy and hold and staying flat.

    :param prices: A file path, a Series, a DataFrame, or a list or a dict of those, with dates.
    :param features: Names of feature columns, in any units. A row's values must be known at its close.
    :param output_directory: Receives the positions, the models and the report. None writes nothing.
    :param strategies: Any of "forecaster", "copdac" and "td3_ln".
    :param fill: "next" fills an order at the next open, or at the next close if there is no open. "next_close" ignores
        opens, and "close" fills at the close just observed.
    :param trading_cost: Cost per unit traded.
    :param holding_cost: Cost per row and unit of absolute position.
    :param risk_penalty: Coefficient of position^2 / 2 in the strategies' objective. The default is twice the variance
        of the training returns.
    :param regressor: The scikit-learn regressor of the `ConfidenceForecaster`. It receives unscaled features.
    :param select_features: False gives every feature to the RL agents and to the default regressor.
    :param n_seeds: The number of training seeds of each RL strategy.
    :param effort: Multiplier of the number of RL training steps.
    :param train_rows: The number of decisions before the first trade. The default is 500, or 100 for an asset with
        fewer than 600.
    :param horizons: Lookback of each return feature, in rows.
    :param column: Name of the price column, or its index in a file.
    :param dayfirst: Passed to `read_prices`; for files only.
    :param decimal: Passed to `read_prices`; for files only.
    :param encoding: Passed to `read_prices`; for files only.
    :param progress_bar: Show the progress on stderr.
    :raises ValueError: Before any training, if an argument or the data is invalid, or if `output_directory` holds a
        file that would be overwritten and that an earlier backtest did not write.
    """
    if isinstance(strategies, str) or not strategies or not STRATEGIES.keys() >= {*strategies}:
        raise validation.make_value_error("strategies", strategies, f"a non-empty list of names from {[*STRATEGIES]}")
    strategies, horizons = [*dict.fromkeys(strategies)], validate_horizons(horizons)
    validation.check_choice("fill", fill, FILLS)
    validation.reject_inapplicable_args(
        "without the strategy 'forecaster'", regressor=regressor is not None and "forecaster" not in strategies
    )
    if regressor is not None and (isinstance(regressor, type) or not hasattr(regressor, "fit")):
        raise validation.make_value_error("regressor", regressor, "an instance of a scikit-learn regressor")
    if risk_penalty is not None:
        validation.check_float("risk_penalty", risk_penalty, open_low=True)
    if train_rows is not None:
        train_rows = validation.check_int("train_rows", train_rows, MIN_ROWS + 1)
    if not isinstance(column, str | None):
        column = validation.check_int("column", column, 0)
    costs = validate_costs(risk_penalty or 0.0, holding_cost, trading_cost, 0.0)
    options = FitOptions(
        regressor=regressor,
        select_features=validation.check_bool("select_features", select_features),
        n_seeds=validation.check_int("n_seeds", n_seeds),
        effort=validation.check_float("effort", effort, open_low=True),
    )
    read_kwargs = {"column": column, "dayfirst": dayfirst, "decimal": decimal, "encoding": encoding}
    assets = load_assets(prices, features, fill == "next", **read_kwargs)
    plans = [_plan_asset(asset, horizons, fill, train_rows) for asset in assets]
    output = None if output_directory is None else OutputDirectory(output_directory)
    if output:
        output.check_writable(report.list_files([asset.name for asset in assets], strategies))

    asset_results = []
    n_fits = len(strategies) * sum(len(folds) for _, folds in plans)
    with tqdm(total=n_fits, desc="backtest", unit="fit", disable=not progress_bar) as progress:
        for asset, (decisions, folds) in zip(assets, plans, strict=True):
            fold_results = run_walk_forward(decisions, folds, strategies, costs, options, progress.update)
            dates = decisions.dates[folds[0].start :]
            models = {
                name: TradingModel(
                    strategy=strategy,
                    strategy_name=name,
                    asset_name=asset.name,
                    features=[*features],
                    text_features=[*asset.features.select_dtypes(object)],
                    input_names=fold_results.input_names,
                    horizons=horizons,
                    fill=fill,
                    read_kwargs=read_kwargs,
                    last_date=dates[-1].isoformat(),
                    previous_position=float(fold_results.positions[name][-2, 0]),
                )
                for name, strategy in fold_results.strategies.items()
            }
            baselines = {name: np.full((len(dates), 1), position) for name, position in BASELINE_POSITIONS.items()}
            asset_results.append(
                AssetResult(
                    asset=asset,
                    dates=dates,
                    returns=decisions.returns[folds[0].start : -decisions.return_delay],
                    positions=fold_results.positions | baselines,
                    forecasts=fold_results.forecasts,
                    models=models,
                    n_folds=len(folds),
                )
            )
    result = BacktestResult(asset_results, costs, fill)
    if output:
        output.write(report.render_files(result))
    return result


def _plan_asset(asset: Asset, horizons: list[int], fill: str, train_rows: int | None) -> tuple[Decisions, list[Fold]]:
    """Check that `asset` can be backtested, and return its decisions and its folds."""
    if not isinstance(asset.closes.index, pd.DatetimeIndex):
        raise ValueError(f"{asset.name}: prices must have a DatetimeIndex or a date column")
    n_feature_values = count_feature_values(asset)
    if len(asset.closes) > MAX_ROWS or n_feature_values > MAX_FEATURE_VALUES:
        raise ValueError(
            f"{asset.name}: expected at most {MAX_ROWS:,} rows and {MAX_FEATURE_VALUES:,} feature values, got "
            f"{len(asset.closes):,} and {n_feature_values:,}"
        )
    min_decisions = (train_rows or SHORT_TRAIN_ROWS) + MIN_TEST_ROWS
    decisions = make_decisions(asset, horizons, fill, min_decisions, require_volatility=True)
    n_rows = len(decisions.dates)
    default_rows = DEFAULT_TRAIN_ROWS if n_rows >= DEFAULT_TRAIN_ROWS + SHORT_TRAIN_ROWS else SHORT_TRAIN_ROWS
    return decisions, plan_folds(train_rows or default_rows, n_rows)
