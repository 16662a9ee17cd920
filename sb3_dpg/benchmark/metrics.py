"""The metric reported for an env: the episode return, except where Silver et al. (2014) report another."""

from typing import NamedTuple

import numpy as np

from sb3_dpg.benchmark.records import Record


class Metric(NamedTuple):
    """A quantity read from a record's learning curve.

    :param name: Label in tables and plots.
    :param curve_key: Key in the record's `curve`.
    :param sign: Factor applied to the stored values.
    :param lower_is_better: Whether the metric is minimised.
    :param is_logarithmic: Whether values are compared and plotted on a log scale.
    """

    name: str
    curve_key: str = "returns"
    sign: int = 1
    lower_is_better: bool = False
    is_logarithmic: bool = False

    def extract_values(self, record: Record) -> np.ndarray:
        """Return the metric at each evaluation of `record`, shape (n_evaluations,)."""
        return self.sign * np.array(record["curve"][self.curve_key], float)

    def extract_untrained_values(self, record: Record) -> np.ndarray:
        """Return the metric at each evaluation before the first update. A record of format 1 may have none."""
        if "untrained" in record:
            return self.sign * np.array(record["untrained"][self.curve_key], float)
        n_evaluations = np.searchsorted(record["curve"]["steps"], record["settings"].get("learning_starts", 0), "right")
        return self.extract_values(record)[:n_evaluations]

    def to_score(self, values: np.ndarray) -> np.ndarray:
        """Map `values` elementwise to a scale on which higher is better."""
        scaled = np.log10(np.maximum(values, 1e-12)) if self.is_logarithmic else values
        return -scaled if self.lower_is_better else scaled


def get_metric(env_id: str) -> Metric:
    """Return the metric that is reported for `env_id`."""
    if env_id.startswith("sb3_dpg/Bandit"):
        return Metric("cost", sign=-1, lower_is_better=True, is_logarithmic=True)
    if env_id.startswith("sb3_dpg/OctopusArm"):
        return Metric("steps to target", curve_key="lengths", lower_is_better=True)
    return Metric("return")
