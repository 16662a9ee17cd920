import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import sb3_dpg
from benchmark import trading
from sb3_dpg.benchmark.runs import Run
from sb3_dpg.trading import run_backtest
from tests.helpers import compute_mean_return
from tests.trading.helpers import OPTIMAL_MEAN_REWARD, compute_expected_reward


def train_tuned_copdac(env_id, **env_kwargs):
    hyperparams = Run("copdac", "copdac", env_id, 0).get_hyperparams()
    n_timesteps = hyperparams.pop("n_timesteps")
    env = gym.make(env_id, **env_kwargs) if env_kwargs else env_id
    return sb3_dpg.COPDAC(env=env, seed=0, **hyperparams).learn(n_timesteps)


@pytest.mark.slow
def test_tuned_copdac_is_near_optimal_and_flat_without_signal():
    model = train_tuned_copdac("sb3_dpg/SignalMarket-v0")
    rng = np.random.default_rng(0)
    observations = np.column_stack([rng.normal(size=200_000), rng.integers(2, size=200_000), np.zeros(200_000)])
    observations[:, 2] = rng.permutation(model.predict(observations)[0][:, 0])
    positions = model.predict(observations)[0][:, 0]
    assert compute_expected_reward(positions, observations) > 0.9 * OPTIMAL_MEAN_REWARD
    assert np.abs(positions[observations[:, 1] == 0]).mean() < 0.05


@pytest.mark.slow
def test_tuned_copdac_learns_autocorrelated_returns():
    def make_mean_reverting_prices(seed):
        returns = np.random.default_rng(seed).normal(0, 0.01, 1500)
        for day in range(1, len(returns)):
            returns[day] -= 0.5 * returns[day - 1]
        return pd.Series(100 * np.cumprod(1 + returns), pd.bdate_range("2015", periods=len(returns)))

    model = train_tuned_copdac("sb3_dpg/PriceMarket-v0", prices=make_mean_reverting_prices(0), fill="close")
    test_prices = make_mean_reverting_prices(1)
    returns = test_prices.pct_change()
    oracle_profit = (-np.sign(returns.shift()) * returns).iloc[61:].sum()
    assert (
        compute_mean_return(model, gym.make("sb3_dpg/PriceMarket-v0", prices=test_prices, fill="close"), 1)
        > 0.6 * oracle_profit
        > 3
    )


def test_forecaster_is_near_optimal_on_synthetic_market():
    market = trading.make_synthetic_market(6000)
    positions = run_backtest(**market, strategies=["forecaster"], progress_bar=False).assets[0].positions["forecaster"]
    observations = market["prices"]["SignalMarket"][["signal", "flag"]].to_numpy()[-len(positions) :]
    assert compute_expected_reward(positions[:, 0], observations) > 0.85 * OPTIMAL_MEAN_REWARD


def test_report_does_not_overwrite_other_readme(tmp_path):
    (tmp_path / "README.md").write_text("User notes")
    with pytest.raises(ValueError, match="would be overwritten"):
        trading.compare_strategies(None, tmp_path)
    assert (tmp_path / "README.md").read_text() == "User notes"
