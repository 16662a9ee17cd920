"""The `pretrain` method, and the behavior constraint that decays during the `learn` calls after it."""

import abc
import contextlib
import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any, Self

import numpy as np
from tqdm.auto import tqdm

from sb3_dpg.buffers.dataset import Transitions, read_dataset
from sb3_dpg.buffers.replay import append_dataset
from sb3_dpg.common import validation
from sb3_dpg.common.algorithm import BaseDPGAlgorithm
from sb3_dpg.common.observations import as_dict, from_dict
from sb3_dpg.common.step_collector import LearnContext

MIN_BEHAVIOR_STD = 0.01
"""The lower bound on the estimate of a dataset's action noise, in normalized action units."""
EXPLORATION_GAIN = 2.0
"""The exploration noise after pretraining is at most this times that estimate."""
N_DECAY_HALF_LIVES = 16
"""The constraint is removed after this many half-lives."""
DECAY_UPDATES_PER_HALF_LIFE = 50

_DEFAULT_HALF_LIFE_RANGE = (3_000, 50_000)
_N_ERROR_SAMPLES = 512
_MAX_ERROR_SAMPLE_BYTES = 2**22


def split_steps(n_steps: int, chunk_size: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the length of each chunk of `range(n_steps)`."""
    return ((start, min(chunk_size, n_steps - start)) for start in range(0, n_steps, chunk_size))


class PretrainableAlgorithm(BaseDPGAlgorithm):
    """An algorithm whose actor can be constrained to stay near the actions of a dataset."""

    _behavior_std = 0.0
    """The root mean square of mu(s) - a on the dataset, in normalized action units. It is 0 without pretraining."""
    _bc_weight = 0.0
    _half_life = math.inf
    _decay_start = 0
    """The value of `num_timesteps` at pretraining. It is negative if that counter was reset since."""

    def pretrain(
        self,
        dataset: Any,
        gradient_steps: int,
        *,
        bc_weight: float = 2.0,
        half_life: float | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """Learn from logged transitions, without stepping the env. `learn` then continues from the result.

        :param dataset: A mapping with the keys "observations", "actions", "rewards", "next_observations", "terminals"
            and optionally "timeouts", in the env's own units, or a Minari dataset. It is added to the replay buffer.
        :param gradient_steps: The number of updates. With 0, the dataset is only added to the replay buffer.
        :param bc_weight: The weight of behavior cloning, above 1. The policy departs from the dataset's by about
            `1 / bc_weight` of the standard deviation of its action noise.
        :param half_life: In `learn`, that distance and the exploration noise double every `half_life` timesteps.
            By default it is half the dataset's length, limited to [3000, 50000].
        :param progress_bar: Whether to display a progress bar.
        :return: The model.
        """
        gradient_steps = validation.check_int("gradient_steps", gradient_steps, 0)
        bc_weight = validation.check_float("bc_weight", bc_weight, 1, open_low=True)
        if half_life is not None:
            half_life = validation.check_float("half_life", half_life, 1)
        progress_bar = validation.check_bool("progress_bar", progress_bar)
        self._check_pretrainable()
        transitions = read_dataset(dataset, self.observation_space, self.action_space)
        if self.replay_buffer is not None:
            append_dataset(self.replay_buffer, transitions)
        if gradient_steps == 0:
            return self
        self._update_vec_normalize(transitions)
        self._bc_weight, self._decay_start, self._skip_warmup = bc_weight, self.num_timesteps, True
        self._half_life = half_life or float(np.clip(len(transitions.rewards) / 2, *_DEFAULT_HALF_LIFE_RANGE))
        progress = tqdm(total=gradient_steps, desc="Pretraining", unit="update", disable=not progress_bar)
        chunks = self._run_pretraining(transitions, gradient_steps)
        with progress, self._open_pretraining_context() as context, contextlib.closing(chunks):
            for n_steps in chunks:
                progress.update(n_steps)
                if context.interrupt.requested:
                    break
        return self

    @abc.abstractmethod
    def _run_pretraining(self, transitions: Transitions, gradient_steps: int) -> Generator[int]:
        """Make the updates and set `_behavior_std`. Yield the number of gradient steps after each chunk of them."""

    def _check_pretrainable(self) -> None:
        stats = self.get_vec_normalize_stats()
        if self._vec_normalize_env is None and stats is not None and (stats.norm_obs or stats.norm_reward):
            raise ValueError(
                "The model was trained under VecNormalize, so pretrain() requires an env with VecNormalize"
            )

    @contextlib.contextmanager
    def _open_pretraining_context(self) -> Iterator[LearnContext]:
        """Defer Ctrl-C, and evaluate schedules at their start, as a finished `learn` call may have left them at 0."""
        saved_state = self._learn_context, self._current_progress_remaining
        self._learn_context, self._current_progress_remaining = LearnContext(), 1.0
        self._learn_context.is_pretraining = True
        try:
            with self._learn_context.interrupt:
                yield self._learn_context
        finally:
            self._learn_context, self._current_progress_remaining = saved_state

    def _update_vec_normalize(self, transitions: Transitions) -> None:
        """Add `transitions` to those statistics of a training `VecNormalize` that cover fewer samples."""
        normalizer, n_rows = self._vec_normalize_env, len(transitions.rewards)
        if normalizer is None or not normalizer.training:
            return
        for key, rms in as_dict(normalizer.obs_rms).items() if normalizer.norm_obs else ():
            if rms.count < n_rows:
                rms.update(transitions.observations[key].astype(np.float64))
        if normalizer.ret_rms.count < n_rows:
            steps = zip(
                (normalizer.gamma * ~np.roll(transitions.dones, 1)).tolist(), transitions.rewards.tolist(), strict=True
            )
            returns = itertools.accumulate(steps, lambda total, step: step[0] * total + step[1], initial=0.0)
            normalizer.ret_rms.update(np.array([*returns][1:]))

    def _normalize_observations(self, arrays: dict[Any, np.ndarray]) -> Any:
        """Return a batch of raw observations, by key, as the policy takes it."""
        normalizer = self._vec_normalize_env
        return from_dict(arrays) if normalizer is None else normalizer.normalize_obs(from_dict(arrays))

    def _update_behavior_std(self, transitions: Transitions) -> None:
        """Measure `_behavior_std` with the current actor, on a random sample of `transitions`."""
        row_bytes = sum(array[:1].nbytes for array in transitions.observations.values())
        n_samples = min(_N_ERROR_SAMPLES, max(_MAX_ERROR_SAMPLE_BYTES // row_bytes, self.batch_size))
        indices = self._rng.integers(len(transitions.rewards), size=n_samples)
        batch = self._normalize_observations({key: array[indices] for key, array in transitions.observations.items()})
        errors = self.policy.predict_scaled_actions(batch, n_samples).clip(-1, 1) - transitions.actions[indices]
        self._behavior_std = max(float(np.sqrt(np.mean(errors**2))), MIN_BEHAVIOR_STD)

    def _get_decay_interval(self) -> int:
        """Return the number of timesteps for which the constraint stays constant."""
        return self.n_envs * math.ceil(self._half_life / (DECAY_UPDATES_PER_HALF_LIFE * self.n_envs))

    def _get_decayed_behavior_std(self) -> float:
        """Return `_behavior_std`, doubled for each half-life since pretraining. It is infinite without a constraint."""
        interval = self._get_decay_interval()
        n_half_lives = (self.num_timesteps - self._decay_start) // interval * interval / self._half_life
        return self._behavior_std * 2**n_half_lives if n_half_lives < N_DECAY_HALF_LIVES else math.inf

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        previous_timesteps = self.num_timesteps
        try:
            return super()._setup_learn(*args, **kwargs)
        finally:
            if self._behavior_std:
                self._decay_start += self.num_timesteps - previous_timesteps
