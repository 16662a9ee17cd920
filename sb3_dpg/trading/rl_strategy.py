"""Learn the position: an RL agent per training seed, whose action has a dead zone in which it abstains."""

import abc
import dataclasses
import io
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.utils import LinearSchedule

from sb3_dpg.deep.policies import MlpPolicy
from sb3_dpg.deep.td3 import LayerNormTD3
from sb3_dpg.online.algorithms.copdac import COPDAC
from sb3_dpg.online.policies import LinearPolicy
from sb3_dpg.trading.dead_zone import apply_dead_zone
from sb3_dpg.trading.regression import SparseRegimeRegressor
from sb3_dpg.trading.strategies import FitOptions, Strategy, TrainingData, add_prefix, select_prefix
from sb3_dpg.trading.training_env import DEAD_ZONE, Dynamics, TrainingMarket

LOTS_PER_UNIT = 10
"""Positions are multiples of 1 / LOTS_PER_UNIT, so a policy can be evaluated in batches for every current position."""
UNCERTAINTY_FACTOR = 1.0
"""A position must earn this many standard errors of a linear fit to the inputs, or the agent learns to be flat."""
ROWS_PER_BATCH = 4096


@dataclasses.dataclass
class RLStrategy(Strategy):
    """Holds the median of its policies' positions. Their inputs are the terms that `selector` finds significant.

    Given all features, an agent fits their noise. In a row where no term is active, the position is 0.
    """

    selector: SparseRegimeRegressor
    policies: list[Any]
    """Empty if there is no significant term. The strategy then abstains."""
    n_seeds: int

    policy_class: ClassVar[Any]

    @staticmethod
    @abc.abstractmethod
    def train_policy(env: TrainingMarket, n_rows: int, effort: float, seed: int) -> Any:
        """Train an agent on `env`, which has `n_rows` rows, and return its policy."""

    @classmethod
    def fit(cls, data: TrainingData, options: FitOptions) -> Self:
        selector = SparseRegimeRegressor(select=options.select_features)
        inputs = selector.fit(data.features, data.returns / data.volatility).transform(data.features)
        n_rows, n_inputs = inputs.shape
        dynamics = Dynamics(
            inputs=inputs,
            is_active=np.count_nonzero(inputs, axis=1) > 0,
            returns=np.array(data.returns),
            volatility=np.array(data.volatility),
            costs=data.costs,
            uncertainty_cost=UNCERTAINTY_FACTOR * ((n_inputs + 1) / n_rows) ** 0.5,
        )
        seeds = range(options.n_seeds if n_inputs else 0)
        policies = [cls.train_policy(TrainingMarket(dynamics), n_rows, options.effort, seed) for seed in seeds]
        return cls(selector, policies, options.n_seeds)

    def compute_positions(self, features: np.ndarray, volatility: np.ndarray, position: np.ndarray) -> np.ndarray:
        lots = np.zeros((len(features), 1 + self.n_seeds), int)
        current_lots = np.broadcast_to(np.rint(position * LOTS_PER_UNIT).astype(int), lots.shape[1]).tolist()
        for start in range(0, len(features) if self.policies else 0, ROWS_PER_BATCH):
            tables = self._tabulate_policies(features[start : start + ROWS_PER_BATCH])
            for column, table in enumerate(tables):
                lot = current_lots[column]
                lots[start : start + len(table), column] = [lot := row[lot + LOTS_PER_UNIT] for row in table.tolist()]
                current_lots[column] = lot
        return lots / LOTS_PER_UNIT

    def _tabulate_policies(self, features: np.ndarray) -> list[np.ndarray]:
        """Return the next position in lots, by row and current position, for the median and then for each policy."""
        grid = np.linspace(-1, 1, 2 * LOTS_PER_UNIT + 1)
        inputs = self.selector.transform(features).repeat(len(grid), axis=0)
        observations = np.column_stack([inputs, np.tile(grid, len(features))]).astype(np.float32)
        actions = np.array([policy.predict(observations, deterministic=True)[0] for policy in self.policies])
        positions = apply_dead_zone.py_func(actions[..., 0], DEAD_ZONE) * inputs.any(axis=1)  # type: ignore[attr-defined]
        positions = positions.reshape(len(actions), len(features), len(grid))
        return [np.rint(table * LOTS_PER_UNIT).astype(int) for table in (np.median(positions, axis=0), *positions)]

    def describe(self, feature_names: Sequence[str]) -> list[str]:
        return self.selector.describe_terms(feature_names)

    def state_dict(self) -> dict[str, np.ndarray]:
        state = add_prefix("selector", self.selector.state_dict()) | {"n_seeds": np.array([self.n_seeds])}
        for seed, policy in enumerate(self.policies):
            policy.save(file := io.BytesIO())
            state[f"policies/{seed}"] = np.frombuffer(file.getvalue(), np.uint8)
        return state

    @classmethod
    def from_state_dict(cls, state: dict[str, np.ndarray], allow_pickle: bool) -> Self:
        files = [io.BytesIO(array.tobytes()) for _, array in sorted(select_prefix("policies", state).items())]
        policies = [cls.policy_class.load(file, "cpu", allow_pickle=allow_pickle) for file in files]
        selector = SparseRegimeRegressor().load_state_dict(select_prefix("selector", state))
        return cls(selector, policies, state["n_seeds"].item())


class CopdacStrategy(RLStrategy):
    """A linear `COPDAC` policy."""

    policy_class = LinearPolicy

    @staticmethod
    def train_policy(env: TrainingMarket, n_rows: int, effort: float, seed: int) -> Any:
        model = COPDAC(
            LinearPolicy,
            TimeLimit(env, 10_000),
            learning_rate=LinearSchedule(0.01, 0, 1),
            qf_learning_rate=0.001,
            vf_learning_rate=0.01,
            noise_std=0.5,
            gamma=0.5,
            policy_kwargs={"features": "raw", "vf_features_kwargs": {"degree": 2}, "observation_scaling": "none"},
            seed=seed,
        )
        return model.learn(int(effort * max(300_000, 3 * n_rows)) + 1).policy


class TD3Strategy(RLStrategy):
    """A small `LayerNormTD3` policy."""

    policy_class = MlpPolicy

    @staticmethod
    def train_policy(env: TrainingMarket, n_rows: int, effort: float, seed: int) -> Any:
        n_steps = int(effort * 40_000) + 8
        model = LayerNormTD3(
            MlpPolicy,
            env,
            learning_rate=LinearSchedule(0.002, 0, 1),
            buffer_size=n_steps,
            learning_starts=n_steps // 2,
            gamma=0.5,
            n_steps=1,
            recency=1.0,
            train_freq=4,
            noise_std=0.5,
            pessimism=0.0,
            batch_size=256,
            policy_kwargs={"net_arch": [32, 32], "normalize_observations": False},
            device="cpu",
            seed=seed,
        )
        return model.learn(n_steps).policy
