"""The cost model that the market envs share."""

from typing import NamedTuple

import numpy as np

from sb3_dpg.common import validation
from sb3_dpg.jit.compilation import kernel


class Costs(NamedTuple):
    """Coefficients of the cost of trading from position p to position a and holding a for one step."""

    risk: float
    """Coefficient of a^2 / 2."""
    holding: float
    """Coefficient of |a|."""
    trading: float
    """Coefficient of |a - p|."""
    impact: float
    """Coefficient of (a - p)^2 / 2."""


@kernel
def compute_position_cost(costs: Costs, position: float, previous_position: float) -> float:
    """Return the cost of one step, including the risk penalty."""
    trade = position - previous_position
    return (
        0.5 * costs.risk * position**2
        + costs.holding * abs(position)
        + costs.trading * abs(trade)
        + 0.5 * costs.impact * trade**2
    )


def compute_path_costs(costs: Costs, positions: np.ndarray) -> np.ndarray:
    """Return the cost of each step of `positions`, shape (n_steps, ...), starting from a position of 0."""
    previous_positions = np.concatenate([np.zeros_like(positions[:1]), positions[:-1]])
    return compute_position_cost.py_func(costs, positions, previous_positions)  # type: ignore[attr-defined]


def validate_costs(risk_penalty: float, holding_cost: float, trading_cost: float, impact_cost: float) -> Costs:
    """Check that an env's cost arguments are finite and non-negative, and return them as `Costs`."""
    return Costs(
        risk=validation.check_float("risk_penalty", risk_penalty),
        holding=validation.check_float("holding_cost", holding_cost),
        trading=validation.check_float("trading_cost", trading_cost),
        impact=validation.check_float("impact_cost", impact_cost),
    )
