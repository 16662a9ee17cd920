"""The decisions that an asset's data allows: what is known at each, and the return that its position earns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_dpg.common import validation
from sb3_dpg.trading.assets import Asset

DEFAULT_HORIZONS = (1, 5, 20, 60)
FILLS = ("next", "next_close", "close")
VOLATILITY_SPAN = 20
MAX_ABS_RETURN_FEATURE = 5.0


class Decisions(NamedTuple):
    """One row per close at which all features are known, up to the last row of the data."""

    return_features: pd.DataFrame
    """The result of `compute_return_features`."""
    user_features: pd.DataFrame
    """In the user's units. A text feature has one indicator column per label, named "feature=label"."""
    volatility: np.ndarray
    """A forecast of the standard deviation of `returns`; 0 until the price has first changed."""
    returns: np.ndarray
    """The simple return from this decision's fill to the next one's; NaN in the last `return_delay` rows."""
    return_delay: int
    """`returns[t]` is known from row t + return_delay."""

    @property
    def dates(self) -> pd.Index:
        """The time of each decision."""
        return self.return_features.index


def compute_return_features(closes: pd.Series, horizons: Sequence[int]) -> pd.DataFrame:
    """Compute trailing log returns, each divided by an exponentially weighted estimate of its volatility.

    :param closes: Positive prices in chronological order.
    :param horizons: Lookback of each feature, in rows.
    :return: One column per horizon, clipped to [-5, 5]. A row depends on no later price, and is NaN before its horizon.
    """
    log_prices = np.log(closes)
    volatility = (log_prices.diff() ** 2).ewm(span=VOLATILITY_SPAN).mean() ** 0.5 + 1e-12
    columns = {f"{horizon}-row return": log_prices.diff(horizon) / (volatility * horizon**0.5) for horizon in horizons}
    return pd.DataFrame(columns).clip(-MAX_ABS_RETURN_FEATURE, MAX_ABS_RETURN_FEATURE)


def standardize_expanding(features: pd.DataFrame) -> pd.DataFrame:
    """Return each value's z-score among the rows up to its own, or 0 while its column has been constant."""
    shifted = features - features.iloc[0]  # a large offset would cancel in the variance
    std = shifted.expanding().std(ddof=0)
    return ((shifted - shifted.expanding().mean()) / std).where(std > 0, 0.0)


def _encode_labels(features: pd.DataFrame) -> pd.DataFrame:
    columns: dict[str, pd.Series] = {}
    for name, values in features.items():
        if values.dtype == object:  # in order of appearance, so that later rows do not reorder the columns
            columns |= {f"{name}={label}": values == label for label in values.unique()}
        else:
            columns[name] = values
    return pd.DataFrame(columns, features.index, dtype=float)


def count_feature_values(asset: Asset) -> int:
    """Return the size of `asset.features` once each text feature has one column per label."""
    n_columns = sum(values.nunique() if values.dtype == object else 1 for _, values in asset.features.items())
    return n_columns * len(asset.features)


def get_fill_prices(asset: Asset, fill: str) -> pd.Series:
    """Return the price at which an order fills in each row."""
    return asset.opens.fillna(asset.closes) if fill == "next" else asset.closes


def validate_horizons(horizons: Sequence[int]) -> list[int]:
    """Return `horizons` as a list if it is a non-empty sequence of distinct positive integers."""
    if np.ndim(horizons) != 1 or not 0 < len(horizons) == len({*horizons}):
        raise validation.make_value_error("horizons", horizons, "a non-empty sequence of distinct positive integers")
    return [validation.check_int("horizons", horizon) for horizon in horizons]


def make_decisions(
    asset: Asset, horizons: Sequence[int], fill: str, min_decisions: int, require_volatility: bool = False
) -> Decisions:
    """Compute the features and the returns of `asset`.

    :param fill: "next" fills an order at the next row's open, or at its close if it has no open. "next_close" ignores
        opens, and "close" fills at the close just observed.
    :param min_decisions: Raise ValueError if the data allows fewer decisions.
    :param require_volatility: Skip the rows before the price first changes.
    """
    horizons, closes = validate_horizons(horizons), asset.closes
    validation.check_choice("fill", fill, FILLS)
    return_delay = 1 if fill == "close" else 2
    fill_returns = get_fill_prices(asset, fill).pct_change()
    # The long-run term keeps the forecast above 0 while prices are unchanged, and is robust to an outlier.
    long_run_variance = np.pi / 2 * fill_returns.abs().expanding().mean() ** 2
    variance = 0.9 * (fill_returns**2).ewm(span=VOLATILITY_SPAN).mean() + 0.1 * long_run_variance
    first_row, cause = max(
        (max(*horizons, VOLATILITY_SPAN), f"are the lookback of horizons={horizons}"),
        (int(asset.features.isna().any(axis=1).sum()), "precede the first value of a feature"),
        (int((~(variance > 0)).sum()) * require_volatility, "are constant"),
    )
    if len(closes) < first_row + min_decisions:
        raise ValueError(
            f"{asset.name}: expected at least {first_row + min_decisions} prices, got {len(closes)}; "
            f"the first {first_row} {cause}"
        )
    return_features = compute_return_features(closes, horizons).iloc[first_row:]
    for name in return_features.columns.intersection(asset.features.columns):
        raise ValueError(f"the feature {name!r} has the name of a built-in feature; rename it")
    return Decisions(
        return_features=return_features,
        user_features=_encode_labels(asset.features.iloc[first_row:]),
        volatility=np.sqrt(variance.to_numpy())[first_row:],
        returns=fill_returns.shift(-return_delay).to_numpy()[first_row:],
        return_delay=return_delay,
    )
