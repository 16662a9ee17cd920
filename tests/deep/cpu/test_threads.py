"""Training gives the same weights on any number of threads."""

import numpy as np
import pytest
import torch
from torch import nn

from sb3_dpg import BatchNormDDPG, DivergenceError, LayerNormTD3
from sb3_dpg.deep.cpu import config, stream
from sb3_dpg.jit import contention, task_graph
from tests.helpers import ImageObsEnv, assert_same_weights, clone_state_dict, make_small_model

CASES = {
    "td3": (LayerNormTD3, 100, {"net_arch": [70, 131]}),
    "td3, by feature": (LayerNormTD3, 37, {"net_arch": [131, 70], "n_critics": 3, "activation_fn": nn.ELU}),
    "td3, torch optimizer": (LayerNormTD3, 100, {"net_arch": [70, 70], "optimizer_class": torch.optim.RMSprop}),
    "ddpg": (BatchNormDDPG, 50, {"net_arch": [131, 170]}),
    "ddpg, Tanh": (BatchNormDDPG, 100, {"net_arch": [70, 50], "activation_fn": nn.Tanh}),
    "ddpg, SiLU twins": (BatchNormDDPG, 33, {"net_arch": [70, 50], "activation_fn": nn.SiLU, "n_critics": 2}),
}


@pytest.fixture
def set_threads(monkeypatch):
    """Return a function that makes the pool, and not torch, use exactly that many threads on the smallest nodes."""
    monkeypatch.setattr(task_graph, "MIN_TASK_COST", 1)
    monkeypatch.setattr(contention, "_MAX_LOST_FRACTION", 2)
    monkeypatch.setattr(stream, "get_max_threads", lambda: 99)
    monkeypatch.setattr("sb3_dpg.deep.backends.hybrid._MIN_OPS_PER_THREAD", 1)
    monkeypatch.setattr(config.THREAD_POOL, "_monitor", contention.ContentionMonitor())
    yield lambda n_threads: monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    config.THREAD_POOL.stop_workers()


@pytest.mark.parametrize("case", CASES)
def test_weights_do_not_depend_on_thread_count(case, set_threads):
    (algorithm_class, batch_size, policy_kwargs), models = CASES[case], []
    for n_threads in (1, 2, 5):
        set_threads(n_threads)
        models.append(make_small_model(algorithm_class, batch_size=batch_size, policy_kwargs=policy_kwargs).learn(14))
        assert_same_weights(models[0], models[-1])
    assert len(config.THREAD_POOL._workers) >= 3


@pytest.mark.parametrize("algorithm_class", [BatchNormDDPG, LayerNormTD3])
def test_pixel_weights_do_not_depend_on_thread_count(algorithm_class, set_threads):
    models = []
    for n_threads in (1, 3):
        set_threads(n_threads)
        models.append(make_small_model(algorithm_class, ImageObsEnv(), "CnnPolicy", batch_size=35).learn(13))
    assert_same_weights(*models)


def test_divergence_leaves_the_same_finite_weights_on_any_thread_count(set_threads):
    models = []
    for n_threads in (1, 2):
        set_threads(n_threads)
        models.append(make_small_model(LayerNormTD3, learning_rate=1e12, policy_kwargs={"net_arch": [40, 40]}))
        with pytest.raises(DivergenceError, match="critic"):
            models[-1].learn(20)
    assert_same_weights(*models)
    assert all(np.isfinite(tensor.numpy()).all() for tensor in clone_state_dict(models[1]).values())


@pytest.mark.parametrize(("n_torch_threads", "n_cpus", "expected"), [(8, 3, 3), (2, 16, 2)])
def test_max_threads_obey_torch_and_the_available_cpus(n_torch_threads, n_cpus, expected, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_torch_threads)
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(n_cpus)), raising=False)
    assert config.get_max_threads() == expected
