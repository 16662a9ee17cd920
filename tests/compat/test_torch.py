"""The private torch behaviour that `compat.torch` relies on."""

import copy

import pytest
import torch
from torch import nn

from sb3_dpg.compat import torch as compat

aten = torch.ops.aten


def test_registries_are_live():
    module = nn.Sequential(nn.BatchNorm1d(2))
    registries, hooks = compat.get_member_registries(module), compat.get_module_hooks(module)
    module[0].running_mean, module[0].weight = replacements = torch.ones(2), nn.Parameter(torch.ones(2))
    member_ids = {id(member) for registry in registries for member in registry.values()}
    assert {id(module[0]), *map(id, replacements)} <= member_ids
    for name in ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"):
        getattr(module[0], f"register_{name}")(print)
    assert sum(map(len, hooks)) == 4


@pytest.mark.parametrize("name", ["register_hook", "register_post_accumulate_grad_hook"])
def test_tensor_hooks(name):
    param = nn.Parameter(torch.ones(1))
    assert not any(compat.get_tensor_hooks(param))
    getattr(param, name)(print)
    assert any(compat.get_tensor_hooks(param))


def test_optimizer_hooks_are_live():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    hooks = compat.get_optimizer_hooks(optimizer)
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(print)
    assert sum(map(len, hooks)) == 2


def test_version_counts_edits_through_the_tensor_but_not_through_its_base():
    base, tensor = torch.zeros(2), torch.zeros(())
    tensor.data = base[0]
    version = compat.get_version(tensor)
    base.add_(1)
    assert compat.get_version(tensor) == version
    tensor.add_(1)
    assert compat.get_version(tensor) > version


def test_foreach_operations():
    targets = [torch.zeros(2)]
    compat.foreach_copy_(targets, [torch.ones(2)])
    compat.foreach_lerp_(targets, [torch.full((2,), 5.0)], 0.25)
    assert targets[0].tolist() == [2, 2]


def test_has_cpu_bfloat16_returns_a_bool():
    assert compat.has_cpu_bfloat16() in (True, False)


@pytest.mark.parametrize(
    ("operator", "args", "kwargs", "expected"),
    [
        (aten.add.Tensor, "ab", {}, ""),
        (aten.add_.Tensor, "ab", {}, "a"),
        (aten.add.out, "ab", {"out": "c"}, "c"),
        (aten.native_batch_norm.default, "abcde", {}, "de"),
        (aten.cudnn_batch_norm.default, "abcde", {}, "de"),
    ],
)
def test_mutated_arguments(operator, args, kwargs, expected):
    assert compat.get_mutated_arguments(operator, tuple(args), kwargs) == tuple(expected)


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.AdamW])
def test_optimizers_match_torchs(optimizer_class):
    kwargs = {"lr": 0.1, "weight_decay": 0.5, "betas": (0.5, 0.7)}
    expected, gradient = nn.Parameter(torch.arange(3.0)), torch.tensor([1.0, -2.0, 0.5])
    constructed, fused = copy.deepcopy(expected), expected.detach().clone()
    optimizers = [
        optimizer_class([expected], **kwargs),
        compat.make_optimizer(optimizer_class, [constructed], **kwargs),
    ]
    moments, lr = [[torch.zeros(3)] for _ in range(2)], torch.tensor(0.1)
    for step in (1.0, 2.0):
        expected.grad = constructed.grad = step * gradient
        for optimizer in optimizers:
            optimizer.step()
        for skip in torch.tensor([1.0, 0.0]):
            group = optimizers[0].param_groups[0]
            compat.fused_adam_step_([fused], [step * gradient], *moments, torch.tensor(step), lr, skip, group)
    torch.testing.assert_close([constructed, fused], [expected, expected])
    torch.testing.assert_close(*(optimizer.state_dict() for optimizer in optimizers))
