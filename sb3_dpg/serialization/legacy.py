"""Readers of formats 1 and 2, which are SB3's and torch's pickle-based files with a manifest added."""

import base64
import contextlib
import functools
import io
import pickle
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.buffers.storage import SharedNextObservations
from sb3_dpg.common.observations import as_dict
from sb3_dpg.serialization import allow_list, buffer_codec
from sb3_dpg.serialization.archive import ArchiveReader, FileReader, PickleRequiredError
from sb3_dpg.serialization.contents import Checkpoint, Loaders, ModuleContents
from sb3_dpg.serialization.migrations import Section, get_added_attributes, migrate_class_name, migrate_name
from sb3_dpg.serialization.nodes import make_generator
from sb3_dpg.serialization.pickle_parser import get_dict_entries, parse_pickle
from sb3_dpg.serialization.unpickler import RestrictedUnpickler
from sb3_dpg.serialization.vec_normalize import VecNormalizeStats

_VARIABLES_MEMBER = "pytorch_variables.pth"
_OLD_STORAGE_ATTRIBUTES = ("observations", "next_observations", "_follow", *buffer_codec.ROW_ARRAY_NAMES)


def _is_restructured(cls: type) -> bool:
    """Return whether the attributes of `cls` differ from those in formats 1 and 2."""
    is_preprocessor = (cls.__module__, cls.__qualname__) == allow_list.PREPROCESSOR_CLASS
    return is_preprocessor or issubclass(cls, DPGReplayBuffer | SharedNextObservations)


def _migrate_instance(cls: type, state: dict[str, Any]) -> Any:
    """Build an instance of a restructured class from its old attributes."""
    if issubclass(cls, SharedNextObservations):
        return types.SimpleNamespace(**state)
    if not issubclass(cls, DPGReplayBuffer):
        (running_stats,) = state["_buffers"].values()
        return allow_list.make_preprocessor(
            state["spaces"], state["normalize_images"], state["channels_last"], running_stats
        )
    buffer = buffer_codec.make_dpg_buffer(cls, state, state["observation_space"], state["action_space"])
    if n_rows := buffer.size():
        arrays = {name: state[name][:n_rows] for name in buffer_codec.ROW_ARRAY_NAMES}
        for key, next_observations in as_dict(state["next_observations"]).items():
            key_arrays = {"observations": as_dict(state["observations"])[key][:n_rows]}
            if isinstance(next_observations, np.ndarray):
                key_arrays["next_observations"] = next_observations[:n_rows]
            else:
                key_arrays["boundary_indices"] = np.array(list(next_observations.apart))
                key_arrays["boundary_observations"] = np.array(list(next_observations.apart.values()))
            arrays |= {buffer_codec.get_array_name(name, key): array for name, array in key_arrays.items()}

        def read_array(name: str, out: np.ndarray | None = None) -> np.ndarray:
            if out is not None:
                out[...] = arrays[name]
            return arrays[name] if out is None else out

        buffer_codec.fill_dpg_buffer(buffer, arrays, read_array)
    for name in state.keys() - vars(buffer).keys() - {*_OLD_STORAGE_ATTRIBUTES}:
        vars(buffer)[name] = state[name]
    return buffer


def _restore_instance(cls: type, state: dict[str, Any]) -> Any:
    if not _is_restructured(cls):
        return allow_list.restore_instance(cls, state)
    if issubclass(cls, DPGReplayBuffer):
        allow_list.check_instance_class(cls)
        allow_list.check_attribute_names(cls, state)
    return _migrate_instance(cls, state)


class _TrustedUnpickler(pickle.Unpickler):
    """Python's unpickler with the migration table applied. It runs arbitrary code."""

    def find_class(self, module_name: str, qualname: str) -> Any:
        cls = super().find_class(*migrate_class_name(module_name, qualname))
        if not (isinstance(cls, type) and _is_restructured(cls)):
            return cls
        if cls is SharedNextObservations:
            return type("OldSharedNextObservations", (), {})

        def set_migrated_state(instance: Any, state: dict[str, Any]) -> None:
            instance.__class__ = cls
            vars(instance).update(vars(_migrate_instance(cls, state)))

        # The pickle may also name the class as a value, as in replay_buffer_class. The caller unwraps that.
        return type(cls.__name__, (cls,), {"__setstate__": set_migrated_state, "_adapted_class": cls})


def _load_trusted_pickle(data: Any) -> Any:
    value = _TrustedUnpickler(io.BytesIO(data)).load()
    return vars(value).get("_adapted_class", value) if isinstance(value, type) else value


