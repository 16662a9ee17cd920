"""Training in the deep family: minibatch sampling and the calls of the update."""

import abc
import contextlib
import copy
import functools
from typing import Any, ClassVar

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.buffers.sb3_adapter import sample_sb3_buffer
from sb3_dpg.common.errors import make_divergence_error
from sb3_dpg.common.observations import as_dict
from sb3_dpg.common.rng import fork_torch_rng
from sb3_dpg.common.schedules import FloatOrSchedule, evaluate_schedule
from sb3_dpg.deep import calibration
from sb3_dpg.deep.backends.base import Backend, BackendConfig, NetworkDivergedError
from sb3_dpg.deep.backends.selection import BackendCache, check_trainable
from sb3_dpg.deep.exploration import DeepExplorer
from sb3_dpg.deep.hyperparams import check_sampling_support
from sb3_dpg.deep.networks import Actor, Critic
from sb3_dpg.deep.normalization import NormMode
from sb3_dpg.deep.optimizers import WeightDecay
from sb3_dpg.deep.torch_layers import BatchNorm
from sb3_dpg.deep.update import ActorCriticUpdate, UpdateConfig, UpdateInputs

MIN_REFILL_SIZE = 2500
"""A model that has lost its buffer makes no update until it has as many transitions as before, or this many."""
_MIN_RETAINED_FRACTION = 0.9
"""A buffer with at least this fraction of `stats_buffer_size` transitions does not freeze batch norm."""


