"""Optuna search that scores each trial over several seeds, disjoint from the seeds that suites report."""

import dataclasses
import hashlib
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import yaml
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER

from sb3_dpg.benchmark import records
from sb3_dpg.benchmark.executors import Executor, map_concurrently
from sb3_dpg.benchmark.fingerprints import compute_digest
from sb3_dpg.benchmark.metrics import get_metric
from sb3_dpg.benchmark.runs import Run
from sb3_dpg.serialization import archive
from sb3_dpg.zoo import search_spaces

FIRST_TUNING_SEED = 1000
_ENTRY_ATTRIBUTE = "entry"  # the trial's user attribute that stores its complete Zoo entry
_FINGERPRINT_ATTRIBUTE = "fingerprint"  # the study's user attribute; a format 1 study lacks it until it is resumed
# The class defaults that format 1 trials ran with but did not store, among those that a later release may change.
_FORMAT_1_DEFAULTS: dict[str, dict[str, Any]] = {
    "td3_ln": {"learning_starts": 2500, "averaging_window": 0},
    "ddpg_bn": {"learning_starts": 100},
    **{algo: {"preconditioned": False} for algo in ("copdac", "copdac_gq", "stochastic_ac")},
}


class TrialCrashedError(RuntimeError):
    """Error raised when a run of a trial crashes, which says nothing about its hyperparameters."""


