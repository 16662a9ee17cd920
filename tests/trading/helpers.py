"""Price data and the reference values of `SignalMarket`."""

from pathlib import Path

import numpy as np
import pandas as pd

PRICES_DIRECTORY = Path(__file__).parents[1] / "data" / "prices"
OPTIMAL_MEAN_REWARD = 0.03339
"""Reward per step of the optimal policy in the default `SignalMarket`."""


def make_random_prices(n_prices=300, seed=0):
    log_returns = np.random.default_rng(seed).normal(0, 0.01, n_prices)
    return pd.Series(100 * np.exp(log_returns.cumsum()), pd.bdate_range("2020", periods=n_prices))


def compute_expected_reward(positions, observations):
    """Return the default `SignalMarket`'s mean reward with each return replaced by its mean, to reduce variance."""
    expected_returns = 0.3 * observations[:, 0] * observations[:, 1]
    return np.mean(positions * expected_returns - 0.25 * positions**2 - 0.05 * np.abs(positions))


def make_bid_ask_bounce(has_opens, n_prices=1500):
    """Return trades at a random side of a constant 1% spread."""
    opens, closes = 100 + 0.5 * np.random.default_rng(0).choice([-1, 1], (2, n_prices))
    prices = pd.DataFrame({"open": opens, "close": closes}, pd.bdate_range("2015", periods=n_prices))
    return prices if has_opens else prices[["close"]]