class DeepLearner(DeepExplorer):
    """The `train` method of `DeepAlgorithm`, which documents and sets the hyperparameters."""

    update_class: ClassVar[Any] = ActorCriticUpdate
    """`ActorCriticUpdate`, `AutogradUpdate` or a subclass of either."""
    _transient_attributes: ClassVar[tuple[str, ...]] = ("_backend_cache", "_is_collecting")
    _backend_cache: BackendCache | None = None
    _is_collecting = False
    _is_pretrained = False
    """Whether a network was trained or loaded before the first update, which freezes all statistics."""
    _is_batch_norm_frozen = False
    qf_learning_rate: FloatOrSchedule | None
    policy_delay: int
    target_policy_noise: float
    target_noise_clip: float
    pessimism: float
    saturation_penalty: float
    recency: float
    bfloat16: bool

    @property
    def actor(self) -> Actor:  # type: ignore[override]
        return self.policy.actor

    @property
    def critic(self) -> Critic:
        return self.policy.critic

    @property
    def actor_target(self) -> Actor:
        return self.policy.actor_target

    @property
    def critic_target(self) -> Critic:
        return self.policy.critic_target

    @abc.abstractmethod
    def _get_bc_coefficient(self) -> np.ndarray | None:
        """Return `UpdateInputs.bc_coefficient` of a pretrained model."""

    @abc.abstractmethod
    def _compute_bc_actions(self, batch: ReplayBatch) -> np.ndarray:
        """Return `UpdateInputs.bc_actions`."""

    def _get_backend_config(self, batch_size: int) -> BackendConfig:
        return BackendConfig(
            batch_size, self.bfloat16, WeightDecay({}), NormMode.BATCH_STATS, self.update_class.backend_class
        )

    def _get_n_step_fraction(self) -> float:
        """Return the newest fraction of the buffer that `n_steps` applies to."""
        return 1.0

    def _sample_shift_offsets(self, batch_size: int) -> Any:
        """Return `UpdateInputs.shift_offsets`."""
        return None

    def _get_update_config(self, update_running_stats: bool) -> UpdateConfig:
        update_actor = self._n_updates % self.policy_delay == 0
        return UpdateConfig(
            update_actor=update_actor,
            update_running_stats=update_running_stats,
            actor_tau=self.tau,
            critic_tau=self.tau * update_actor,
            target_mode=NormMode.EVAL,
            shares_batch_stats=False,
            target_stats_tau=1.0,
            pessimism=self.pessimism,
            saturation_penalty=self.saturation_penalty,
            reward_size=None,
        )

    def _setup_model(self) -> None:
        super()._setup_model()
        self._keep("max_abs_reward", 1, dtype=np.float64).fill(1)
        self._backend_cache = None

    def _on_learn_start(self, from_reset: bool) -> None:
        cache = self._backend_cache
        if cache and not cache.matches_selection(self.policy, self._get_backend_config(self.batch_size)):
            self._release_backend()
        if from_reset:
            vars(self).pop("_prefetched_actions", None)
        if self.actor.training:
            self.policy.set_training_mode(False)

    def _run_loop(self, total_timesteps: int, callback: BaseCallback) -> None:
        self._is_collecting = True
        try:
            super()._run_loop(total_timesteps, callback)
        finally:
            self._is_collecting = False
        self._wait_for_updates()

    def _calibrate_policy(self) -> None:
        """Prepare the normalization for the first update. This does not advance the model's generator."""
        sample_batch = functools.partial(self._sample_batch, rng=copy.deepcopy(self._rng))
        reward_size = self._get_update_config(True).reward_size
        if calibration.calibrate_policy(self.policy, self._initial_checksums, sample_batch, reward_size):
            self._is_pretrained = True

    def _get_backend(self, batch_size: int) -> Backend:
        """Return the back end, rebuilt if the policy has been edited. Only a callback can edit it during `learn`."""
        context, cache = self._learn_context, self._backend_cache
        if context.cached_backend is not None:
            return context.cached_backend
        is_usable = cache is not None and cache.backend.config.backend_class is self.update_class.backend_class
        if cache is None or not (is_usable and cache.is_valid(self.policy, batch_size, self.bfloat16)):
            del cache  # so that its device memory is freed first
            self._release_backend()
            check_trainable(self.policy, batch_size, self.bfloat16, self.n_steps)
            cache = self._backend_cache = BackendCache(self.policy, self._get_backend_config(batch_size))
        if context.can_cache_backend:
            context.cached_backend = cache.backend
        return cache.backend

    def _release_backend(self) -> None:
        self._wait_for_updates()
        self._backend_cache = None

    def _sample_batch(self, batch_size: int, rng: np.random.Generator, backend: Backend | None = None) -> ReplayBatch:
        """Return a batch of NumPy arrays or, with `backend`, whatever its `run_update` takes."""
        buffer, normalizer = self.replay_buffer, self._vec_normalize_env
        if type(buffer) is DPGReplayBuffer:
            is_offline = self._learn_context.is_pretraining or self.num_timesteps == 0  # a dataset's order is no age
            age_options = () if is_offline else (self.recency, self._get_n_step_fraction())
            indices = buffer.sample_indices(rng, batch_size, self.gamma, self.n_steps, *age_options)
            if backend is None:
                return buffer.gather_batch(indices, normalizer)
            return backend.gather_batch(buffer, indices, normalizer)
        check_sampling_support(type(buffer), self.n_steps, self.recency)
        return sample_sb3_buffer(buffer, rng, batch_size, self.gamma, normalizer)

    def _sample_target_noise(self, batch_size: int) -> np.ndarray | None:
        if not self.target_policy_noise:
            return None
        normal_samples = self._rng.standard_normal((len(self.policy.action_bounds.low), batch_size), np.float32).T
        return (self.target_policy_noise * normal_samples).clip(-self.target_noise_clip, self.target_noise_clip)

    def _update_learning_rate(self, optimizers: list[torch.optim.Optimizer] | torch.optim.Optimizer) -> None:
        """Apply `qf_learning_rate` to the critic's optimizer, and `learning_rate` to any other in `optimizers`."""
        progress_remaining = self._current_progress_remaining
        actor_lr = qf_lr = evaluate_schedule("learning_rate", self.lr_schedule, progress_remaining)
        if self.qf_learning_rate is not None:
            qf_lr = evaluate_schedule("qf_learning_rate", self.qf_learning_rate, progress_remaining)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            for group in optimizer.param_groups:
                group["lr"] = qf_lr if optimizer is self.critic.optimizer else actor_lr
        self.logger.record("train/learning_rate", actor_lr)

    @property
    def _refills_buffer(self) -> bool:
        """Whether `MIN_REFILL_SIZE` applies in addition to `learning_starts`."""
        return True

    def _is_ready_to_train(self) -> bool:
        buffer = self.replay_buffer
        n_stored = buffer.size() * self.n_envs
        # On fewer transitions, a trained critic overfits and the actor follows it.
        is_refilled = n_stored >= MIN_REFILL_SIZE or buffer.full or n_stored >= self.policy.stats_buffer_size.item()
        if is_refilled or not self._refills_buffer:
            return super()._is_ready_to_train()
        if self.policy.stats_buffer_size.item() >= buffer.buffer_size * self.n_envs:
            self._update_batch_norm_mode()  # the loss of a small, full buffer is undetectable once it has refilled
        return False

    def _has_lost_transitions(self) -> bool:
        """Return whether the buffer is substantially smaller than the one that the policy was trained on."""
        return self.replay_buffer.size() * self.n_envs < _MIN_RETAINED_FRACTION * self.policy.stats_buffer_size.item()

    @property
    def _has_batch_norm(self) -> bool:
        return isinstance(self.actor.heads[0].input_norm, BatchNorm)

    def _update_batch_norm_mode(self) -> None:
        """Freeze batch norm permanently if the weights were trained on other data than the buffer's.

        That is so after pretraining, and after `load` without the buffer, as a new one lacks the early, poor episodes.
        Other batch statistics would change every network's outputs at once.
        """
        if not self._has_batch_norm:
            return
        if not self._is_batch_norm_frozen and (self._is_pretrained or self._has_lost_transitions()):
            self._is_batch_norm_frozen = True
        if self._is_batch_norm_frozen and not self.actor.heads[0].input_norm.is_frozen:
            for module in self.policy.modules():
                if isinstance(module, BatchNorm):
                    module.is_frozen = True
            self._release_backend()
            self._learn_context.reset_backend_cache(enabled=False)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make `gradient_steps` updates, each on `batch_size` transitions from the replay buffer."""
        if self._n_updates == 0 and self.policy.stats_buffer_size.item() == 0:
            self._calibrate_policy()
        n_stored, stats_buffer_size = self.replay_buffer.size() * self.n_envs, self.policy.stats_buffer_size
        has_enough_transitions = n_stored >= stats_buffer_size.item()
        if self._is_pretrained or self._is_batch_norm_frozen or not has_enough_transitions:
            self._update_batch_norm_mode()
        backend, max_abs_reward = self._get_backend(batch_size), self._state_arrays["max_abs_reward"].reshape(())
        self._update_learning_rate([self.actor.optimizer, self.critic.optimizer])
        # A loaded model's new buffer must not replace statistics that came from a larger one.
        if has_enough_transitions:
            stats_buffer_size.fill_(n_stored)
        update_running_stats = has_enough_transitions and not self._is_pretrained
        bc_coefficient = self._get_bc_coefficient() if self._behavior_std else None
        # The next actions are queued ahead of asynchronous updates, so that the env can step while they run.
        overlaps_env = backend.is_asynchronous and self._is_collecting and self._n_updates > 0
        if overlaps_env:
            wait_for_actions = self._get_predictor().submit(self._last_obs, self.n_envs)
        try:
            for _ in range(gradient_steps):
                # `_compute_bc_actions` needs the batch on the host.
                batch = self._sample_batch(batch_size, self._rng, backend if bc_coefficient is None else None)
                shift_offsets = self._sample_shift_offsets(batch_size)
                self._n_updates += 1
                update = self.update_class(backend, self._get_update_config(update_running_stats))
                with fork_torch_rng(self._rng, self.device) if backend.uses_torch_rng else contextlib.nullcontext():
                    target_noise = self._sample_target_noise(batch_size)
                    bc_actions = None if bc_coefficient is None else self._compute_bc_actions(batch)
                    inputs = UpdateInputs(
                        batch, target_noise, shift_offsets, max_abs_reward, bc_coefficient, bc_actions
                    )
                    stats = backend.run_update(update, inputs)
                self._record_stats(stats)
                if self._learn_context.interrupt.requested:
                    break
        except NetworkDivergedError as error:
            raise self._make_divergence_error(*error.args) from None
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if overlaps_env:
            observations = [array.copy() for array in as_dict(self._last_obs).values()]
            self._prefetched_actions = {"observations": observations, "actions": wait_for_actions()}
        elif backend.is_asynchronous:
            self._wait_for_updates()

    def dump_logs(self) -> None:
        """Write the logged values, with the losses of the last update."""
        self._wait_for_updates()
        super().dump_logs()

    def _wait_for_updates(self) -> None:
        try:
            if self._backend_cache is not None:
                self._record_stats(self._backend_cache.backend.wait_for_updates())
        except NetworkDivergedError as error:
            raise self._make_divergence_error(*error.args) from None

    def _make_divergence_error(self, network_name: str) -> Exception:
        has_own_lr = network_name == "critic" and self.qf_learning_rate is not None
        lr_name = "qf_learning_rate" if has_own_lr else "learning_rate"
        return make_divergence_error(network_name, self.num_timesteps, lr_name)

    def _record_stats(self, stats: dict[str, float]) -> None:
        max_abs_reward = self._state_arrays["max_abs_reward"]
        max_abs_reward[0] = max(max_abs_reward[0], stats.pop("max_abs_reward", 1))
        for name, value in stats.items():
            self.logger.record(f"train/{name}", value)
