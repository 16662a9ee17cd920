"""Arguments and hooks that mean the same as in SB3's TD3, and resuming without a replay buffer."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from torch.optim.optimizer import register_optimizer_step_post_hook

from sb3_dpg import BatchNormDDPG, LayerNormTD3
from sb3_dpg.compat.torch import has_cpu_bfloat16
from sb3_dpg.deep import learner
from sb3_dpg.deep.backends.cpu import CpuBackend
from tests.helpers import (
    DEEP_CLASSES,
    PointMassEnv,
    assert_same_weights,
    clone_state_dict,
    make_point_mass_vec_env,
    make_replay_copdac,
    make_small_model,
)

parametrize_deep = pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)


def get_learning_rates(model):
    return tuple(network.optimizer.param_groups[0]["lr"] for network in (model.actor, model.critic))


def reload_model(model, directory, env=None, **kwargs):
    model.save(directory / "model")
    return type(model).load(directory / "model", env or PointMassEnv(), device="cpu", **kwargs)


@pytest.mark.parametrize(("algorithm_class", "default"), [(BatchNormDDPG, 1e-4), (LayerNormTD3, 5e-4)])
def test_learning_rate_alone_sets_both_optimizers(algorithm_class, default, tmp_path):
    for kwargs, expected in [
        ({"learning_rate": 0.0}, (0.0, 0.0)),
        ({"learning_rate": 0.01, "qf_learning_rate": 0.02}, (0.01, 0.02)),
        ({"qf_learning_rate": None}, (default, default)),
        ({}, (default, 1e-3)),
    ]:
        model = make_small_model(algorithm_class, **kwargs).learn(11)
        assert get_learning_rates(model) == get_learning_rates(reload_model(model, tmp_path).learn(12)) == expected
    for kwargs in ({"learning_rate": 0.01}, {"custom_objects": {"learning_rate": 0.01}}):
        assert get_learning_rates(reload_model(model, tmp_path, **kwargs).learn(12)) == (0.01, 0.01)


@parametrize_deep
def test_zero_tau_keeps_target_weights(algorithm_class):
    model = make_small_model(algorithm_class, tau=0)
    initial_policy = copy.deepcopy(model.policy)
    model.learn(20)
    for network, initial_network in zip(model.policy.networks, initial_policy.networks, strict=True):
        is_unchanged = all(map(torch.equal, network.parameters(), initial_network.parameters()))
        assert is_unchanged == (network in (model.actor_target, model.critic_target))


class TargetActionEnv(gym.Env):
    """A one-step env whose best action is 0.6 times the observation."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.observation, {}

    def step(self, action):
        return self.observation, -abs(action - 0.6 * self.observation).item(), True, False, {}


def test_td3_defaults_learn_easy_task_in_400_steps():
    model = LayerNormTD3("MlpPolicy", TargetActionEnv(), device="cpu", seed=0).learn(400)
    observations = np.linspace(-1, 1, 21, dtype=np.float32)[:, None]
    assert model._n_updates == 300
    assert abs(model.predict(observations)[0] - 0.6 * observations).mean() < 0.15  # 0.31 before training


@pytest.mark.parametrize(("learning_starts", "expected_updates"), [(None, 20), (2500, 0)])
@pytest.mark.filterwarnings("ignore:learn.. made no update")
def test_default_warmup_survives_load(learning_starts, expected_updates, tmp_path):
    model = make_small_model(LayerNormTD3, learning_starts=learning_starts)
    assert reload_model(model, tmp_path).learn(120)._n_updates == expected_updates
    for kwargs in ({"learning_starts": 2500}, {"custom_objects": {"learning_starts": 2500}}):
        assert reload_model(model, tmp_path, **kwargs).learn(120)._n_updates == 0


@parametrize_deep
def test_global_torch_hooks_run(algorithm_class):
    model, callers = make_small_model(algorithm_class).learn(12), set()
    for register_hook in (register_optimizer_step_post_hook, torch.nn.modules.module.register_module_forward_hook):
        with register_hook(lambda caller, *_: callers.add(caller)):
            model.learn(2, reset_num_timesteps=False)
    assert callers >= {model.actor.optimizer, model.critic.optimizer, model.actor.heads[0], model.critic.heads[0]}
    assert type(model.learn(1, reset_num_timesteps=False)._backend_cache.backend) is CpuBackend


@parametrize_deep
def test_mps_device_raises(algorithm_class):
    with pytest.raises(ValueError, match="device='mps'"):
        make_small_model(algorithm_class, device="mps")


