"""The envs that were added for Table 1 of Lillicrap et al. 2016."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from sb3_dpg.envs.linkage import Arm, Cart


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("name", ["Cart", "CartpoleParallelDouble", "Reacher1", "FixedReacher3", "PuckArm"])
def test_linkage_follows_gymnasium_api(name):
    env = gym.make(f"sb3_dpg/{name}-v0").unwrapped
    check_env(env, skip_render_check=True, skip_close_check=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(env)).reset(seed=1)[0], env.reset(seed=1)[0])


@pytest.mark.parametrize("n_links", [1, 2, 3])
def test_arm_reward_matches_forward_kinematics(n_links):
    env, action = Arm(n_links, is_target_fixed=True), np.full(n_links, 0.5)
    env.reset(seed=0)
    for _ in range(10):
        observation, reward, *_ = env.step(action)
    headings = np.cumsum(env.data.qpos)
    error = np.array([0.8, -0.6]) - [np.sin(headings).mean(), np.cos(headings).mean()]
    assert headings[-1] > 0.1
    np.testing.assert_allclose(observation[-2:], error, atol=1e-9)
    assert reward == pytest.approx(-np.linalg.norm(error) - 0.01 * 0.25 * n_links)


def test_arm_hits_puck():
    env = Arm(1, has_puck=True)
    env.reset(seed=0)
    env.set_state(np.array([0, 0.2, 0.7]), np.zeros(3))
    for _ in range(15):
        env.step(np.ones(1))
    assert env.data.qpos[1] > 0.4


def test_cart_accelerates_by_newtons_law():
    env = Cart()
    env.reset(seed=0)
    env.set_state(np.zeros(1), np.zeros(1))
    observation, reward, *_ = env.step(np.array([5.0]))  # clipped to 1, which is 10 N
    assert observation[1] == pytest.approx(10 * 0.04, rel=0.01)
    assert reward == pytest.approx(-observation[0] - 0.01)


def test_parallel_poles_fall_independently():
    env = Cart((1.0, 0.3))
    env.reset(seed=0)
    env.set_state(np.array([0, 0.01, -0.01]), np.zeros(3))
    for _ in range(10):
        env.step(np.zeros(1))
    long_pole_angle, short_pole_angle = env.data.qpos[1:]
    assert 0.02 < long_pole_angle < -short_pole_angle


@pytest.mark.parametrize(
    ("env_class", "kwargs"), [(Arm, {"n_links": 0}), (Arm, {"has_puck": "no"}), (Cart, {"pole_lengths": ['1"/>']})]
)
def test_invalid_linkage_argument_raises(env_class, kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        env_class(**kwargs)


def test_hard_cheetah_collapses_without_torques():
    heights = []
    for env_id in ("HalfCheetah-v5", "sb3_dpg/HardCheetah-v0"):
        env = gym.make(env_id)
        env.reset(seed=0)
        heights.append([env.step(np.zeros(6))[0][0] for _ in range(40)][-1])
    assert heights[1] < heights[0] - 0.1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*DISPLAY")
@pytest.mark.parametrize(("name", "is_fixed"), [("DmBringBall", False), ("DmFixedBringBall", True)])
def test_dm_control_initial_state(name, is_fixed):
    pytest.importorskip("dm_control")
    env = gym.make(f"sb3_dpg/{name}-v0")
    first, second, repeated = (env.reset(seed=seed)[0] for seed in (3, None, 3))
    assert first.shape == (44,) and np.array_equal(first, repeated)
    assert np.array_equal(first, second) == is_fixed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*DISPLAY")
@pytest.mark.parametrize("name", ["DmFixedBringBall", "DmFixedReachSite"])
def test_fixed_initial_state_is_not_at_the_goal(name):
    pytest.importorskip("dm_control")
    env = gym.make(f"sb3_dpg/{name}-v0")
    env.reset()
    assert env.step(np.zeros(env.action_space.shape))[1] < 1e-3


@pytest.mark.slow
def test_racetrack_rewards_speed_and_penalizes_leaving_the_road():
    pytest.importorskip("highway_env")
    env = gym.make("sb3_dpg/Racetrack-v0")
    env.reset(seed=0)
    observation, reward, terminated, *_ = env.step(np.array([1, 0], np.float32))
    assert reward == pytest.approx(11, rel=0.01)  # 10 m/s, and 5 m/s^2 for 0.2 s
    assert observation in env.observation_space and observation[-1] == pytest.approx(11 / 40)
    for _ in range(50):
        _, reward, terminated, *_ = env.step(np.array([0, 0.2], np.float32))
        if terminated:
            break
    assert terminated and reward == -1
