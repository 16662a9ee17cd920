"""The stochastic policy gradient baselines of Silver et al. 2014."""

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_dpg.common.hyperparams import Hyperparams, checked_field
from sb3_dpg.common.schedules import FloatOrSchedule, check_schedule
from sb3_dpg.common.validation import check_bool, check_float, reject_inapplicable_args
from sb3_dpg.online.algorithm import Defaults, OnlineAlgorithm
from sb3_dpg.online.base_policy import OnlinePolicy
from sb3_dpg.online.hyperparams import NoReplayHyperparams
from sb3_dpg.online.rules.stochastic import ActorCriticRule, ReinforceRule, Traces
from sb3_dpg.online.scheduler import CriticSchedules


@dataclasses.dataclass(kw_only=True)
class GaussianHyperparams(NoReplayHyperparams):
    """The resolved hyperparameters of `GaussianAlgorithm`, whose gradient needs the density of each action."""

    noise_std: float = checked_field(check_float, open_low=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        reject_inapplicable_args(
            "to a stochastic policy, which samples independent Gaussian actions",
            action_noise=self.action_noise is not None,
            noise_correlation=self.noise_correlation != 0,
        )


class GaussianAlgorithm(OnlineAlgorithm):
    """The base class of algorithms with a Gaussian policy. Its learned standard deviation starts at `noise_std`."""

    hyperparams_class: ClassVar[type[Hyperparams]] = GaussianHyperparams

    def _parts(self) -> list[str]:
        return ["log_std", "value"]

    def _samples_learned_std(self) -> bool:
        return True

    def _register_traces(self, prefix: str, for_policy: bool = True, for_critic: bool = True) -> Traces:
        """Return per-env state arrays named "<prefix>/<weight name>". Those that are not requested are empty."""

        def register_trace(weight_name: str, is_requested: bool) -> np.ndarray:
            n_weights = len(self.policy.get_weight_vector(weight_name)) if is_requested else 0
            return self._per_env(f"{prefix}/{weight_name}", n_weights)

        return Traces(
            actor=register_trace("actor", for_policy),
            log_std=register_trace("log_std", for_policy),
            critic=register_trace("value", for_critic),
        )


@dataclasses.dataclass(kw_only=True)
class StochasticAcHyperparams(GaussianHyperparams):
    """The resolved hyperparameters of `StochasticAC`."""

    trace_decay: float = checked_field(check_float, 0, 1)


class StochasticAC(GaussianAlgorithm):
    """On-policy actor-critic with traces, "SAC" in Silver et al. 2014. See `OnlineAlgorithm` for the other parameters.

    :param trace_decay: Lambda of the actor's and the critic's eligibility traces.
    """

    hyperparams_class = StochasticAcHyperparams
    linear_defaults = Defaults(learning_rate=0.03, qf_learning_rate=0.3, noise_std=0.6, trace_decay=0.5)
    mlp_defaults = Defaults(learning_rate=0.001, qf_learning_rate=0.3, noise_std=0.5, trace_decay=0.5)
    preconditioned_defaults: ClassVar[Defaults | None] = Defaults(
        learning_rate=0.001, qf_learning_rate=0.1, noise_std=0.4, lr_decay=5e-5, trace_decay=0.85
    )

    def __init__(
        self,
        policy: str | type[OnlinePolicy],
        env: GymEnv | str | None,
        learning_rate: FloatOrSchedule | None = None,
        *,
        trace_decay: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.trace_decay: Any = trace_decay
        super().__init__(policy, env, learning_rate, **kwargs)

    def _make_rule(self) -> ActorCriticRule:
        has_traces = self.trace_decay > 0
        return ActorCriticRule(
            traces=self._register_traces("trace", for_policy=has_traces, for_critic=has_traces),
            trace_decay=self.trace_decay,
            off_policy=False,
            max_importance_ratio=math.inf,
            u=self.policy.get_weight_vector("value_correction"),
        )


@dataclasses.dataclass(kw_only=True)
class OffPacHyperparams(StochasticAcHyperparams):
    """The resolved hyperparameters of `OffPAC`."""

    correction_learning_rate: FloatOrSchedule | None = checked_field(check_schedule, optional=True)
    max_importance_ratio: float | None = checked_field(check_float, 1, optional=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preconditioned:  # GTD needs the inner product of u and the trace before preconditioning
            reject_inapplicable_args(
                "when preconditioned=True", correction_learning_rate=self.correction_learning_rate is not None
            )


class OffPAC(StochasticAC):
    """Off-policy actor-critic (Degris, White and Sutton 2012). See `StochasticAC` for the other parameters.

    The behavior policy is a Gaussian around mu(s) with the fixed standard deviation `noise_std`, as in COPDAC.

    :param correction_learning_rate: Learning rate of GTD(lambda)'s secondary weights. None omits them, as in Silver
        et al. 2014.
    :param max_importance_ratio: Upper clipping bound of the importance ratio. None disables clipping, as in the paper.
    """

    hyperparams_class = OffPacHyperparams
    mlp_defaults = Defaults(learning_rate=0.003, qf_learning_rate=0.03, noise_std=0.4)
    preconditioned_defaults = None

    def __init__(
        self,
        policy: str | type[OnlinePolicy],
        env: GymEnv | str | None,
        learning_rate: FloatOrSchedule | None = None,
        *,
        trace_decay: float = 0.0,
        correction_learning_rate: FloatOrSchedule | None = None,
        max_importance_ratio: float | None = 10.0,
        **kwargs: Any,
    ) -> None:
        self.correction_learning_rate, self.max_importance_ratio = correction_learning_rate, max_importance_ratio
        super().__init__(policy, env, learning_rate, trace_decay=trace_decay, **kwargs)

    def _samples_learned_std(self) -> bool:
        return False

    def _get_critic_schedules(self) -> CriticSchedules:
        schedules = super()._get_critic_schedules()
        if self.correction_learning_rate is not None:
            schedules["correction_rate"] = ("correction_learning_rate", self.correction_learning_rate)
        return schedules

    def _parts(self) -> list[str]:
        names = super()._parts()
        return names if self.correction_learning_rate is None else [*names, "value_correction"]

    def _make_rule(self) -> ActorCriticRule:
        u, has_traces = self.policy.get_weight_vector("value_correction"), self.trace_decay > 0
        return ActorCriticRule(
            traces=self._register_traces("trace", for_policy=has_traces, for_critic=has_traces or len(u) > 0),
            trace_decay=self.trace_decay,
            off_policy=True,
            max_importance_ratio=self.max_importance_ratio or math.inf,
            u=u,
        )


@dataclasses.dataclass(kw_only=True)
class ReinforceHyperparams(GaussianHyperparams):
    """The resolved hyperparameters of `Reinforce`."""

    baseline: bool = checked_field(check_bool)


class Reinforce(GaussianAlgorithm):
    """REINFORCE (Williams 1992), with one update per episode. See `OnlineAlgorithm` for the other parameters.

    :param baseline: Subtract a learned V(s) from the return, and bootstrap from it when an episode is truncated.
    """

    hyperparams_class = ReinforceHyperparams
    linear_defaults = Defaults(learning_rate=0.1, qf_learning_rate=1.0, noise_std=0.6)
    mlp_defaults = Defaults(learning_rate=0.02, qf_learning_rate=0.5, noise_std=0.5)

    def __init__(
        self,
        policy: str | type[OnlinePolicy],
        env: GymEnv | str | None,
        learning_rate: FloatOrSchedule | None = None,
        *,
        baseline: bool = True,
        **kwargs: Any,
    ) -> None:
        self.baseline = baseline
        super().__init__(policy, env, learning_rate, **kwargs)

    def _check_explicit_args(self, args: dict[str, Any]) -> None:
        if not self.baseline:
            reject_inapplicable_args("when baseline=False", qf_learning_rate=args.get("qf_learning_rate") is not None)
        super()._check_explicit_args(args)

    def _get_critic_schedules(self) -> CriticSchedules:
        return super()._get_critic_schedules() if self.baseline else {}

    def _make_rule(self) -> ReinforceRule:
        return ReinforceRule(
            traces=self._register_traces("trace"),
            accumulated_grads=self._register_traces("accumulated_grads"),
            episode_lengths=self._per_env("lengths", dtype=np.int64),
        )
