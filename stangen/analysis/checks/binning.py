"""Bins of observations along a VPC's axis: automatic, by count, or by edges."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from stangen.arrays import Floats, Ints
from stangen.errors import InputError

type Bins = int | Sequence[float] | None  # a count, edges, or automatic

MIN_BIN_SIZE = 10  # for the 5th and 95th percentiles
_MIN_BIN_COUNT, _MAX_BIN_COUNT = 4, 10
_TARGET_BIN_SIZE = 30
_MAX_NOMINAL_TIMES = 16
_CLUSTER_GAP, _MAX_CLUSTER_WIDTH = 0.02, 0.15  # as fractions of the axis
_MAX_FOLD_CHANGE = 1.5
_LARGE_FOLD_CHANGE, _MIN_SPARSE_BIN_SIZE = 4, 4  # such a change justifies a smaller bin
_MAX_SPLIT_BIN_COUNT = 50


def validate_bins(bins: Bins) -> None:
    if bins is None or (isinstance(bins, int | np.integer) and bins >= 1):
        return
    edges = np.asarray(bins)
    is_numeric = edges.ndim == 1 and edges.size > 1 and edges.dtype.kind in "iuf"
    if not is_numeric or not (np.diff(edges.astype(float)) > 0).all():
        raise InputError(
            f"bins must be a count of 1 or more, or two or more increasing edges, not {bins!r}."
        )


def assign_bins(x: Floats, bins: Bins = None, predictions: Floats | None = None) -> list[Ints]:
    """Return the indices of x in each non-empty bin. A bin includes its upper edge.

    Automatic bins are nominal times, or else clusters of times or equal counts, which are split
    where `predictions` change within them.
    """
    if isinstance(bins, int | np.integer):
        return _group_by_edges(x, _compute_quantile_edges(x, min(bins, len(x))))
    if bins is not None:
        edges = np.array(bins, dtype=float)
        edges[0] = np.nextafter(edges[0], -np.inf)  # the first bin includes its lower edge too
        return _group_by_edges(x, edges)
    if len(edges := np.unique(x)) <= _MAX_NOMINAL_TIMES:
        return _group_by_edges(x, edges)
    if len(edges := _find_cluster_edges(x)) < _MIN_BIN_COUNT:
        count = int(np.clip(len(x) // _TARGET_BIN_SIZE, _MIN_BIN_COUNT, _MAX_BIN_COUNT))
        edges = _compute_quantile_edges(x, count)
    return [part for rows in _group_by_edges(x, edges) for part in _split_bin(rows, x, predictions)]


def _group_by_edges(x: Floats, edges: Floats) -> list[Ints]:
    indices = np.searchsorted(edges, x)
    return [np.flatnonzero(indices == index) for index in np.unique(indices)]


def _compute_quantile_edges(x: Floats, count: int) -> Floats:
    return np.unique(np.quantile(x, np.arange(1, count + 1) / count, method="lower"))


def _find_cluster_edges(x: Floats) -> Floats:
    """Empty unless the values form tight clusters. A small one joins its nearer neighbor."""
    x, span = np.sort(x), np.ptp(x)
    clusters = np.split(x, np.flatnonzero(np.diff(x) > _CLUSTER_GAP * span) + 1)
    if max(map(np.ptp, clusters)) > _MAX_CLUSTER_WIDTH * span:
        return np.empty(0)
    while len(clusters) > 1 and min(sizes := list(map(len, clusters))) < MIN_BIN_SIZE:
        smallest = int(np.argmin(sizes))
        gaps = [np.inf, *(right[0] - left[-1] for left, right in pairwise(clusters)), np.inf]
        first = smallest - int(gaps[smallest] < gaps[smallest + 1])
        clusters[first : first + 2] = [np.concatenate(clusters[first : first + 2])]
    return np.array([cluster[-1] for cluster in clusters])


def _split_bin(rows: Ints, x: Floats, predictions: Floats | None) -> Iterator[Ints]:
    """Split recursively while the prediction changes, or the bin is both wide and overfull."""
    rows = rows[np.argsort(x[rows], kind="stable")]
    times = x[rows]
    fold_change = 1.0 if predictions is None else _compute_fold_change(predictions[rows])
    is_overfull = len(rows) > len(x) / 3 and np.ptp(times) > abs(np.median(times)) / 2
    min_size = _MIN_SPARSE_BIN_SIZE if fold_change > _LARGE_FOLD_CHANGE else MIN_BIN_SIZE
    if fold_change <= _LARGE_FOLD_CHANGE:
        min_size = max(min_size, len(x) // _MAX_SPLIT_BIN_COUNT)
    left_sizes = np.arange(1, len(rows))
    smaller_sizes = np.minimum(left_sizes, len(rows) - left_sizes)
    # A wide gap separates nominal times; without one, the split is near the median.
    scores = np.diff(times) * smaller_sizes * (smaller_sizes >= min_size)
    if (fold_change > _MAX_FOLD_CHANGE or is_overfull) and scores.any():
        for part in np.split(rows, [scores.argmax() + 1]):
            yield from _split_bin(part, x, predictions)
    else:
        yield rows


def _compute_fold_change(predictions: Floats) -> float:
    """Return the ratio of the extreme medians among up to 8 consecutive parts."""
    part_count = int(np.clip(len(predictions) // MIN_BIN_SIZE, 2, 8))
    if len(predictions) < part_count:
        return 1.0
    medians = np.abs([np.median(part) for part in np.array_split(predictions, part_count)])
    return float(medians.max() / max(medians.min(), 1e-9 * medians.max(), 1e-300))
