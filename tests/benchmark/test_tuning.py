import os
import shutil
import signal
import threading
from concurrent.futures import CancelledError
from pathlib import Path

import optuna
import pytest
import yaml

from sb3_dpg.benchmark import records, training, tuning
from sb3_dpg.benchmark.runs import Run
from sb3_dpg.online.algorithm import OnlineAlgorithm
from tests.benchmark.helpers import InProcessExecutor

# Written by release 0.2.3: two trials of `make_short_run("copdac")` with one seed.
FORMAT_1_JOURNAL = Path(__file__).parents[1] / "data/format1/studies.log"


def make_short_run(algo):
    return Run(algo, algo, "Pendulum-v1", 0, steps=200, evaluations=1, eval_episodes=1)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["copdac", "td3"])
def test_tuning_resumes_uses_tuning_seeds_and_writes_trainable_entry(algo, tmp_path):
    executor, run = InProcessExecutor(), make_short_run(algo)
    for n_trials in (2, 3):
        entry, _ = tuning.tune_run(run, n_trials, 2, tmp_path / "studies.log", executor)
    assert [spec["seed"] for spec in executor.specs] == [1000, 1001] * 3
    tuning.write_entry(tmp_path / "algo.yml", "Pendulum-v1", entry)
    stored_entry = yaml.safe_load((tmp_path / "algo.yml").read_text())["Pendulum-v1"]
    assert stored_entry == entry
    assert training.train_run(records.build_run_spec(run) | {"settings": stored_entry})["status"] == "finished"


def test_changed_class_default_starts_new_study(tmp_path, monkeypatch):
    def deny_symlink(*_):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(os, "symlink", deny_symlink)  # as on Windows
    path = Path(shutil.copy(FORMAT_1_JOURNAL, tmp_path))
    executor, run = InProcessExecutor(), make_short_run("copdac")
    tuning.tune_run(run, 1, 1, path, executor)
    assert executor.specs == []
    monkeypatch.setitem(OnlineAlgorithm.__init__.__kwdefaults__, "respect_bounds", False)
    for _ in range(2):
        tuning.tune_run(run, 1, 1, path, executor)
    assert len(executor.specs) == 1


def test_format_1_study_keeps_its_warmup(tmp_path):
    run, path = make_short_run("td3_ln"), tmp_path / "studies.log"
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(path)))
    study = optuna.create_study(study_name=tuning._get_study_name(run, 1), storage=storage, direction="maximize")
    stored_entry = {"policy": "MlpPolicy", "n_timesteps": 200, "learning_rate": 1e-4, "qf_learning_rate": 1e-3}
    study.add_trial(optuna.trial.create_trial(value=0.0, user_attrs={"entry": stored_entry}))
    executor = InProcessExecutor()
    entry, _ = tuning.tune_run(run, 2, 1, path, executor)
    assert entry == stored_entry | {"learning_starts": 2500, "averaging_window": 0}
    assert [spec["settings"]["learning_starts"] for spec in executor.specs] == [2500]


def test_keyboard_interrupt_does_not_wait_for_running_trials(tmp_path):
    started, closed, timed_out = threading.Barrier(2), threading.Event(), threading.Event()

    class BlockingExecutor(InProcessExecutor):
        n_workers = 2

        def train(self, spec, dry_run=False):
            if dry_run:
                return super().train(spec, dry_run)
            if started.wait(30) == 0:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            if not closed.wait(30):
                timed_out.set()
            raise CancelledError

    with pytest.raises(KeyboardInterrupt):
        tuning.tune_run(make_short_run("copdac"), 4, 1, tmp_path / "studies.log", BlockingExecutor())
    closed.set()
    assert not timed_out.is_set()


def test_format_1_study_resumes(tmp_path):
    path = Path(shutil.copy(FORMAT_1_JOURNAL, tmp_path))
    executor, run = InProcessExecutor(), make_short_run("copdac")
    entry, score = tuning.tune_run(run, 2, 1, path, executor)
    assert (executor.specs, entry["learning_rate"], score) == ([], 0.2518, -1576.17)
    assert training.train_run(records.build_run_spec(run) | {"settings": entry})["status"] == "finished"

    tuning.tune_run(run, 3, 1, path, executor)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(path)))
    old_trial, _, new_trial = optuna.load_study(study_name=None, storage=storage).trials
    assert len(executor.specs) == 1 and new_trial.distributions.keys() == old_trial.distributions.keys()
    for name, old in old_trial.distributions.items():
        new = new_trial.distributions[name]
        assert new == old or (new.log == old.log and new.low <= old.low and new.high >= old.high)
    assert new_trial.user_attrs.keys() == old_trial.user_attrs.keys()
    assert new_trial.user_attrs["sb3_dpg base"].items() >= old_trial.user_attrs["sb3_dpg base"].items()
