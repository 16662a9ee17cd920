"""`python -m benchmark.trading_checks`: the backtest's defaults on simulated markets whose truth is known."""

import time
from typing import Any

import numpy as np
import pandas as pd
from arch.data import nasdaq, sp500
from scipy import signal

from sb3_dpg.benchmark import markdown
from sb3_dpg.trading import run_backtest
from sb3_dpg.trading.result import BacktestResult

FEATURES = ["signal", "regime"]
FIRST_SEED = 1000
"""The defaults were chosen on lower seeds."""
N_PLANTED_SEEDS, N_RANDOM_WALKS = 8, 20
PLANTED_MARKETS: dict[str, dict[str, Any]] = {
    "independent signal and regime": {},
    "persistent signal and regime": {"persistence": 0.9},
    "the regime is a threshold on a continuous feature": {"persistence": 0.9, "is_continuous": True},
    "half the strength": {"persistence": 0.9, "strength": 0.15},
}


def make_planted_market(
    seed: int, n_rows: int = 5040, strength: float = 0.3, persistence: float = 0.0, is_continuous: bool = False
) -> pd.DataFrame:
    """Simulate daily closes with 1% noise, in which "signal" predicts the return after the next close half the time.

    :param strength: The expected return in percent per standard deviation of the signal, while "is_active".
    :param persistence: Lag-1 autocorrelation of the signal, and of the variable whose sign is the regime.
    :param is_continuous: Make "regime" a monotonic function of that variable instead of a flag.
    :return: "close" and `FEATURES`, and the ground truth in "is_active" and "expected_return".
    """
    noise = np.random.default_rng(seed).normal(size=(3, n_rows))
    signals, levels = signal.lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], noise[:2])
    expected_returns = 0.01 * strength * signals * (levels > 0)
    columns = {
        "close": 100 * np.cumprod(1 + 0.01 * noise[2] + np.append([0, 0], expected_returns[:-2])),
        "signal": 5e6 + 1e4 * signals,
        "regime": 20 * np.exp(0.3 * levels) if is_continuous else (levels > 0).astype(int),
        "is_active": levels > 0,
        "expected_return": expected_returns,
    }
    return pd.DataFrame(columns, pd.bdate_range("2000-01-03", periods=n_rows, name="date"))


def score_positions(market: pd.DataFrame, result: BacktestResult, strategy: str) -> tuple[float, float]:
    """Return a strategy's share of the oracle's expected profit before costs, and of inactive rows in which it is flat.

    The oracle holds the sign of the expected return.
    """
    positions = result.positions[result.positions["strategy"] == strategy].set_index("date")["position"]
    rows = market.loc[positions.index]
    profit_share = positions @ rows["expected_return"] / rows["expected_return"].abs().sum()
    return profit_share, (positions[~rows["is_active"]] == 0).mean()


def main() -> None:
    """Print the figures of docs/trading.md."""
    seeds, strategies = range(FIRST_SEED, FIRST_SEED + N_RANDOM_WALKS), ("forecaster", "copdac")
    rows, coverages, durations = [], [], []
    for label, kwargs in PLANTED_MARKETS.items():
        scores = []
        for seed in seeds[:N_PLANTED_SEEDS]:
            market, start_time = make_planted_market(seed, **kwargs), time.process_time()
            result = run_backtest(market, FEATURES, progress_bar=False)
            durations.append(time.process_time() - start_time)
            scores.append([score for name in strategies for score in score_positions(market, result, name)])
            coverages.append(result.coverage[0.9])
        rows.append([label, *(f"{np.mean(values):.2f} ({min(values):.2f})" for values in zip(*scores, strict=True))])
    header = [f"{name}: {statistic}" for name in strategies for statistic in ("profit", "flat")]
    print(markdown.format_table(["Market", *header], rows))
    print(f"CPU seconds per backtest: median {np.median(durations):.0f}, maximum {max(durations):.0f}")

    results = [run_backtest(make_planted_market(seed, strength=0), FEATURES, progress_bar=False) for seed in seeds]
    print(f"Edges claimed on {len(results)} random walks: {sum(r.summary['has_edge'].any() for r in results)}")
    coverages += [result.coverage[0.9] for result in results]
    print(f"Coverage of 90% intervals in {len(coverages)} simulations: {min(coverages):.1%} to {max(coverages):.1%}")
    for name, dataset in {"S&P 500": sp500, "NASDAQ": nasdaq}.items():
        result = run_backtest(dataset.load(), strategies=["forecaster"], progress_bar=False)
        print(f"Coverage on the {name}: {result.coverage[0.9]:.1%}")


if __name__ == "__main__":
    main()
