"""Decides when a faster implementation may replace a torch optimizer's own step."""

from typing import Any, NamedTuple

import torch

from sb3_dpg.compat.torch import get_optimizer_hooks

ADAM_CLASSES = (torch.optim.Adam, torch.optim.AdamW)

MAX_ABS_WEIGHT = 1e9
"""A step is rejected as divergence if a weight or the learning rate exceeds this, or the gradient its square."""


class WeightDecay(NamedTuple):
    """An algorithm's weight decay, which is applied in addition to that of the optimizer."""

    coefficients: dict[torch.Tensor, float]
    """Parameters that are not listed are not decayed."""
    is_decoupled: bool = False
    """False adds `coefficient * param` to the gradient. True multiplies `param` by `1 - lr * coefficient`, as AdamW."""


def is_fusable_adam(optimizer: Any, params: list[Any]) -> bool:
    """Return whether `optimizer` is an unmodified Adam or AdamW that trains exactly `params`."""
    if type(optimizer) not in ADAM_CLASSES or "step" in vars(optimizer) or any(get_optimizer_hooks(optimizer)):
        return False
    members = [param for group in optimizer.param_groups for param in group["params"]]
    return (
        {*map(id, members)} == {*map(id, params)}
        and all(param.requires_grad for param in members)
        and not any(group["amsgrad"] or group["maximize"] for group in optimizer.param_groups)
    )


def get_adam_state(optimizer: Any, param: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the live Adam state of `param`, initialized as before the first step if it has none."""
    state = optimizer.state[param]
    if not state:
        state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
    return state


def enable_fused_step(optimizer: Any) -> None:
    """Select torch's fused implementation of Adam, its fastest, which counts steps on the parameters' device."""
    for group in optimizer.param_groups if type(optimizer) in ADAM_CLASSES else ():
        if not group["foreach"] and all(param.is_cpu or param.is_cuda for param in group["params"]):
            group["fused"] = True
            for param in group["params"]:
                if state := optimizer.state.get(param):
                    state["step"] = state["step"].to(param.device)
