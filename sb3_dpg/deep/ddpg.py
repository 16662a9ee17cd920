"""DDPG as its paper describes it."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv

from sb3_dpg.common.hyperparams import checked_field
from sb3_dpg.common.schedules import FloatOrSchedule
from sb3_dpg.common.validation import check_bool, check_choice, check_float, reject_inapplicable_args
from sb3_dpg.deep.algorithm import DeepAlgorithm
from sb3_dpg.deep.backends.base import BackendConfig
from sb3_dpg.deep.hyperparams import CriticLearningRate, DeepHyperparams, resolve_learning_rates
from sb3_dpg.deep.normalization import NormMode
from sb3_dpg.deep.optimizers import WeightDecay
from sb3_dpg.deep.policies import CnnPolicy, MlpPolicy
from sb3_dpg.deep.update import UpdateConfig

_NORM_MODES = {"batch": NormMode.BATCH_STATS, "running": NormMode.EVAL}
_N_STATS_WARMUP_UPDATES = 100
"""For this many updates the targets copy the running statistics, whose initial values ignore the inputs' units."""


@dataclasses.dataclass(kw_only=True)
class DdpgHyperparams(DeepHyperparams):
    """See `BatchNormDDPG` for the fields' meanings."""

    ou_theta: float
    ou_sigma: float = checked_field(check_float)
    ou_dt: float = checked_field(check_float, open_low=True)
    critic_l2: float = checked_field(check_float)
    l2_scope: str = checked_field(check_choice, ("all", "weights", "hidden_weights", "unnormalized_weights"))
    decoupled_weight_decay: bool = checked_field(check_bool)
    batch_norm: bool = checked_field(check_bool)
    target_networks: bool = checked_field(check_bool)
    target_statistics: str = checked_field(check_choice, ("observations", "polyak", *_NORM_MODES))
    dq_da_statistics: str = checked_field(check_choice, _NORM_MODES)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ou_theta = check_float("ou_theta", self.ou_theta, 0, 2 / self.ou_dt, open_high=True)  # else unstable
        if self.batch_norm != bool(self.default_policy_kwargs["norm"]):
            raise ValueError(f"batch_norm cannot be changed in an existing model, got batch_norm={self.batch_norm}")


