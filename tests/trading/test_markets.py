"""`SignalMarket` and `PriceMarket`."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common import env_checker

import sb3_dpg
from tests.trading.helpers import (
    OPTIMAL_MEAN_REWARD,
    PRICES_DIRECTORY,
    compute_expected_reward,
    make_bid_ask_bounce,
    make_random_prices,
)


def make_price_market(prices, **kwargs):
    return gym.make("sb3_dpg/PriceMarket-v0", prices=prices, **kwargs)


def run_episode(env, positions):
    """Return the step tuples up to truncation, preceded by one that holds the initial observation."""
    steps = [(env.reset()[0], 0.0, False, False, {})]
    for position in positions:
        steps.append(env.step(np.array([position])))
        if steps[-1][3]:
            break
    return steps


def test_signal_market_optimal_policy_matches_analytic_value():
    env = gym.make("sb3_dpg/SignalMarket-v0").unwrapped
    observation, transitions = env.reset(seed=0)[0], []
    for _ in range(60_000):
        action = env.compute_optimal_positions(observation[None])
        next_observation, reward, *_ = env.step(action)
        transitions.append((observation, action[0], reward))
        observation = next_observation
    observations, positions, rewards = map(np.array, zip(*transitions, strict=True))
    assert compute_expected_reward(positions, observations) == pytest.approx(OPTIMAL_MEAN_REWARD, abs=0.001)
    assert rewards.mean() == pytest.approx(OPTIMAL_MEAN_REWARD, abs=0.005)
    assert (positions == 0).mean() == pytest.approx(0.566, abs=0.01)


def test_compute_optimal_positions_rejects_trading_cost():
    env = gym.make("sb3_dpg/SignalMarket-v0", trading_cost=0.1).unwrapped
    with pytest.raises(ValueError, match=r"got .*trading_cost=0\.1"):
        env.compute_optimal_positions(np.zeros((1, 3)))


@pytest.mark.slow
def test_linear_copdac_converges_to_optimal_weights_with_quadratic_costs():
    env = gym.make(
        "sb3_dpg/SignalMarket-v0", flag_probability=1, persistence=0.9, holding_cost=0, impact_cost=1, max_position=5
    )
    model = sb3_dpg.COPDAC(
        "LinearPolicy",
        env,
        learning_rate=lambda progress_remaining: 5e-6 * progress_remaining,
        qf_learning_rate=0.002,
        vf_learning_rate=0.002,
        gamma=0.9,
        noise_std=0.06,
        policy_kwargs={"features": "raw", "vf_features_kwargs": {"degree": 2}, "observation_scaling": "none"},
        seed=0,
    ).learn(2_000_000)
    actions = model.predict(np.array([[0, 1, 0], [1, 1, 0], [0, 1, 1]]))[0][:, 0]
    signal_weight, position_weight = actions[1:] - actions[0]
    assert [position_weight, signal_weight / 0.3] == pytest.approx([0.51684, 0.88901], rel=0.1)


@pytest.mark.filterwarnings("ignore")
def test_price_market_passes_env_checkers():
    check_env(make_price_market(make_random_prices()).unwrapped)
    env_checker.check_env(make_price_market(make_random_prices()).unwrapped)


def test_price_market_reads_file():
    assert len(make_price_market(PRICES_DIRECTORY / "investing_com.csv", horizons=[1, 5]).unwrapped.prices) == 30


@pytest.mark.parametrize("row", [61, 150, 298])
def test_price_market_observations_have_no_lookahead(row):
    prices, perturbed_prices = make_random_prices(), make_random_prices()
    perturbed_prices.iloc[row:] *= 3 * make_random_prices(seed=1).iloc[row:] / 100
    observations, perturbed_observations = (
        np.array([step[0] for step in run_episode(make_price_market(series), np.ones(999))])
        for series in (prices, perturbed_prices)
    )
    np.testing.assert_array_equal(observations[: row - 60], perturbed_observations[: row - 60])
    assert not np.array_equal(observations[row - 60], perturbed_observations[row - 60])


def test_price_market_return_is_profit_minus_penalty_and_last_step_truncates():
    prices, positions = make_random_prices(), np.random.default_rng(0).uniform(-1, 1, 239)
    env = make_price_market(
        prices, fill="close", trading_cost=0.001, holding_cost=0.0002, impact_cost=0.003, risk_penalty=0.01
    )
    steps = run_episode(env, positions)
    trades, info = np.diff(positions, prepend=0), steps[-1][4]
    gross_profit = positions @ prices.pct_change().iloc[61:]  # an order fills at the close just observed
    assert info["profit"] == pytest.approx(
        gross_profit - 0.001 * abs(trades).sum() - 0.0002 * abs(positions).sum() - 0.0015 * trades @ trades
    )
    assert info["penalty"] == pytest.approx(0.005 * positions @ positions)
    assert sum(step[1] for step in steps) == pytest.approx(info["profit"] - info["penalty"])
    assert [step[2:4] for step in steps[1:]] == [(False, False)] * 238 + [(False, True)]
    with pytest.raises(ValueError, match="reset"):
        env.step(np.zeros(1))


def test_price_market_zero_position_has_zero_reward():
    env = make_price_market(make_random_prices(), holding_cost=0.1, risk_penalty=0.1)
    assert {step[1] for step in run_episode(env, np.zeros(999))} == {0.0}


@pytest.mark.parametrize(
    ("prices", "message"),
    [
        (None, "prices must be a file path, a Series or a DataFrame, got NoneType"),
        (make_random_prices(30), "at least 63 prices, got 30"),
        (-make_random_prices(), "positive"),
        (make_random_prices().astype(str), "numbers"),
        (pd.Series([1.0, 2.0], pd.to_datetime(["2020-01-01", None])), "price 2 has no date"),
    ],
)
def test_price_market_rejects_invalid_prices(prices, message):
    with pytest.raises(ValueError, match=message):
        make_price_market(prices)


@pytest.mark.parametrize(
    "name",
    [
        "risk_penalty",
        "holding_cost",
        "trading_cost",
        "impact_cost",
        "horizons",
        "column",
        "fill",
        "episode_length",
        "dead_zone",
    ],
)
def test_price_market_rejects_invalid_argument(name):
    with pytest.raises(ValueError, match=f"{name}.* must be"):
        make_price_market(make_random_prices(), **{name: -1})


@pytest.mark.parametrize("has_opens", [False, True])
def test_bid_ask_bounce_earns_nothing_by_default(has_opens):
    prices = make_bid_ask_bounce(has_opens)
    contrarian_positions = np.sign(100 - prices["close"].iloc[60:])
    default_profit, close_fill_profit = (
        run_episode(make_price_market(prices, trading_cost=0, **kwargs), contrarian_positions)[-1][4]["profit"]
        for kwargs in ({}, {"fill": "close"})
    )
    assert abs(default_profit) < 0.6 and close_fill_profit > 6  # the standard deviation is 0.27


@pytest.mark.parametrize("adjustment", [None, 0.8731])
def test_opens_that_copy_previous_close_fill_at_next_close(adjustment):
    prices = make_bid_ask_bounce(False, 100).assign(open=lambda frame: frame["close"].shift())
    if adjustment:
        prices["adj close"] = (adjustment * prices["close"]).round(2)
    actual, expected = (
        [step[1] for step in run_episode(make_price_market(prices, fill=fill), np.ones(99))[1:]]
        for fill in ("next", "next_close")
    )
    assert actual == expected


HOURLY_CLOSES = make_random_prices(600).set_axis(pd.date_range("2020-03", periods=600, freq="h"))


def test_intraday_asset_does_not_observe_daily_close_before_end_of_day():
    changed_closes = HOURLY_CLOSES.mask(HOURLY_CLOSES.index >= "2020-03-24 23:00", 2 * HOURLY_CLOSES)
    observations = []
    for closes in (HOURLY_CLOSES, changed_closes):
        env = make_price_market([closes, closes.resample("D").last()], horizons=[1])
        steps = run_episode(env, np.zeros((999, 2)))
        observations.append([step[0] for step in steps[: (env.unwrapped.dates < "2020-03-24 23:00").sum()]])
    np.testing.assert_array_equal(*observations)


@pytest.mark.parametrize("is_file", [False, True])
def test_intraday_assets_must_share_time_zone(is_file, tmp_path):
    utc_closes = HOURLY_CLOSES.tz_localize("UTC").rename("close")
    sources = {"A": utc_closes, "B": utc_closes.tz_convert("America/New_York")}
    if is_file:
        for name, closes in sources.items():
            closes.to_csv(tmp_path / name)
        sources = {name: tmp_path / name for name in sources}
    with pytest.raises(ValueError, match=r"share a time zone.*'A': 0.0, 'B': -5.0"):
        make_price_market(sources)
    assert len(make_price_market({"B": sources["B"], "C": sources["B"]}).unwrapped.dates) == 540


@pytest.mark.parametrize(("fill", "fill_column"), [("next", "open"), ("next_close", "close")])
def test_position_earns_return_from_next_fill(fill, fill_column):
    closes = make_random_prices()
    prices = pd.DataFrame({"open": closes * np.random.default_rng(1).uniform(0.99, 1.01, 300), "close": closes})
    steps = run_episode(make_price_market(prices, trading_cost=0, fill=fill), np.ones(999))
    fill_prices = prices[fill_column].to_numpy()
    np.testing.assert_allclose([step[1] for step in steps[1:]], fill_prices[62:] / fill_prices[61:-1] - 1)


def test_features_are_scaled_on_past_rows_and_not_clipped():
    values = np.random.default_rng(1).normal(size=300)
    values[250] = 100
    prices = pd.DataFrame({"close": make_random_prices(), "signal": 1e9 + 1e3 * values})
    env = make_price_market(prices, features=["signal"])
    observations = np.array([step[0] for step in run_episode(env, np.zeros(999))])
    expected = [(values[row] - values[60 : row + 1].mean()) / values[60 : row + 1].std() for row in range(61, 299)]
    np.testing.assert_allclose(observations[1:, 4], expected, rtol=1e-5)
    assert observations[190, 4] > 13 and observations[190] in env.observation_space


def test_assets_with_different_calendars_earn_what_they_earn_alone():
    crypto_prices = make_random_prices(seed=1).set_axis(pd.date_range("2020-03-01", periods=300))
    prices = {"stock": make_random_prices(), "crypto": crypto_prices}
    env = make_price_market(prices, holding_cost=0.001)
    positions = pd.DataFrame(
        np.random.default_rng(0).uniform(-1, 1, (len(env.unwrapped.dates), 2)), env.unwrapped.dates
    )
    steps = run_episode(env, positions.to_numpy())
    separate_profits = [
        run_episode(make_price_market(series, holding_cost=0.001), positions[index][series.index[60:]])[-1][4]["profit"]
        for index, series in enumerate(prices.values())
    ]
    assert steps[-1][4]["profit"] == pytest.approx(sum(separate_profits))
    saturday = env.unwrapped.dates.get_loc("2020-06-06")
    assert steps[saturday][0][[4, 9]].tolist() == [0, 1]
    assert steps[saturday + 1][0][-2:] == pytest.approx(
        [positions.loc["2020-06-05", 0], positions.loc["2020-06-06", 1]]
    )


def test_dead_zone_gives_exactly_zero_position():
    steps = run_episode(make_price_market(make_random_prices(), dead_zone=0.5), [0.4, -0.5, -0.75, 2])
    assert [step[0][-1] for step in steps[1:]] == [0, 0, -0.5, 1]


def test_episode_length_samples_all_rows():
    env = make_price_market(make_random_prices(100), trading_cost=0, episode_length=5)
    env.reset(seed=0)
    episodes = [[step[1] for step in run_episode(env, np.ones(999))[1:]] for _ in range(200)]
    assert max(map(len, episodes)) == 5 and len({reward for episode in episodes for reward in episode}) == 38
