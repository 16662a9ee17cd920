"""Effects that would slow down a long run: memory leaks and denormal numbers."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
import torch

from tests.helpers import DEEP_CLASSES, PointMassEnv, make_small_model, parametrize_algorithms


@pytest.mark.slow
@parametrize_algorithms
def test_learn_does_not_leak_memory(algorithm_class, monkeypatch):
    monkeypatch.setattr("sb3_dpg.buffers.storage._MAX_RECENT_POSITIONS", 16)  # so that it is full after the first call
    env = PointMassEnv(length=200, termination_bound=np.inf, reward_scale=0)
    model = make_small_model(algorithm_class, env).learn(100)
    tracemalloc.start()
    block_counts = []
    for n_steps in (500, 1000):
        model.learn(n_steps, reset_num_timesteps=False)
        env.actions.clear()
        gc.collect()
        sys._clear_type_cache()  # it references a varying number of attribute names
        block_counts.append(len(tracemalloc.take_snapshot().traces))
    tracemalloc.stop()
    assert block_counts[1] - block_counts[0] < 200


@pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)
@pytest.mark.parametrize("amsgrad", [False, True], ids=["kernels", "torch"])
def test_adam_moments_of_dead_relus_are_flushed_to_zero(algorithm_class, amsgrad):
    optimizer_kwargs = {"betas": (0.3, 0.3), "amsgrad": amsgrad}
    model = make_small_model(algorithm_class, policy_kwargs={"optimizer_kwargs": optimizer_kwargs}).learn(15)
    model.critic_l2 = 0.0  # the L2 penalty would keep the gradients non-zero
    model.learn(1, reset_num_timesteps=False)
    model.critic.q_networks[0].blocks[0][1].bias.data[:4] = -1000
    model.train(200, 8)
    moments = torch.cat(
        [state[name].ravel() for state in model.critic.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    )
    assert (moments == 0).any() and not ((moments != 0) & (moments.abs() < 1.1e-38)).any()
    assert sys.float_info.min / 2 > 0  # the caller's floating-point mode is restored
