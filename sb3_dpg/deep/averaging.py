"""An exponential moving average of the actor's weights, which is the policy that the user gets."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sb3_dpg.deep.algorithm import DeepAlgorithm

UPDATE_INTERVAL = 16
"""The number of gradient steps between updates of the average."""
FIRST_UPDATE = 1000
"""Before this many gradient steps, the policy is the trained actor."""
MAX_WINDOW_FRACTION = 0.05
"""The window is at most this fraction of the gradient steps so far, so that the average keeps up with fast learning."""

_ARRAY_NAME = "actor_weights"
"""The state array whose two rows are the average and the trained weights."""


def _read_weights(parameters: list[torch.Tensor], out: np.ndarray | None = None) -> np.ndarray:
    if not parameters[0].is_cpu:  # one transfer
        parameters = [torch.cat([parameter.detach().ravel() for parameter in parameters])]
    return np.concatenate([parameter.numpy(force=True).ravel() for parameter in parameters], out=out)


def _iter_slices(parameters: list[torch.Tensor]) -> Iterator[slice]:
    start = 0
    for parameter in parameters:
        yield slice(start, start := start + parameter.numel())


def _write_weights(parameters: list[torch.Tensor], weights: np.ndarray) -> None:
    is_cpu = parameters[0].is_cpu  # there, torch would start its own threads, which compete with the kernels'
    source: Any = weights if is_cpu else torch.as_tensor(weights, device=parameters[0].device)
    for parameter, indices in zip(parameters, _iter_slices(parameters), strict=True):
        destination = parameter.detach().numpy() if is_cpu else parameter.detach()
        destination[...] = source[indices].reshape(parameter.shape)


def _apply_edits(parameters: list[torch.Tensor], average: np.ndarray, trained: np.ndarray) -> None:
    """Apply to both vectors the changes that the user has made to `parameters` since they were set to `average`.

    A change smaller than the difference between the vectors, such as weight decay, is added to both. A larger one, such
    as loading other weights, replaces both.
    """
    weights = _read_weights(parameters)
    if np.array_equal(weights, average):
        return
    edits, offsets = weights - average, trained - average
    for indices in _iter_slices(parameters):
        is_small = np.linalg.norm(edits[indices]) < np.linalg.norm(offsets[indices])
        trained[indices] = trained[indices] + edits[indices] if is_small else weights[indices]
    average[...] = weights


class AveragedActorAlgorithm(DeepAlgorithm):
    """A `DeepAlgorithm` whose actor has its trained weights while it explores or trains, and otherwise their average.

    The weights are swapped in place, so there is one actor module, and training does not depend on the average.
    """

    averaging_window: int
    _transient_attributes = (*DeepAlgorithm._transient_attributes, "_has_trained_weights")
    _has_trained_weights = False
    _n_averaged_updates = 0
    """The value of `_n_updates` at the last update of the average."""

    def _list_actor_parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.actor.optimizer.param_groups for parameter in group["params"]]

    @contextlib.contextmanager
    def _use_trained_weights(self) -> Iterator[None]:
        """Give the actor its trained weights, and on exit their updated average. Calls may be nested."""
        is_outermost, arrays = not self._has_trained_weights, self._state_arrays
        if is_outermost and _ARRAY_NAME in arrays:
            parameters = self._list_actor_parameters()
            if self.averaging_window and arrays[_ARRAY_NAME].shape[1] == sum(map(torch.numel, parameters)):
                _apply_edits(parameters, *arrays[_ARRAY_NAME])
                _write_weights(parameters, arrays[_ARRAY_NAME][1])
            else:
                del arrays[_ARRAY_NAME]
        self._has_trained_weights = True
        try:
            yield
            if self.averaging_window and self._n_updates >= self._get_next_average_update():
                self._update_average()
        finally:
            self._has_trained_weights = not is_outermost
            if is_outermost and _ARRAY_NAME in arrays:
                parameters, (average, trained) = self._list_actor_parameters(), arrays[_ARRAY_NAME]
                _read_weights(parameters, trained)
                _write_weights(parameters, average)

    def _get_next_average_update(self) -> int:
        return max(self._n_averaged_updates + UPDATE_INTERVAL, FIRST_UPDATE)

    def _update_average(self) -> None:
        weights = _read_weights(self._list_actor_parameters())
        if _ARRAY_NAME not in self._state_arrays:
            self._state_arrays[_ARRAY_NAME] = np.stack([weights, weights])
        window = min(self.averaging_window, MAX_WINDOW_FRACTION * self._n_updates)
        average = self._state_arrays[_ARRAY_NAME][0]
        average += min((self._n_updates - self._n_averaged_updates) / window, 1) * (weights - average)
        self._n_averaged_updates = self._n_updates

    def _run_steps(self, max_steps: int) -> int:
        with self._use_trained_weights():
            return super()._run_steps(max_steps)

    def _run_step(self) -> Any:
        with self._use_trained_weights():
            return super()._run_step()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make `gradient_steps` updates, each on `batch_size` transitions from the replay buffer."""
        is_split = self.averaging_window and gradient_steps > UPDATE_INTERVAL
        while True:
            n_steps = gradient_steps
            if is_split:
                n_steps = min(n_steps, max(self._get_next_average_update() - self._n_updates, 1))
            with self._use_trained_weights():
                super().train(n_steps, batch_size)
            gradient_steps -= n_steps
            if gradient_steps <= 0 or self._learn_context.interrupt.requested:
                return
