"""The training loop of the online algorithms, which passes env steps and replay batches to the kernels."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise

from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.buffers.sb3_adapter import sample_sb3_buffer
from sb3_dpg.common.errors import make_divergence_error
from sb3_dpg.common.noise import sample_noise
from sb3_dpg.common.observations import check_finite_step
from sb3_dpg.common.overrides import is_overridden
from sb3_dpg.jit.compilation import bind_kernel
from sb3_dpg.online import steps
from sb3_dpg.online.agent import (
    HYPERPARAMS_DTYPE,
    TRAIN_STATS_DTYPE,
    BehaviorConstraint,
    LearnerState,
    Status,
    WorkVectors,
)
from sb3_dpg.online.base_policy import OnlinePolicy
from sb3_dpg.online.compiled.evaluation import use_compiled_evaluation
from sb3_dpg.online.compiled.rollout import CompiledRollout
from sb3_dpg.online.compiled.wrapped_env import WrappedEnv
from sb3_dpg.online.network import Network
from sb3_dpg.online.scheduler import KernelScheduler

_MAX_UPDATES_PER_CALL = 1024  # Python handles Ctrl-C only between kernel calls

_STEP_METHODS = ("_sample_action", "_store_transition", "_on_step", "_update_info_buffer")
"""SB3's per-step methods, which the compiled loop does not call."""


