"""The averaged actor, against a model without averaging that has the same seed."""

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from sb3_dpg import LayerNormTD3
from sb3_dpg.deep import averaging
from tests.helpers import StepCallback

WINDOW = 40


@pytest.fixture(autouse=True)
def start_averaging_early(monkeypatch):
    monkeypatch.setattr(averaging, "FIRST_UPDATE", 32)
    monkeypatch.setattr(averaging, "MAX_WINDOW_FRACTION", 0.5)


def make_model(window=WINDOW, device="cpu", **kwargs):
    kwargs = {"learning_starts": 20, "batch_size": 8, "buffer_size": 500, "policy_kwargs": {"net_arch": [8]}} | kwargs
    return LayerNormTD3("MlpPolicy", "Pendulum-v1", 0.01, averaging_window=window, seed=0, device=device, **kwargs)


def get_weights(network):
    return parameters_to_vector(network.parameters()).numpy(force=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_actor_is_moving_average_and_training_is_unchanged(device):
    reference, history = make_model(0, device), {}
    reference.learn(150, StepCallback(lambda *_: history.update({reference._n_updates: get_weights(reference.actor)})))
    expected = {32: history[32]}
    for n_updates in range(48, 131, 16):
        rate = 16 / min(WINDOW, n_updates / 2)
        expected[n_updates] = (1 - rate) * expected[n_updates - 16] + rate * history[n_updates]

    observed_model, observed = make_model(device=device), {}
    observed_model.learn(
        150, StepCallback(lambda *_: observed.update({observed_model._n_updates: get_weights(observed_model.actor)}))
    )
    np.testing.assert_array_equal(observed[31], history[31])
    np.testing.assert_allclose(observed[70], expected[64], atol=1e-6)
    for model in (observed_model, make_model(device=device).learn(150)):
        np.testing.assert_allclose(get_weights(model.actor), expected[128], atol=1e-6)
        np.testing.assert_array_equal(get_weights(model.critic), get_weights(reference.critic))
    assert abs(expected[128] - history[130]).max() > 0.01


def test_average_does_not_depend_on_gradient_steps_per_call():
    models = [make_model().learn(30) for _ in range(2)]
    models[0].train(100, 8)
    for _ in range(100):
        models[1].train(1, 8)
    np.testing.assert_array_equal(*(get_weights(model.actor) for model in models))


def test_saved_model_predicts_with_average_and_resumes_exactly(tmp_path):
    model, observations = make_model().learn(90), torch.rand(4, 3)
    model.save(tmp_path / "model")
    loaded = LayerNormTD3.load(tmp_path / "model", device="cpu")
    actions = model.export_policy()(observations).detach()
    np.testing.assert_allclose(loaded.predict(observations.numpy())[0], actions, atol=1e-5)
    loaded.replay_buffer = model.replay_buffer
    for resumed in (model, loaded):
        resumed.train(40, 8)
    np.testing.assert_array_equal(get_weights(loaded.actor), get_weights(model.actor))


def test_small_edit_shifts_trained_weights_and_large_edit_replaces_them():
    model = make_model().learn(90)
    first, *_, last = model.actor.parameters()
    expected = model.get_state_arrays()["actor_weights"][1].copy()
    expected[: first.numel()] += 1e-4
    expected[-1] = 5
    with torch.no_grad():
        first += 1e-4
        last.fill_(5)
    edited_weights = get_weights(model.actor)
    model.train(0, 8)
    np.testing.assert_array_equal(get_weights(model.actor), edited_weights)
    np.testing.assert_allclose(model.get_state_arrays()["actor_weights"][1], expected, atol=1e-6)


def test_disabling_averaging_continues_from_average():
    model = make_model().learn(90)
    model.averaging_window, average = 0, get_weights(model.actor)
    model.train(2, 8)
    assert 0 < abs(get_weights(model.actor) - average).max() < 0.05
    assert "actor_weights" not in model.get_state_arrays()


@pytest.mark.parametrize(("norm", "expected"), [("layer", 4000), ("batch", 0)])
def test_default_window(norm, expected):
    assert make_model(None, policy_kwargs={"net_arch": [8], "norm": norm}).averaging_window == expected
