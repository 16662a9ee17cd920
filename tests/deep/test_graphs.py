"""The GPU back ends against the CPU's: on a GPU if there is one, and with a fake CUDA graph on the CPU."""

import contextlib
import functools
import random

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from sb3_dpg import BatchNormDDPG, DivergenceError, LayerNormTD3
from sb3_dpg.buffers import device_storage
from sb3_dpg.deep import learner
from sb3_dpg.deep.backends import capture, selection
from sb3_dpg.deep.backends.cuda_graph import CudaGraphBackend, can_capture
from sb3_dpg.deep.backends.torch import TorchBackend
from tests.deep.test_update import CASES
from tests.helpers import (
    DEEP_CLASSES,
    ImageObsEnv,
    PointMassEnv,
    assert_finite,
    assert_same_weights,
    clone_state_dict,
    make_point_mass_vec_env,
    make_small_model,
    make_stop_callback,
)

parametrize_algorithms = pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)
pytestmark = pytest.mark.filterwarnings("ignore:.*no update")


class FakeCudaGraph(capture.DependencyTracker):
    """Repeats operations on their original memory without the Python between, in a random order that is legal."""

    def __init__(self, function, device):
        super().__init__()
        self.operations, self.rng, self.has_just_run = [], random.Random(0), True
        with self:
            function()

    def run_operation(self, operation, dependencies):
        self.operations.append((operation, dependencies, operation()))
        return self.operations[-1][-1]

    @torch.no_grad()
    def __call__(self):
        pending = {} if self.has_just_run else dict(enumerate(self.operations))
        self.has_just_run = False
        while pending:
            ready = [
                index for index, (_, dependencies, _) in pending.items() if pending.keys().isdisjoint(dependencies)
            ]
            operation, _, captured = pending.pop(self.rng.choice([ready[-1], self.rng.choice(ready)]))
            for destination, result in zip(tree_leaves(captured), tree_leaves(operation()), strict=True):
                if torch.is_tensor(destination) and destination.data_ptr() != result.data_ptr():
                    destination.data.copy_(result)


@pytest.fixture(
    params=["fake", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cuda eager", marks=pytest.mark.gpu)]
)
def mode(request, monkeypatch):
    """The implementation under test. `make_warmed_up_model(..., "cpu")` remains the reference."""
    select_backend = selection.select_backend

    def select_gpu_backend(policy):
        if not getattr(policy, "is_fake_gpu", False):
            return select_backend(policy)
        return CudaGraphBackend if can_capture(policy) else TorchBackend

    # Only some back ends draw a seed for torch, and all must sample the same batches here.
    monkeypatch.setattr(learner, "fork_torch_rng", lambda *_: contextlib.nullcontext())
    if request.param == "fake":
        monkeypatch.setattr(capture, "capture_graph", FakeCudaGraph)
        monkeypatch.setattr(selection, "select_backend", select_gpu_backend)
        monkeypatch.setattr(device_storage, "can_mirror", lambda storage, device: True)
    elif request.param == "cuda eager":
        monkeypatch.setattr(selection, "can_capture", lambda policy: False)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield request.param


def assert_close(model, reference):
    actual, expected = clone_state_dict(model), clone_state_dict(reference)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4, check_device=False)


def make_warmed_up_model(algorithm_class, mode, env=PointMassEnv, policy_kwargs=(), **kwargs):
    """A large epsilon keeps Adam from amplifying the rounding errors in gradients that are exactly zero."""
    policy_kwargs = dict(policy_kwargs, last_layer_bound=0.5)
    policy_kwargs["optimizer_kwargs"] = policy_kwargs.get("optimizer_kwargs", {}) | {"eps": 1e-3}
    kwargs = {"learning_rate": 2e-3, "qf_learning_rate": 3e-3, "learning_starts": 100} | kwargs
    device = "cuda" if "cuda" in mode else "cpu"
    model = make_small_model(algorithm_class, env(), device=device, policy_kwargs=policy_kwargs, **kwargs)
    model.policy.is_fake_gpu = mode == "fake"
    return model.learn(100)


