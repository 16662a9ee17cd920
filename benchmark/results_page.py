"""The generator of the tables in `docs/results.md` and the README, from the committed records."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmark import SUITE_DIRECTORIES, headline, planner
from benchmark.lillicrap2016 import PaperScores
from sb3_dpg.benchmark import aggregation, markdown, records, staleness, suites
from sb3_dpg.benchmark.aggregation import EnvResults

PAGE_PATH = Path(__file__).parents[1] / "docs" / "results.md"
README_PATH = Path(__file__).parents[1] / "README.md"

_COMPARISON_SUITES = ("classic", "mujoco")
_TD3_VARIANTS = ("td3_ln", "td3_ln, class defaults")
_ONLINE_ALGOS = ("copdac", "copdac_gq", "stochastic_ac")
_SB3_BASELINES = {"ddpg_bn": "ddpg", "td3_ln": "td3"}
_SECTION_PATTERN = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _load_suite(name: str) -> suites.Suite:
    return suites.load_suite(name, SUITE_DIRECTORIES)


def _load_records(directory: Path) -> list[records.Record]:
    comparable_records, _ = staleness.split_stale_records(records.read_records(directory))
    return comparable_records


def _load_results(directory: Path) -> dict[str, EnvResults]:
    return aggregation.aggregate_records(_load_records(directory))


def _format_estimate(returns: np.ndarray) -> str:
    if len(returns) == 1:
        return f"{markdown.format_number(returns[0])}, n = 1"
    return f"{markdown.format_interval(*aggregation.bootstrap_mean(returns))}, n = {len(returns)}"


def _compare_pair(env_results: EnvResults, label: str, baseline: str) -> list[str]:
    """Return table cells: the common step count, both agents' returns at that step, and the comparison."""
    agents = env_results.truncate_to_equal_steps((label, baseline)).agents.values()
    n_steps, returns = max(agent.steps[-1] for agent in agents), [agent.final_values for agent in agents]
    (mean, low, high), (baseline_mean, baseline_low, baseline_high) = map(aggregation.bootstrap_mean, returns)
    is_clear = min(map(len, returns)) >= 3 and (low > baseline_high or high < baseline_low)
    comparison = "the same" if mean == baseline_mean else "better" if mean > baseline_mean else "worse"
    if not is_clear and mean != baseline_mean:
        comparison += ", not clearly"
    return [f"{n_steps:,}", *map(_format_estimate, returns), comparison]


def _render_coverage_table(root: Path) -> str:
    rows = []
    for name in sorted(suites.find_suites(SUITE_DIRECTORIES).keys() - suites.find_suites().keys()):
        suite, directory = _load_suite(name), root / name
        runs, title = suites.expand_suite(suite), suite["title"]
        link = f"[{title}](../benchmark/results/{name}/README.md)" if (directory / "README.md").exists() else title
        results = list(filter(None, (records.read_result(records.get_record_path(directory, run)) for run in runs)))
        core_hours = sum(sum(record["curve"]["cpu_seconds"][-1:]) for record in results) / 3600
        rows.append(f"| {link} | `{name}` | {len(results)} of {len(runs)} | {core_hours:.2g} |")
    return "\n".join(["| Report | Suite | Runs recorded | Their core-hours |", "| --- | --- | --- | --- |", *rows])


def _render_best_table(root: Path) -> str:
    rows = []
    for name in _COMPARISON_SUITES:
        for env_id, env_results in _load_results(root / name).items():
            metric, agents = env_results
            threshold = aggregation.get_threshold(_load_suite(name), env_id, env_results)
            final_means = {label: float(agent.final_values.mean()) for label, agent in agents.items()}
            scores = {label: float(metric.to_score(np.array(mean))) for label, mean in final_means.items()}
            best = max(scores, key=scores.__getitem__)
            fastest_cells: list[object] = ["an untrained policy", ""]
            if times := aggregation.compute_times_to_threshold(env_results, threshold):
                fastest = min(times, key=times.__getitem__)
                fastest_cells = [fastest, times[fastest]] if np.isfinite(times[fastest]) else ["none", ""]
            n_steps = f"{agents[best].steps[-1]:,}"
            rows.append([env_id, best, final_means[best], n_steps, threshold, *fastest_cells])
    header = ["Env", "Best final return", "Return", "Steps", "Threshold", "First to reach it", "Seconds"]
    return markdown.format_table(header, rows)


