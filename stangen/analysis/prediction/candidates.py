"""The choice of a patient's next doses among candidate amounts."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from stangen.analysis.columns import find_dose_columns
from stangen.analysis.prediction.tables import PredictionTables
from stangen.analysis.prediction.targets import select_best_candidate
from stangen.arrays import Mask
from stangen.dataset.doses import compute_dose_histories
from stangen.dataset.errors import make_data_error
from stangen.dataset.records import Records
from stangen.errors import InputError
from stangen.model.computed_columns import list_source_columns
from stangen.model.model import Model

log = logging.getLogger(__name__)


def recommend_doses(
    tables: PredictionTables,
    records: Records,
    intervals: pd.DataFrame,
    metrics: Sequence[str],
    amounts: Sequence[float],
    required: float | None,
) -> pd.DataFrame:
    """Return the exposure of each subject's one interval at each amount, on the same draws."""
    model, rows = tables.draws.model, intervals["record"].to_numpy()
    if len(tables.endpoints) > 1:
        raise InputError("--candidates needs the --endpoint that the targets apply to.")
    derived = [name for name in ("AMT", "RATE") if name in list_source_columns(model.data.computed)]
    if names := find_dose_columns(model, records) or (derived and list(model.data.computed)):
        raise InputError(f"--candidates changes only AMT, and not {names[0]}, which holds a dose.")
    is_planned = find_planned_doses(records)
    if not is_planned[rows].all():
        cause = (
            "--candidates replaces the dose records after a subject's last observation, and this "
            "one is before it. Add the planned doses as new rows at the end."
        )
        raise make_data_error(records, rows[~is_planned[rows]], cause)
    if len(tables.targets) > 1:
        tables = replace(
            tables, targets=[*tables.targets, " and ".join(f"({x})" for x in tables.targets)]
        )
    parts = [
        tables.predict_exposure(_replace_amounts(model, records, is_planned, x), intervals, metrics)
        for x in sorted(set(amounts))
    ]
    probabilities = np.array([part.iloc[:, -1] for part in parts])
    best = select_best_candidate(probabilities, required)
    for index, part in enumerate(parts):
        part["recommended"] = best == index
    if len(rows) == 1:
        amount, probability = sorted(set(amounts))[best[0]], probabilities[best[0], 0]
        log.info("Recommended amount: %g, with a probability of %.2f.", amount, probability)
    if count := np.sum(probabilities.max(axis=0) < (required or 0.5)):
        log.warning("For %d subjects no candidate has a probability of %g.", count, required or 0.5)
    return pd.concat(parts, ignore_index=True)


def find_planned_doses(records: Records) -> Mask:
    """Return a mask of the dose records after each subject's last observation."""
    rows = np.arange(len(records.time))
    is_measured = records.observed & ((records.censored != 0) | ~np.isnan(records.dv))
    last_measured = np.full(len(records.subject_ids), -1)
    np.maximum.at(last_measured, records.subject[is_measured], rows[is_measured])
    return np.asarray((records.amt > 0) & (rows > last_measured[records.subject]))


def _replace_amounts(model: Model, records: Records, rows: Mask, amount: float) -> Records:
    """Each infusion keeps its duration."""
    amounts, rates = np.where(rows, amount, records.amt), records.rate.copy()
    is_infused = rows & (rates > 0)
    rates[is_infused] *= amount / records.amt[is_infused]
    changed = replace(records, amt=amounts, rate=rates)
    columns = {**records.columns, "AMT": amounts, **compute_dose_histories(model, changed)}
    columns |= {"RATE": rates} if "RATE" in columns else {}
    table = records.table.assign(**{model.data.columns.get("AMT", "AMT"): amounts})
    return replace(changed, columns=columns, table=table)