class OnlineLearner(KernelScheduler):
    """An algorithm that applies a compiled update rule to one transition at a time."""

    _transient_attributes = (
        "_learner_state",
        "_step_buffers",
        "_rule",
        "_policy_guard",
        "_sample_actions_kernel",
        "_set_observations_kernel",
        "_learn_from_step_kernel",
        "_learn_from_batch_kernel",
        "_compiled_rollout",
        "_has_custom_predict",
        "_has_custom_lr_update",
        "_constant_hyperparams",
    )
    policy: OnlinePolicy
    preconditioned: bool
    normalize_steps: bool

    @abc.abstractmethod
    def _make_rule(self) -> Any:
        """Return the update rule: a NamedTuple with a method `update(learner, transition)` that numba can compile."""

    def _setup_model(self) -> None:
        super()._setup_model()
        self._keep("train_stats", 1, dtype=TRAIN_STATS_DTYPE)
        self._build_learner_state()

    def _make_network(self, name: str, n_slots: int, feature_source: Network | None = None) -> Network:
        def register_state(array_name: str, *shape: int, dtype: Any) -> np.ndarray:
            return self._keep(f"preconditioner/{name}/{array_name}", *shape, dtype=dtype)

        return self.policy.make_network(
            name, n_slots, self.normalize_steps, feature_source, register_state if self.preconditioned else None
        )

    def _make_behavior_constraint(self, actor: Network) -> BehaviorConstraint:
        return BehaviorConstraint(network=actor, dq_da_mean_sq=np.zeros(1), mean_abs_td_error=np.zeros(1))

    def _build_learner_state(self) -> None:
        """Build the kernels' views of the policy and the state arrays. This compiles nothing."""
        policy, n_envs, action_dim = self.policy, self.n_envs, len(self.policy.action_bounds.low)
        if policy.critic_name is None:
            raise ValueError(f"_parts() must include 'value' or 'action_value', got {policy.weight_names}")
        n_slots, shares_features = n_envs + 2, policy.critic_features is policy.actor_features
        actor = self._make_network("actor", n_slots)
        self._constant_hyperparams = None
        self._learner_state = LearnerState(
            actor=actor,
            log_std=self._make_network(policy.log_std_name or "actor", n_slots, actor),
            critic=self._make_network(policy.critic_name, n_slots, actor if shares_features else None),
            actor_features=policy.actor_features,
            critic_features=policy.critic_features,
            shares_features=shares_features,
            scaler=policy.make_scaler(),
            next_slot=n_envs,
            scratch_slot=n_envs + 1,
            dials=np.zeros(1, HYPERPARAMS_DTYPE),
            train_stats=self._state_arrays["train_stats"],
            dq_da_mean_sq=self._keep("dq_da_mean_sq", 1, dtype=np.float64) if self.preconditioned else np.zeros(0),
            behavior=self._make_behavior_constraint(actor),
            work=WorkVectors(**{name: np.zeros(action_dim, np.float32) for name in WorkVectors._fields}),
            scratch=np.zeros((3, action_dim), np.float32),
            one=np.ones(1, np.float32),
        )
        self._step_buffers = steps.StepBuffers(
            action_bounds=policy.action_bounds,
            normal_samples=np.zeros((n_envs, action_dim)),
            noise=self._per_env("noise", action_dim, dtype=np.float64),
            actions=np.zeros((n_envs, action_dim), np.float32),
            env_actions=np.zeros((n_envs, action_dim)),
            observations=np.zeros((n_envs, policy.flattener.size)),
            new_observations=np.zeros((n_envs, policy.flattener.size)),
            terminal_observations=np.zeros((n_envs, policy.flattener.size)),
            rewards=np.zeros(n_envs),
            dones=np.zeros(n_envs, bool),
            terminated=np.zeros(n_envs, bool),
        )
        self._rule = self._make_rule()
        self._policy_guard = policy.refresh_guard()
        self._learn_from_batch_kernel: Callable[..., int] | None = None
        self._compiled_rollout: CompiledRollout | None = None

    def _on_learn_start(self, from_reset: bool) -> None:
        self._build_learner_state()
        learner, buffers = self._learner_state, self._step_buffers
        learner.train_stats["status"] = Status.OK
        if from_reset:
            for name, array in self._state_arrays.items():
                if name.startswith("episode/"):
                    array[...] = 0
        self._sample_actions_kernel = bind_kernel(steps.sample_actions, learner, buffers)
        self._set_observations_kernel = bind_kernel(steps.set_observations, learner, buffers, example_args=(True,))
        self._learn_from_step_kernel = (
            bind_kernel(steps.learn_from_step, self._rule, learner, buffers) if self.buffer_size is None else None
        )
        self.policy.flattener.write(self._last_obs, buffers.new_observations)
        self._set_observations_kernel(from_reset)
        self._update_hyperparams()

    def _run_loop(self, total_timesteps: int, callback: BaseCallback) -> None:
        schedule = self._learn_context.schedule
        uses_replay = self._learn_from_step_kernel is None
        can_compile = not uses_replay and self.action_noise is None and schedule.all_callbacks_supported
        has_overrides = any(is_overridden(self, name) for name in _STEP_METHODS)
        if can_compile and not has_overrides and (wrapped_envs := WrappedEnv.from_vec_env(self.env)):
            self._compiled_rollout = CompiledRollout(wrapped_envs, self._rule, self._learner_state, self._step_buffers)
        with use_compiled_evaluation(schedule.callbacks, self.policy):
            super()._run_loop(total_timesteps, callback)
        self._record_train_metrics()

    def _update_hyperparams(self) -> None:
        """Also rebuild the kernels' views if a callback has replaced the policy's tensors."""
        if self.policy.refresh_guard() is not self._policy_guard:
            self._on_learn_start(from_reset=False)
        self._has_custom_predict = self.is_prediction_overridden()
        super()._update_hyperparams()

    def _step_and_notify(self, callback: BaseCallback) -> bool:
        self._update_hyperparams()
        return super()._step_and_notify(callback)

    def _run_custom_rollout(self, callback: BaseCallback) -> bool:
        self._update_hyperparams()  # the override may step the env itself
        return super()._run_custom_rollout(callback)

    def _run_steps(self, max_steps: int) -> int:
        self._update_hyperparams()
        if not self._has_constant_schedules():
            _, steps_until_update = self._get_schedule_position()
            max_steps = min(max_steps, steps_until_update)
        rollout, log_interval = self._compiled_rollout, self._learn_context.log_interval
        needs_python = self.action_noise is not None or self._has_custom_predict or self._has_custom_lr_update
        if rollout is None or needs_python or self.num_timesteps < self._n_random_steps:
            return super()._run_steps(max_steps)
        episodes_until_log = None
        if log_interval and self.logger.output_formats:
            episodes_until_log = log_interval - self._episode_num % log_interval
        result = rollout.run_chunk(self._rng, max_steps, episodes_until_log, self._stats_window_size)
        if result.n_steps == 0:  # the Python loop raises the error that stopped the kernel
            return super()._run_steps(1)
        self.num_timesteps += result.n_steps * self.n_envs
        self._last_obs = self._last_original_obs = rollout.get_observations()
        self._update_current_progress_remaining(min(self.num_timesteps, self._total_timesteps), self._total_timesteps)
        self.ep_info_buffer.extend(result.episode_infos)  # type: ignore[union-attr]
        self._raise_on_status(int(self._learner_state.train_stats["status"][0]))
        self._record_episodes(result.n_episodes)
        return result.n_steps

    def _raise_on_status(self, status: int) -> None:
        """Raise DivergenceError unless `status` is `Status.OK`."""
        if status == Status.OK:
            return
        if status == Status.ACTOR_DIVERGED:
            raise make_divergence_error("actor", self.num_timesteps, "learning_rate")
        lr_names = dict.fromkeys(name for name, _ in self._get_critic_schedules().values())
        raise make_divergence_error("critic", self.num_timesteps, *(lr_names or ["learning_rate"]))

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        buffers, action_space = self._step_buffers, self.policy.action_space
        if self.num_timesteps < learning_starts:
            buffers.actions[...] = self._rng.uniform(-1, 1, buffers.actions.shape)
            return self.policy.unscale_actions(buffers.actions), buffers.actions
        if action_noise is None:
            self._rng.standard_normal(out=buffers.normal_samples)
        else:
            sample_noise(action_noise, self._rng, buffers.normal_samples)
        if status := self._sample_actions_kernel():
            self._raise_on_status(status)
        if self._has_custom_lr_update and self._learn_from_step_kernel is not None:
            self._apply_custom_lr_update()
        if self._has_custom_predict:
            self._center_actions_on_prediction()
            return self.policy.unscale_actions(buffers.actions), buffers.actions
        env_actions = buffers.env_actions.astype(action_space.dtype)
        if len(action_space.shape) != 1:
            env_actions = env_actions.reshape(n_envs, *action_space.shape)
        return env_actions, buffers.actions

    def _center_actions_on_prediction(self) -> None:
        """Replace mu(s) in the sampled actions by the result of an overridden `predict`, and keep their noise."""
        means = self.policy.predict_scaled_actions(self._last_obs, self.n_envs)
        # A Gaussian policy's noise is already in the actions.
        predictions = self._predict_with_overrides(deterministic=self.policy.log_std_name is not None)
        # Rules take unclipped actions, so the clipping in `predict` does not count as a modification.
        is_modified = ~np.isclose(predictions, means.clip(-1, 1), atol=1e-6)
        self._step_buffers.actions[...] += np.where(is_modified, predictions - means, 0)

    def _store_transition(  # type: ignore[override]
        self,
        replay_buffer: Any,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Add the step to `replay_buffer` or, if there is none and the warm-up is over, learn from it."""
        buffers = self._step_buffers
        self.policy.flattener.write(new_obs, buffers.new_observations)
        if self._learn_from_step_kernel is None or self.num_timesteps - self.n_envs < self._n_random_steps:
            if replay_buffer is None:
                check_finite_step(new_obs, reward, infos, self.num_timesteps)
            else:
                super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
            buffers.noise[dones] = 0
            self._set_observations_kernel(True)
        else:
            buffers.rewards[...], buffers.dones[...] = reward, dones
            if True in dones.tolist():  # faster than `dones.any()` for few envs
                for env_index in np.flatnonzero(dones):
                    self._write_episode_end(env_index, infos[env_index])
            if status := self._learn_from_step_kernel():
                check_finite_step(new_obs, reward, infos, self.num_timesteps)  # raises for Status.INVALID_INPUT
                self._raise_on_status(status)
        self._last_obs = new_obs

    def _write_episode_end(self, env_index: int, info: dict[str, Any]) -> None:
        """Write `terminated` and `terminal_observations` for one env. Bootstrapping requires the latter in `info`."""
        buffers = self._step_buffers
        if "terminal_observation" in info:
            buffers.terminated[env_index] = not info.get("TimeLimit.truncated", False)
            out = buffers.terminal_observations[env_index : env_index + 1]
            self.policy.flattener.write(info["terminal_observation"], out)
        else:
            buffers.terminated[env_index] = True
            buffers.terminal_observations[env_index] = buffers.new_observations[env_index]

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Sample `gradient_steps * batch_size` transitions from the replay buffer, and make one update from each."""
        if self.replay_buffer is None:
            raise ValueError("train() requires a replay buffer, got buffer_size=None")
        if not hasattr(self._learn_context, "schedule"):  # called outside `learn`
            if self._last_obs is None:
                self._build_learner_state()
            else:  # a user's loop may take the next step
                self._on_learn_start(from_reset=False)
            self._update_hyperparams()
        if self._has_custom_lr_update:
            self._apply_custom_lr_update()
        n_updates = gradient_steps * batch_size
        for n_updates_done in range(0, n_updates, _MAX_UPDATES_PER_CALL):
            n_samples = min(n_updates - n_updates_done, _MAX_UPDATES_PER_CALL)
            self._learn_from_batch(self._sample_batch(n_samples), np.zeros(n_samples, bool))
            if self._learn_context.interrupt.requested:
                return

    def _learn_from_batch(self, batch: ReplayBatch, dones: np.ndarray) -> None:
        """Make one update from each transition of `batch` in order. Eligibility traces end where `dones` is set."""
        arrays = (
            self.policy.flattener.flatten(batch.observations, len(dones)),
            np.ascontiguousarray(batch.actions, np.float32),
            batch.rewards.astype(np.float64),
            self.policy.flattener.flatten(batch.next_observations, len(dones)),
            batch.discounts.astype(np.float64),
            dones,
        )
        if self._learn_from_batch_kernel is None:
            self._learn_from_batch_kernel = bind_kernel(
                steps.learn_from_batch, self._rule, self._learner_state, example_args=arrays
            )
        if status := self._learn_from_batch_kernel(*arrays):
            self._raise_on_status(status)

    def _sample_batch(self, batch_size: int) -> ReplayBatch:
        buffer, normalizer = self.replay_buffer, self._vec_normalize_env
        if type(buffer) is DPGReplayBuffer:
            return buffer.sample_batch(self._rng, batch_size, self.gamma, 1, normalizer)
        return sample_sb3_buffer(buffer, self._rng, batch_size, self.gamma, normalizer)

    def _record_train_metrics(self) -> None:
        stats = self._state_arrays["train_stats"][0]
        self._n_updates = int(stats["n_updates"])
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self._learner_state is not None:  # None in a copy that has not trained yet
            self.logger.record("train/learning_rate", float(self._learner_state.dials["actor_rate"][0]))
        if stats["n_updates_since_log"]:
            self.logger.record("train/td_error", float(stats["abs_td_error_sum"] / stats["n_updates_since_log"]))
        if stats["n_actions_since_log"]:
            self.logger.record("train/action_saturation", float(stats["n_saturated"] / stats["n_actions_since_log"]))
        for name, weights in self.policy.weights.items():
            weight_norm = torch.linalg.vector_norm(weights, dtype=torch.float64)
            self.logger.record(f"train/{name}_weight_norm", float(weight_norm))

    def dump_logs(self) -> None:
        """Write the training metrics to the logger's outputs, and reset the statistics that cover one log interval."""
        if not self.logger.output_formats:
            return
        self._record_train_metrics()
        for field in ("abs_td_error_sum", "n_updates_since_log", "n_saturated", "n_actions_since_log"):
            self._state_arrays["train_stats"][field] = 0
        super().dump_logs()
