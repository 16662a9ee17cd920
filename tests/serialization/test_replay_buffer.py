"""Replay buffer files."""

import io

import numpy as np
import pytest
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_dpg.buffers.replay import DPGReplayBuffer
from tests.helpers import DEEP_CLASSES, ImageObsEnv, PointMassEnv, make_point_mass_vec_env, make_small_model
from tests.serialization.helpers import (
    BUFFER_ARRAY_NAMES,
    assert_same_transitions,
    make_td3,
    read_manifest,
    read_members,
    replace_members,
    replace_node,
    save_to_memory,
)

pytestmark = pytest.mark.filterwarnings("error:.*saved as a pickle")


class PrioritizedBuffer(DPGReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.priorities = np.ones(self.buffer_size)


def reload_buffer(model):
    """Return the model's buffer before and after a round trip."""
    saved = model.replay_buffer
    model.load_replay_buffer(save_to_memory(model.save_replay_buffer), truncate_last_traj=False)
    return saved, model.replay_buffer


@pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)
@pytest.mark.parametrize("buffer_class", [None, ReplayBuffer])
def test_file_holds_only_filled_rows(algorithm_class, buffer_class, tmp_path):
    model = make_small_model(
        algorithm_class, ImageObsEnv(), "CnnPolicy", replay_buffer_class=buffer_class, gradient_steps=0
    )
    model.learn(9).save_replay_buffer(tmp_path / "buffer")
    assert (tmp_path / "buffer.pkl").stat().st_size < 30 * 3 * 28 * 28


@pytest.mark.parametrize("is_sequential", [True, False])
@pytest.mark.parametrize("n_steps", [60, 260])
def test_file_stores_each_observation_once(n_steps, is_sequential):
    model = make_td3(make_point_mass_vec_env(2, termination_bound=99), buffer_size=200, gradient_steps=0).learn(n_steps)
    if not is_sequential:  # as in data from another source
        model.replay_buffer.next_observations[: model.replay_buffer.size()] += 1
    saved, loaded = reload_buffer(model)
    for name in BUFFER_ARRAY_NAMES:
        np.testing.assert_array_equal(getattr(loaded, name), getattr(saved, name))
    file = save_to_memory(model.save_replay_buffer)
    node = read_manifest(file)["values"]["buffer"]["arrays"]["next_observations"]
    shape = node.get("shape") or np.load(io.BytesIO(read_members(file)[f"sb3_dpg/{node['member']}"])).shape
    assert (np.prod(shape) < saved.observations[: saved.size()].size / 8) == is_sequential


@pytest.mark.parametrize("n_steps", [0, 30, 70])
def test_shared_next_observations_round_trip(n_steps):
    model = make_td3(make_point_mass_vec_env(2), buffer_size=50, gradient_steps=0, optimize_memory_usage=True)
    saved, loaded = reload_buffer(model.learn(n_steps))
    assert_same_transitions(loaded, saved)


def test_subclass_keeps_its_attributes():
    model = make_td3(replay_buffer_class=PrioritizedBuffer, gradient_steps=0).learn(20)
    model.replay_buffer.priorities[3] = 5
    saved, loaded = reload_buffer(model)
    assert type(loaded) is PrioritizedBuffer and loaded.priorities[3] == 5
    assert_same_transitions(loaded, saved)


def test_her_buffer_keeps_infos_and_samples():
    model = make_td3(
        BitFlippingEnv(3, continuous=True, max_steps=3),
        "MultiInputPolicy",
        replay_buffer_class=stable_baselines3.HerReplayBuffer,
        replay_buffer_kwargs={"copy_info_dict": True, "goal_selection_strategy": "final"},
        gradient_steps=0,
    )
    saved, loaded = reload_buffer(model.learn(20))
    np.testing.assert_equal(loaded.infos[:20].tolist(), saved.infos[:20].tolist())
    assert loaded.goal_selection_strategy is saved.goal_selection_strategy and len(loaded.sample(4).rewards) == 4


def test_arrays_take_the_dtype_of_the_model():
    file = save_to_memory(make_td3(gradient_steps=0).learn(20).save_replay_buffer)
    env = PointMassEnv()
    env.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    (model := make_td3(env)).load_replay_buffer(file)
    assert model.replay_buffer.observations.dtype == np.float64 and model.replay_buffer.observations[:20].all()


def test_other_n_envs_raises():
    with pytest.raises(ValueError, match="has n_envs=1, expected n_envs=2"):
        make_td3(make_point_mass_vec_env(2)).load_replay_buffer(save_to_memory(make_td3().save_replay_buffer))


@pytest.mark.parametrize(("name", "value", "message"), [("pos", -1, "pos="), ("buffer_size", 10**14, "GB of memory")])
def test_invalid_setting_raises(name, value, message):
    model = make_td3(gradient_steps=0).learn(20)
    file = replace_node(save_to_memory(model.save_replay_buffer), "buffer", "settings", name, node=value)
    with pytest.raises(ValueError, match=message):
        model.load_replay_buffer(file)


def test_missing_array_raises():
    model = make_td3(gradient_steps=0).learn(300)
    with pytest.raises(ValueError, match="is missing"):
        model.load_replay_buffer(replace_members(save_to_memory(model.save_replay_buffer), {"sb3_dpg/data/0": None}))


def test_sb3_buffer_file_passed_to_load_is_identified():
    sb3_model = stable_baselines3.TD3("MlpPolicy", PointMassEnv(), buffer_size=10, policy_kwargs={"net_arch": [2]})
    with pytest.raises(ValueError, match="plain pickle, as Stable-Baselines3's save_replay_buffer writes"):
        type(make_td3()).load(save_to_memory(sb3_model.save_replay_buffer))
