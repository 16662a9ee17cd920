"""A `DdpgCNN`'s forward and backward passes at a fixed batch size, as task graphs on views of its weights."""

import math
from typing import Any

import numpy as np

from sb3_dpg.deep.cpu import convolution, kernels
from sb3_dpg.deep.cpu.convolution import Convolution
from sb3_dpg.deep.cpu.eligibility import as_numpy
from sb3_dpg.deep.cpu.stream import Stream
from sb3_dpg.deep.torch_layers import DdpgCNN, ZeroMeanConv2d
from sb3_dpg.jit.simd import allocate_aligned
from sb3_dpg.jit.task_graph import KernelNode, Node, Partition, TaskGraph

_MAX_GROUPS = 16
_BY_GROUP = Partition(0, "image groups", granularity=1)


class ImageConverter:
    """Converts images of `shape` (batch_size, C, H, W) from [0, 255] to [0, 1], in channels-last layout."""

    def __init__(self, shape: tuple[int, ...], stream: Stream) -> None:
        (batch_size, n_channels, height, width), self._stream = shape, stream
        self._images, self._outputs = np.zeros(shape, np.uint8), allocate_aligned(batch_size, height, width, n_channels)
        operands = kernels.ImageOperands(
            self._images.reshape(batch_size, n_channels, -1), self._outputs.reshape(batch_size, -1, n_channels)
        )
        cost = 40 * self._images.size
        self._graph = TaskGraph([KernelNode(kernels.convert_images, operands, (batch_size, 0), _BY_GROUP, cost)])

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Return a reused array of shape (batch_size, H, W, C). Its rows from `len(images)` on hold stale values."""
        if images.dtype == np.uint8:
            self._images[: len(images)] = images
            self._stream.launch(self._graph)
        else:
            self._outputs[: len(images)] = images.transpose(0, 2, 3, 1) / 255
        return self._outputs


class FusedCnn:
    """The passes of an extractor that `eligibility.can_fuse_cnn` accepts.

    :param shape: That of the images, (batch_size, C, H, W).
    :ivar gradients: The array to which `backward` writes each parameter's gradient.
    """

    def __init__(self, extractor: DdpgCNN, shape: tuple[int, ...], requires_grad: bool, stream: Stream) -> None:
        (batch_size, n_channels, height, width), self._stream = shape, stream
        group_size = math.ceil(batch_size / _MAX_GROUPS)
        self._n_groups = math.ceil(batch_size / group_size)
        self.gradients: dict[Any, np.ndarray] = {
            param: allocate_aligned(*param.shape) for param in extractor.parameters()
        }
        self._layers: list[Convolution] = []
        self._graphs: dict[int, tuple[TaskGraph, TaskGraph]] = {}
        inputs = grad_input = allocate_aligned(0, height, width * n_channels)
        modules: list[Any] = list(extractor.cnn)[:-1:2]
        for module in modules:
            (stride, _), (kernel_height, kernel_width) = module.stride, module.kernel_size
            height, width = (height - kernel_height) // stride + 1, (width - kernel_width) // stride + 1
            packed_weight = allocate_aligned(module.weight[0].numel() + 1, n_channels := module.out_channels)
            layer = Convolution(
                stride=stride,
                out_width=width,
                is_centered=type(module) is ZeroMeanConv2d,
                group_size=group_size,
                weight=as_numpy(module.weight),
                grad_weight=self.gradients[module.weight],
                bias=as_numpy(module.bias),
                grad_bias=self.gradients[module.bias],
                packed_weight=packed_weight,
                group_grads=allocate_aligned(self._n_groups * requires_grad, *packed_weight.shape),
                inputs=inputs,
                grad_input=grad_input,
                outputs=allocate_aligned(batch_size, height * width, n_channels),
                grad_output=allocate_aligned(batch_size * requires_grad, height * width, n_channels),
            )
            self._layers.append(layer)
            inputs, grad_input = (
                array.reshape(-1, height, width * n_channels) for array in (layer.outputs, layer.grad_output)
            )

    def _make_graphs(self, images: np.ndarray) -> tuple[TaskGraph, TaskGraph]:
        """Return the forward and the backward graph for the memory of `images`."""
        layers = [self._layers[0]._replace(inputs=images.reshape(*images.shape[:2], -1)), *self._layers[1:]]

        def make_nodes(kernel: Any, partition: Partition | None) -> list[Node]:
            return [
                KernelNode(
                    kernel,
                    layer,
                    shape=(self._n_groups, 0),
                    partition=partition,
                    cost=layer.outputs.size * len(layer.packed_weight),
                    workspace_size=convolution.get_workspace_size(layer),
                )
                for layer in layers
            ]

        forward = make_nodes(convolution.pack_weight, None) + make_nodes(convolution.forward, _BY_GROUP)
        backward = make_nodes(convolution.backward, _BY_GROUP)[::-1] + make_nodes(convolution.unpack_gradients, None)
        return TaskGraph(forward), TaskGraph(backward)

    def forward(self, images: np.ndarray) -> np.ndarray:
        """Return new features, shape (batch_size, features_dim), of the output of an `ImageConverter`."""
        if id(images) not in self._graphs:
            self._graphs[id(images)] = self._make_graphs(images)
        forward_graph, self._backward_graph = self._graphs[id(images)]
        self._stream.launch(forward_graph)
        return self._layers[-1].outputs.transpose(0, 2, 1).copy().reshape(len(images), -1)

    def backward(self, grad_features: np.ndarray) -> None:
        """Overwrite `gradients`, given the gradient of the last `forward` output."""
        grad_output = self._layers[-1].grad_output.transpose(0, 2, 1)
        grad_output[...] = grad_features.reshape(grad_output.shape)
        self._stream.launch(self._backward_graph)
