"""An `Mlp`'s forward and backward passes at a fixed batch size, as task graph nodes on views of its weights."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from sb3_dpg.common import activations
from sb3_dpg.common.policy import ACTIVATIONS
from sb3_dpg.deep.cpu import norm_activation
from sb3_dpg.deep.cpu.elementwise import make_copy_node
from sb3_dpg.deep.cpu.eligibility import as_numpy
from sb3_dpg.deep.cpu.matmul import BY_PARAMETER_ROW, BY_SAMPLE, LinearOperands, MatmulDispatcher, allocate_padded
from sb3_dpg.deep.cpu.norm_activation import Epilogue, NormType, Parameter
from sb3_dpg.deep.normalization import NormMode
from sb3_dpg.deep.torch_layers import BatchNorm, Mlp
from sb3_dpg.jit.simd import SIMD_WIDTH, allocate_aligned
from sb3_dpg.jit.task_graph import KernelNode, Node, Partition

_NORM_TYPES = {BatchNorm: NormType.BATCH, nn.LayerNorm: NormType.LAYER}
_EPILOGUE_COST_PER_ELEMENT = 15
_MIN_BATCH_SIZE_BY_SAMPLE = 96
"""From this size, a thread that reads all weights costs less than one that reads all samples."""


class _Stage:
    """An epilogue, and its nodes.

    :param by_sample: Whether threads should divide the samples, rather than the features, where they can.
    :param torch_activation: An activation that has no kernel, and so runs in torch with autograd.
    """

    def __init__(self, epilogue: Epilogue, by_sample: bool, torch_activation: nn.Module | None = None) -> None:
        self.epilogue, self._torch_activation = epilogue, torch_activation
        self.outputs = epilogue.outputs[:, : epilogue.n_features]
        self.grad_output = epilogue.grad_output[:, : epilogue.n_features]
        self.has_batch_norm = epilogue.norm_type == NormType.BATCH
        by_sample = (by_sample or epilogue.n_features < 2 * SIMD_WIDTH) and not self.has_batch_norm
        self.partition = BY_SAMPLE if by_sample else Partition(1, id(self))
        """For the matmuls that write `outputs` or `grad_output`."""
        self._own_partition = BY_SAMPLE if epilogue.norm_type == NormType.LAYER else self.partition

    def _make_node(self, kernel: Any, partition: Partition | None, mode: NormMode = NormMode.TRAIN) -> KernelNode:
        epilogue, cost = self.epilogue._replace(mode=mode), _EPILOGUE_COST_PER_ELEMENT * self.outputs.size
        shape: Any = self.outputs.T.shape if partition is BY_PARAMETER_ROW else self.outputs.shape
        return KernelNode(kernel, epilogue, shape, partition, cost, norm_activation.get_workspace_size(epilogue))

    def make_count_nodes(self, mode: NormMode) -> list[Node]:
        """Return the nodes that must precede those of `make_forward`."""
        updates_stats = self.has_batch_norm and mode == NormMode.TRAIN and not self.epilogue.is_frozen
        return [self._make_node(norm_activation.count_batch, None)] if updates_stats else []

    def make_forward(self, mode: NormMode) -> list[Node]:
        nodes: list[Node] = [self._make_node(norm_activation.forward, self._own_partition)]
        if self.has_batch_norm and mode == NormMode.RECORDED_STATS:
            nodes.insert(0, self._make_node(norm_activation.clip_to_recorded_range, self.partition))
        elif self.has_batch_norm:
            nodes.insert(0, self._make_node(norm_activation.compute_batch_norm_stats, self.partition, mode))
        if self.epilogue.activation > activations.RELU:
            nodes.append(self._make_node(norm_activation.forward_activation, BY_SAMPLE))
        return nodes if self._torch_activation is None else [*nodes, self._run_torch_forward]

    def make_backward(self) -> list[Node]:
        nodes: list[Node] = [] if self._torch_activation is None else [self._run_torch_backward]
        if self.epilogue.activation > activations.RELU:
            nodes.append(self._make_node(norm_activation.backward_activation, BY_SAMPLE))
        nodes.append(self._make_node(norm_activation.backward, self._own_partition))
        if self.has_batch_norm:
            nodes.append(self._make_node(norm_activation.backward_batch_norm, self.partition))
        return nodes

    def make_gradient_sums(self) -> list[Node]:
        """Return the nodes that complete the gradients of the biases and the norm, after those of `make_backward`."""
        return [] if self.has_batch_norm else [self._make_node(norm_activation.sum_gradients, BY_PARAMETER_ROW)]

    def _run_torch_forward(self) -> None:
        activation: Any = self._torch_activation
        with torch.set_grad_enabled(requires_grad := len(self.grad_output) > 0):
            inputs = self._torch_inputs = torch.from_numpy(self.outputs.copy()).requires_grad_(requires_grad)
            self._torch_outputs = activation(inputs.clone() if getattr(activation, "inplace", False) else inputs)
        self.outputs[...] = as_numpy(self._torch_outputs)

    def _run_torch_backward(self) -> None:
        (grad_input,) = torch.autograd.grad(self._torch_outputs, self._torch_inputs, torch.from_numpy(self.grad_output))
        self.grad_output[...] = as_numpy(grad_input)


class _Layer(NamedTuple):
    """One block of an `Mlp`. Its input is the output of `previous`, followed by the action if it joins here."""

    weight: nn.Parameter
    operands: LinearOperands
    previous: _Stage
    stage: _Stage
    action_columns: slice | None


class FusedMlp:
    """The passes of one `Mlp`, each a list of nodes on preallocated arrays.

    :param mlp: An MLP that `eligibility` accepts.
    :param batch_size: The number of rows of every input.
    :param matmul: Selects the implementation of each matmul.
    :param requires_grad: Allocate the arrays of the backward passes too.
    :ivar gradients: The array of each parameter's gradient. Empty unless `requires_grad`.
    :ivar outputs: The result of a forward pass, shape (batch_size, out_features).
    :ivar grad_input: The result of `make_backward_input`'s nodes, shape (batch_size, in_features).
    """

    def __init__(self, mlp: Mlp, batch_size: int, matmul: MatmulDispatcher, requires_grad: bool = False) -> None:
        self._batch_size, self._matmul, self._requires_grad = batch_size, matmul, requires_grad
        self._action_gain = mlp.action_gain
        self.gradients: dict[Any, np.ndarray] = (
            {param: allocate_aligned(*param.shape) for param in mlp.parameters()} if requires_grad else {}
        )
        self._layers = self._make_layers(mlp)
        self._input_stage, self._output_stage = self._layers[0].previous, self._layers[-1].stage
        self.outputs, self.grad_input = self._output_stage.outputs, self._input_stage.grad_output

    def make_forward(self, inputs: np.ndarray, actions: np.ndarray | None, mode: NormMode) -> list[Node]:
        """Return the nodes that compute `outputs`.

        :param inputs: Shape (batch_size, in_features).
        :param actions: Shape (batch_size, action_dim). An actor ignores it.
        :param mode: The statistics that batch norm uses.
        """
        stages = [self._input_stage, *(layer.stage for layer in self._layers)]
        nodes = [node for stage in stages for node in stage.make_count_nodes(mode)]
        nodes.append(make_copy_node(self._input_stage.outputs, inputs, BY_SAMPLE))
        if self._input_stage.has_batch_norm:
            nodes += self._input_stage.make_forward(mode)
        for _, operands, _, stage, action_columns in self._layers:
            if mode == NormMode.RECORD_STATS and not stage.has_batch_norm:  # nor has any later stage
                break
            if actions is not None and action_columns is not None:
                nodes.append(make_copy_node(operands.inputs[:, action_columns], actions, BY_SAMPLE, self._action_gain))
            nodes.append(self._matmul.make_forward(operands, stage.epilogue.outputs, stage.partition))
            nodes += stage.make_forward(mode)
        return nodes

    def make_backward(self, grad_output: np.ndarray) -> list[Node]:
        """Return the nodes that overwrite `gradients`, given the gradient of `outputs`.

        The last ones are `BY_PARAMETER_ROW` and read no parameter, so an optimizer step can follow without a barrier.
        """
        nodes: list[Node] = [make_copy_node(self._output_stage.grad_output, grad_output, BY_SAMPLE)]
        gradient_nodes = []
        for layer in reversed(self._layers):
            nodes += layer.stage.make_backward()
            if layer.previous is not self._input_stage:
                nodes.append(self._make_input_matmul(layer))
            matmul = self._matmul.make_backward_weight(
                layer.operands, layer.stage.epilogue.grad_output, self.gradients[layer.weight]
            )
            gradient_nodes += [*layer.stage.make_gradient_sums(), matmul]
        return nodes + gradient_nodes

    def make_backward_input(self) -> list[Node]:
        """Return the nodes that continue those of `make_backward`, and compute `grad_input`."""
        input_norm_nodes = self._input_stage.make_backward() if self._input_stage.has_batch_norm else []
        return [self._make_input_matmul(self._layers[0]), *input_norm_nodes]

    def make_backward_action(self, dq_da: np.ndarray) -> list[Node]:
        """Return the nodes that write a critic's `dq_da`, shape (batch_size, action_dim), after a forward pass."""
        gain = np.array(self._action_gain, np.float32)
        nodes: list[Node] = [make_copy_node(self._output_stage.grad_output, gain, BY_SAMPLE)]
        for layer in reversed(self._layers):
            nodes += layer.stage.make_backward()
            if (columns := layer.action_columns) is not None:
                grad_output = layer.stage.epilogue.grad_output
                return [
                    *nodes,
                    self._matmul.make_backward_input(layer.operands, grad_output, dq_da, columns, BY_SAMPLE),
                ]
            nodes.append(self._make_input_matmul(layer))
        raise ValueError("make_backward_action requires an Mlp with action_dim > 0")

    def _make_input_matmul(self, layer: _Layer) -> Node:
        """Return the matmul that backpropagates from `layer` to `layer.previous`."""
        grad_output, previous = layer.stage.epilogue.grad_output, layer.previous
        columns = slice(0, previous.epilogue.n_features)
        return self._matmul.make_backward_input(
            layer.operands, grad_output, previous.epilogue.grad_output, columns, previous.partition
        )

    def _make_layers(self, mlp: Mlp) -> list[_Layer]:
        blocks: list[Any] = list(mlp.blocks)
        by_sample = self._batch_size >= _MIN_BATCH_SIZE_BY_SAMPLE and mlp.input_norm is None
        # The input stage has no matmul: it holds the input and applies the input norm.
        n_action_columns = mlp.action_dim * (mlp.action_layer == 0)
        n_inputs = blocks[0][0].in_features - n_action_columns
        layers, previous = [], _Stage(self._make_epilogue(n_inputs, n_action_columns, norm=mlp.input_norm), by_sample)
        for index, block in enumerate(blocks):
            # A block is (linear,), (linear, activation) or (linear, norm, activation).
            linear, last_module = block[0], block[-1]
            epilogue = self._make_epilogue(
                linear.out_features,
                n_action_columns=mlp.action_dim * (index + 1 == mlp.action_layer),
                linear_bias=linear.bias,
                norm=block[1] if len(block) == 3 else None,
                activation=ACTIVATIONS.get(type(last_module), activations.IDENTITY),
            )
            has_kernel = type(last_module) in (nn.Linear, *ACTIVATIONS)
            follows_relu, n_previous = previous.epilogue.activation == activations.RELU, previous.epilogue.n_features
            layer = _Layer(
                weight=linear.weight,
                operands=LinearOperands(previous.epilogue.outputs, as_numpy(linear.weight), follows_relu),
                previous=previous,
                stage=_Stage(epilogue, by_sample, None if has_kernel else last_module),
                action_columns=slice(n_previous, linear.in_features) if index == mlp.action_layer else None,
            )
            layers.append(layer)
            previous = layer.stage
        return layers

    def _make_epilogue(
        self,
        n_features: int,
        n_action_columns: int,
        linear_bias: torch.Tensor | None = None,
        norm: nn.Module | None = None,
        activation: int = activations.IDENTITY,
    ) -> Epilogue:
        """Allocate an epilogue, whose `outputs` have `n_action_columns` extra columns for the next layer's action."""
        batch_size, n_grad_rows = self._batch_size, self._batch_size * self._requires_grad

        def make_parameter(param: torch.Tensor | None, default: float) -> Parameter:
            data = allocate_aligned(n_features) + np.float32(default) if param is None else as_numpy(param)
            return Parameter(data, self.gradients.get(param, as_numpy(None)))

        feature_inv_std, grad_output = allocate_padded(1, n_features)[0], allocate_padded(n_grad_rows, n_features)
        feature_inv_std[:n_features] = 1
        sample_mean, sample_inv_std = allocate_padded(2, batch_size)
        sample_inv_std[:] = 1
        return Epilogue(
            norm_type=_NORM_TYPES.get(type(norm), NormType.NONE),
            mode=NormMode.TRAIN,
            activation=activation,
            n_features=n_features,
            outputs=allocate_padded(batch_size, n_features + n_action_columns),
            normalized=allocate_padded(0 if norm is None else n_grad_rows, n_features),
            grad_output=grad_output,
            linear_bias=make_parameter(linear_bias, default=0),
            norm_weight=make_parameter(getattr(norm, "weight", None), default=1),
            norm_bias=make_parameter(getattr(norm, "bias", None), default=0),
            block_grads=allocate_aligned(
                math.ceil(n_grad_rows / SIMD_WIDTH), norm_activation.N_PARAMETERS, grad_output.shape[1]
            ),
            feature_inv_std=feature_inv_std,
            running_mean=as_numpy(getattr(norm, "running_mean", None)),
            running_var=as_numpy(getattr(norm, "running_var", None)),
            num_batches_tracked=as_numpy(getattr(norm, "num_batches_tracked", None)),
            momentum=float(getattr(norm, "momentum", 0)),
            is_frozen=getattr(norm, "is_frozen", False),
            sample_mean=sample_mean,
            sample_inv_std=sample_inv_std,
        )
