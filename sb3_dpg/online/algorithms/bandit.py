"""The continuous bandit algorithms of Silver et al. 2014, section 5.1, which maximize the immediate reward."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv

from sb3_dpg.common.hyperparams import Hyperparams, checked_field
from sb3_dpg.common.schedules import FloatOrSchedule
from sb3_dpg.common.validation import check_int, reject_inapplicable_args
from sb3_dpg.online.algorithm import Defaults, OnlineAlgorithm
from sb3_dpg.online.algorithms.stochastic import GaussianAlgorithm, GaussianHyperparams
from sb3_dpg.online.base_policy import OnlinePolicy
from sb3_dpg.online.hyperparams import NoReplayHyperparams
from sb3_dpg.online.policies import LinearPolicy
from sb3_dpg.online.rules.bandit import BanditRule
from sb3_dpg.online.scheduler import CriticSchedules

MAX_REGRESSORS = 2048
"""The least-squares solve is cubic in the number of regressors."""


@dataclasses.dataclass(kw_only=True)
class BanditHyperparams(NoReplayHyperparams):
    """The resolved hyperparameters of `BanditCOPDAC`."""

    batch_size: int = checked_field(check_int, optional=True)
    """None only until the model is set up."""


# The order of the bases selects the `noise_std` field of `GaussianHyperparams`, and also its `batch_size` field.
@dataclasses.dataclass(kw_only=True)
class GaussianBanditHyperparams(GaussianHyperparams, BanditHyperparams):
    """The resolved hyperparameters of `BanditStochasticAC`."""

    batch_size: int = checked_field(check_int, optional=True)


class _BanditAlgorithm(OnlineAlgorithm):
    hyperparams_class: ClassVar[type[Hyperparams]] = BanditHyperparams
    policy_aliases: ClassVar[dict[str, Any]] = {"LinearPolicy": LinearPolicy}
    linear_defaults = Defaults(learning_rate=0.002, qf_learning_rate=0.0, noise_std=0.01)
    _default_batch_size = None

    def __init__(
        self,
        policy: str | type[OnlinePolicy],
        env: GymEnv | str | None,
        learning_rate: FloatOrSchedule | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, learning_rate, **kwargs)
        self._check_explicit_args({"gamma": kwargs.get("gamma")})

    def _check_explicit_args(self, args: dict[str, Any]) -> None:
        reject_inapplicable_args(
            f"to {type(self).__name__}, whose critic is a least-squares fit of the immediate reward",
            qf_learning_rate=args.get("qf_learning_rate") is not None,
            gamma=args.get("gamma") is not None,
        )
        super()._check_explicit_args(args)

    def _make_policy(self) -> OnlinePolicy:
        """Default to raw features, and to the constant feature alone if there is only one state."""
        if self.policy_kwargs.setdefault("features", "raw") == "raw" and self.observation_space == spaces.Discrete(1):
            self.policy_kwargs.setdefault("features_kwargs", {"degree": 0})
        return super()._make_policy()

    def _get_critic_schedules(self) -> CriticSchedules:
        return {}

    def _make_rule(self) -> BanditRule:
        n_actor_weights = len(self.policy.get_weight_vector("actor"))
        n_log_std_weights = len(self.policy.get_weight_vector("shared_log_std"))
        n_regressors = n_actor_weights + n_log_std_weights + len(self.policy.get_weight_vector("value"))
        if n_regressors > MAX_REGRESSORS:
            raise ValueError(
                f"The critic supports at most {MAX_REGRESSORS:,} regressors, got {n_regressors:,} with "
                f"features={self.policy_kwargs['features']!r}; reduce the number of features"
            )
        batch_size = self.batch_size or max(2 * n_actor_weights, n_regressors + 2)
        self.batch_size = check_int("batch_size", batch_size, n_regressors)
        design_matrix = self._keep("design_matrix", self.batch_size, n_regressors + 1)
        n_samples = self._keep("n_samples", 1, dtype=np.int64)
        if not design_matrix[0].any():  # a new `batch_size` has reallocated it, which discards the incomplete batch
            n_samples[0] = 0
        return BanditRule(
            is_stochastic=n_log_std_weights > 0,
            coefficients=self._keep("coefficients", n_regressors),
            design_matrix=design_matrix,
            observations=self._keep("observations", self.batch_size, self.policy.flattener.size, dtype=np.float64),
            n_samples=n_samples,
            normal_equations=np.zeros((n_regressors, n_regressors + 1)),
            policy_grad=np.zeros(n_actor_weights + n_log_std_weights, np.float32),
        )


class BanditCOPDAC(_BanditAlgorithm):
    """COPDAC-B (Silver et al. 2014, section 5.1), which maximizes the immediate reward with a least-squares critic.

    It takes the parameters of `OnlineAlgorithm`, except `qf_learning_rate`, `gamma` and those of replay.

    :param batch_size: Number of transitions per least-squares fit and actor step. Defaults to twice the number of
        actor weights, or to the number of regressors plus 2 if that is greater. The critic has one regressor per
        weight of the policy and of V(s), and at most 2,048.
    """

    def _parts(self) -> list[str]:
        return ["value"]


class BanditStochasticAC(_BanditAlgorithm, GaussianAlgorithm):
    """SAC-B, a Gaussian policy with one learned standard deviation for all axes. See `BanditCOPDAC` for parameters."""

    hyperparams_class = GaussianBanditHyperparams

    def _parts(self) -> list[str]:
        return ["shared_log_std", "value"]
