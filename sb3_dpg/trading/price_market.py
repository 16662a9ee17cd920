"""An env that trades one or more assets on historical data."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_dpg.common import validation
from sb3_dpg.trading.assets import Asset, Prices, load_assets
from sb3_dpg.trading.costs import compute_position_cost, validate_costs
from sb3_dpg.trading.dead_zone import apply_dead_zone
from sb3_dpg.trading.features import DEFAULT_HORIZONS, MAX_ABS_RETURN_FEATURE, make_decisions, standardize_expanding


def _align_timestamps(assets: list[Asset]) -> list[Asset]:
    """Return `assets` with comparable timestamps, so that no observation holds another asset's later price."""
    intraday_assets = {asset.name: asset for asset in assets if asset.is_intraday()}
    if not intraday_assets:
        return assets
    offsets = pd.DataFrame({name: asset.utc_offsets.resample("D").median() for name, asset in intraday_assets.items()})
    if (has_conflict := offsets.nunique(axis=1) > 1).any():
        date = has_conflict.idxmax()
        hours = (offsets.loc[date].dropna() / pd.Timedelta(hours=1)).to_dict()
        raise ValueError(
            f"intraday prices must share a time zone, got the UTC offsets {hours} on {date:%Y-%m-%d}; convert all "
            "timestamps to UTC"
        )

    def move_to_end_of_day(asset: Asset) -> Asset:
        index = asset.closes.index.normalize() + pd.Timedelta("23:59:59")
        return asset._replace(
            **{name: getattr(asset, name).set_axis(index) for name in ("closes", "opens", "features")}
        )

    return [asset if asset.name in intraday_assets else move_to_end_of_day(asset) for asset in assets]


