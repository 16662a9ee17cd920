"""The base class of the deep family: its arguments, their validation and the construction of its policy."""

import abc
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv

from sb3_dpg.common.schedules import FloatOrSchedule
from sb3_dpg.deep import calibration
from sb3_dpg.deep.backends.selection import check_trainable, is_faster_on_cpu
from sb3_dpg.deep.hyperparams import DeepHyperparams
from sb3_dpg.deep.policies import SB3_POLICY_MAP, CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_dpg.deep.pretraining import DeepPretrainer


class DeepAlgorithm(DeepPretrainer):
    """An off-policy deterministic actor-critic with target networks. It takes the arguments of SB3's TD3, and these.

    :param learning_rate: The actor's learning rate.
    :param qf_learning_rate: The critic's learning rate. None makes it the actor's.
    :param action_noise: An SB3 noise that replaces the algorithm's own exploration.
    :param pessimism: The TD target uses the critics' minimum at 1, as in TD3, and their mean at 0.
    :param saturation_penalty: The coefficient of the actor's squared logits in its loss, in units of the mean absolute
        TD error. It keeps actions away from their bounds while the critic is unreliable.
    :param recency: Half of each batch comes from the buffer's newest `2 ** -recency`, so 1 samples uniformly.
    :param device: "auto" selects a GPU if there is one, unless the model is so small that the CPU is faster.
    :param bfloat16: Compute the large matmuls in bfloat16. Weights and all other values stay float32.
    """

    family = "deep"
    hyperparams_class: ClassVar[type[DeepHyperparams]] = DeepHyperparams
    _transient_attributes = (*DeepPretrainer._transient_attributes, "_is_device_auto")
    policy_aliases: ClassVar[dict[str, Any]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        learning_rate: FloatOrSchedule,
        *,
        qf_learning_rate: FloatOrSchedule | None,
        batch_size: int,
        tau: float,
        learning_starts: int = 100,
        buffer_size: int = 1_000_000,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        n_steps: int = 1,
        policy_delay: int = 1,
        target_policy_noise: float = 0.0,
        target_noise_clip: float = 0.5,
        pessimism: float = 1.0,
        saturation_penalty: float = 0.0,
        recency: float = 1.0,
        bfloat16: bool = False,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            self.resolve_policy_class(policy),
            env,
            learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            n_steps=n_steps,
            action_noise=action_noise,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            seed=seed,
            device=device,
        )
        self.qf_learning_rate, self.policy_delay, self.recency = qf_learning_rate, policy_delay, recency
        self.target_policy_noise, self.target_noise_clip = target_policy_noise, target_noise_clip
        self.pessimism, self.saturation_penalty, self.bfloat16 = pessimism, saturation_penalty, bfloat16
        self.default_policy_kwargs: Any = None
        self._is_device_auto = device == "auto"
        if _init_setup_model:
            if isinstance(getattr(self, "observation_space", None), spaces.Dict) and self.policy_class is MlpPolicy:
                self.policy_class = MultiInputPolicy
            self._finish_construction()

    @classmethod
    def resolve_policy_class(cls, policy: Any) -> type[MlpPolicy]:
        """Return the class for `policy`. A class of SB3's TD3 resolves to its equivalent in this family."""
        return super().resolve_policy_class(SB3_POLICY_MAP.get(policy, policy) if isinstance(policy, type) else policy)

    @abc.abstractmethod
    def _policy_defaults(self) -> dict[str, Any]:
        """Return the algorithm's default `policy_kwargs`."""

    @classmethod
    def _read_attributes(
        cls, checkpoint: Any, custom_objects: dict[str, Any], overrides: dict[str, Any]
    ) -> dict[str, Any]:
        replaced_names = custom_objects.keys() | overrides.keys()
        if "learning_rate" in replaced_names and "qf_learning_rate" not in replaced_names:  # as in the constructor
            overrides = overrides | {"qf_learning_rate": None}
        return super()._read_attributes(checkpoint, custom_objects, overrides)

    def _check_arguments(self) -> None:
        if self.device.type == "mps":
            raise ValueError("device='mps' is not supported, because it lacks float64; set device='cpu'")
        if self.default_policy_kwargs is None:
            self.default_policy_kwargs = self._policy_defaults()
        super()._check_arguments()

    def _make_policy(self) -> MlpPolicy:
        overrides = {
            name: value for name, value in self.policy_kwargs.items() if name != "net_arch" or value is not None
        }
        kwargs = self.default_policy_kwargs | overrides
        policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **kwargs)
        may_use_cpu = self._is_device_auto and self.device.type != "cpu" and not self.bfloat16
        if may_use_cpu and is_faster_on_cpu(policy, self.batch_size):
            self.device = torch.device("cpu")
        return policy

    def _finish_construction(self) -> None:
        super()._finish_construction()
        self._initial_checksums = calibration.compute_checksums(self.policy)
        check_trainable(self.policy, self.batch_size, self.bfloat16, self.n_steps)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"], []
