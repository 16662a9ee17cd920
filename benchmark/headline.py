"""The headline table: the class defaults against the peers, on the envs of the `mujoco` suite."""

import statistics

import numpy as np

from sb3_dpg.benchmark import aggregation, markdown
from sb3_dpg.benchmark.records import Record
from sb3_dpg.benchmark.report import describe_machine
from sb3_dpg.zoo.catalog import ALGORITHMS

PEER_STEPS = 100_000
_TIMED_LABEL = "td3_ln, class defaults"
_CLASS_NAMES = {_TIMED_LABEL: "LayerNormTD3", "copdac": "COPDAC"}
_SPEEDUP_ROW = "Times sooner than the fastest peer"


def _list_peers(records: list[Record]) -> list[str]:
    return sorted({record["label"] for record in records if record["algo"] not in ALGORITHMS})


def _compute_column(records: list[Record]) -> dict[str, str]:
    """Return the cells of one env's `records`, by row title."""
    (env_results,) = aggregation.aggregate_records(records).values()
    cells = {}
    for label, name in _CLASS_NAMES.items():
        if agent := env_results.agents.get(label):
            title = f"{name}, return at {agent.steps[-1]:,} steps"
            cells[title] = markdown.format_number(agent.final_values.mean())
    peer_returns = {
        label: env_results.agents[label].truncate(PEER_STEPS).final_values.mean() for label in _list_peers(records)
    }
    timed_machines = [describe_machine(record) for record in records if record["label"] == _TIMED_LABEL]
    if not (peer_returns and timed_machines):
        return cells
    best_peer = max(peer_returns, key=peer_returns.__getitem__)
    threshold = peer_returns[best_peer]
    cells[f"Best peer, return at {PEER_STEPS:,} steps"] = f"{markdown.format_number(threshold)} ({best_peer})"
    time_row = f"{_CLASS_NAMES[_TIMED_LABEL]}, seconds to that return"
    if not aggregation.compute_times_to_threshold(env_results, threshold):
        return cells | {time_row: "trivial"}
    machine = statistics.mode(timed_machines)
    ((metric, agents),) = aggregation.aggregate_records(
        [record for record in records if describe_machine(record) == machine]
    ).values()
    times = {label: aggregation.compute_time_to_threshold(agent, metric, threshold) for label, agent in agents.items()}
    seconds, peer_seconds = times[_TIMED_LABEL], min(times.get(label, np.inf) for label in peer_returns)
    cells[time_row] = markdown.format_number(seconds) if np.isfinite(seconds) else "never"
    if np.isfinite([seconds, peer_seconds]).all():
        cells[_SPEEDUP_ROW] = f"{peer_seconds / seconds:.1f}"
    return cells


def render_table(records: list[Record]) -> str:
    """Return the table for `records` that have not crashed. It compares times only from one kind of machine."""
    env_ids = sorted({record["env"] for record in records})
    columns = [_compute_column([record for record in records if record["env"] == env_id]) for env_id in env_ids]
    titles = dict.fromkeys(title for column in columns for title in column)
    rows = [[title, *(column.get(title, "") for column in columns)] for title in titles]
    peers = _list_peers(records)
    return f"{markdown.format_table(['', *env_ids], rows)}\n\nPeers with records: {markdown.escape(', '.join(peers))}."