class PriceMarket(gym.Env):
    """A market that replays prices. A position earns the return r from its order's fill to the next order's fill.

    - Observation: for each asset, its `compute_return_features`, the expanding z-scores of `features` and, with several
      assets, 1 if it trades at this step or else 0. The current positions p come last.
    - Action: each asset's new position a in [-1, 1], as a fraction of a fixed notional; 0 abstains. An asset that does
      not trade at this step keeps its position, and contributes no reward.
    - Reward: summed over assets, the profit a r - holding_cost |a| - trading_cost |a - p| - impact_cost (a - p)^2 / 2,
      minus the penalty risk_penalty a^2 / 2. `info` holds the episode's cumulative "profit" and "penalty".
    - Episode: starts with p = 0 once the features are known, and is truncated at the last known return.

    :param prices: A file path, a Series, a DataFrame, or a list or a dict of those. Required.
    :param column: Name of the price column, or its index in a file.
    :param dayfirst: Passed to `read_prices`; for files only.
    :param decimal: Passed to `read_prices`; for files only.
    :param horizons: Lookback of each return feature, in rows.
    :param trading_cost: Cost per unit traded.
    :param holding_cost: Cost per step and unit of absolute position.
    :param impact_cost: Coefficient of the quadratic cost of a trade.
    :param risk_penalty: Coefficient of the quadratic penalty on the position.
    :param encoding: Passed to `read_prices`; for files only.
    :param features: Names of further columns to observe. A row's values must be known at its close.
    :param fill: "next" fills an order at the next open, or at the next close if there is no open. "next_close" ignores
        opens, and "close" fills at the close just observed.
    :param episode_length: If set, each episode is a random window of at most this many steps, so that a training run
        that is shorter than the data samples all of it.
    :param dead_zone: Actions up to this magnitude give a position of exactly 0, and the others are rescaled.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": []}  # type: ignore[misc]

    def __init__(
        self,
        prices: Prices | None = None,
        column: str | int | None = None,
        dayfirst: bool | None = None,
        decimal: str | None = None,
        horizons: Sequence[int] = DEFAULT_HORIZONS,
        trading_cost: float = 0.0005,
        holding_cost: float = 0.0,
        impact_cost: float = 0.0,
        risk_penalty: float = 0.0,
        encoding: str | None = None,
        features: Sequence[str] = (),
        fill: str = "next",
        episode_length: int | None = None,
        dead_zone: float = 0.0,
    ) -> None:
        self.costs = validate_costs(risk_penalty, holding_cost, trading_cost, impact_cost)
        self.episode_length = None if episode_length is None else validation.check_int("episode_length", episode_length)
        self.dead_zone = validation.check_float("dead_zone", dead_zone, 0, 1, open_high=True)
        assets = load_assets(
            prices, features, fill == "next", column=column, dayfirst=dayfirst, decimal=decimal, encoding=encoding
        )
        assets = _align_timestamps(assets)
        self.asset_names = [asset.name for asset in assets]
        self.prices = assets[0].closes if len(assets) == 1 else pd.DataFrame({a.name: a.closes for a in assets})
        all_decisions = [make_decisions(asset, horizons, fill, 2 if fill == "close" else 3) for asset in assets]
        self.dates = functools.reduce(pd.Index.union, [decisions.dates for decisions in all_decisions])
        returns = np.column_stack([pd.Series(d.returns, d.dates).reindex(self.dates) for d in all_decisions])
        self._returns = returns[: np.flatnonzero(~np.isnan(returns).all(axis=1))[-1] + 1]

        blocks, high = [], list[float]()
        for decisions in all_decisions:
            for frame, bound in (
                (decisions.return_features, MAX_ABS_RETURN_FEATURE),
                (standardize_expanding(decisions.user_features), np.inf),
            ):
                blocks.append(frame.reindex(self.dates, method="ffill").fillna(0.0))
                high += [bound] * frame.shape[1]
            if len(assets) > 1:
                blocks.append(self.dates.isin(decisions.dates))
                high.append(1.0)
        self._features = np.column_stack(blocks).astype(np.float32)
        bounds = np.array(high + [1.0] * len(assets), np.float32)
        self.observation_space, self.action_space = spaces.Box(-bounds, bounds), spaces.Box(-1, 1, (len(assets),))
        self._row = self._end_row = 0  # makes `step` raise until the first `reset`

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode with `options["position"]` (default 0) in each asset, and return (observation, info)."""
        super().reset(seed=seed)
        self._row, self._end_row, self._profit, self._penalty = 0, len(self._returns), 0.0, 0.0
        if self.episode_length is not None:
            # Windows may overlap either end of the data, so that every row is equally likely.
            start = int(self.np_random.integers(1 - self.episode_length, self._end_row))
            self._row, self._end_row = max(start, 0), min(start + self.episode_length, self._end_row)
        position = validation.check_float("position", (options or {}).get("position", 0.0), -1, 1)
        self._positions = [position] * len(self.asset_names)
        return self._get_observation(), {}

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Trade to the positions `action`, clipped to [-1, 1], and return Gymnasium's step tuple."""
        requested_positions = np.asarray(action, float).ravel().tolist()
        if len(requested_positions) != len(self.asset_names) or any(map(math.isnan, requested_positions)):
            raise ValueError(f"action must have {len(self.asset_names)} elements and no NaN, got action={action!r}")
        if self._row == self._end_row:
            raise ValueError(f"Call reset() before step(): an episode has at most {len(self._returns)} steps of data")
        reward = penalty = 0.0
        for index, asset_return in enumerate(self._returns[self._row].tolist()):
            if not math.isnan(asset_return):
                position = min(max(requested_positions[index], -1.0), 1.0)
                if self.dead_zone:
                    position = float(apply_dead_zone.py_func(position, self.dead_zone))  # type: ignore[attr-defined]
                cost = compute_position_cost.py_func(self.costs, position, self._positions[index])  # type: ignore[attr-defined]
                reward += position * asset_return - cost
                penalty += 0.5 * self.costs.risk * position**2
                self._positions[index] = position
        self._row, self._profit, self._penalty = self._row + 1, self._profit + reward + penalty, self._penalty + penalty
        info = {"profit": self._profit, "penalty": self._penalty}
        return self._get_observation(), reward, False, self._row == self._end_row, info

    def _get_observation(self) -> np.ndarray:
        return np.array([*self._features[self._row].tolist(), *self._positions], np.float32)
