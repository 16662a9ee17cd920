"""Activation function kernels. Each derivative is computed from the activation's output."""

import numpy as np

from sb3_dpg.jit.compilation import kernel, vector_kernel

IDENTITY, RELU, TANH, SIGMOID, ELU = range(5)

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


@kernel
def compute_tanh(x: np.float32) -> np.float32:
    """Compute tanh to float32 precision, in a form that LLVM can vectorise (a call to libm's tanh is scalar).

    Evaluates a Pade approximant at x / 4, then applies tanh(2x) = 2 tanh(x) / (1 + tanh(x)^2) twice.
    """
    f32 = np.float32
    x = (f32(9) if x > f32(9) else f32(-9) if x < f32(-9) else x) * f32(0.25)
    x_sq = x * x
    numerator = x * (f32(135135) + x_sq * (f32(17325) + x_sq * (f32(378) + x_sq))) * f32(1 / 135135)
    denominator = (f32(135135) + x_sq * (f32(62370) + x_sq * (f32(3150) + x_sq * f32(28)))) * f32(1 / 135135)
    numerator, denominator = f32(2) * numerator * denominator, denominator * denominator + numerator * numerator
    return f32(2) * numerator * denominator / (denominator * denominator + numerator * numerator)


@vector_kernel
def activation_forward(activation: int, values: np.ndarray) -> None:
    """Apply an activation function in place.

    :param activation: IDENTITY, RELU, TANH, SIGMOID or ELU.
    :param values: Pre-activations, float32 of shape (n,). Overwritten with the activations.
    """
    if activation == RELU:
        for index in range(len(values)):
            values[index] = _ZERO if values[index] < 0 else values[index]
    elif activation == ELU:
        for index in range(len(values)):
            # exp(x) - 1 = 2 tanh(x / 2) / (1 - tanh(x / 2))
            tanh_half = compute_tanh(_HALF * values[index])
            values[index] = (tanh_half + tanh_half) / (_ONE - tanh_half) if values[index] < 0 else values[index]
    elif activation != IDENTITY:
        # sigmoid(x) = 1/2 + tanh(x / 2) / 2
        scale, offset = (_ONE, _ZERO) if activation == TANH else (_HALF, _HALF)
        for index in range(len(values)):
            values[index] = offset + scale * compute_tanh(scale * values[index])


@vector_kernel
def activation_backward(activation: int, outputs: np.ndarray, grad: np.ndarray) -> None:
    """Backpropagate through an activation function in place.

    :param activation: IDENTITY, RELU, TANH, SIGMOID or ELU.
    :param outputs: The result of `activation_forward`, float32 of shape (n,).
    :param grad: Gradient with respect to `outputs`. Overwritten with the gradient with respect to the pre-activations.
    """
    if activation == RELU:
        for index in range(len(grad)):
            grad_output = grad[index]
            grad[index] = grad_output if outputs[index] > 0 else _ZERO
    elif activation == ELU:
        for index in range(len(grad)):
            grad[index] *= _ONE + min(outputs[index], _ZERO)
    elif activation != IDENTITY:
        offset = _ONE if activation == TANH else _ZERO
        for index in range(len(grad)):
            grad[index] *= (offset + outputs[index]) * (_ONE - outputs[index])
