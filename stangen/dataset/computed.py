"""Evaluates `data.computed` over each subject's records, in file order."""

from collections.abc import Callable, Mapping

import numpy as np

from stangen.arrays import AnyArray, Floats, Ints
from stangen.dataset.cells import Column
from stangen.dataset.doses import find_first_rows
from stangen.dataset.missing import check_missing_codes
from stangen.dataset.view import DatasetView
from stangen.errors import InputError
from stangen.model.computed_columns import FIRST_RECORD, list_source_columns, parse_previous_ref
from stangen.model.evaluate import compute_expression
from stangen.model.model import Model
from stangen.model.tree import Call, Expr, Ref


def evaluate_with_missing(expr: Expr, get_value: Callable[[Ref], AnyArray]) -> AnyArray:
    """Evaluate `expr`. A NaN operand gives NaN, unless `if`, `and` or `or` does not need it."""
    if not isinstance(expr, Call):
        return compute_expression(expr, get_value)
    values = [evaluate_with_missing(argument, get_value) for argument in expr.arguments]
    operands = {Ref("column", str(index)): value for index, value in enumerate(values)}
    result = compute_expression(Call(expr.function, tuple(operands)), operands.__getitem__)
    is_missing = np.isnan(values[0])
    if expr.function != "if":
        is_missing = np.isnan(values[-1]) | is_missing | np.isnan(values[len(values) // 2])
    if expr.function in ("and", "or"):
        for value in values:
            is_decisive = ~np.isnan(value) & ((value != 0) == (expr.function == "or"))
            is_missing = is_missing & ~is_decisive
    return np.where(is_missing, np.nan, result)


def compute_rows(
    computed: Mapping[str, Expr], columns: Mapping[str, AnyArray], rows: Ints, previous_rows: Ints
) -> None:
    """Assign the `computed` entries of `columns` at `rows`. -1 marks no previous row."""

    def get_value(ref: Ref) -> AnyArray:
        if ref == FIRST_RECORD:
            return previous_rows < 0
        if name := parse_previous_ref(ref):
            return np.where(previous_rows < 0, np.nan, columns[name][previous_rows])
        return columns[ref.name][rows]

    for name, expr in computed.items():
        values = evaluate_with_missing(expr, get_value)
        columns[name][rows] = np.where(np.isfinite(values), values, np.nan)


def compute_columns(
    computed: Mapping[str, Expr], sources: Mapping[str, Floats], subject: Ints
) -> dict[str, Floats]:
    """Return `sources` and the `computed` columns. Record k of all subjects is one batch."""
    columns = {**sources, **{name: np.full(len(subject), np.nan) for name in computed}}
    rows = np.flatnonzero(find_first_rows(subject))
    has_next = np.diff(subject, append=-1) == 0
    previous_rows = np.full(len(rows), -1)
    while rows.size:
        compute_rows(computed, columns, rows, previous_rows)
        previous_rows = rows[has_next[rows]]
        rows = previous_rows + 1
    return columns


def add_computed_columns(view: DatasetView, subject: Ints) -> dict[str, Floats]:
    """Add the computed columns to `view`, and return them with their source columns."""
    if not (computed := view.model.data.computed):
        return {}
    sources = {}
    for name in list_source_columns(computed):
        # DV may hold text such as BLQ, which then reads as missing.
        sources[name] = view.read_numbers(name, view.all_rows & (name != "DV"))
        if name != "DV":
            check_missing_codes(view, name, view.all_rows, list(computed.values()))
    columns = compute_columns(computed, sources, subject)
    view.filled |= {name: Column.from_cells(name, columns[name]) for name in computed}
    return columns


def require_independent_observations(model: Model) -> None:
    """Simulation draws every DV at once, so no prediction may depend on an earlier DV."""
    if "DV" in list_source_columns(model.data.computed):
        raise InputError(
            "data.computed reads DV, so each observation depends on earlier ones. "
            "Such a model can be fitted, but not simulated."
        )
