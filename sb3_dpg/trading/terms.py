"""Forward selection of regression terms, each a regressor that is active in one range of one feature."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

N_BINS = 16
MAX_TERMS = 12
SIGNIFICANCE_LEVEL = 0.05
NEW_RANGE_PENALTY = 10


class Term(NamedTuple):
    """The value of `bases[:, base]` where `low < features[:, gate] <= high`, and 0 elsewhere."""

    base: int
    gate: int = 0
    low: float = -np.inf
    high: float = np.inf


class _Gates(NamedTuple):
    """The candidate ranges of one feature."""

    feature: int
    edges: np.ndarray
    """Shape (n_bins + 1,), from -inf to inf."""
    bin_indicators: sparse.csc_array
    """Shape (n_bins, n_rows)."""
    ranges: np.ndarray
    """Start and end indices into `edges`, shape (n_ranges, 2)."""

    def sum_rows(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, shape (n_rows, n_columns), over the rows in each range."""
        sums = np.pad(np.cumsum(self.bin_indicators @ values, axis=0), ((1, 0), (0, 0)))
        return sums[self.ranges[:, 1]] - sums[self.ranges[:, 0]]


def _make_gates(feature: int, values: np.ndarray) -> _Gates:
    """Return the ranges below and above each quantile, and for a discrete feature also each value on its own."""
    levels = np.unique(values)
    is_discrete = len(levels) <= N_BINS
    indices = np.arange(len(levels))
    if not is_discrete:
        indices = np.unique(levels.searchsorted(np.quantile(values, np.arange(1, N_BINS) / N_BINS, method="lower")))
    indices = indices[indices < len(levels) - 1]
    edges = np.array([-np.inf, *(levels[indices] + levels[indices + 1]) / 2, np.inf])
    n_bins, n_rows = len(edges) - 1, len(values)
    ranges = [bounds for split in range(1, n_bins) for bounds in ((0, split), (split, n_bins))] or [(0, 1)]
    ranges += [(start, start + 1) for start in range(1, n_bins - 1) if is_discrete]
    bins = edges.searchsorted(values) - 1
    indicators = sparse.csc_array((np.ones(n_rows), bins, np.arange(n_rows + 1)), shape=(n_bins, n_rows))
    return _Gates(feature, edges, indicators, np.array(ranges))


def evaluate_terms(terms: Sequence[Term], bases: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return the value of each term in each row, shape (n_rows, n_terms)."""
    values = np.zeros((len(bases), len(terms)))
    for index, (base, gate, low, high) in enumerate(terms):
        values[:, index] = bases[:, base] * ((low < features[:, gate]) & (features[:, gate] <= high))
    return values


def select_terms(
    bases: np.ndarray, features: np.ndarray, targets: np.ndarray, *, search_penalty: float, positive: bool = False
) -> list[Term]:
    """Select terms greedily, by orthogonal matching pursuit, while one is correlated with the residuals.

    A candidate's score is its heteroskedasticity-robust t statistic. It must pass a test at `SIGNIFICANCE_LEVEL` with
    a Bonferroni correction, for the terms without a range and for those with one separately. After the first term,
    the ranges in use count as having none, and the level of all other candidates is divided by `NEW_RANGE_PENALTY`.

    :param bases: Candidate regressors, shape (n_rows, n_bases).
    :param features: Variables whose ranges gate the regressors, shape (n_rows, n_features).
    :param targets: Shape (n_rows,).
    :param search_penalty: Of the significant candidates, the one with the greatest classical t^2 minus this times its
        squared threshold is selected. A higher value favours terms without a range.
    :param positive: Accept positive correlations only.
    """
    all_gates = [_make_gates(index, values) for index, values in enumerate(features.T) if np.ptp(values) > 0]
    n_tests = [np.ones(1), *(np.full(len(gates.ranges), len(all_gates) * len(gates.ranges)) for gates in all_gates)]
    all_gates.insert(0, _make_gates(0, np.zeros(len(targets))))  # one range that holds every row
    level = SIGNIFICANCE_LEVEL / (1 if positive else 2) / bases.shape[1]
    all_norms = [np.maximum(gates.sum_rows(bases**2), 1e-300) for gates in all_gates]
    terms: list[Term] = []
    residuals = targets
    while len(terms) < MAX_TERMS and residuals @ residuals > 1e-20 * (targets @ targets):
        products = bases * residuals[:, None]
        squared_products = products**2
        best_criterion, best_indices = 0.0, None
        for index, gates in enumerate(all_gates):
            sums = gates.sum_rows(products)
            scores = sums / np.sqrt(np.maximum(gates.sum_rows(squared_products), 1e-300))
            thresholds = -special.ndtri(level / n_tests[index][:, None])
            is_significant = (scores if positive else abs(scores)) > thresholds
            # The robust statistic understates a strong term that has heavy tails, so it does not rank the candidates.
            explained = (sums * is_significant) ** 2 / all_norms[index] / np.mean(residuals**2)
            criteria = explained - search_penalty * thresholds**2
            if criteria.max() > best_criterion:
                best_criterion, best_indices = (
                    criteria.max(),
                    (index, *np.unravel_index(criteria.argmax(), criteria.shape)),
                )
        if best_indices is None:
            break
        index, range_index, base = best_indices
        gates = all_gates[index]
        n_tests = n_tests if terms else [counts * NEW_RANGE_PENALTY for counts in n_tests]
        n_tests[index][range_index] = 1
        terms.append(Term(int(base), gates.feature, *gates.edges[gates.ranges[range_index]].tolist()))
        values = evaluate_terms(terms, bases, features)
        residuals = targets - values @ np.linalg.lstsq(values, targets)[0]
    return terms


def pack_terms(terms: Sequence[Term]) -> np.ndarray:
    """Return `terms` as a float array of shape (n_terms, 4), for storage."""
    return np.array(terms, float).reshape(-1, len(Term._fields))


def unpack_terms(array: np.ndarray) -> list[Term]:
    """Invert `pack_terms`."""
    return [Term(int(base), int(gate), low, high) for base, gate, low, high in array.tolist()]