PIXELS = {"env": ImageObsEnv, "policy": "CnnPolicy"}
ALL_CASES = CASES | {
    "shared convolutions": (LayerNormTD3, PIXELS, {}),
    "shared convolutions, running targets": (
        BatchNormDDPG,
        PIXELS | {"target_statistics": "running", "decoupled_weight_decay": False},
        {"share_features_extractor": True},
    ),
    "late action": (LayerNormTD3, {"recency": 2}, {"action_layer": 1}),
}


@pytest.mark.parametrize("case", ALL_CASES)
def test_updates_match_the_cpu(case, mode):
    algorithm_class, kwargs, policy_kwargs = ALL_CASES[case]
    reference, model = (
        make_warmed_up_model(algorithm_class, name, policy_kwargs=policy_kwargs, **kwargs) for name in ("cpu", mode)
    )
    for trained in (reference, model):
        trained.train(8, 19)
    assert type(model._get_backend(19)) is (TorchBackend if "eager" in mode or "in torch" in case else CudaGraphBackend)
    assert_close(model, reference)
    assert model.logger.name_to_value == pytest.approx(reference.logger.name_to_value, rel=1e-3, abs=1e-5)
    for name in ("actor", "critic"):
        actual, expected = (getattr(trained, name).optimizer.state_dict()["state"] for trained in (model, reference))
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-3, check_device=False)


def test_updates_with_frozen_batch_norm_match_the_cpu(mode):
    reference, model = (make_warmed_up_model(BatchNormDDPG, name) for name in ("cpu", mode))
    for trained in (reference, model):
        trained.train(4, 19)
        trained.policy.stats_buffer_size.fill_(10_000)  # as after a load without the buffer
        trained.train(4, 19)
        assert trained.critic.heads[0].input_norm.is_frozen
    assert_close(model, reference)


@pytest.mark.parametrize("mode", ["fake"], indirect=True)
@pytest.mark.parametrize("case", ["paper", "td3", "shared convolutions"])
def test_update_never_synchronizes_with_the_host(case, mode, monkeypatch):
    algorithm_class, kwargs, policy_kwargs = ALL_CASES[case]
    model = make_warmed_up_model(algorithm_class, mode, policy_kwargs=policy_kwargs, **kwargs)
    graphs = []

    def capture_without_host_access(function, device):
        with monkeypatch.context() as patch:
            for name in ("numpy", "tolist", "cpu"):  # these dispatch no operator on the CPU
                patch.setattr(torch.Tensor, name, None)
            graphs.append(FakeCudaGraph(function, device))
        return graphs[-1]

    monkeypatch.setattr(capture, "capture_graph", capture_without_host_access)
    model.train(6, 19)
    operators = {operation.func for graph in graphs for operation, _, _ in graph.operations}
    synchronizing_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert len(graphs) == model.policy_delay and torch.ops.aten.index_select.default in operators
    assert not [operator for operator in operators if synchronizing_tags & set(operator.tags)]


def run_user_pass(model):
    model.held_loss = model.critic(*[torch.ones(4, 2, device=model.device)] * 2)[0].sum()
    model.critic.optimizer.zero_grad()
    model.held_loss.backward(retain_graph=True)
    model.critic.optimizer.step()


def replace_buffer(model):
    model.replay_buffer = make_small_model(type(model), seed=1, learning_starts=50).learn(40).replay_buffer


EDITS = {
    "user's own pass": run_user_pass,
    "frozen layer": lambda model: model.critic.heads[0].blocks[0].requires_grad_(False),
    "frozen actor": lambda model: model.actor.requires_grad_(False),
    "hook": lambda model: model.critic.heads[0].register_forward_hook(lambda *args: args[-1] + model._n_updates),
    "new layer": lambda model: model.actor.heads[0].blocks[0].__setitem__(-1, torch.nn.Tanh()),
    "new activation in one critic": lambda model: model.critic.heads[-1].blocks[0].__setitem__(-1, torch.nn.Tanh()),
    "new weights": lambda model: model.set_parameters(make_small_model(type(model), seed=1).get_parameters()),
    "cleared optimizer": lambda model: model.critic.optimizer.state.clear(),
    "new hyperparameters": lambda model: vars(model).update(qf_learning_rate=0.02, tau=0.5, gamma=0.5),
    "new betas": lambda model: model.critic.optimizer.param_groups[0].update(betas=(0.5, 0.6)),
    "relabelled rewards": lambda model: model.replay_buffer.rewards.fill(-1),
    "new buffer": replace_buffer,
}


