"""Every block and command of the tutorial runs, with fewer steps, trials and seeds."""

import re
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import rl_zoo3.train

import sb3_dpg
from sb3_dpg import cli
from sb3_dpg.benchmark import executors
from tests.benchmark.helpers import InProcessExecutor

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"
REDUCTIONS = {
    r"\b3_000\b": "10",  # gradient steps
    r"\b5_000\b": "10",  # steps after pretraining
    r"\b\d+_000\b": "110",  # other step counts, which must exceed learning_starts
    r"(n_trials=|--n-trials |--seeds |n_eval_episodes=)\d+": r"\g<1>1",
    r"range\(3\)": "range(1)",
}


@pytest.mark.slow
def test_tutorial_runs(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(executors, "LocalExecutor", lambda *_: InProcessExecutor())
    request.addfinalizer(lambda: (sys.modules.pop("tank_env", None), gym.registry.pop("Tank-v0", None)))
    sb3_dpg.register()
    text, namespace = PAGE.read_text(), {"__name__": "tutorial"}
    for pattern, replacement in REDUCTIONS.items():
        text = re.sub(pattern, replacement, text)
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if code.startswith("# tank_env.py"):
            Path("tank_env.py").write_text(code)
        elif language == "python":
            exec(code, namespace)
        elif code.startswith("sb3-dpg "):
            assert cli.main([*shlex.split(code)[1:], "--evaluations", "1", "--eval-episodes", "1"]) == 0
        else:
            monkeypatch.setattr(sys, "argv", shlex.split(code.removeprefix("python -m ")))
            rl_zoo3.train.train()
    assert len(namespace["study"].best_params) == 2 and Path("tank.onnx").exists()
    assert len([*tmp_path.glob("logs/td3_ln/report_Tank-v0*.csv")]) == 1
    assert len([*tmp_path.glob("logs/benchmark/*/Tank-v0/*/seed0.json")]) == 2
