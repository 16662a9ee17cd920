"""Pretraining in the online family: behavior cloning, then the algorithm's own rule near the cloned policy."""

from collections.abc import Generator, Iterator

import numpy as np

from sb3_dpg.buffers.dataset import Transitions
from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.common.pretraining import EXPLORATION_GAIN, PretrainableAlgorithm, split_steps
from sb3_dpg.common.running_stats import COUNT, VARIANCE
from sb3_dpg.common.schedules import evaluate_schedule
from sb3_dpg.jit.compilation import bind_kernel
from sb3_dpg.online import steps
from sb3_dpg.online.agent import BehaviorConstraint, Status
from sb3_dpg.online.algorithm import OnlineAlgorithm
from sb3_dpg.online.encoder import GRID_RANGE_IN_STDS, update_scaler
from sb3_dpg.online.network import Network

TRANSITIONS_PER_STEP = 32
"""The number of single-transition updates in one gradient step of `pretrain`."""

_STEPS_PER_CHUNK = 32
_MAX_VALUES_PER_CHUNK = 2**22
_LINEAR_PRIOR_FRACTION, _CLONING_FRACTION, _CRITIC_FRACTION = 0.2, 0.5, 0.9
"""The fractions of `gradient_steps` after which each stage ends. The rest of the steps update the actor."""
_CLONING_LEARNING_RATE = 0.5
_MAX_LINEAR_PRIOR_INPUTS = 64
_FROZEN_COUNT = 1e12  # later observations have no effect on running statistics with this count


