"""The measurements in `docs/pretraining.md`. Each yields one line of text per run, with every class's defaults."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from benchmark.pretraining.plants import QuadrupleTank, Reactor, Servo
from benchmark.pretraining.rollouts import Controller, collect_dataset, compute_mean_return
from sb3_dpg import COPDAC, DivergenceError
from sb3_dpg.deep.algorithm import DeepAlgorithm
from sb3_dpg.online.pretraining import TRANSITIONS_PER_STEP

_HALF_TRAINED_RETURNS = {"Hopper-v5": 1265, "HalfCheetah-v5": 2108}
"""Half of what COPDAC's defaults reach in 1M steps."""
_MAX_BEHAVIOR_TIMESTEPS = {"Hopper-v5": 400_000, "HalfCheetah-v5": 100_000}


def _make_controller(model: Any) -> Controller:
    return lambda observation: model.predict(observation, deterministic=True)[0]


def measure_plants(algorithm_class: Any, seeds: Sequence[int]) -> Iterator[str]:
    """Yield the cost over the PID controller's after pretraining, and then at every 500 of 10,000 online steps."""
    for plant_class in (Reactor, QuadrupleTank, Servo):
        plant = plant_class()
        pid_return = compute_mean_return(plant, plant.compute_pid_action, 10)
        for seed in seeds:
            dataset = collect_dataset(plant, plant.compute_pid_action, 6000, 0.05, seed)
            model, ratios = algorithm_class("MlpPolicy", plant_class(), seed=seed, device="cpu"), []
            label = f"{plant_class.__name__} seed {seed}, PID cost {-pid_return:.1f}"
            try:
                model.pretrain(dataset, 5000)
                for n_timesteps in [0] + [500] * 20:
                    model.learn(n_timesteps, reset_num_timesteps=False)
                    ratios.append(compute_mean_return(plant, _make_controller(model), 10) / pid_return)
            except DivergenceError as error:
                yield f"{label}: {error}"
                continue
            summary = f"pretrained {ratios[0]:.2f}, worst {max(ratios):.2f}, final {ratios[-1]:.2f}"
            yield f"{label}: {summary}; {' '.join(f'{ratio:.2f}' for ratio in ratios)}"


@functools.cache
def _train_behavior_policy(env_id: str) -> COPDAC:
    """Return the first model whose last ten training episodes reach the threshold. A stalled seed is abandoned."""
    for seed in range(20):
        model = COPDAC("MlpPolicy", env_id, seed=seed, stats_window_size=10)
        while model.num_timesteps < _MAX_BEHAVIOR_TIMESTEPS[env_id]:
            model.learn(10_000, reset_num_timesteps=False)
            if np.mean([info["r"] for info in model.ep_info_buffer or ()]) >= _HALF_TRAINED_RETURNS[env_id]:
                return model
    raise RuntimeError(f"No seed reached a return of {_HALF_TRAINED_RETURNS[env_id]} on {env_id}")


@functools.cache
def _collect_locomotion_dataset(env_id: str, seed: int) -> dict[str, Any]:
    return collect_dataset(gym.make(env_id), _make_controller(_train_behavior_policy(env_id)), 100_000, 0.2, seed)


def measure_locomotion(algorithm_class: Any, seeds: Sequence[int]) -> Iterator[str]:
    """Yield the return after 20,000 gradient steps on 100,000 transitions from a half-trained policy."""
    for env_id in _HALF_TRAINED_RETURNS:
        behavior_model, env = _train_behavior_policy(env_id), gym.make(env_id)
        behavior_return = compute_mean_return(env, _make_controller(behavior_model), 10)
        yield f"{env_id}: the behavior policy returns {behavior_return:.0f} after {behavior_model.num_timesteps} steps"
        for seed in seeds:
            dataset = _collect_locomotion_dataset(env_id, seed)
            model = algorithm_class("MlpPolicy", env_id, seed=seed, device="cpu").pretrain(dataset, 20_000)
            ends = np.flatnonzero(dataset["terminals"] | dataset["timeouts"])
            dataset_return = dataset["rewards"][: ends[-1] + 1].sum() / len(ends)
            pretrained_return = compute_mean_return(env, _make_controller(model), 10)
            yield f"{env_id} seed {seed}: dataset {dataset_return:.0f}, pretrained {pretrained_return:.0f}"


def _measure_cpu_seconds(function: Callable[..., Any], *args: Any) -> float:
    start_time = time.process_time()
    function(*args)
    return time.process_time() - start_time


def measure_speed(algorithm_class: Any, seeds: Sequence[int]) -> Iterator[str]:
    """Yield the least CPU time per update over one round per seed, and the time to load 1M transitions."""
    env_id, is_deep = "sb3_dpg/Pendulum-v0", issubclass(algorithm_class, DeepAlgorithm)
    dataset = collect_dataset(gym.make(env_id), lambda _: np.zeros(1), 6000, 0.5, 0)
    offline, online = (algorithm_class("MlpPolicy", env_id, seed=0, device="cpu") for _ in range(2))
    online.pretrain(dataset, 0)
    n_updates = 400 if is_deep else 400 * TRANSITIONS_PER_STEP

    def train_online() -> None:
        if not is_deep:
            online.learn(n_updates)  # the compiled env adds under a microsecond
        for _ in range(n_updates * is_deep):
            online.train(1, online.batch_size)

    rounds = [
        (_measure_cpu_seconds(offline.pretrain, dataset, 400), _measure_cpu_seconds(train_online))
        for _ in range(len(seeds) + 1)
    ]
    offline_us, online_us = 1e6 * np.min(rounds[1:], axis=0) / n_updates  # the first round compiles
    yield f"an update takes {offline_us:.0f} us in pretraining and {online_us:.0f} us online"

    rng, model = np.random.default_rng(0), algorithm_class("MlpPolicy", "HalfCheetah-v5", device="cpu")
    observations, flags = rng.random((1_000_001, 17)), np.arange(1_000_000) % 1000 == 999
    dataset = {"observations": observations[:-1], "next_observations": observations[1:], "timeouts": flags}
    dataset |= {"actions": rng.random((1_000_000, 6)), "rewards": rng.random(1_000_000), "terminals": 0 * flags}
    yield f"1M transitions and one gradient step take {_measure_cpu_seconds(model.pretrain, dataset, 1):.1f} s"
