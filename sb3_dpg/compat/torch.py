"""Private state of torch."""

import inspect
import operator
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

get_tensor_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
"""Return a tensor's two hook registries. Each is None until its first hook is registered."""

get_version = operator.attrgetter("_version")
"""Return a counter of a tensor's in-place edits."""

foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_


def get_member_registries(root: nn.Module) -> list[dict[str, Any]]:
    """Return the live, non-empty dicts of submodules, parameters and buffers of every module under `root`."""
    registries = (
        registry for module in root.modules() for registry in (module._modules, module._parameters, module._buffers)
    )
    return [registry for registry in registries if registry]


def get_module_hooks(root: nn.Module) -> list[dict[int, Any]]:
    """Return the live forward and backward hook registries of every module under `root`, and the global ones."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    global_hooks = [getattr(nn.modules.module, f"_global{name}") for name in names]
    return [getattr(module, name) for module in root.modules() for name in names] + global_hooks


def get_optimizer_hooks(optimizer: torch.optim.Optimizer) -> list[dict[int, Any]]:
    """Return the live registries of the hooks that run before and after `optimizer.step`, including global ones."""
    own_hooks: list[Any] = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*own_hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def has_cpu_bfloat16() -> bool:
    """Return whether oneDNN has bfloat16 matmul kernels for this CPU."""
    is_supported = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", None)  # macOS wheels lack the operator
    return is_supported is not None and bool(is_supported())


def get_mutated_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return the arguments that a call of an ATen `operator` may write to."""
    arguments = operator._schema.arguments
    values = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    # The batch norm operators update their running statistics without declaring it.
    return tuple(
        values.get(argument.name)
        for argument in arguments
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in ("running_mean", "running_var")
    )


def fused_adam_step_(
    params: Any,
    gradients: Any,
    exp_avgs: Any,
    exp_avg_sqs: Any,
    step: torch.Tensor,
    lr: torch.Tensor,
    skip: torch.Tensor,
    group: dict[str, Any],
) -> None:
    """Launch torch's fused Adam kernel on lists of tensors, with the options of the parameter `group`.

    :param step: The number of this step, counted from 1, as a float32 scalar on the device, like `lr` and `skip`.
    :param skip: If it is 1, nothing changes.
    """
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    (beta1, beta2), options = (
        group["betas"],
        {name: group[name] for name in ("weight_decay", "eps", "amsgrad", "maximize")},
    )
    kernel(
        params,
        gradients,
        exp_avgs,
        exp_avg_sqs,
        [],
        [step] * len(params),
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        found_inf=skip,
        **options,
    )


def make_optimizer(optimizer_class: Any, params: Iterable[torch.Tensor], **kwargs: Any) -> Any:
    """Construct an optimizer. For Adam and AdamW, skip the wrappers that spend a second importing `torch._dynamo`."""
    if optimizer_class not in (torch.optim.Adam, torch.optim.AdamW):
        return optimizer_class(params, **kwargs)
    optimizer = optimizer_class.__new__(optimizer_class)
    for name in ("add_param_group", "state_dict", "load_state_dict"):
        setattr(optimizer, name, types.MethodType(inspect.unwrap(getattr(optimizer_class, name)), optimizer))
    optimizer.__init__(params, **kwargs)
    return optimizer
