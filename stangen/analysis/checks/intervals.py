"""Censors simulated values to the intervals of a model's `between` rules."""

import numpy as np

from stangen.analysis.columns import get_column
from stangen.arrays import Floats, Ints
from stangen.dataset.records import Records
from stangen.dataset.view import list_column_names
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Model
from stangen.model.tree import Ref


def find_intervals(
    model: Model, records: Records, values: Floats, rows: Ints | slice = slice(None)
) -> tuple[Floats, Floats]:
    """Return the ends of the interval that each of `values`, [draws, rows], is in; else NaN.

    Ends that read DV, as for rounding, are known only for the observed value, and are skipped.
    """
    low, high = np.full((2, *values.shape), np.nan)
    for index, endpoint in enumerate(model.endpoints):
        for rule in endpoint.intervals:
            if "DV" not in (names := list_column_names(model, [rule.low, rule.high])):
                cells = {
                    Ref("column", k): get_column(model, records, k).to_numpy()[rows] for k in names
                }
                start, end = (evaluate_expression(model, x, cells) for x in (rule.low, rule.high))
                is_inside = (records.endpoint[rows] == index) & (start <= values) & (values < end)
                low, high = np.where(is_inside, start, low), np.where(is_inside, end, high)
    return low, high


def round_to_midpoints(model: Model, records: Records, values: Floats, rows: Ints) -> Floats:
    """Represent each simulated value in an interval as the data do, by its midpoint."""
    if not any(endpoint.intervals for endpoint in model.endpoints):
        return values
    low, high = find_intervals(model, records, values, rows)
    return np.where(np.isnan(low), values, (low + high) / 2)