class BatchNormDDPG(DeepAlgorithm):
    """Deep deterministic policy gradient (Lillicrap et al. 2016), with the paper's settings as defaults.

    `DeepAlgorithm` documents the other arguments.

    :param learning_rate: By default 1e-4. If it is given without `qf_learning_rate`, it is also the critic's.
    :param qf_learning_rate: "auto" is 1e-3 unless `learning_rate` is given.
    :param batch_size: By default 64, and 16 with `CnnPolicy`.
    :param tau: By default 0.001.
    :param ou_theta: The Ornstein-Uhlenbeck noise's rate of mean reversion. By default 0.15.
    :param ou_sigma: Its volatility, in normalized action units ([-1, 1]). By default 0.2.
    :param ou_dt: Its time step. By default 1.
    :param critic_l2: The critic's weight decay coefficient.
    :param l2_scope: The parameters that `critic_l2` applies to: "all", "weights" (no biases or batch-norm parameters),
        "hidden_weights" (nor the output layer) or "unnormalized_weights" (the weights that no batch norm follows).
    :param decoupled_weight_decay: False adds `critic_l2 * param` to each gradient, as Adam's `weight_decay` does. True
        multiplies each parameter by `1 - lr * critic_l2`, as AdamW's does.
    :param batch_norm: False gives the paper's ablation without batch norm.
    :param target_networks: False gives its ablation without target networks.
    :param target_statistics: The statistics of the targets' batch norm: "polyak" averages the trained networks'
        running statistics with the coefficient `tau`, "running" copies them, and "batch" uses those of the batch's next
        observations. "observations" (the default) is "polyak" for the actor, and for the critic uses those of the
        batch's observations, so that Q(s, a) and Q'(s', a') are normalized alike.
    :param dq_da_statistics: Those of the critic's batch norm in the actor's loss: "batch" (the default) or "running".
    """

    hyperparams_class = DdpgHyperparams

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        learning_rate: FloatOrSchedule | None = None,
        *,
        qf_learning_rate: CriticLearningRate = "auto",
        batch_size: int | None = None,
        tau: float | None = None,
        ou_theta: float | None = None,
        ou_sigma: float | None = None,
        ou_dt: float | None = None,
        critic_l2: float = 1e-2,
        l2_scope: str = "all",
        decoupled_weight_decay: bool = True,
        batch_norm: bool = True,
        target_networks: bool = True,
        target_statistics: str | None = None,
        dq_da_statistics: str | None = None,
        **kwargs: Any,
    ) -> None:
        explicit_args: dict[str, Any] = {"ou_theta": ou_theta, "ou_sigma": ou_sigma, "ou_dt": ou_dt, "tau": tau}
        explicit_args |= {"target_statistics": target_statistics, "dq_da_statistics": dq_da_statistics}
        self.ou_theta = 0.15 if ou_theta is None else ou_theta
        self.ou_sigma = 0.2 if ou_sigma is None else ou_sigma
        self.ou_dt = 1.0 if ou_dt is None else ou_dt
        self.critic_l2, self.l2_scope, self.decoupled_weight_decay = critic_l2, l2_scope, decoupled_weight_decay
        self.batch_norm, self.target_networks = batch_norm, target_networks
        self.target_statistics = "observations" if target_statistics is None else target_statistics
        self.dq_da_statistics = "batch" if dq_da_statistics is None else dq_da_statistics
        if batch_size is None:
            batch_size = 16 if issubclass(self.resolve_policy_class(policy), CnnPolicy) else 64
        tau = 0.001 if tau is None else tau
        learning_rate, qf_learning_rate = resolve_learning_rates(learning_rate, qf_learning_rate, (1e-4, 1e-3))
        super().__init__(
            policy, env, learning_rate, qf_learning_rate=qf_learning_rate, batch_size=batch_size, tau=tau, **kwargs
        )
        self._check_explicit_args(explicit_args)

    def _check_explicit_args(self, args: dict[str, Any]) -> None:
        if self.action_noise is not None:
            is_set = {name: args.get(name) is not None for name in ("ou_theta", "ou_sigma", "ou_dt")}
            reject_inapplicable_args("when action_noise is set", **is_set)
        if not self.target_networks:
            reject_inapplicable_args("when target_networks=False", tau=args.get("tau") is not None)
        if not self.batch_norm:
            is_set = {name: args.get(name) is not None for name in ("target_statistics", "dq_da_statistics")}
            reject_inapplicable_args("when batch_norm=False", **is_set)

    def _policy_defaults(self) -> dict[str, Any]:
        norm = "batch" if self.batch_norm else None
        if issubclass(self.policy_class, CnnPolicy):
            return {"norm": norm, "net_arch": [200, 200], "action_layer": 0, "last_layer_bound": 3e-4}
        return {"norm": norm, "net_arch": [400, 300], "action_layer": 1, "last_layer_bound": 3e-3}

    def _get_noise_std(self) -> float:
        retention = 1 - self.ou_theta * self.ou_dt
        return self.ou_sigma * math.sqrt(self.ou_dt / max(1 - retention**2, 1e-3))

    def _advance_noise(self, noise: np.ndarray) -> None:
        noise *= 1 - self.ou_theta * self.ou_dt
        noise += self._rng.normal(0, self.ou_sigma * math.sqrt(self.ou_dt), noise.shape)

    def _get_decayed_parameters(self) -> set[torch.Tensor]:
        heads = self.critic.heads
        params: set[Any] = {param for param in self.critic.parameters() if param.ndim > 1 or self.l2_scope == "all"}
        if self.l2_scope == "hidden_weights":
            return params - {param for head in heads for param in head.blocks[-1].parameters()}
        if self.l2_scope == "unnormalized_weights" and heads[0].input_norm is not None:
            # Batch norm follows the extractor and every block before the action joins.
            return params & {param for head in heads for param in head.blocks[head.action_layer :].parameters()}
        return params

    def _get_backend_config(self, batch_size: int) -> BackendConfig:
        coefficients = dict.fromkeys(self._get_decayed_parameters(), self.critic_l2)
        config = super()._get_backend_config(batch_size)
        return config._replace(
            weight_decay=WeightDecay(coefficients, self.decoupled_weight_decay),
            dq_da_mode=_NORM_MODES[self.dq_da_statistics],
        )

    def _get_update_config(self, update_running_stats: bool) -> UpdateConfig:
        config = super()._get_update_config(update_running_stats)
        if not self.target_networks:
            config = config._replace(actor_tau=1.0, critic_tau=1.0)
        # Before the first update there are no running statistics.
        if self.target_statistics == "batch" or (self._n_updates == 1 and self.batch_norm):
            return config._replace(target_mode=NormMode.BATCH_STATS)
        if self.target_statistics == "observations" and self.batch_norm:
            config = config._replace(shares_batch_stats=True)
        if self.target_statistics != "running" and self._n_updates > _N_STATS_WARMUP_UPDATES:
            return config._replace(target_stats_tau=config.critic_tau)
        return config
