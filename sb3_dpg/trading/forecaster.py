"""A forecaster with calibrated confidence, which abstains where held-out data shows no skill."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.utils.validation import check_is_fitted, validate_data

from sb3_dpg.common import validation
from sb3_dpg.trading.regression import SparseRegimeRegressor
from sb3_dpg.trading.terms import evaluate_terms, pack_terms, select_terms, unpack_terms

with warnings.catch_warnings():  # importing crepes changes the process's warning filters
    from crepes import ConformalRegressor

MIN_ROWS = 50


class ConfidenceForecaster(RegressorMixin, BaseEstimator):
    """Wraps a scikit-learn regressor of returns, and calibrates it on its predictions for held-out blocks of rows.

    - The forecast is the regressor's prediction times its held-out slope. It is exactly 0, which abstains, outside the
      ranges of the features in which that slope is significantly positive.
    - The confidence is the probability that the return has the forecast's sign, from Platt scaling.
    - The intervals are cross-conformal.

    Each method takes `X`, shape (n_rows, n_features), and optionally `volatility`, shape (n_rows,): a forecast of each
    return's scale. The regressor then predicts the return divided by it. Pass it to all methods or to none.

    :param regressor: The regressor, which `fit` clones. The default is a `SparseRegimeRegressor`.
    :param n_splits: The number of consecutive blocks of rows that are held out in turn.
    """

    def __init__(self, regressor: Any = None, n_splits: int = 5) -> None:
        self.regressor, self.n_splits = regressor, n_splits

    def fit(self, X: ArrayLike, y: ArrayLike, volatility: ArrayLike | None = None) -> Self:
        """Fit and calibrate on rows in chronological order. `y` holds the returns that follow the rows of `X`."""
        features, returns = validate_data(self, X, y, dtype=float, y_numeric=True, ensure_min_samples=MIN_ROWS)
        self.uses_volatility_ = volatility is not None
        scales = self._validate_volatility(volatility, len(returns))
        targets = returns / scales
        regressor = SparseRegimeRegressor() if self.regressor is None else self.regressor
        blocks = KFold(validation.check_int("n_splits", self.n_splits, 2))
        predictions = cross_val_predict(regressor, features, targets, cv=blocks).reshape(-1, 1)
        self.regressor_ = clone(regressor).fit(features, targets)

        self.skill_terms_ = select_terms(predictions, features, targets, search_penalty=1.0, positive=True)
        values = evaluate_terms(self.skill_terms_, predictions, features)
        self.slopes_ = optimize.nnls(values, targets)[0] if self.skill_terms_ else np.zeros(0)
        forecasts = values @ self.slopes_
        self.held_out_forecasts_, self.residuals_ = forecasts * scales, targets - forecasts

        self.logit_slope_ = 0.0
        if (is_scored := forecasts * targets != 0).any():
            # Each row also appears mirrored, so that both classes exist whatever the signs.
            logits = (forecasts * np.sign(targets))[is_scored, None] / targets.std()
            classifier = LogisticRegression(C=100, fit_intercept=False)
            classifier.fit(np.vstack([logits, -logits]), np.repeat([1, 0], len(logits)))
            self.logit_slope_ = max(classifier.coef_.item(), 0.0) / targets.std()
        return self

    def _validate_volatility(self, volatility: ArrayLike | None, n_rows: int) -> np.ndarray:
        if (volatility is not None) != self.uses_volatility_:
            raise ValueError("volatility must be passed to both fit and the predict methods, or to neither")
        scales = np.ones(n_rows) if volatility is None else np.asarray(volatility, float)
        if scales.shape != (n_rows,) or not (np.isfinite(scales) & (scales > 0)).all():
            raise validation.make_value_error("volatility", scales, f"{n_rows} positive numbers")
        return scales

    def _predict_scaled(self, X: ArrayLike, volatility: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the forecasts divided by the volatility, and the volatility."""
        check_is_fitted(self)
        features = validate_data(self, X, dtype=float, reset=False)
        values = evaluate_terms(self.skill_terms_, self.regressor_.predict(features).reshape(-1, 1), features)
        return (values * self.slopes_).sum(axis=1), self._validate_volatility(volatility, len(features))

    def predict(self, X: ArrayLike, volatility: ArrayLike | None = None) -> np.ndarray:
        """Return the expected returns, shape (n_rows,). Exactly 0 abstains."""
        forecasts, scales = self._predict_scaled(X, volatility)
        return forecasts * scales

    def predict_confidence(self, X: ArrayLike, volatility: ArrayLike | None = None) -> np.ndarray:
        """Return the probability that a nonzero return has the forecast's sign, shape (n_rows,); 0.5 abstains."""
        return special.expit(np.abs(self._predict_scaled(X, volatility)[0]) * self.logit_slope_)

    def predict_interval(self, X: ArrayLike, volatility: ArrayLike | None = None, coverage: float = 0.9) -> np.ndarray:
        """Return the bounds of intervals that contain the return with probability `coverage`, shape (n_rows, 2)."""
        validation.check_float("coverage", coverage, 0, 1, open_low=True, open_high=True)
        forecasts, scales = self._predict_scaled(X, volatility)
        return ConformalRegressor().fit(self.residuals_).predict_int(forecasts, confidence=coverage) * scales[:, None]

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the calibration as arrays. It excludes `regressor_`."""
        return {
            "skill_terms": pack_terms(self.skill_terms_),
            "slopes": self.slopes_,
            "residuals": self.residuals_,
            "scalars": np.array([self.logit_slope_, self.uses_volatility_, self.n_features_in_], float),
        }

    def load_state_dict(self, state: dict[str, np.ndarray], fitted_regressor: Any) -> Self:
        """Restore the result of `state_dict`, with `fitted_regressor` as `regressor_`."""
        self.regressor_, self.skill_terms_ = fitted_regressor, unpack_terms(state["skill_terms"])
        self.slopes_, self.residuals_ = state["slopes"], state["residuals"]
        self.logit_slope_, uses_volatility, n_features = state["scalars"].tolist()
        self.uses_volatility_, self.n_features_in_ = bool(uses_volatility), int(n_features)
        return self
