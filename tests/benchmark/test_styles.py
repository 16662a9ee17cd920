from sb3_dpg.benchmark import aggregation, plots
from sb3_dpg.benchmark.styles import assign_styles
from sb3_dpg.zoo.catalog import ALGORITHMS
from tests.benchmark.helpers import make_record


def make_records(*labels):
    return [make_record(label, 0, [1, 2]) | {"algo": label.partition(",")[0]} for label in labels]


def make_styles(*labels):
    return assign_styles(make_records(*labels), labels)


def test_algorithm_keeps_its_color_in_any_company():
    names = [name for name in (*ALGORITHMS, "td3", "ddpg", "sac", "ppo", "tqc", "crossq") if not name.endswith("_b")]
    styles = make_styles(*names)
    assert len({style["color"] for style in styles.values()}) == len(names)
    assert make_styles("td3_ln", "sac") == {name: styles[name] for name in ("td3_ln", "sac")}


def test_peers_are_marked_and_variants_differ():
    styles = make_styles("copdac", "copdac, natural", "td3")
    assert [style["label"] for style in styles.values()] == ["copdac", "copdac, natural", "td3 (peer)"]
    assert [style["linestyle"] for style in styles.values()] == ["-", ":", "--"]
    assert styles["copdac"]["color"] == styles["copdac, natural"]["color"]
    assert len({style["color"] for style in make_styles("copdac", "copdac, natural").values()}) == 2


def test_published_value_of_another_algorithm_has_its_own_name(monkeypatch):
    figures, records = [], make_records("copdac", "td3_ln")
    monkeypatch.setattr(plots, "save_figure", lambda figure, path: figures.append(figure))
    results, published = aggregation.aggregate_records(records), {"Dummy-v0": {"copdac": 5, "MR.Q": 7}}
    plots.plot_learning_curves(results, make_styles("copdac", "td3_ln"), published, None, against_time=False)
    (ax,) = figures[0].axes
    assert [(text.get_text(), text.xy[1]) for text in ax.texts] == [("MR.Q, published", 7)]
    (star,) = [line for line in ax.lines if line.get_label() == "copdac, published"]
    assert star.get_xydata().tolist() == [[20, 5]]