def _load_attribute(
    reader: FileReader, name: str, load_restricted: Callable[[], Any], load_trusted: Callable[[], Any]
) -> Any:
    """Return `load_restricted()`, or `load_trusted()` if the value needs a pickle and the caller allows it."""
    with reader.report_attribute_errors(name):
        try:
            value = load_restricted()
            allow_list.check_schedule_attribute(name, value)
            return value
        except PickleRequiredError:
            if not reader.allow_pickle:
                raise
        return load_trusted()


def load_pickle(reader: FileReader, name: str, data: Any) -> Any:
    """Return the value of the pickle `data`, which holds the attribute `name`."""

    def load_restricted() -> Any:
        # Only a plain pickle has no checksum that would have detected truncation.
        with contextlib.nullcontext() if isinstance(reader, ArchiveReader) else reader.report_corruption():
            tree = parse_pickle(data, reader)
        return RestrictedUnpickler(reader, _restore_instance).build(tree, name)

    def load_trusted() -> Any:
        reader.check_bytecode(name, bytes(data))
        return _load_trusted_pickle(data)

    return _load_attribute(reader, name, load_restricted, load_trusted)


class _TorchFile:
    """A file from `torch.save`: a zip archive of one pickle and the storages that it refers to.

    :param reader: The outermost archive, whose limits apply.
    :param torch_reader: The torch file's own archive. It is `reader`, or is nested in it.
    """

    def __init__(self, reader: ArchiveReader, torch_reader: ArchiveReader) -> None:
        self._reader, self._torch_reader = reader, torch_reader
        with reader.report_corruption():
            pickle_name = next(name for name in torch_reader.member_names if name.endswith("/data.pkl"))
            directory = pickle_name.removesuffix("data.pkl")
            self.tree = parse_pickle(torch_reader.read_bytes(pickle_name), reader)
        self._read_storage = functools.cache(lambda key: torch_reader.read_bytes(f"{directory}data/{key}"))

    def load(self, name: str, *keys: str) -> Any:
        """Return the value at the dict `keys`, or the whole contents. Errors call it `name`."""

        def load_restricted() -> Any:
            tree = functools.reduce(lambda parent, key: get_dict_entries(parent)[key], keys, self.tree)
            return RestrictedUnpickler(self._reader, _restore_instance, self._read_storage).build(tree, name)

        return _load_attribute(
            self._reader,
            name,
            load_restricted,
            lambda: functools.reduce(lambda parent, key: parent[key], keys, self._trusted_contents),
        )

    @functools.cached_property
    def _trusted_contents(self) -> Any:
        pickle_module = types.SimpleNamespace(__name__="pickle", Unpickler=_TrustedUnpickler)
        self._torch_reader.file.seek(0)
        return torch.load(self._torch_reader.file, "cpu", pickle_module, weights_only=False)


def _open_torch_member(reader: ArchiveReader, member_name: str) -> _TorchFile:
    file = io.BytesIO(reader.read_bytes(member_name))
    torch_reader = ArchiveReader(file, reader.source, reader.type_tags, reader.allow_pickle, max_expansion_bytes=0)
    return _TorchFile(reader, torch_reader)


def _check_json_depth(reader: ArchiveReader, value: Any, depth: int = 0) -> None:
    reader.check_depth(depth)
    for item in value.values() if type(value) is dict else value if type(value) is list else ():
        _check_json_depth(reader, item, depth + 1)


def make_attribute_loaders(reader: ArchiveReader, data: dict[str, Any]) -> Loaders:
    """Return a loader for each entry of `data`, the JSON member in which SB3 stores a model's attributes."""

    def load_attribute(name: str, stored: Any) -> Any:
        with reader.report_attribute_errors(name):
            if not (isinstance(stored, dict) and ":serialized:" in stored):
                _check_json_depth(reader, stored)
                return stored
            pickled = base64.b64decode(stored[":serialized:"])
        return load_pickle(reader, name, pickled)

    return {name: functools.partial(load_attribute, name, stored) for name, stored in data.items()}


def make_state_dict_loaders(reader: ArchiveReader) -> Loaders:
    """Return a loader for each state dict in SB3's layout."""

    def load_state_dict(name: str) -> Any:
        return _open_torch_member(reader, f"{name}.pth").load(name)

    members = [name for name in reader.member_names if name.endswith(".pth") and name != _VARIABLES_MEMBER]
    return {name: functools.partial(load_state_dict, name) for name in (member[:-4] for member in members)}


