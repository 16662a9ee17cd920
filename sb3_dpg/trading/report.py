"""The files that a backtest writes: the report, its plots, the CSV tables and the models."""

import csv
import hashlib
import io
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sb3_dpg.benchmark import markdown
from sb3_dpg.benchmark.plots import save_figure
from sb3_dpg.trading import metrics, plots
from sb3_dpg.trading.features import get_fill_prices
from sb3_dpg.trading.result import ALWAYS_FLAT, BASELINE_POSITIONS, AssetResult, BacktestResult
from sb3_dpg.trading.walk_forward import REPORTED_COVERAGE

REPORT_NAME = "README.md"
MIN_SPLIT_MOVE = 0.35
"""An absolute log return just below that of a 3-for-2 split."""
_PLOTS = {
    "equity.png": ("Cumulative profit and drawdown", plots.plot_equity),
    "abstention.png": ("Profit against the share of time abstaining", plots.plot_abstention),
    "calibration.png": ("The forecaster's calibration", plots.plot_calibration),
}


def get_model_path(asset_name: str, strategy_name: str) -> str:
    """Return a model's relative path. An asset name that is not a safe file name is altered and gets a digest."""
    stem = re.sub(r"[^\w.=^ -]|^[.-]|[. ]$", "_", asset_name)[:50]
    if stem != asset_name or not stem:
        stem += "-" + hashlib.sha256(asset_name.encode()).hexdigest()[:8]
    return f"models/{stem}/{strategy_name}.zip"


def list_report_files(strategy_names: Sequence[str]) -> list[str]:
    """Return the keys that `render_report` will have."""
    return [REPORT_NAME, *(name for name in _PLOTS if "forecaster" in strategy_names or name != "calibration.png")]


def list_files(asset_names: Sequence[str], strategy_names: Sequence[str]) -> list[str]:
    """Return the keys that `render_files` will have, given the fitted strategies."""
    tables = ["positions.csv", "forecasts.csv"] if "forecaster" in strategy_names else ["positions.csv"]
    models = [get_model_path(asset_name, name) for asset_name in asset_names for name in strategy_names]
    return [*list_report_files(strategy_names), *tables, *models]


def render_files(result: BacktestResult) -> dict[str, bytes]:
    """Return the content of every output file, by relative path."""
    files = render_report(result) | {"positions.csv": _render_csv(result.positions)}
    if result.forecasts is not None:
        files["forecasts.csv"] = _render_csv(result.forecasts)
    for key, model in result.models.items():
        model.save(file := io.BytesIO())
        files[get_model_path(*key)] = file.getvalue()
    return files


def _render_csv(frame: pd.DataFrame) -> bytes:
    # A spreadsheet evaluates a cell that starts with one of these characters, unless an apostrophe precedes it.
    texts = {name: re.sub(r"^(?=\s*[-+=@]|[\t\r])", "'", name) for name in frame["asset"].unique()}
    # Quotes keep a name in one cell where the spreadsheet's delimiter is a semicolon or a tab.
    quoting = csv.QUOTE_NONNUMERIC if re.search(r"[;\t\r]", "".join(texts)) else csv.QUOTE_MINIMAL
    frame.assign(asset=frame["asset"].map(texts)).to_csv(file := io.BytesIO(), index=False, quoting=quoting)
    return file.getvalue()


def render_figure(figure: Figure) -> bytes:
    """Return `figure`, with its legend, as a PNG file."""
    save_figure(figure, file := io.BytesIO())
    return file.getvalue()


def render_report(result: BacktestResult) -> dict[str, bytes]:
    """Return the report and its plots, by file name."""
    names = list_report_files(result.strategy_names)
    images = {name: render_figure(plot(result)) for name, (_, plot) in _PLOTS.items() if name in names}
    blocks = [
        "# Trading, walk-forward",
        render_summary(result),
        *(f"![{_PLOTS[name][0]}]({name})" for name in images),
        *_render_seeds(result),
        *_render_years(result),
        *_render_assets(result),
        "## Method",
        "Every position comes from a fit on earlier rows only. Profits are after costs, and are not compounded: they "
        "and the drawdowns are fractions of a fixed notional, which the assets share equally. No interest is earned or "
        "paid. Intervals are 95% block bootstrap intervals. Flat means a position of exactly 0. An edge is provable if "
        "the Sharpe ratio exceeds both 0 and that of buy and hold at the 2.5% level, corrected for the number of "
        "fitted strategies. It is not corrected for other backtests that you have tried.",
    ]
    return {REPORT_NAME: markdown.join_blocks(blocks).encode()} | images


def _format_date(date: pd.Timestamp) -> str:
    return str(date).removesuffix(" 00:00:00")


def _format_estimate(row: pd.Series, label: str) -> str:
    return markdown.format_interval(*(round(row[label + suffix], 2) + 0.0 for suffix in ("", "_low", "_high")))


