"""The walk-forward loop of one asset: each fold is traded by strategies that were fitted on all earlier rows."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_dpg.trading.costs import Costs
from sb3_dpg.trading.features import Decisions
from sb3_dpg.trading.forecast_strategy import ForecastStrategy
from sb3_dpg.trading.forecaster import ConfidenceForecaster
from sb3_dpg.trading.model import STRATEGIES, select_features
from sb3_dpg.trading.strategies import FitOptions, Strategy, TrainingData

GROWTH_FACTOR = 1.25
RISK_AVERSION = 2.0
COVERAGES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
REPORTED_COVERAGE = 0.9


class Fold(NamedTuple):
    """A range of rows of `Decisions` that one fit trades."""

    start: int
    end: int


@dataclasses.dataclass
class WalkForwardResult:
    """The out-of-sample rows of one asset."""

    positions: dict[str, np.ndarray]
    """The results of `Strategy.compute_positions`, by strategy name."""
    forecasts: pd.DataFrame | None
    """The forecaster's outputs and the returns, indexed by date."""
    strategies: dict[str, Strategy]
    """Those of the last fold."""
    input_names: list[str]
    """The columns that `strategies` take."""


def plan_folds(first_row: int, n_rows: int) -> list[Fold]:
    """Split the rows from `first_row` into folds. Their starts grow geometrically, and do not depend on `n_rows`."""
    starts = [first_row]
    while (start := math.ceil(starts[-1] * GROWTH_FACTOR)) < n_rows:
        starts.append(start)
    return [*itertools.starmap(Fold, itertools.pairwise([*starts, n_rows]))]


def _make_training_data(decisions: Decisions, start: int, costs: Costs) -> tuple[TrainingData, list[str]]:
    """Return the rows whose returns are known at row `start`, and the names of the features that vary in them."""
    rows = slice(start + 1 - decisions.return_delay)
    names = [
        *decisions.return_features,
        *(name for name, values in decisions.user_features.iloc[rows].items() if np.ptp(values)),
    ]
    returns = decisions.returns[rows]
    costs = costs._replace(risk=costs.risk or RISK_AVERSION * float(returns.var()) or 1.0)
    return TrainingData(select_features(decisions, names, rows), decisions.volatility[rows], returns, costs), names


def _tabulate_forecasts(
    forecaster: ConfidenceForecaster, features: np.ndarray, volatility: np.ndarray, returns: np.ndarray
) -> pd.DataFrame:
    intervals = {coverage: forecaster.predict_interval(features, volatility, coverage).T for coverage in COVERAGES}
    columns = {
        "forecast": forecaster.predict(features, volatility),
        "confidence": forecaster.predict_confidence(features, volatility),
        "lower": intervals[REPORTED_COVERAGE][0],
        "upper": intervals[REPORTED_COVERAGE][1],
        "return": returns,
    }
    is_covered = {level: (lower <= returns) & (returns <= upper) for level, (lower, upper) in intervals.items()}
    return pd.DataFrame(columns | is_covered)


def run_walk_forward(
    decisions: Decisions,
    folds: Sequence[Fold],
    strategy_names: Sequence[str],
    costs: Costs,
    options: FitOptions,
    on_fit: Callable[[], object],
) -> WalkForwardResult:
    """Fit and trade each strategy in each fold, carrying its position over.

    :param costs: A zero risk penalty is replaced by `RISK_AVERSION` times the variance of the training returns.
    :param on_fit: Called after each fit, to report progress.
    """
    positions: dict[str, list[np.ndarray]] = {name: [] for name in strategy_names}
    strategies, forecasts = {}, []
    for fold in folds:
        data, input_names = _make_training_data(decisions, fold.start, costs)
        rows = slice(*fold)
        features, volatility = select_features(decisions, input_names, rows), decisions.volatility[rows]
        for name, fold_positions in positions.items():
            strategy = strategies[name] = STRATEGIES[name].fit(data, options)
            position = fold_positions[-1][-1] if fold_positions else np.zeros(1)
            fold_positions.append(strategy.compute_positions(features, volatility, position))
            if isinstance(strategy, ForecastStrategy):
                forecasts.append(
                    _tabulate_forecasts(strategy.forecaster, features, volatility, decisions.returns[rows])
                )
            on_fit()
    return WalkForwardResult(
        positions={name: np.concatenate(arrays) + 0.0 for name, arrays in positions.items()},  # -0.0 becomes 0.0
        forecasts=pd.concat(forecasts).set_axis(decisions.dates[folds[0].start :]) if forecasts else None,
        strategies=strategies,
        input_names=input_names,
    )
