import numpy as np
import pytest

from benchmark import bandit_noise

ENV_ID = "sb3_dpg/Bandit10-v0"


def test_expected_cost_adds_the_variance_times_the_trace(monkeypatch):
    monkeypatch.setattr(bandit_noise, "N_STEPS", 1)  # no update, so the deviation is 10 * noise_std
    cost, expected_cost = bandit_noise.measure_costs(ENV_ID, "stochastic_ac_b", 0.2, 1e-3, 0)
    assert expected_cost - cost == pytest.approx(2**2 * 5 * (0.1 + 1))


def test_sweep_selects_learning_rate_and_resumes(monkeypatch, tmp_path):
    for name, value in {"N_STEPS": 200, "N_SEEDS": 1, "NOISE_STDS": [0.01], "LEARNING_RATES": [0.0, 1e-3]}.items():
        monkeypatch.setattr(bandit_noise, name, value)
    for _ in range(2):
        bandit_noise.measure_sweep([ENV_ID], tmp_path)
    points = bandit_noise.read_points(tmp_path)
    assert [point["learning_rate"] for point in points] == [1e-3, 1e-3]
    assert np.isfinite([point["costs"] for point in points]).all()
