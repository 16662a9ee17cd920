import gymnasium as gym
import numpy as np

from benchmark import SUITE_DIRECTORIES
from benchmark.lillicrap2016 import PaperScores
from benchmark.planner import ReferenceReturns
from sb3_dpg.benchmark import aggregation, suites
from tests.benchmark.helpers import make_record

SUITE = suites.load_suite("lillicrap2016", SUITE_DIRECTORIES)


def make_scores(curves, references):
    records = [make_record(label, 0, returns, env=env_id) for (env_id, label), returns in curves.items()]
    return PaperScores(SUITE, aggregation.aggregate_records(records), references)


def test_every_row_but_one_has_its_own_env_with_runs():
    env_ids = [entry["env"] for entry in SUITE["table_1"].values() if entry["env"]]
    assert len(SUITE["table_1"]) == 27 and len(set(env_ids)) == 26
    runs = {(run.env, run.label) for run in suites.expand_suite(SUITE)}
    for env_id in env_ids:
        assert env_id in gym.registry and {(env_id, "ddpg_bn"), (env_id, "ddpg_bn, batch norm only")} <= runs
    assert set(env_ids) - SUITE["scored_as"].keys() == {"sb3_dpg/Racetrack-v0"}


def test_table_mean_excludes_raw_returns_and_rows_without_usable_references():
    returns = {"sb3_dpg/Cart-v0": -20, "Hopper-v5": 50, "sb3_dpg/Racetrack-v0": 900, "sb3_dpg/DmStacker-v0": 3}
    references = {
        "sb3_dpg/Cart-v0": ReferenceReturns(-100, 0, -60),
        "Hopper-v5": ReferenceReturns(0, 100),
        "sb3_dpg/DmStacker-v0": ReferenceReturns(0, 0.01, 0),
    }
    table = make_scores(
        {(env_id, "ddpg_bn"): [value] for env_id, value in returns.items()}, references
    ).render_table_1()
    assert "| cart | sb3_dpg/Cart-v0 | -100 | 0 | 0.40 | 0.80 / 0.80, n = 1 | 0.94 / 1.34 |" in table
    assert "| sb3_dpg/DmStacker-v0 | 0 | 0.01 | - |  | 1.16 / 1.51 |" in table
    assert "| sb3_dpg/Racetrack-v0 | - | - | - | 900.00 / 900.00, n = 1 |" in table
    assert table.endswith("n = 2 tasks: 0.65. The paper's is 0.81.")


def test_figure_2_plots_normalized_curves_in_the_papers_colours():
    curves = {
        ("Pendulum-v1", "ddpg_bn"): [-1200, -200],
        ("Pendulum-v1", "ddpg_bn, batch norm only"): [-1200, -1100],
        ("Pendulum-v1", "ddpg_bn, targets only"): [-1200, -400],
        ("sb3_dpg/PendulumPixels-v0", "ddpg_bn"): [-1200, -700],
    }
    axes = make_scores(curves, {"Pendulum-v1": ReferenceReturns(-1200, -200)}).build_figure_2().axes
    assert len(axes) == 10 and axes[1].get_title() == "Pendulum Swing-up"
    final_scores = {line.get_color(): np.round(line.get_ydata()[-1], 6) for line in axes[1].lines}
    assert final_scores == {"lightgrey": 0.1, "dimgrey": 0.8, "tab:green": 1, "tab:blue": 0.5}