def _describe_data(result: AssetResult, fill: str) -> str:
    """Return the columns and the fill rule that were used, and what could make the result misleading."""
    asset = result.asset
    opens = asset.opens[result.dates]
    fills = {"close": "the close just observed", "next_close": "the next close"}.get(fill, "the next open")
    if fill == "next" and opens.isna().any():
        fills = "the next close" + ("" if opens.isna().all() else f" in {opens.isna().sum()} rows, else the next open")
    text = (
        f"{markdown.escape(asset.name)}: prices from the column '{markdown.escape(asset.price_name)}', traded from "
        f"{_format_date(result.dates[0])} to {_format_date(result.dates[-1])} with {result.n_folds} fits. "
        f"Orders fill at {fills}."
    )
    if asset.n_ignored_opens:
        text += f" {asset.n_ignored_opens} opens are ignored, because most recent opens equal the previous close."
    for label, prices in {"price": asset.closes, "fill price": get_fill_prices(asset, fill)}.items():
        returns = prices.pct_change().dropna()
        if (moves := np.log1p(returns).abs()).max() > max(MIN_SPLIT_MOVE, 20 * moves.median()):
            move = f"{returns[moves.idxmax()]:+.0%} on {_format_date(moves.idxmax())}"
            text += f" The {label} moves by {move}; check for a split or a bad quote."
            break
    if asset.n_stale_rows:
        text += f" In {asset.n_stale_rows} rows a missing feature takes its previous value."
    return text


def render_summary(result: BacktestResult) -> str:
    """Return the data's description, the table of strategies and the conclusion, in Markdown."""
    header = ["Strategy", "Sharpe ratio per year", "Over buy and hold", "Profit per year", "Maximum drawdown"]
    rows = [
        [
            *(name, _format_estimate(row, "sharpe"), _format_estimate(row, "excess_sharpe")),
            *(f"{row.profit:.1%}", f"{row.max_drawdown:.1%}", f"{row.turnover:.1f}", f"{row.time_flat:.0%}"),
        ]
        for name, row in result.summary.iterrows()
    ]
    conclusion = "No strategy shows a provable edge over both buy and hold and staying flat."
    if outperformers := result.summary.index[result.summary["has_edge"]].tolist():
        conclusion = f"These beat both buy and hold and staying flat: {'; '.join(outperformers)}."
    if len(result.coverage):
        observed_coverage = result.coverage[REPORTED_COVERAGE]
        conclusion += f" The forecaster's {REPORTED_COVERAGE:.0%} intervals cover {observed_coverage:.1%} of returns."
    costs = f"A trade costs {100 * result.costs.trading:g}% of its value."
    if result.costs.holding:
        costs += f" A position costs {100 * result.costs.holding:g}% of its value per row."
    blocks = [
        "\n".join(f"- {line}" for line in (*(_describe_data(asset, result.fill) for asset in result.assets), costs)),
        markdown.format_table([*header, "Turnover per year", "Time flat"], rows),
        conclusion,
    ]
    return "\n\n".join(blocks)


def _render_seeds(result: BacktestResult) -> list[str]:
    rows = [
        [
            *(name, result.assets[0].positions[name].shape[1] - 1, _format_estimate(row, "seed_sharpe")),
            *(round(row.seed_sharpe_min, 2), round(row.seed_sharpe_max, 2)),
        ]
        for name, row in result.summary.iterrows()
        if pd.notna(row.get("seed_sharpe"))
    ]
    blocks = [
        "## Training seeds",
        "An RL strategy holds the median position of its seeds. Here each seed trades on its own, and the interval "
        "resamples the seeds as well as time.",
        markdown.format_table(["Strategy", "Seeds", "Mean Sharpe ratio", "Lowest", "Highest"], rows),
    ]
    return blocks if rows else []


def _format_performance(profits: pd.DataFrame, periods_per_year: float) -> list[str]:
    ratios = periods_per_year**0.5 * metrics.compute_sharpe_ratios(profits.to_numpy())
    return [f"{total:.1%} ({ratio:.2f})" for total, ratio in zip(profits.sum(), ratios, strict=True)]


def _render_years(result: BacktestResult) -> list[str]:
    profits = result.profits.drop(columns=ALWAYS_FLAT)
    periods_per_year = metrics.count_periods_per_year(profits.index)
    rows = [
        [year, len(group), *_format_performance(group, periods_per_year)]
        for year, group in profits.groupby(profits.index.year)
    ]
    return [
        "## By year",
        "Profit, and the Sharpe ratio in brackets.",
        markdown.format_table(["Year", "Rows", *profits], rows),
    ]


def _render_assets(result: BacktestResult) -> list[str]:
    rows = []
    for asset in result.assets:
        periods_per_year = metrics.count_periods_per_year(asset.profit_dates)
        for name, positions in asset.positions.items():
            profits = pd.DataFrame(asset.compute_profits(positions[:, :1], result.costs))
            terms = ""
            if name not in BASELINE_POSITIONS:
                model = asset.models[name]
                terms = "; ".join(model.strategy.describe(model.input_names)) or "none significant"
            if name != ALWAYS_FLAT:
                performance = _format_performance(profits, periods_per_year)
                rows.append([asset.asset.name, name, *performance, float(positions[-1, 0]), terms])
    return [
        "## By asset",
        "Profit is of the asset's own notional. A term's coefficient is the expected return in volatilities, per "
        "standard deviation of its feature.",
        markdown.format_table(
            ["Asset", "Strategy", "Profit (Sharpe ratio)", "Next position", "Last fit's terms"], rows
        ),
    ]