def compute_score(record: records.Record) -> float:
    """Return the mean score over the last third of a run's evaluations, which penalises unstable learning."""
    metric = get_metric(record["env"])
    scores = metric.to_score(metric.extract_values(record))
    return float(np.mean(scores[len(scores) * 2 // 3 :]))


def _to_yaml_value(value: Any) -> Any:
    """Convert a sampled value to YAML data. A dict that contains classes becomes an expression for the Zoo's `eval`."""
    if isinstance(value, float):
        return float(f"{value:.4g}")
    if isinstance(value, dict) and any(isinstance(item, type) for item in value.values()):
        items = (
            f"{key}={f'nn.{item.__name__}' if isinstance(item, type) else repr(item)}" for key, item in value.items()
        )
        return f"dict({', '.join(items)})"
    return {key: _to_yaml_value(item) for key, item in value.items()} if isinstance(value, dict) else value


def _sample_overrides(run: Run, trial: optuna.Trial) -> dict[str, Any]:
    base_hyperparams = run.get_hyperparams()
    search_spaces.set_trial_context(trial, base_hyperparams)
    sampled = HYPERPARAMS_SAMPLER[run.algo](
        trial, 1, base_hyperparams.get("n_envs", 1), {"using_her_replay_buffer": False, "her_kwargs": {}}
    )
    if "action_noise" in sampled:  # the Zoo's samplers return the object, whereas an entry names its type
        del sampled["action_noise"]
        sampled |= {
            "noise_type": trial.params["noise_type"] or "normal",
            "noise_std": trial.params["noise_std"] * bool(trial.params["noise_type"]),
        }
    return {name: _to_yaml_value(value) for name, value in sampled.items()} | run.overrides


def _get_study_name(run: Run, n_seeds: int) -> str:
    """Return a name that includes a hash of the protocol, since trials are comparable only under the same one."""
    hyperparams = run.get_hyperparams()
    protocol = json.dumps(
        [
            hyperparams["n_timesteps"],
            hyperparams.get("policy"),
            run.overrides,
            run.evaluations,
            run.eval_episodes,
            n_seeds,
        ]
    )
    return f"{run.algo} {run.entry_name} {hashlib.sha256(protocol.encode()).hexdigest()[:8]}"


def _compute_study_digest(run: Run, executor: Executor) -> str:
    """Return the digest of the fingerprint of a fixed trial, which is independent of the searched entry values."""
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    trial = study.ask()
    trial_run = dataclasses.replace(run, overrides=_sample_overrides(run, trial))
    record = executor.train(records.build_run_spec(trial_run), dry_run=True)
    if record["error"]:
        raise TrialCrashedError(f"{run.label} on {run.env} crashed: {record['error']}")
    return compute_digest(record["fingerprint"])


def _open_study(
    run: Run, n_trials: int, n_seeds: int, storage_path: Path, executor: Executor
) -> tuple[optuna.Study, Run]:
    """Load or create the study whose trials are comparable with new trials of `run`.

    :return: The study, and `run` with any overrides that make new trials match the stored ones.
    """
    storage_path.parent.mkdir(parents=True, exist_ok=True)
    # The default lock is a symbolic link, which Windows lets only privileged users create.
    journal = JournalFileBackend(str(storage_path), JournalFileOpenLock(str(storage_path)))
    storage = optuna.storages.JournalStorage(journal)

    def create_or_load_study(name: str) -> optuna.Study:
        return optuna.create_study(
            study_name=name,
            storage=storage,
            sampler=optuna.samplers.TPESampler(n_startup_trials=min(12, n_trials // 2)),
            pruner=optuna.pruners.PercentilePruner(30, n_startup_trials=3),
            direction="maximize",
            load_if_exists=True,
        )

    format_1_name = _get_study_name(run, n_seeds)
    if format_1_name in optuna.get_all_study_names(storage):
        study, hyperparams = create_or_load_study(format_1_name), run.get_hyperparams()
        defaults = _FORMAT_1_DEFAULTS.get(run.algo, {})
        stored_entry = next((trial.user_attrs[_ENTRY_ATTRIBUTE] for trial in study.best_trials), hyperparams)
        pinned_values = {name: stored_entry.get(name, value) for name, value in defaults.items()}
        pinned_run = dataclasses.replace(run, overrides=pinned_values | run.overrides)
        digest = _compute_study_digest(pinned_run, executor)
        if study.user_attrs.get(_FINGERPRINT_ATTRIBUTE, digest) == digest:
            study.set_user_attr(_FINGERPRINT_ATTRIBUTE, digest)
            return study, pinned_run
    return create_or_load_study(f"{format_1_name} {_compute_study_digest(run, executor)}"), run


def tune_run(
    run: Run, n_trials: int, n_seeds: int, storage_path: Path, executor: Executor
) -> tuple[dict[str, Any], float]:
    """Create or resume the study of `run`, and add trials until it has `n_trials`.

    :param run: The agent and the env. Its `overrides` are fixed, and its seed is ignored.
    :param n_trials: Total number of complete or pruned trials, including those already stored.
    :param n_seeds: Number of seeds per trial.
    :param storage_path: The Optuna journal file.
    :param executor: The back end that trains; one trial runs per worker.
    :return: The best trial's complete Zoo entry, and its score.
    """
    if run.algo not in HYPERPARAMS_SAMPLER:
        raise ValueError(f"The Zoo has no search space for algo {run.algo!r}")
    study, run = _open_study(run, n_trials, n_seeds, storage_path, executor)

    def score_trial(trial: optuna.Trial) -> float:
        trial_run = dataclasses.replace(run, overrides=_sample_overrides(run, trial))
        trial.set_user_attr(_ENTRY_ATTRIBUTE, trial_run.get_hyperparams())
        scores = []
        for index in range(n_seeds):
            seeded_run = dataclasses.replace(trial_run, seed=FIRST_TUNING_SEED + index)
            record = executor.train(records.build_run_spec(seeded_run))
            if record["status"] == "crashed":
                raise TrialCrashedError(f"Trial {trial.number} of {run.label} on {run.env} crashed: {record['error']}")
            if record["status"] == "diverged":
                raise optuna.TrialPruned(record["error"])
            scores.append(compute_score(record))
            trial.report(float(np.mean(scores)), index)
            if index + 1 < n_seeds and trial.should_prune():
                raise optuna.TrialPruned
        return float(np.mean(scores))

    def run_trial(_: int) -> None:
        trial = study.ask()
        try:
            study.tell(trial, score_trial(trial))
        except optuna.TrialPruned:
            study.tell(trial, state=TrialState.PRUNED)
        except BaseException:
            study.tell(trial, state=TrialState.FAIL, skip_if_finished=True)
            raise

    # After Ctrl-C, `study.optimize` would wait for its running trials.
    n_finished_trials = len(study.get_trials(states=(TrialState.COMPLETE, TrialState.PRUNED)))
    list(map_concurrently(run_trial, range(n_finished_trials, n_trials), executor.n_workers, progress_unit="trial"))
    if not study.get_trials(states=(TrialState.COMPLETE,)):
        raise ValueError(f"Every trial of {run.label} on {run.env} diverged with --trials {n_trials}; increase it")
    entry = study.best_trial.user_attrs[_ENTRY_ATTRIBUTE]
    return entry | {name: value for name, value in run.overrides.items() if name not in entry}, study.best_value


def write_entry(path: Path, name: str, entry: dict[str, Any]) -> None:
    """Set the entry `name` of the Zoo YAML file at `path`, preserving its other entries and its header comment."""
    text = path.read_text() if path.exists() else ""
    entries = (yaml.safe_load(text) or {}) | {name: entry}
    header = "".join(itertools.takewhile(lambda line: line.startswith("#"), text.splitlines(keepends=True)))
    blocks = (
        yaml.safe_dump(
            {key: value},
            sort_keys=False,
            default_flow_style=None if any(isinstance(item, dict) for item in value.values()) else False,
        )
        for key, value in entries.items()
    )
    with archive.atomic_write(path) as file:
        file.write((header + "\n".join(blocks)).encode())
