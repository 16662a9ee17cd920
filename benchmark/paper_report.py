"""The report content that is specific to the paper suites."""

from pathlib import Path

from benchmark import bandit_noise, planner, theorems
from benchmark.lillicrap2016 import PaperScores
from sb3_dpg.benchmark.aggregation import AgentResults, EnvResults
from sb3_dpg.benchmark.report import Report
from sb3_dpg.benchmark.suites import Suite

_OCTOPUS_ARM = "sb3_dpg/OctopusArm-v0"


class PaperReport(Report):
    """A report with the suite keys `scored_as`, `table_1`, `noise_sweep` and `theorems`."""

    def __init__(self, directory: Path, suite: Suite | None = None) -> None:
        super().__init__(directory, suite)
        self.reference_returns = planner.read_reference_returns(directory, self.suite)

    def get_extra_columns(self, env_id: str, agent: AgentResults) -> dict[str, float]:
        """Return the mean and the best final score, normalised from the random policy (0) to the planner (1)."""
        if not self.reference_returns:
            return {}
        reference = self.reference_returns.get(env_id, planner.ReferenceReturns())
        scores = reference.normalize(agent.final_values)
        return {"Score, mean": float(scores.mean()), "Score, best": float(scores.max())}

    def render_extra_notes(self, results: dict[str, EnvResults]) -> list[str]:
        """Plot the bandits' noise sweep, or report how often random and constant actions hit the octopus's target."""
        if points := [point for point in bandit_noise.read_points(self.directory) if point["env"] in results]:
            bandit_noise.plot_sweep(points, self.directory / "noise-sweep.png")
            return [bandit_noise.METHOD, "![Cost against the noise](noise-sweep.png)"]
        if _OCTOPUS_ARM not in results:
            return []
        n_random_hits, n_constant_hits = (
            sum(
                planner.run_random_episode(_OCTOPUS_ARM, seed, is_constant).terminated
                for seed in range(planner.N_RANDOM_EPISODES)
            )
            for is_constant in (False, True)
        )
        return [
            f"In {planner.N_RANDOM_EPISODES} episodes each, random actions hit the target {n_random_hits} times, "
            f"and constant ones {n_constant_hits}."
        ]

    def render_extra_sections(self) -> list[str]:
        """Return Figure 2 and Table 1 if the suite sets `table_1`, or the theorems if it sets `theorems`."""
        if "table_1" in self.suite:
            scores = PaperScores(self.suite, self.results, self.reference_returns)
            return ["## Figure 2", scores.render_figure_2(self.directory), "## Table 1", scores.render_table_1()]
        if not self.suite.get("theorems"):
            return []
        theorems.plot_theorems(self.directory / "theorems.png")
        return [
            "## The theorems",
            "On a linear-quadratic problem with a closed-form solution.",
            "![The theorems](theorems.png)",
        ]
