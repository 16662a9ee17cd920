"""Evaluates the online algorithms' schedules, and passes their hyperparameters to the kernels."""

from typing import Any, NamedTuple

import numpy as np

from sb3_dpg.common.algorithm import BaseDPGAlgorithm
from sb3_dpg.common.overrides import is_overridden
from sb3_dpg.common.schedules import FloatOrSchedule, evaluate_schedule, is_constant_schedule
from sb3_dpg.online.agent import KernelHyperparams, LearnerState

N_SCHEDULE_UPDATES = 1000
"""Schedules advance this many times per `learn` call, at the same steps in the Python loop and the compiled one."""

CriticSchedules = dict[str, tuple[str, FloatOrSchedule]]
"""Maps a field of `KernelHyperparams` to the name and the value of the constructor parameter that sets it."""


class KernelOptimizer(NamedTuple):
    """One learning rate of the kernels, in the form of an optimizer for `_update_learning_rate`."""

    name: str
    """The constructor parameter that sets the learning rate."""
    param_groups: list[dict[str, float]]
    """One group, whose only key is "lr"."""


class KernelScheduler(BaseDPGAlgorithm):
    """An algorithm whose kernels read their hyperparameters from `LearnerState.dials`."""

    _learner_state: LearnerState
    _constant_hyperparams: tuple[Any, ...] | None
    """The arguments that `dials` was computed from, if none of them is a varying schedule."""
    qf_learning_rate: FloatOrSchedule
    noise_std: FloatOrSchedule
    noise_correlation: float
    lr_decay: float
    scale_td_error: bool
    respect_bounds: bool

    def _get_critic_schedules(self) -> CriticSchedules:
        """Return the critic's learning rates. Fields that are omitted are 0."""
        schedule = ("qf_learning_rate", self.qf_learning_rate)
        return {"qf_rate": schedule, "vf_rate": schedule}

    def _samples_learned_std(self) -> bool:
        """Return whether exploration uses the policy's learned standard deviation."""
        return False

    def _get_schedule_position(self) -> tuple[int, int]:
        """Return the numbers of vectorised steps since the last schedule update and until the next one."""
        start = self._num_timesteps_at_start
        interval = max((self._total_timesteps - start) // (N_SCHEDULE_UPDATES * self.n_envs), 1)
        steps_since_update = (self.num_timesteps - start) // self.n_envs % interval
        return steps_since_update, interval - steps_since_update

    def _get_schedule_progress(self) -> float:
        """Return the value of `progress_remaining` at the last schedule update."""
        steps_since_update, _ = self._get_schedule_position()
        timestep = self.num_timesteps - steps_since_update * self.n_envs
        return max(1 - timestep / max(self._total_timesteps, 1), 0.0)

    def _update_learning_rate(self, optimizers: Any) -> None:
        """Apply each `KernelOptimizer`'s schedule to it, and `learning_rate` to any torch optimizer."""
        schedules = dict(self._get_critic_schedules().values())
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            name = optimizer.name if isinstance(optimizer, KernelOptimizer) else "learning_rate"
            for group in optimizer.param_groups:
                group["lr"] = evaluate_schedule(
                    name, schedules.get(name, self.lr_schedule), self._get_schedule_progress()
                )

    def _apply_custom_lr_update(self) -> None:
        """Call an overridden `_update_learning_rate` with the actor's optimizer first, and pass on its results."""
        names = {"actor_rate": "learning_rate"}
        names |= {field: name for field, (name, _) in self._get_critic_schedules().items()}
        hyperparams, is_first_call = self._learner_state.dials, "learning_rates" not in self._state_arrays
        rates = self._keep("learning_rates", len(names), dtype=np.float64)  # they persist, as in a torch optimizer
        if is_first_call:
            rates[...] = [hyperparams[field][0] for field in names]
        optimizers = [
            KernelOptimizer(name=name, param_groups=[{"lr": rate}])
            for name, rate in zip(names.values(), rates.tolist(), strict=True)
        ]
        self._update_learning_rate(list(optimizers))
        for index, (field, optimizer) in enumerate(zip(names, optimizers, strict=True)):
            hyperparams[field] = rates[index] = evaluate_schedule(optimizer.name, optimizer.param_groups[0]["lr"])

    def _update_hyperparams(self) -> None:
        """Pass the hyperparameters to the kernels. A callback may have changed them."""
        self._has_custom_lr_update = is_overridden(self, "_update_learning_rate")
        critic_schedules, has_action_noise = self._get_critic_schedules(), self.action_noise is not None
        flags = (has_action_noise, self.scale_td_error, self.respect_bounds, self._has_custom_lr_update)
        values = (self.lr_schedule, self.lr_decay, self.gamma, self.noise_std, self.noise_correlation, critic_schedules)
        if self._constant_hyperparams and self._constant_hyperparams == (flags, values, self.lr_schedule(1.0)):
            return  # with a callback, this method runs at every step
        progress_remaining = self._get_schedule_progress()
        critic_rates = {
            field: evaluate_schedule(name, schedule, progress_remaining)
            for field, (name, schedule) in critic_schedules.items()
        }
        self._learner_state.dials[0] = KernelHyperparams(
            actor_rate=evaluate_schedule("learning_rate", self.lr_schedule, progress_remaining),
            actor_decay=self.lr_decay,
            gamma=self.gamma,
            # The samples of `action_noise` are added unchanged.
            noise_std=1.0 if has_action_noise else evaluate_schedule("noise_std", self.noise_std, progress_remaining),
            noise_correlation=0.0 if has_action_noise else self.noise_correlation,
            scale_td_error=self.scale_td_error,
            respect_bounds=self.respect_bounds,
            samples_learned_std=self._samples_learned_std(),
            **critic_rates,
        )
        self._constant_hyperparams = (flags, values, self.lr_schedule(1.0)) if self._has_constant_schedules() else None

    def _has_constant_schedules(self) -> bool:
        critic_schedules = [schedule for _, schedule in self._get_critic_schedules().values()]
        return all(map(is_constant_schedule, (self.lr_schedule, self.noise_std, *critic_schedules)))
