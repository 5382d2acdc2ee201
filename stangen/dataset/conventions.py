"""Columns with a conventional meaning in other tools: each is used, refused or in `data.unused`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from stangen.arrays import AnyArray, Ints, Mask
from stangen.dataset import covariates
from stangen.dataset.cells import Column
from stangen.dataset.covariates import list_censoring_exprs, list_prediction_exprs
from stangen.dataset.labels import find_categorical_columns, format_levels
from stangen.dataset.records import Items, Observations
from stangen.dataset.table import match_headers
from stangen.dataset.units import check_time_unit, get_time_unit
from stangen.dataset.view import ITEMS, DatasetView, get_compartment_numbers, list_column_names
from stangen.model.structure.analysis import list_endpoint_expressions
from stangen.model.tree import ONE, Expr

INFUSION_TIME_COLUMNS = ("TINF", "DUR")
INFUSION_TIME_SYNONYMS = ("DURATION", "INFDUR", "INFTIME", "INF_TIME", "INFUSION_DURATION")
ROUTE_COLUMNS = ("ADM", "ADMID", "ROUTE")
CENSORING_FLAGS = ("BLQ", "BQL", "BLOQ", "BLLOQ", "ALQ", "AQL", "ALOQ", "CENS", "CENSORING")
ENDPOINT_COLUMNS = ("CMT", "DVID", "YTYPE", "OBSID")
DOSE_COLUMNS = (*INFUSION_TIME_COLUMNS, *INFUSION_TIME_SYNONYMS, *ROUTE_COLUMNS)
DOSE_AND_CENSORING_COLUMNS = (*DOSE_COLUMNS, *CENSORING_FLAGS, "LIMIT")
RATE_RELATIVE_TOLERANCE = 0.02  # RATE and TINF are each rounded in a file that has both
_FALSE_TEXT = ("N", "NO", "F")


def find_set_rows(column: Column) -> Mask:
    is_false_text = column.map_cells(lambda cell: cell.upper() in _FALSE_TEXT)
    return np.asarray(~column.missing & (column.numbers != 0) & ~is_false_text)


def find_columns(view: DatasetView, names: Iterable[str]) -> list[Column]:
    """Every match, as a duplicate header is an error only in a column that is read."""
    matches = [match_headers(view.get_header(name), view.table.headers) for name in names]
    return [column for column in view.table.columns if column.header in chain(*matches)]


def _find_unread_columns(
    view: DatasetView, names: Iterable[str], exprs: list[Expr]
) -> Iterator[tuple[str, Column]]:
    """Yield the columns in `names` that are not items, read by `exprs`, or in `data.unused`."""
    covered_names = [*list_column_names(view.model, exprs), *view.model.data.unused]
    for name in names:
        items = [item for item in ITEMS if item != name]
        for column in find_columns(view, [name]):
            if column not in find_columns(view, covered_names + items):
                yield name, column


def _format_unused_hint(name: str) -> str:
    return f"If the model deliberately leaves it out, set data.unused: data: {{unused: [{name}]}}."


def apply_infusion_times(view: DatasetView, items: Items) -> Items:
    """Give each dose with a TINF or DUR the rate AMT / TINF."""
    model, rate = view.model, items.rate.copy()
    is_dose, exprs = items.amt > 0, list_prediction_exprs(model)
    for name, column in _find_unread_columns(view, INFUSION_TIME_COLUMNS, exprs):
        hint = _format_unused_hint(name)
        is_infusion = is_dose & (column.numbers > 0)
        view.add_error(
            is_dose & (column.non_numeric | (column.numbers < 0)),
            f"{column.header} is a dose's infusion time, so it must be a number of 0 or more. "
            f"{hint}",
            column.text,
        )
        if not is_infusion.any():
            continue
        time_unit = model.data.time_unit or get_time_unit(view.get_column("TIME"))
        check_time_unit(view, column, time_unit)
        implied_rate = items.amt / np.where(is_infusion, column.numbers, np.inf)
        view.add_error(
            is_infusion & (rate != 0) & ~np.isclose(rate, implied_rate, RATE_RELATIVE_TOLERANCE, 0),
            f"AMT / {column.header} disagrees with the dose's RATE or other infusion time. "
            f"Correct or clear one of them. {hint}",
            column.text,
        )
        is_applied = is_infusion & (rate == 0)
        for route in model.routes:
            if route.bioavailability not in (None, ONE) and not route.always_zero_order:
                view.add_error(
                    is_applied & (items.cmt == route.number),
                    f"The bioavailability of {route.name} could scale the infusion's rate or its "
                    f"{column.header}. To keep the time, give the compartment duration: {name} and "
                    "these doses RATE -2; to keep the rate, state it in RATE.",
                    column.text,
                )
        rate[is_applied] = implied_rate[is_applied]
        if is_applied.any():
            view.notes.append(f"Doses infused over {column.header}: {is_applied.sum():,}.")
    return replace(items, rate=rate)


def check_dose_columns(view: DatasetView, items: Items) -> None:
    model, is_dose = view.model, items.amt > 0
    if view.is_stored or not model.routes:
        return
    exprs = list_prediction_exprs(model)
    for name, column in _find_unread_columns(view, INFUSION_TIME_SYNONYMS, exprs):
        view.add_error(
            is_dose & (items.rate == 0) & find_set_rows(column),
            f"{column.header} is set on a dose that would be a bolus. If it is the infusion time, "
            f"set data: {{columns: {{TINF: {name}}}}}. {_format_unused_hint(name)}",
            column.text,
        )
    for name, column in _find_unread_columns(view, ROUTE_COLUMNS, exprs):
        rows = is_dose & ~column.missing
        is_mixed = _find_mixed_rows(_get_levels(column), rows, [items.cmt, items.rate != 0])
        if not view.has_column("CMT") and len(model.routes) > 1 and name != "ROUTE":
            is_mixed |= rows & (column.numbers > 1)
        view.add_error(
            is_mixed,
            f"{column.header} gives a route of administration that CMT does not. Give each route "
            f"its CMT, as with data: {{columns: {{CMT: {name}}}}}. {_format_unused_hint(name)}",
            column.text,
        )
    if not view.has_column("RATE"):
        _check_absent_rate(view, items)
    if view.fitted is not None and not view.has_column("CMT") and view.fitted.cmt.any():
        view.add_error(
            is_dose & ~np.isin(items.cmt, view.fitted.cmt),
            "There is no CMT column, so the dose would enter the first compartment, which no "
            "fitted dose did. Add CMT.",
        )


def _check_absent_rate(view: DatasetView, items: Items) -> None:
    """A compartment's duration or rate applies only through RATE."""
    for route in view.model.routes:
        for code, key, expr in ((-1, "rate", route.rate), (-2, "duration", route.duration)):
            if expr is None or route.always_zero_order:
                continue
            is_expected = view.evaluate_expr(expr) > 0 if view.is_data(expr) else ~view.all_rows
            if (fitted := view.fitted) is not None:
                is_expected[:] = np.any((fitted.cmt == route.number) & (fitted.rate == code))
            view.add_error(
                (items.amt > 0) & (items.cmt == route.number) & (items.rate == 0) & is_expected,
                f"There is no RATE column, so the dose would be a bolus and the {key} of "
                f"{route.name} would not apply. Add RATE: {code} to apply it, or 0 for a bolus.",
            )


