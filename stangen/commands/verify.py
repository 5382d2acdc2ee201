"""The `verify` command."""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stangen.analysis.checks.agreement import (
    QUANTILE_LEVELS,
    compare_moments,
    compare_quantiles,
    compute_z_limit,
)
from stangen.commands.inputs import PathLike
from stangen.dataset.table import read_table
from stangen.errors import InputError
from stangen.fits.storage import Fit, open_fit

_Z_COLUMNS = ("z_mean", "z_sd", "z_quantile")
_REQUIRED_COLUMNS = ("name", "mean", "sd", "ess_bulk")


@dataclass(frozen=True)
class Verification:
    table: pd.DataFrame  # by name: both means and SDs, z_mean, z_sd, z_quantile and agrees
    limit: float  # on |z|
    converged: bool

    @property
    def passed(self) -> bool:
        return self.converged and bool(self.table["agrees"].all())

    def __str__(self) -> str:
        table = self.table.rename_axis(None).replace({"agrees": {True: "yes", False: "NO"}})
        formats = dict.fromkeys(_Z_COLUMNS, "{:.1f}".format)
        text = table.to_string(float_format="{:.4g}".format, formatters=formats, na_rep="-")
        tolerance = f"{self.limit:.1f} Monte Carlo standard errors"
        if failed := list(self.table.index[~self.table["agrees"]]):
            return (
                f"{text}\n\nFailed: missing, or off by more than {tolerance}: {', '.join(failed)}."
            )
        if not self.converged:
            return f"{text}\n\nFailed: the fit has not converged, so agreement shows nothing."
        return f"{text}\n\nPassed: all {len(table)} means and SDs agree within {tolerance}."


def verify(fit: PathLike | Fit, reference: PathLike | pd.DataFrame) -> Verification:
    """Test a fit against a reference summary, allowing for the Monte Carlo error of both.

    Parameters
    ----------
    fit
        A fit directory or a `Fit`.
    reference
        A CSV file or a DataFrame with the columns name, mean, sd and ess_bulk, and optionally q5
        and q95. Another fit's summary.csv has them.

    Returns
    -------
    Verification
        `table` has the z-scores of each quantity. `passed` is true if all agree and the fit
        converged.

    Examples
    --------
    >>> import stangen
    >>> reference = stangen.open_fit("fits/oral_one").summary
    >>> result = stangen.verify("fits/oral_one", reference)
    >>> bool(result.table["agrees"].all())
    True
    """
    saved, expected = open_fit(fit), _read_reference(reference)
    draws, rows = saved.get_population_draws(), {}
    limit = compute_z_limit(len(expected))
    for name, (mean, sd, ess, *quantiles) in zip(expected.index, expected.to_numpy(), strict=True):
        rows[name] = {"mean": np.nan, "reference_mean": mean, "sd": np.nan, "reference_sd": sd}
        rows[name] |= dict.fromkeys(_Z_COLUMNS, np.nan)
        if name in draws:
            chains = draws[name].reshape(saved.metadata.chains, -1)
            rows[name] |= compare_moments(chains, mean, sd, ess, limit)
            rows[name]["z_quantile"] = compare_quantiles(chains, quantiles, ess)
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("name")
    table["agrees"] = (table[["z_mean", "z_sd"]].abs() <= limit).all(axis=1)
    table["agrees"] &= ~(table["z_quantile"].abs() > limit)
    return Verification(table, limit, saved.converged)


def _read_reference(source: PathLike | pd.DataFrame) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        table = read_table(source if "name" in source else source.reset_index(), _REQUIRED_COLUMNS)
    else:
        table = read_table(os.fspath(source), _REQUIRED_COLUMNS)
    columns = {
        name: column
        for name in _REQUIRED_COLUMNS
        if (column := table.find_column(name)) is not None
    }
    if missing := [name for name in _REQUIRED_COLUMNS if name not in columns]:
        raise InputError(f"{table.source} needs the columns {', '.join(missing)}.")
    names = columns.pop("name").text
    reference = pd.DataFrame(
        {name: column.numbers for name, column in columns.items()}, index=names
    )
    for name in QUANTILE_LEVELS:
        reference[name] = np.nan if (column := table.find_column(name)) is None else column.numbers
    usable = np.isfinite(reference["mean"]) & (reference["sd"] >= 0)
    usable &= ((reference["ess_bulk"] > 0) | (reference["sd"] == 0)) & ~reference.index.duplicated()
    if (invalid := np.flatnonzero(table.ragged | ~usable.to_numpy())).size:
        location = f"{table.source}, {table.line_label} {table.line[invalid[0]]}"
        raise InputError(
            f"{location}: each row needs a unique name, a mean, "
            "an sd of 0 or more and a positive ess_bulk."
        )
    if reference.empty:
        raise InputError(f"{table.source} has no rows.")
    return reference
