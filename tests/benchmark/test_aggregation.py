import numpy as np
import pytest

from sb3_dpg.benchmark import aggregation
from tests.benchmark.helpers import make_record


@pytest.fixture
def results():
    return aggregation.aggregate_records(
        [
            make_record("a", 0, [2, 10]),
            make_record("a", 1, [4], "diverged"),
            make_record("a", 2, [-99], "crashed"),
            make_record("b", 0, [-10, 0]),
            make_record("b", 1, [0, 5]),
        ]
    )


def test_diverged_run_is_padded_with_worst_value(results):
    agent = results["Dummy-v0"].agents["a"]
    assert (agent.values.tolist(), agent.n_diverged) == ([[2, 10], [4, -10]], 1)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"a": 3.0, "b": np.inf}),
        ({"untrained": {"returns": [4]}}, {"a": 3.0, "b": np.inf}),
        ({"untrained": {"returns": [5]}}, {}),
        ({"settings": {"learning_starts": 9}}, {"a": 3.0, "b": np.inf}),
        ({"settings": {"learning_starts": 10}}, {}),
    ],
)
def test_threshold_counts_only_if_sustained_and_above_untrained_policy(fields, expected):
    records = [make_record("a", 0, [6, 4, 5, 7]), make_record("b", 0, [9, 9, 9, 4]) | fields]
    assert aggregation.compute_times_to_threshold(aggregation.aggregate_records(records)["Dummy-v0"], 5) == expected


def test_normalized_scores_and_probability_of_improvement(results):
    scores = aggregation.compute_normalized_scores(results)
    assert scores["b"].tolist() == [[0.5], [0.75]]
    assert aggregation.estimate_probabilities_of_improvement(scores, "b")["a"] == (0.5, 0, 1)


@pytest.mark.parametrize(
    ("agents", "expected"),
    [
        ({"copdac": None, "td3": None, "ddpg": None}, "td3"),
        ({"copdac": None, "reference": {"algo": "sac"}, "ddpg": None}, "reference"),
        ({"ddpg": {"algo": "ddpg_bn"}, "td3": None}, "td3"),
        ({"copdac": None, "td3_ln": None}, None),
    ],
)
def test_default_baseline_is_first_sb3_agent_of_suite(agents, expected):
    assert aggregation.select_baseline({"groups": [{"agents": agents}]}, sorted(agents)) == expected


def test_interquartile_mean():
    estimates = aggregation.estimate_interquartile_means({"c": np.array([[0, 0.2], [0.4, 1.0]])})
    assert estimates["c"].value == pytest.approx(0.3)


def test_bootstrap_interval_matches_normal_approximation():
    _, low, high = aggregation.bootstrap_mean(np.random.default_rng(0).normal(size=400))
    assert high - low == pytest.approx(2 * 1.96 / 20, rel=0.1)
