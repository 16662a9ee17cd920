"""Statistics over records. A diverged run is padded with the worst value observed on its env."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import rl_zoo3

from sb3_dpg.benchmark.metrics import Metric, get_metric
from sb3_dpg.benchmark.records import Record
from sb3_dpg.benchmark.suites import Suite, iter_agents
from sb3_dpg.zoo.catalog import ALGORITHMS

N_RESAMPLES = 2000


class Estimate(NamedTuple):
    """A point estimate and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


class AgentResults(NamedTuple):
    """The runs of one agent on one env.

    :param steps: Env steps at each evaluation, shape (n_evaluations,).
    :param seconds: Mean training CPU time at each evaluation, shape (n_evaluations,).
    :param values: The metric, shape (n_runs, n_evaluations).
    :param n_diverged: Number of runs that diverged.
    :param untrained_values: The metric at the runs' evaluations before their first update, of any length.
    """

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray
    n_diverged: int
    untrained_values: np.ndarray

    @property
    def final_values(self) -> np.ndarray:
        """The metric at the last evaluation, shape (n_runs,)."""
        return self.values[:, -1]

    def truncate(self, max_step: float) -> "AgentResults":
        """Drop the evaluations after `max_step`, keeping at least one."""
        count = max(int(np.searchsorted(self.steps, max_step, side="right")), 1)
        return self._replace(steps=self.steps[:count], seconds=self.seconds[:count], values=self.values[:, :count])

    def compute_peak(self, metric: Metric) -> float:
        """Return the best value of the mean curve."""
        means = self.values.mean(axis=0)
        return float(means[metric.to_score(means).argmax()])


class EnvResults(NamedTuple):
    """The metric of one env, and the results on it by agent label."""

    metric: Metric
    agents: dict[str, AgentResults]

    def truncate_to_equal_steps(self, labels: Collection[str]) -> "EnvResults":
        """Select the agents in `labels`, and truncate each to the length of the shortest."""
        max_step = min(self.agents[label].steps[-1] for label in labels)
        return EnvResults(self.metric, {label: self.agents[label].truncate(max_step) for label in labels})


def aggregate_records(records: list[Record]) -> dict[str, EnvResults]:
    """Group `records` by env id and then by label. A crashed run is omitted, since it has no result.

    :raises ValueError: If the runs of one agent on one env differ in their hyperparameters or evaluation protocol.
    """
    grouped: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        if record["status"] != "crashed":
            grouped[record["env"]][record["label"]].append(record)
    results = {}
    for env_id, records_by_label in grouped.items():
        metric = get_metric(env_id)
        values = np.concatenate([metric.extract_values(run) for runs in records_by_label.values() for run in runs])
        worst_value = values[metric.to_score(values).argmin()] if len(values) else np.nan
        agents = {label: _stack_runs(runs, metric, worst_value) for label, runs in records_by_label.items()}
        results[env_id] = EnvResults(metric, agents)
    return results


def _stack_runs(runs: list[Record], metric: Metric, fill_value: float) -> AgentResults:
    protocols = {str([run["settings"], run["evaluations"], run["eval_episodes"]]) for run in runs}
    if len(protocols) > 1:
        raise ValueError(
            f"The records of {runs[0]['label']} on {runs[0]['env']} differ in their settings, evaluations or "
            "eval_episodes; repeat or delete the outdated runs"
        )
    longest_steps = max((run["curve"]["steps"] for run in runs), key=len)
    steps = np.array(longest_steps or [runs[0]["settings"]["n_timesteps"]])
    values, seconds = np.full((len(runs), len(steps)), fill_value), np.full((len(runs), len(steps)), np.nan)
    for row, run in enumerate(runs):
        n_evaluations = len(run["curve"]["steps"])
        values[row, :n_evaluations] = metric.extract_values(run)
        seconds[row, :n_evaluations] = run["curve"]["cpu_seconds"]
    return AgentResults(
        steps=steps,
        seconds=np.nanmean(seconds, axis=0) if longest_steps else seconds[0],
        values=values,
        n_diverged=sum(run["status"] == "diverged" for run in runs),
        untrained_values=np.concatenate([metric.extract_untrained_values(run) for run in runs]),
    )


def bootstrap_mean(values: np.ndarray) -> tuple[Any, Any, Any]:
    """Estimate the mean over runs.

    :param values: Shape (n_runs,) or (n_runs, n_evaluations).
    :return: The mean and the bounds of its 95% percentile bootstrap interval, each of shape `values.shape[1:]`.
    """
    indices = np.random.default_rng(0).integers(len(values), size=(N_RESAMPLES, len(values)))
    low, high = np.percentile(values[indices].mean(axis=1), [2.5, 97.5], axis=0)
    return values.mean(axis=0), low, high


