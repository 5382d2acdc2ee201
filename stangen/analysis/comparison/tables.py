"""Estimates, sampling diagnostics and LOO of several fits, and external estimates."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pandas as pd

from stangen.analysis.borrowing.assessment import tabulate_borrowing
from stangen.analysis.comparison import loo
from stangen.analysis.draws import DEFAULT_INTERVAL, get_quantile_levels
from stangen.dataset.table import read_table
from stangen.errors import DataError, InputError
from stangen.fits.storage import Fit


@dataclass(frozen=True)
class ComparisonData:
    estimates: pd.DataFrame  # by name; columns (label, mean | lower bound | upper bound), or NaN
    sampling: pd.DataFrame  # by fit
    loo: dict[str, pd.DataFrame]  # "observation" and "subject", each by fit
    units: dict[str, str]
    borrowing: pd.DataFrame  # by fit with a joint prior
    interval: float = DEFAULT_INTERVAL

    def to_frame(self) -> pd.DataFrame:
        """Return every number, unrounded, in long form."""
        parts = {"estimate": self.estimates.stack(0).swaplevel()}
        runs = {"sampling": self.sampling} | {f"loo_{k}": frame for k, frame in self.loo.items()}
        runs |= {"borrowing": self.borrowing} if len(self.borrowing) else {}
        for key, frame in runs.items():
            parts[key] = pd.DataFrame({"mean": frame.astype(float).stack()})
        table = pd.concat(parts, names=["section", "fit", "name"]).dropna(how="all")
        return table.rename(columns={"mean": "value"}).reset_index()


def compare_fits(
    columns: dict[str, Fit | pd.DataFrame], *, with_loo: bool, seed: int, interval: float
) -> ComparisonData:
    fits = {label: source for label, source in columns.items() if isinstance(source, Fit)}
    rankings = {}
    if with_loo:
        _validate_same_observations(fits)
        pointwise = {label: loo.compute_observation_loo(fit) for label, fit in fits.items()}
        rankings["observation"] = loo.compare_elpd(pointwise)
        if loo.tabulate_observations(next(iter(fits.values())))["ID"].nunique() > 1:
            pointwise = {label: loo.compute_subject_loo(fit, seed) for label, fit in fits.items()}
            rankings["subject"] = loo.compare_elpd(pointwise)
    tables = {
        label: _summarize_estimates(source, interval) if isinstance(source, Fit) else source
        for label, source in columns.items()
    }
    names = pd.Index([name for label in (*fits, *tables) for name in tables[label].index]).unique()
    sampling = pd.DataFrame.from_dict({k: _summarize_sampling(v) for k, v in fits.items()}, "index")
    units = {p.name: p.unit for fit in fits.values() for p in fit.model.parameters}
    estimates = pd.concat(tables, axis=1).reindex(names)
    return ComparisonData(estimates, sampling, rankings, units, tabulate_borrowing(fits), interval)


def _summarize_estimates(fit: Fit, interval: float) -> pd.DataFrame:
    draws = pd.DataFrame(fit.get_population_draws())
    bounds = {
        name: draws.quantile(x) for name, x in get_quantile_levels(interval).items() if x != 0.5
    }
    return fit.summary[["mean"]].assign(**bounds)


def _summarize_sampling(fit: Fit) -> dict[str, float]:
    ess, seconds = fit.summary["ess_bulk"].min(), fit.metadata.seconds.sample
    return {
        "converged": fit.converged,
        "rhat": fit.summary["rhat"].max(),
        "ess_bulk": ess,
        "ess_tail": fit.summary["ess_tail"].min(),
        "seconds": seconds,
        "ess_per_second": ess / seconds,
        "ess_per_1000_gradients": 1000 * ess / fit.metadata.gradients,
        "divergences": fit.metadata.divergences,
    }


def _validate_same_observations(fits: dict[str, Fit]) -> None:
    (first, expected), *others = ((k, loo.tabulate_observations(v)) for k, v in fits.items())
    for label, actual in others:
        if len(actual) != len(expected):
            detail = f"{len(expected):,} against {len(actual):,}"
        elif (differs := actual.to_numpy() != expected.to_numpy()).any():
            row, column = np.argwhere(differs)[0].tolist()
            subject, time = expected.to_numpy()[row, :2]
            detail = f"`{actual.columns[column]}` differs for subject {subject} at time {time:g}"
        else:
            continue
        raise InputError(
            f"{first} and {label} are fits of different observations ({detail}), so LOO "
            "cannot compare them. Pass --no-loo to see only their estimates."
        )


def read_estimates(
    source: str | os.PathLike[str] | pd.DataFrame, interval: float = DEFAULT_INTERVAL
) -> pd.DataFrame:
    """Return the mean and bounds, from the columns name, estimate and optional bounds or se."""
    lower, _, upper = get_quantile_levels(interval)
    if isinstance(source, pd.DataFrame) and "name" not in source:
        source = source.reset_index(names="name")
    try:
        table = read_table(source if isinstance(source, pd.DataFrame) else Path(source), ["name"])
    except DataError as error:  # its hint applies to datasets only
        cause = str(error).partition("\n")[0]
        hint = "External estimates need the columns name and estimate."
        raise InputError(f"{cause}\n{hint}") from error
    value_header = next(filter(table.find_column, ("estimate", "mean", "value")), None)
    names = table.find_column("name")
    if value_header is None or names is None or not len(table.line):
        raise InputError(f"{table.source} needs rows under the columns name and estimate.")
    quantiles = [x for x in table.headers if re.fullmatch(r"[qQ](?!50$)[\d.]+", x)]
    if quantiles and not any(map(table.find_column, (lower, upper, "se"))):
        raise InputError(
            f"{table.source} has {' and '.join(quantiles)}, but an interval of {interval:g} needs "
            f"{lower} and {upper}, or an se."
        )
    estimates = pd.DataFrame(np.nan, index=names.text, columns=["mean", lower, upper, "se"])
    is_invalid = table.ragged | estimates.index.duplicated() | (names.text == "")
    for name in estimates.columns:
        if column := table.find_column(value_header if name == "mean" else name):
            estimates[name] = column.numbers
            is_invalid |= column.non_numeric
    is_invalid |= (estimates[lower].isna() != estimates[upper].isna()).to_numpy()
    is_invalid |= (estimates["se"] < 0).to_numpy()
    if is_invalid.any():
        raise InputError(
            f"{table.source}, {table.line_label} {table.line[is_invalid][0]}: each row needs a "
            f"unique name and a numeric estimate, and may have both {lower} and {upper}, or an se."
        )
    margin = NormalDist().inv_cdf((1 + interval) / 2) * estimates.pop("se")
    return estimates.fillna({lower: estimates["mean"] - margin, upper: estimates["mean"] + margin})
