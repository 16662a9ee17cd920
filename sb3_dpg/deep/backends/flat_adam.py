"""Adam and Polyak averaging on one flat tensor per network, with divergence detected on the device."""

from typing import Any

import torch

from sb3_dpg.compat.torch import fused_adam_step_, get_version
from sb3_dpg.deep.optimizers import MAX_ABS_WEIGHT, WeightDecay, enable_fused_step, get_adam_state

_N_CHUNKS = 36  # the most tensors in one launch of the fused kernel, which gives each its own thread blocks


class DivergenceFlag:
    """A device-side flag that stays set from the first failed check, and then blocks every optimizer step."""

    def __init__(self, device: torch.device) -> None:
        self.is_set, self.network_index = (torch.zeros((), device=device) for _ in range(2))
        self._constants = torch.arange(2.0, device=device)

    def check_norm(self, norm: torch.Tensor, limit: Any, network_index: int) -> None:
        """Set the flag unless `norm <= limit`. `network_index`, 0 or 1, is kept if this is the first failure."""
        torch.lerp(self._constants[network_index], self.network_index, self.is_set, out=self.network_index)
        torch.where(norm <= limit, self.is_set, self._constants[1], out=self.is_set)


def _flatten_in_place(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return the concatenation of `tensors`, and make each of them a view of it."""
    flat = torch.cat([tensor.detach().ravel() for tensor in tensors])
    for tensor, view in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data = view.view(tensor.shape)
    return flat


class FlatAdam:
    """Takes over the memory of `params`, `target_params` and their state in `optimizer`, which all remain usable.

    :param optimizer: An Adam or AdamW with one group, whose parameters have all taken the same number of steps.
    """

    def __init__(
        self,
        optimizer: Any,
        params: list[torch.Tensor],
        target_params: list[torch.Tensor],
        weight_decay: WeightDecay,
    ) -> None:
        (self.group,), states = optimizer.param_groups, [get_adam_state(optimizer, param) for param in params]
        enable_fused_step(optimizer)
        self._params, self._target_params = _flatten_in_place(params), _flatten_in_place(target_params)
        self._steps, *moments = (
            _flatten_in_place([state[name] for state in states]) for name in ("step", "exp_avg", "exp_avg_sq")
        )
        self._step_views = [state["step"] for state in states]
        self._step_versions = [*map(get_version, self._step_views)]
        for param in params:
            param.grad = torch.zeros_like(param)
        self._gradient = _flatten_in_place([param.grad for param in params])  # type: ignore[misc]
        coefficients, self._is_decoupled = weight_decay
        self._decay_coefficients = None
        if any(coefficients.get(param) for param in params):
            self._decay_coefficients = torch.cat(
                [torch.full_like(param, coefficients.get(param, 0)).ravel() for param in params]
            )
        chunk_size = 4 * -(-len(self._params) // (4 * _N_CHUNKS))  # aligned for vector loads
        self._chunks = [flat.split(chunk_size) for flat in (self._params, self._gradient, *moments)]

    def has_equal_steps(self) -> bool:
        """Return whether the step counts still agree. A user's own `optimizer.step()` skips unused parameters."""
        versions = [*map(get_version, self._step_views)]
        if versions != self._step_versions and len(self._steps.unique()) == 1:
            self._step_versions = versions
        return versions == self._step_versions

    def get_options(self) -> tuple[Any, ...]:
        """Return the optimizer's options that a captured `step` cannot follow."""
        group = self.group
        return *group["betas"], group["eps"], group["weight_decay"], group["decoupled_weight_decay"]

    def step(self, gradients: Any, lr: torch.Tensor, tau: float, flag: DivergenceFlag, network_index: int) -> None:
        """Take an Adam step unless `flag` is set, and Polyak-update the target.

        :param gradients: Tensors whose concatenation has the order of `params`.
        """
        torch.cat([gradient.ravel() for gradient in gradients], out=self._gradient)
        if self._decay_coefficients is not None and not self._is_decoupled:
            self._gradient.addcmul_(self._decay_coefficients, self._params)
        flag.check_norm(torch.linalg.vector_norm(self._gradient), MAX_ABS_WEIGHT**2, network_index)
        if self._decay_coefficients is not None and self._is_decoupled:
            self._params.addcmul_(self._decay_coefficients * self._params, lr * (flag.is_set - 1))
        params, gradients, exp_avgs, exp_avg_sqs = self._chunks
        fused_adam_step_(params, gradients, exp_avgs, exp_avg_sqs, self._steps.add_(1)[0], lr, flag.is_set, self.group)
        self._steps.sub_(flag.is_set)
        if tau > 0:
            self._target_params.lerp_(self._params, tau)
