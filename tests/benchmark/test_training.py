import importlib.machinery
import importlib.util
import sys

import gymnasium as gym
import numpy as np
import pytest
import rl_zoo3

from sb3_dpg.benchmark import records, training
from sb3_dpg.benchmark.runs import Run


class ConstantRewardEnv(gym.Env):
    """An env whose reward is its argument. If `checks_actions` is set, it raises on a NaN action."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, reward=1.0, checks_actions=False):
        self.reward, self.checks_actions = reward, checks_actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        if self.checks_actions and np.isnan(action).any():
            raise RuntimeError("The simulation is unstable")
        return np.ones(1, np.float32), self.reward, False, False, {}


@pytest.fixture(autouse=True)
def register_env():
    gym.register("ConstantReward-v0", ConstantRewardEnv, max_episode_steps=2)
    yield
    del gym.registry["ConstantReward-v0"]


def train_algorithm(algo, **overrides):
    run = Run(algo, algo, "ConstantReward-v0", 0, steps=20, overrides=overrides, evaluations=1, eval_episodes=1)
    return training.train_run(records.build_run_spec(run))


@pytest.mark.parametrize("algo", ["copdac", "td3"])
def test_evaluation_uses_env_kwargs(algo):
    assert train_algorithm(algo, env_kwargs={"reward": 3.0})["curve"]["returns"] == [6.0]


@pytest.mark.parametrize("algo", ["copdac", "td3"])
def test_returns_are_not_rounded_to_six_decimals(algo):
    record = train_algorithm(algo, env_kwargs={"reward": 1.25e-9})
    assert record["curve"]["returns"] == record["untrained"]["returns"] == [2.5e-9]


def test_untrained_policy_is_evaluated_once_in_compiled_loop():
    run = Run("copdac_b", "copdac_b", "sb3_dpg/Bandit10-v0", 0, steps=400, evaluations=2, eval_episodes=1)
    record = training.train_run(records.build_run_spec(run))
    cost_matrix = gym.make(run.env).unwrapped.compiled_spec.dynamics.cost_matrix
    assert record["untrained"]["returns"] == [pytest.approx(-16 * cost_matrix.sum(), rel=1e-5)]
    assert record["curve"]["steps"] == [200, 400]


def test_sbx_algorithm_uses_its_class_and_the_zoo_entry(monkeypatch):
    monkeypatch.setattr(rl_zoo3, "ALGOS", rl_zoo3.ALGOS.copy())
    monkeypatch.setattr("rl_zoo3.exp_manager.ALGOS", rl_zoo3.ALGOS)
    monkeypatch.setitem(sys.modules, "sbx", None)
    assert "needs the package sbx-rl" in train_algorithm("sbx_sac")["error"]
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("sbx", None))
    module.SAC = type("SAC", (rl_zoo3.ALGOS["sac"],), {"__module__": "sbx.sac"})
    monkeypatch.setitem(sys.modules, "sbx", module)
    monkeypatch.setattr(training, "get_distributions", lambda _: ("optuna",))
    record = train_algorithm("sbx_sac")
    assert (record["status"], record["fingerprint"]["library"]) == ("finished", "sbx")
    assert "optuna" in record["versions"]
    assert Run("a", "sbx_sac", "Hopper-v5", 0).get_hyperparams() == Run("a", "sac", "Hopper-v5", 0).get_hyperparams()


@pytest.mark.parametrize(
    ("algo", "overrides"),
    [
        ("sac", {"learning_starts": 2}),
        ("td3", {"learning_starts": 2}),
        ("td3", {"learning_starts": 2, "env_kwargs": {"checks_actions": True}}),
        ("ppo", {"n_steps": 4, "batch_size": 4}),
    ],
)
def test_nan_in_sb3_algorithm_is_divergence(algo, overrides):
    record = train_algorithm(algo, learning_rate=1e30, **overrides)
    assert record["status"] == "diverged", record["error"]


def test_env_error_during_training_is_crash():
    assert train_algorithm("sac", env_kwargs={"reward": "invalid"})["status"] == "crashed"
