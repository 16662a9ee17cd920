"""Converts a TD3 or DDPG model of Stable-Baselines3 to a `LayerNormTD3` that computes the same functions."""

import copy
import functools
import inspect
import io
import os
import re
from typing import Any

from stable_baselines3 import TD3
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import check_for_correct_spaces

from sb3_dpg.buffers.replay import DPGReplayBuffer, truncate_last_trajectory
from sb3_dpg.buffers.sb3_adapter import STANDARD_BUFFER_CLASSES, copy_sb3_buffer
from sb3_dpg.common import validation
from sb3_dpg.common.checkpointing import MAX_STORED_N_ENVS, copy_containers
from sb3_dpg.deep.policies import SB3_POLICY_MAP, MlpPolicy
from sb3_dpg.serialization.contents import Loaders
from sb3_dpg.serialization.sb3_files import open_sb3_model
from sb3_dpg.serialization.vec_normalize import VecNormalizeStats

_COPIED_ARGUMENTS = (
    *("learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "train_freq", "gradient_steps"),
    *("n_steps", "policy_delay", "target_policy_noise", "target_noise_clip", "action_noise", "optimize_memory_usage"),
    *("replay_buffer_class", "replay_buffer_kwargs", "tensorboard_log", "verbose", "seed"),
)
_PLAIN_TD3_ARGUMENTS = {
    "averaging_window": 0,
    "n_steps": 1,
    "pessimism": 1.0,
    "recency": 1.0,
    "saturation_penalty": 0.0,
    "random_shift": 0,
}
_PLAIN_POLICY_KWARGS = {"norm": None, "balance_action": False, "normalize_observations": False}
_DENSE_LAYER_KEY = re.compile(r"(actor|critic)(_target)?\.(?:mu|qf(\d+))\.(\d+)\.(.+)")


def _read_policy_arguments(attributes: Loaders) -> tuple[type[MlpPolicy], dict[str, Any]]:
    """Return the equivalent policy class, and `policy_kwargs` that include SB3's defaults."""
    sb3_class = attributes["policy_class"]() if "policy_class" in attributes else None
    if not isinstance(sb3_class, type) or sb3_class not in SB3_POLICY_MAP:
        raise ValueError(
            f"from_sb3 requires the MlpPolicy, CnnPolicy or MultiInputPolicy of SB3's TD3 or DDPG, got {sb3_class}"
        )
    parameters = inspect.signature(sb3_class).parameters
    names = ("features_extractor_class", "n_critics", "share_features_extractor")
    kwargs = {name: parameters[name].default for name in names} | copy_containers(attributes["policy_kwargs"]())
    if kwargs.get("net_arch") is None:
        kwargs["net_arch"] = [256, 256] if kwargs["features_extractor_class"] is NatureCNN else [400, 300]
    return SB3_POLICY_MAP[sb3_class], kwargs | _PLAIN_POLICY_KWARGS


def _read_arguments(attributes: Loaders, overrides: dict[str, Any], is_trained: bool) -> dict[str, Any]:
    """Return the constructor's keyword arguments. An overridden attribute is never decoded."""
    skipped_names = {*overrides}
    if "noise_std" in overrides:
        skipped_names.add("action_noise")
    if is_trained:  # the default then refills the buffer before the first update
        skipped_names.add("learning_starts")
    names = [name for name in _COPIED_ARGUMENTS if name in attributes and name not in skipped_names]
    kwargs = {name: copy.deepcopy(attributes[name]()) for name in names}
    if kwargs.get("replay_buffer_class") in STANDARD_BUFFER_CLASSES:
        kwargs["replay_buffer_class"] = None
        for name in ("n_steps", "gamma"):
            kwargs.get("replay_buffer_kwargs", {}).pop(name, None)
    elif kwargs.get("replay_buffer_class") is not None:  # SB3 ignores n_steps with a custom class
        kwargs["n_steps"] = 1
    kwargs = _PLAIN_TD3_ARGUMENTS | kwargs | overrides
    return kwargs if kwargs.get("action_noise") is not None else {"noise_std": 0.0} | kwargs


def _convert_key(key: str) -> str:
    """Return the name in `MlpPolicy` of a key of SB3's state dict, whose layers alternate with activations."""
    if not (match := _DENSE_LAYER_KEY.fullmatch(key)):
        return key
    network, target_suffix, critic_index, module_index, name = match.groups()
    head = "mu.0" if critic_index is None else f"q_networks.{critic_index}"
    block_index, index_in_block = divmod(int(module_index), 2)
    return f"{network}{target_suffix or ''}.{head}.blocks.{block_index}.{index_in_block}.{name}"


def _load_parameters(model: Any, parameters: Loaders) -> None:
    policy = model.policy
    if missing_names := {"policy", "actor.optimizer", "critic.optimizer"} - parameters.keys():
        raise ValueError(f"The SB3 model lacks the state dicts {sorted(missing_names)}")
    converted, own = {_convert_key(key): value for key, value in parameters["policy"]().items()}, policy.state_dict()
    mismatches = [key for key, value in converted.items() if key not in own or own[key].shape != value.shape]
    if mismatches := mismatches + [name for name, _ in policy.named_parameters() if name not in converted]:
        raise ValueError(f"The SB3 model's networks differ from those that its policy_kwargs describe at {mismatches}")
    state_dicts = {"policy": own | converted}
    for network in (policy.actor, policy.critic):
        # Both libraries list a network's parameters in the same order. A shared extractor's come first, and pass from
        # the actor's optimizer to the critic's, which therefore restarts.
        n_shared = len([*network.features_extractor.parameters()]) * policy.share_features_extractor
        states = parameters[name := f"{network.name}.optimizer"]()["state"]
        if n_shared and network is policy.critic:
            states = {}
        states = {index - n_shared: state for index, state in states.items() if index >= n_shared}
        state_dicts[name] = network.optimizer.state_dict() | {"state": states}
    model.set_parameters(state_dicts)


def _build_model(cls: Any, attributes: Loaders, parameters: Loaders, env: Any, overrides: dict[str, Any]) -> Any:
    policy_class, policy_kwargs = _read_policy_arguments(attributes)
    if missing_names := {"observation_space", "action_space", "_n_updates", "num_timesteps"} - attributes.keys():
        raise ValueError(f"The SB3 model lacks the attributes {sorted(missing_names)}")
    n_updates, n_timesteps = (
        validation.check_int(name, attributes[name](), 0) for name in ("_n_updates", "num_timesteps")
    )
    kwargs = _read_arguments(attributes, overrides, n_updates > 0)
    model = cls(policy_class, env, policy_kwargs=policy_kwargs, reward_size=None, _init_setup_model=False, **kwargs)
    model._trains_during_warmup = kwargs.get("learning_starts") is None
    spaces = attributes["observation_space"](), attributes["action_space"]()
    if env is None:
        model.observation_space, model.action_space = copy.deepcopy(spaces)
        model.n_envs = validation.check_int("n_envs", attributes.get("n_envs", lambda: 1)(), 1, MAX_STORED_N_ENVS)
    else:
        check_for_correct_spaces(model.env, *spaces)
    model._setup_model()
    _load_parameters(model, parameters)
    model._n_updates, model.num_timesteps, model._skip_warmup = n_updates, n_timesteps, n_updates > 0
    if n_updates:
        model.policy.stats_buffer_size.fill_(min(n_timesteps, model.buffer_size))
    return model


def _copy_replay_buffer(source: Any, model: Any) -> None:
    if source is None or source.n_envs != model.n_envs:
        return
    if type(source) in STANDARD_BUFFER_CLASSES and type(model.replay_buffer) is DPGReplayBuffer:
        copy_sb3_buffer(source, model.replay_buffer)
    elif type(source) is model.replay_buffer_class:
        model.replay_buffer = copy.deepcopy(source)
        model.replay_buffer.device = model.device
        model._attach_env()
    truncate_last_trajectory(model.replay_buffer)


def _make_loaders(values: dict[str, Any]) -> Loaders:
    return {name: functools.partial(values.__getitem__, name) for name in values}


def convert_sb3_model(cls: Any, source: Any, env: Any, allow_pickle: bool, overrides: dict[str, Any]) -> Any:
    """Return an instance of `cls`. See `LayerNormTD3.from_sb3`."""
    fixed_names = ("policy", "policy_kwargs", "reward_size")
    validation.reject_inapplicable_args("to from_sb3", **{name: name in overrides for name in fixed_names})
    if isinstance(source, str | os.PathLike | io.IOBase):
        with open_sb3_model(source, allow_pickle) as (attributes, parameters):  # type: ignore[arg-type]
            return _build_model(cls, attributes, parameters, env, overrides)
    if not isinstance(source, TD3):  # DDPG is a subclass
        raise validation.make_value_error("model_or_path", source, "a TD3 or DDPG of SB3, or a file that one saved")
    attributes, parameters = _make_loaders(vars(source)), _make_loaders(source.get_parameters())
    env, overrides = source.get_env() if env is None else env, {"device": source.device} | overrides
    model = _build_model(cls, attributes, parameters, env, overrides)
    _copy_replay_buffer(source.replay_buffer, model)
    if (normalizer := source.get_vec_normalize_env()) is not None:
        model._restore_vec_normalize_stats(VecNormalizeStats.from_env(normalizer))
    return model
