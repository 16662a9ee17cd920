"""The hyperparameters that the deep family shares."""

import dataclasses
from typing import Any, Literal

from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.common.hyperparams import Hyperparams, checked_field
from sb3_dpg.common.schedules import FloatOrSchedule, check_schedule
from sb3_dpg.common.validation import check_bool, check_float, check_int, check_kwargs

CriticLearningRate = FloatOrSchedule | Literal["auto"] | None


@dataclasses.dataclass(kw_only=True)
class DeepHyperparams(Hyperparams):
    """See `DeepAlgorithm` for the fields' meanings."""

    buffer_size: int = checked_field(check_int)
    qf_learning_rate: FloatOrSchedule | None = checked_field(check_schedule, optional=True)
    tau: float = checked_field(check_float, 0, 1)
    n_steps: int = checked_field(check_int)
    policy_delay: int = checked_field(check_int)
    target_policy_noise: float = checked_field(check_float)
    target_noise_clip: float = checked_field(check_float)
    pessimism: float = checked_field(check_float, 0, 1)
    saturation_penalty: float = checked_field(check_float)
    recency: float = checked_field(check_float, 1, 10)
    bfloat16: bool = checked_field(check_bool)
    optimize_memory_usage: bool = checked_field(check_bool)
    replay_buffer_class: type[ReplayBuffer] | None
    replay_buffer_kwargs: dict[str, Any]
    default_policy_kwargs: dict[str, Any]
    """The defaults that `policy_kwargs` override. They are saved, so that a later release cannot change a model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        buffer_class = DPGReplayBuffer if self.replay_buffer_class is None else self.replay_buffer_class
        if not (isinstance(buffer_class, type) and issubclass(buffer_class, ReplayBuffer)):
            raise ValueError(f"replay_buffer_class must be a subclass of SB3's ReplayBuffer, got {buffer_class!r}")
        check_kwargs(buffer_class, self.replay_buffer_kwargs, "replay_buffer_kwargs")
        check_sampling_support(buffer_class, self.n_steps, self.recency)


def resolve_learning_rates(
    learning_rate: FloatOrSchedule | None, qf_learning_rate: CriticLearningRate, defaults: tuple[float, float]
) -> tuple[FloatOrSchedule, FloatOrSchedule | None]:
    """Return the actor's and the critic's learning rates. The latter is None if it follows the former.

    :param defaults: The actor's default, and the critic's if `learning_rate` is not given either.
    """
    if qf_learning_rate == "auto":
        qf_learning_rate = defaults[1] if learning_rate is None else None
    return defaults[0] if learning_rate is None else learning_rate, qf_learning_rate


def check_sampling_support(buffer_class: type, n_steps: int, recency: float) -> None:
    """Raise a ValueError if `buffer_class` cannot sample with these values."""
    for name, value in (("n_steps", n_steps), ("recency", recency)):
        if value > 1 and buffer_class is not DPGReplayBuffer:
            raise ValueError(f"replay_buffer_class={buffer_class.__name__} requires {name}=1, got {name}={value}")
