import io

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dpg import LayerNormTD3
from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.serialization.replay_buffer import load_buffer, save_buffer
from tests.helpers import DEEP_CLASSES, ImageObsEnv, PointMassEnv, make_small_model

IMAGES, ACTIONS = spaces.Box(0, 255, (1, 40, 40), np.uint8), spaces.Box(-1, 1, (1,))
EPISODE_STATUSES = st.lists(
    st.lists(st.sampled_from(["", "", "terminated", "truncated"]), min_size=2, max_size=2), min_size=1, max_size=25
)


def fill_buffers(buffers, episode_statuses):
    """Add one row per entry, with the step id as the action. Return (frame, next frame, status) by step id."""
    frames, counter, steps = np.array([0, 1]), 2, {}
    for row, statuses in enumerate(episode_statuses):
        next_frames, counter = counter + np.arange(2), counter + 4
        step_ids, dones = 2 * row + np.arange(2), np.array(statuses) != ""
        obs, next_obs = (
            np.broadcast_to(values[:, None, None, None], (2, *IMAGES.shape)) for values in (frames, next_frames)
        )
        for buffer in buffers:
            buffer.add(
                obs,
                next_obs,
                step_ids[:, None],
                step_ids + 0.5,
                dones,
                [{"TimeLimit.truncated": x == "truncated"} for x in statuses],
            )
        steps |= {step_ids[env]: (frames[env], next_frames[env], statuses[env]) for env in range(2)}
        frames = np.where(dones, next_frames + 2, next_frames)
    return steps


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(EPISODE_STATUSES, st.integers(1, 9))
def test_shared_next_observations_match_sb3_buffer(episode_statuses, n_rows):
    buffer, reference = (
        algorithm_class(2 * n_rows, IMAGES, ACTIONS, "cpu", 2) for algorithm_class in (DPGReplayBuffer, ReplayBuffer)
    )
    fill_buffers([buffer, reference], episode_statuses)
    samples = buffer.sample(200)
    rows, envs = np.divmod(samples.actions.numpy()[:, 0].astype(int), 2)
    rows %= n_rows
    np.testing.assert_array_equal(samples.observations, reference.observations[rows, envs])
    np.testing.assert_array_equal(samples.next_observations, reference.next_observations[rows, envs])
    np.testing.assert_array_equal(samples.dones[:, 0], (reference.dones * (1 - reference.timeouts))[rows, envs])
    assert len(set(zip(rows, envs, strict=True))) == 2 * reference.size()
    assert len(buffer.next_observations.boundary_observations) <= reference.dones.sum() + 2


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(EPISODE_STATUSES, st.integers(1, 9), st.integers(1, 4), st.sampled_from([1, 0.5, 0.3]))
def test_n_step_returns_stop_at_episode_ends_and_at_the_newest_step(episode_statuses, n_rows, n_steps, fraction):
    buffer = DPGReplayBuffer(2 * n_rows, IMAGES, ACTIONS, "cpu", 2)
    steps = fill_buffers([buffer], episode_statuses)
    batch = buffer.gather_batch(buffer.sample_indices(np.random.default_rng(0), 30, 0.5, n_steps, 1, fraction))
    for _, action, reward, next_frames, discount in zip(*batch, strict=True):
        chain = [int(action[0])]
        age = len(episode_statuses) - 1 - chain[0] // 2
        max_steps = n_steps if age < fraction * min(n_rows, len(episode_statuses)) else 1
        while len(chain) < max_steps and not steps[chain[-1]][2] and chain[-1] + 2 in steps:
            chain.append(chain[-1] + 2)
        assert reward == sum(0.5**delay * (step_id + 0.5) for delay, step_id in enumerate(chain))
        assert next_frames[0, 0, 0] == steps[chain[-1]][1]
        assert discount == (0 if steps[chain[-1]][2] == "terminated" else 0.5 ** len(chain))


