"""TD3 with layer norm, n-step returns and automatic scaling."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv

from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.common.hyperparams import checked_field
from sb3_dpg.common.observations import as_dict
from sb3_dpg.common.schedules import FloatOrSchedule, check_schedule, evaluate_schedule
from sb3_dpg.common.validation import check_float, check_int, reject_inapplicable_args
from sb3_dpg.deep import sparse_exploration
from sb3_dpg.deep.algorithm import DeepAlgorithm
from sb3_dpg.deep.averaging import AveragedActorAlgorithm
from sb3_dpg.deep.hyperparams import CriticLearningRate, DeepHyperparams, resolve_learning_rates
from sb3_dpg.deep.policies import CnnPolicy, MlpPolicy
from sb3_dpg.deep.preprocessing import get_image_keys
from sb3_dpg.deep.sb3_import import convert_sb3_model
from sb3_dpg.deep.update import UpdateConfig

_DEFAULT_RANDOM_STEPS = 2500
_DEFAULT_STEPS_WITHOUT_UPDATES = 100
_DEFAULT_AVERAGING_WINDOW = 4000
_DEFAULT_RECENCY = 3.0
_DEFAULT_N_STEP_FRACTION = 2**-_DEFAULT_RECENCY  # half of each batch
_OBSERVATION_DIM_RANGE = (20, 100)
_DEFAULT_RANGES = {"noise_std": (0.15, 0.1), "pessimism": (0.7, 0.35), "saturation_penalty": (0.01, 0.12)}
"""The defaults at each end of that range. In high dimensions the critics disagree more, and learn dQ/da later."""


@dataclasses.dataclass(kw_only=True)
class Td3Hyperparams(DeepHyperparams):
    """See `LayerNormTD3` for the fields' meanings."""

    n_step_fraction: float = checked_field(check_float, 0, 1, open_low=True)
    noise_std: FloatOrSchedule = checked_field(check_schedule)
    sparse_noise_std: float = checked_field(check_float)
    reward_size: float | None = checked_field(check_float, optional=True, open_low=True)
    averaging_window: int = checked_field(check_int, 0)
    random_shift: int = checked_field(check_int, 0, 1000)


