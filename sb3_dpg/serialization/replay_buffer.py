"""Replay buffer files."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim

from sb3_dpg.common.observations import as_dict
from sb3_dpg.serialization import archive, legacy, sb3_files
from sb3_dpg.serialization.buffer_codec import decode_dpg_buffer
from sb3_dpg.serialization.decoder import Decoder
from sb3_dpg.serialization.encoder import Encoder
from sb3_dpg.serialization.nodes import TYPE_KEY

_SUFFIX = ".pkl"  # the Zoo looks for "replay_buffer.pkl"


def _get_layout(observation_space: spaces.Space, action_space: spaces.Space, n_envs: int) -> dict[str, Any]:
    shapes = {str(key): [*map(int, space.shape)] for key, space in as_dict(observation_space).items()}
    return {"n_envs": int(n_envs), "observation_shapes": shapes, "action_dim": get_action_dim(action_space)}


def _check_layout(source: archive.File, actual: dict[str, Any], expected: dict[str, Any]) -> None:
    for name, value in expected.items():
        if actual[name] != value:
            raise archive.FileFormatError(
                f"{source} does not fit this model: it has {name}={actual[name]}, expected {name}={value}"
            )


def save_buffer(buffer: ReplayBuffer, destination: archive.File, type_tag: str) -> None:
    """Write the filled rows of `buffer` to a path or a binary file."""
    encoder = Encoder()
    values = {
        "layout": _get_layout(buffer.observation_space, buffer.action_space, buffer.n_envs),
        "buffer": encoder.encode_attribute("replay_buffer", buffer),
    }
    archive.write_archive(destination, _SUFFIX, type_tag, values, encoder.arrays)


def _read_archive(
    reader: archive.ArchiveReader, expected_layout: dict[str, Any], model_spaces: tuple[spaces.Space, spaces.Space]
) -> Any:
    manifest = reader.read_manifest()
    is_legacy = manifest["format"] < 3
    values = legacy.migrate_buffer_values(manifest["values"]) if is_legacy else manifest["values"]
    _check_layout(reader.source, values["layout"], expected_layout)
    if is_legacy:
        return legacy.read_buffer(reader, values, *model_spaces)
    if values["buffer"][TYPE_KEY] == "dpg_buffer":
        with reader.report_attribute_errors("replay_buffer"):
            return decode_dpg_buffer(Decoder(reader), values["buffer"], model_spaces)
    return Decoder(reader).decode_attribute("replay_buffer", values["buffer"])


def load_buffer(
    source: archive.File,
    type_tag: str,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    n_envs: int,
    allow_pickle: bool,
) -> ReplayBuffer:
    """Read a buffer of any format version or of SB3, and check it against the model's space shapes and `n_envs`."""
    expected_layout = _get_layout(observation_space, action_space, n_envs)
    with archive.open_file(source, _SUFFIX, [type_tag], allow_pickle) as reader, reader.report_corruption():
        if isinstance(reader, archive.ArchiveReader):
            buffer = _read_archive(reader, expected_layout, (observation_space, action_space))
        else:
            buffer = sb3_files.read_sb3_buffer(reader)
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"it holds a {type(buffer).__name__}")
        _check_layout(
            source, _get_layout(buffer.observation_space, buffer.action_space, buffer.n_envs), expected_layout
        )
        if isinstance(reader, archive.ArchiveReader):
            return buffer
        with reader.report_attribute_errors("replay_buffer"):
            return sb3_files.convert_sb3_buffer(buffer, observation_space, action_space)
