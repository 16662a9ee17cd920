"""Compatible off-policy deterministic actor-critic, with a Q-learning or a gradient Q-learning critic."""

import dataclasses
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_dpg.common.hyperparams import checked_field
from sb3_dpg.common.schedules import FloatOrSchedule, check_schedule
from sb3_dpg.common.validation import check_bool, check_choice, check_float, make_value_error, reject_inapplicable_args
from sb3_dpg.online.algorithm import Defaults
from sb3_dpg.online.base_policy import OnlinePolicy
from sb3_dpg.online.hyperparams import OnlineHyperparams
from sb3_dpg.online.pretraining import OnlinePretrainer
from sb3_dpg.online.rules.copdac import CopdacRule
from sb3_dpg.online.scheduler import CriticSchedules


@dataclasses.dataclass(kw_only=True)
class CopdacHyperparams(OnlineHyperparams):
    """The resolved hyperparameters of `COPDAC`."""

    vf_learning_rate: FloatOrSchedule = checked_field(check_schedule)
    natural: bool = checked_field(check_bool)
    trace_decay: float = checked_field(check_float, 0, 1)
    action_penalty: float = checked_field(check_float)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_size is not None and self.trace_decay > 0:
            raise make_value_error(
                "trace_decay", self.trace_decay, "0 with a buffer_size, as samples are not consecutive"
            )
        if self.natural:
            reject_inapplicable_args("when natural=True", action_penalty=self.action_penalty > 0)


class COPDAC(OnlinePretrainer):
    """Compatible off-policy deterministic actor-critic with Q-learning (COPDAC-Q; Silver et al. 2014, section 4.3).

    See `OnlineAlgorithm` for the other parameters.

    :param vf_learning_rate: Learning rate of the value weights v. `qf_learning_rate` applies to the advantage's w.
    :param natural: Use the natural gradient step theta += alpha_theta w. It divides the default `learning_rate` by 100.
    :param trace_decay: Lambda of the eligibility traces of w and v. It must be 0 with replay, and then defaults to 0.
    :param action_penalty: Each actor step also moves mu(s) toward 0, by `action_penalty * learning_rate * mu(s)`.
        That keeps the policy away from the action bounds, where exploration is one-sided.
    """

    hyperparams_class = CopdacHyperparams
    linear_defaults = Defaults(learning_rate=0.03, qf_learning_rate=0.1, noise_std=0.6)
    mlp_defaults = Defaults(learning_rate=0.0015, qf_learning_rate=0.03, noise_std=0.25)
    preconditioned_defaults = Defaults(
        learning_rate=0.012,
        qf_learning_rate=0.02,
        noise_std=0.3,
        lr_decay=5e-5,
        vf_learning_rate=0.1,
        trace_decay=0.85,
        action_penalty=0.05,
    )

    def __init__(
        self,
        policy: str | type[OnlinePolicy],
        env: GymEnv | str | None,
        learning_rate: FloatOrSchedule | None = None,
        *,
        vf_learning_rate: FloatOrSchedule | None = None,
        natural: bool = False,
        trace_decay: float | None = None,
        action_penalty: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.natural = natural
        self.vf_learning_rate: Any = vf_learning_rate
        self.trace_decay: Any = 0.0 if trace_decay is None and kwargs.get("buffer_size") else trace_decay
        self.action_penalty: Any = action_penalty
        super().__init__(policy, env, learning_rate, **kwargs)

    def _prefers_preconditioning(self, policy_class: type[OnlinePolicy]) -> bool:
        return not self.natural and super()._prefers_preconditioning(policy_class)

    def _get_defaults(self, policy_class: type[OnlinePolicy]) -> Defaults:
        defaults = super()._get_defaults(policy_class)
        # A natural gradient step changes the policy at every state, so it needs a lower learning rate.
        return (
            defaults._replace(learning_rate=defaults.learning_rate / 100, action_penalty=0.0)
            if self.natural
            else defaults
        )

    def _get_critic_schedules(self) -> CriticSchedules:
        return super()._get_critic_schedules() | {"vf_rate": ("vf_learning_rate", self.vf_learning_rate)}

    def _check_pretrainable(self) -> None:
        super()._check_pretrainable()
        if self.natural:  # its step moves the policy at every state, and the constraint acts at one
            raise make_value_error("natural", True, "False for pretrain()")

    def _parts(self) -> list[str]:
        return ["advantage", "value"]

    def _make_rule(self) -> CopdacRule:
        def register_trace(name: str, size: int) -> np.ndarray:
            return self._per_env(f"trace/{name}", size) if self.trace_decay else np.zeros((self.n_envs, 0), np.float32)

        return CopdacRule(
            trace_decay=self.trace_decay,
            e_w=register_trace("advantage", len(self.policy.get_weight_vector("advantage"))),
            e_v=register_trace("value", len(self.policy.get_weight_vector("value"))),
            e_delta=register_trace("expected_delta", 1),
            action_penalty=self.action_penalty,
            w=self.policy.get_weight_vector("advantage"),
            natural=self.natural,
            u_w=self.policy.get_weight_vector("advantage_correction"),
            u_v=self.policy.get_weight_vector("value_correction"),
        )


@dataclasses.dataclass(kw_only=True)
class CopdacGqHyperparams(CopdacHyperparams):
    """The resolved hyperparameters of `COPDACGQ`."""

    correction_learning_rate: FloatOrSchedule = checked_field(check_schedule)
    gq_rule: str = checked_field(check_choice, ("full", "printed"))


class COPDACGQ(COPDAC):
    """COPDAC-GQ, whose gradient Q-learning critic is stable off-policy. See `COPDAC` for the other parameters.

    :param correction_learning_rate: Learning rate of the secondary weights u. By default 1e-3, and 1e-4 with
        `preconditioned`.
    :param gq_rule: "full" is gradient Q-learning over all the critic's features. "printed" is eq. 23-27 of Silver
        et al. 2014, in which u spans only the advantage's features.
    """

    hyperparams_class = CopdacGqHyperparams

    def __init__(
        self,
        policy: str | type[OnlinePolicy],
        env: GymEnv | str | None,
        learning_rate: FloatOrSchedule | None = None,
        *,
        correction_learning_rate: FloatOrSchedule | None = None,
        gq_rule: str = "full",
        **kwargs: Any,
    ) -> None:
        self.correction_learning_rate: Any = correction_learning_rate
        self.gq_rule = gq_rule
        super().__init__(policy, env, learning_rate, **kwargs)

    def _check_arguments(self) -> None:
        if self.correction_learning_rate is None:
            # While V rises, u accumulates the TD errors' positive mean, and its correction biases the later ones.
            self.correction_learning_rate = 1e-4 if self.preconditioned else 1e-3
        super()._check_arguments()

    def _get_critic_schedules(self) -> CriticSchedules:
        schedules = super()._get_critic_schedules()
        schedules["correction_rate"] = ("correction_learning_rate", self.correction_learning_rate)
        return schedules

    def _parts(self) -> list[str]:
        names = [*super()._parts(), "advantage_correction"]
        return [*names, "value_correction"] if self.gq_rule == "full" else names
