"""Exposure over dosing intervals, from the program's predictions at adaptive nodes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from stangen.analysis.draws import JointDraws
from stangen.analysis.prediction.adaptive_curve import TOLERANCE, SampledCurve, compute_error_ratios
from stangen.analysis.prediction.design import insert_sample_rows
from stangen.analysis.prediction.metrics import Intervals, MetricCalculator, NodeGrid, Thresholds
from stangen.arrays import Floats, Ints
from stangen.dataset.records import Records

log = logging.getLogger(__name__)

_INITIAL_NODES = np.linspace(0, 1, 33) ** 2  # denser where the input has just changed
# A threshold may be crossed in the tail, where neither AUC nor Cmax needs nodes.
_THRESHOLD_NODES = np.linspace(0, 1, 129) ** 2

# Maps the periods and times of nodes to predictions as [draws, nodes].
type Predictor = Callable[[Ints, Floats], Floats]


def create_predictor(draws: JointDraws, records: Records, endpoint: int) -> Predictor:
    return partial(_predict_nodes, *draws.isolate_prediction(records, endpoint))


def _predict_nodes(draws: JointDraws, records: Records, periods: Ints, times: Floats) -> Floats:
    predictions, rng = [], np.random.default_rng(0)  # an isolated prediction has no random numbers
    for batch in draws.iter_batches(len(times)):
        extended, rows = insert_sample_rows(draws.model, records, periods[batch], times[batch], 0)
        predictions.append(draws.evaluate_rows(extended, rows, rng)["ipred"])
    return np.hstack(predictions)


def iter_exposure_batches(
    draws: JointDraws,
    records: Records,
    intervals: pd.DataFrame,
    endpoint: int,
    thresholds: Thresholds,
) -> Iterator[tuple[pd.DataFrame, dict[str, Floats]]]:
    """Yield batches of `intervals`, each with its metrics as [draws, intervals]."""
    if len(intervals) * len(_INITIAL_NODES) * draws.size > 2e7:
        log.info("Integrating %s dosing intervals; --dose picks fewer.", f"{len(intervals):,}")
    predictor = create_predictor(draws, records, endpoint)
    for batch in draws.iter_batches(len(intervals), (5 if thresholds else 2) * len(_INITIAL_NODES)):
        levels = {name: values[batch] for name, values in thresholds.items()}
        yield intervals.iloc[batch], compute_metrics(predictor, intervals.iloc[batch], levels)


def compute_metrics(
    predictor: Predictor, table: pd.DataFrame, thresholds: Thresholds
) -> dict[str, Floats]:
    """Return each metric as [draws, intervals]. Each row of `table` gets its own nodes."""
    columns = Intervals(*(table[x].to_numpy() for x in ("period", "start", "end", "infusion")))
    singles = [columns.select_items(slice(k, k + 1)) for k in range(len(table))]
    curves = sample_curves(predictor, singles, has_thresholds=bool(thresholds))
    parts = [
        MetricCalculator(grid, singles[k]).compute_metrics(
            values, {name: levels[k : k + 1] for name, levels in thresholds.items()}
        )
        for k, (grid, values) in enumerate(curves)
    ]
    return {name: np.hstack([part[name] for part in parts]) for name in parts[0]}


def sample_curves(
    predictor: Predictor, interval_sets: Sequence[Intervals], *, has_thresholds: bool
) -> list[tuple[NodeGrid, Floats]]:
    """Add nodes until AUC and Cmax are within TOLERANCE in every draw and interval.

    Returns the nodes of each set, and the predictions as [draws, intervals, nodes].
    """
    edges = [x.compute_edges(1 + int(x.is_split.any())) for x in interval_sets]
    curves = [[SampledCurve() for _ in bounds.T[1:]] for bounds in edges]
    initial = _THRESHOLD_NODES if has_thresholds else _INITIAL_NODES
    pending = [(k, piece, initial) for k, curve in enumerate(curves) for piece in range(len(curve))]
    error_ratios = np.zeros(len(curves))
    while pending:
        periods = [interval_sets[k].period.repeat(len(nodes)) for k, _, nodes in pending]
        times = [
            (edges[k][:, [piece]] + np.diff(edges[k])[:, [piece]] * nodes).ravel()
            for k, piece, nodes in pending
        ]
        predictions = predictor(np.concatenate(periods), np.concatenate(times))
        by_piece = np.split(predictions, np.cumsum(list(map(len, times)))[:-1], axis=1)
        for (k, piece, nodes), values in zip(pending, by_piece, strict=True):
            curves[k][piece].add_nodes(nodes, values.reshape(-1, len(nodes)))
        updated, pending = dict.fromkeys(k for k, _, _ in pending), []
        for k in updated:
            ratios = compute_error_ratios(
                curves[k], np.tile(np.diff(edges[k]), (len(predictions), 1))
            )
            error_ratios[k] = np.concatenate(ratios).max()
            for piece, piece_ratios in enumerate(ratios):
                if (nodes := curves[k][piece].select_nodes(piece_ratios)).size:
                    pending.append((k, piece, nodes))
    if error_ratios.max() > 1:
        log.warning(
            "The prediction is unbounded or varies too fast in %d dosing intervals, so AUC and "
            "Cmax of some draws may be off by %.1f%%.",
            np.sum(error_ratios > 1),
            100 * TOLERANCE * error_ratios.max(),
        )
    return [_join_pieces(curve, len(bounds)) for curve, bounds in zip(curves, edges, strict=True)]


def _join_pieces(pieces: list[SampledCurve], interval_count: int) -> tuple[NodeGrid, Floats]:
    indices = np.arange(len(pieces)).repeat([len(piece.times) for piece in pieces])
    grid = NodeGrid(indices, np.concatenate([piece.times for piece in pieces]))
    values = np.hstack([piece.values for piece in pieces])
    return grid, values.reshape(-1, interval_count, len(indices))
