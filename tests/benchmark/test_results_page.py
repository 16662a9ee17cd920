from benchmark import results_page
from sb3_dpg.benchmark import records
from sb3_dpg.benchmark.runs import Run
from tests.benchmark.helpers import make_record


def render_sections(names, root):
    return results_page.render_page(
        "".join(f"<!-- generated: {name} -->\nstale\n<!-- end -->\n" for name in names), root
    )


def test_pairwise_comparisons(tmp_path):
    curves = {
        ("mujoco", "td3"): [1, 6],
        ("mujoco", "td3_ln"): [7, 2, 9, 9],
        ("lillicrap2016", "ddpg_bn"): [0, 1],
        ("lillicrap2016", "ddpg_bn, targets only"): [0, 5],
    }
    for (suite_name, label), returns in curves.items():
        for seed in range(3):
            path = tmp_path / suite_name / "Dummy-v0" / label / f"seed{seed}.json"
            records.write_record(path, make_record(label, seed, returns))
    page = render_sections(["against_sb3", "batch_norm"], tmp_path)
    assert "| 2 (2 to 2), n = 3 | 6 (6 to 6), n = 3 | worse |" in page
    assert "clearly helps on 0 and clearly hurts on 1" in page and "stale" not in page


def test_table_1_and_published_comparisons(tmp_path):
    curves = {
        ("mujoco", "Hopper-v5", "td3_ln"): [[9000, 2400], [9000, 2460]],
        ("mujoco", "Hopper-v5", "td3_ln, class defaults"): [[9000, 2000]],
        ("fidelity", "Hopper-v5", "ddpg_bn"): [[10, 2], [0, 6]],
        ("lillicrap2016", "Pendulum-v1", "ddpg_bn"): [[-700], [-200]],
        ("lillicrap2016", "sb3_dpg/PendulumPixels-v0", "ddpg_bn"): [[-1300]],
    }
    for (suite_name, env_id, label), returns_by_seed in curves.items():
        for seed, returns in enumerate(returns_by_seed):
            path = records.get_record_path(tmp_path / suite_name, Run(label, label.split(",")[0], env_id, seed))
            records.write_record(path, make_record(label, seed, returns, env=env_id))
    (tmp_path / "lillicrap2016" / "references.json").write_text('{"Pendulum-v1": [-1200.0, -200.0, -1100.0]}')
    page = render_sections(["against_published", "fidelity", "table_1"], tmp_path)
    assert "| td3_ln | Hopper-v5 | 2430 (2400 to 2460), n = 2 | 2410: beaten | 2469: missed |" in page
    assert "class defaults | Hopper-v5 | 2000, n = 1 | 2410: missed |" in page
    assert "| Hopper-v5 | 20 | 2; 6 | 5 | 2020 |" in page
    assert "| Pendulum-v1 | -1200 | -200 | 0.10 | 0.75 / 1.00, n = 2 | 0.95 / 1.02 | -0.10 / -0.10, n = 1 |" in page
