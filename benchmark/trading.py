"""`python -m benchmark trading`: `run_backtest` with every strategy, on a price file or on two reference markets."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from arch.data import sp500
from matplotlib.figure import Figure

from sb3_dpg import COPDAC
from sb3_dpg.benchmark import markdown, plots
from sb3_dpg.benchmark.runs import Run
from sb3_dpg.common import validation
from sb3_dpg.trading import report, run_backtest
from sb3_dpg.trading.model import STRATEGIES
from sb3_dpg.trading.output_directory import OutputDirectory
from sb3_dpg.trading.signal_market import FLAG, SIGNAL, SignalMarket

SIGNAL_MARKET_ID = "sb3_dpg/SignalMarket-v0"
RETURN_SCALE = 0.01
"""`SignalMarket`'s returns have unit variance, which no price series can have."""


def make_synthetic_market(n_rows: int = 20_000) -> dict[str, Any]:
    """Sample `SignalMarket` with seed 0, and return it as arguments of `run_backtest`."""
    env = SignalMarket()
    observations, returns = [env.reset(seed=0)[0]], [0.0]
    for _ in range(n_rows - 1):
        observations.append(env.step([0.0])[0])
        returns.append(env.last_return)
    signals, flags = np.array(observations)[:, [SIGNAL, FLAG]].T
    columns = {"close": np.cumprod(1 + RETURN_SCALE * np.array(returns)), "signal": signals, "flag": flags}
    costs = env.compiled_spec.dynamics.costs
    return {
        "prices": {"SignalMarket": pd.DataFrame(columns, pd.bdate_range(end="2024-12-31", periods=n_rows))},
        "features": ["signal", "flag"],
        "fill": "close",  # its signal predicts the very next return
        "trading_cost": 0.0,
        "holding_cost": RETURN_SCALE * costs.holding,
        "risk_penalty": RETURN_SCALE * costs.risk,
        "train_rows": int(0.4 * n_rows),
    }


def _plot_policy(effort: float) -> Figure:
    env, signals, (figure, axes) = SignalMarket(), np.linspace(-3, 3, 121), plots.create_subplots(2)
    hyperparams = Run(label="copdac", algo="copdac", env=SIGNAL_MARKET_ID, seed=0).get_hyperparams()
    n_steps = int(effort * hyperparams.pop("n_timesteps"))
    model = COPDAC(env=gym.make(SIGNAL_MARKET_ID), seed=0, **hyperparams).learn(n_steps)
    for flag, ax in zip((1, 0), axes, strict=True):
        observations = np.column_stack([signals, np.full_like(signals, flag), np.zeros_like(signals)])
        ax.plot(signals, env.compute_optimal_positions(observations), "k--", label="optimal")
        ax.plot(signals, model.predict(observations)[0], label="learned by copdac")
        ax.set(title=f"Flag {'on' if flag else 'off'}", xlabel="signal", ylabel="position", ylim=(-1.1, 1.1))
    return figure


def compare_strategies(prices: Path | None, output_directory: Path, **kwargs: Any) -> str:
    """Backtest every strategy, and write the results.

    :param prices: A price file. None selects the synthetic market and the S&P 500, and writes only their reports.
    :param kwargs: Arguments of `run_backtest`. The synthetic market keeps its own fill rule and costs.
    :return: The summary, in Markdown.
    """
    kwargs = {"strategies": [*STRATEGIES]} | kwargs
    footer = f"\n\nReport and plots: {output_directory / report.REPORT_NAME}"
    if prices is not None:
        result = run_backtest(prices, output_directory=output_directory, **kwargs)
        return f"## {markdown.escape(prices.name)}\n\n{report.render_summary(result)}{footer}"

    file_options = ("column", "dayfirst", "decimal", "encoding", "features")
    validation.reject_inapplicable_args("without --prices", **{f"--{name}": name in kwargs for name in file_options})
    markets = {
        "synthetic": ("Synthetic market", make_synthetic_market()),
        "sp500": ("S&P 500, from the arch package", {"prices": {"SP500": sp500.load()}}),
    }
    output, report_names = OutputDirectory(output_directory), report.list_report_files(kwargs["strategies"])
    output.check_writable(
        [report.REPORT_NAME, "policy.png", *(f"{key}/{name}" for key in markets for name in report_names)]
    )
    files, blocks = dict[str, bytes](), ["# Trading, walk-forward"]
    for key, (title, market_kwargs) in markets.items():
        result = run_backtest(**kwargs | market_kwargs)
        files |= {f"{key}/{name}": content for name, content in report.render_report(result).items()}
        blocks += [f"## [{markdown.escape(title)}]({key}/{report.REPORT_NAME})", report.render_summary(result)]
    summary = "\n\n".join(blocks)
    blocks += [f"## The Zoo's `copdac` on `{SIGNAL_MARKET_ID}`", "![The learned and the optimal policy](policy.png)"]
    files["policy.png"] = report.render_figure(_plot_policy(kwargs.get("effort", 1.0)))
    output.write(files | {report.REPORT_NAME: markdown.join_blocks(blocks).encode()})
    return summary + footer
