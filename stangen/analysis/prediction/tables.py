"""Tables of predictions: on the data's rows, on a time grid, or by dosing interval."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from stangen.analysis.columns import list_model_covariates
from stangen.analysis.draws import (
    DEFAULT_INTERVAL,
    JointDraws,
    build_quantile_columns,
    compute_quantiles,
)
from stangen.analysis.prediction import design
from stangen.analysis.prediction.exposure import iter_exposure_batches
from stangen.analysis.prediction.formulas import EXPOSURE_QUANTITIES, Formula
from stangen.analysis.prediction.targets import compute_probability, parse_options, select_cells
from stangen.arrays import Floats, Ints
from stangen.dataset import covariates
from stangen.dataset.errors import make_data_error
from stangen.dataset.records import Records
from stangen.dataset.table import RawDataset
from stangen.dataset.view import ITEMS, list_column_names
from stangen.errors import DataError, InputError
from stangen.model.model import Model

log = logging.getLogger(__name__)

ROW_QUANTITIES = ("IPRED", "DV")
_INTERVAL_HINT = "Give that dose an II, or pass --until for the end of its interval."


def select_endpoints(model: Model, name: str | None, *, need_prediction: bool) -> list[int]:
    usable = {
        endpoint.name: index
        for index, endpoint in enumerate(model.endpoints)
        if endpoint.prediction is not None or (endpoint.distribution and not need_prediction)
    }
    if not usable:
        raise InputError("No endpoint has a `prediction`. Add one to the spec, and fit again.")
    if name is not None and name not in usable:
        choices = ", ".join(usable)
        raise InputError(f"There is no endpoint {name} to predict. Choose from: {choices}.")
    return list(usable.values()) if name is None else [usable[name]]


@dataclass(eq=False)
class PredictionTables:
    """Tabulates quantiles and target probabilities. A list in `samples` keeps the draws."""

    draws: JointDraws
    endpoints: list[int]
    rng: np.random.Generator
    targets: Sequence[str] = ()
    interval: float = DEFAULT_INTERVAL
    samples: list[dict[str, Floats]] | None = None  # in the order of the predicted rows

    def select_rows(self, records: Records) -> Ints:
        """Return the data's rows that `predict_rows` predicts."""
        is_predictable = design.find_predictable_rows(self.draws.model, records)
        is_sample = records.observed | (np.isin(records.evid, (0, 2)) & is_predictable)
        return np.flatnonzero(is_sample & np.isin(records.endpoint, self.endpoints))

    def predict_rows(self, records: Records) -> pd.DataFrame:
        """Return the data with prediction columns on each row that is not a dose."""
        targets = parse_options("--target", self.targets, ROW_QUANTITIES, self.draws.model, records)
        rows = self.select_rows(records)
        if not rows.size:
            raise DataError(
                f"{records.source} has no row to predict. Add rows with EVID 0, or pass --step for "
                "a time grid, or --exposure."
            )
        summary = self._summarize_rows(records, rows, targets).set_axis(rows)
        return records.table.drop(columns=summary.columns, errors="ignore").join(summary)

    def predict_grid(self, records: Records, step: float, until: float | None) -> pd.DataFrame:
        model, tables = self.draws.model, []
        targets = parse_options("--target", self.targets, ROW_QUANTITIES, model, records)
        period, time = design.build_time_grid(records, step, until)
        for endpoint in self.endpoints:
            extended, rows = design.insert_sample_rows(model, records, period, time, endpoint)
            labels = design.build_period_labels(model, records, period)
            labels |= _build_endpoint_label(model, endpoint)
            labels[model.data.columns.get("TIME", "TIME")] = time
            summary = self._summarize_rows(extended, rows, targets)
            tables.append(_join_covariates(model, labels, extended, rows, summary))
        return pd.concat(tables, ignore_index=True)

    def predict_exposure(
        self, records: Records, intervals: pd.DataFrame, metric_texts: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Return the metrics of each row of `intervals`, from `select_intervals`."""
        model, tables = self.draws.model, []
        targets = parse_options("--target", self.targets, EXPOSURE_QUANTITIES, model, records)
        extras = parse_options("--metric", metric_texts, EXPOSURE_QUANTITIES, model, records)
        cells = select_cells([*targets, *extras], records, intervals["record"].to_numpy())
        levels = {
            name: x for formula in (*targets, *extras) for name, x in formula.thresholds.items()
        }
        thresholds = {name: level.evaluate(cells) for name, level in levels.items()}
        for endpoint in self.endpoints:
            batches = iter_exposure_batches(self.draws, records, intervals, endpoint, thresholds)
            for batch, metrics in batches:
                _validate_open_intervals(batch, metrics, targets, records)
                metrics["Ctrough"][:, batch["is_open"].to_numpy()] = np.nan
                rows, length = (
                    batch["record"].to_numpy(),
                    (batch["end"] - batch["start"]).to_numpy(),
                )
                cells, known = (
                    select_cells([*targets, *extras], records, rows),
                    {"interval": length},
                )
                metrics |= {x.text: x.evaluate(cells, metrics | known) for x in extras}
                summary = self._summarize_draws(metrics, targets, cells, known)
                labels = design.build_period_labels(model, records, batch["period"].to_numpy())
                labels |= _build_endpoint_label(model, endpoint)
                labels |= {name: batch[name].to_numpy() for name in ("dose", "start", "end")}
                labels[model.data.columns.get("AMT", "AMT")] = records.amt[rows]
                tables.append(_join_covariates(model, labels, records, rows, summary))
        return pd.concat(tables, ignore_index=True)

    def _summarize_rows(self, records: Records, rows: Ints, targets: list[Formula]) -> pd.DataFrame:
        tables, typical = [], self.draws.remove_effects()
        is_typical = not any(eta.any() for eta in self.draws.effects.values())
        for batch in self.draws.iter_batches(len(rows)):
            outputs = self.draws.evaluate_rows(records, rows[batch], self.rng)
            samples = {"IPRED": outputs["ipred"], "DV": outputs["replicate"]}
            table = self._summarize_draws(
                samples, targets, select_cells(targets, records, rows[batch]), {}
            )
            if not is_typical:
                outputs = typical.evaluate_rows(records, rows[batch], np.random.default_rng(0))
            table.insert(0, "PRED", compute_quantiles(outputs["ipred"])[1])
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def _summarize_draws(
        self,
        samples: dict[str, Floats],
        targets: list[Formula],
        cells: RawDataset,
        known: dict[str, Floats],
    ) -> pd.DataFrame:
        if self.samples is not None:
            self.samples.append(samples)
        columns: dict[str, Floats] = {}
        for name, values in samples.items():
            columns |= build_quantile_columns(name, values, self.interval)
        for target in targets:
            is_met = target.evaluate(cells, samples | known)
            columns[f"P({target.text})"] = compute_probability(np.atleast_2d(is_met))
        return pd.DataFrame(columns)


def select_intervals(records: Records, doses: Sequence[int], until: float | None) -> pd.DataFrame:
    """Return dosing intervals. `doses` indexes from 1, or from -1 backwards; empty means all."""
    intervals = design.find_dosing_intervals(records, until)
    if doses:
        from_end = -1 - intervals.groupby(records.subject[intervals["record"]]).cumcount(False)
        intervals = intervals[intervals["dose"].isin(doses) | from_end.isin(doses)]
    if (is_unknown := intervals["end"].isna()).any():
        cause = "The dosing is irregular, so the interval of the last dose has no known end."
        if doses:
            rows = intervals["record"][is_unknown].to_numpy()
            raise make_data_error(records, rows, f"{cause} {_INTERVAL_HINT}")
        log.warning("%s It is omitted in %d cases. %s", cause, is_unknown.sum(), _INTERVAL_HINT)
        intervals = intervals[~is_unknown]
    if intervals.empty:
        raise DataError(
            f"{records.source} has no such dosing interval. One runs from a dose to the next, "
            "or for II, or to the subject's last row or --until."
        )
    return intervals


def _validate_open_intervals(
    intervals: pd.DataFrame, metrics: dict[str, Floats], targets: list[Formula], records: Records
) -> None:
    """Reject a target whose value depends on where the rows after a single dose end."""
    names = {name for target in targets for name in target.quantities}
    is_rising = np.mean(metrics["Cmax"] <= metrics["Ctrough"], axis=0) > 0.5
    is_invalid = intervals["is_open"].to_numpy() & (is_rising | bool(names - {"Cmax", "Tmax"}))
    if names and is_invalid.any():
        raise make_data_error(
            records,
            intervals["record"].to_numpy()[is_invalid],
            f"A single dose has no dosing interval, so a target on {', '.join(sorted(names))} "
            f"would depend on the time of the subject's last row. {_INTERVAL_HINT}",
        )


def _join_covariates(
    model: Model, labels: dict[str, Any], records: Records, rows: Ints, summary: pd.DataFrame
) -> pd.DataFrame:
    """Put the data's columns between `labels` and `summary`, except those of one observation."""
    exprs = [*covariates.list_selector_exprs(model), *covariates.list_censoring_exprs(model)]
    per_record = {*ITEMS, *list_column_names(model, exprs)} - {
        *list_model_covariates(model, records)
    }
    skipped = {model.data.columns.get(name, name) for name in per_record} | {*summary.columns}
    cells = records.table.iloc[rows, ~records.table.columns.isin(skipped)].reset_index(drop=True)
    cells = cells.rename(columns={name: f"{name}_data" for name in labels})
    return pd.concat([pd.DataFrame(labels), cells, summary], axis=1)


def _build_endpoint_label(model: Model, endpoint: int) -> dict[str, str]:
    return {"endpoint": model.endpoints[endpoint].name} if model.endpoints[1:] else {}