def test_bfloat16_probe_without_mkldnn(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert has_cpu_bfloat16() is False


@pytest.fixture
def reduce_refill_size(monkeypatch):
    monkeypatch.setattr(learner, "MIN_REFILL_SIZE", 30)


@pytest.mark.parametrize(
    ("algorithm_class", "n_trained_steps", "refill_size"),
    [(BatchNormDDPG, 20, 20), (BatchNormDDPG, 50, 30), (LayerNormTD3, 50, 11)],  # TD3 has learning_starts=10
)
@pytest.mark.parametrize("reset_num_timesteps", [False, True])
@pytest.mark.usefixtures("reduce_refill_size")
def test_loaded_model_refills_buffer_first(
    algorithm_class, n_trained_steps, refill_size, reset_num_timesteps, tmp_path
):
    trained = make_small_model(algorithm_class).learn(n_trained_steps)
    model = reload_model(trained, tmp_path)
    with pytest.warns(UserWarning, match="load_replay_buffer"):
        model.learn(refill_size - 1, reset_num_timesteps=reset_num_timesteps)
    assert_same_weights(model, trained)
    assert model.learn(1, reset_num_timesteps=False)._n_updates == trained._n_updates + 1
    assert model._is_batch_norm_frozen == (algorithm_class is BatchNormDDPG and refill_size < n_trained_steps)


def test_loaded_td3_with_default_warmup_refills_buffer_first(tmp_path):
    trained = make_small_model(LayerNormTD3, learning_starts=None).learn(150)
    model = reload_model(trained, tmp_path).learn(150, reset_num_timesteps=False)
    assert model._n_updates == trained._n_updates + 1


def test_loaded_model_refills_small_buffer_completely(tmp_path):
    trained = make_small_model(BatchNormDDPG, buffer_size=25).learn(40)
    model = reload_model(trained, tmp_path).learn(25, reset_num_timesteps=False)
    assert model._n_updates == trained._n_updates + 1 and model.actor.heads[0].input_norm.is_frozen


@pytest.mark.usefixtures("reduce_refill_size")
def test_slightly_older_buffer_does_not_freeze_batch_norm(tmp_path):
    trained = make_small_model(BatchNormDDPG).learn(50)
    trained.save_replay_buffer(tmp_path / "buffer")
    model = reload_model(trained.learn(4, reset_num_timesteps=False), tmp_path)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(2)._n_updates == trained._n_updates + 2 and not model.actor.heads[0].input_norm.is_frozen


def test_loaded_online_model_refills_buffer_first(tmp_path):
    trained = make_replay_copdac(learning_starts=10).learn(20)
    model = reload_model(trained, tmp_path).learn(11, reset_num_timesteps=False)
    assert model._n_updates == trained._n_updates + model.batch_size


@parametrize_deep
def test_her_waits_for_first_complete_episode(algorithm_class):
    env = BitFlippingEnv(20, continuous=True, max_steps=20)
    model = make_small_model(algorithm_class, env, replay_buffer_class=HerReplayBuffer).learn(25)
    assert model._n_updates == 6


@pytest.mark.usefixtures("reduce_refill_size")
def test_batch_norm_stays_frozen_after_buffer_is_lost(tmp_path):
    trained = make_small_model(BatchNormDDPG).learn(40)
    fused, autograd, resumed = (reload_model(trained, tmp_path, make_point_mass_vec_env()) for _ in range(3))
    for network in autograd.policy.networks:
        network.heads[0].register_forward_hook(lambda *_: None)
    for model in (fused, autograd):
        model.learn(30, reset_num_timesteps=False)  # one update, after which the back ends' generators differ
    assert type(fused._backend_cache.backend) is CpuBackend is not type(autograd._backend_cache.backend)
    torch.testing.assert_close(clone_state_dict(fused), clone_state_dict(autograd), rtol=1e-4, atol=1e-5)
    fused.learn(20, reset_num_timesteps=False)
    for network, trained_network in zip(fused.policy.networks, trained.policy.networks, strict=True):
        assert all(map(torch.equal, network.heads[0].buffers(), trained_network.heads[0].buffers()))
        assert not all(map(torch.equal, network.parameters(), trained_network.parameters()))

    resumed.learn(45, reset_num_timesteps=False).save_replay_buffer(tmp_path / "buffer")
    resumed = reload_model(resumed, tmp_path, resumed.env, force_reset=False)
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert_same_weights(resumed.learn(5, reset_num_timesteps=False), fused)
