"""A Markdown report with plots, generated from records alone."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sb3_dpg.benchmark import aggregation, markdown, plots, records, staleness, styles
from sb3_dpg.benchmark.aggregation import AgentResults, EnvResults
from sb3_dpg.benchmark.suites import Suite

ADHOC_SUITE_NAME = "adhoc"
"""The output subdirectory of a comparison given by --algos and --envs."""

_METHOD = (
    "Values are for the deterministic policy, as means over runs with 95% bootstrap confidence intervals. "
    "A diverged run is assigned the worst value observed on its env. "
    "Intervals from fewer than five runs are too narrow. "
    "Times are CPU seconds of training, excluding evaluation."
)
_THRESHOLD_METHOD = (
    "Seconds until the mean curve reaches a threshold and stays there. The threshold is the suite's, or else the "
    "baseline's final value. It is trivial if an untrained policy reaches it."
)


def describe_machine(record: records.Record) -> str:
    """Return the CPU name and the BLAS architecture, which shows the generation that a VM's CPU name often omits."""
    hardware = record["hardware"]
    return hardware["cpu"] + "".join(f" ({name} BLAS kernels)" for name in hardware["blas"][-1:])


def _join_unique(values: Iterable[str]) -> str:
    *leading, last = sorted(set(values))
    return f"{', '.join(leading)} and {last}" if leading else last


