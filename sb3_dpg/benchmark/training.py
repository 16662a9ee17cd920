"""Training of one run through the Zoo's `ExperimentManager`."""

import argparse
import contextlib
import datetime
import io
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import threadpoolctl
import torch
import yaml
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback, EveryNTimesteps
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_dpg.benchmark.fingerprints import Fingerprint, compute_fingerprint
from sb3_dpg.benchmark.metadata import get_run_metadata
from sb3_dpg.benchmark.records import Record, RunSpec
from sb3_dpg.benchmark.runs import import_gym_packages
from sb3_dpg.benchmark.sbx import get_distributions, register_sbx_algorithm
from sb3_dpg.common.errors import DivergenceError
from sb3_dpg.jit.compilation import get_compile_seconds

EVAL_SEED_OFFSET = 1_000_000


def _get_cpu_seconds() -> float:
    """Return the process's CPU time without kernel compilation, which happens once per installation."""
    return time.process_time() - get_compile_seconds()


def _check_finite_parameters(model: BaseAlgorithm) -> None:
    """Raise a DivergenceError for a NaN or infinite parameter, with which SB3's algorithms may keep training."""
    for name, parameter in model.policy.named_parameters():
        if not parameter.isfinite().all():
            raise DivergenceError(f"The parameter {name} is not finite at step {model.num_timesteps}")


def _append_result(curve: dict[str, list[float]], callback: EvalCallback) -> None:
    """Append the mean return and length of the episodes that `callback` has just run."""
    if not math.isfinite(callback.last_mean_reward):
        raise DivergenceError(f"The mean evaluation return is not finite, got {callback.last_mean_reward}")
    # `last_mean_reward` comes from returns that `Monitor` has rounded to six decimals.
    mean_return, mean_length = (
        statistics.fmean(callback.eval_env.env_method(name)[0][-callback.n_eval_episodes :])
        for name in ("get_episode_rewards", "get_episode_lengths")
    )
    curve["returns"].append(float(f"{mean_return:.6g}"))
    curve["lengths"].append(round(mean_length, 1))


class CurveRecorder:
    """A learning curve: evaluation results against env steps and against CPU time, evaluation time excluded."""

    def __init__(self) -> None:
        self.curve: dict[str, list[float]] = {"steps": [], "cpu_seconds": [], "returns": [], "lengths": []}
        self.untrained: dict[str, list[float]] = {"returns": [], "lengths": []}
        """The result of one episode before the first update."""
        self._training_seconds = 0.0
        self._resume_time = _get_cpu_seconds()

    def make_callbacks(
        self, eval_env: VecEnv, eval_seed: int, eval_freq: int, n_envs: int, n_eval_episodes: int
    ) -> list[BaseCallback]:
        """Start the timer, and return the callbacks to pass to `learn`.

        They are all built-in SB3 classes, since a custom callback would disable the compiled rollout.

        :param eval_env: The env to evaluate on.
        :param eval_seed: The seed of `eval_env`.
        :param eval_freq: Number of vectorized steps between evaluations.
        :param n_envs: Number of training envs.
        :param n_eval_episodes: Number of episodes per evaluation.
        """

        def make_evaluation(on_result: Any, frequency: int, n_episodes: int) -> tuple[EveryNTimesteps, EvalCallback]:
            return EveryNTimesteps(frequency * n_envs, ConvertCallback(self._pause_timer)), EvalCallback(
                eval_env, None, ConvertCallback(on_result), n_eval_episodes=n_episodes, eval_freq=frequency, verbose=0
            )

        self._eval_seed = eval_seed
        eval_env.seed(eval_seed)
        pause, self._eval_callback = make_evaluation(self._record_evaluation, eval_freq, n_eval_episodes)
        first_pause, self._first_callback = make_evaluation(self._record_untrained, sys.maxsize, 1)
        first_pause.last_time_trigger, self._first_callback.n_calls = -first_pause.n_steps, -1  # due at the first step
        self._resume_time = _get_cpu_seconds()
        return [first_pause, self._first_callback, pause, self._eval_callback]

    def _pause_timer(self, *_: Any) -> bool:
        self._training_seconds += _get_cpu_seconds() - self._resume_time
        return True

    def _record_untrained(self, *_: Any) -> bool:
        _append_result(self.untrained, self._first_callback)
        self._first_callback.eval_env.seed(self._eval_seed)
        self._resume_time = _get_cpu_seconds()
        return True

    def _record_evaluation(self, *_: Any) -> bool:
        callback = self._eval_callback
        _check_finite_parameters(callback.model)
        _append_result(self.curve, callback)
        self.curve["steps"].append(callback.num_timesteps)
        self.curve["cpu_seconds"].append(round(self._training_seconds, 4))
        self._resume_time = _get_cpu_seconds()
        return True


