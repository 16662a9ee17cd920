"""The interface of a trading strategy."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from sb3_dpg.trading.costs import Costs


class TrainingData(NamedTuple):
    """The decisions whose returns are known, in chronological order."""

    features: np.ndarray
    """Shape (n_rows, n_features), unscaled."""
    volatility: np.ndarray
    returns: np.ndarray
    costs: Costs


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """See `run_backtest`."""

    regressor: Any
    select_features: bool
    n_seeds: int
    effort: float


class Strategy(abc.ABC):
    """A fitted map from one asset's features and current position to its next position."""

    @classmethod
    @abc.abstractmethod
    def fit(cls, data: TrainingData, options: FitOptions) -> Self:
        """Return a strategy fitted to `data`."""

    @abc.abstractmethod
    def compute_positions(self, features: np.ndarray, volatility: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Trade consecutive rows.

        :param features: Shape (n_rows, n_features).
        :param volatility: Shape (n_rows,).
        :param position: The position before the first row, shape (n_columns,), or (1,) for all columns.
        :return: Shape (n_rows, n_columns). Column 0 is the strategy's; any others are those of single training seeds.
        """

    def describe(self, feature_names: Sequence[str]) -> list[str]:
        """Return the terms that the strategy uses, as text."""
        return []

    @abc.abstractmethod
    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the fitted state as arrays."""

    @classmethod
    @abc.abstractmethod
    def from_state_dict(cls, state: dict[str, np.ndarray], allow_pickle: bool) -> Self:
        """Restore the result of `state_dict`."""


def add_prefix(prefix: str, state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `state` with "`prefix`/" before each key."""
    return {f"{prefix}/{name}": array for name, array in state.items()}


def select_prefix(prefix: str, state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Invert `add_prefix`, and drop the other keys."""
    return {name.removeprefix(f"{prefix}/"): array for name, array in state.items() if name.startswith(f"{prefix}/")}
