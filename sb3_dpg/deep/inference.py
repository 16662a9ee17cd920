"""Computes an actor's actions by the fastest implementation that matches its torch modules."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sb3_dpg.common.guard import ModuleGuard
from sb3_dpg.common.observations import as_dict, from_dict
from sb3_dpg.deep.backends import capture
from sb3_dpg.deep.cpu.cnn import FusedCnn, ImageConverter
from sb3_dpg.deep.cpu.config import flush_denormals
from sb3_dpg.deep.cpu.eligibility import can_fuse_network
from sb3_dpg.deep.cpu.ensemble import FusedMlpEnsemble
from sb3_dpg.deep.cpu.matmul import MatmulDispatcher
from sb3_dpg.deep.cpu.mlp import FusedMlp
from sb3_dpg.deep.cpu.preprocessing import FusedPreprocessor
from sb3_dpg.deep.cpu.stream import Stream
from sb3_dpg.deep.networks import Actor
from sb3_dpg.deep.normalization import NormMode
from sb3_dpg.deep.torch_layers import DdpgCNN
from sb3_dpg.jit.task_graph import TaskGraph

MAX_INFERENCE_BATCH_SIZE = 256

_Pass = Callable[[Any, int], np.ndarray]
"""Maps observations and their number to logits, in an array that may have more rows."""


def _round_up_to_power_of_two(n_rows: int) -> int:
    return 1 << (n_rows - 1).bit_length()


class Predictor:
    """Runs the actor's torch modules. Subclasses own work buffers, so each thread needs its own instance."""

    def __init__(self, actor: Actor) -> None:
        self.actor, self.guard = actor, ModuleGuard(actor)

    def predict(self, observations: Any, n_rows: int) -> np.ndarray:
        """Return actions in [-1, 1], shape (n_rows, action_dim), for a batch of `n_rows` > 0 observations."""
        return self.actor.predict_scaled_actions(observations, n_rows)

    def submit(self, observations: Any, n_rows: int) -> Callable[[], np.ndarray]:
        """Start `predict` with the current weights, and return a function that waits for its result."""
        actions = self.predict(observations, n_rows)
        return lambda: actions


class _GraphPredictor(Predictor):
    """Replays a CUDA graph that reads the observations from pinned memory and writes the actions to it."""

    def __init__(self, actor: Actor) -> None:
        super().__init__(actor)
        self._graphs: dict[Any, tuple[list[np.ndarray], Callable[[], None], np.ndarray]] = {}
        self._device, self._finished = actor.device, torch.cuda.Event()

    def predict(self, observations: Any, n_rows: int) -> np.ndarray:
        return self.submit(observations, n_rows)()

    def submit(self, observations: Any, n_rows: int) -> Callable[[], np.ndarray]:
        if n_rows > MAX_INFERENCE_BATCH_SIZE:
            actions = super().predict(observations, n_rows)
            return lambda: actions
        arrays, batch_size = as_dict(observations), _round_up_to_power_of_two(n_rows)
        key = (batch_size, *((name, array.dtype) for name, array in arrays.items()))
        if key not in self._graphs:
            self._graphs[key] = self._capture(arrays, batch_size)
        inputs, replay, outputs = self._graphs[key]
        for destination, array in zip(inputs, arrays.values(), strict=True):
            destination[:n_rows] = array
        replay()
        self._finished.record(torch.cuda.current_stream(self._device))

        def wait_for_actions() -> np.ndarray:
            self._finished.synchronize()
            return outputs[:n_rows].copy()

        return wait_for_actions

    def _capture(
        self, arrays: dict[Any, np.ndarray], batch_size: int
    ) -> tuple[list[np.ndarray], Callable[[], None], np.ndarray]:
        inputs = {
            key: capture.copy_to_pinned_memory(np.resize(array, (batch_size, *array.shape[1:])))
            for key, array in arrays.items()
        }
        outputs = capture.copy_to_pinned_memory(np.zeros((batch_size, len(self.actor.action_bounds.low)), np.float32))

        @torch.no_grad()
        def run() -> None:
            tensors = {key: tensor.to(self._device, non_blocking=True) for key, tensor in inputs.items()}
            outputs.copy_(self.actor(from_dict(tensors)), non_blocking=True)

        self.actor.eval()
        run()
        torch.cuda.current_stream(self._device).synchronize()
        return [tensor.numpy() for tensor in inputs.values()], capture.capture_graph(run, self._device), outputs.numpy()


class _FusedPredictor(Predictor):
    def __init__(self, actor: Actor) -> None:
        super().__init__(actor)
        self._passes: dict[int, _Pass] = {}

    def predict(self, observations: Any, n_rows: int) -> np.ndarray:
        if n_rows > MAX_INFERENCE_BATCH_SIZE:
            chunks = []
            for start in range(0, n_rows, MAX_INFERENCE_BATCH_SIZE):
                stop = min(start + MAX_INFERENCE_BATCH_SIZE, n_rows)
                chunk = {key: array[start:stop] for key, array in as_dict(observations).items()}
                chunks.append(self.predict(from_dict(chunk), stop - start))
            return np.concatenate(chunks)
        batch_size = _round_up_to_power_of_two(n_rows)
        if batch_size not in self._passes:
            is_cnn = type(self.actor.features_extractor) is DdpgCNN
            self._passes[batch_size] = (self._make_cnn_pass if is_cnn else self._make_mlp_pass)(batch_size)
        return np.tanh(self._passes[batch_size](observations, n_rows)[:n_rows])

    def _make_mlp_pass(self, batch_size: int) -> _Pass:
        preprocessor = FusedPreprocessor(self.actor.flattener, self.actor.preprocessor, batch_size)
        mlp = FusedMlp(self.actor.heads[0], batch_size, MatmulDispatcher())
        graph = TaskGraph(preprocessor.graph.nodes + mlp.make_forward(preprocessor.features, None, NormMode.EVAL))
        stream = Stream() if batch_size == MAX_INFERENCE_BATCH_SIZE else None

        def compute_logits(observations: Any, n_rows: int) -> np.ndarray:
            preprocessor.write_inputs(observations, n_rows)
            if stream is None:
                graph.run()
            else:
                with flush_denormals():
                    stream.launch(graph)
            return mlp.outputs

        return compute_logits

    def _make_cnn_pass(self, batch_size: int) -> _Pass:
        actor: Any = self.actor
        shape, stream = (batch_size, *actor.observation_space.shape), Stream()
        convert, cnn = ImageConverter(shape, stream), FusedCnn(actor.features_extractor, shape, False, stream)
        heads = FusedMlpEnsemble(actor.heads, batch_size, MatmulDispatcher(), False, stream)

        def compute_logits(observations: Any, n_rows: int) -> np.ndarray:
            with flush_denormals():
                return heads.forward(cnn.forward(convert(observations)), None, NormMode.EVAL)

        return compute_logits


def make_predictor(actor: Actor) -> Predictor:
    """Return a predictor, which is valid until its `guard` reports a change."""
    if actor.device.type == "cuda" and capture.is_capturable(actor):
        return _GraphPredictor(actor)
    return _FusedPredictor(actor) if can_fuse_network(actor, allows_cnn=True) else Predictor(actor)
