"""Simulates the events of a hazard endpoint, and inserts them into the records."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from stangen.analysis.columns import find_column_header, get_row_values
from stangen.analysis.draws import JointDraws
from stangen.analysis.prediction.design import insert_sample_rows
from stangen.arrays import Floats, Ints
from stangen.dataset.covariates import list_selector_exprs
from stangen.dataset.doses import find_first_rows
from stangen.dataset.events import find_last_of_subject
from stangen.dataset.records import Records
from stangen.dataset.view import DOSE_ITEMS, list_column_names
from stangen.errors import InputError, StangenError
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Model

GRID_SIZE = 200  # intervals of follow-up, within each of which the hazard counts as constant
_MAX_EVENTS = 2_000_000
_START_ROW = {"evid": 2, "observed": False, "endpoint": -1, "dv": np.nan}
_START_ROW |= dict.fromkeys(["amt", "cmt", "rate", "ii", "addl", "ss", "censored"], 0)


@dataclass(frozen=True, eq=False)
class SimulatedEvents:
    """An element for each event, sorted by draw, subject and time."""

    draw: Ints
    subject: Ints
    time: Floats


def list_event_endpoints(model: Model) -> list[int]:
    return [index for index, endpoint in enumerate(model.endpoints) if endpoint.events]


def find_end_rows(records: Records, endpoint: int) -> Ints:
    """Return the row that ends the follow-up of each subject that has one."""
    return np.flatnonzero(
        find_last_of_subject(records.subject, records.find_observed_rows(endpoint))
    )


def find_start_times(model: Model, records: Records) -> Floats:
    first = np.flatnonzero(find_first_rows(records.subject))
    if model.initial_time is None:
        return np.asarray(records.time[first])
    start = evaluate_expression(model, model.initial_time, get_row_values(records, first))
    return np.asarray(start + np.zeros(len(first)))


def _insert_rows(
    model: Model, records: Records, subject: Ints, time: Floats, endpoint: int
) -> tuple[Records, Ints]:
    """As `insert_sample_rows`, also between `initial_time` and a subject's first record."""
    first = np.flatnonzero(find_first_rows(records.subject))
    padded = records.copy_rows(np.sort(np.r_[first, np.arange(len(records.time))]))
    starts = first + np.arange(len(first))
    for name, value in (_START_ROW | {"time": find_start_times(model, records)}).items():
        getattr(padded, name)[starts] = value
    extended, rows = insert_sample_rows(model, padded, subject, time, endpoint)
    retained = np.flatnonzero(~find_first_rows(extended.subject))
    return extended.copy_rows(retained), np.searchsorted(retained, rows)


def simulate_events(
    draws: JointDraws,
    records: Records,
    endpoint: int,
    rng: np.random.Generator,
    end_times: Floats | None = None,
    grid_size: int = GRID_SIZE,
) -> SimulatedEvents:
    """Invert the cumulative hazard, up to `end_times` or else to the rows of `find_end_rows`."""
    model, end_rows = draws.model, find_end_rows(records, endpoint)
    process, subjects = model.endpoints[endpoint].events, records.subject[end_rows]
    assert process is not None
    ends = records.time[end_rows] if end_times is None else end_times
    grid = np.linspace(find_start_times(model, records)[subjects], ends, grid_size + 1, axis=1)
    endpoints = list(model.endpoints)
    endpoints[endpoint] = replace(endpoints[endpoint], prediction=process.cumulative_hazard)
    draws, parts = replace(draws, model=replace(model, endpoints=tuple(endpoints))), []
    for batch in draws.iter_batches(len(subjects), grid_size):
        times, points = grid[batch], subjects[batch].repeat(grid_size)
        extended, rows = _insert_rows(model, records, points, times[:, 1:].ravel(), endpoint)
        integral = draws.evaluate_rows(extended, rows, rng)["ipred"].reshape(
            draws.size, -1, grid_size
        )
        integral = np.pad(np.nan_to_num(integral), ((0, 0), (0, 0), (1, 0)))
        draw, index, level = _draw_levels(integral[..., -1], process.is_repeated, rng)
        # The integral is nondecreasing, so bisect for the cell in which it passes each level.
        low, high = np.zeros_like(draw), np.full_like(draw, grid_size)
        for _ in range(grid_size.bit_length()):
            middle = (low + high) // 2
            is_below = integral[draw, index, middle] <= level
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        before, after = integral[draw, index, low], integral[draw, index, high]
        step = times[index, high] - times[index, low]
        time = times[index, low] + step * (level - before) / (after - before)
        parts.append((draw, subjects[batch][index], time))
    draw, subject, time = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((time, subject, draw))
    return SimulatedEvents(draw[order], subject[order], time[order])


def _draw_levels(
    totals: Floats, is_repeated: bool, rng: np.random.Generator
) -> tuple[Ints, Ints, Floats]:
    """Return the row and column in `totals` of each event, and its cumulative hazard."""
    if not is_repeated:
        levels = rng.exponential(size=totals.shape)
        draw, index = np.nonzero(levels < totals)
        return draw, index, levels[draw, index]
    if totals.sum() > _MAX_EVENTS:
        raise StangenError(
            f"The hazard gives over {_MAX_EVENTS:,} events. Check its units and priors."
        )
    cells = np.repeat(np.arange(totals.size), rng.poisson(totals).ravel())
    draw, index = np.divmod(cells, totals.shape[1])
    return draw, index, rng.random(len(cells)) * totals[draw, index]


def replace_events(
    model: Model, records: Records, endpoint: int, events: SimulatedEvents, draw: int
) -> Records:
    """Return the records, and their table, with the events of one draw in place of their own."""
    process, is_selected = model.endpoints[endpoint].events, events.draw == draw
    assert process is not None
    subject, time = events.subject[is_selected], events.time[is_selected]
    extended, rows = _insert_rows(model, records, subject, time, endpoint)
    end_rows, is_endpoint_row = find_end_rows(extended, endpoint), extended.endpoint == endpoint
    stop = np.full(len(records.subject_ids), np.inf)
    stop[subject] = np.inf if process.is_repeated else time
    is_late = is_endpoint_row & (extended.time > stop[extended.subject])
    is_scored = is_endpoint_row & (extended.observed | (extended.dv == 0))
    extended.dv[is_scored], extended.observed[is_endpoint_row] = 0, False
    extended.dv[rows], extended.dv[is_late] = 1, np.nan
    extended.observed[np.r_[rows, end_rows[~is_late[end_rows]]]] = True

    table = extended.table.reset_index(drop=True)
    subject_end_rows = end_rows[np.searchsorted(extended.subject[end_rows], subject)]
    selectors = list_column_names(model, list_selector_exprs(model))
    for name in (*selectors, *DOSE_ITEMS, "EVID", "MDV", "CMT", "DVID"):
        if header := find_column_header(model, records, name):
            table.loc[pd.Index(rows), header] = table[header].to_numpy()[subject_end_rows]
    if header := find_column_header(model, records, "MDV"):
        table[header] = table[header].mask(is_late & (extended.evid == 0), 1)
    header = model.data.columns.get("TIME", "TIME")
    if not np.array_equal(pd.to_numeric(records.table[header], errors="coerce"), records.time):
        raise InputError(
            "To simulate event times, TIME must hold numbers, not dates or clock times."
        )
    table[header] = extended.time
    header = model.data.columns.get("DV", "DV")
    table[header] = table.get(header, pd.Series(extended.dv)).mask(
        is_endpoint_row, pd.Series(extended.dv)
    )
    return replace(extended, table=table, columns={**extended.columns, "DV": extended.dv})
