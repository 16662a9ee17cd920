"""`ConfidenceForecaster` and its default regressor, on data with a known conditional distribution."""

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

from sb3_dpg.trading import ConfidenceForecaster
from sb3_dpg.trading.regression import SparseRegimeRegressor


def make_data(seed, n_rows=4000, strength=0.4):
    """Return (features, returns, volatility, expected returns). Column 0 predicts where column 1 is positive."""
    rng = np.random.default_rng(seed)
    features, volatility = rng.normal(size=(n_rows, 3)), 0.01 * np.exp(rng.normal(0, 0.5, n_rows))
    means = strength * features[:, 0] * (features[:, 1] > 0) * volatility
    return features, means + volatility * rng.normal(size=n_rows), volatility, means


@pytest.mark.parametrize("regressor", [None, LinearRegression()])
def test_forecast_is_calibrated_and_abstains_without_signal(regressor):
    forecaster = ConfidenceForecaster(regressor).fit(*make_data(0)[:3])
    features, returns, volatility, means = make_data(1, 20_000)
    forecasts = forecaster.predict(features, volatility)
    assert (forecasts[means == 0] == 0).mean() > 0.8
    assert forecasts @ means / (forecasts @ forecasts) == pytest.approx(1, abs=0.15)
    true_confidence = stats.norm.cdf(np.sign(forecasts) * means / volatility)
    assert abs(forecaster.predict_confidence(features, volatility) - true_confidence).mean() < 0.02
    lower, upper = forecaster.predict_interval(features, volatility).T
    is_covered = (lower <= returns) & (returns <= upper)
    assert [is_covered[volatility < 0.01].mean(), is_covered[volatility > 0.01].mean()] == pytest.approx(
        [0.9] * 2, abs=0.02
    )


def test_regressor_that_memorizes_noise_abstains():
    features, returns, *_ = make_data(0, 1000, strength=0)
    forecaster = ConfidenceForecaster(KNeighborsRegressor(1)).fit(features, returns)
    assert not forecaster.predict(features).any() and (forecaster.predict_confidence(features) == 0.5).all()


def test_forecast_is_independent_of_units():
    features, returns, *_ = make_data(0)
    converted = features * [1e-9, 1e9, -1] + [0, 1e12, 5]
    expected = ConfidenceForecaster().fit(features, returns).predict(features)
    np.testing.assert_allclose(
        ConfidenceForecaster().fit(converted, 100 * returns).predict(converted), 100 * expected, 1e-5
    )
    assert expected.any()


def test_outlier_is_neither_clipped_nor_dominant():
    features, returns, volatility, _ = make_data(0)
    features[7, 0] = 1e9
    regressor = SparseRegimeRegressor().fit(features, returns / volatility)
    forecasts = regressor.predict([[1, 1, 0], [50, 1, 0], [100, 1, 0]])
    assert forecasts[0] == pytest.approx(0.4, abs=0.15) and forecasts[0] < forecasts[1] < forecasts[2]


def test_regressor_finds_middle_level_of_discrete_feature():
    rng = np.random.default_rng(0)
    signals, regimes = rng.normal(size=500), rng.integers(3, size=500)
    regressor = SparseRegimeRegressor(alpha=0).fit(
        np.c_[signals, regimes], signals * (regimes == 1) + rng.normal(size=500)
    )
    (description,) = regressor.describe_terms(["signal", "regime"])
    assert description.endswith(" signal where regime > 0.5 and <= 1.5")


def test_volatility_is_required_after_fit_with_it():
    features, returns, volatility, _ = make_data(0, 100)
    with pytest.raises(ValueError, match="volatility must be passed to both"):
        ConfidenceForecaster().fit(features, returns, volatility).predict(features)
