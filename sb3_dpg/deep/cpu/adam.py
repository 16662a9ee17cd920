"""Torch's Adam or AdamW step fused with the Polyak update, on views of the parameters and of the optimizer state."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from sb3_dpg.deep.cpu.eligibility import as_numpy
from sb3_dpg.deep.cpu.matmul import BY_PARAMETER_ROW
from sb3_dpg.deep.cpu.norm_activation import MAX_SECOND_MOMENT
from sb3_dpg.deep.optimizers import MAX_ABS_WEIGHT, WeightDecay, get_adam_state
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.jit.task_graph import KernelNode, Node, Tile

_COST_PER_WEIGHT = 40

_f32 = np.float32


class _AdamOperands(NamedTuple):
    """Flat views of one parameter and of the tensors that go with it, under torch's names, and its settings."""

    param: np.ndarray
    grad: np.ndarray
    exp_avg: np.ndarray
    exp_avg_sq: np.ndarray
    step: np.ndarray
    """The number of completed steps, shape (1,)."""
    target_param: np.ndarray
    group: np.ndarray
    """The parameter group's lr, beta1, beta2, eps, and its coupled and decoupled weight decay."""
    coupled_decay: float
    """The gradient gains this times the parameter, in addition to the group's."""
    decoupled_decay: float
    """The parameter is multiplied by 1 - lr times this, in addition to the group's."""
    tau: np.ndarray
    """Shape (1,), as is `is_rejected`. All parameters share these two."""
    is_rejected: np.ndarray


@kernel  # without reassociation, so that an element is rounded alike in a SIMD loop and in its remainder
def _update_param(state: _AdamOperands, tile: Tile) -> None:
    """Take one Adam step (Kingma & Ba 2015, algorithm 1), then Polyak-update the target parameter.

    An element that would exceed its limit keeps its value and its moments, and sets `is_rejected`.
    """
    params, grads, target_params = state.param, state.grad, state.target_param
    exp_avgs, exp_avg_sqs, group, tau = state.exp_avg, state.exp_avg_sq, state.group, state.tau[0]
    lr, beta1, beta2, eps, step = group[0], group[1], group[2], group[3], np.float64(state.step[0]) + 1
    l2, decay_factor = group[4] + state.coupled_decay, (1 - lr * group[5]) * (1 - lr * state.decoupled_decay)
    step_size, inv_sqrt_bias_correction2 = _f32(lr / (1 - beta1**step)), _f32(1 / np.sqrt(1 - beta2**step))
    n_rejected, lerp_weight = np.int32(0), _f32(tau if tau < 0.5 else tau - 1)
    for index in range(np.uint64(tile.row_start * tile.column_stop), np.uint64(tile.row_stop * tile.column_stop)):
        old_param, old_exp_avg, old_exp_avg_sq = params[index], exp_avgs[index], exp_avg_sqs[index]
        grad = grads[index] + _f32(l2) * old_param
        exp_avg = old_exp_avg + _f32(1 - beta1) * (grad - old_exp_avg)
        exp_avg_sq = _f32(beta2) * old_exp_avg_sq + _f32(1 - beta2) * grad * grad
        param = _f32(decay_factor) * old_param - step_size * exp_avg / (
            np.sqrt(exp_avg_sq) * inv_sqrt_bias_correction2 + _f32(eps)
        )
        is_bounded = (abs(param) <= _f32(MAX_ABS_WEIGHT)) & (exp_avg_sq <= _f32(MAX_SECOND_MOMENT))
        # Without `abs`, LLVM emits a masked store, which doubles the loop's time on AMD CPUs with AVX2.
        exp_avg_sqs[index] = exp_avg_sq if is_bounded else abs(old_exp_avg_sq)
        exp_avgs[index], params[index] = exp_avg if is_bounded else old_exp_avg, param if is_bounded else old_param
        n_rejected = np.int32(n_rejected + (not is_bounded))
        if tau > 0:
            # As in `torch.lerp`, this is exact at tau=1 and where the two are equal.
            target, param = target_params[index], param if is_bounded else old_param
            target_params[index] = (target if tau < 0.5 else param) + lerp_weight * (param - target)
    if n_rejected:
        state.is_rejected[0] = True


@kernel
def _count_step(state: _AdamOperands, tile: Tile) -> None:
    state.step[0] += 1


@kernel
def _check_accepted(state: _AdamOperands, tile: Tile) -> None:
    if state.is_rejected[0]:
        state.is_rejected[0] = False
        raise ArithmeticError


class Adam:
    """The task graph nodes of `optimizer.step`. They share the optimizer's state.

    :param optimizer: An optimizer that satisfies `is_fusable_adam`.
    :param gradients: The array from which each parameter's gradient is read.
    :param target_params: The target network's counterpart of each parameter.
    :param weight_decay: Applied in addition to the optimizer's own.
    :ivar tau: The next step's Polyak coefficient, shape (1,). 0 skips the target update.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        gradients: dict[Any, np.ndarray],
        target_params: dict[Any, Any],
        weight_decay: WeightDecay,
    ) -> None:
        self.tau, is_rejected = np.zeros(1), np.zeros(1, bool)
        self._groups = [(group, np.zeros(6)) for group in optimizer.param_groups]
        self._operands: dict[torch.Tensor, _AdamOperands] = {}
        for group, group_values in self._groups:
            for param in group["params"]:
                state, decay = get_adam_state(optimizer, param), float(weight_decay.coefficients.get(param, 0))
                state.update({name: state[name].contiguous() for name in ("exp_avg", "exp_avg_sq")})
                self._operands[param] = _AdamOperands(
                    param=as_numpy(param.view(-1)),
                    grad=gradients[param].reshape(-1),
                    exp_avg=as_numpy(state["exp_avg"].view(param.numel())),
                    exp_avg_sq=as_numpy(state["exp_avg_sq"].view(param.numel())),
                    step=as_numpy(state["step"]).reshape(1),
                    target_param=as_numpy(target_params[param].view(param.numel())),
                    group=group_values,
                    coupled_decay=0.0 if weight_decay.is_decoupled else decay,
                    decoupled_decay=decay if weight_decay.is_decoupled else 0.0,
                    tau=self.tau,
                    is_rejected=is_rejected,
                )

    def read_hyperparams(self) -> None:
        """Apply the current values of the optimizer's parameter groups to the following steps."""
        for group, values in self._groups:
            decays = (0, group["weight_decay"]) if group["decoupled_weight_decay"] else (group["weight_decay"], 0)
            values[:] = (group["lr"], *group["betas"], group["eps"], *decays)

    def make_update_nodes(self, params: Iterable[torch.Tensor]) -> list[Node]:
        """Return the nodes that update `params` and their targets, `BY_PARAMETER_ROW`."""
        return [
            KernelNode(
                kernel=_update_param,
                operands=self._operands[param],
                shape=(math.prod(param.shape[:1]), math.prod(param.shape[1:])),
                partition=BY_PARAMETER_ROW,
                cost=_COST_PER_WEIGHT * param.numel(),
            )
            for param in params
        ]

    def make_final_nodes(self, make_error: Callable[[], Exception]) -> list[Node]:
        """Return the nodes that complete a step, after all parameters' updates.

        They raise `make_error()` if a weight was left unchanged because it or its second moment would exceed its limit.
        """
        operands = list(self._operands.values())
        check = KernelNode(_check_accepted, operands[0], make_error=make_error)
        return [*(KernelNode(_count_step, state) for state in operands), check]