class LayerNormTD3(AveragedActorAlgorithm):
    """TD3 (Fujimoto et al. 2018) with layer norm, n-step returns and scaled observations and rewards.

    `DeepAlgorithm` documents the other arguments. The defaults of `noise_std`, `pessimism` and `saturation_penalty`
    depend on the observation dimension.

    :param learning_rate: By default 5e-4. If it is given without `qf_learning_rate`, it is also the critic's.
    :param qf_learning_rate: "auto" is 1e-3 unless `learning_rate` is given.
    :param learning_starts: The number of initial steps with random actions and no updates. By default, actions are
        random for 2,500 steps, and updates start after 100.
    :param noise_std: The standard deviation of the Gaussian exploration noise, in normalized action units ([-1, 1]).
        It may be a schedule.
    :param sparse_noise_std: That of the pink noise that replaces it while rewards have rarely or never depended on the
        state. 0 disables this. By default 1, unless `noise_std`, `action_noise` or `replay_buffer_class` is given.
    :param n_steps: By default 3, and 1 with another `replay_buffer_class`.
    :param n_step_fraction: Until an episode has terminated, `n_steps` applies only to this newest fraction of the
        buffer, and older transitions have one-step returns. By default 0.125, and 1 if `n_steps` is given.
    :param recency: By default 3, and 1 with another `replay_buffer_class`.
    :param reward_size: The root mean square that sampled rewards are scaled to. None disables the scaling.
    :param averaging_window: The policy is a moving average of the trained actor's weights over about this many
        updates. 0 disables the averaging. By default 4,000, and 0 with batch norm.
    :param random_shift: The maximum shift of training images, in pixels (Yarats et al. 2021). By default 4 with
        `CnnPolicy`.
    """

    hyperparams_class = Td3Hyperparams
    _fixed_arguments = (*DeepAlgorithm._fixed_arguments, "reward_size")
    _trains_during_warmup = False
    _has_seen_termination = False

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        learning_rate: FloatOrSchedule | None = None,
        *,
        qf_learning_rate: CriticLearningRate = "auto",
        batch_size: int = 128,
        tau: float = 0.02,
        learning_starts: int | None = None,
        n_steps: int | None = None,
        n_step_fraction: float | None = None,
        recency: float | None = None,
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        pessimism: float | None = None,
        saturation_penalty: float | None = None,
        noise_std: FloatOrSchedule | None = None,
        sparse_noise_std: float | None = None,
        reward_size: float | None = 1.0,
        averaging_window: int | None = None,
        random_shift: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.noise_std: Any = noise_std
        is_default = all(arg is None for arg in (noise_std, *map(kwargs.get, ("action_noise", "replay_buffer_class"))))
        self.sparse_noise_std = float(is_default) if sparse_noise_std is None else sparse_noise_std
        self.reward_size = reward_size
        self.averaging_window: Any = averaging_window
        self.random_shift = random_shift
        if learning_starts is None and kwargs.get("_init_setup_model", True):  # `load` restores the stored value
            self._trains_during_warmup = True
        if n_step_fraction is None:  # an explicit `n_steps` means what it does in SB3
            n_step_fraction = _DEFAULT_N_STEP_FRACTION if n_steps is None else 1.0
        self.n_step_fraction = n_step_fraction
        has_default_buffer = kwargs.get("replay_buffer_class") is None
        if n_steps is None:
            n_steps = 3 if has_default_buffer else 1
        if recency is None:
            recency = _DEFAULT_RECENCY if has_default_buffer else 1.0
        learning_rate, qf_learning_rate = resolve_learning_rates(learning_rate, qf_learning_rate, (5e-4, 1e-3))
        super().__init__(
            policy,
            env,
            learning_rate,
            qf_learning_rate=qf_learning_rate,
            batch_size=batch_size,
            tau=tau,
            learning_starts=_DEFAULT_RANDOM_STEPS if learning_starts is None else learning_starts,
            n_steps=n_steps,
            recency=recency,
            policy_delay=policy_delay,
            target_policy_noise=target_policy_noise,
            pessimism=pessimism,  # type: ignore[arg-type]
            saturation_penalty=saturation_penalty,  # type: ignore[arg-type]
            **kwargs,
        )
        self._check_explicit_args({"noise_std": noise_std, "sparse_noise_std": sparse_noise_std})

    @classmethod
    def from_sb3(
        cls, model_or_path: Any, env: GymEnv | str | None = None, *, allow_pickle: bool = False, **kwargs: Any
    ) -> Self:
        """Create a model with the networks, optimizer state and hyperparameters of SB3's TD3 or DDPG.

        It gives the same actions and Q-values, so it has neither layer norm nor automatic scaling.

        :param model_or_path: The model, whose replay buffer is copied too, or a path or binary file that it saved.
        :param env: The env to train on. It defaults to the model's own, and a file has none.
        :param allow_pickle: Unpickle attributes that have no data representation. The file can then run any code.
        :param kwargs: Constructor arguments that override the SB3 model's, such as `device` or `n_steps`.
        """
        return convert_sb3_model(cls, model_or_path, env, allow_pickle, kwargs)

    def _check_explicit_args(self, args: dict[str, Any]) -> None:
        is_widened = bool(args.get("sparse_noise_std"))
        if self.action_noise is not None:
            is_set = args.get("noise_std") is not None
            reject_inapplicable_args("when action_noise is set", noise_std=is_set, sparse_noise_std=is_widened)
        if self.replay_buffer_class not in (None, DPGReplayBuffer):
            reject_inapplicable_args("with another replay_buffer_class", sparse_noise_std=is_widened)

    @classmethod
    def _read_attributes(
        cls, checkpoint: Any, custom_objects: dict[str, Any], overrides: dict[str, Any]
    ) -> dict[str, Any]:
        attributes = super()._read_attributes(checkpoint, custom_objects, overrides)
        if "learning_starts" in custom_objects | overrides:  # an explicit value also delays the updates
            attributes["_trains_during_warmup"] = False
        if "n_steps" in custom_objects | overrides and "n_step_fraction" not in custom_objects | overrides:
            attributes["n_step_fraction"] = 1.0  # as in the constructor
        if "noise_std" in custom_objects | overrides and "sparse_noise_std" not in custom_objects | overrides:
            attributes["sparse_noise_std"] = 0.0  # as in the constructor
        return attributes

    @property
    def _has_default_warmup(self) -> bool:
        return self._trains_during_warmup and self.learning_starts == _DEFAULT_RANDOM_STEPS

    @property
    def _n_steps_without_updates(self) -> int:
        return _DEFAULT_STEPS_WITHOUT_UPDATES if self._has_default_warmup else self.learning_starts

    @property
    def _refills_buffer(self) -> bool:
        return self._has_default_warmup  # an explicit `learning_starts` means what it does in SB3

    def _check_arguments(self) -> None:
        subspaces = [space for space in as_dict(self.observation_space).values() if not is_image_space(space)]
        observation_dim = sum(math.prod(space.shape or ()) for space in subspaces)
        for name, default_range in _DEFAULT_RANGES.items():
            if getattr(self, name) is None:
                setattr(self, name, float(np.interp(observation_dim, _OBSERVATION_DIM_RANGE, default_range)))
        if self.averaging_window is None:  # batch norm's statistics would not match the averaged weights
            self.averaging_window = 0 if self.policy_kwargs.get("norm") == "batch" else _DEFAULT_AVERAGING_WINDOW
        has_images = bool(get_image_keys(self.observation_space))
        if self.random_shift is None:
            self.random_shift = 4 if has_images and issubclass(self.policy_class, CnnPolicy) else 0
        super()._check_arguments()
        reject_inapplicable_args(
            "to observations without images", random_shift=self.random_shift > 0 and not has_images
        )

    def _policy_defaults(self) -> dict[str, Any]:
        defaults = {
            "norm": "layer",
            "net_arch": [256, 256],
            "n_critics": 2,
            "balance_action": True,
            "normalize_observations": None,
        }
        return defaults | {"share_features_extractor": issubclass(self.policy_class, CnnPolicy)}

    def _make_policy(self) -> MlpPolicy:
        policy = super()._make_policy()
        policy.reward_size = self.reward_size
        return policy

    def _get_noise_std(self) -> float:
        return evaluate_schedule("noise_std", self.noise_std, self._current_progress_remaining)

    @property
    def _may_widen_noise(self) -> bool:
        return bool(self.sparse_noise_std) and not self._behavior_std  # a pretrained policy must stay near its data

    def _store_transition(self, replay_buffer: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        super()._store_transition(replay_buffer, *args, **kwargs)
        if type(replay_buffer) is not DPGReplayBuffer:
            return
        if self._may_widen_noise:
            sparse_exploration.update_window_counts(self._get_window_counts(), replay_buffer)
        if not self._has_seen_termination:
            self._has_seen_termination = replay_buffer.has_termination(replay_buffer.pos - 1)

    def _get_n_step_fraction(self) -> float:
        # An outdated policy's later actions bias a return, but propagating terminations sooner outweighs that.
        return 1.0 if self._has_seen_termination else self.n_step_fraction

    def _get_window_counts(self) -> np.ndarray:
        return self._keep("reward_window_counts", 2, dtype=np.int64)

    def _advance_noise(self, noise: np.ndarray) -> None:
        if self._may_widen_noise and sparse_exploration.is_reward_sparse(self._get_window_counts()):
            shape = len(sparse_exploration.AR_COEFFICIENTS), noise.shape[1]
            processes = self._per_env("pink_noise", *shape, dtype=np.float64)
            noise[...] = self.sparse_noise_std * sparse_exploration.advance_pink_noise(processes, self._rng)
        else:
            noise[...] = self._rng.normal(0, self._get_noise_std(), noise.shape)

    def _get_update_config(self, update_running_stats: bool) -> UpdateConfig:
        return super()._get_update_config(update_running_stats)._replace(reward_size=self.reward_size)

    def _sample_shift_offsets(self, batch_size: int) -> Any:
        if not (max_shift := self.random_shift):
            return None
        keys = get_image_keys(self.observation_space)
        return tuple(
            {key: self._rng.integers(2 * max_shift + 1, size=(2, batch_size)) - max_shift for key in keys}
            for _ in range(2)
        )