class Report:
    """The report on one suite. A subclass can add content through the three `extra` methods.

    :param directory: The directory that contains the records, and receives README.md and the plots.
    :param suite: The suite's optional keys `title`, `about`, `baseline`, `levels`, `published` and `figures`.
    """

    def __init__(self, directory: Path, suite: Suite | None = None) -> None:
        self.directory, self.suite = directory, suite or {}
        all_records = records.read_records(directory)
        if not all_records:
            raise ValueError(f"{directory} contains no records")
        self.crashed_records = [record for record in all_records if record["status"] == "crashed"]
        self.records, self.stale_records = staleness.split_stale_records(all_records)
        self.results = aggregation.aggregate_records(self.records)
        self.published: dict[str, dict[str, float]] = self.suite.get("published", {})

    def write(self) -> Path:
        """Write README.md and the plots, and return the path of README.md."""
        name = self.directory.resolve().name
        blocks = [
            f"# {markdown.escape(self.suite.get('title', 'Comparison' if name == ADHOC_SUITE_NAME else name))}",
            markdown.escape(self.suite.get("about", "")),
            _METHOD,
            *self._render_metadata(),
            *self._render_omitted_runs(),
        ]
        for title, env_ids in self._group_envs().items():
            blocks += self._render_section(title, {env_id: self.results[env_id] for env_id in env_ids})
        blocks += [*self._render_hyperparams(), *self.render_extra_sections()]
        return markdown.write_page(self.directory / "README.md", markdown.join_blocks(blocks))

    def get_extra_columns(self, env_id: str, agent: AgentResults) -> dict[str, float]:
        """Return additional cells, by header, for one row of the table of final values."""
        return {}

    def render_extra_notes(self, results: dict[str, EnvResults]) -> list[str]:
        """Return additional paragraphs for the section that shows `results`."""
        return []

    def render_extra_sections(self) -> list[str]:
        """Return additional Markdown blocks for the end of the report."""
        return []

    def _group_envs(self) -> dict[str, list[str]]:
        """Return the env ids by section title: the suite's `figures`, then "Results" for the remainder."""
        sections = {
            title: [env_id for env_id in env_ids if env_id in self.results]
            for title, env_ids in self.suite.get("figures", {}).items()
        }
        grouped_ids = {env_id for env_ids in sections.values() for env_id in env_ids}
        sections["Results"] = [env_id for env_id in self.results if env_id not in grouped_ids]
        return {title: env_ids for title, env_ids in sections.items() if env_ids}

    def _render_omitted_runs(self) -> list[str]:
        """Return the tables of the crashed runs and of the stale records, with the seeds of each message."""
        crashes = [(record, record["error"]) for record in self.crashed_records]
        sections = [
            ("Errors", "These runs crashed. A crash is not a result, and counts in no statistic.", crashes),
            ("Stale records", "These are omitted, since later runs differ from them.", self.stale_records),
        ]
        blocks = []
        for title, description, entries in sections:
            seeds = defaultdict(list)
            for record, message in entries:
                seeds[record["env"], record["label"], message].append(record["seed"])
            rows = [
                [env_id, label, ", ".join(map(str, sorted(values))), message]
                for (env_id, label, message), values in seeds.items()
            ]
            if rows:
                blocks += [f"## {title}", description, markdown.format_table(["Env", "Agent", "Seeds", "Cause"], rows)]
        return blocks

    def _render_metadata(self) -> list[str]:
        if not self.records:
            return []
        versions = ", ".join(
            f"{package} {_join_unique(record['versions'][package] for record in self.records)}"
            for package in ("sb3_dpg", "stable-baselines3")
        )
        machines = sorted({describe_machine(record) for record in self.records})
        summary = markdown.escape(f"Measured with {versions}, one thread per run, on {_join_unique(machines)}.")
        n_unchecked = sum(not record.get("fingerprint") for record in self.records)
        if 0 < n_unchecked < len(self.records):
            summary += (
                f" {n_unchecked} of the records are older, and store neither class defaults nor the env's source."
            )
        if len(machines) == 1:
            return [summary]
        run_counts = Counter((record["label"], describe_machine(record)) for record in self.records)
        labels = sorted({label for label, _ in run_counts})
        rows = [[label, *(run_counts[label, machine] for machine in machines)] for label in labels]
        return [
            f"{summary} Times from different machines are not directly comparable. Runs per machine:",
            markdown.format_table(["Agent", *machines], rows),
        ]

    def _render_section(self, title: str, results: dict[str, EnvResults]) -> list[str]:
        stem = records.escape_path_component(title).lower().replace(" ", "-")
        blocks = [f"## {markdown.escape(title)}"]
        labels = {label for env_results in results.values() for label in env_results.agents}
        paper_labels = labels & {name for env_id in results for name in self.published.get(env_id, ())}
        if title in self.suite.get("figures", ()) and paper_labels:
            blocks += ["The paper's agents:", self._plot(results, paper_labels, f"{stem}-paper.png", "steps")]
            blocks += ["All agents:"]
        blocks += [self._plot(results, labels, f"{stem}-{x_axis}.png", x_axis) for x_axis in ("steps", "time")]
        return [
            *blocks,
            self._render_final_table(results),
            _THRESHOLD_METHOD,
            self._render_time_table(results),
            *self.render_extra_notes(results),
            *self._render_aggregate_scores(results, self.directory / f"{stem}-scores.png"),
        ]

    def _plot(self, results: dict[str, EnvResults], labels: set[str], file_name: str, x_axis: str) -> str:
        """Write the learning curves of the agents in `labels`, and return the image's Markdown link."""
        selected = {
            env_id: EnvResults(metric, {label: agent for label, agent in agents.items() if label in labels})
            for env_id, (metric, agents) in results.items()
            if labels & agents.keys()
        }
        agent_styles, path = styles.assign_styles(self.records, labels), self.directory / file_name
        plots.plot_learning_curves(selected, agent_styles, self.published, path, against_time=x_axis == "time")
        return f"![Learning curves against {x_axis}]({file_name})"

    def _render_final_table(self, results: dict[str, EnvResults]) -> str:
        rows = []
        has_published_values = any(env_id in self.published for env_id in results)
        for env_id, (metric, agents) in results.items():
            for label, agent in agents.items():
                final_values = agent.final_values
                estimate = aggregation.bootstrap_mean(final_values)
                row = {
                    "Env": env_id,
                    "Agent": label,
                    "Steps": f"{agent.steps[-1]:,}",
                    "Runs": len(final_values),
                    "Diverged": agent.n_diverged,
                    "Metric": metric.name,
                    "Final": markdown.format_interval(*estimate) if len(final_values) > 1 else float(estimate[0]),
                    "Worst run": float(final_values[metric.to_score(final_values).argmin()]),
                    "Seconds": float(agent.seconds[-1]),
                }
                if has_published_values:
                    row["Peak of the mean"] = agent.compute_peak(metric)
                    row["Published"] = self._format_published(env_id, label)
                rows.append(row | self.get_extra_columns(env_id, agent))
        return markdown.format_table(list(rows[0]), [list(row.values()) for row in rows])

    def _format_published(self, env_id: str, label: str) -> str:
        """Return the value for the agent `label`, or in the env's first row those of names that are no agents."""
        values, agents = self.published.get(env_id, {}), self.results[env_id].agents
        if label in values:
            return markdown.format_number(values[label])
        other_names = [name for name in values if name not in agents and label == next(iter(agents))]
        return "; ".join(f"{name}: {markdown.format_number(values[name])}" for name in other_names)

    def _render_time_table(self, results: dict[str, EnvResults]) -> str:
        labels = sorted({label for env_results in results.values() for label in env_results.agents})
        rows = []
        for env_id, env_results in results.items():
            threshold = aggregation.get_threshold(self.suite, env_id, env_results)
            cells: dict[str, object] = dict.fromkeys(labels, "") | dict.fromkeys(env_results.agents, "trivial")
            for label, seconds in aggregation.compute_times_to_threshold(env_results, threshold).items():
                cells[label] = seconds if np.isfinite(seconds) else "never"
            rows.append([env_id, threshold, *cells.values()])
        return markdown.format_table(["Env", "Threshold", *labels], rows)

    def _render_aggregate_scores(self, results: dict[str, EnvResults], plot_path: Path) -> list[str]:
        final_scores = aggregation.compute_normalized_scores(results)
        if len(final_scores) < 2 or not all(np.isfinite(scores).all() for scores in final_scores.values()):
            return []
        labels = list(final_scores)
        baseline = aggregation.select_baseline(self.suite, labels) or labels[0]
        truncated = {env_id: env_results.truncate_to_equal_steps(labels) for env_id, env_results in results.items()}
        scores_by_suffix = {"": final_scores}
        if any(
            len(agent.steps) < len(results[env_id].agents[label].steps)
            for env_id, env_results in truncated.items()
            for label, agent in env_results.agents.items()
        ):
            scores_by_suffix = {
                ", at equal steps": aggregation.compute_normalized_scores(truncated),
                ", at the last step": final_scores,
            }
        columns = {}
        for suffix, scores in scores_by_suffix.items():
            columns[f"Interquartile mean score{suffix}"] = aggregation.estimate_interquartile_means(scores)
            columns[f"P(X > {baseline}){suffix}"] = aggregation.estimate_probabilities_of_improvement(scores, baseline)
        plots.plot_estimates(columns, plot_path)
        rows = [
            [
                label,
                *(markdown.format_interval(*column[label]) if label in column else "" for column in columns.values()),
            ]
            for label in labels
        ]
        return [
            "Aggregate scores of the agents that ran on all of these envs, with stratified bootstrap intervals. "
            "A score of 0 is the worst value observed on an env, and 1 the best. "
            "P is the probability of improvement over the baseline.",
            markdown.format_table(["Agent", *columns], rows),
            f"![Aggregate scores]({plot_path.name})",
        ]

    def _render_hyperparams(self) -> list[str]:
        if not self.records:
            return []
        entries = {(record["env"], record["label"]): record["settings"] for record in self.records}
        rows = [
            [env_id, label, ", ".join(f"{key}: {value}" for key, value in entry.items())]
            for (env_id, label), entry in entries.items()
        ]
        return [
            "## Hyperparameters",
            "Hyperparameters that are not listed have the class's default values.",
            markdown.format_table(["Env", "Agent", "Zoo entry"], rows),
        ]
