"""Table 1 and Figure 2 of Lillicrap et al. 2016, from the results of the suite of that name."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmark.planner import ReferenceReturns
from sb3_dpg.benchmark import markdown, plots
from sb3_dpg.benchmark.aggregation import AgentResults, EnvResults, bootstrap_mean
from sb3_dpg.benchmark.suites import Suite

_AGENT_LABELS = {
    "lowd": "ddpg_bn",
    "pix": "ddpg_bn",
    "cntrl": "ddpg_bn, batch norm only",
    "no_batch_norm": "ddpg_bn, targets only",
}
_TABLE_VARIANTS = ("lowd", "pix", "cntrl")
_CURVE_STYLES = {
    "cntrl": {"color": "lightgrey", "label": "batch norm"},
    "no_batch_norm": {"color": "dimgrey", "label": "target networks"},
    "lowd": {"color": "tab:green", "label": "both"},
    "pix": {"color": "tab:blue", "label": "from pixels"},
}
_PANEL_TITLES = {
    "cart": "Cart",
    "pendulum": "Pendulum Swing-up",
    "cartpole": "Cartpole Swing-up",
    "fixedReacher": "Fixed Reacher",
    "hopper": "Monoped Balancing",
    "gripper": "Gripper",
    "blockworld1": "Blockworld",
    "canada2d": "Puck Shooting",
    "cheetah": "Cheetah",
    "movingGripper": "Moving Gripper",
}


class PaperScores:
    """The results of a suite with the key `table_1`, by the paper's task names and normalized as in the paper.

    :param results: The results by env id.
    :param references: The reference returns by env id.
    """

    def __init__(self, suite: Suite, results: dict[str, EnvResults], references: dict[str, ReferenceReturns]) -> None:
        self._tasks, self._scored_as = suite["table_1"], suite["scored_as"]
        self._results, self._references = results, references

    def get_scores(self, task: str, variant: str) -> AgentResults | None:
        """Return a variant's runs with normalized values, or None without runs or usable references.

        An env that is not in the suite's `scored_as` keeps its raw returns.
        """
        env_id, label = self._tasks[task]["env"], _AGENT_LABELS[variant]
        run_env_id = next(iter(self._scored_as.get(env_id, ())), None) if variant == "pix" else env_id
        if run_env_id not in self._results or (agent := self._results[run_env_id].agents.get(label)) is None:
            return None
        if env_id not in self._scored_as:
            return agent
        scores = self._references.get(env_id, ReferenceReturns()).normalize(agent.values)
        return agent._replace(values=scores) if np.isfinite(scores).all() else None

    def _format_scores(self, task: str, variant: str) -> str:
        if (agent := self.get_scores(task, variant)) is None:
            return ""
        scores = agent.final_values
        return f"{scores.mean():.2f} / {scores.max():.2f}" + (f", n = {len(scores)}" if len(scores) < 3 else "")

    def render_table_1(self) -> str:
        """Return the Markdown table, and the mean `lowd` score over the normalized rows that have runs."""
        rows, lowd_means = [], []
        for task, entry in self._tasks.items():
            reference = self._references.get(entry["env"], ReferenceReturns())
            zero_action_score = reference.normalize(np.array(reference.zero_action))
            row = [task, entry["env"] or "none", reference.random, reference.planner]
            row.append(f"{zero_action_score:.2f}" if np.isfinite(zero_action_score) else "-")
            for variant in _TABLE_VARIANTS:
                row += [self._format_scores(task, variant), "{:.2f} / {:.2f}".format(*entry[variant])]
            rows.append(row)
            if entry["env"] in self._scored_as and (agent := self.get_scores(task, "lowd")):
                lowd_means.append((agent.final_values.mean(), entry["lowd"][0]))
        header = ["Task", "Env", "Random", "Planner", "Do-nothing score"]
        table = markdown.format_table(header + [name for key in _TABLE_VARIANTS for name in (key, "Paper")], rows)
        if not lowd_means:
            return table
        mean, paper_mean = np.mean(lowd_means, axis=0)
        return f"{table}\n\nMean lowd score, n = {len(lowd_means)} tasks: {mean:.2f}. The paper's is {paper_mean:.2f}."

    def build_figure_2(self) -> Figure:
        """Return the mean normalized curves with 95% confidence intervals, in the paper's panels and colours."""
        figure = Figure((15, 6), layout="constrained")
        for ax, (task, title) in zip(figure.subplots(2, 5).flat, _PANEL_TITLES.items(), strict=True):
            for variant, style in _CURVE_STYLES.items():
                if agent := self.get_scores(task, variant):
                    mean, low, high = bootstrap_mean(agent.values)
                    ax.plot(agent.steps / 1e6, mean, **style)
                    ax.fill_between(agent.steps / 1e6, low, high, color=style["color"], alpha=0.2, linewidth=0)
            if not ax.lines:
                message = "no scores" if self._tasks[task]["env"] else "no equivalent env"
                ax.text(0.5, 0.5, message, ha="center", transform=ax.transAxes)
            ax.set(title=title, yticks=(0, 1))
            ax.grid(axis="y", alpha=0.25)
            ax.spines[["top", "right"]].set_visible(False)
        figure.supylabel("Normalized Reward")
        figure.axes[7].set_xlabel("Million Steps")
        return figure

    def render_figure_2(self, directory: Path) -> str:
        """Write Figure 2 to `directory`, and return its Markdown link."""
        plots.save_figure(self.build_figure_2(), directory / "figure-2.png")
        return "![Figure 2](figure-2.png)"
