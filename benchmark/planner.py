"""The reference policies of Lillicrap et al.'s normalised score: uniformly random (0), a planner (1), and no action.

The planner is model-predictive control by the cross-entropy method, on the true simulator. The paper used iLQG.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

from sb3_dpg.benchmark.suites import Suite
from sb3_dpg.serialization import archive

N_PLANS, N_ELITES, N_KNOTS, N_ITERATIONS = 32, 4, 8, 5
HORIZON_SECONDS = 0.7
N_PLANNER_EPISODES, N_SHORT_PLANNER_EPISODES, N_RANDOM_EPISODES = 3, 20, 100

_REFERENCES_FILE_NAME = "references.json"
_MIN_REFERENCE_GAP = 1.0


class EpisodeResult(NamedTuple):
    """The return of an episode, and whether it ended by termination rather than truncation."""

    episode_return: float
    terminated: bool


class ReferenceReturns(NamedTuple):
    """The mean returns of the reference policies on one env. NaN is a value that has not been measured."""

    random: float = math.nan
    planner: float = math.nan
    zero_action: float = math.nan

    def normalize(self, returns: np.ndarray) -> np.ndarray:
        """Scale `returns` so that the random policy scores 0 and the planner 1.

        The scores are NaN if the planner is no better than the random policy, as it can be with a sparse reward.
        """
        gap = self.planner - self.random
        return (returns - self.random) / (gap if gap >= _MIN_REFERENCE_GAP else math.nan)


class _TerminalCost(NamedTuple):
    """The weighted distance of a plan's final state from the initial pose at rest."""

    position_weights: tuple[float, ...]
    velocity_weights: tuple[float, ...]
    plan_std: float
    """The initial standard deviation of the sampled plans, as a fraction of the action range."""

    def evaluate(self, simulator: Any) -> float:
        position_errors = (simulator.data.qpos - simulator.init_qpos) * self.position_weights
        return math.hypot(*position_errors, *simulator.data.qvel * self.velocity_weights)


_TERMINAL_COSTS = {
    "InvertedPendulum-v5": _TerminalCost((0, 100), (10, 10), 0.1),
    "Hopper-v5": _TerminalCost((0, 50, 100, 0, 0, 0), (0, 0, 5, 0, 0, 0), 0.3),
}
"""For envs in which a fall is inevitable long before the reward shows it. Hopper's leaves the forward motion free."""

_PD_GAINS = {"Hopper-v5": (1.5, 0.1)}
"""For envs whose joints collapse under constant torques. A plan's actions are added to a PD controller's."""


def _apply_feedback(env: Any, action: np.ndarray) -> np.ndarray:
    """Return `action` plus the torques that pull the actuated joints of the unwrapped `env` to 0, if it has gains."""
    if env.spec.id not in _PD_GAINS:
        return action
    (position_gain, velocity_gain), joints = _PD_GAINS[env.spec.id], slice(-len(action), None)
    return (action - position_gain * env.data.qpos[joints] - velocity_gain * env.data.qvel[joints]).clip(-1, 1)


def _copy_state(simulator: Any, env: Any) -> None:
    """Set the state of `simulator` to that of `env`. Both are unwrapped, and were reset with the same seed."""
    if isinstance(env, MujocoEnv):
        mujoco.mj_copyData(simulator.data, env.model, env.data)
    elif hasattr(env, "physics"):  # dm_control
        mujoco.mj_copyData(simulator.physics.data.ptr, env.physics.model.ptr, env.physics.data.ptr)
        simulator.physics.data.time = 0  # a manipulation task resets itself at its time limit
    else:
        simulator.state = np.array(env.state)


def _evaluate_plan(
    simulator: Any, env: Any, actions: np.ndarray, terminal_cost: _TerminalCost | None
) -> tuple[int, float]:
    """Simulate `actions` from the state of `env`, and return the sort key (steps before termination, return)."""
    _copy_state(simulator, env)
    plan_return = 0.0
    for step, action in enumerate(actions):
        _, reward, terminated, _, _ = simulator.step(_apply_feedback(simulator, action))
        plan_return += reward
        if terminated:
            return step, plan_return
    return len(actions), plan_return - (terminal_cost.evaluate(simulator) if terminal_cost else 0)