def check_censoring_columns(view: DatasetView, observations: Observations, evid: Ints) -> None:
    model, is_censored = view.model, observations.is_any_censored
    if view.is_stored:
        return
    is_uncensored = (evid == 0) & (view.get_values("MDV") == 0) & ~is_censored
    is_uncensored &= observations.endpoint >= 0
    if view.fitted is not None:  # in new data, only a measured DV can be conditioned on
        is_uncensored &= ~np.isnan(observations.dv)
    exprs = list_prediction_exprs(model) + covariates.list_selector_exprs(model)
    rule_columns = find_columns(view, list_column_names(model, list_censoring_exprs(model)))
    for name, column in _find_unread_columns(view, CENSORING_FLAGS, exprs):
        is_set = find_set_rows(column)
        if column in rule_columns and np.any(is_censored & (column.numbers == 0)):
            continue  # 0 does not mean "measured" in this column
        if column in find_columns(view, covariates.list_limit_columns(model)):
            continue
        view.add_error(
            is_uncensored & is_set,
            f"{column.header} is set on an observation that no censored rule selects. Add one to "
            f"the endpoint, as in censored: {{when: {name} == 1, below: LLOQ}}, or set MDV to 1. "
            + _format_unused_hint(name),
            column.text,
        )
    errors = [endpoint.error for endpoint in model.endpoints]
    is_positive_dv = [bool(error and error.model.requires_positive_dv) for error in errors]
    # A LIMIT of 0 is redundant where the error model requires DV > 0.
    zero_matters = is_censored & ~np.isin(observations.endpoint, np.flatnonzero(is_positive_dv))
    for name, column in _find_unread_columns(view, ["LIMIT"], exprs + list_censoring_exprs(model)):
        view.add_error(
            (is_uncensored | is_censored) & find_set_rows(column)
            | (zero_matters & (column.numbers == 0)),
            f"{column.header} bounds a censoring interval, and the spec does not read it. Use it "
            f"in censored or log_likelihood. {_format_unused_hint(name)}",
            column.text,
        )