def _render_sb3_table(root: Path) -> str:
    rows = [
        [env_id, label, *_compare_pair(env_results, label, baseline)]
        for name in _COMPARISON_SUITES
        for env_id, env_results in _load_results(root / name).items()
        for label, baseline in _SB3_BASELINES.items()
        if env_results.agents.keys() >= {label, baseline}
    ]
    return markdown.format_table(["Env", "Agent", "Steps", "Return", "SB3's return", "The agent is"], rows)


def _render_published_table(root: Path) -> str:
    published, rows = _load_suite("mujoco")["published"], []
    for label, (env_id, env_results) in itertools.product(_TD3_VARIANTS, _load_results(root / "mujoco").items()):
        if label in env_results.agents:
            returns = env_results.agents[label].final_values
            targets = [published[env_id][name] for name in ("TD3 at 300k", "MR.Q at 300k")]
            cells = [f"{target}: {'beaten' if returns.mean() > target else 'missed'}" for target in targets]
            rows.append([label, env_id, _format_estimate(returns), *cells])
    return markdown.format_table(["Agent", "Env", "Return", "TD3", "MR.Q"], rows)


def _render_online_table(root: Path) -> str:
    rows = []
    for name, suffix in (("mujoco", ""), ("copdac_mujoco", ", class defaults")):
        for env_id, (_, agents) in _load_results(root / name).items():
            if reference := agents.get(f"copdac{suffix}"):
                compared = [agents.get(algo + suffix) for algo in _ONLINE_ALGOS]
                cells = [_format_estimate(agent.final_values) if agent else "" for agent in compared]
                rows.append([env_id, f"{reference.steps[-1]:,}", *cells])
    return markdown.format_table(["Env", "Steps", *_ONLINE_ALGOS], rows)


def _render_fidelity_table(root: Path) -> str:
    published, rows = _load_suite("fidelity")["published"], []
    for env_id, (metric, agents) in _load_results(root / "fidelity").items():
        agent = agents["ddpg_bn"]
        final_returns = "; ".join(map(markdown.format_number, agent.final_values))
        published_peak = published.get(env_id, {}).get("DDPG", "")
        rows.append([env_id, f"{agent.steps[-1]:,}", final_returns, agent.compute_peak(metric), published_peak])
    if not rows:
        return "No run is recorded."
    return markdown.format_table(["Env", "Steps", "Final return per run", "Peak of the mean", "Published peak"], rows)


def _render_table_1(root: Path) -> str:
    suite, directory = _load_suite("lillicrap2016"), root / "lillicrap2016"
    references = planner.read_reference_returns(directory, suite)
    return PaperScores(suite, _load_results(directory), references).render_table_1()


def _render_batch_norm_table(root: Path) -> str:
    labels = ("ddpg_bn", "ddpg_bn, targets only")
    rows = [
        [env_id, *_compare_pair(env_results, *labels)]
        for env_id, env_results in _load_results(root / "lillicrap2016").items()
        if env_results.agents.keys() >= set(labels)
    ]
    if not rows:
        return "No env has runs of both agents."
    n_better, n_worse = (sum(row[-1] == comparison for row in rows) for comparison in ("better", "worse"))
    table = markdown.format_table(["Env", "Steps", "With batch norm", "Without", "With it is"], rows)
    return (
        f"Of the {len(rows)} envs measured, it clearly helps on {n_better} and clearly hurts on {n_worse}.\n\n{table}"
    )


_SECTION_RENDERERS: dict[str, Callable[[Path], str]] = {
    "coverage": _render_coverage_table,
    "winners": _render_best_table,
    "against_sb3": _render_sb3_table,
    "headline": lambda root: headline.render_table(_load_records(root / "mujoco")),
    "against_published": _render_published_table,
    "online": _render_online_table,
    "table_1": _render_table_1,
    "batch_norm": _render_batch_norm_table,
    "fidelity": _render_fidelity_table,
}


def render_page(page: str, root: Path) -> str:
    """Return `page` with each `<!-- generated: NAME -->` section regenerated from the suite directories in `root`."""
    return _SECTION_PATTERN.sub(lambda match: f"{match[1]}{_SECTION_RENDERERS[match[2]](root)}\n{match[3]}", page)


def update_pages(root: Path) -> Path:
    """Regenerate the README and `docs/results.md` from the suite directories in `root`. Return the latter's path."""
    for path in (README_PATH, PAGE_PATH):
        markdown.write_page(path, render_page(path.read_text(encoding="utf-8"), root))
    return PAGE_PATH
