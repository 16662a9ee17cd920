"""Predict, then trade: a `ConfidenceForecaster` and a mean-variance rule with a no-trade band."""

import dataclasses
import pickle
from collections.abc import Sequence
from typing import Self

import cloudpickle
import numpy as np

from sb3_dpg.jit.compilation import bind_kernel, kernel
from sb3_dpg.serialization.archive import PickleRequiredError
from sb3_dpg.trading.costs import Costs, compute_path_costs
from sb3_dpg.trading.forecaster import ConfidenceForecaster
from sb3_dpg.trading.regression import SparseRegimeRegressor
from sb3_dpg.trading.strategies import FitOptions, Strategy, TrainingData, add_prefix, select_prefix

BAND_FACTORS = (np.inf, 4.0, 2.0, 1.0, 0.5, 0.25)
"""Candidate half-widths of the no-trade band, in trading costs. A persistent forecast repays a narrower band."""


@kernel
def _size_position(forecast: float, holding_cost: float, risk_penalty: float) -> float:
    return min(max(np.sign(forecast) * max(abs(forecast) - holding_cost, 0.0) / risk_penalty, -1.0), 1.0)


@kernel
def _write_positions(forecasts: np.ndarray, costs: Costs, band: float, position: float, out: np.ndarray) -> None:
    for row in range(len(forecasts)):
        low = _size_position(forecasts[row] - band, costs.holding, costs.risk)
        high = _size_position(forecasts[row] + band, costs.holding, costs.risk)
        out[row] = position = min(max(position, low), high) if forecasts[row] != 0 and band < np.inf else 0.0


def apply_rule(forecasts: np.ndarray, costs: Costs, band: float, position: float) -> np.ndarray:
    """Return the positions that maximize each step's expected reward if trades cost `band`, starting from `position`.

    A zero forecast or an infinite band gives 0.
    """
    positions = np.empty(len(forecasts))
    bind_kernel(_write_positions, np.array(forecasts, float), costs, float(band), float(position), positions)()
    return positions


@dataclasses.dataclass
class ForecastStrategy(Strategy):
    """Trades a forecast. The band is the one with the highest reward on the held-out forecasts."""

    forecaster: ConfidenceForecaster
    costs: Costs
    band: float

    @classmethod
    def fit(cls, data: TrainingData, options: FitOptions) -> Self:
        regressor = options.regressor
        if regressor is None:
            regressor = SparseRegimeRegressor(select=options.select_features)
        forecaster = ConfidenceForecaster(regressor).fit(data.features, data.returns, data.volatility)

        def compute_reward(band: float) -> float:
            positions = apply_rule(forecaster.held_out_forecasts_, data.costs, band, 0.0)
            return (positions * data.returns - compute_path_costs(data.costs, positions)).sum()

        bands = [factor * data.costs.trading if factor < np.inf else factor for factor in BAND_FACTORS]
        return cls(forecaster, data.costs, max(bands, key=compute_reward))

    def compute_positions(self, features: np.ndarray, volatility: np.ndarray, position: np.ndarray) -> np.ndarray:
        return apply_rule(self.forecaster.predict(features, volatility), self.costs, self.band, position[0])[:, None]

    def describe(self, feature_names: Sequence[str]) -> list[str]:
        regressor = self.forecaster.regressor_
        if not self.forecaster.skill_terms_:
            return []
        if type(regressor) is SparseRegimeRegressor:
            return regressor.describe_terms(feature_names)
        return [type(regressor).__name__]

    def state_dict(self) -> dict[str, np.ndarray]:
        state = add_prefix("forecaster", self.forecaster.state_dict()) | {"rule": np.array([self.band, *self.costs])}
        regressor = self.forecaster.regressor_
        if type(regressor) is SparseRegimeRegressor:
            return state | add_prefix("regressor", regressor.state_dict())
        return state | {"pickled_regressor": np.frombuffer(cloudpickle.dumps(regressor), np.uint8)}

    @classmethod
    def from_state_dict(cls, state: dict[str, np.ndarray], allow_pickle: bool) -> Self:
        if "pickled_regressor" not in state:
            regressor = SparseRegimeRegressor().load_state_dict(select_prefix("regressor", state))
        elif allow_pickle:
            regressor = pickle.loads(state["pickled_regressor"].tobytes())
        else:
            raise PickleRequiredError("its custom regressor is pickled")
        band, *costs = state["rule"].tolist()
        forecaster = ConfidenceForecaster().load_state_dict(select_prefix("forecaster", state), regressor)
        return cls(forecaster, Costs(*costs), band)
