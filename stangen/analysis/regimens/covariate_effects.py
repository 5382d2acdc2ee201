"""The exposure of typical subjects at each covariate's extremes, relative to the median subject."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from stangen.analysis import columns, individuals
from stangen.analysis.draws import JointDraws, compute_quantiles, isolate_prediction
from stangen.analysis.prediction.design import find_dosing_intervals
from stangen.analysis.regimens.schedules import Schedule
from stangen.analysis.regimens.simulation import simulate_exposure
from stangen.dataset.cells import Column
from stangen.dataset.records import Records
from stangen.dataset.table import RawDataset
from stangen.inference.inits import build_zero_effects

FOREST_METRICS = ("AUC", "Cmax", "Ctrough")


@dataclass(frozen=True)
class TypicalRegimen:
    amount: float
    interval: float
    dose_count: float  # 0 for a steady state
    duration: float
    compartment: float


def find_typical_regimen(records: Records) -> TypicalRegimen | None:
    """Return the medians of the subjects' last doses, by their most common route."""
    intervals = find_dosing_intervals(records, None).dropna()
    rows = intervals["record"].to_numpy()
    doses = pd.DataFrame(
        {
            "amount": records.amt[rows],
            "interval": intervals["end"] - intervals["start"],
            "dose_count": (intervals.groupby("period").cumcount() + 1) * (records.ss[rows] == 0),
            "duration": intervals["infusion"] + np.minimum(records.rate[rows], 0),
            "compartment": records.cmt[rows],
        }
    )
    last = doses[doses["amount"] > 0].groupby(intervals["period"]).last()
    if last.empty:
        return None
    routes = last.groupby([last["compartment"], last["duration"].clip(upper=1e-9)])
    common = max((frame for _, frame in routes), key=len)
    regimen = TypicalRegimen(*common.quantile(0.5, interpolation="lower"))
    return replace(regimen, interval=float(f"{regimen.interval:.3g}"))  # nearer the nominal one


def compute_exposure_effects(
    draws: JointDraws, records: Records, endpoint: int, regimen: TypicalRegimen, interval: float
) -> pd.DataFrame:
    """Return covariate, contrast, metric, lower, median and upper for each ratio that varies."""
    model = isolate_prediction(draws.model, endpoint)
    baseline, levels = individuals.select_covariate_levels(records)
    names = columns.list_required_covariates(model)
    varied = [name for name in names if name not in columns.find_dose_columns(model, records)]
    changes = [
        (name, level) for name in varied for level in levels[name] if level != baseline[name]
    ]
    rows = []
    if changes:
        cells = pd.DataFrame([baseline, *(baseline | {name: level} for name, level in changes)])
        count = len(cells)
        table = [
            Column.from_cells(name, cells[name])
            for name in baseline
            if name in names or model.data.refuse
        ]
        subjects = RawDataset(
            "The covariate forest", "row", np.arange(count), table, np.zeros(count, bool)
        )
        schedule = Schedule(subjects, *(np.full((count, 1), x) for x in vars(regimen).values()))
        dosed = schedule.build_records(model, records)
        typical = JointDraws(model, draws.population, build_zero_effects(model, dosed, draws.size))
        metrics = simulate_exposure(typical, dosed, schedule, {}).metrics
        with np.errstate(all="ignore"):
            ratios = {
                x: metrics[x][:, 1:] / metrics[x][:, :1].astype(float) for x in FOREST_METRICS
            }
        for index, (name, level) in enumerate(changes):
            if any(np.any(np.abs(ratio[:, index] - 1) > 1e-6) for ratio in ratios.values()):
                contrast = " vs ".join(map(columns.format_level, (level, baseline[name])))
                rows += [
                    (name, contrast, metric, *compute_quantiles(ratio[:, index], interval))
                    for metric, ratio in ratios.items()
                ]
    return pd.DataFrame(
        rows, columns=["covariate", "contrast", "metric", "lower", "median", "upper"]
    )
