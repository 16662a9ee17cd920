"""The deep family against SB3, SBX and RLtools: steps of `learn` with equal widths, batches and update counts."""

import contextlib
import importlib
import importlib.util
import os
import sys
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch

from benchmark.speed.timing import Workload, make_call_workload, make_learn_workload, time_interleaved
from sb3_dpg import BatchNormDDPG, LayerNormTD3
from sb3_dpg.benchmark import markdown
from sb3_dpg.deep.cpu import config
from sb3_dpg.deep.cpu.gemm_intrinsics import DENSE_TILE_ROWS, DENSE_TILE_VECTORS, multiply_dense_tile
from sb3_dpg.deep.torch_layers import DdpgCNN
from sb3_dpg.jit.compilation import bind_kernel, kernel
from sb3_dpg.jit.simd import SIMD_WIDTH, allocate_aligned

ENV_ID, PIXEL_ENV_ID = "HalfCheetah-v5", "sb3_dpg/HalfCheetahPixels-v0"
BASELINE_NAMES = {BatchNormDDPG: "DDPG", LayerNormTD3: "TD3"}
CASES = [
    (LayerNormTD3, [256, 256], 128),
    (LayerNormTD3, [256, 256], 256),
    (BatchNormDDPG, [400, 300], 64),
    (LayerNormTD3, [64, 64], 100),
    (BatchNormDDPG, [400, 300], 256),
    (LayerNormTD3, [400, 300], 256),
    (BatchNormDDPG, [64, 64], 32),
    (LayerNormTD3, [128, 128, 128], 100),
    (LayerNormTD3, [512, 512], 512),
]
_COMPARISONS = ["SB3", "SBX", "RLtools", "one thread", "bfloat16"]


def build_model(
    algorithm_class: Any, env: Any = ENV_ID, policy: str = "MlpPolicy", net_arch: Any = (400, 300), **kwargs: Any
) -> Any:
    """Construct a seeded CPU model with a short warm-up and a small buffer; `kwargs` override those defaults."""
    policy_kwargs = {"net_arch": list(net_arch)} | kwargs.pop("policy_kwargs", {})
    return algorithm_class(
        policy,
        env,
        policy_kwargs=policy_kwargs,
        **{"learning_starts": 200, "buffer_size": 20_000, "seed": 0, "device": "cpu"} | kwargs,
    )


@kernel
def _multiply_in_cache(c: np.ndarray, a: np.ndarray, panel: np.ndarray, n_repetitions: int) -> None:
    for _ in range(n_repetitions):
        multiply_dense_tile((c, 0, 0), (a, 0, 0), (panel, 0, 0), len(c), DENSE_TILE_VECTORS, len(panel), False, True)


def _measure_peak_flops(effort: float) -> float:
    """Return one core's rate of fused multiply-adds, as floating-point operations per second, from the L1 cache."""
    width, depth = SIMD_WIDTH * DENSE_TILE_VECTORS, 192
    shapes = [(DENSE_TILE_ROWS, width), (DENSE_TILE_ROWS, depth), (depth, width)]
    workload = bind_kernel(_multiply_in_cache, *(allocate_aligned(*shape) for shape in shapes), example_args=(0,))
    return 2 * DENSE_TILE_ROWS * width * depth / time_interleaved({"peak": workload}, 0.05 * effort)["peak"]


def _count_flops(model: Any) -> float:
    """Return the operations in the matmuls of a mean update, as if no input were zero."""
    actor, critic = (
        sum(param.numel() for param in network.heads[0].parameters() if param.ndim == 2)
        for network in (model.actor, model.critic)
    )
    # A trained network makes three matmuls per layer, a target one, and dQ/da two.
    n_multiplications = actor + 4 * len(model.critic.heads) * critic + (3 * actor + 2 * critic) / model.policy_delay
    return 2 * model.batch_size * n_multiplications


def _make_rltools_workload(width: int, batch_size: int) -> Workload:
    sizes = {f"{name}_HIDDEN_DIM": width for name in ("ACTOR", "CRITIC")}
    sizes |= {f"{name}_BATCH_SIZE": batch_size for name in ("ACTOR", "CRITIC")}
    os.environ["RL_TOOLS_DISABLE_MKL"] = "1"  # its MKL conflicts with torch in one process, so it uses OpenBLAS
    with contextlib.redirect_stdout(sys.stderr):  # it compiles C++ for these sizes
        module = importlib.import_module("rltools").TD3(
            lambda: gym.make(ENV_ID),
            enable_evaluation=False,
            interface_name=f"sb3_dpg_{width}_{batch_size}",
            EPISODE_STEP_LIMIT=1000,
            N_WARMUP_STEPS=200,
            **sizes,
        )
    workload = make_call_workload(module.State(0).step)
    workload(202)
    return workload


