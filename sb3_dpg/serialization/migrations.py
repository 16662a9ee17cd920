"""The migration table: every name that formats 1 and 2 store and that has changed since."""

import enum
import re
from typing import Any, NamedTuple

from torch import nn


class Section(enum.Enum):
    """Where a name is stored."""

    ATTRIBUTE = enum.auto()
    STATE_ARRAY = enum.auto()
    STATE_DICT_KEY = enum.auto()
    POLICY_ARGUMENT = enum.auto()
    CLASS = enum.auto()
    BUFFER_VALUE = enum.auto()
    BUFFER_ARRAY = enum.auto()


class Rename(NamedTuple):
    """One renamed name. `old` and `new` are regular expression and template for `re.fullmatch`.

    `type_tags` matches the files that it applies to, because a user's subclass may store the same name elsewhere.
    An attribute whose `new` name is empty is not loaded.
    """

    section: Section
    old: str
    new: str
    type_tags: str = ".*"


_DEEP_MODELS = "(BatchNormDDPG|LayerNormTD3|DeepAlgorithm) model"
_BANDIT_MODELS = "Bandit.* model"

RENAMES = (
    Rename(Section.ATTRIBUTE, "_left_envs_at", "_last_monitor_counters"),
    Rename(Section.ATTRIBUTE, "_is_counted_afresh", "_skip_warmup"),
    Rename(Section.ATTRIBUTE, "policy_options", "default_policy_kwargs", _DEEP_MODELS),
    Rename(Section.ATTRIBUTE, "fit_size", "", _BANDIT_MODELS),  # "batch_size" holds its resolved value
    Rename(Section.STATE_ARRAY, "tally", "train_stats", f"(?!{_DEEP_MODELS}).*"),
    Rename(Section.STATE_ARRAY, "largest_reward", "max_abs_reward", _DEEP_MODELS),
    Rename(Section.STATE_ARRAY, "episode/pending/(.*)", r"episode/accumulated_grads/\1", "Reinforce model"),
    Rename(Section.STATE_ARRAY, "episode/is_held", "episode/has_previous_transition", "SarsaDAC model"),
    Rename(Section.STATE_ARRAY, "fit", "coefficients", _BANDIT_MODELS),
    Rename(Section.STATE_ARRAY, "rows", "design_matrix", _BANDIT_MODELS),
    Rename(Section.STATE_ARRAY, "filled", "n_samples", _BANDIT_MODELS),
    Rename(Section.STATE_DICT_KEY, r"(.*\.)?moments", r"\1running_stats"),
    Rename(Section.STATE_DICT_KEY, r"(.*\.)?uses_bounds", r"\1use_bounds_mask"),
    Rename(Section.STATE_DICT_KEY, r"(.*\.)?reward_moments", r"\1reward_stats"),
    Rename(Section.STATE_DICT_KEY, r"(.*\.)?n_scaled_from", r"\1stats_buffer_size"),
    Rename(Section.STATE_DICT_KEY, r"(.*\.)?n_batches", r"\1num_batches_tracked"),
    Rename(Section.POLICY_ARGUMENT, "parts", "weight_names", "online .*"),
    Rename(Section.CLASS, "sb3_dpg.deep.inputs:Preprocessor", "sb3_dpg.deep.preprocessing:ObservationPreprocessor"),
    Rename(Section.CLASS, "sb3_dpg.deep.inputs:PaperCNN", "sb3_dpg.deep.torch_layers:DdpgCNN"),
    Rename(Section.CLASS, "sb3_dpg.deep.inputs:_CentredConv", "sb3_dpg.deep.torch_layers:ZeroMeanConv2d"),
    Rename(Section.CLASS, "sb3_dpg.common.replay:Replay", "sb3_dpg.buffers.replay:DPGReplayBuffer"),
    Rename(Section.CLASS, "sb3_dpg.common.replay:NextFrames", "sb3_dpg.buffers.storage:SharedNextObservations"),
    Rename(Section.BUFFER_VALUE, "number of envs", "n_envs"),
    Rename(Section.BUFFER_VALUE, "observation shapes", "observation_shapes"),
    Rename(Section.BUFFER_VALUE, "number of actions", "action_dim"),
    Rename(Section.BUFFER_VALUE, "rows", "buffer_size"),
    Rename(Section.BUFFER_VALUE, "trimmed", "truncated_arrays"),
    Rename(Section.BUFFER_ARRAY, "differs/next_observations(.*)", r"boundary_mask\1"),
    Rename(Section.BUFFER_ARRAY, "apart cells(?:/None|(/.*))", r"boundary_indices\1"),
    Rename(Section.BUFFER_ARRAY, "apart frames(?:/None|(/.*))", r"boundary_observations\1"),
)

_ADDED_ATTRIBUTES: dict[str, dict[str, Any]] = {
    _DEEP_MODELS: {"recency": 1.0},
    "LayerNormTD3 model": {"sparse_noise_std": 0.0, "averaging_window": 0, "n_step_fraction": 1.0},
    "BatchNormDDPG model": {"decoupled_weight_decay": False, "dq_da_statistics": "batch"},
    f"(?!{_DEEP_MODELS}).*": {"preconditioned": False, "lr_decay": 0.0},
    "COPDAC(GQ)? model": {"trace_decay": 0.0, "action_penalty": 0.0},
    "(OPDAC|SarsaDAC) model": {"dueling": False},
}
_PATTERNS = {
    section: [(re.compile(rename.old), rename) for rename in RENAMES if rename.section is section]
    for section in Section
}


def migrate_name(section: Section, name: str, type_tag: str = "") -> str:
    """Return the current name for a `name` in a file of format 1 or 2 that has the given `type_tag`."""
    for pattern, rename in _PATTERNS[section]:
        if (match := pattern.fullmatch(name)) and re.fullmatch(rename.type_tags, type_tag):
            return match.expand(rename.new)
    return name


def migrate_class_name(module_name: str, qualname: str) -> tuple[str, str]:
    """Return the current module name and qualified name of a class."""
    module_name, _, qualname = migrate_name(Section.CLASS, f"{module_name}:{qualname}").partition(":")
    return module_name, qualname


def get_added_attributes(type_tag: str) -> dict[str, Any]:
    """Return attributes that early files lack, with the values that reproduce the behavior of those releases."""
    matches = (values for pattern, values in _ADDED_ATTRIBUTES.items() if re.fullmatch(pattern, type_tag))
    return {name: value for values in matches for name, value in values.items()}


def migrate_state_dict(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Rename old keys of `state_dict` in place.

    A raw state dict has no version, so a key is renamed only if `module` has the new key and lacks the old one.
    """
    renames = {key: new_key for key in state_dict if (new_key := migrate_name(Section.STATE_DICT_KEY, key)) != key}
    expected_keys = module.state_dict(prefix=prefix) if renames else {}
    for key, new_key in renames.items():
        if key not in expected_keys and new_key in expected_keys and new_key not in state_dict:
            state_dict[new_key] = state_dict.pop(key)