@pytest.mark.parametrize("recency", [1, 1.5, 3])
@pytest.mark.parametrize("n_added", [1, 5, 8, 11])
def test_recency_age_and_env_distribution(n_added, recency):
    buffer, n_rows = DPGReplayBuffer(16, IMAGES, ACTIONS, "cpu", 2), min(n_added, 8)
    fill_buffers([buffer], [["", ""]] * n_added)
    rng = np.random.default_rng(0)
    step_ids = np.concatenate([buffer.sample_batch(rng, 500, 0.5, recency=recency).actions[:, 0] for _ in range(40)])
    frequencies = np.bincount(2 * n_added - 1 - step_ids.astype(int)).reshape(n_rows, 2) / len(step_ids)
    expected_by_age = np.diff(np.linspace(0, 1, n_rows + 1) ** (1 / recency))
    np.testing.assert_allclose(frequencies, np.outer(expected_by_age, [0.5, 0.5]), atol=0.01)


@pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)
def test_recency_survives_save_and_load(algorithm_class, tmp_path):
    make_small_model(algorithm_class, recency=2, learning_starts=398).save(tmp_path / "model")
    model = algorithm_class.load(tmp_path / "model", PointMassEnv()).learn(400)
    model.replay_buffer.actions[:300], model.replay_buffer.actions[300:] = 0, 1
    assert model._sample_batch(10_000, model._rng).actions.mean() == pytest.approx(0.5, abs=0.02)


def test_td3_extends_the_recent_half_of_a_batch_unless_n_steps_is_given(tmp_path):
    def get_one_step_fraction(model):
        discounts = model._sample_batch(10_000, model._rng).discounts
        return np.isclose(discounts, model.gamma).mean()

    model = make_small_model(LayerNormTD3, "Pendulum-v1", learning_starts=2000).learn(1990)
    assert get_one_step_fraction(model) == pytest.approx(0.5 + 1990 ** (-1 / 3), abs=0.02)  # the newest has one step
    model.save(tmp_path / "model", include=["replay_buffer"])
    assert LayerNormTD3.load(tmp_path / "model").n_step_fraction == 0.125
    assert get_one_step_fraction(LayerNormTD3.load(tmp_path / "model", n_steps=3, recency=1)) < 0.01
    assert make_small_model(LayerNormTD3, n_steps=3).n_step_fraction == 1


def test_td3_extends_all_transitions_after_a_termination(tmp_path):
    model = make_small_model(LayerNormTD3, "InvertedPendulum-v5", learning_starts=300).learn(1)
    assert model._get_n_step_fraction() == 0.125
    model.learn(200).save(tmp_path / "model")
    assert model._get_n_step_fraction() == LayerNormTD3.load(tmp_path / "model")._get_n_step_fraction() == 1


def test_offline_training_ignores_the_order_of_the_buffer():
    model = make_small_model(LayerNormTD3)
    model.replay_buffer = make_small_model(LayerNormTD3, learning_starts=400).learn(400).replay_buffer
    model.replay_buffer.actions[:300], model.replay_buffer.actions[300:] = 0, 1
    assert model._sample_batch(10_000, model._rng).actions.mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)
def test_invalid_recency_raises(algorithm_class):
    for kwargs in ({"recency": 0.5}, {"recency": 2, "replay_buffer_class": ReplayBuffer}):
        with pytest.raises(ValueError, match="recency"):
            make_small_model(algorithm_class, **kwargs)
    model = make_small_model(algorithm_class, recency=2, n_steps=1)
    model.replay_buffer = ReplayBuffer(100, model.observation_space, model.action_space, "cpu")
    with pytest.raises(ValueError, match="recency=1"):
        model.learn(20)


@pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)
def test_storage_is_allocated_lazily(algorithm_class, tmp_path):
    model = make_small_model(algorithm_class, ImageObsEnv(), "CnnPolicy")
    assert "storage" not in vars(model.replay_buffer)
    model.learn(12).save(tmp_path / "model")
    loaded = algorithm_class.load(tmp_path / "model", buffer_size=10**12)
    np.testing.assert_array_equal(loaded.predict(model._last_obs)[0], model.predict(model._last_obs)[0])
    with pytest.raises(ValueError, match=r"GB of memory.*buffer_size"):
        loaded.set_env(ImageObsEnv())
        loaded.learn(5)


@pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)
def test_reset_truncates_the_unfinished_episode(algorithm_class):
    buffer = make_small_model(algorithm_class).learn(3).learn(3).replay_buffer
    assert buffer.dones[2, 0] == buffer.timeouts[2, 0] == 1


@pytest.mark.parametrize("source", ["add", "extend", "arrays", "file"])
@pytest.mark.parametrize("share_observations", [False, True])
def test_n_step_returns_stop_at_discontinuities(source, share_observations):
    space, rng = spaces.Dict({"constant": ACTIONS, "state": spaces.Box(0, 1000, (2,))}), np.random.default_rng(0)
    buffer = DPGReplayBuffer(40, space, ACTIONS, "cpu", 2, optimize_memory_usage=share_observations)
    step_ids, has_gap = np.arange(60.0).reshape(30, 2), rng.random((30, 2)) < 0.3
    obs, next_obs = (
        {"constant": np.zeros((30, 2, 1)), "state": np.stack([0 * states, states], 2)}
        for states in (step_ids, step_ids + 2 + 0.5 * has_gap)
    )
    arrays = step_ids[..., None], np.ones((30, 2)), np.zeros((30, 2))
    if source == "extend":
        buffer.extend(obs, next_obs, *arrays)
    elif source == "arrays":
        buffer.extend(*2 * [{key: 0 * array for key, array in obs.items()}], *arrays)
        exposed_obs, exposed_next_obs = buffer.observations["state"], buffer.next_observations["state"]
        buffer.sample_indices(rng, 500, 0.5, 4)
        for row in range(30):
            exposed_obs[row % 20] = obs["state"][row]
            exposed_next_obs[row % 20] = next_obs["state"][row]
    else:
        for row in range(30):
            row_obs = ({key: array[row] for key, array in batch.items()} for batch in (obs, next_obs))
            buffer.add(*row_obs, *(array[row] for array in arrays), [{}, {}])
    if source == "file":
        save_buffer(buffer, file := io.BytesIO(), "buffer")
        buffer = load_buffer(file, "buffer", space, ACTIONS, 2, False)
    batch = buffer.sample_batch(rng, 500, 0.5, 4)
    for sample, step_id in enumerate(batch.actions[:, 0].astype(int)):
        chain = [step_id]
        while len(chain) < 4 and chain[-1] < 58 and not has_gap.flat[chain[-1]]:
            chain.append(chain[-1] + 2)
        assert batch.discounts[sample] == 0.5 ** len(chain)
        assert batch.next_observations["state"][sample, 1] == chain[-1] + 2 + 0.5 * has_gap.flat[chain[-1]]
    assert len(set(batch.discounts)) == 4


@pytest.mark.parametrize("n_envs", [1, 2])
def test_extend_matches_sb3_buffer(n_envs):
    buffers = [buffer_class(10, ACTIONS, ACTIONS, "cpu", n_envs) for buffer_class in (DPGReplayBuffer, ReplayBuffer)]
    rng = np.random.default_rng(0)
    arguments = *rng.random((3, 12, n_envs, 1)), rng.random((12, n_envs)), rng.random((12, n_envs)) < 0.5
    for buffer in buffers:
        buffer.extend(*arguments, [[{"TimeLimit.truncated": row % 3 == 0}] * n_envs for row in range(12)])
    for name in ("pos", "full", "observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_array_equal(*(getattr(buffer, name) for buffer in buffers))
