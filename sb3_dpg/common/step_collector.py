"""One env step of any algorithm: its actions, its stored transition, its episode statistics and its updates."""

import abc
import copy
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from sb3_dpg.buffers.replay import DPGReplayBuffer, truncate_last_trajectory
from sb3_dpg.common.callbacks import CallbackSchedule
from sb3_dpg.common.interrupts import DeferredInterrupt
from sb3_dpg.common.noise import get_env_noises, reset_noise, vectorize_noise
from sb3_dpg.common.observations import as_dict, check_finite, check_finite_step
from sb3_dpg.common.overrides import is_overridden
from sb3_dpg.common.vec_env import StepFn, StepResult, VecRawObsRecorder, copy_as_numpy, insert_recorder, make_step_fn


class RolloutArgs(NamedTuple):
    """The arguments of `collect_rollouts` that take precedence over the model's attributes."""

    replay_buffer: Any
    learning_starts: int


class LearnContext:
    """State that lasts for one `learn` call and is never saved. `step_env` and `schedule` are unset outside `learn`."""

    step_env: StepFn
    schedule: CallbackSchedule

    def __init__(self) -> None:
        self.interrupt = DeferredInterrupt()
        self.raw_obs_recorder: VecRawObsRecorder | None = None
        self.log_interval: int | None = None
        self.step_in_progress = False
        self.is_pretraining = False
        self.rollout_args: RolloutArgs | None = None
        """The arguments of the `collect_rollouts` call in progress, if there is one."""
        self.can_cache_backend = False
        """Whether a chunk of steps is in progress in which no callback can modify the model."""
        self.cached_backend: Any = None
        """The deep family's back end, once it has been validated during such a chunk."""
        self.cached_predictor: Any = None
        """Likewise for its predictor."""

    def reset_backend_cache(self, *, enabled: bool) -> None:
        """Clear `cached_backend` and `cached_predictor`, and set `can_cache_backend` to `enabled`."""
        self.cached_backend, self.cached_predictor, self.can_cache_backend = None, None, enabled


