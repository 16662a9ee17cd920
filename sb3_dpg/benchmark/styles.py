"""The color, line style and legend entry of each agent in a report's plots."""

import itertools
from collections.abc import Collection
from typing import Any

import matplotlib

from sb3_dpg.benchmark.records import Record
from sb3_dpg.zoo.catalog import ALGORITHMS

Style = dict[str, Any]
"""Keyword arguments of `Axes.plot`."""

ALGO_COLORS = {
    **dict.fromkeys(("copdac", "copdac_b"), "tab:blue"),
    **dict.fromkeys(("stochastic_ac", "stochastic_ac_b"), "tab:red"),
    "copdac_gq": "tab:cyan",
    "offpac": "tab:green",
    "opdac": "tab:olive",
    "sarsa_dac": "tab:brown",
    "reinforce": "tab:pink",
    "ddpg_bn": "tab:orange",
    "td3_ln": "tab:purple",
    "td3": "black",
    "ddpg": "tab:gray",
    "sac": "darkgreen",
    "ppo": "darkgoldenrod",
    "sbx_sac": "mediumseagreen",
    "sbx_crossq": "indigo",
}
_OTHER_COLORS = ("navy", "maroon", "teal", "magenta", "lime", "salmon")
_VARIANT_LINE_STYLES = ("-", ":", "-.", (0, (3, 1, 1, 1, 1, 1)))
_PEER_LINE_STYLES = ("--", (0, (8, 2)), (0, (2, 3)))


def escape_label(name: str) -> str:
    """Escape dollar signs, which start mathtext, and strip leading underscores, which hide a legend entry."""
    return name.replace("$", r"\$").lstrip("_")


def assign_styles(records: list[Record], labels: Collection[str]) -> dict[str, Style]:
    """Return the style of each of `labels`, for one plot of the agents in `records`.

    An algorithm has the same color in every report, unless a plot only compares its variants. Another library's
    algorithm is dashed, and marked in the legend.
    """
    algo_by_label = {record["label"]: record["algo"] for record in records if record["label"] in labels}
    other_algos = sorted({record["algo"] for record in records} - ALGO_COLORS.keys())
    colors = ALGO_COLORS | dict(zip(other_algos, itertools.cycle(_OTHER_COLORS)))
    styles: dict[str, Style] = {}
    for label, algo in algo_by_label.items():
        variants = sorted(other for other, other_algo in algo_by_label.items() if other_algo == algo)
        index, is_peer = variants.index(label), algo not in ALGORITHMS
        line_styles = _PEER_LINE_STYLES if is_peer else _VARIANT_LINE_STYLES
        styles[label] = {
            "label": escape_label(label) + " (peer)" * is_peer,
            "color": colors[algo],
            "linestyle": line_styles[index % len(line_styles)],
        }
        if len(variants) == len(algo_by_label) > 1:
            color = matplotlib.colormaps["tab10"](index % 10)
            styles[label] |= {"color": color, "linestyle": line_styles[index // 10 % len(line_styles)]}
    return styles
