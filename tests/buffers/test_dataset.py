"""Reading logged transitions, and adding them to a replay buffer."""

import copy

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dpg.buffers.dataset import read_dataset
from sb3_dpg.buffers.replay import DPGReplayBuffer, append_dataset
from sb3_dpg.common.observations import as_dict
from tests.helpers import DictObsEnv, ImageObsEnv, PointMassEnv, collect_random_dataset

ACTION_SPACE = spaces.Box(np.float32([0.1, 280]), np.float32([0.7, 320]))


def read(dataset, env):
    return read_dataset(dataset, env.observation_space, env.action_space)


def assert_same_transitions(actual, expected):
    np.testing.assert_equal(tuple(actual), tuple(expected))


def set_value(key, index, value, dtype=np.float64):
    def edit(dataset):
        dataset[key] = dataset[key].astype(dtype)
        dataset[key][index] = value

    return edit


def test_actions_are_normalized_and_dataset_is_unchanged():
    dataset = collect_random_dataset(env := PointMassEnv(ACTION_SPACE), 30)
    set_value("actions", slice(3), [[0.1, 320], [0.7, 280], [0.55, 300]])(dataset)  # float32(0.7) < 0.7
    original = copy.deepcopy(dataset)
    np.testing.assert_allclose(read(dataset, env).actions[:3], [[-1, 1], [1, -1], [0.5, 0]], atol=1e-6)
    np.testing.assert_equal(dataset, original)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (set_value("rewards", 7, np.nan), r"dataset\['rewards'\] is NaN in row 7"),
        (set_value("rewards", 7, None, object), r"dataset\['rewards'\] is NaN in row 7"),
        (set_value("rewards", 8, "n/a", object), r"dataset\['rewards'\] must be numeric, got 'n/a' in row 8"),
        (set_value("next_observations", (29, 1), np.inf), r"dataset\['next_observations'\] is infinite in row 29"),
        (set_value("observations", (3, 0), 1e20), r"dataset\['observations'\] is beyond 1e\+15 in magnitude in row 3"),
        (set_value("actions", (11, 1), 320.01), r"dataset\['actions'\] must be within .*320.01.* in row 11"),
        (set_value("terminals", 4, 0.99), r"dataset\['terminals'\] must be 0 or 1, got 0.99 in row 4"),
        (lambda data: data.update(actions=data["actions"][1:]), r"'actions'\] must have shape \(30, 2\).*\(29, 2\)"),
        (lambda data: data.update(observations=data["observations"].T), r"'observations'\] must have shape \(30, 2\)"),
        (lambda data: data.update(actions=[*data["actions"][1:], [0.5]]), r"'actions'\] has shape \(1,\) in row 29"),
        (lambda data: data.update(timeouts=False), r"'timeouts'\] must be an array with one row per transition"),
        (lambda data: data.update(dones=data.pop("terminals")), r"lacks the keys \['terminals'\]"),
        (lambda data: data.update({key: array[:0] for key, array in data.items()}), "at least one transition"),
    ],
)
def test_invalid_value_is_rejected_by_key_and_row(edit, message):
    edit(dataset := collect_random_dataset(env := PointMassEnv(ACTION_SPACE), 30))
    with pytest.raises(ValueError, match=message):
        read(dataset, env)


@pytest.mark.parametrize(
    ("value", "message"), [(4, "in Discrete"), (7, "in Discrete"), (5.5, "representable as int64")]
)
def test_invalid_category_is_rejected_by_key_and_row(value, message):
    dataset = collect_random_dataset(env := DictObsEnv(), 10)
    set_value("side", 6, value)(dataset["observations"])
    with pytest.raises(ValueError, match=rf"dataset\['observations'\]\['side'\] must be {message}.* in row 6"):
        read(dataset, env)
    with pytest.raises(ValueError, match=r"dict of arrays with the keys \['point', 'side'\], got a ndarray"):
        read(dataset | {"observations": dataset["observations"]["point"]}, env)