class StepCollector(OffPolicyAlgorithm):
    """An `OffPolicyAlgorithm` that starts episodes and runs single steps. `RolloutCollector` adds the loop."""

    env: Any
    train_freq: Any
    _last_obs: Any
    _last_original_obs: Any
    _rng: np.random.Generator
    _learn_context: LearnContext
    _rollout_steps = 0
    _rollout_episodes = 0
    _skip_warmup = False
    """Whether `num_timesteps` was reset on an already trained model, as the Zoo does when it resumes training."""

    @property
    def _n_random_steps(self) -> int:
        """The number of initial timesteps with uniformly random actions."""
        return 0 if self._skip_warmup else (self._learn_context.rollout_args or self).learning_starts

    @property
    def _n_steps_without_updates(self) -> int:
        """The number of timesteps, and of stored transitions, that must be exceeded before the first update."""
        return self.learning_starts

    def is_prediction_overridden(self) -> bool:
        """Return whether the user has overridden `predict` of the model, or `predict` or `_predict` of the policy.

        If so, every action must come from `self.predict`, and not from a kernel or a precomputed result.
        """
        policy = self.policy
        return is_overridden(self, "predict") or is_overridden(policy, "predict") or is_overridden(policy, "_predict")

    def _predict_with_overrides(self, deterministic: bool = False) -> np.ndarray:
        """Return the result of `predict` for `_last_obs` in normalized units, shape (n_envs, action_dim)."""
        actions, _ = self.predict(self._last_obs, deterministic=deterministic)
        actions = copy_as_numpy(actions).reshape(self.n_envs, *self.action_space.shape or ())
        return self.policy.scale_action(actions).reshape(self.n_envs, -1)

    @abc.abstractmethod
    def _on_learn_start(self, from_reset: bool) -> None:
        """Prepare to select actions for `_last_obs`.

        :param from_reset: Whether the env was just reset. If False, the episodes in progress resume.
        """

    def _on_episode_end(self, env_index: int) -> None:
        """Reset the per-episode state of one env."""
        if self.action_noise is not None:
            reset_noise(self.action_noise, self._rng, env_index)

    def _reset_env(self) -> None:
        with insert_recorder(self._vec_normalize_env, self._learn_context.raw_obs_recorder):
            self._last_obs = self.env.reset()
        self._start_episodes()

    def _start_episodes(self) -> None:
        """Validate the result of `env.reset` in `_last_obs`, and end the episodes that were in progress."""
        observations, self._last_obs = copy_as_numpy(self._last_obs), None  # remains None if the check raises
        check_finite("observation", observations, self.num_timesteps)
        self._last_obs, self._last_original_obs = observations, self._get_original_obs(observations)
        self._rollout_steps = self._rollout_episodes = 0
        if self.replay_buffer is not None:
            truncate_last_trajectory(self.replay_buffer)
        for env_index in range(self.n_envs):
            self._on_episode_end(env_index)
        self._on_learn_start(from_reset=True)

    def _make_step_fn(self, env: VecEnv) -> StepFn:
        context, vec_normalize = self._learn_context, self._vec_normalize_env
        # A custom callback or replay buffer may keep references to the infos.
        copy_infos = not context.schedule.all_callbacks_supported or self.replay_buffer_class is not None
        step_env, recorder = make_step_fn(env, copy_infos), context.raw_obs_recorder

        def step_with_recorder(actions: np.ndarray) -> StepResult:
            with insert_recorder(vec_normalize, recorder):
                return step_env(actions)

        return step_env if vec_normalize is None else step_with_recorder

    def _run_step(self) -> tuple[np.ndarray, np.ndarray, StepResult]:
        """Sample actions, step the env, store the transition, and train if `train_freq` is reached.

        :return: The actions in the env's units, the normalized actions, and the result of `VecEnv.step`.
        """
        context = self._learn_context
        buffer = (context.rollout_args or self).replay_buffer
        # A callback may have replaced the noise.
        if self.action_noise is not None and len(get_env_noises(self.action_noise)) != self.n_envs:
            self.action_noise = vectorize_noise(self.action_noise, self.n_envs, self.action_space.shape or ())
        actions, buffer_actions = self._sample_action(self._n_random_steps, self.action_noise, self.n_envs)
        context.step_in_progress = True
        new_obs, rewards, dones, infos = result = context.step_env(actions)
        self.num_timesteps += self.n_envs
        self._store_transition(buffer, buffer_actions, new_obs, rewards, dones, infos)  # type: ignore[arg-type]
        context.step_in_progress = False
        self._current_progress_remaining = max(1.0 - self.num_timesteps / self._total_timesteps, 0.0)
        self._on_step()
        n_episodes = dones.tolist().count(True)
        if n_episodes:
            self._update_info_buffer(infos, dones)
            for env_index in np.flatnonzero(dones).tolist():
                self._on_episode_end(env_index)
            self._record_episodes(n_episodes)
        else:
            for info in infos:  # a wrapper may report an episode without ending the env's
                if "episode" in info:
                    self._update_info_buffer([info])
        if buffer is not None and context.rollout_args is None:
            self._maybe_train(n_episodes)
        return actions, buffer_actions, result

    def _record_episodes(self, n_episodes: int) -> None:
        """Add `n_episodes` to the episode count, and dump the logs if it reaches a multiple of `log_interval`."""
        log_interval, previous_count = self._learn_context.log_interval, self._episode_num
        self._episode_num += n_episodes
        if log_interval is not None and self._episode_num // log_interval > previous_count // log_interval:
            self.dump_logs()

    def _maybe_train(self, n_episodes: int) -> None:
        """Add one step and `n_episodes` completed episodes to the rollout, and train if that reaches `train_freq`."""
        self._rollout_steps += 1
        self._rollout_episodes += n_episodes
        is_step_unit = self.train_freq.unit is TrainFrequencyUnit.STEP
        if (self._rollout_steps if is_step_unit else self._rollout_episodes) < self.train_freq.frequency:
            return
        n_timesteps, self._rollout_steps, self._rollout_episodes = self._rollout_steps * self.n_envs, 0, 0
        self._train_after_rollout(n_timesteps)

    def _train_after_rollout(self, n_timesteps: int) -> None:
        """Call `train` for a rollout of `n_timesteps`, unless the warm-up is in progress."""
        gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else n_timesteps
        if gradient_steps and self._is_ready_to_train():
            self.train(gradient_steps=gradient_steps, batch_size=self.batch_size)

    def _is_ready_to_train(self) -> bool:
        """Return whether the warm-up is over and the buffer, which is empty after `load`, has enough transitions."""
        buffer: Any = self.replay_buffer
        n_stored, threshold = buffer.size() * self.n_envs, self._n_steps_without_updates
        if max(self.num_timesteps, n_stored if self._skip_warmup else 0) <= threshold:
            return False
        if isinstance(buffer, HerReplayBuffer) and not buffer.ep_length[: buffer.size()].any():
            return False  # it samples complete episodes only
        return buffer.full or n_stored > threshold

    def _get_original_obs(self, observations: Any) -> Any:
        """Return the env's most recent `observations` as they were before `VecNormalize`."""
        vec_normalize = self._vec_normalize_env
        if vec_normalize is not None and vec_normalize.norm_obs:
            return vec_normalize.get_original_obs()
        return observations

    def _store_transition(  # type: ignore[override]
        self,
        replay_buffer: Any,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Validate one transition per env, and store it with unnormalized observations and rewards."""
        check_finite_step(new_obs, reward, infos, self.num_timesteps)
        vec_normalize = self._vec_normalize_env
        original_obs = next_obs = self._get_original_obs(new_obs)
        if True in dones.tolist():
            next_obs = self._insert_terminal_obs(original_obs, dones, infos)
        original_reward = reward if vec_normalize is None else vec_normalize.get_original_reward()
        obs = self._last_original_obs
        if isinstance(obs, dict):  # SB3's DictReplayBuffer reshapes the entries of its arguments in place
            obs, next_obs = dict(obs), dict(next_obs)
        add_transition = replay_buffer.add_unchecked if type(replay_buffer) is DPGReplayBuffer else replay_buffer.add
        add_transition(obs, next_obs, buffer_action, original_reward, dones, infos)
        self._last_obs, self._last_original_obs = new_obs, original_obs

    def _insert_terminal_obs(self, original_obs: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> Any:
        """Return a copy of `original_obs` that has the unnormalized terminal observation of each env that was reset."""
        vec_normalize, recorder = self._vec_normalize_env, self._learn_context.raw_obs_recorder
        next_obs = copy.deepcopy(original_obs)
        for env_index in np.flatnonzero(dones):
            terminal_obs = infos[env_index].get("terminal_observation")
            if terminal_obs is not None and vec_normalize is not None and vec_normalize.norm_obs:
                if recorder is None or not self._learn_context.step_in_progress:  # a user's loop stepped the env
                    terminal_obs = vec_normalize.unnormalize_obs(terminal_obs)
                else:
                    terminal_obs = recorder.terminal_observations[env_index]
            if terminal_obs is not None:
                for key, values in as_dict(next_obs).items():
                    values[env_index] = as_dict(terminal_obs)[key]
        return next_obs
