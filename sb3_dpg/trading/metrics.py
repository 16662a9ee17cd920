"""Performance statistics of a backtest's profits, with block bootstrap intervals."""

import math

import numpy as np
import pandas as pd

N_RESAMPLES = 2000
MAX_BLOCKS = 2000


def count_periods_per_year(dates: pd.DatetimeIndex) -> float:
    """Return the mean number of `dates` per year."""
    seconds = dates[-1].timestamp() - dates[0].timestamp()  # a Timedelta overflows beyond 292 years
    return (len(dates) - 1) / (seconds / (365.25 * 86_400))


def _divide_moments(mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    variance = mean_square - mean**2
    return np.divide(mean, np.sqrt(abs(variance)), out=np.zeros_like(mean), where=variance > 1e-12 * mean_square)


def compute_sharpe_ratios(profits: np.ndarray) -> np.ndarray:
    """Return the Sharpe ratio per row of each column of `profits`, or 0 if the column is constant."""
    return _divide_moments(profits.mean(axis=0), (profits**2).mean(axis=0))


def resample_sharpe_ratios(profits: np.ndarray) -> np.ndarray:
    """Bootstrap `compute_sharpe_ratios` over blocks of consecutive rows; shape (N_RESAMPLES, n_columns).

    The blocks depend only on the number of rows, so the results for two arrays are paired.
    """
    n_rows = len(profits)
    starts = np.arange(0, n_rows, max(round(n_rows ** (1 / 3)), math.ceil(n_rows / MAX_BLOCKS)))
    counts = np.random.default_rng(0).multinomial(len(starts), np.full(len(starts), 1 / len(starts)), N_RESAMPLES)
    weights = counts / (counts @ np.diff(starts, append=n_rows))[:, None]
    return _divide_moments(weights @ np.add.reduceat(profits, starts), weights @ np.add.reduceat(profits**2, starts))


def resample_seed_means(resampled_ratios: np.ndarray) -> np.ndarray:
    """Average each row of `resampled_ratios`, shape (n_resamples, n_seeds), over seeds drawn with replacement."""
    seeds = np.random.default_rng(1).integers(resampled_ratios.shape[1], size=resampled_ratios.shape)
    return np.take_along_axis(resampled_ratios, seeds, axis=1).mean(axis=1)


def compute_max_drawdown(profits: np.ndarray) -> float:
    """Return the greatest fall of the cumulative profit from an earlier peak, which includes its start at 0."""
    equity = np.append(0, profits).cumsum()
    return float((np.maximum.accumulate(equity) - equity).max())
