"""`LayerNormTD3.from_sb3`, and SB3's replay buffer files, against SB3 itself."""

import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DDPG, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.td3.policies import TD3Policy

from sb3_dpg import LayerNormTD3
from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.deep.backends.cpu import CpuBackend
from tests.helpers import PointMassEnv, assert_same_weights, make_point_mass_vec_env
from tests.serialization.helpers import CreateFileOnUnpickle, make_td3, reload_model, save_to_memory


class DenseExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 5)
        self.linear = torch.nn.Linear(2, 5)

    def forward(self, observations):
        return self.linear(observations)


def make_image_env():
    space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8, seed=0)
    return gym.wrappers.TransformObservation(PointMassEnv(), lambda _: space.sample(), space)


def make_goal_env():
    return BitFlippingEnv(3, continuous=True, max_steps=4)


def train_sb3(algorithm_class=TD3, env=None, policy="MlpPolicy", n_timesteps=16, policy_kwargs=None, **kwargs):
    kwargs = {"learning_starts": 12, "batch_size": 4, "buffer_size": 100, "device": "cpu", "seed": 0} | kwargs
    policy_kwargs = {"net_arch": [16, 12]} | (policy_kwargs or {})
    return algorithm_class(policy, env or PointMassEnv(), policy_kwargs=policy_kwargs, **kwargs).learn(n_timesteps)


def assert_same_outputs(model, source):
    batch = source.replay_buffer.sample(8)
    for name in ("actor", "actor_target"):
        torch.testing.assert_close(*(getattr(owner, name)(batch.observations) for owner in (model, source)))
    for name in ("critic", "critic_target"):
        torch.testing.assert_close(
            *(getattr(owner, name)(batch.observations, batch.actions) for owner in (model, source))
        )
    observation = source.observation_space.sample()
    np.testing.assert_allclose(model.predict(observation)[0], source.predict(observation)[0], atol=1e-5)


SHARED_EXTRACTOR = {"features_extractor_class": DenseExtractor, "share_features_extractor": True}
SOURCES = {
    "td3": lambda: train_sb3(env=gym.make("Pendulum-v1"), action_noise=NormalActionNoise(np.zeros(1), np.ones(1))),
    "ddpg defaults": lambda: train_sb3(DDPG, n_timesteps=13, policy_kwargs={"net_arch": None}),
    "n-step": lambda: train_sb3(
        env=make_point_mass_vec_env(2),
        n_steps=3,
        policy_kwargs={"net_arch": {"pi": [], "qf": [8]}, "activation_fn": torch.nn.PReLU, "n_critics": 3},
    ),
    "shared extractor": lambda: train_sb3(policy_kwargs=SHARED_EXTRACTOR),
    "images": lambda: train_sb3(env=make_image_env(), policy="CnnPolicy", n_timesteps=13),
    "her": lambda: train_sb3(env=make_goal_env(), policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer),
}


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("make_source", SOURCES.values(), ids=SOURCES)
def test_model_and_file_give_the_same_outputs_and_train_on(make_source):
    source = make_source()
    from_file = LayerNormTD3.from_sb3(save_to_memory(source.save), device="cpu")
    model = LayerNormTD3.from_sb3(source, device="cpu", learning_starts=5)
    for converted in (from_file, model, reload_model(from_file)):
        assert_same_outputs(converted, source)
        assert (converted.n_steps, converted.policy_delay) == (source.n_steps, source.policy_delay)
    assert model.learn(4)._n_updates == source._n_updates + 4 // source.n_envs
    assert_same_outputs(from_file, source)  # the source shares no memory with `model`


@pytest.mark.parametrize("algorithm_class", [TD3, DDPG])
def test_updates_equal_sb3s_on_the_fast_back_end(algorithm_class):
    source = train_sb3(algorithm_class, learning_rate=0.01, tau=0.3, gamma=0.9)
    source.target_policy_noise = 0.0
    model, batch = LayerNormTD3.from_sb3(source, device="cpu"), source.replay_buffer.sample(4)
    source.replay_buffer.sample = lambda *_, **__: batch
    arrays = (
        batch.observations,
        batch.actions,
        batch.rewards[:, 0],
        batch.next_observations,
        0.9 - 0.9 * batch.dones[:, 0],
    )
    model._sample_batch = lambda *_: ReplayBatch(*(tensor.numpy() for tensor in arrays))
    for owner in (source, model):
        owner.train(5, 4)
    assert_same_outputs(model, source)
    assert type(model._backend_cache.backend) is CpuBackend


def test_model_from_file_acts_and_refills_its_buffer_before_updating():
    source = train_sb3(n_timesteps=120, buffer_size=1000, learning_starts=117)
    model = LayerNormTD3.from_sb3(save_to_memory(source.save), env := PointMassEnv(), device="cpu")
    with pytest.warns(UserWarning, match="made no update"):
        model.learn(119)
    np.testing.assert_allclose(env.actions, source.predict(model.replay_buffer.observations[:119, 0])[0], atol=1e-5)
    assert model.learn(2)._n_updates == source._n_updates + 2


def test_export_includes_the_vec_normalize_of_the_source():
    source = train_sb3(env=(env := VecNormalize(make_point_mass_vec_env(scale=100))))
    observations = np.float32([[250, 320], [330, 280]])
    actions = LayerNormTD3.from_sb3(source).export_policy()(torch.as_tensor(observations))
    np.testing.assert_allclose(actions, source.predict(env.normalize_obs(observations))[0], atol=1e-5)


