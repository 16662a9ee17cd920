"""The whole update as one compiled call: its Python code runs once, on `CapturedArray`s, to build a task graph."""

import inspect
import operator
from typing import Any, NamedTuple, get_type_hints

import numpy as np
import torch

from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.common.observations import from_dict
from sb3_dpg.common.overrides import is_overridden
from sb3_dpg.common.running_stats import make_non_finite_batch_error, try_update_recent_stats
from sb3_dpg.deep.backends.target_buffers import TargetBuffers
from sb3_dpg.deep.cpu.config import flush_denormals
from sb3_dpg.deep.cpu.eligibility import as_numpy
from sb3_dpg.deep.cpu.preprocessing import FusedPreprocessor
from sb3_dpg.deep.cpu.stream import CapturedArray, Stream
from sb3_dpg.deep.update import ActorCriticUpdate, Networks, UpdateConfig, UpdateInputs
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.jit.task_graph import KernelNode, TaskGraph, Tile

_COEFFICIENT_NAMES = [name for name, annotation in get_type_hints(UpdateConfig).items() if annotation is float]
"""These options are inputs of a graph, so that a callback can change them in each step without a new capture."""
_get_coefficients = operator.attrgetter(*_COEFFICIENT_NAMES)
_get_other_options = operator.attrgetter(*(name for name in UpdateConfig._fields if name not in _COEFFICIENT_NAMES))
_METHOD_NAMES = [name for name, _ in inspect.getmembers(ActorCriticUpdate, inspect.isfunction)]
_get_methods = operator.attrgetter(*_METHOD_NAMES)


class _StatsOperands(NamedTuple):
    running_stats: np.ndarray
    workspace: np.ndarray
    samples: np.ndarray
    is_frozen: bool


@kernel
def _update_stats(operands: _StatsOperands, tile: Tile) -> None:
    if not try_update_recent_stats(operands.running_stats, operands.workspace, operands.samples, operands.is_frozen):
        raise ValueError


class _CapturingOperations(NamedTuple):
    """Implements `update.Operations` while `stream` captures. The observations are already in `preprocessors`."""

    policy: Any
    networks: Networks
    preprocessors: list[FusedPreprocessor]
    stream: Stream
    xp: Any = np

    def to_scalar(self, value: Any) -> Any:
        return value

    def as_array(self, tensor: torch.Tensor) -> Any:
        return self.stream.read(as_numpy(tensor))

    def fill_buffer(self, tensor: torch.Tensor, value: Any) -> None:
        self.stream.write(as_numpy(tensor), value)

    def update_running_stats(self, running_stats: torch.Tensor, columns: list[Any], is_frozen: bool) -> None:
        stats, start = as_numpy(running_stats), 0
        samples = np.zeros((len(columns[0]), stats.shape[1]))
        for array in columns:
            self.stream.write(samples[:, start : (start := start + array.shape[1])], array)
        operands = _StatsOperands(stats, np.zeros_like(stats), samples, is_frozen)
        self.stream.launch(TaskGraph([KernelNode(_update_stats, operands, make_error=make_non_finite_batch_error)]))

    def prepare_inputs(self, batch: ReplayBatch) -> tuple[np.ndarray, ...]:
        for preprocessor in self.preprocessors:
            self.stream.launch(preprocessor.graph)
        return tuple(preprocessor.features for preprocessor in self.preprocessors)

    def update_target_buffers(self, tau: Any) -> None:
        for target, source, is_statistic in TargetBuffers(self.policy).list_pairs():
            value = self.as_array(source)
            self.fill_buffer(target, (1 - tau) * self.as_array(target) + tau * value if is_statistic else value)


def _list_arrays(config: UpdateConfig, inputs: UpdateInputs) -> tuple[Any, ...]:
    """Return a graph's inputs other than the observations. Each may be None."""
    batch = inputs.batch
    return _get_coefficients(config), batch.actions, batch.rewards, batch.discounts, *inputs[1:]


class UpdateGraph:
    """One update, captured for inputs of the same shapes and a config with the same options as the examples'."""

    def __init__(self, operations: Any, update: ActorCriticUpdate, inputs: UpdateInputs) -> None:
        self._stream, self._preprocessors = operations.stream, operations.preprocessors
        arrays = _list_arrays(update.config, inputs)
        self._arrays = [None if array is None else np.zeros(np.shape(array)) for array in arrays]
        encoders = operations.policy.flattener.encoders
        with self._stream.capture() as nodes:
            captured: list[Any] = [None if array is None else CapturedArray(array, nodes) for array in self._arrays]
            coefficients, actions, rewards, discounts, *others = captured
            obs, next_obs = (
                from_dict(
                    {key: CapturedArray(preprocessor.inputs[:, encoders[key].columns], nodes) for key in encoders}
                )
                for preprocessor in self._preprocessors
            )
            batch = ReplayBatch(obs, actions, rewards, next_obs, discounts)
            config = update.config._replace(**dict(zip(_COEFFICIENT_NAMES, coefficients, strict=True)))
            stats = type(update)(operations, config)(UpdateInputs(batch, *others))
        self._graph, self._stats = TaskGraph(nodes), {name: value.memory for name, value in stats.items()}

    def replay(self, config: UpdateConfig, inputs: UpdateInputs) -> dict[str, float]:
        """Run the update, and return its results."""
        batch = inputs.batch
        for preprocessor, obs in zip(self._preprocessors, (batch.observations, batch.next_observations), strict=True):
            preprocessor.write_inputs(obs, len(batch.rewards))
        for destination, array in zip(self._arrays, _list_arrays(config, inputs), strict=True):
            if destination is not None:
                destination[...] = array
        with flush_denormals():
            self._stream.launch(self._graph)
        return {name: value.item() for name, value in self._stats.items()}


class UpdateGraphs:
    """The captured updates of one back end."""

    def __init__(self, policy: Any, networks: Networks, preprocessors: list[FusedPreprocessor], stream: Stream) -> None:
        self._operations = _CapturingOperations(policy, networks, preprocessors, stream)
        self._graphs: dict[Any, UpdateGraph | None] = {}

    def get_graph(self, update: ActorCriticUpdate, inputs: UpdateInputs) -> UpdateGraph | None:
        """Return the graph of `update`, or None if it has a user's code, whose behavior may change between calls."""
        options = (_get_other_options(update.config), self._operations.policy.normalize_observations)
        key = (_get_methods(type(update)), options, *[value is None for value in inputs])
        if key not in self._graphs:
            has_user_code = any(is_overridden(update, name) for name in _METHOD_NAMES)
            self._graphs[key] = None if has_user_code else UpdateGraph(self._operations, update, inputs)
        return self._graphs[key]
