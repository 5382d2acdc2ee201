"""The `predict` command."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from stangen.analysis import draws as joint_draws
from stangen.analysis.prediction.candidates import recommend_doses
from stangen.analysis.prediction.datasets import build_row_draws
from stangen.analysis.prediction.formulas import TIME_ABOVE
from stangen.analysis.prediction.metrics import METRICS
from stangen.analysis.prediction.tables import PredictionTables, select_endpoints, select_intervals
from stangen.commands.draw_files import validate_draws_path, write_draws
from stangen.commands.inputs import DataSource, PathLike, load_records, select_runtime
from stangen.commands.outputs import validate_output_path, write_table
from stangen.errors import InputError
from stangen.fits.storage import Fit, open_fit
from stangen.runtime.interface import RuntimeChoice
from stangen.spec.expression import extract_names

if TYPE_CHECKING:
    import xarray as xr

log = logging.getLogger(__name__)

MIN_DRAWS = 20


def predict(
    fit: PathLike | Fit,
    output: PathLike | None = None,
    *,
    data: DataSource = None,
    known: bool = False,
    condition: bool = False,
    typical: bool = False,
    step: float | None = None,
    until: float | None = None,
    exposure: bool = False,
    doses: Sequence[int] = (),
    targets: Sequence[str] = (),
    metrics: Sequence[str] = (),
    candidates: Sequence[float] = (),
    attainment: float | None = None,
    endpoint: str | None = None,
    interval: float = joint_draws.DEFAULT_INTERVAL,
    save_draws: PathLike | None = None,
    return_draws: bool = False,
    draws: int = 1000,
    seed: int = 0,
    runtime: RuntimeChoice = "auto",
) -> "pd.DataFrame | xr.Dataset":
    """Predict from a fit: on the data rows, on a time grid, or by dosing interval.

    Parameters
    ----------
    fit
        A fit directory or a `Fit`.
    output
        CSV file to write. Default: write nothing.
    data
        A data file or a DataFrame of new subjects or regimens. Default: the fitted data.
    known
        The IDs in `data` are fitted subjects, and keep their random effects.
    condition
        Condition the random effects of new subjects on their observations in `data`.
    typical
        Set every random effect to 0, so that the intervals show only the posterior uncertainty.
    step
        Predict on a time grid with this spacing.
    until
        End time of the grid, or of a last dosing interval that has no II.
    exposure
        Compute AUC, Cavg, Cmax, Tmax and Ctrough by dosing interval.
    doses
        The dosing intervals to report, counted from 1, or back from -1. Implies `exposure`.
    targets
        Conditions such as "Ctrough > 10". Each adds a column with its probability.
    metrics
        Further exposure metrics, such as "time_above(2)" or "AUC / MIC". Implies `exposure`.
    candidates
        Amounts to try for the doses after each subject's last observation. The one most likely
        to meet all `targets` in the last interval is marked as `recommended`.
    attainment
        Recommend the lowest candidate that meets the targets with this probability.
    endpoint
        Name of the endpoint to predict. Default: all.
    interval
        Probability of the central intervals.
    save_draws
        A .nc or .parquet file to write the draws to.
    return_draws
        Return the draws instead of the table.
    draws
        Number of posterior draws to use.
    seed
        Random seed.
    runtime
        As in `stangen.fit`.

    Returns
    -------
    DataFrame or xarray.Dataset
        Medians and intervals; with `return_draws`, each quantity by draw and row.

    Examples
    --------
    >>> import stangen
    >>> table = stangen.predict("fits/oral_one", step=12, until=24, draws=50)
    >>> table.loc[table["ID"] == table["ID"][0], "TIME"].tolist()
    [0.0, 12.0, 24.0]
    """
    targets = [targets] if isinstance(targets, str) else targets
    metrics = [metrics] if isinstance(metrics, str) else metrics
    has_exposure_target = any(extract_names(x) & {*METRICS, TIME_ABOVE} for x in targets)
    exposure = exposure or bool(doses or metrics or len(candidates)) or has_exposure_target
    usage_errors = {
        "--known and --condition need --data.": data is None and (known or condition),
        "--condition is for new subjects. To add to a fitted one, refit.": known and condition,
        "--typical has no random effects to keep or update.": typical and (known or condition),
        "--candidates needs --data and a --target.": len(candidates)
        and (data is None or not targets),
        "--candidates applies to one --dose.": len(candidates) and len(doses) > 1,
        "--candidates must be amounts of 0 or more.": not all(0 <= x < np.inf for x in candidates),
        "--attainment needs --candidates.": attainment is not None and not len(candidates),
        "--attainment must be above 0 and at most 1.": attainment is not None
        and not 0 < attainment <= 1,
        "--step gives a time grid, and exposure is by interval. Ask for one at a time.": (
            exposure and step is not None
        ),
        "--step must be above 0.": step is not None and not 0 < step < np.inf,
        "--until needs --step or --exposure.": until is not None and step is None and not exposure,
        "--until must be a finite time.": until is not None and not np.isfinite(until),
        "--dose counts from 1, or back from -1 for the last.": 0 in doses,
        f"--draws must be {MIN_DRAWS} or more.": draws < MIN_DRAWS,
    }
    for message in filter(usage_errors.get, usage_errors):
        raise InputError(message)
    joint_draws.get_quantile_levels(interval)

    saved, rng = select_runtime(open_fit(fit), runtime), np.random.default_rng(seed)
    inputs = [data, *saved.files]
    if output is not None:
        validate_output_path(output, inputs)
    if save_draws is not None:
        validate_draws_path(save_draws, inputs)
    endpoints = select_endpoints(saved.model, endpoint, need_prediction=exposure)
    for warning in list_fit_warnings(saved):
        log.warning("%s", warning)
    if data is None:
        records, joint = saved.records, joint_draws.load_fitted_draws(saved, draws)
    else:
        records = load_records(saved.model, data, need_dv=False, fitted=saved.records)
        if not known and set(records.subject_ids) & set(saved.records.subject_ids):
            log.info("Some IDs are also in the fit. They count as new subjects without --known.")
        draw_subjects = joint_draws.match_known_subjects if known else joint_draws.draw_new_subjects
        if condition:
            from stangen.analysis.prediction import conditioning  # SciPy is slow to import

            joint = conditioning.condition_on_observations(saved, records, draws, rng)
        else:
            joint = draw_subjects(saved, records, draws, rng)

    joint = joint.remove_effects() if typical else joint
    tables = PredictionTables(joint, endpoints, rng, targets, interval)
    tables.samples = [] if return_draws or save_draws is not None else None
    if len(candidates):
        intervals = select_intervals(records, doses or [-1], until)
        table = recommend_doses(tables, records, intervals, metrics, candidates, attainment)
    elif exposure:
        table = tables.predict_exposure(records, select_intervals(records, doses, until), metrics)
    elif step is not None:
        table = tables.predict_grid(records, step, until)
    else:
        table = tables.predict_rows(records)
    if output is not None:
        write_table(output, table, inputs)
    if tables.samples is None:
        return table
    rows = table.index if exposure or step else tables.select_rows(records)
    dataset = build_row_draws(table.loc[rows], tables.samples)
    if save_draws is not None:
        write_draws(save_draws, dataset, inputs)
    return dataset if return_draws else table


def list_fit_warnings(fit: Fit) -> list[str]:
    is_prior = fit.metadata.prior_only
    warnings = {
        f"{fit.path} has not converged, so do not rely on these predictions.": not fit.converged,
        f"{fit.path} is drawn from the prior, so these are prior predictions.": is_prior,
    }
    return [message for message, applies in warnings.items() if applies]