def select_baseline(suite: Suite, labels: Collection[str]) -> str | None:
    """Return the suite's `baseline` if it is in `labels`, or else its first agent with one of the Zoo's own algorithms.

    Labels that the suite lacks come last, and count as algorithm names.
    """
    if suite.get("baseline") in labels:
        return suite["baseline"]
    agents = [(label, options["algo"]) for label, options in iter_agents(suite) if label in labels]
    agents += [(label, label) for label in labels if label not in dict(agents)]
    return next((label for label, algo in agents if algo in rl_zoo3.ALGOS and algo not in ALGORITHMS), None)


def get_threshold(suite: Suite, env_id: str, env_results: EnvResults) -> float:
    """Return the env's entry in the suite's `levels`, or else the baseline's final mean, or else the agents' median."""
    final_means = {label: agent.final_values.mean() for label, agent in env_results.agents.items()}
    baseline = select_baseline(suite, final_means)
    default = np.median([*final_means.values()]) if baseline is None else final_means[baseline]
    return float(suite.get("levels", {}).get(env_id, default))


def compute_time_to_threshold(agent: AgentResults, metric: Metric, threshold: float) -> float:
    """Return the training time in seconds from which the mean curve stays at `threshold` or better, or infinity."""
    is_reached = metric.to_score(agent.values.mean(axis=0)) >= metric.to_score(np.array(threshold))
    indices = np.flatnonzero(np.minimum.accumulate(is_reached[::-1])[::-1])
    return float(agent.seconds[indices[0]]) if len(indices) else np.inf


def compute_times_to_threshold(env_results: EnvResults, threshold: float) -> dict[str, float]:
    """Return `compute_time_to_threshold` by label, or no times if any agent's untrained policy reaches `threshold`."""
    metric, agents = env_results
    untrained_means = [agent.untrained_values.mean() for agent in agents.values() if len(agent.untrained_values)]
    if (metric.to_score(np.array(untrained_means)) >= metric.to_score(np.array(threshold))).any():
        return {}
    return {label: compute_time_to_threshold(agent, metric, threshold) for label, agent in agents.items()}


def compute_normalized_scores(results: dict[str, EnvResults]) -> dict[str, np.ndarray]:
    """Min-max normalise the final scores on each env, over all evaluations of the agents that ran on every env.

    :return: Scores in [0, 1] by label, shape (n_runs, n_envs), where n_runs is the agent's minimum over envs.
    """
    first_results = next(iter(results.values()))
    labels = [label for label in first_results.agents if all(label in env.agents for env in results.values())]
    if not labels:
        return {}
    columns_by_label: dict[str, list[np.ndarray]] = {label: [] for label in labels}
    for env_results in results.values():
        scores = {label: env_results.metric.to_score(env_results.agents[label].values) for label in labels}
        low, high = min(map(np.min, scores.values())), max(map(np.max, scores.values()))
        for label in labels:
            columns_by_label[label].append((scores[label][:, -1] - low) / (high - low or 1))
    return {
        label: np.column_stack([column[: min(map(len, columns))] for column in columns])
        for label, columns in columns_by_label.items()
    }


def _bootstrap_stratified(scores: dict[str, Any], statistic: Callable[..., float]) -> dict[str, Estimate]:
    from rliable import library

    np.random.seed(0)  # rliable resamples with the global generator
    values, intervals = library.get_interval_estimates(
        scores, lambda *samples: np.array([statistic(*samples)]), reps=N_RESAMPLES // 4
    )
    return {label: Estimate(float(values[label][0]), *map(float, intervals[label][:, 0])) for label in scores}


def estimate_interquartile_means(scores: dict[str, np.ndarray]) -> dict[str, Estimate]:
    """Estimate each agent's interquartile mean from `scores` of shape (n_runs, n_envs), by stratified bootstrap."""
    from rliable import metrics

    return _bootstrap_stratified(scores, metrics.aggregate_iqm)


def estimate_probabilities_of_improvement(scores: dict[str, np.ndarray], baseline: str) -> dict[str, Estimate]:
    """Estimate the probability that a run of each agent outscores a run of `baseline` on a random env.

    :param scores: Scores by label, shape (n_runs, n_envs). Ties count as 0.5.
    :param baseline: A key of `scores`, which the result omits.
    """

    def compute_probability(agent_scores: np.ndarray, baseline_scores: np.ndarray) -> float:
        # rliable's own metric runs a significance test for every env of every resample, which takes minutes.
        return float(0.5 + 0.5 * np.sign(agent_scores[:, None] - baseline_scores).mean())

    pairs = {label: (scores[label], scores[baseline]) for label in scores if label != baseline}
    return _bootstrap_stratified(pairs, compute_probability)
