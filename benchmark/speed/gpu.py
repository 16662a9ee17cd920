"""The deep family on a GPU, compared with SB3 and SBX on the same GPU, and with itself on the CPU."""

import importlib
import importlib.util
import os
from typing import Any, NamedTuple

import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env

from benchmark.speed.deep import BASELINE_NAMES, ENV_ID, PIXEL_ENV_ID, build_model
from benchmark.speed.timing import limit_cores, make_call_workload, make_learn_workload, time_interleaved
from sb3_dpg import BatchNormDDPG, LayerNormTD3
from sb3_dpg.benchmark import markdown
from sb3_dpg.deep.torch_layers import DdpgCNN


class Case(NamedTuple):
    algorithm_class: Any
    net_arch: list[int]
    batch_size: int
    variant: str = ""
    """One of "pixels", "16 envs" (with 16 updates per vector step), "TF32" and "RMSprop" (which runs eagerly)."""


CASES = [
    Case(LayerNormTD3, [256, 256], 256),
    Case(LayerNormTD3, [256, 256], 256, "16 envs"),
    Case(LayerNormTD3, [256, 256], 256, "RMSprop"),
    Case(LayerNormTD3, [1024, 1024], 1024),
    Case(LayerNormTD3, [1024, 1024], 1024, "TF32"),
    Case(LayerNormTD3, [256, 256], 128),
    Case(LayerNormTD3, [64, 64], 32),
    Case(BatchNormDDPG, [400, 300], 64),
    Case(BatchNormDDPG, [200, 200], 16, "pixels"),
    Case(LayerNormTD3, [256, 256], 128, "pixels"),
]


def _build_case_model(algorithm_class: Any, case: Case, device: str) -> Any:
    n_envs, has_pixels, policy_kwargs = 16 if case.variant == "16 envs" else 1, case.variant == "pixels", {}
    if has_pixels:
        policy_kwargs = {
            "features_extractor_class": DdpgCNN,
            "share_features_extractor": case.algorithm_class is LayerNormTD3,
        }
    if case.variant == "RMSprop":
        policy_kwargs = {"optimizer_class": torch.optim.RMSprop}
    return build_model(
        algorithm_class,
        make_vec_env(PIXEL_ENV_ID if has_pixels else ENV_ID, n_envs, env_kwargs={"render_mode": None}),
        "CnnPolicy" if has_pixels else "MlpPolicy",
        case.net_arch,
        batch_size=case.batch_size,
        gradient_steps=n_envs,
        policy_kwargs=policy_kwargs,
        device=device,
    )


def _measure_row(case: Case, effort: float) -> list[Any]:
    baseline_name = BASELINE_NAMES[case.algorithm_class]
    models = {
        "sb3_dpg": _build_case_model(case.algorithm_class, case, "cuda"),
        "SB3": _build_case_model(getattr(stable_baselines3, baseline_name), case, "cuda"),
    }
    if importlib.util.find_spec("sbx") and case.variant in ("", "16 envs", "TF32"):
        models["SBX"] = _build_case_model(getattr(importlib.import_module("sbx"), baseline_name), case, "auto")
    torch.set_float32_matmul_precision("high" if case.variant == "TF32" else "highest")
    workloads = {name: make_learn_workload(model) for name, model in models.items()}
    env = _build_case_model(case.algorithm_class, case, "cpu").get_env()
    actions = env.action_space.sample()[None].repeat(env.num_envs, 0)
    env.reset()
    times = time_interleaved(workloads | {"env": make_call_workload(lambda: env.step(actions))}, 0.3 * effort)
    # Apart from the others, since idle BLAS and OpenMP threads spin for a while.
    times |= time_interleaved(
        {"CPU": make_learn_workload(_build_case_model(case.algorithm_class, case, "cpu"))}, 0.1 * effort
    )
    torch.set_float32_matmul_precision("highest")
    label = f"{case.algorithm_class.__name__}, {'-'.join(map(str, case.net_arch))}, batch {case.batch_size}"
    return [
        f"{label}, {case.variant}" if case.variant else label,
        *(1e6 * times.get(name, float("nan")) / env.num_envs for name in ("sb3_dpg", "SB3", "SBX", "CPU", "env")),
        *(f"{times[name] / times['sb3_dpg']:.2f}x" if name in times else "" for name in ("SB3", "SBX", "CPU")),
    ]


def run_section(effort: float) -> list[str]:
    """Run the section `gpu`, and return its Markdown blocks."""
    if not torch.cuda.is_available():
        raise ValueError("section 'gpu' requires a CUDA GPU, but torch.cuda.is_available() is False")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the GPU's memory
    n_cores = os.cpu_count() or 1
    with limit_cores(n_cores):
        rows = [_measure_row(case, effort) for case in CASES]
    header = ["Agent", "sb3_dpg", "SB3", "SBX", "sb3_dpg on the CPU", "Env alone", "vs SB3", "vs SBX", "vs the CPU"]
    return [
        f"Microseconds per env step and update on {ENV_ID}, on an {markdown.escape(torch.cuda.get_device_name())} "
        f"with torch {torch.__version__} and {n_cores} cores. SB3 and SBX run their DDPG or TD3. "
        "Each library has its default precision: float32 matmuls in torch, except in the TF32 row, and TF32 in JAX. "
        "Steps from pixels include rendering. An update with RMSprop cannot be captured, and runs eagerly.",
        markdown.format_table(header, rows),
    ]
