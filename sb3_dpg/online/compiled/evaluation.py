"""Compiled evaluation episodes for SB3's `EvalCallback`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dpg.common.actions import ActionBounds, unscale_actions
from sb3_dpg.common.callbacks import is_builtin_eval_callback
from sb3_dpg.common.compiled_env import CompiledEnvSpec, step_compiled_env, write_observation
from sb3_dpg.jit.compilation import bind_kernel, kernel
from sb3_dpg.online.base_policy import OnlinePolicy
from sb3_dpg.online.compiled.sampling import PrefetchedSamples
from sb3_dpg.online.compiled.wrapped_env import EpisodeInfo, WrappedEnv
from sb3_dpg.online.encoder import Scaler, write_features
from sb3_dpg.online.features.feature_map import FeatureMap
from sb3_dpg.online.network import Network, forward
from sb3_dpg.online.vector_ops import copy_into


@kernel
def _run_eval_episode(
    actor: Network,
    feature_map: FeatureMap,
    scaler: Scaler,
    action_bounds: ActionBounds,
    env_spec: CompiledEnvSpec,
    observation: np.ndarray,
    actions: np.ndarray,
    state: np.ndarray,
    uniform_samples: np.ndarray,
    rewards: np.ndarray,
) -> tuple[int, bool]:
    """Follow mu(s) from `state` until termination, a non-finite action or `len(rewards)` steps.

    :param observation: Work array, shape (n_inputs,).
    :param actions: Work array, shape (1, action_dim).
    :return: The number of steps, and whether the episode terminated.
    """
    for step in range(len(rewards)):
        write_observation(state, observation)
        write_features(actor, feature_map, scaler, observation, 0)
        copy_into(actions[0], forward(actor, 0))
        if not unscale_actions(action_bounds, actions, actions):
            return step, False
        rewards[step], terminated = step_compiled_env(env_spec, state, actions[0], uniform_samples[step])
        if terminated:
            return step + 1, True
    return len(rewards), False


class VecEpisodeRunner(VecEnvWrapper):
    """A wrapper of `callback.eval_env` whose `step`, during an evaluation, ignores the action and runs a full episode.

    SB3's `evaluate_policy` reads the episode's return and length from the `Monitor` info, so its results are unchanged.
    """

    def __init__(self, callback: EvalCallback, wrapped_env: WrappedEnv, policy: OnlinePolicy) -> None:
        super().__init__(callback.eval_env)
        self._callback, self._wrapped_env, self._policy = callback, wrapped_env, policy
        self._n_calls_at_evaluation = -1
        self._n_episodes_done = 0

    def reset(self) -> VecEnvObs:
        """Reset the wrapped env."""
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        """Run one episode during an evaluation. Otherwise, e.g. for a child callback, take one ordinary step."""
        callback = self._callback
        is_evaluation_due = callback.eval_freq > 0 and callback.n_calls % callback.eval_freq == 0
        if is_evaluation_due and self._n_calls_at_evaluation != callback.n_calls:
            self._n_calls_at_evaluation, self._n_episodes_done = callback.n_calls, 0
        if self._n_calls_at_evaluation != callback.n_calls or self._n_episodes_done >= callback.n_eval_episodes:
            return self.venv.step_wait()
        self._n_episodes_done += 1
        episode_info = self._run_episode()
        return self.venv.reset(), np.array([episode_info["r"]]), np.array([True]), [{"episode": episode_info}]

    def _run_episode(self) -> EpisodeInfo:
        wrapped, policy, env = self._wrapped_env, self._policy, self._wrapped_env.env
        max_steps = wrapped.get_max_episode_steps() - wrapped.get_elapsed_steps()
        uniform_samples, rewards = np.empty((max_steps, env.compiled_spec.n_uniform_samples)), np.empty(max_steps)
        sample_block = PrefetchedSamples(env.np_random, env.np_random.random, uniform_samples)
        n_steps, terminated = bind_kernel(
            _run_eval_episode,
            policy.make_network("actor"),
            policy.actor_features,
            policy.make_scaler(),
            policy.action_bounds,
            env.compiled_spec,
            np.zeros(policy.flattener.size),
            np.zeros((1, len(env.compiled_spec.action))),
            env.state,
            uniform_samples,
            rewards,
        )()
        sample_block.restore_rng(n_steps)
        if n_steps < max_steps and not terminated:
            policy.predict(env._get_observation())  # raises DivergenceError
        (episode_info,) = wrapped.record_steps(rewards[:n_steps].tolist(), episode_ends=[n_steps], n_infos=1)
        wrapped.monitor.needs_reset = True
        return episode_info


def _make_episode_runner(callback: Any, policy: OnlinePolicy) -> VecEpisodeRunner | None:
    """Return a runner for `callback`, or None if compiled episodes could differ from its own."""
    if not is_builtin_eval_callback(callback) or callback.model.is_prediction_overridden():
        return None
    eval_env = callback.eval_env
    wrapped_envs = WrappedEnv.from_vec_env(eval_env)
    if wrapped_envs is None or len(wrapped_envs) != 1 or wrapped_envs[0].time_limit is None:
        return None
    if eval_env.observation_space != policy.observation_space or eval_env.action_space != policy.action_space:
        return None
    samples_actions = not callback.deterministic and policy.log_std_name is not None
    if samples_actions or callback.render or callback.model.get_vec_normalize_env() is not None:
        return None
    return VecEpisodeRunner(callback, wrapped_envs[0], policy)


@contextlib.contextmanager
def use_compiled_evaluation(callbacks: list[BaseCallback], policy: OnlinePolicy) -> Iterator[None]:
    """Wrap the `eval_env` of each eligible evaluation callback in a `VecEpisodeRunner`, and unwrap it on exit."""
    patched_callbacks: list[Any] = []
    callback: Any
    for callback in callbacks:
        if (runner := _make_episode_runner(callback, policy)) is not None:
            callback.eval_env = runner
            patched_callbacks.append(callback)
    try:
        yield
    finally:
        for callback in patched_callbacks:
            callback.eval_env = callback.eval_env.venv