def test_common_layouts_give_the_same_transitions(tmp_path):
    dataset = collect_random_dataset(env := PointMassEnv(spaces.Box(-2, 2, (1,))), 40)
    np.savez(tmp_path / "log.npz", **dataset)
    variants = [
        np.load(tmp_path / "log.npz"),
        {key: array.tolist() for key, array in dataset.items()},
        dataset | {"actions": dataset["actions"][:, 0], "rewards": dataset["rewards"][:, None], "infos/qpos": None},
        dataset | {"terminals": dataset["terminals"].astype(np.float32)},
        {key: array for key, array in dataset.items() if key != "timeouts"},  # resets show in the observations
    ]
    for variant in variants:
        assert_same_transitions(read(variant, env), read(dataset, env))


def test_channel_last_images_are_transposed():
    dataset = collect_random_dataset(env := ImageObsEnv(), 5)
    transposed = {key: dataset[key].transpose(0, 2, 3, 1) for key in ("observations", "next_observations")}
    assert_same_transitions(read(dataset | transposed, env), read(dataset, env))


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("env", [PointMassEnv(termination_bound=1.0), DictObsEnv()])
def test_minari_dataset_equals_its_mapping(env, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset, episodes = collect_random_dataset(env, 40), []
    dataset["timeouts"][-1] = True
    for rows in np.split(np.arange(40), np.flatnonzero(dataset["terminals"] | dataset["timeouts"])[:-1] + 1):
        observations = {
            key: np.concatenate([array[rows], as_dict(dataset["next_observations"])[key][rows[-1:]]])
            for key, array in as_dict(dataset["observations"]).items()
        }
        columns = (dataset[key][rows] for key in ("actions", "rewards", "terminals", "timeouts"))
        fields = dict(zip(("actions", "rewards", "terminations", "truncations"), columns, strict=True))
        episodes.append(EpisodeBuffer(observations=observations.get(None, observations), **fields))
    stored = minari.create_dataset_from_buffers(
        "log-v0", episodes, observation_space=env.observation_space, action_space=env.action_space
    )
    assert_same_transitions(read(stored, env), read(dataset, env))


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("optimize_memory_usage", [False, True])
def test_n_step_samples_match_the_dataset(n_envs, optimize_memory_usage):
    env = PointMassEnv(termination_bound=1.0)
    buffer = DPGReplayBuffer(60, env.observation_space, env.action_space, "cpu", n_envs, optimize_memory_usage)
    for seed in (1, 0):  # the second dataset wraps around
        append_dataset(buffer, read(dataset := collect_random_dataset(env, 50, seed), env))
    batch, sampled_rows = buffer.sample_batch(np.random.default_rng(0), 1000, 0.5, n_steps=2), set()
    last_rows = {49} if n_envs == 1 else {16, 33, 49}
    for obs, action, reward, next_obs, discount in zip(*batch, strict=True):
        for row in np.flatnonzero((dataset["observations"] == obs).all(1)):
            sampled_rows.add(row)
            is_single = dataset["terminals"][row] or dataset["timeouts"][row] or row in last_rows
            is_single |= row == 0 and n_envs == 3 and discount == 0.5  # its repetition pads the last env's rows
            last_row = row + (not is_single)
            assert reward == pytest.approx(
                dataset["rewards"][row] + (not is_single) * 0.5 * dataset["rewards"][last_row]
            )
            assert discount == (0.5 if is_single else 0.25) * (not dataset["terminals"][last_row])
            np.testing.assert_equal(
                (action, next_obs), (dataset["actions"][row], dataset["next_observations"][last_row])
            )
    assert len(sampled_rows) == 50 and dataset["terminals"].any()


@pytest.mark.parametrize("buffer_class", [DPGReplayBuffer, ReplayBuffer])
def test_dataset_is_added_once_and_must_fit(buffer_class):
    env = gym.make("Pendulum-v1")
    buffer = buffer_class(50, env.observation_space, env.action_space, "cpu")
    dataset = collect_random_dataset(env, 20)
    for _ in range(2):
        append_dataset(buffer, read(dataset, env))
    with pytest.raises(ValueError, match="buffer_size must be >= 51, got buffer_size=50"):
        append_dataset(buffer, read(collect_random_dataset(env, 51), env))
    assert buffer.size() == 20
    np.testing.assert_array_equal(buffer.actions[:20, 0], dataset["actions"] / 2)
    assert buffer.timeouts[:20, 0].tolist() == buffer.dones[:20, 0].tolist() == [0] * 19 + [1]