def read_checkpoint(reader: ArchiveReader, manifest: dict[str, Any]) -> Checkpoint:
    """Return the contents of a model file under their current names."""
    type_tag, data = manifest["kind"], reader.read_json("data")

    def infer_vec_normalize_stats() -> VecNormalizeStats | None:
        if not {"_last_obs", "_last_original_obs"} <= attributes.keys():
            return None
        # Without a buffer, `_last_original_obs` was not updated at each step. The remaining evidence is this default
        # under VecNormalize, which is read from the JSON summary that SB3 writes beside a pickle.
        if not data.get("buffer_size") and data.get("policy_kwargs", {}).get("observation_scaling") != "running":
            return None
        last_obs, original_obs = as_dict(attributes["_last_obs"]()), as_dict(attributes["_last_original_obs"]())
        is_normalized = any(
            values is not None and original_obs.get(key) is not None and not np.array_equal(values, original_obs[key])
            for key, values in last_obs.items()
        )
        return VecNormalizeStats.make_placeholder() if is_normalized else None

    migrated_data = {
        name: stored
        for old_name, stored in (get_added_attributes(type_tag) | data).items()
        if (name := migrate_name(Section.ATTRIBUTE, old_name, type_tag))
    }
    attributes = make_attribute_loaders(reader, migrated_data)
    variables_file = _open_torch_member(reader, _VARIABLES_MEMBER)
    array_names = {migrate_name(Section.STATE_ARRAY, name, type_tag): name for name in sorted(reader.array_names)}
    return Checkpoint(
        attributes=attributes,
        parameters=make_state_dict_loaders(reader),
        torch_variables={
            name: functools.partial(variables_file.load, name, name) for name in get_dict_entries(variables_file.tree)
        },
        rng=make_generator(manifest["values"]["generator"]),
        state_array_names=list(array_names),
        read_state_array=lambda name: reader.read_array(array_names.get(name, name)),
        read_vec_normalize_stats=infer_vec_normalize_stats,
        device_type=None,
        system_info=reader.read_bytes("system_info.txt").decode() if "system_info.txt" in reader.member_names else "",
    )


def is_torch_file(reader: ArchiveReader) -> bool:
    """Return whether `torch.save` wrote the archive, as it did for modules in formats 1 and 2."""
    return any(name.endswith("/data.pkl") for name in reader.member_names)


def read_module(reader: ArchiveReader) -> ModuleContents:
    """Return the contents of a policy, actor or critic file. `load_state_dict` migrates the state dict's keys."""
    torch_file = _TorchFile(reader, reader)
    entries = get_dict_entries(torch_file.tree)
    reader.check_header({key: value for key, value in entries.items() if type(value) in (int, str)})
    return ModuleContents(
        constructor_kwargs={
            migrate_name(Section.POLICY_ARGUMENT, name, entries["kind"]): torch_file.load(name, "data", name)
            for name in get_dict_entries(entries["data"])
        },
        state_dict=torch_file.load("state_dict", "state_dict"),
    )


def migrate_buffer_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest values of a replay buffer file under their current names."""
    values, layout = (
        {migrate_name(Section.BUFFER_VALUE, name): value for name, value in section.items()}
        for section in (values, values["layout"])
    )
    flags = zip(("optimize_memory_usage", "handle_timeout_termination"), values.get("options", ()), strict=False)
    return values | dict(flags) | {"layout": layout, "n_envs": layout["n_envs"]}


def read_buffer(
    reader: ArchiveReader, values: dict[str, Any], observation_space: spaces.Space, action_space: spaces.Space
) -> ReplayBuffer:
    """Return the buffer in a replay buffer file. `values` is the result of `migrate_buffer_values`."""
    if "truncated_arrays" in values:
        buffer = load_pickle(reader, "replay_buffer", reader.read_array("pickle").data)
        # A subclass of DPGReplayBuffer already has its storage at full size.
        restored_names = _OLD_STORAGE_ATTRIBUTES if isinstance(buffer, DPGReplayBuffer) else ()
        buffer_codec.pad_arrays(
            buffer, [entry for entry in values["truncated_arrays"] if entry[0] not in restored_names]
        )
        return buffer
    array_names = {migrate_name(Section.BUFFER_ARRAY, name): name for name in reader.array_names}
    buffer = buffer_codec.make_dpg_buffer(DPGReplayBuffer, values, observation_space, action_space)

    def read_array(name: str, out: np.ndarray | None = None) -> np.ndarray:
        return reader.read_array(array_names.get(name, name), out)

    with reader.report_attribute_errors("replay_buffer"):
        buffer_codec.fill_dpg_buffer(buffer, array_names, read_array)
    return buffer
