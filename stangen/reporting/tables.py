"""The tables of a modeling report: estimates, demographics and data disposition."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from stangen.analysis import columns, individuals
from stangen.analysis.checks.fit_diagnostics import FitDiagnostics
from stangen.analysis.draws import get_quantile_levels
from stangen.arrays import Mask
from stangen.dataset.doses import expand_doses
from stangen.reporting.formatting import format_number, format_percent
from stangen.reporting.units import Units


@dataclass(frozen=True, eq=False)
class ReportTable:
    title: str
    cells: pd.DataFrame  # as text
    text_column_count: int  # the first columns, which are aligned left
    notes: str
    values: pd.DataFrame  # for the CSV file


def build_estimates_table(diagnostics: FitDiagnostics) -> ReportTable:
    fit, model = diagnostics.fit, diagnostics.model
    names = pd.Index([*diagnostics.estimated_names, *model.derived])
    declared, population = {x.name: x for x in model.parameters}, fit.get_population_draws()
    levels = list(get_quantile_levels(diagnostics.interval).values())
    lower, median, upper = np.quantile([population[name] for name in names], levels, axis=1)
    is_lognormal = names.isin(
        [f"omega_{name}" for name in individuals.find_lognormal_effects(model)]
    )
    shrinkage = {} if fit.metadata.prior_only else diagnostics.shrinkage
    with np.errstate(over="ignore"):
        cv_percent = np.where(is_lognormal, 100 * np.sqrt(np.expm1(median**2)), np.nan)
    values = pd.DataFrame(
        {
            "Parameter": names,
            "Unit": [declared[name].unit if name in declared else "" for name in names],
            "Description": [
                declared[name].description if name in declared else "" for name in names
            ],
            "median": median,
            "lower": lower,
            "upper": upper,
            "cv_percent": cv_percent,
            "shrinkage": names.map({f"omega_{name}": x for name, x in shrinkage.items()}).astype(
                float
            ),
        }
    ).join(fit.summary.drop(columns=["q5", "q50", "q95"]), on="Parameter")

    def format_column(name: str, template: str) -> list[str]:
        return ["" if np.isnan(x) else template.format(x) for x in values[name]]

    level = format_percent(diagnostics.interval)
    formatted = pd.DataFrame(
        {
            "Median": values["median"].map(format_number),
            f"{level} interval": [
                f"{format_number(a)} to {format_number(b)}"
                for a, b in zip(lower, upper, strict=True)
            ],
            "Mean": values["mean"].map(format_number),
            "SD": values["sd"].map(format_number),
            "CV%": format_column("cv_percent", "{:.0f}"),
            "Shrinkage": format_column("shrinkage", "{:.0%}"),
            "R-hat": format_column("rhat", "{:.3f}"),
            "Bulk ESS": format_column("ess_bulk", "{:,.0f}"),
            "Tail ESS": format_column("ess_tail", "{:,.0f}"),
        }
    )
    cells = values.iloc[:, :3].join(formatted)
    cells = cells.loc[:, (cells != "").any()]
    notes = {
        "The fit has not converged, so do not rely on these estimates.": not fit.converged,
        f"Intervals are central {level} credible intervals; ESS is effective sample size.": True,
        "omega_X is the SD of the random effect eta_X.": bool(model.blocks),
        "cor_X_Y is the correlation of eta_X and eta_Y.": names.str.startswith("cor_").any(),
        "CV% is 100 sqrt(exp(omega^2) - 1), for lognormal parameters.": "CV%" in cells,
        "Shrinkage is 1 - SD(subjects' mean eta) / omega.": "Shrinkage" in cells,
    }
    title = "Prior distributions" if fit.metadata.prior_only else "Parameter estimates"
    return ReportTable(
        title,
        cells,
        cells.columns.tolist().index("Median"),
        " ".join(filter(notes.get, notes)),
        values,
    )


def build_demographics_table(diagnostics: FitDiagnostics, strata: Sequence[str]) -> ReportTable:
    """Summarize each subject's first values, overall and in the strata of its first record."""
    model, records, units = diagnostics.model, diagnostics.records, Units.from_fit(diagnostics.fit)
    first_rows = np.unique(records.subject, return_index=True)[1]
    groups = {"All": np.ones(len(first_rows), dtype=bool)}
    for name in strata:
        groups |= {
            k: rows[first_rows] for k, rows in columns.split_strata(model, records, name).items()
        }
    groups = {label: mask for label, mask in groups.items() if mask.any()}
    rows = [["Subjects", "N", *(f"{mask.sum():,}" for mask in groups.values())]]
    for name in map(str, columns.tabulate_candidate_covariates(model, records)):
        baseline = columns.get_column(model, records, name).groupby(records.subject).first()
        for index, row in enumerate(_describe_covariate(baseline, list(groups.values()))):
            rows.append([units.format_column(name) if index == 0 else "", *row])
    cells = pd.DataFrame(rows, columns=["Characteristic", "Statistic", *groups])
    values = cells.assign(
        Characteristic=cells["Characteristic"].mask(cells["Characteristic"] == "").ffill()
    )
    return ReportTable(
        "Baseline demographics", cells, 2, "Values are each subject's first.", values
    )