@parametrize_algorithms
@pytest.mark.parametrize("edit", EDITS)
def test_edits_between_updates_take_effect(algorithm_class, edit, mode):
    reference, model = (make_warmed_up_model(algorithm_class, name) for name in ("cpu", mode))
    for trained in (reference, model):
        trained.train(4, 19)
        trained.predict(np.ones(2))
        EDITS[edit](trained)
        trained.train(4, 19)
        trained.train(2, 11)
    assert_close(model, reference)
    np.testing.assert_allclose(model.predict(np.ones(2))[0], reference.predict(np.ones(2))[0], atol=1e-4)


@pytest.mark.parametrize("train_freq", [1, 3, 70])
@pytest.mark.parametrize(
    "kwargs",
    [
        {"env": functools.partial(make_point_mass_vec_env, 2)},
        {"optimize_memory_usage": True},
        PIXELS | {"learning_rate": 1e-4},
    ],
    ids=["two envs", "shared next observations", "pixels"],
)
def test_device_storage_follows_the_buffer(kwargs, train_freq, mode):
    """Saturating noise makes the actions, and so the transitions, independent of the policy's rounding and lag."""
    kwargs = kwargs | {"train_freq": train_freq, "gradient_steps": 3, "buffer_size": 60, "noise_std": 1e9}
    reference, model = (make_warmed_up_model(LayerNormTD3, name, **kwargs) for name in ("cpu", mode))
    for trained in (reference, model):
        trained.learn(4 * train_freq * trained.n_envs, reset_num_timesteps=False)
    assert model._n_updates == 12 and model._backend_cache.backend._device_storage is not None
    assert_close(model, reference)


@parametrize_algorithms
def test_pretraining_after_updates_matches_the_cpu(algorithm_class, mode):
    """The dataset is appended to a buffer that already has a copy on the device."""
    obs, actions, next_obs = np.random.default_rng(0).uniform(-1, 1, (3, 200, 2))
    dataset = {"observations": obs, "actions": actions, "next_observations": next_obs}
    dataset |= {"rewards": actions[:, 0], "terminals": np.zeros(200, bool)}
    reference, model = (make_warmed_up_model(algorithm_class, name) for name in ("cpu", mode))
    for trained in (reference, model):
        trained.train(2, trained.batch_size)
        trained.pretrain(dataset, 6)
    assert_close(model, reference)


@parametrize_algorithms
def test_overlapped_actions_resume_exactly(algorithm_class, mode, tmp_path):
    uninterrupted, resumed = (make_warmed_up_model(algorithm_class, mode) for _ in range(2))
    uninterrupted.learn(20, reset_num_timesteps=False)
    resumed.learn(20, make_stop_callback(107), reset_num_timesteps=False).save(tmp_path / "model")
    resumed.save_replay_buffer(tmp_path / "buffer")
    resumed = algorithm_class.load(tmp_path / "model", resumed.env, resumed.device, force_reset=False)
    resumed.policy.is_fake_gpu = mode == "fake"
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert_same_weights(resumed.learn(13, reset_num_timesteps=False), uninterrupted)


@parametrize_algorithms
@pytest.mark.parametrize(("name", "network"), [("qf_learning_rate", "critic"), ("learning_rate", "actor")])
@pytest.mark.parametrize("lr", [1e8, 1e300])
def test_divergence_names_the_network_and_keeps_weights_finite(algorithm_class, name, network, lr, mode):
    model = make_warmed_up_model(algorithm_class, mode, **{name: lr})
    with pytest.raises(DivergenceError, match=rf"{network}.*\b{name}"):
        model.learn(50, reset_num_timesteps=False)
    assert_finite(model)
