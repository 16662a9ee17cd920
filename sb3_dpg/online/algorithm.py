"""The base class of the online algorithms."""

import abc
from typing import Any, ClassVar, NamedTuple

import torch
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv

from sb3_dpg.common import validation
from sb3_dpg.common.hyperparams import Hyperparams
from sb3_dpg.common.schedules import FloatOrSchedule, evaluate_schedule
from sb3_dpg.online.base_policy import OnlinePolicy
from sb3_dpg.online.hyperparams import OnlineHyperparams
from sb3_dpg.online.learner import OnlineLearner
from sb3_dpg.online.policies import LinearPolicy, MlpPolicy


class Defaults(NamedTuple):
    """The values of the arguments left at None. It requires `learning_rate`, `qf_learning_rate` and `noise_std`."""

    learning_rate: float
    qf_learning_rate: float
    noise_std: float
    lr_decay: float = 0.0
    vf_learning_rate: float = 0.3
    trace_decay: float = 0.0
    action_penalty: float = 0.0


class OnlineAlgorithm(OnlineLearner):
    """The base class of the online algorithms.

    Learning rates and `noise_std` accept a float or an SB3 schedule. An argument left at None takes its value from the
    class's `linear_defaults`, `mlp_defaults` or `preconditioned_defaults`. Parameters not listed here are as in SB3.

    A subclass sets `linear_defaults` and `mlp_defaults`, and implements `_parts` and `_make_rule`.

    :param policy: "LinearPolicy", "MlpPolicy", "MultiInputPolicy", or a subclass of one of them.
    :param learning_rate: The actor's learning rate.
    :param qf_learning_rate: The critic's learning rate.
    :param noise_std: Standard deviation of the Gaussian exploration noise, in normalized action units ([-1, 1]).
    :param noise_correlation: Lag-1 autocorrelation of that noise, in [0, 1).
    :param action_noise: An SB3 action noise that replaces the Gaussian noise.
    :param lr_decay: After n updates, `learning_rate` is divided by sqrt(1 + lr_decay * n).
    :param preconditioned: Use layer-normed networks and RMS-preconditioned steps, with the class's
        `preconditioned_defaults`. None selects True if the class has such defaults, and the model has `MlpPolicy`,
        `normalize_steps` and no replay.
    :param normalize_steps: Divide each learning rate by the squared norm of its gradient.
    :param scale_td_error: Divide the actor's learning rate by the running root mean square of the TD error,
        or of dQ/da for a deterministic actor with `preconditioned`.
    :param respect_bounds: Zero the update components that would move the policy further outside the action bounds.
    :param buffer_size: Capacity of the replay buffer. If None, each transition is used once, when it is collected.
    :param batch_size: With replay, the number of single-transition updates per gradient step; defaults to 8.
    :param gradient_steps: With replay, the number of gradient steps every `train_freq`.
    :param learning_starts: Number of initial steps with uniformly random actions and no updates.
    :param device: "auto" or "cpu"; the kernels run on the CPU.
    """

    family = "online"
    _fixed_arguments = (*OnlineLearner._fixed_arguments, "preconditioned")
    hyperparams_class: ClassVar[type[Hyperparams]] = OnlineHyperparams
    policy_aliases: ClassVar[dict[str, Any]] = {
        "LinearPolicy": LinearPolicy,
        "MlpPolicy": MlpPolicy,
        "MultiInputPolicy": MlpPolicy,
    }
    linear_defaults: ClassVar[Defaults]
    mlp_defaults: ClassVar[Defaults]
    preconditioned_defaults: ClassVar[Defaults | None] = None
    _default_batch_size: ClassVar[int | None] = 8
    """None if `batch_size` applies without replay, and `_make_rule` resolves its default."""

    def __init__(
        self,
        policy: str | type[OnlinePolicy],
        env: GymEnv | str | None,
        learning_rate: FloatOrSchedule | None = None,
        *,
        qf_learning_rate: FloatOrSchedule | None = None,
        gamma: float = 0.99,
        noise_std: FloatOrSchedule | None = None,
        noise_correlation: float = 0.0,
        action_noise: ActionNoise | None = None,
        lr_decay: float | None = None,
        preconditioned: bool | None = None,
        normalize_steps: bool = True,
        scale_td_error: bool = True,
        respect_bounds: bool = True,
        buffer_size: int | None = None,
        batch_size: int | None = None,
        gradient_steps: int = 1,
        train_freq: int | tuple[int, str] = 1,
        learning_starts: int = 0,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        if str(device) not in ("auto", "cpu"):
            raise validation.make_value_error("device", device, f"'cpu' or 'auto' for {type(self).__name__}")
        policy = self.resolve_policy_class(policy)
        if preconditioned is None:
            preconditioned = bool(normalize_steps) and buffer_size is None and self._prefers_preconditioning(policy)
        self.preconditioned = preconditioned
        defaults = self._get_defaults(policy)
        self.lr_decay = defaults.lr_decay if lr_decay is None else lr_decay
        for name in ("vf_learning_rate", "trace_decay", "action_penalty"):  # a subclass stores those that it has
            if getattr(self, name, 0) is None:
                setattr(self, name, getattr(defaults, name))
        super().__init__(
            policy,
            env,
            defaults.learning_rate if learning_rate is None else learning_rate,
            buffer_size=buffer_size,
            batch_size=self._default_batch_size if batch_size is None else batch_size,
            gradient_steps=gradient_steps,
            train_freq=train_freq,
            learning_starts=learning_starts,
            gamma=gamma,
            action_noise=action_noise,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            seed=seed,
            device="cpu",
        )
        self.qf_learning_rate = defaults.qf_learning_rate if qf_learning_rate is None else qf_learning_rate
        self.noise_std = defaults.noise_std if noise_std is None else noise_std
        self.noise_correlation = noise_correlation
        self.normalize_steps, self.scale_td_error, self.respect_bounds = normalize_steps, scale_td_error, respect_bounds
        if _init_setup_model:
            explicit_args = {"qf_learning_rate": qf_learning_rate, "noise_std": noise_std, "batch_size": batch_size}
            self._check_explicit_args(explicit_args | {"noise_correlation": noise_correlation})
            self._finish_construction()

    def _check_explicit_args(self, args: dict[str, Any]) -> None:
        # These checks apply to explicit arguments only: a callback may set `action_noise` on any model later.
        if self.action_noise is not None:
            validation.reject_inapplicable_args(
                "when action_noise is set",
                noise_std=args.get("noise_std") is not None,
                noise_correlation=bool(args.get("noise_correlation")),
            )
        if self.buffer_size is None and self._default_batch_size is not None:
            validation.reject_inapplicable_args("when buffer_size=None", batch_size=args.get("batch_size") is not None)

    def _get_defaults(self, policy_class: type[OnlinePolicy]) -> Defaults:
        if not issubclass(policy_class, MlpPolicy):
            return self.linear_defaults
        return (self.preconditioned and self.preconditioned_defaults) or self.mlp_defaults

    def _prefers_preconditioning(self, policy_class: type[OnlinePolicy]) -> bool:
        return issubclass(policy_class, MlpPolicy) and self.preconditioned_defaults is not None

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.preconditioned and not issubclass(self.policy_class, MlpPolicy):
            raise validation.make_value_error("preconditioned", True, f"False with {self.policy_class.__name__}")

    @abc.abstractmethod
    def _parts(self) -> list[str]:
        """Return the names of the policy's weight vectors besides "actor"; see `OnlinePolicy`."""

    def _make_policy(self) -> OnlinePolicy:
        vec_normalize = self._vec_normalize_env
        normalizes_observations = vec_normalize is not None and vec_normalize.norm_obs
        if normalizes_observations and self.num_timesteps == 0 and "observation_bounds" not in self.policy_kwargs:
            # The observation space's bounds apply to the observations before normalization.
            self.policy_kwargs.setdefault("observation_scaling", "running")
        initial_std = evaluate_schedule("noise_std", self.noise_std)
        policy_kwargs = ({"layer_norm": True} if self.preconditioned else {}) | self.policy_kwargs
        return self.policy_class(self.observation_space, self.action_space, self._parts(), initial_std, **policy_kwargs)
