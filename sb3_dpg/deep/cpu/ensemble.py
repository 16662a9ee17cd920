"""The passes of an actor's one `Mlp`, or of a critic's several, each as one call on a `Stream`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_dpg.deep.cpu.elementwise import make_copy_node
from sb3_dpg.deep.cpu.matmul import BY_SAMPLE, MatmulDispatcher
from sb3_dpg.deep.cpu.mlp import FusedMlp
from sb3_dpg.deep.cpu.stream import Stream
from sb3_dpg.deep.normalization import NormMode
from sb3_dpg.deep.torch_layers import Mlp
from sb3_dpg.jit.simd import allocate_aligned
from sb3_dpg.jit.task_graph import Branches, Node, TaskGraph


class FusedMlpEnsemble:
    """MLPs with a shared input. See `FusedMlp`. The next pass may overwrite an array that a method returns."""

    def __init__(
        self, mlps: list[Mlp], batch_size: int, matmul: MatmulDispatcher, requires_grad: bool, stream: Stream
    ) -> None:
        self._heads, self._stream = [FusedMlp(mlp, batch_size, matmul, requires_grad) for mlp in mlps], stream
        self.gradients = {param: grad for head in self._heads for param, grad in head.gradients.items()}
        self._actions, self._dq_da = (allocate_aligned(batch_size, mlps[0].action_dim) for _ in range(2))
        self._inputs = allocate_aligned(batch_size, self._heads[0].grad_input.shape[1])
        # Column-major, so that the heads write to separate cache lines.
        n_outputs = len(mlps) * self._heads[0].outputs.shape[1]
        self._outputs, self._grad_output = (allocate_aligned(n_outputs, batch_size).T for _ in range(2))
        self._graphs: dict[Any, TaskGraph] = {}

    def _launch(self, key: Any, make_nodes: Callable[[], list[Node]]) -> None:
        if key not in self._graphs:
            self._graphs[key] = TaskGraph(make_nodes())
        self._stream.launch(self._graphs[key])

    def _make_branches(self, array: np.ndarray, make_nodes: Callable[[FusedMlp, np.ndarray], list[Node]]) -> list[Node]:
        """Return `make_nodes` of each head and its columns of `array`, as independent branches."""
        sequences = [*map(make_nodes, self._heads, np.split(array, len(self._heads), axis=1))]
        return sequences[0] if len(sequences) == 1 else [Branches(sequences)]

    def forward(self, inputs: np.ndarray, actions: Any, mode: NormMode) -> Any:
        """Return the concatenated outputs of the heads, shape (batch_size, n_heads * out_features)."""

        def make_nodes(head: FusedMlp, outputs: np.ndarray) -> list[Node]:
            return [*head.make_forward(inputs, self._actions, mode), make_copy_node(outputs, head.outputs, BY_SAMPLE)]

        inputs = self._stream.stage(inputs, self._inputs)
        if actions is not None:
            self._stream.write(self._actions, actions)
        self._launch(("forward", id(inputs), mode), lambda: self._make_branches(self._outputs, make_nodes))
        return self._stream.read(self._outputs)

    def compute_q_and_dq_da(self, inputs: np.ndarray, actions: Any, mode: NormMode) -> tuple[Any, Any]:
        """Return the first head's Q-values, shape (batch_size, 1), and dQ/da, shape (batch_size, action_dim)."""
        head, inputs = self._heads[0], self._stream.stage(inputs, self._inputs)
        self._stream.write(self._actions, actions)
        self._launch(
            ("dq_da", id(inputs), mode),
            lambda: head.make_forward(inputs, self._actions, mode) + head.make_backward_action(self._dq_da),
        )
        return self._stream.read(head.outputs), self._stream.read(self._dq_da)

    def backward(self, grad_output: Any, make_step_nodes: Callable[[Any], list[Node]] | None = None) -> None:
        """Overwrite `gradients`, given the gradient of the last `forward` output, which has the same shape.

        :param make_step_nodes: Maps a head's parameters to nodes that follow its backward pass, in the same threads.
        """

        def make_nodes(head: FusedMlp, head_grad: np.ndarray) -> list[Node]:
            return head.make_backward(head_grad) + (make_step_nodes(head.gradients) if make_step_nodes else [])

        self._stream.write(self._grad_output, grad_output)
        self._launch(("backward", make_step_nodes), lambda: self._make_branches(self._grad_output, make_nodes))

    def backward_input(self) -> np.ndarray:
        """Continue the last `backward`, and return the gradient of `inputs`, summed over the heads."""
        self._launch("backward_input", lambda: [Branches([head.make_backward_input() for head in self._heads])])
        return functools.reduce(np.add, [head.grad_input for head in self._heads])
