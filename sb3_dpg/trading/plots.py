"""The figures of a backtest's report."""

import numpy as np
import pandas as pd
from matplotlib import dates as mdates
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sb3_dpg.benchmark.plots import create_subplots
from sb3_dpg.trading.result import ALWAYS_FLAT, BASELINE_POSITIONS, BUY_AND_HOLD, BacktestResult

STYLES: dict[str, dict] = {
    "forecaster": {"color": "C0"},
    "copdac": {"color": "C1"},
    "td3_ln": {"color": "C2"},
    BUY_AND_HOLD: {"color": "0.45", "linewidth": 1},
    ALWAYS_FLAT: {"color": "black", "linewidth": 0.8, "linestyle": ":"},
}


def plot_equity(result: BacktestResult) -> Figure:
    """Plot each strategy's cumulative profit and drawdown."""
    figure, (equity_axes, drawdown_axes) = create_subplots(2)
    for name, equity in result.profits.cumsum().items():
        equity_axes.plot(equity, label=name, **STYLES[name])
        drawdown_axes.plot(equity - equity.cummax().clip(lower=0), color=STYLES[name]["color"], linewidth=0.8)
    equity_axes.set(title="Cumulative profit after costs", ylabel="share of the notional")
    drawdown_axes.set(title="Drawdown")
    for axes in figure.axes:
        locator = mdates.AutoDateLocator(minticks=3, maxticks=7)
        axes.xaxis.set(major_locator=locator, major_formatter=mdates.ConciseDateFormatter(locator))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_calibration(result: BacktestResult) -> Figure:
    """Plot the forecaster's stated interval levels and confidences against the observed frequencies."""
    figure, (interval_axes, sign_axes) = create_subplots(2)
    assert result.forecasts is not None
    interval_axes.plot(result.coverage.index.astype(float), result.coverage, "o-", label="forecaster")
    interval_axes.set(title="Intervals", xlabel="stated coverage", ylabel="observed coverage")
    sign_axes.set(title="Direction, with 95% intervals", xlabel="stated confidence", ylabel="share of correct signs")
    products = result.forecasts["forecast"] * result.forecasts["return"]
    scored = result.forecasts.assign(is_correct=products > 0)[products.abs() > 0]
    if len(scored) > 1:
        bins = pd.qcut(scored["confidence"].rank(method="first"), int(np.clip(len(scored) // 100, 1, 8)), labels=False)
        groups = scored.groupby(bins)
        rates = groups["is_correct"].mean()
        errors = 1.96 * np.sqrt(rates * (1 - rates) / groups.size())
        sign_axes.errorbar(groups["confidence"].mean(), rates, errors, fmt="o", capsize=3)
    else:
        sign_axes.set(xlim=(0.5, 1), ylim=(0.5, 1))
        sign_axes.text(0.04, 0.92, "no forecast: always abstained", transform=sign_axes.transAxes)
    for axes in figure.axes:
        axes.axline((0.5, 0.5), slope=1, color="0.45", linestyle="--", linewidth=1, label="perfect calibration")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def compute_abstention_curve(result: BacktestResult, name: str) -> np.ndarray:
    """Return (share of time flat, total profit) as the strategy `name` drops its least certain positions; (n, 2).

    Certainty is the confidence for the forecaster, and the size of the position for the others.
    """
    all_scores = []
    for asset in result.assets:
        sizes = abs(asset.positions[name][:, 0])
        scores = (
            asset.forecasts["confidence"].to_numpy() if name == "forecaster" and asset.forecasts is not None else sizes
        )
        all_scores.append((scores * (sizes > 0))[: len(asset.returns)])
    pooled = np.concatenate(all_scores)
    points = []
    for threshold in np.unique([0, *np.quantile(pooled[pooled > 0] if pooled.any() else 0, np.linspace(0.05, 1, 20))]):
        profits = [
            asset.compute_profits(
                asset.positions[name][: len(scores), :1] * (scores > threshold)[:, None], result.costs
            )
            for asset, scores in zip(result.assets, all_scores, strict=True)
        ]
        points.append(((pooled <= threshold).mean(), np.mean([*map(np.sum, profits)])))
    return np.array(points)


def plot_abstention(result: BacktestResult) -> Figure:
    """Plot each strategy's total profit against the share of time that it abstains."""
    figure, (axes,) = create_subplots(1)
    for name in result.strategy_names:
        curve = compute_abstention_curve(result, name)[: 1 if name in BASELINE_POSITIONS else None]
        marker = "x" if name == ALWAYS_FLAT else "o"
        axes.plot(*curve.T, marker=marker, markevery=[0], label=name, **STYLES[name])
    axes.set(
        title="As traded (marker), then without the least certain positions",
        xlabel="share of time abstaining",
        ylabel="total profit after costs",
        xlim=(-0.03, 1.03),
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
