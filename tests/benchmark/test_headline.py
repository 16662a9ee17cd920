import pytest

from benchmark import headline
from tests.benchmark.helpers import make_record


@pytest.mark.parametrize(("sac_cpu", "expected_speedup"), [("", "1.5"), ("other", "2.0")])
def test_best_peer_sets_the_return_and_fastest_peer_on_same_machine_the_time(sac_cpu, expected_speedup):
    records = [
        make_record("td3_ln, class defaults", 0, [1, 8, 9, 9]) | {"algo": "td3_ln"},
        make_record("sac", 0, [1, 1, 8, 8]) | {"hardware": {"cpu": sac_cpu, "blas": []}},
        make_record("td3", 0, [9, 1, 1, 8]),
        make_record("ddpg", 0, [9, 9, 9, 7]),
    ]
    table = headline.render_table(records)
    assert "| 8 (sac) |" in table and "seconds to that return | 2 |" in table
    assert f"fastest peer | {expected_speedup} |" in table