def _describe_covariate(values: "pd.Series[Any]", groups: list[Mask]) -> Iterator[list[str]]:
    def count_subjects(is_counted: "pd.Series[bool]") -> list[str]:
        return [f"{is_counted[x].sum():,} ({100 * is_counted[x].mean():.1f})" for x in groups]

    def format_statistics(template: str, names: list[str]) -> list[str]:
        statistics = (values[mask].agg(names) for mask in groups)
        return [template.format(*map(format_number, x)).replace("nan", "-") for x in statistics]

    if values.dtype.kind == "f" and values.nunique() > columns.MAX_CATEGORICAL_LEVELS:
        yield ["Mean (SD)", *format_statistics("{} ({})", ["mean", "std"])]
        yield ["Median (range)", *format_statistics("{} ({} to {})", ["median", "min", "max"])]
    else:
        for level in sorted(values.dropna().unique()):
            yield [f"{columns.format_level(level)}, n (%)", *count_subjects(values == level)]
    if values.isna().any():
        yield ["Missing, n (%)", *count_subjects(values.isna())]


def build_disposition_table(diagnostics: FitDiagnostics) -> ReportTable:
    records = diagnostics.records
    rows: list[list[Any]] = []

    def add_row(label: str, endpoint: str, selected: Any, total: int = 0) -> None:
        if count := len(subjects := records.subject[selected]):
            rows.append(
                [
                    label,
                    endpoint,
                    count,
                    100 * count / total if total else np.nan,
                    len(set(subjects)),
                ]
            )

    # The stored data lack these rows, so their counts come from the notes of the fit.
    for note in diagnostics.fit.metadata.notes:
        if match := re.match(r"Rows left out (.*): ([\d,]+) \(", note):
            rows.append(
                [f"Left out {match[1]}", "", int(match[2].replace(",", "")), np.nan, np.nan]
            )
    add_row("All records used", "", slice(None))
    add_row("Dose records", "", np.isin(records.evid, (1, 4)))
    if records.addl.any():
        add_row("Doses up to the last record, with ADDL", "", expand_doses(records).record)
    add_row("Other events", "", np.isin(records.evid, (2, 3)))
    add_row("Samples not fitted (no DV, or MDV 1)", "", (records.evid == 0) & ~records.observed)
    for index, endpoint in enumerate(diagnostics.model.endpoints):
        total = int((is_observed := records.find_observed_rows(index)).sum())
        add_row("Observations", endpoint.name, is_observed, total)
        kinds = {"Quantified": records.censored == 0, "Censored": records.censored != 0}
        for label, is_kind in kinds.items() if records.censored[is_observed].any() else ():
            add_row(label, endpoint.name, is_observed & is_kind, total)
    values = pd.DataFrame(rows, columns=["Records", "Endpoint", "Count", "Percent", "Subjects"])
    cells = values.copy()
    for name, template in {"Count": "{:,.0f}", "Percent": "{:.1f}", "Subjects": "{:,.0f}"}.items():
        cells[name] = ["" if np.isnan(x) else template.format(x) for x in values[name]]
    notes = "Percentages are of an endpoint's observations."
    return ReportTable("Data disposition", cells, 2, notes, values.astype({"Subjects": "Int64"}))


def build_report_tables(
    diagnostics: FitDiagnostics, strata: Sequence[str]
) -> dict[str, ReportTable]:
    return {
        "estimates": build_estimates_table(diagnostics),
        "demographics": build_demographics_table(diagnostics, strata),
        "disposition": build_disposition_table(diagnostics),
    }
