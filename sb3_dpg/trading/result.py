"""The result of a backtest, and the profits and statistics that follow from its positions."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_dpg.trading import metrics
from sb3_dpg.trading.assets import Asset
from sb3_dpg.trading.costs import Costs, compute_path_costs
from sb3_dpg.trading.model import TradingModel

BUY_AND_HOLD, ALWAYS_FLAT = "buy and hold", "always flat"
BASELINE_POSITIONS = {BUY_AND_HOLD: 1.0, ALWAYS_FLAT: 0.0}
EDGE_SIGNIFICANCE_LEVEL = 0.025


class AssetResult(NamedTuple):
    """The out-of-sample decisions of one asset."""

    asset: Asset
    dates: pd.DatetimeIndex
    returns: np.ndarray
    """The known returns. The last decisions have none yet, so this is shorter than `dates`."""
    positions: dict[str, np.ndarray]
    """By strategy, shape (n_dates, n_columns). Column 0 is the strategy's; any others are those of single seeds."""
    forecasts: pd.DataFrame | None
    """The forecaster's outputs and the returns. A float label marks whether intervals of that level hold the return."""
    models: dict[str, TradingModel]
    n_folds: int

    @property
    def profit_dates(self) -> pd.DatetimeIndex:
        """The row in which each of `returns` ends."""
        return self.dates[-len(self.returns) :]

    def compute_profits(self, positions: np.ndarray, costs: Costs) -> np.ndarray:
        """Return the profits after costs of `positions`, shape (n_dates, n_columns), for each of `returns`."""
        positions = positions[: len(self.returns)]
        return positions * self.returns[:, None] - compute_path_costs(costs._replace(risk=0.0), positions)


@dataclasses.dataclass(repr=False)
class BacktestResult:
    """The result of `run_backtest`. Profits are after costs, per unit of a notional that the assets share equally."""

    assets: list[AssetResult]
    costs: Costs
    fill: str

    @property
    def strategy_names(self) -> list[str]:
        """The fitted strategies, then the baselines."""
        return [*self.assets[0].positions]

    @functools.cached_property
    def positions(self) -> pd.DataFrame:
        """The columns "date" (of the decision), "asset", "strategy" and "position", sorted by date."""
        frames = [
            pd.DataFrame({"date": result.dates, "asset": result.asset.name, "strategy": name, "position": values[:, 0]})
            for result in self.assets
            for name, values in result.positions.items()
        ]
        return pd.concat(frames).sort_values("date", kind="stable", ignore_index=True)

    @functools.cached_property
    def forecasts(self) -> pd.DataFrame | None:
        """The forecaster's "forecast", "confidence", 90% interval ("lower", "upper") and the "return" that followed."""
        frames = [
            result.forecasts.assign(date=result.dates, asset=result.asset.name)
            for result in self.assets
            if result.forecasts is not None
        ]
        columns = ["date", "asset", "forecast", "confidence", "lower", "upper", "return"]
        return (
            pd.concat(frames, ignore_index=True).sort_values("date", kind="stable", ignore_index=True)[columns]
            if frames
            else None
        )

    @property
    def models(self) -> dict[tuple[str, str], TradingModel]:
        """The last fitted model of each (asset, strategy)."""
        return {(result.asset.name, name): model for result in self.assets for name, model in result.models.items()}

    @functools.cached_property
    def _profits_by_seed(self) -> dict[str, pd.DataFrame]:
        # One day's profits in separate rows would count as uncorrelated, which overstates the Sharpe ratio.
        is_daily = len(self.assets) > 1 and not all(result.asset.is_intraday() for result in self.assets)

        def compute_portfolio_profits(name: str) -> pd.DataFrame:
            frames = [
                pd.DataFrame(result.compute_profits(result.positions[name], self.costs), result.profit_dates)
                for result in self.assets
            ]
            profits = pd.concat(frames)
            return profits.groupby(profits.index.normalize() if is_daily else profits.index).sum() / len(frames)

        return {name: compute_portfolio_profits(name) for name in self.strategy_names}

    @functools.cached_property
    def profits(self) -> pd.DataFrame:
        """The profit of each strategy, by the date on which it is realized."""
        return pd.DataFrame({name: frame[0] for name, frame in self._profits_by_seed.items()})

    @functools.cached_property
    def coverage(self) -> pd.Series:
        """The share of returns inside the forecaster's intervals, by their stated level. Empty without a forecaster."""
        frames = [result.forecasts.dropna() for result in self.assets if result.forecasts is not None]
        if not frames:
            return pd.Series(dtype=float)
        return pd.concat(frames)[[label for label in frames[0] if isinstance(label, float)]].mean()

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """Statistics by strategy. Sharpe ratios, profit and turnover are annual; `*_low` and `*_high` bound 95%.

        `has_edge` is whether the Sharpe ratio is significantly above both 0 and that of buy and hold, with a Bonferroni
        correction for the number of fitted strategies. For an RL strategy the mean over seeds must be so too.
        """
        periods_per_year = metrics.count_periods_per_year(self.profits.index)
        n_years, scale = len(self.profits) / periods_per_year, periods_per_year**0.5
        all_profits = {name: frame.to_numpy() for name, frame in self._profits_by_seed.items()}
        all_ratios = {name: scale * metrics.compute_sharpe_ratios(profits) for name, profits in all_profits.items()}
        all_samples = {name: scale * metrics.resample_sharpe_ratios(profits) for name, profits in all_profits.items()}
        baseline_ratio, baseline_samples = all_ratios[BUY_AND_HOLD][0], all_samples[BUY_AND_HOLD][:, 0]
        level = EDGE_SIGNIFICANCE_LEVEL / (len(all_profits) - len(BASELINE_POSITIONS))

        def describe_estimate(label: str, estimate: float, samples: np.ndarray) -> dict[str, float]:
            low, high = np.quantile(samples, [0.025, 0.975])
            return {label: estimate, f"{label}_low": low, f"{label}_high": high}

        rows = {}
        for name, profits in all_profits.items():
            ratios, tested_samples = all_ratios[name], [all_samples[name][:, 0]]
            row = describe_estimate("sharpe", ratios[0], tested_samples[0])
            row |= describe_estimate("excess_sharpe", ratios[0] - baseline_ratio, tested_samples[0] - baseline_samples)
            if len(ratios) > 1:
                tested_samples.append(metrics.resample_seed_means(all_samples[name][:, 1:]))
                row |= describe_estimate("seed_sharpe", ratios[1:].mean(), tested_samples[1])
                row |= {"seed_sharpe_min": ratios[1:].min(), "seed_sharpe_max": ratios[1:].max()}
            lower_bounds = [np.quantile([s, s - baseline_samples], level, axis=1) for s in tested_samples]
            paths = [result.positions[name][: len(result.returns), 0] for result in self.assets]
            rows[name] = row | {
                "profit": profits[:, 0].sum() / n_years,
                "max_drawdown": metrics.compute_max_drawdown(profits[:, 0]),
                "turnover": np.mean([abs(np.diff(path, prepend=0)).sum() for path in paths]) / n_years,
                "time_flat": (np.concatenate(paths) == 0).mean(),
                "has_edge": bool(np.min(lower_bounds) > 0),
            }
        return pd.DataFrame.from_dict(rows, orient="index")

    def __repr__(self) -> str:
        columns = ["sharpe", "sharpe_low", "sharpe_high", "profit", "max_drawdown", "turnover", "time_flat", "has_edge"]
        return self.summary[columns].to_string(float_format="{:.2f}".format)
