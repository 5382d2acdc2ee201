"""Missing-value codes: those that `data.missing` declares, and those that it may have omitted."""

from dataclasses import replace

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Mask
from stangen.dataset.cells import parse_number
from stangen.dataset.table import RawDataset
from stangen.dataset.view import DOSE_ITEMS, DatasetView, list_column_names, walk_subtrees
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Model
from stangen.model.tree import Call, Expr, Label, Ref
from stangen.spec.expression import COMPARISONS

CONVENTIONAL_CODES = (-99, -999, -9999, -99999, -99.9, -99.99, -999.9, -999.99)


def blank_missing_codes(model: Model, table: RawDataset) -> RawDataset:
    """Replace each code in `data.missing` with a dot, except where it is an item's valid value."""
    if not (codes := model.data.missing):
        return table
    item_by_column = {
        table.find_column(model.data.columns.get(name, name)): name
        for name in ("ID", "EVID", "MDV", "CMT", *DOSE_ITEMS)
    }
    numeric_codes = [parse_number(code) for code in codes]

    def is_code(cell: str, item: str | None) -> bool:
        number = parse_number(cell)
        if item == "ID" or (item and number >= (-2 if item == "RATE" else 0)):
            return False
        return cell in codes or any(number == code for code in numeric_codes)

    columns = []
    for column in table.columns:
        item = item_by_column.get(column)
        cells = ["." if cell and is_code(cell, item) else cell for cell in column.unique_cells]
        columns.append(replace(column, unique_cells=cells))
    return replace(table, columns=columns)


def _find_suspected_codes(view: DatasetView, name: str, rows: Mask) -> Mask:
    """The `rows` that hold a conventional code, if no other of them is negative."""
    values = view.get_values(name)
    is_code = np.isin(values, CONVENTIONAL_CODES) & rows
    if view.is_stored or view.model.data.missing == () or not is_code.any():
        return ~view.all_rows
    all_values = values[rows]
    if view.fitted is not None and name != "DV" and name in view.fitted.columns:
        fitted_values = pd.to_numeric(view.fitted.columns[name], errors="coerce")
        all_values = np.concatenate([all_values, fitted_values])
    has_negatives = np.any((all_values < 0) & ~np.isin(all_values, CONVENTIONAL_CODES))
    return np.asarray(is_code & ~has_negatives)


def _find_thresholds(model: Model, exprs: list[Expr], name: str) -> Floats:
    """The constants that `exprs` compares the column `name` with."""
    column, thresholds = Ref("column", name), []
    for node in walk_subtrees(model, exprs):
        if isinstance(node, Call) and node.function in COMPARISONS and column in node.arguments:
            other = node.arguments[node.arguments[0] == column]
            refs = model.collect_dependencies([other])
            if all(ref.kind == "constant" for ref in refs) and not isinstance(other, Label):
                thresholds.append(evaluate_expression(model, other, {}))
    return np.array(thresholds, dtype=float)


def _report_codes(view: DatasetView, name: str, rows: Mask) -> None:
    if not rows.any():
        return
    codes = ", ".join(f"{code:g}" for code in np.unique(view.get_values(name)[rows]))
    hint = f"Set data.missing, as in data: {{missing: [{codes}]}}; missing: [] says it is a number."
    if view.fitted is not None:
        hint = "The fit's data.missing does not list it: write the value, or a dot for none."
    view.add_error(
        rows,
        f"{view.get_header(name)} holds {codes} and no other negative value, so that may be a code "
        f"for missing. {hint}",
        view.get_column(name).text,
    )


def check_missing_codes(view: DatasetView, name: str, rows: Mask, exprs: list[Expr]) -> None:
    """Refuse undeclared codes on `rows`, unless `exprs` handles them, as `WT == -99` does."""
    is_code = _find_suspected_codes(view, name, rows)
    if is_code.any() and not np.any(_find_thresholds(view.model, exprs, name) < 0):
        _report_codes(view, name, is_code)


def check_ignored_codes(view: DatasetView, ignore: Expr, ignored_rows: Mask) -> None:
    """Refuse rows that only a code makes `ignore` drop, as an AGE of -99 does under AGE < 18."""
    for name in list_column_names(view.model, [ignore]):
        is_code = _find_suspected_codes(view, name, view.all_rows) & ignored_rows
        if not is_code.any() or np.any(_find_thresholds(view.model, [ignore], name) <= 0):
            continue
        masked = DatasetView(view.model, view.table)
        masked.resolved = view.resolved | {name: np.where(is_code, np.nan, view.get_values(name))}
        _report_codes(view, name, is_code & ~masked.evaluate_condition(ignore, is_code, "ignore"))