def build_record(
    spec: RunSpec, recorder: CurveRecorder, error: BaseException | None, fingerprint: Fingerprint | None = None
) -> Record:
    """Return the record of a run that ended with `error`, or that finished if `error` is None.

    :param fingerprint: None if the run crashed before its model was built.
    """
    result_fields = {
        "status": "finished" if error is None else "diverged" if isinstance(error, DivergenceError) else "crashed",
        "error": None if error is None else f"{type(error).__name__}: {error}",
        "curve": recorder.curve,
        "untrained": recorder.untrained,
        "fingerprint": fingerprint,
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds"),
    }
    return spec | result_fields | get_run_metadata(*get_distributions(spec["algo"]))


def train_run(spec: RunSpec, gym_packages: Sequence[str] = (), dry_run: bool = False) -> Record:
    """Train one run on one CPU thread.

    :param spec: The result of `records.build_run_spec`.
    :param gym_packages: Modules to import first, to register envs.
    :param dry_run: Stop before training. The record has the fingerprint and an empty curve.
    :return: The run's record. An exception is stored in it, not raised.
    """
    recorder, fingerprint = CurveRecorder(), None
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as log_directory,
        threadpoolctl.threadpool_limits(1),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        try:
            import_gym_packages(gym_packages)
            register_sbx_algorithm(spec["algo"])
            manager = _create_manager(spec, Path(log_directory))
            model, _ = manager.setup_experiment()  # type: ignore[misc]
            with contextlib.closing(model.get_env()):  # type: ignore[type-var]
                fingerprint = compute_fingerprint(model, spec["env"], manager.env_kwargs)
                if not dry_run:
                    _train_model(model, manager, spec, recorder)
        except (Exception, SystemExit) as error:
            return build_record(spec, recorder, error, fingerprint)
    return build_record(spec, recorder, None, fingerprint)


def _create_manager(spec: RunSpec, log_directory: Path) -> ExperimentManager:
    config_path = log_directory / "hyperparams.yml"
    config_path.write_text(yaml.safe_dump({spec["env"]: spec["settings"]}))
    set_random_seed(spec["seed"])
    return ExperimentManager(
        argparse.Namespace(),
        spec["algo"],
        spec["env"],
        str(log_directory),
        eval_freq=0,
        eval_env_kwargs=spec["settings"].get("env_kwargs"),  # the Zoo applies an entry's to the training env only
        seed=spec["seed"],
        verbose=0,
        device="cpu",
        config=str(config_path),
    )


def _train_model(model: BaseAlgorithm, manager: ExperimentManager, spec: RunSpec, recorder: CurveRecorder) -> None:
    with contextlib.closing(manager.create_envs(1, eval_env=True)) as eval_env:
        eval_seed = spec["seed"] + EVAL_SEED_OFFSET
        eval_freq = max(manager.n_timesteps // spec["evaluations"] // model.n_envs, 1)
        callbacks = recorder.make_callbacks(eval_env, eval_seed, eval_freq, model.n_envs, spec["eval_episodes"])
        try:
            model.learn(manager.n_timesteps, manager.callbacks + callbacks)
        except DivergenceError:
            raise
        except Exception as error:
            # Other libraries have no divergence error: the env or torch.distributions raises on their NaN outputs.
            _check_finite_parameters(model)
            if isinstance(error, ValueError) and "found invalid values" in str(error):
                raise DivergenceError(f"The policy's output is not finite at step {model.num_timesteps}") from error
            raise
