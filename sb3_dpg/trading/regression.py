"""The default regressor: ridge regression on the few terms that are significant."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge
from sklearn.utils.validation import check_is_fitted, validate_data

from sb3_dpg.trading.terms import Term, evaluate_terms, pack_terms, select_terms, unpack_terms

LINEAR_RANGE = 3.0
"""Scaled features grow logarithmically beyond about this many standard deviations."""


class SparseRegimeRegressor(RegressorMixin, BaseEstimator):
    """A linear model whose terms are a constant or a feature, each optionally restricted to a range of a feature.

    It predicts exactly 0 where no term is active, and everywhere if `select_terms` finds none. Features may have any
    units.

    :param alpha: The ridge penalty, on scaled features.
    :param select: False uses the constant and every feature, without ranges.
    """

    def __init__(self, alpha: float = 10.0, select: bool = True) -> None:
        self.alpha, self.select = alpha, select

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the scaling, select the terms and fit their coefficients. `X` has shape (n_rows, n_features)."""
        features, targets = validate_data(self, X, y, dtype=float, y_numeric=True)
        # Winsorized moments ignore outliers. They are degenerate for a rare event, which takes the plain deviation.
        winsorized = features.clip(*np.quantile(features, [0.01, 0.99], axis=0))
        is_rare = np.ptp(winsorized, axis=0) == 0
        self.center_ = np.where(is_rare, winsorized[0], winsorized.mean(axis=0))
        deviations = np.where(is_rare, features, winsorized) - self.center_
        scale = np.hypot.reduce(deviations, axis=0) / len(features) ** 0.5  # squares could overflow
        self.inverse_scale_ = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
        bases = self._compute_bases(features)
        if self.select:
            self.terms_ = select_terms(bases, features, targets, search_penalty=0.5)
        else:
            self.terms_ = [*map(Term, range(bases.shape[1]))]
        self.coef_ = np.zeros(0)
        if self.terms_:
            values = evaluate_terms(self.terms_, bases, features)
            self.coef_ = Ridge(self.alpha, fit_intercept=False).fit(values, targets).coef_
        return self

    def _compute_bases(self, features: np.ndarray) -> np.ndarray:
        z_scores = (features - self.center_) * self.inverse_scale_
        return np.column_stack([np.ones(len(features)), LINEAR_RANGE * np.arcsinh(z_scores / LINEAR_RANGE)])

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return the values of the selected terms, shape (n_rows, n_terms)."""
        check_is_fitted(self)
        features = validate_data(self, X, dtype=float, reset=False)
        return evaluate_terms(self.terms_, self._compute_bases(features), features)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the forecasts, shape (n_rows,)."""
        return (self.transform(X) * self.coef_).sum(axis=1)  # a matmul's rounding would depend on n_rows

    def describe_terms(self, feature_names: Sequence[str]) -> list[str]:
        """Return each term as text, such as "+0.3 signal where regime > 0.5"."""
        descriptions = []
        for (base, gate, low, high), coefficient in zip(self.terms_, self.coef_, strict=True):
            bounds = [f"{sign} {bound:.6g}" for sign, bound in ((">", low), ("<=", high)) if np.isfinite(bound)]
            condition = f" where {feature_names[gate]} {' and '.join(bounds)}" if bounds else ""
            if "=" in feature_names[gate] and bounds in (["> 0.5"], ["<= 0.5"]):  # the indicator of a label
                condition = f" {'where' if low == 0.5 else 'unless'} {feature_names[gate]}"
            descriptions.append(f"{coefficient:+.2g} {['constant', *feature_names][base]}{condition}")
        return descriptions

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the fitted state as arrays."""
        terms = pack_terms(self.terms_)
        return {"center": self.center_, "inverse_scale": self.inverse_scale_, "terms": terms, "coef": self.coef_}

    def load_state_dict(self, state: dict[str, Any]) -> Self:
        """Restore the result of `state_dict`."""
        self.center_, self.inverse_scale_, self.coef_ = state["center"], state["inverse_scale"], state["coef"]
        self.terms_, self.n_features_in_ = unpack_terms(state["terms"]), len(self.center_)
        return self
