"""A fitted strategy together with the definition of its features: what the backtest saves."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd

from sb3_dpg.common import validation
from sb3_dpg.serialization import archive
from sb3_dpg.trading.assets import Prices, load_assets
from sb3_dpg.trading.features import Decisions, make_decisions
from sb3_dpg.trading.forecast_strategy import ForecastStrategy
from sb3_dpg.trading.rl_strategy import CopdacStrategy, TD3Strategy
from sb3_dpg.trading.strategies import Strategy

STRATEGIES: dict[str, type[Strategy]] = {
    "forecaster": ForecastStrategy,
    "copdac": CopdacStrategy,
    "td3_ln": TD3Strategy,
}
_TYPE_TAG = "trading model"


def select_features(decisions: Decisions, names: list[str], rows: slice) -> np.ndarray:
    """Return the columns `names` of the `rows` of `decisions`. The indicator of a label that is absent is 0."""
    frame = pd.concat([decisions.return_features.iloc[rows], decisions.user_features.iloc[rows]], axis=1)
    return np.ascontiguousarray(frame.reindex(columns=names, fill_value=0.0))


@dataclasses.dataclass
class TradingModel:
    """One strategy for one asset, as fitted for the last rows of a backtest."""

    strategy: Strategy
    strategy_name: str
    asset_name: str
    features: list[str]
    """The user's feature columns."""
    text_features: list[str]
    """Those of `features` that hold labels."""
    input_names: list[str]
    """The columns that `strategy` takes."""
    horizons: list[int]
    fill: str
    read_kwargs: dict[str, Any]
    last_date: str
    """The last decision of the backtest, in ISO 8601."""
    previous_position: float
    """The position before that decision."""

    def predict_position(self, prices: Prices, position: float | None = None, **read_kwargs: Any) -> float:
        """Return the position to take after the last row of `prices`.

        :param prices: The asset's history, as for `run_backtest`, with any new rows. Of several assets, the one named
            `asset_name` is used.
        :param position: The position that is held now. By default, the strategy is taken to have traded every row
            since the backtest's last.
        :param read_kwargs: Arguments of `read_prices`. For a file, they default to the backtest's.
        """
        if not isinstance(prices, pd.Series | pd.DataFrame):
            read_kwargs = self.read_kwargs | read_kwargs
        elif isinstance(prices, pd.DataFrame):
            read_kwargs = {"column": self.read_kwargs["column"]} | read_kwargs
        assets = load_assets(prices, self.features, self.fill == "next", **read_kwargs)
        matches = [asset for asset in assets if len(assets) == 1 or asset.name == self.asset_name]
        if not matches:
            raise ValueError(f"prices must include the asset {self.asset_name!r}, got {[a.name for a in assets]}")
        asset = matches[0]
        for name, values in asset.features.items():
            if (values.dtype == object) != (name in self.text_features):
                expected = "text labels" if name in self.text_features else "numbers"
                raise ValueError(f"the feature {name!r} must hold {expected}, as it did in the backtest")
        decisions = make_decisions(asset, self.horizons, self.fill, 1)
        if position is not None:
            start, position = len(decisions.dates) - 1, validation.check_float("position", position, -1, 1)
        elif pd.Timestamp(self.last_date) in decisions.dates:
            start, position = decisions.dates.get_loc(pd.Timestamp(self.last_date)), self.previous_position
        else:
            raise ValueError(
                f"prices must include {self.last_date}, the backtest's last date, and the "
                f"{len(asset.closes) - len(decisions.dates)} rows before it; otherwise pass the current position"
            )
        features = select_features(decisions, self.input_names, slice(start, None))
        return float(
            self.strategy.compute_positions(features, decisions.volatility[start:], np.array([position]))[-1, 0]
        )

    def save(self, path: archive.File) -> None:
        """Write the model to a path or a binary file, atomically."""
        values = {name: value for name, value in vars(self).items() if name != "strategy"}
        archive.write_archive(path, ".zip", _TYPE_TAG, values, self.strategy.state_dict())

    @classmethod
    def load(cls, path: archive.File, *, allow_pickle: bool = False) -> Self:
        """Read a model from a path or a binary file.

        :param allow_pickle: Required for a model with a custom regressor. The file can then run any code.
        """
        with archive.open_archive(path, ".zip", [_TYPE_TAG], allow_pickle) as reader:
            values = reader.read_manifest()["values"]
            state = {name: reader.read_array(name) for name in reader.array_names}
            if allow_pickle and "pickled_regressor" in state:
                reader.check_bytecode("regressor", state["pickled_regressor"].tobytes())
            with reader.report_attribute_errors("strategy"):
                return cls(STRATEGIES[values["strategy_name"]].from_state_dict(state, allow_pickle), **values)