def _get_levels(column: Column) -> AnyArray:
    """Numbers where cells are numeric, so that 1 and 1.0 are one level."""
    return np.where(np.isnan(column.numbers), column.text, column.numbers.astype(object))


def _find_mixed_rows(levels: AnyArray, rows: Mask, keys: list[AnyArray]) -> Mask:
    """The `rows` whose level differs from the first among those with the same `keys`."""
    codes = pd.Series(pd.factorize(levels)[0]).where(rows)
    groups = [pd.factorize(key)[0] for key in keys]
    return np.asarray(rows & (codes != codes.groupby(groups).transform("first")))


def find_pooled_rows(
    view: DatasetView, observations: Observations
) -> Iterator[tuple[str, Column, str, Mask]]:
    """Yield (name, column, description, rows) where one endpoint pools a column's levels."""
    model = view.model
    numbers = get_compartment_numbers(model)
    for index, endpoint in enumerate(model.endpoints):
        exprs = list_endpoint_expressions(endpoint) + ([endpoint.when] if endpoint.when else [])
        # A prediction that branches on another column may distinguish the rows by it.
        keys = [observations.endpoint]
        keys += [view.get_column(name).text for name in find_categorical_columns(model, exprs)]
        for name, column in _find_unread_columns(view, ENDPOINT_COLUMNS, exprs):
            levels = _get_levels(column)
            rows = observations.find_observed_rows(index) & ~column.missing
            if name == "CMT":  # 0 is NONMEM's default compartment
                levels = np.array([numbers.get(level, level) for level in levels], dtype=object)
                rows &= column.numbers != 0
            if (is_mixed := _find_mixed_rows(levels, rows, keys)).any():
                level_list = format_levels(pd.unique(levels[rows]))
                description = f"{endpoint.name} differ in {column.header} ({level_list})"
                yield name, column, description, is_mixed


def check_pooled_endpoints(view: DatasetView, observations: Observations) -> None:
    if view.is_stored:
        return
    for name, column, description, rows in find_pooled_rows(view, observations):
        view.add_error(
            rows,
            f"The observations of {description}, so they may measure different quantities. Give "
            f"each its own endpoint, with a when on {name}. {_format_unused_hint(name)}",
            column.text,
        )