def test_model_file_obeys_allow_pickle(tmp_path):
    source = train_sb3(learning_rate=lambda progress: 0.01 * progress)
    with pytest.raises(ValueError, match=r"'learning_rate'.*allow_pickle=True"):
        LayerNormTD3.from_sb3(file := save_to_memory(source.save))
    assert LayerNormTD3.from_sb3(file, allow_pickle=True).learning_rate(0.5) == 0.005
    assert LayerNormTD3.from_sb3(file, learning_rate=0.1).learning_rate == 0.1
    source.action_noise = CreateFileOnUnpickle(tmp_path / "marker")
    with pytest.raises(ValueError, match=r"'action_noise'.*allow_pickle=True"):
        LayerNormTD3.from_sb3(save_to_memory(source.save), learning_rate=0.1)
    assert not (tmp_path / "marker").exists()


def test_other_sources_are_rejected():
    source, sac = train_sb3(n_timesteps=1), train_sb3(SAC, n_timesteps=1)
    custom = train_sb3(policy=type("CustomPolicy", (TD3Policy,), {}), n_timesteps=1)
    invalid_calls = [
        ((sac,), {}, "must be a TD3 or DDPG"),
        ((save_to_memory(sac.save),), {}, "requires the MlpPolicy.*SACPolicy"),
        ((custom,), {}, "requires the MlpPolicy.*CustomPolicy"),
        ((save_to_memory(make_td3().save),), {}, r"open it with load\(\)"),
        ((io.BytesIO(save_to_memory(source.save).getvalue()[:-50]),), {}, "truncated or corrupt"),
        ((source, "Pendulum-v1"), {}, "spaces do not match"),
        ((source,), {"reward_size": 1}, "reward_size does not apply to from_sb3"),
    ]
    for args, kwargs, message in invalid_calls:
        with pytest.raises(ValueError, match=message):
            LayerNormTD3.from_sb3(*args, **kwargs)
    source.actor.mu[0] = torch.nn.Linear(2, 16, bias=False)
    with pytest.raises(ValueError, match=r"networks differ.*blocks.0.0.bias"):
        LayerNormTD3.from_sb3(source)


@pytest.mark.parametrize("n_timesteps", [30, 130])
@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"n_steps": 2},
        {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
    ],
)
def test_buffer_file_gives_sb3s_transitions_in_order(kwargs, n_timesteps):
    env = make_point_mass_vec_env(2, termination_bound=1.0)
    source = train_sb3(env=env, n_timesteps=n_timesteps, learning_starts=1000, **kwargs)
    model, stored = make_td3(env), source.replay_buffer
    model.load_replay_buffer(save_to_memory(source.save_replay_buffer), truncate_last_traj=False)
    buffer, n_rows = model.replay_buffer, stored.size() - (stored.full and stored.optimize_memory_usage)
    assert (type(buffer), buffer.size()) == (DPGReplayBuffer, n_rows)
    stored.n_envs = 1  # so that SB3 samples the first env
    expected = ReplayBuffer._get_samples(stored, np.arange(stored.pos - n_rows, stored.pos) % 50)
    index = np.arange(n_rows), np.zeros(n_rows, int)
    for name in ("observations", "actions", "next_observations"):
        np.testing.assert_array_equal(getattr(buffer, name)[index], getattr(expected, name))
    np.testing.assert_array_equal(buffer.rewards[index], expected.rewards[:, 0])
    np.testing.assert_array_equal(buffer.dones[index] * (1 - buffer.timeouts[index]), expected.dones[:, 0])
    model.train(1, 4)  # with the default n_steps=3


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("buffer_class", [None, HerReplayBuffer])
def test_dict_buffer_file_trains_like_the_copied_buffer(buffer_class):
    source = train_sb3(env=make_goal_env(), policy="MultiInputPolicy", replay_buffer_class=buffer_class)
    copied = LayerNormTD3.from_sb3(source)
    loaded = LayerNormTD3.from_sb3(save_to_memory(source.save), make_goal_env())
    loaded.load_replay_buffer(save_to_memory(source.save_replay_buffer))
    for model in (copied, loaded):
        model.train(2, 4)
    assert_same_weights(loaded, copied)


def test_invalid_buffer_file_is_rejected_and_runs_no_code(tmp_path):
    source, model = train_sb3(n_timesteps=5), make_td3()
    data = save_to_memory(source.save_replay_buffer).getvalue()
    source.replay_buffer.note = CreateFileOnUnpickle(marker := tmp_path / "marker")
    with_code = save_to_memory(source.save_replay_buffer)
    del source.replay_buffer.note
    source.replay_buffer.rewards[3] = np.nan
    invalid_files = {
        "allow_pickle=True": with_code,
        "truncated or corrupt": io.BytesIO(data[:-40]),
        "it holds a list": io.BytesIO(pickle.dumps([1])),
        "reward in row 3 of SB3.*s replay buffer is NaN": save_to_memory(source.save_replay_buffer),
        "has n_envs=2": save_to_memory(train_sb3(env=make_point_mass_vec_env(2), n_timesteps=2).save_replay_buffer),
    }
    for message, file in invalid_files.items():
        with pytest.raises(ValueError, match=message):
            model.load_replay_buffer(file)
    assert not marker.exists() and model.replay_buffer.size() == 0
    model.load_replay_buffer(with_code, allow_pickle=True)
    assert marker.exists() and model.replay_buffer.size() == 5