def run_planner_episode(env_id: str, seed: int) -> EpisodeResult:
    """Run one episode of receding-horizon control. A plan is `N_KNOTS` actions, each repeated for several steps."""
    env, simulator, rng = gym.make(env_id), gym.make(env_id).unwrapped, np.random.default_rng(seed)
    base_env: Any = env.unwrapped
    env.reset(seed=seed)
    simulator.reset(seed=seed)
    low, high = base_env.action_space.low, base_env.action_space.high
    action_repeat = max(round(HORIZON_SECONDS / base_env.dt / N_KNOTS), 1)
    terminal_cost = _TERMINAL_COSTS.get(env_id)
    initial_std = (high - low) * (terminal_cost.plan_std if terminal_cost else 1 / 3)

    def evaluate_plan(plan: np.ndarray) -> tuple[int, float]:
        return _evaluate_plan(simulator, base_env, plan.repeat(action_repeat, axis=0), terminal_cost)

    best_plan, episode_return = np.zeros((N_KNOTS, len(low))), 0.0
    while True:
        mean, std = best_plan, initial_std * np.ones_like(best_plan)
        for _ in range(N_ITERATIONS):
            samples = rng.normal(mean, std, (N_PLANS - 1, *best_plan.shape))
            plans = np.concatenate([[best_plan], samples]).clip(low, high)
            elites = np.array(sorted(plans, key=evaluate_plan)[-N_ELITES:])
            best_plan, mean, std = elites[-1], elites.mean(axis=0), (std + elites.std(axis=0)) / 3
        for _ in range(action_repeat):
            _, reward, terminated, truncated, _ = env.step(_apply_feedback(base_env, best_plan[0]))
            episode_return += float(reward)
            if terminated or truncated:
                return EpisodeResult(episode_return, terminated)
        best_plan = np.concatenate([best_plan[1:], 0 * best_plan[:1]])


def _run_open_loop_episode(env: gym.Env, seed: int, get_action: Callable[[], np.ndarray]) -> EpisodeResult:
    episode_return, terminated, truncated = 0.0, False, False
    env.reset(seed=seed)
    while not (terminated or truncated):
        _, reward, terminated, truncated, _ = env.step(get_action())
        episode_return += float(reward)
    return EpisodeResult(episode_return, terminated)


def run_random_episode(env_id: str, seed: int, is_constant: bool = False) -> EpisodeResult:
    """Run one episode of uniformly random actions, or of a single random action if `is_constant`."""
    env = gym.make(env_id)
    env.action_space.seed(seed)
    constant_action = env.action_space.sample()
    return _run_open_loop_episode(env, seed, (lambda: constant_action) if is_constant else env.action_space.sample)


def run_zero_action_episode(env_id: str, seed: int) -> EpisodeResult:
    """Run one episode of the do-nothing policy, whose action is always 0."""
    env = gym.make(env_id)
    action = np.zeros_like(env.action_space.sample())
    return _run_open_loop_episode(env, seed, lambda: action)


def _read_references_file(directory: Path) -> dict[str, list[float]]:
    path = directory / _REFERENCES_FILE_NAME
    return json.loads(path.read_bytes()) if path.exists() else {}


def read_reference_returns(directory: Path, suite: Suite) -> dict[str, ReferenceReturns]:
    """Return the stored reference returns by env id. The envs that `scored_as` lists under an env share its values."""
    return {
        env_id: ReferenceReturns(*returns)
        for measured_id, returns in _read_references_file(directory).items()
        for env_id in (measured_id, *suite.get("scored_as", {}).get(measured_id, ()))
    }


def measure_reference_returns(env_ids: list[str], directory: Path) -> None:
    """Measure the reference returns of `env_ids` that `directory` lacks, and store each as soon as it is known."""
    for env_id in env_ids:
        # The return of a short episode depends strongly on its initial state.
        is_short = (gym.spec(env_id).max_episode_steps or 0) < 1000
        policies: list[tuple[Callable[[str, int], EpisodeResult], int]] = [  # in the order of `ReferenceReturns`
            (run_random_episode, N_RANDOM_EPISODES),
            (run_planner_episode, N_SHORT_PLANNER_EPISODES if is_short else N_PLANNER_EPISODES),
            (run_zero_action_episode, N_RANDOM_EPISODES),
        ]
        returns = _read_references_file(directory).get(env_id, [])
        for run_episode, n_episodes in policies[len(returns) :]:
            mean_return = np.mean([run_episode(env_id, seed).episode_return for seed in range(n_episodes)])
            returns.append(round(float(mean_return), 2))
            references = _read_references_file(directory) | {env_id: returns}
            with archive.atomic_write(directory / _REFERENCES_FILE_NAME) as file:
                file.write(json.dumps(references).encode() + b"\n")
