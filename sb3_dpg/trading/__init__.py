"""Trading with the option to abstain: market envs, a price file reader, a forecaster and a walk-forward backtest."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_dpg.trading.backtest import run_backtest
    from sb3_dpg.trading.forecaster import ConfidenceForecaster
    from sb3_dpg.trading.model import TradingModel

__all__ = ["ConfidenceForecaster", "TradingModel", "run_backtest"]

# Imported on first access (PEP 562), so that the envs and `read_prices` do not wait for torch or scikit-learn.
_LAZY_EXPORTS = {"ConfidenceForecaster": "forecaster", "TradingModel": "model", "run_backtest": "backtest"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
