"""The compiled env in which the backtest's RL agents train."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_dpg.common.compiled_env import CompiledEnv
from sb3_dpg.trading.costs import Costs, compute_position_cost
from sb3_dpg.trading.dead_zone import apply_dead_zone

DEAD_ZONE = 0.5
JUMP_PROBABILITY = 0.05
POSITION, ROW = -2, -1
"""Indices into the state, which starts with the row's inputs. The observation excludes `ROW`."""


class Dynamics(NamedTuple):
    """Data and step function of `TrainingMarket`."""

    inputs: np.ndarray
    """Shape (n_rows, n_inputs)."""
    is_active: np.ndarray
    """False in the rows where the position must be 0."""
    returns: np.ndarray
    volatility: np.ndarray
    costs: Costs
    uncertainty_cost: float
    """Cost per unit of absolute position, in volatilities."""

    def step_dynamics(self, state: np.ndarray, action: np.ndarray, uniform_samples: np.ndarray) -> tuple[float, bool]:
        """Move `state` to the next row or to a random one, in place, and return (reward, False)."""
        row, n_rows = int(state[ROW]), len(self.returns)
        position = apply_dead_zone(action[0], DEAD_ZONE) * self.is_active[row]
        profit = position * self.returns[row] - compute_position_cost(self.costs, position, state[POSITION])
        reward = profit / self.volatility[row] - self.uncertainty_cost * abs(position)
        row = int(uniform_samples[1] * n_rows) if uniform_samples[0] < JUMP_PROBABILITY else (row + 1) % n_rows
        for index in range(self.inputs.shape[1]):
            state[index] = self.inputs[row, index]
        state[POSITION], state[ROW] = position, row
        return reward, False


class TrainingMarket(CompiledEnv):
    """Replays short runs of consecutive rows that start anywhere, so that a run of any length samples all rows alike.

    - Observation: the row's inputs, then the current position.
    - Action: the new position before `apply_dead_zone`.
    - Reward: that of `PriceMarket` divided by the row's volatility, minus the uncertainty cost.
    """

    def __init__(self, dynamics: Dynamics) -> None:
        super().__init__(
            dynamics=dynamics,
            initial_state=[*dynamics.inputs[0], 0, 0],
            observation_space=spaces.Box(-np.inf, np.inf, (dynamics.inputs.shape[1] + 1,)),
            action_space=spaces.Box(-1, 1, (1,)),
            render_mode=None,
            n_uniform_samples=2,
        )
