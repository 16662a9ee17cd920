"""`LayerNormTD3` explores widely while, and only while, its rewards say nothing about the state."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

from sb3_dpg import LayerNormTD3
from sb3_dpg.deep import sparse_exploration
from tests.helpers import assert_same_weights, collect_random_dataset, make_small_model
from tests.serialization.helpers import reload_model, save_to_memory

WINDOW_SIZE = 50


class ScriptedEnv(gym.Env):
    """Has an action cost, and a bonus or a termination at the given steps. It records the actions."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (2,))

    def __init__(self, bonus_steps=(), terminal_steps=()):
        self.bonus_steps, self.terminal_steps, self.actions = bonus_steps, terminal_steps, []

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        self.actions.append(action)
        step = len(self.actions)
        reward = (step in self.bonus_steps) - 3 - 0.1 * action @ action - abs(action[0])
        return np.float32([0]), float(reward), step in self.terminal_steps, step % 30 == 0, {}


@pytest.fixture(autouse=True)
def shorten_windows(monkeypatch):
    monkeypatch.setattr(sparse_exploration, "WINDOW_SIZE", WINDOW_SIZE)


def list_wide_windows(model, env):
    """Return the indices of the windows, among 16, in which the actions vary far more than the default noise does."""
    model.gradient_steps = 0
    model.learn(16 * WINDOW_SIZE)
    actions = np.array(env.actions[-16 * WINDOW_SIZE :])
    return np.flatnonzero(actions.reshape(16, WINDOW_SIZE, 2).std(1).mean(1) > 0.3).tolist()


@pytest.mark.parametrize(
    ("env_kwargs", "expected"),
    [
        ({}, range(1, 16)),
        ({"bonus_steps": range(0, 1000, 7)}, []),
        ({"terminal_steps": range(0, 1000, 7)}, []),
        ({"bonus_steps": range(170, 1000, WINDOW_SIZE)}, range(1, 13)),
        ({"bonus_steps": [20, 70]}, range(3, 16)),
    ],
)
def test_noise_is_wide_from_an_uninformative_window_to_the_tenth_informative_one(env_kwargs, expected):
    model = make_small_model(LayerNormTD3, env := ScriptedEnv(**env_kwargs), learning_starts=0)
    assert list_wide_windows(model, env) == list(expected)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"noise_std": 0.1},
        {"sparse_noise_std": 0},
        {"action_noise": NormalActionNoise(np.zeros(2), np.full(2, 0.1))},
        {"replay_buffer_class": ReplayBuffer},
    ],
)
def test_explicit_exploration_is_not_widened(kwargs):
    model = make_small_model(LayerNormTD3, env := ScriptedEnv(), learning_starts=0, **kwargs)
    assert list_wide_windows(model, env) == []


def test_noise_std_in_load_and_pretraining_are_not_widened():
    model = make_small_model(LayerNormTD3, env := ScriptedEnv(), learning_starts=0)
    assert list_wide_windows(reload_model(model, env, noise_std=0.1), env) == []
    assert list_wide_windows(model.pretrain(collect_random_dataset(ScriptedEnv(), 20), 1), env) == []


@pytest.mark.parametrize(
    "kwargs", [{"action_noise": NormalActionNoise(np.zeros(2), np.ones(2))}, {"replay_buffer_class": ReplayBuffer}]
)
def test_inapplicable_sparse_noise_std_is_rejected(kwargs):
    with pytest.raises(ValueError, match="sparse_noise_std"):
        make_small_model(LayerNormTD3, sparse_noise_std=0.5, **kwargs)


def test_pink_noise_has_the_autocovariance_of_its_processes():
    rng, processes = np.random.default_rng(0), np.zeros((500, 4, 2))
    noise = np.array([sparse_exploration.advance_pink_noise(processes, rng) for _ in range(500)])[300:]
    for lag in (0, 1, 20):
        expected = (0**lag + 0.75**lag + 0.94**lag + 0.98**lag) / 4
        assert np.mean(noise[lag:] * noise[: len(noise) - lag]) == pytest.approx(expected, abs=0.03)


def test_wide_exploration_resumes_exactly():
    expected = make_small_model(LayerNormTD3, make_vec_env(ScriptedEnv, 2)).learn(120)
    saved = make_small_model(LayerNormTD3, env := make_vec_env(ScriptedEnv, 2)).learn(80)
    model = reload_model(saved, env, force_reset=False)
    model.load_replay_buffer(save_to_memory(saved.save_replay_buffer))
    assert_same_weights(model.learn(40, reset_num_timesteps=False), expected)
    assert model.get_state_arrays()["episode/pink_noise"].any()
