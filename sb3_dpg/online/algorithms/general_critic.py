"""Deterministic actor-critics whose critic is a general function of the state and quadratic in the action."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_dpg.common.hyperparams import Hyperparams, checked_field
from sb3_dpg.common.schedules import FloatOrSchedule
from sb3_dpg.common.validation import check_bool
from sb3_dpg.online.algorithm import Defaults, OnlineAlgorithm
from sb3_dpg.online.base_policy import OnlinePolicy
from sb3_dpg.online.features.raw import count_monomials
from sb3_dpg.online.hyperparams import NoReplayHyperparams, OnlineHyperparams
from sb3_dpg.online.rules.general_critic import ActionBasis, OpdacRule, SarsaRule


@dataclasses.dataclass(kw_only=True)
class GeneralCriticHyperparams(OnlineHyperparams):
    """The resolved hyperparameters of `OPDAC`."""

    dueling: bool = checked_field(check_bool)


@dataclasses.dataclass(kw_only=True)
class SarsaHyperparams(GeneralCriticHyperparams, NoReplayHyperparams):
    """The resolved hyperparameters of `SarsaDAC`."""


class _GeneralCriticAlgorithm(OnlineAlgorithm):
    hyperparams_class: ClassVar[type[Hyperparams]] = GeneralCriticHyperparams
    linear_defaults = Defaults(learning_rate=0.03, qf_learning_rate=0.3, noise_std=0.6)
    mlp_defaults = Defaults(learning_rate=0.001, qf_learning_rate=0.6, noise_std=0.6)

    def __init__(
        self,
        policy: str | type[OnlinePolicy],
        env: GymEnv | str | None,
        learning_rate: FloatOrSchedule | None = None,
        *,
        dueling: bool = True,
        **kwargs: Any,
    ) -> None:
        self.dueling = dueling
        super().__init__(policy, env, learning_rate, **kwargs)

    def _parts(self) -> list[str]:
        return ["action_value"]

    def _make_action_basis(self) -> ActionBasis:
        size = count_monomials(len(self.policy.action_bounds.low), degree=2)
        return ActionBasis(
            dueling=self.dueling, features=np.zeros(size, np.float32), mean_monomials=np.zeros(size, np.float32)
        )


class OPDAC(_GeneralCriticAlgorithm):
    """Off-policy deterministic actor-critic (Silver et al. 2014, section 4.2).

    See `OnlineAlgorithm` for the other parameters.

    :param dueling: Use Q(s, a) = V(s) + P(s, a) - P(s, mu(s)), where P is quadratic in the action. If False, Q = P,
        with which Q-learning can diverge when mu(s) is near an action bound.
    """

    def _make_rule(self) -> OpdacRule:
        return OpdacRule(action_basis=self._make_action_basis())


class SarsaDAC(_GeneralCriticAlgorithm):
    """On-policy deterministic actor-critic (Silver et al. 2014, section 4.1). See `OPDAC` for parameters."""

    hyperparams_class = SarsaHyperparams

    def _make_rule(self) -> SarsaRule:
        return SarsaRule(
            action_basis=self._make_action_basis(),
            has_previous_transition=self._per_env("has_previous_transition", dtype=np.bool_),
            previous_observations=self._per_env("observations", self.policy.flattener.size, dtype=np.float64),
            previous_actions=self._per_env("actions", len(self.policy.action_bounds.low)),
            previous_rewards=self._per_env("rewards", dtype=np.float64),
        )