def _limit_to_one_thread(workload: Workload) -> Workload:
    def run_workload(n_iterations: int) -> None:
        n_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        workload(n_iterations)
        torch.set_num_threads(n_threads)

    return run_workload


def _measure_row(
    algorithm_class: Any, net_arch: list[int], batch_size: int, peak_flops: float, effort: float
) -> list[Any]:
    def make_workload(model_class: Any, **kwargs: Any) -> Workload:
        return make_learn_workload(build_model(model_class, net_arch=net_arch, batch_size=batch_size, **kwargs))

    name, model = (
        BASELINE_NAMES[algorithm_class],
        build_model(algorithm_class, net_arch=net_arch, batch_size=batch_size),
    )
    workloads = {
        "sb3_dpg": make_learn_workload(model),
        "one thread": _limit_to_one_thread(make_workload(algorithm_class)),
        "SB3": make_workload(getattr(stable_baselines3, name)),
    }
    if importlib.util.find_spec("sbx"):
        workloads["SBX"] = make_workload(getattr(importlib.import_module("sbx"), name))
    if importlib.util.find_spec("rltools") and name == "TD3" and net_arch == net_arch[:1] * 2:
        workloads["RLtools"] = _make_rltools_workload(net_arch[0], batch_size)
    if config.has_bfloat16(torch.device("cpu")):
        workloads["bfloat16"] = make_workload(algorithm_class, bfloat16=True)
    times = time_interleaved(workloads, 0.5 * effort)
    return [
        f"{algorithm_class.__name__}, {'-'.join(map(str, net_arch))}, batch {batch_size}",
        1e6 * times["sb3_dpg"],
        *(f"{times[name] / times['sb3_dpg']:.2f}x" if name in times else "" for name in _COMPARISONS),
        f"{_count_flops(model) / times['sb3_dpg'] / (peak_flops * config.get_max_threads()):.0%}",
    ]


def _measure_pixels(effort: float) -> str:
    kwargs: dict[str, Any] = {"policy": "CnnPolicy", "net_arch": [200, 200], "batch_size": 16, "learning_starts": 20}
    envs = [gym.make(PIXEL_ENV_ID) for _ in range(2)]
    model = build_model(BatchNormDDPG, envs[0], **kwargs)
    sb3_model = build_model(
        stable_baselines3.DDPG, envs[1], policy_kwargs={"features_extractor_class": DdpgCNN}, **kwargs
    )
    times = time_interleaved(
        {
            "sb3_dpg": make_learn_workload(model),
            "SB3": make_learn_workload(sb3_model),
            "frame": make_call_workload(envs[0].get_wrapper_attr("_render_observation_frame")),
        },
        effort,
    )
    n_bytes = model.replay_buffer.observations.nbytes + sum(
        frame.nbytes for frame in model.replay_buffer.next_observations.boundary_observations.values()
    )
    memory_ratio = n_bytes / (
        sb3_model.replay_buffer.observations.nbytes + sb3_model.replay_buffer.next_observations.nbytes
    )
    return (
        f"Pixels, with the paper's network and batch size: {1e3 * times['sb3_dpg']:.1f} ms "
        f"per step against SB3's {1e3 * times['SB3']:.1f} "
        f"({times['SB3'] / times['sb3_dpg']:.2f}x), with {memory_ratio:.2f} of its replay memory. "
        f"Rendering a frame takes {1e3 * times['frame']:.2f} ms."
    )


def run_section(effort: float) -> list[str]:
    """Run the section `deep`, and return its Markdown blocks."""
    peak_flops = _measure_peak_flops(effort)
    rows = [_measure_row(*case, peak_flops, effort) for case in CASES]
    return [
        f"Whole steps of `learn` on {ENV_ID}, in float32, with each library's default threads on "
        f"{config.get_max_threads()} cores. A ratio is that column's time over sb3_dpg's. SB3, SBX and RLtools run "
        'their DDPG or TD3; "one thread" and "bfloat16" are sb3_dpg. "Of peak" is the update\'s matmul operations, '
        "skipped zeros included, per second of the whole step, over the cores' measured peak of "
        f"{peak_flops / 1e9:.0f} GFLOP/s each.",
        markdown.format_table(["Agent", "Microseconds", *_COMPARISONS, "Of peak"], rows),
        _measure_pixels(effort),
    ]
