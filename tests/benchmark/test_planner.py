import functools

import numpy as np
import pytest

from benchmark import planner


@pytest.mark.slow
def test_planner_swings_up_pendulum():
    assert planner.run_planner_episode("Pendulum-v1", 0).episode_return > -300
    assert planner.run_random_episode("Pendulum-v1", 0).episode_return < -700


@pytest.mark.slow
def test_planner_balances_pole_with_constant_reward(monkeypatch):
    monkeypatch.setattr(planner.gym, "make", functools.partial(planner.gym.make, max_episode_steps=100))
    assert planner.run_planner_episode("InvertedPendulum-v5", 0).episode_return == 100


@pytest.mark.parametrize("is_constant", [False, True])
def test_random_policies_rarely_hit_octopus_arm_target(is_constant):
    episodes = [planner.run_random_episode("sb3_dpg/OctopusArm-v0", seed, is_constant) for seed in range(20)]
    assert sum(episode.terminated for episode in episodes) <= 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*DISPLAY")
@pytest.mark.parametrize("env_id", ["Hopper-v5", "sb3_dpg/PuckArm-v0", "sb3_dpg/DmReachSite-v0"])
def test_simulated_plan_has_the_envs_return(env_id):
    if "/Dm" in env_id:
        pytest.importorskip("dm_control")
    env, simulator = (planner.gym.make(env_id).unwrapped for _ in range(2))
    for instance in (env, simulator):
        instance.reset(seed=0)
    actions = np.random.default_rng(0).uniform(-0.3, 0.3, (10, *env.action_space.shape))
    for action in actions[:5]:
        env.step(action)
    planner._evaluate_plan(simulator, env, -actions, None)  # must leave no state behind
    result = planner._evaluate_plan(simulator, env, actions[5:], None)
    expected_return = sum(env.step(planner._apply_feedback(env, action))[1] for action in actions[5:])
    assert result == (5, pytest.approx(expected_return, rel=1e-9))


def test_only_missing_reference_returns_are_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "N_RANDOM_EPISODES", 1)
    env_id = "sb3_dpg/FixedReacher1-v0"
    (tmp_path / "references.json").write_text(f'{{"{env_id}": [-150.0, -20.0]}}')
    planner.measure_reference_returns([env_id], tmp_path)
    distance = np.linalg.norm(planner.gym.make(env_id).reset(seed=0)[0][-2:])  # constant without torques
    assert planner.read_reference_returns(tmp_path, {}) == {
        env_id: (-150, -20, pytest.approx(-100 * distance, abs=0.01))
    }
