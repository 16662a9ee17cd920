"""The `rl_zoo3` command and the start-up hook, with the package installed from a built wheel."""

import sys
from pathlib import Path

import optuna
import pytest

import sb3_dpg
from tests.wheel import wait_for_output

ZOO_SCRIPT = Path(sys.executable).with_name("rl_zoo3")
COPDAC_ON_PENDULUM = ["--algo", "copdac", "--env", "Pendulum-v1"]
pytestmark = pytest.mark.slow


def test_train_enjoy_and_plot(installation, tmp_path):
    def run_zoo(command, *arguments):
        return installation.run_python(ZOO_SCRIPT, command, *COPDAC_ON_PENDULUM, *arguments, cwd=tmp_path)

    train_output = run_zoo("train", "--seed", "1", "--eval-episodes", "1")
    assert "venv" in train_output.split("Loading hyperparameters from: ")[1].splitlines()[0]
    enjoy_output = run_zoo("enjoy", "-f", "logs", "--no-render", "-n", "4000")
    assert float(enjoy_output.split("Mean reward: ")[1].split()[0]) > -220
    run_zoo("plot_train", "-f", "logs")


def test_user_hyperparams_take_precedence_and_envs_are_registered(installation, tmp_path):
    (tmp_path / "user.yml").write_text(
        "sb3_dpg/PuddleWorld-v0: {policy: MlpPolicy, n_timesteps: 150, gamma: 0.5, tau: 0.5, normalize: true}"
    )
    arguments = ["--algo", "ddpg_bn", "--env", "sb3_dpg/PuddleWorld-v0", "--conf-file", "user.yml"]
    arguments += ["-params", "tau:0.25", "qf_learning_rate:'lin_1e-3'", "--save-replay-buffer"]
    installation.run_python("-m", "rl_zoo3.train", *arguments, cwd=tmp_path)
    model = sb3_dpg.BatchNormDDPG.load(next(tmp_path.rglob("*-v0.zip")))
    assert (model.gamma, model.tau, model.num_timesteps) == (0.5, 0.25, 150)
    assert model.qf_learning_rate(0.25) == 2.5e-4
    assert model.critic.optimizer.param_groups[0]["lr"] == 0
    model.load_replay_buffer(next(tmp_path.rglob("replay_buffer.pkl")))
    assert model.replay_buffer.size() == 150


def test_two_processes_share_study_and_trial_0_trains(installation, tmp_path):
    (tmp_path / "diverging_trial.py").write_text(
        "import gymnasium, sb3_dpg\n"
        "from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER as samplers\n"
        "original = samplers['copdac']\n"
        "samplers['copdac'] = lambda trial, *args: original(trial, *args) | "
        "({'vf_learning_rate': 1e3} if trial.number == 1 else {})\n"
    )
    train_command = [ZOO_SCRIPT, "train", *COPDAC_ON_PENDULUM, "-n", "2000"]
    train_command += ["--storage", "studies.log", "--study-name", "study"]
    tune_command = [*train_command, "-optimize", "--n-trials", "3", "--n-evaluations", "1", "--no-optim-plots"]
    tune_command += ["--gym-packages", "diverging_trial", "--pruner", "none"]
    processes = [installation.start_python(*tune_command, cwd=tmp_path, PYTHONPATH=str(tmp_path)) for _ in range(2)]
    for process in processes:
        wait_for_output(process)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "studies.log")))
    trials = optuna.load_study(study_name="study", storage=storage).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE", "PRUNED", *["COMPLETE"] * 4]
    installation.run_python(*train_command, "--trial-id", "0", cwd=tmp_path)
    model = sb3_dpg.COPDAC.load(next(tmp_path.rglob("Pendulum-v1.zip")))
    assert model.noise_std == trials[0].params["noise_std"]
    assert model.policy.actor_features.n_active == trials[0].params["n_tilings"]


def test_broken_import_affects_only_sb3_dpg_algorithms(installation, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    (tmp_path / "script.py").write_text(
        "import sys, pytest\n"
        "from rl_zoo3 import ALGOS\n"
        "from rl_zoo3.train import train\n"
        "sys.argv[1:] = '--env Pendulum-v1 -n 10 --algo td3'.split()\n"
        "train()\n"
        "sys.argv[-1] = 'copdac'\n"
        "for function in (train, ALGOS['td3_ln'], ALGOS['td3_ln'].load):\n"
        "    with pytest.raises(ImportError, match='sb3_dpg.*Numba needs an older NumPy'):\n"
        "        function()\n"
    )
    installation.run_python("script.py", cwd=tmp_path)
    assert (tmp_path / "logs/td3/Pendulum-v1_1/Pendulum-v1.zip").is_file()


def test_hook_is_lazy(installation):
    script = (
        "import sys; print('sb3_dpg_hook' in sys.modules, {'sb3_dpg', 'numpy', 'importlib.abc'} & set(sys.modules))"
    )
    assert installation.run_python("-c", script) == "True set()\n"


def test_hook_can_be_disabled(installation):
    script = (
        "import rl_zoo3; print('copdac' in rl_zoo3.ALGOS); "
        "import sb3_dpg; sb3_dpg.register(); print('copdac' in rl_zoo3.ALGOS)"
    )
    assert installation.run_python("-c", script, SB3_DPG_NO_HOOK="1").split()[-2:] == ["False", "True"]