class OnlinePretrainer(OnlineAlgorithm, PretrainableAlgorithm):
    """An `OnlineAlgorithm` that implements `pretrain`. Its rule must call `clip_td_error` and `apply_dpg_step`."""

    def _make_behavior_constraint(self, actor: Network) -> BehaviorConstraint:
        if not self._behavior_std:
            return super()._make_behavior_constraint(actor)
        network = self.policy.make_network("actor", len(actor.values), feature_source=actor)
        return BehaviorConstraint(
            network=network._replace(weights=self._keep("behavior/weights", len(actor.weights))),
            dq_da_mean_sq=self._keep("behavior/dq_da_mean_sq", 1, dtype=np.float64),
            mean_abs_td_error=self._keep("behavior/mean_abs_td_error", 1, dtype=np.float64),
        )

    def _update_hyperparams(self) -> None:
        super()._update_hyperparams()
        if not self._behavior_std or (behavior_std := self._get_decayed_behavior_std()) == np.inf:
            return
        dials, self._constant_hyperparams = self._learner_state.dials, None
        noise_std = evaluate_schedule("noise_std", self.noise_std, self._get_schedule_progress())
        dials["bc_coefficient"] = self._bc_weight / behavior_std
        # A normalized step adds noise to dQ/da in inverse proportion to the action noise.
        dials["qf_rate"] *= behavior_std / max(noise_std, behavior_std)
        if self.action_noise is None:
            dials["noise_std"] = min(noise_std, EXPLORATION_GAIN * behavior_std)

    def _run_steps(self, max_steps: int) -> int:
        if self._behavior_std and self._get_decayed_behavior_std() < np.inf:
            n_timesteps = (interval := self._get_decay_interval()) - (self.num_timesteps - self._decay_start) % interval
            max_steps = min(max_steps, -(-n_timesteps // self.n_envs))
        return super()._run_steps(max_steps)

    def _get_schedule_progress(self) -> float:
        return 1.0 if self._learn_context.is_pretraining else super()._get_schedule_progress()

    def _run_pretraining(self, transitions: Transitions, gradient_steps: int) -> Generator[int]:
        n_cloning_steps = int(np.ceil(_CLONING_FRACTION * gradient_steps))
        self._fit_scaler(transitions)
        try:
            yield from self._clone_behavior(transitions, int(_LINEAR_PRIOR_FRACTION * gradient_steps), n_cloning_steps)
        finally:  # an interrupted call also leaves a constrained model
            self._update_behavior_std(transitions)
            self._build_learner_state()
            self._learner_state.behavior.network.weights[...] = self.policy.get_weight_vector("actor")
        self._learner_state.train_stats["status"] = Status.OK
        # While mu(s) is the data's mean action, errors in V(s) are uncorrelated with the compatible features. If the
        # actor moved with the critic, they would bias dQ/da, so it moves afterwards (Brandfonbrener et al. 2021).
        n_critic_steps, dials = int(_CRITIC_FRACTION * gradient_steps) - n_cloning_steps, self._learner_state.dials
        for start, n_steps in split_steps(gradient_steps - n_cloning_steps, _STEPS_PER_CHUNK):
            self._update_hyperparams()
            for field in self._get_critic_schedules():
                dials[field] *= max(1 - start / max(n_critic_steps, 1), 0)
            if start + n_steps <= n_critic_steps:
                # This coefficient disables the clipping of TD errors, with which V(s) would need many more epochs.
                dials["actor_rate"], dials["bc_coefficient"] = 0, 1e-9
            self._learn_from_batch(*self._sample_segments(transitions, n_steps))
            self._record_train_metrics()
            yield n_steps

    def _flatten_observations(self, transitions: Transitions, rows: slice | np.ndarray) -> np.ndarray:
        batch = self._normalize_observations({key: array[rows] for key, array in transitions.observations.items()})
        return self.policy.flattener.flatten(batch, len(transitions.rewards[rows]))

    def _fit_scaler(self, transitions: Transitions) -> None:
        """Fix the scaling of each input that varies, as a drift would move the policy and its constraint together."""
        scaler, rows_per_chunk = self.policy.make_scaler(), _MAX_VALUES_PER_CHUNK // self.policy.flattener.size + 1
        update = bind_kernel(update_scaler, scaler, example_args=(np.zeros((1, 1)),))
        for start, n_rows in split_steps(len(transitions.rewards), rows_per_chunk):
            update(self._flatten_observations(transitions, slice(start, start + n_rows)))
        scaler.running_stats[COUNT, scaler.running_stats[VARIANCE] > 0] = _FROZEN_COUNT

    def _sample_cloning_batch(self, transitions: Transitions, n_samples: int) -> tuple[np.ndarray, np.ndarray]:
        indices = self._rng.integers(len(transitions.rewards), size=n_samples)
        return self._flatten_observations(transitions, indices), transitions.actions[indices]

    def _clone_behavior(self, transitions: Transitions, n_prior_steps: int, n_total_steps: int) -> Iterator[int]:
        """Regress the actor on the dataset's actions, with a learning rate that decays linearly to 0.

        The first `n_prior_steps` regress it on a linear fit of those, at random inputs around the data. The actor then
        extrapolates like a linear controller, where tile coding would output 0 and never return to the data.
        """
        self._build_learner_state()
        learner = self._learner_state._replace(actor=self._learner_state.actor._replace(normalize_steps=True))
        example_args = (np.zeros((1, 1)), np.zeros((1, 1), np.float32), 0.0)
        clone_actions = bind_kernel(steps.clone_actions, learner, example_args=example_args)
        if self.policy.flattener.size > _MAX_LINEAR_PRIOR_INPUTS:
            n_prior_steps = 0
        else:
            inputs, actions = self._sample_cloning_batch(transitions, _MAX_VALUES_PER_CHUNK // _MAX_LINEAR_PRIOR_INPUTS)
            mean, std, mean_action = inputs.mean(0), inputs.std(0), actions.mean(0)
            weights = np.linalg.lstsq((inputs - mean) / np.where(std > 0, std, 1), actions - mean_action, 1e-3)[0]
        for _, n_steps in split_steps(n_prior_steps, _STEPS_PER_CHUNK):
            z_scores = GRID_RANGE_IN_STDS * self._rng.uniform(-1, 1, (n_steps * TRANSITIONS_PER_STEP, len(mean)))
            actions = (mean_action + z_scores @ weights).clip(-1, 1).astype(np.float32)
            clone_actions(mean + std * z_scores, actions, _CLONING_LEARNING_RATE)
            yield n_steps
        for start, n_steps in split_steps(n_total_steps - n_prior_steps, _STEPS_PER_CHUNK):
            learning_rate = _CLONING_LEARNING_RATE * (1 - start / (n_total_steps - n_prior_steps))
            clone_actions(*self._sample_cloning_batch(transitions, n_steps * TRANSITIONS_PER_STEP), learning_rate)
            yield n_steps

    def _sample_segments(self, transitions: Transitions, n_segments: int) -> tuple[ReplayBatch, np.ndarray]:
        """Return random runs of consecutive transitions, for the eligibility traces, and where each trace ends."""
        n_rows, normalizer = len(transitions.rewards), self._vec_normalize_env
        indices = (self._rng.integers(n_rows, size=n_segments) + np.arange(TRANSITIONS_PER_STEP)[:, None]) % n_rows
        segments = transitions.select_segments(indices).map_arrays(lambda array: np.concatenate(array.swapaxes(0, 1)))
        batch = ReplayBatch(
            observations=self._normalize_observations(segments.observations),
            actions=segments.actions,
            rewards=segments.rewards if normalizer is None else normalizer.normalize_reward(segments.rewards),
            next_observations=self._normalize_observations(segments.next_observations),
            discounts=self.gamma * (~segments.dones | segments.timeouts),
        )
        return batch, segments.dones
