"""Small envs, model factories and assertions shared by the tests."""

import ctypes.util

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import sb3_dpg
from benchmark.pretraining.rollouts import collect_dataset
from sb3_dpg.common.algorithm import BaseDPGAlgorithm
from sb3_dpg.deep.algorithm import DeepAlgorithm

ALGORITHM_CLASSES = [
    value
    for value in (getattr(sb3_dpg, name) for name in sb3_dpg.__all__)
    if isinstance(value, type) and issubclass(value, BaseDPGAlgorithm)
]
DEEP_CLASSES = [algorithm_class for algorithm_class in ALGORITHM_CLASSES if issubclass(algorithm_class, DeepAlgorithm)]
ONLINE_CLASSES = [algorithm_class for algorithm_class in ALGORITHM_CLASSES if algorithm_class not in DEEP_CLASSES]

parametrize_algorithms = pytest.mark.parametrize("algorithm_class", ALGORITHM_CLASSES)
needs_gl = pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="requires OSMesa (libosmesa6)")


class PointMassEnv(gym.Env):
    """A point in the plane whose velocity is set by the first two action dimensions. The reward peaks at the origin.

    `step` asserts that the action is in the action space, appends it to `actions`, and increments `n_steps`.

    :param length: Number of steps after which an episode is truncated.
    :param scale: Observation scale. Any value other than 1 also adds an offset.
    :param inject_value: (field, step, value): replace the "observation" or "reward" by `value` when `n_steps == step`.
    :param termination_bound: An episode terminates when a coordinate exceeds this magnitude.
    """

    def __init__(
        self, action_space=None, length=13, scale=1.0, reward_scale=1.0, inject_value=None, termination_bound=1.5
    ):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = action_space or spaces.Box(-1, 1, (2,))
        self.length, self.scale, self.reward_scale, self.inject_value = length, scale, reward_scale, inject_value
        self.termination_bound, self.n_steps, self.actions = termination_bound, 0, []

    def _get_obs(self):
        return (self.scale * (self.state + 3 * (self.scale != 1))).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.elapsed_steps = self.np_random.uniform(-1, 1, 2), 0
        return self._get_obs(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(np.array(action))
        low, high = self.action_space.low.ravel(), self.action_space.high.ravel()
        velocity = np.resize((2 * action.ravel() - low - high) / np.where(high > low, high - low, 1), 2)
        self.state = self.state + 0.3 * velocity + self.np_random.normal(0, 0.02, 2)
        self.elapsed_steps += 1
        self.n_steps += 1
        outputs = {"observation": self._get_obs(), "reward": self.reward_scale * (1 - np.abs(self.state).mean())}
        if self.inject_value:
            field, step, value = self.inject_value
            if self.n_steps == step:
                outputs[field] = outputs[field] * 0 + value
        terminated = bool(np.abs(self.state).max() > self.termination_bound)
        return outputs["observation"], outputs["reward"], terminated, self.elapsed_steps >= self.length, {}


class DictObsEnv(gym.ObservationWrapper):
    """`PointMassEnv` with Dict observations: a Box, and a Discrete with a non-zero `start`."""

    def __init__(self):
        super().__init__(PointMassEnv())
        self.observation_space = spaces.Dict({"point": self.env.observation_space, "side": spaces.Discrete(2, start=5)})

    def observation(self, point):
        return {"point": point, "side": 5 + int(point[0] > 0)}


class ImageObsEnv(gym.ObservationWrapper):
    """`PointMassEnv` with image observations of shape (3, 28, 28)."""

    def __init__(self):
        super().__init__(PointMassEnv())
        self.observation_space = spaces.Box(0, 255, (3, 28, 28), np.uint8)

    def observation(self, point):
        image = np.zeros((3, 28, 28), np.uint8)
        row, column = (12 + 6 * point).astype(int).clip(0, 24)
        image[:, row : row + 4, column : column + 4] = 255
        return image


def make_point_mass_vec_env(n_envs=1, **env_kwargs):
    return make_vec_env(lambda: PointMassEnv(**env_kwargs), n_envs)


def collect_random_dataset(env, n_transitions, seed=0):
    """Return transitions with uniformly random actions, under D4RL's keys."""
    env.action_space.seed(seed)
    return collect_dataset(env, lambda _: env.action_space.sample(), n_transitions, 0, seed)


def get_default_policy(algorithm_class):
    return "MlpPolicy" if issubclass(algorithm_class, DeepAlgorithm) else "LinearPolicy"


def make_small_model(algorithm_class, env=None, policy=None, **kwargs):
    """Return a seeded CPU model with small networks and a short warm-up. `env` defaults to a `PointMassEnv`."""
    kwargs = {"seed": 0, "device": "cpu"} | kwargs
    if issubclass(algorithm_class, DeepAlgorithm):
        kwargs = {"learning_starts": 10, "batch_size": 8, "buffer_size": 2000} | kwargs
        kwargs["policy_kwargs"] = {"net_arch": [16, 12]} | kwargs.get("policy_kwargs", {})
    env = PointMassEnv() if env is None else env
    return algorithm_class(policy or get_default_policy(algorithm_class), env, **kwargs)


def make_replay_copdac(env=None, **kwargs):
    """Return a small COPDAC model that trains from a replay buffer."""
    return make_small_model(sb3_dpg.COPDAC, env, buffer_size=500, batch_size=3, **kwargs)


def clone_state_dict(model):
    return {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}


def assert_same_weights(model, other):
    torch.testing.assert_close(clone_state_dict(model), clone_state_dict(other), rtol=0, atol=0)


def assert_finite(model):
    assert all(tensor.isfinite().all() for tensor in clone_state_dict(model).values())


def compute_mean_return(model, env, n_episodes=20):
    """Return the mean return of the deterministic policy over episodes with seeds 0 to n_episodes - 1."""
    total_reward = 0.0
    for episode in range(n_episodes):
        observation, _ = env.reset(seed=episode)
        done = False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(model.predict(observation, deterministic=True)[0])
            total_reward, done = total_reward + reward, terminated or truncated
    return total_reward / n_episodes


class StepCallback(BaseCallback):
    """A callback that calls `function(model, locals)` on every step, and stops training if that returns False."""

    def __init__(self, function=lambda model, locals_: None):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self.model, self.locals) is not False


def make_stop_callback(step):
    """Return a callback that stops training once `num_timesteps >= step`."""
    return StepCallback(lambda model, _: model.num_timesteps < step)
