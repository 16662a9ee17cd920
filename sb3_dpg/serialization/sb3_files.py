"""Readers of Stable-Baselines3's own model and replay buffer files, through the restricted unpickler."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.buffers.sb3_adapter import STANDARD_BUFFER_CLASSES, copy_sb3_buffer
from sb3_dpg.serialization import archive, legacy
from sb3_dpg.serialization.contents import Loaders

_MODEL_TYPE_TAG = "TD3 or DDPG model of Stable-Baselines3"


@contextlib.contextmanager
def open_sb3_model(source: archive.File, allow_pickle: bool) -> Iterator[tuple[Loaders, Loaders]]:
    """Yield the attributes and the state dicts in a file from SB3's `save`."""
    with archive.open_archive(source, ".zip", [_MODEL_TYPE_TAG], allow_pickle) as reader:
        if archive.MANIFEST_NAME in reader.member_names:
            raise archive.FileFormatError(f"{source} was saved by sb3_dpg, so open it with load()")
        with reader.report_corruption():
            attributes = legacy.make_attribute_loaders(reader, reader.read_json("data"))
        yield attributes, legacy.make_state_dict_loaders(reader)


def read_sb3_buffer(reader: archive.FileReader) -> Any:
    """Return the object in a file from SB3's `save_replay_buffer`, which is one pickle."""
    reader.file.seek(0)
    return legacy.load_pickle(reader, "replay_buffer", reader.file.read())


def convert_sb3_buffer(buffer: Any, observation_space: spaces.Space, action_space: spaces.Space) -> ReplayBuffer:
    """Return an instance of one of `STANDARD_BUFFER_CLASSES` as a `DPGReplayBuffer`, and any other unchanged."""
    if type(buffer) not in STANDARD_BUFFER_CLASSES:
        return buffer
    converted = DPGReplayBuffer(
        len(buffer.rewards) * buffer.n_envs,
        observation_space,
        action_space,
        n_envs=buffer.n_envs,
        optimize_memory_usage=buffer.optimize_memory_usage,
        handle_timeout_termination=buffer.handle_timeout_termination,
    )
    copy_sb3_buffer(buffer, converted)
    return converted
