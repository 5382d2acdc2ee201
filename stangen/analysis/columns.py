"""The data's columns as covariates, strata and censoring limits."""

import re
from typing import Any

import numpy as np
import pandas as pd

from stangen.arrays import AnyArray, Floats, Mask
from stangen.dataset import covariates, labels
from stangen.dataset.cells import Column
from stangen.dataset.records import Records
from stangen.dataset.table import match_headers
from stangen.dataset.view import ITEMS, list_column_names
from stangen.errors import DataError, InputError
from stangen.model.computed_columns import list_source_columns
from stangen.model.dose_history import list_computed_columns
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Model
from stangen.model.tree import Ref

MAX_CATEGORICAL_LEVELS = 6


def get_row_values(records: Records, rows: Any = slice(None)) -> dict[Ref, AnyArray]:
    """Return the column and time values that an expression needs on `rows`."""
    values = {Ref("column", name): column[rows] for name, column in records.columns.items()}
    return values | {Ref("time", "t"): records.time[rows]}


def compute_censoring_limits(model: Model, records: Records) -> tuple[Floats, Floats]:
    """Return each row's lower and upper limit, censored or not; infinite where it has none."""
    limits = {side: np.full(len(records.time), np.nan) for side in ("below", "above")}
    values = get_row_values(records)
    for index, endpoint in enumerate(model.endpoints):
        for rule in endpoint.censoring:
            names = list_column_names(model, [rule.limit])
            for name in (name for name in names if name not in records.columns):
                if (header := find_column_header(model, records, name)) is None:
                    raise DataError(f"{records.source} has no censoring limit column {name}.")
                cells = Column.from_cells(header, records.table[header])
                values[Ref("column", name)] = cells.numbers
            # A limit that is read from DV is known only on the censored rows.
            if "DV" not in names:
                limit = evaluate_expression(model, rule.limit, values)
                np.copyto(limits[rule.side], limit, where=records.endpoint == index)
    for side, sign in (("below", -1), ("above", 1)):
        stated = pd.Series(np.where(records.censored == sign, records.limit, np.nan))
        median_limit = stated.groupby(records.endpoint).transform("median")
        limits[side] = stated.fillna(pd.Series(limits[side])).fillna(median_limit).to_numpy()
        limits[side] = np.where(np.isnan(limits[side]), sign * np.inf, limits[side])
    return limits["below"], limits["above"]


def list_model_covariates(model: Model, records: Records) -> list[str]:
    """Return the non-constant columns that the model reads, other than NONMEM data items."""
    selectors = list_column_names(model, covariates.list_selector_exprs(model))
    names = list_column_names(model, covariates.list_prediction_exprs(model))
    skipped = {*ITEMS, *list_computed_columns(model), *selectors}
    return [x for x in names if x not in skipped and pd.Series(records.columns[x]).nunique() > 1]


def list_required_covariates(model: Model) -> list[str]:
    """Return the columns that new data must supply, other than NONMEM data items."""
    names = list_column_names(model, covariates.list_prediction_exprs(model))
    names = list(dict.fromkeys(names + list_source_columns(model.data.computed)))
    supplied = (*ITEMS, *list_computed_columns(model), *model.data.computed)
    return [name for name in names if name not in supplied]


def find_dose_columns(model: Model, fitted: Records) -> list[str]:
    """Return the model's covariates that are named like a dose, or that equal AMT."""
    is_dose = fitted.amt > 0
    varies = len(np.unique(fitted.amt[is_dose])) > 1  # otherwise equality may be a coincidence
    return [
        name
        for name in list_required_covariates(model)
        if re.search("dose", name, re.IGNORECASE)
        or (varies and np.array_equal(fitted.columns[name][is_dose], fitted.amt[is_dose]))
    ]


def tabulate_candidate_covariates(model: Model, records: Records) -> pd.DataFrame:
    """Return one row per subject, with a summary of each column that varies between subjects."""
    exprs = [*covariates.list_selector_exprs(model), *covariates.list_censoring_exprs(model)]
    not_covariates = {*ITEMS, *list_column_names(model, exprs), "PRED", "IPRED", "TAD"}
    skipped = {model.data.columns.get(name, name).casefold() for name in not_covariates}
    candidates = {}
    for header in records.table.columns.drop_duplicates(keep=False):
        if header.casefold() not in skipped:
            values = get_column(model, records, header)
            by_subject = values.groupby(records.subject)
            is_number = values.dtype.kind == "f"
            if is_number and _is_function_of_dv(values, records):
                continue
            if is_number and values.nunique() <= MAX_CATEGORICAL_LEVELS:
                summary = by_subject.max()  # such as "ever had antibodies"
            else:
                summary = by_subject.median() if is_number else by_subject.first()
            if summary.nunique() > 1 and (is_number or summary.nunique() <= MAX_CATEGORICAL_LEVELS):
                candidates[header] = summary
    return pd.DataFrame(candidates)


def _is_function_of_dv(values: "pd.Series[float]", records: Records) -> bool:
    """Whether a column has the order of DV, as its logarithm or a copy in other units does."""
    pairs = pd.DataFrame({"x": values, "dv": records.dv})[records.observed].dropna()
    return bool(abs(pairs.corr("spearman").to_numpy()[0, 1]) > 0.995)


def find_column_header(model: Model, records: Records, name: str) -> str | None:
    """Return the file header that matches `name`, or None if there is no unique match."""
    headers = match_headers(model.data.columns.get(name, name), list(records.table.columns))
    return headers[0] if len(headers) == 1 else None


def get_column(model: Model, records: Records, name: str) -> "pd.Series[Any]":
    """Return the column as numbers if all cells parse, else as text; NaN where missing."""
    if name in records.columns:
        return pd.Series(records.columns[name])
    if (header := find_column_header(model, records, name)) is None:
        known = ", ".join(records.table.columns)
        raise InputError(f"The fit's data have no column {name}. They have {known}.")
    cells = Column.from_cells(header, records.table[header])
    return pd.Series(cells.levels).mask(cells.missing)


def split_strata(model: Model, records: Records, name: str) -> dict[str, Mask]:
    """Return a row mask for each level of a column; a continuous one is split at its median."""
    values = get_column(model, records, name)
    levels = sorted(values[records.observed].dropna().unique())
    if values.dtype.kind == "f" and len(levels) > MAX_CATEGORICAL_LEVELS:
        median = float(f"{values[records.observed].median():.3g}")
        masks = {f"{name} ≤ {median:g}": values <= median, f"{name} > {median:g}": values > median}
    elif len(levels) > 2 * MAX_CATEGORICAL_LEVELS:
        raise InputError(f"{name} has {len(levels)} labels, which is too many for strata.")
    else:
        masks = {f"{name} = {labels.format_level(level)}": values == level for level in levels}
    masks[f"{name} missing"] = values.isna()
    return {label: rows.to_numpy() for label, rows in masks.items() if rows[records.observed].any()}


def format_level(level: object) -> str:
    """Round to 4 significant digits, except an integer, which may be a code such as 20101."""
    is_fractional = isinstance(level, float) and not level.is_integer()
    return f"{level:.4g}" if is_fractional else labels.format_level(level)
