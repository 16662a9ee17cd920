"""Figures for reports."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, SymmetricalLogLocator

from sb3_dpg.benchmark.aggregation import AgentResults, EnvResults, Estimate, bootstrap_mean
from sb3_dpg.benchmark.styles import Style, escape_label

_ANNOTATION_STYLE: dict[str, Any] = {"xycoords": ("axes fraction", "data"), "ha": "right", "fontsize": 7}
_STAR_STYLE: dict[str, Any] = {"markersize": 13, "markeredgecolor": "black"}


def create_subplots(n_subplots: int) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `n_subplots` axes, in a grid of at most three columns."""
    n_columns = 2 if n_subplots == 4 else min(n_subplots, 3)
    n_rows = -(-n_subplots // n_columns)
    figure = Figure((max(4.2 * n_columns, 6.5), 3.2 * n_rows + 0.7), layout="constrained")
    axes = [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_subplots)]
    for ax in axes:
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_figure(figure: Figure, path: Path | BinaryIO) -> None:
    """Add one legend for all axes of `figure`, and write it to a path, or to a binary file as PNG."""
    handles = {
        label: handle for ax in figure.axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if handles:
        n_columns = min(len(handles), int(figure.get_figwidth() / 2))
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=n_columns, frameon=False, fontsize=9)
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _draw_published(
    ax: Axes, values: dict[str, float], agents: dict[str, AgentResults], styles: dict[str, Style]
) -> None:
    """Draw each of `values` as a star at the last step of the agent of its name, or else as a labeled line."""
    for name, value in values.items():
        if name in agents:
            label, color = f"{escape_label(name.partition(',')[0])}, published", styles[name]["color"]
            ax.plot(agents[name].steps[-1], value, "*", color=color, label=label, **_STAR_STYLE)
        elif name not in styles:
            alignment = "bottom" if value == max(values.values()) else "top"  # so that two close labels do not overlap
            ax.axhline(value, color="dimgray", linewidth=0.7, linestyle=":")
            ax.annotate(f"{escape_label(name)}, published", (1, value), va=alignment, **_ANNOTATION_STYLE)


def plot_learning_curves(
    results: dict[str, EnvResults],
    styles: dict[str, Style],
    published: dict[str, dict[str, float]],
    path: Path,
    *,
    against_time: bool,
) -> None:
    """Plot mean learning curves with 95% confidence intervals, in one subplot per env.

    :param results: Results by env id.
    :param styles: The style of each agent in `results`, by label.
    :param published: Published values by env id and name, drawn when the x axis is env steps.
    :param path: The output image.
    :param against_time: Whether the x axis is training CPU time instead of env steps.
    """
    figure, axes = create_subplots(len(results))
    for ax, (env_id, (metric, agents)) in zip(axes, results.items(), strict=True):
        for label, agent in agents.items():
            mean, low, high = bootstrap_mean(agent.values)
            x, color = agent.seconds if against_time else agent.steps, styles[label]["color"]
            ax.plot(x, mean, marker="o" if len(mean) == 1 else None, **styles[label])
            ax.fill_between(x, low, high, color=color, alpha=0.12, linewidth=0)
        if not against_time:
            _draw_published(ax, published.get(env_id, {}), agents, styles)
        x_label = "training CPU seconds" if against_time else "env steps"
        ax.set(title=escape_label(env_id), xlabel=x_label, ylabel=metric.name)
        final_means = np.array([agent.final_values.mean() for agent in agents.values()])
        min_value = min(np.min(agent.values) for agent in agents.values())
        if metric.is_logarithmic:
            ax.set_yscale("log")
        elif (final_means < 0).all() and min_value < 30 * final_means.max():
            ax.set_yscale("symlog")  # the initial returns would dominate a linear axis
            locator = SymmetricalLogLocator(ax.yaxis.get_transform(), subs=(1, 3))
            ax.yaxis.set(major_locator=locator, major_formatter="{x:g}")
        if against_time and np.isfinite([agent.seconds[-1] for agent in agents.values()]).any():
            ax.set_xscale("log")
            ax.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")
        else:
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    save_figure(figure, path)


def plot_estimates(estimates: dict[str, dict[str, Estimate]], path: Path) -> None:
    """Plot interval estimates in [0, 1], keyed by statistic and then by label, in one subplot per statistic."""
    figure, axes = create_subplots(len(estimates))
    for ax, (title, estimates_by_label) in zip(axes, estimates.items(), strict=True):
        values, low, high = np.array(list(estimates_by_label.values())).T
        rows = np.arange(len(estimates_by_label))
        ax.hlines(rows, low, high, linewidth=6, alpha=0.4)
        ax.plot(values, rows, "o")
        ax.set(title=escape_label(title), xlim=(-0.05, 1.05), ylim=(len(rows) - 0.5, -0.5))
        ax.set_yticks(rows, [escape_label(label) for label in estimates_by_label])
    save_figure(figure, path)
