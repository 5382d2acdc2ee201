"""Observation records: endpoint assignment, censoring and validation of DV."""

import re

import numpy as np

from stangen.arrays import Floats, Ints, Mask
from stangen.dataset.limits import check_truncation, read_intervals
from stangen.dataset.records import Observations
from stangen.dataset.support import find_support_violations
from stangen.dataset.view import DatasetView, list_column_names
from stangen.model.model import Endpoint

CENSORED_TEXT = re.compile(r"[<>≤≥]|BLQ|BQL|LOQ|LOD|^N\.?[DQ]\.?$", re.IGNORECASE)


def read_observations(view: DatasetView, evid: Ints, need_dv: bool) -> Observations:
    column = view.get_column("DV")
    is_sample = evid == 0
    is_fitted = is_sample & (view.get_values("MDV") == 0)
    mdv_is_zero = view.get_column("MDV").numbers == 0
    if need_dv:
        _check_other_events(view, evid, mdv_is_zero)
    indices = _match_endpoints(view, is_fitted & ~column.missing if need_dv else is_fitted)
    censored, limit = _read_censoring(view, indices, is_sample, need_dv)
    low, high = read_intervals(view, indices, is_sample, censored, need_dv)
    is_interval = ~np.isnan(low)
    measured = is_fitted & (indices >= 0) & (censored == 0) & ~is_interval
    if need_dv:
        view.add_error(measured & column.missing & mdv_is_zero, "DV is missing, but MDV is 0.")
        if count := np.sum(measured & column.missing):
            view.notes.append(f"Rows with EVID 0 but no DV, which are not fitted: {count:,}.")
        measured &= ~column.missing
        flagged = column.non_numeric
        if flagged.any():
            flagged &= column.match_cells(CENSORED_TEXT)
        if (unhandled := measured & flagged).any():
            view.add_error(
                unhandled,
                "DV marks a value beyond a limit. Tell the endpoint, as in censored: "
                f'{{when: DV == "{column.text[unhandled][0]}", below: LLOQ}} or '
                "{when: BLQ == 1, below: LLOQ}, where LLOQ is a number or a column.",
                column.text,
            )
        view.read_numbers("DV", measured & ~flagged)
    dv = column.numbers.copy()
    for index, endpoint in enumerate(view.model.endpoints):
        for invalid, cause in find_support_violations(view, endpoint, column.numbers):
            rows = measured & (indices == index) & invalid
            if need_dv:
                view.add_error(rows, cause, column.text)
            dv[rows] = np.nan  # in a design, a placeholder such as 0
    observations = Observations(
        dv=np.where(is_interval, (low + high) / 2, dv),
        endpoint=indices,
        observed=measured | (censored != 0) | is_interval,
        censored=censored,
        limit=limit,
        interval_low=low,
        interval_high=high,
    )
    check_truncation(view, observations, need_dv)
    return observations


def _check_other_events(view: DatasetView, evid: Ints, mdv_is_zero: Mask) -> None:
    column = view.get_column("DV")
    is_default = view.get_column("EVID").missing & view.get_column("MDV").missing
    view.add_error(
        (evid > 0) & (np.nan_to_num(column.numbers) != 0) & (mdv_is_zero | is_default),
        "A dose or other event also holds a DV. Give the observation its own row, before or "
        "after the event, or set MDV to 1.",
        column.text,
    )


def _match_endpoints(view: DatasetView, rows: Mask) -> Ints:
    endpoints = view.model.endpoints
    if not endpoints:
        return np.full(view.row_count, -1)
    matches = np.ones((len(endpoints), view.row_count), bool)
    for index, endpoint in enumerate(endpoints):
        if endpoint.when is not None:
            role = f"the endpoint {endpoint.name}"
            matches[index] = view.evaluate_condition(endpoint.when, rows, role)
    match_count = matches.sum(axis=0)
    names = ", ".join(endpoint.name for endpoint in endpoints)
    view.add_error(
        rows & (match_count > 1),
        f"The observation matches more than one of the endpoints {names}. "
        "Give each a when that selects only its rows.",
    )
    unmatched = rows & (match_count == 0)
    if len(endpoints) > 1:
        view.add_error(
            unmatched,
            f"The observation matches none of the endpoints {names}. "
            "Widen a when, set MDV to 1, or leave it out with data: {ignore: ...}.",
        )
    elif unmatched.any():
        view.notes.append(f"Observations that {names} does not select: {unmatched.sum():,}.")
    return np.where(match_count == 1, matches.argmax(axis=0), -1)


def _read_censoring(
    view: DatasetView, indices: Ints, is_sample: Mask, need_dv: bool
) -> tuple[Ints, Floats]:
    censored = np.zeros(view.row_count, dtype=np.int64)
    limit = np.full(view.row_count, np.nan)
    for index, endpoint in enumerate(view.model.endpoints):
        candidates = is_sample & (indices == index)
        for rule in endpoint.censoring:
            names = list_column_names(view.model, [rule.when, rule.limit])
            if not need_dv and not all(map(view.has_column, set(names) - view.resolved.keys())):
                continue  # a design for new subjects has no flags yet
            role = f"censoring of {endpoint.name}"
            rows = candidates & view.evaluate_condition(rule.when, candidates, role)
            view.add_error(rows & (censored != 0), "The row matches two censoring rules.")
            censored[rows] = -1 if rule.side == "below" else 1
            limit[rows] = view.evaluate_expr(rule.limit)[rows]
            _check_limit(view, endpoint, rows, limit)
    return censored, limit


def _check_limit(view: DatasetView, endpoint: Endpoint, rows: Mask, limit: Floats) -> None:
    cause = f"The censoring limit of {endpoint.name} is missing or not a number."
    view.add_error(rows & ~np.isfinite(limit), cause)
    if endpoint.error and endpoint.error.model.requires_positive_dv:
        description = f"the {endpoint.error.model.name} error of {endpoint.name}"
        cause = f"The censoring limit must be above 0 for {description}."
        view.add_error(rows & (limit <= 0), cause, limit)
