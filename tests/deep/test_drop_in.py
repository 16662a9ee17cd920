"""The deep algorithms as drop-in replacements in scripts written for SB3's DDPG and TD3."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer, td3
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv, SimpleMultiObsEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dpg import BatchNormDDPG, LayerNormTD3
from sb3_dpg.deep.backends.base import Backend
from sb3_dpg.deep.backends.torch import TorchBackend
from tests.helpers import (
    DEEP_CLASSES,
    DictObsEnv,
    ImageObsEnv,
    PointMassEnv,
    assert_same_weights,
    compute_mean_return,
    make_small_model,
)

parametrize_deep_algorithms = pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)


class DropoutExtractor(BaseFeaturesExtractor):
    """An extractor with randomness, running statistics and a non-finite buffer."""

    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=6)
        self.layers = nn.Sequential(nn.Linear(2, 6), nn.BatchNorm1d(6), nn.Dropout(0.2))
        self.register_buffer("mask", torch.tensor(-np.inf))

    def forward(self, observations):
        return self.layers(observations)


def make_her_kwargs():
    return {
        "env": BitFlippingEnv(3, continuous=True, max_steps=3),
        "policy": "MultiInputPolicy",
        "replay_buffer_class": HerReplayBuffer,
    }


# Each value returns new keyword arguments for `make_small_model`.
SCRIPTS = {
    "SB3's policy class": lambda: {"policy": td3.MlpPolicy},
    "noise": lambda: {"action_noise": NormalActionNoise(np.zeros(2), 0.1 * np.ones(2))},
    "episodes": lambda: {"train_freq": (1, "episode"), "gradient_steps": -1},
    "n-step": lambda: {"n_steps": 4, "optimize_memory_usage": True},
    "TD3's options": lambda: {"policy_delay": 3, "target_policy_noise": 0.1, "policy_kwargs": {"n_critics": 3}},
    "activation": lambda: {"policy_kwargs": {"activation_fn": nn.GELU, "net_arch": {"pi": [5], "qf": [6, 7]}}},
    "optimiser": lambda: {"policy_kwargs": {"optimizer_class": torch.optim.RMSprop}},
    "extractor": lambda: {"policy_kwargs": {"features_extractor_class": DropoutExtractor}},
    "shared extractor": lambda: {
        "policy_kwargs": {"features_extractor_class": DropoutExtractor, "share_features_extractor": True}
    },
    "SB3's buffer": lambda: {"replay_buffer_class": ReplayBuffer},
    "SB3's n-step buffer": lambda: {"replay_buffer_class": NStepReplayBuffer, "replay_buffer_kwargs": {"n_steps": 2}},
    "Dict": lambda: {"env": DictObsEnv(), "policy": "MultiInputPolicy"},
    "Dict with an image": lambda: {
        "env": SimpleMultiObsEnv(discrete_actions=False, random_start=False),
        "policy": "MultiInputPolicy",
    },
    "pixels": lambda: {"env": ImageObsEnv(), "policy": "CnnPolicy"},
    "pixels, narrowed": lambda: {
        "env": ImageObsEnv(),
        "policy": "CnnPolicy",
        "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 5}},
    },
    "HER": make_her_kwargs,
}


@parametrize_deep_algorithms
@pytest.mark.parametrize("script", SCRIPTS)
def test_all_parameters_train_and_resume_matches_uninterrupted_run(algorithm_class, script, tmp_path):
    uninterrupted, interrupted = (make_small_model(algorithm_class, **SCRIPTS[script]()) for _ in range(2))
    initial_params = {name: param.clone() for name, param in uninterrupted.policy.named_parameters()}
    envs = [model.env.envs[0].unwrapped for model in (uninterrupted, interrupted)]
    if script == "Dict with an image":  # this env samples its images from NumPy's global generator
        envs[1].state_mapping = envs[0].state_mapping
    if script == "HER":  # this env samples its initial states from an unseeded space
        for env in envs:
            env._obs_space.seed(0)

    uninterrupted.learn(40)
    interrupted.learn(23).save(tmp_path / "model")
    interrupted.save_replay_buffer(tmp_path / "buffer")
    resumed = algorithm_class.load(tmp_path / "model", interrupted.env, force_reset=False)
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert_same_weights(resumed.learn(17, reset_num_timesteps=False), uninterrupted)

    params = dict(uninterrupted.policy.named_parameters())
    assert all(param.isfinite().all() for param in params.values())
    assert not [name for name in params if "target" not in name and torch.equal(params[name], initial_params[name])]


@parametrize_deep_algorithms
@pytest.mark.parametrize("script", ["noise", "extractor", "Dict", "pixels"])
def test_loaded_policy_and_actor_match_model_predictions(algorithm_class, script, tmp_path):
    model = make_small_model(algorithm_class, **SCRIPTS[script]()).learn(30)
    observation = model._last_obs
    for module in (model.policy, model.actor):
        module.save(tmp_path / "module")
        actions, _ = type(module).load(tmp_path / "module").predict(observation)
        np.testing.assert_array_equal(actions, module.predict(observation)[0])
        np.testing.assert_allclose(actions, model.predict(observation)[0], atol=1e-6)


@parametrize_deep_algorithms
def test_exported_actor_matches_predict(algorithm_class):
    action_space = spaces.Box(np.float32([0, -300]), np.float32([0.01, 20]))
    model = make_small_model(algorithm_class, PointMassEnv(action_space, scale=200), learning_rate=0.001).learn(100)
    observations = np.random.default_rng(0).uniform(300, 900, (300, 2)).astype(np.float32)
    exported = torch.export.export(model.actor.exportable(), (torch.tensor(observations),)).module()
    actual, expected = exported(torch.tensor(observations)).detach().numpy(), model.predict(observations)[0]
    np.testing.assert_allclose((actual - expected) / (action_space.high - action_space.low), 0, atol=1e-5)
    assert expected[:, 1].std() > 1


@parametrize_deep_algorithms
def test_predict_uses_replaced_parameters_and_new_hooks(algorithm_class):
    model, observation = make_small_model(algorithm_class).learn(20), np.ones(2, np.float32)
    model.predict(observation)
    output_layer = model.actor.mu[0].blocks[-1][0]
    output_layer.weight, output_layer.bias = nn.Parameter(torch.zeros(2, 12)), nn.Parameter(torch.full((2,), 0.5))
    np.testing.assert_allclose(model.predict(observation)[0], np.tanh(0.5), atol=1e-6)
    model.actor.mu.register_forward_hook(lambda module, inputs, actions: -actions)
    np.testing.assert_allclose(model.predict(observation)[0], -np.tanh(0.5), atol=1e-6)


@parametrize_deep_algorithms
def test_frozen_parameters_are_not_updated(algorithm_class):
    model = make_small_model(algorithm_class).learn(20)
    frozen, trainable = (block[0].weight for block in model.critic.q_networks[0].blocks[:2])
    frozen.requires_grad = False
    initial_frozen, initial_trainable = frozen.clone(), trainable.clone()
    model.train(3, 8)
    assert torch.equal(frozen, initial_frozen) and not torch.equal(trainable, initial_trainable)


@parametrize_deep_algorithms
@pytest.mark.parametrize("n_loads", [1, 2, 4])
def test_set_parameters_restores_optimizer_state(algorithm_class, n_loads, tmp_path):
    model, restored = (make_small_model(algorithm_class).learn(30) for _ in range(2))
    model.save(tmp_path / "model")
    restored.train(5, 8)
    for _ in range(n_loads):
        restored.set_parameters(tmp_path / "model")
    restored._rng.bit_generator.state, restored._n_updates = model._rng.bit_generator.state, model._n_updates
    restored._state_arrays = {name: array.copy() for name, array in model._state_arrays.items()}
    model.train(4, 8)
    restored.train(4, 8)
    assert_same_weights(model, restored)


def test_predict_is_thread_safe():
    model = make_small_model(LayerNormTD3, policy_kwargs={"net_arch": [300, 300]}).learn(20)
    batches = np.random.default_rng(0).normal(size=(4, 64, 2))
    expected = [[model.predict(batch)[0]] * 100 for batch in batches]
    with ThreadPoolExecutor(len(batches)) as executor:
        actual = list(executor.map(lambda batch: [model.predict(batch)[0] for _ in range(100)], batches))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
@parametrize_deep_algorithms
def test_learns_with_unnormalized_observations_actions_and_rewards(algorithm_class):
    reward_scale = 1e4 if algorithm_class is LayerNormTD3 else 1

    def make_env():
        action_space = spaces.Box(np.float32([0, -300]), np.float32([0.01, 20]))
        return PointMassEnv(action_space, scale=200, reward_scale=reward_scale)

    kwargs = {"learning_rate": 1e-3, "tau": 0.01, "gamma": 0.8} if algorithm_class is BatchNormDDPG else {}
    model = make_small_model(
        algorithm_class, make_env(), batch_size=64, learning_starts=300, policy_kwargs={"net_arch": [32, 32]}, **kwargs
    )
    assert compute_mean_return(model.learn(4000), make_env()) > 10 * reward_scale


def test_td3_is_invariant_to_reward_scale():
    large_scale_model, small_scale_model = (
        make_small_model(LayerNormTD3, PointMassEnv(reward_scale=scale)).learn(40) for scale in (2.0**20, 2.0**-20)
    )
    torch.testing.assert_close(list(large_scale_model.policy.parameters()), list(small_scale_model.policy.parameters()))


def test_random_shift_moves_all_channels_by_every_offset_up_to_maximum():
    images = np.zeros((400, 3, 9, 9), np.uint8)
    images[:, :, 4, 4] = 255
    offsets, _ = make_small_model(LayerNormTD3, ImageObsEnv(), "CnnPolicy", random_shift=2)._sample_shift_offsets(400)
    shifted = Backend.shift_images(None, images, offsets[None])
    assert (shifted == shifted[:, :1]).all() and (shifted.sum(axis=(2, 3)) == 255).all()
    positions = {tuple(np.argwhere(image[0])[0]) for image in shifted}
    assert positions == {(row, column) for row in range(2, 7) for column in range(2, 7)}


@pytest.mark.parametrize("max_shift", [1, 4, 30])
def test_shift_images_matches_crop_of_edge_padded_image(max_shift):
    images = np.random.default_rng(0).integers(256, size=(50, 2, 7, 11), dtype=np.uint8)
    padded_images = np.pad(images, [(0, 0), (0, 0), (max_shift, max_shift), (max_shift, max_shift)], mode="edge")
    crop_origins = np.random.default_rng(1).integers(2 * max_shift + 1, size=(2, 50))
    offsets = crop_origins - max_shift
    shifted = Backend.shift_images(None, images, offsets)
    np.testing.assert_array_equal(TorchBackend.shift_images(None, torch.tensor(images), torch.tensor(offsets)), shifted)
    for actual, padded_image, (top, left) in zip(shifted, padded_images, crop_origins.T, strict=True):
        np.testing.assert_array_equal(actual, padded_image[:, top : top + 7, left : left + 11])


def test_loaded_running_stats_are_frozen_until_buffer_is_refilled(tmp_path):
    make_small_model(LayerNormTD3).learn(300).save(tmp_path / "model")
    model, observations = LayerNormTD3.load(tmp_path / "model", PointMassEnv(scale=5), learning_rate=0.0), np.eye(2)
    initial_actions = model.predict(observations)[0]
    np.testing.assert_array_equal(model.learn(290).predict(observations)[0], initial_actions)
    assert not np.array_equal(model.learn(50).predict(observations)[0], initial_actions)


@parametrize_deep_algorithms
def test_set_parameters_does_not_alias_optimizer_state(algorithm_class):
    source, destination = make_small_model(algorithm_class).learn(20), make_small_model(algorithm_class)
    expected_state = copy.deepcopy(source.critic.optimizer.state_dict()["state"])
    destination.set_parameters(source.get_parameters())
    destination.learn(20)
    torch.testing.assert_close(source.critic.optimizer.state_dict()["state"], expected_state)


@parametrize_deep_algorithms
def test_learn_without_updates_warns(algorithm_class):
    with pytest.warns(UserWarning, match=r"no update in 5 steps.*learning_starts=10"):
        make_small_model(algorithm_class).learn(5)


def test_predict_on_images_matches_torch_modules():
    model = make_small_model(BatchNormDDPG, ImageObsEnv(), "CnnPolicy").learn(20)
    images = np.random.default_rng(0).integers(256, size=(5, 3, 28, 28), dtype=np.uint8)
    expected = model.actor.mu(model.actor.features_extractor(torch.tensor(images) / 255))
    np.testing.assert_allclose(model.predict(images)[0], expected.detach(), atol=1e-5)


@pytest.mark.parametrize(("observation_dim", "expected_pessimism"), [(3, 0.7), (60, 0.525), (348, 0.35)])
def test_td3_defaults_depend_on_observation_dim(observation_dim, expected_pessimism):
    env = PointMassEnv()
    env.observation_space = spaces.Box(-1, 1, (observation_dim,))
    assert make_small_model(LayerNormTD3, env).pessimism == pytest.approx(expected_pessimism)
    assert make_small_model(LayerNormTD3, env, pessimism=1).pessimism == 1
