"""The self-contained HTML report of one fit."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from stangen.analysis import columns
from stangen.analysis.checks.binning import Bins
from stangen.analysis.checks.fit_diagnostics import EndpointObservations, FitDiagnostics
from stangen.analysis.draws import draw_new_subjects, get_quantile_levels
from stangen.analysis.prediction import tables as predictions
from stangen.dataset.records import Records
from stangen.errors import InputError
from stangen.reporting.findings import classify_sensitivity, collect_findings
from stangen.reporting.formatting import format_interval, format_percent
from stangen.reporting.html import EmbeddedPlot, embed_csv, embed_plot, render_template
from stangen.reporting.model_sections import iter_model_sections
from stangen.reporting.plots import covariates, forests, profiles, residuals, sampler
from stangen.reporting.plots.goodness_of_fit import goodness_of_fit, vpc
from stangen.reporting.tables import ReportTable

log = logging.getLogger(__name__)

_PROFILES_PER_PLOT = 12
_MAX_TABLE_ROWS = 200
_DEFAULT_STRATA_COUNT = 2
_MIN_SUBJECTS_FOR_STRATA = 20


def render_page(
    diagnostics: FitDiagnostics,
    model_text: Mapping[str, Sequence[str]],
    parameters: pd.DataFrame | None,
    strata: Sequence[str],
    new: Records | None,
    bins: Bins,
    tables: Mapping[str, ReportTable],
    all_profiles: bool,
) -> str:
    fit, records = diagnostics.fit, diagnostics.records
    is_prior = fit.metadata.prior_only
    if not strata and len(records.subject_ids) >= _MIN_SUBJECTS_FOR_STRATA and not is_prior:
        strata = columns.list_model_covariates(diagnostics.model, records)[:_DEFAULT_STRATA_COUNT]
    headline, findings = collect_findings(diagnostics, bins)
    trace_caption = "One color per chain. The chains should overlap and be stationary."
    content: dict[str, Any] = {
        "name": fit.metadata.name,
        "description": diagnostics.model.description,
        "subjects": len(records.subject_ids),
        "observations": len(diagnostics.rows),
        "run": fit.metadata,
        "headline": headline,
        "findings": findings,
        "model": model_text,
        "tables": tables,
        "level": format_percent(diagnostics.interval),
        "endpoints": {
            name: list(_iter_endpoint_plots(observed, strata, bins, all_profiles))
            for name, observed in diagnostics.endpoints.items()
        },
        "sections": list(iter_model_sections(diagnostics, strata)),
        "traces": embed_plot(sampler.traces(diagnostics), "Traces", trace_caption),
        "new": new and _summarize_new_subjects(diagnostics, new),
        "spec": fit.spec.to_yaml("data.csv"),
        "code": fit.code,
    }
    content |= dict.fromkeys(["priors", "sensitivity", "covariates", "individuals"])
    if not is_prior:
        caption = "The x axis covers the posterior, so a wide prior looks flat."
        content["priors"] = embed_plot(sampler.priors(diagnostics), "Prior and posterior", caption)
        content["sensitivity"] = _format_sensitivity(diagnostics)
        content["covariates"] = list(_iter_covariate_plots(diagnostics))
        content["individuals"] = (
            None if parameters is None else _format_individuals(parameters, diagnostics.interval)
        )
    return render_template("page.html", content)


def _format_sensitivity(diagnostics: FitDiagnostics) -> pd.DataFrame:
    table = diagnostics.sensitivity
    cells = {
        "Name": table.index,
        "Sensitivity": table["sensitivity"].map("{:.2f}".format),
        "Posterior IQR / prior IQR": table["width"].map("{:.0%}".format),
        "Diagnosis": classify_sensitivity(table),
        "Most sensitive to the prior of": table["source"],
    }
    return pd.DataFrame(cells)


def _iter_endpoint_plots(
    observed: EndpointObservations, strata: Sequence[str], bins: Bins, all_profiles: bool
) -> Iterator[EmbeddedPlot]:
    diagnostics, name = observed.diagnostics, observed.endpoint.name
    is_prior = diagnostics.fit.metadata.prior_only
    kind = "Prior predictive check" if is_prior else "Visual predictive check"
    caption = (
        "Lines are the data. Each should stay mostly inside its band, which covers that statistic "
        f"for 95% of {len(observed.new_replicates)} simulated trials of this design."
    )
    if observed.censored.any():
        caption += " Censored values, observed or simulated, are set to their limit."
    for axis in observed.axes:
        axis_name = "time" if axis == "time" else "time after dose"
        corrected, axis_bins = False if is_prior else None, observed.select_bins(axis, bins)
        figure = vpc(diagnostics, name, axis=axis, corrected=corrected, bins=axis_bins)
        yield embed_plot(figure, f"{kind}, by {axis_name}", caption)
        caption = ""
    for by in strata:
        figure = vpc(diagnostics, name, by=by, bins=bins)
        yield embed_plot(figure, f"{kind}, in strata of {by}", "")
    if is_prior:
        return
    if not observed.is_discrete:
        caption = "Points should scatter evenly about the line."
        if diagnostics.model.blocks:
            caption += " Population predictions set the random effects to 0."
        yield embed_plot(goodness_of_fit(diagnostics, name), "Observed against predicted", caption)
    caption = (
        "Each observation's rank among its simulated values, as a normal score, bounded at about "
        "±3. NPDE are decorrelated within each subject. Residuals should show no trend."
    )
    yield embed_plot(residuals.residuals(diagnostics, name), "Residuals", caption)
    yield embed_plot(
        residuals.residual_distribution(diagnostics, name), "Distribution of the residuals", ""
    )
    if by_covariate := residuals.residual_covariates(diagnostics, name):
        yield embed_plot(by_covariate, "Residuals against covariates", "")
    subjects = np.unique(diagnostics.records.subject[observed.rows])
    count, limit = len(subjects), profiles.DEFAULT_PROFILE_COUNT
    if all_profiles:
        for start in range(0, count, _PROFILES_PER_PLOT):
            ids = [
                diagnostics.records.subject_ids[k]
                for k in subjects[start : start + _PROFILES_PER_PLOT]
            ]
            title = f"Individual profiles, {start + 1} to {start + len(ids)} of {count:,}"
            yield embed_plot(profiles.profiles(diagnostics, name, subjects=ids), title, "")
        return
    selection = f"{limit} of {count:,} subjects" if count > limit else "Subjects"
    caption = f"{selection}, from the best fitted to the worst." if count > 1 else ""
    yield embed_plot(profiles.profiles(diagnostics, name), "Individual profiles", caption)


def _iter_covariate_plots(diagnostics: FitDiagnostics) -> Iterator[EmbeddedPlot]:
    if figure := forests.covariate_forest(diagnostics):
        caption = (
            f"Medians and {format_percent(diagnostics.interval)} intervals at a covariate's 5th "
            "and 95th percentiles, or at each of its levels. The reference subject has the median "
            "or modal value of each."
        )
        yield embed_plot(figure, "Covariate effects", caption)
    if any(endpoint.prediction is not None for endpoint in diagnostics.model.endpoints):
        try:
            if figure := forests.exposure_forest(diagnostics):
                caption = "Typical subjects, who all get the median regimen of the data."
                yield embed_plot(figure, "Covariate effects on exposure", caption)
        except InputError as error:  # such as a combination of covariates that the spec refuses
            log.warning("The report has no forest plot of exposure. %s", error)
    if figure := covariates.effects(diagnostics):
        caption = (
            "Each subject's posterior mean, against their median of a continuous covariate or "
            "their highest level of a coded one. A trend suggests an effect that the model lacks."
        )
        yield embed_plot(figure, "Random effects against covariates", caption)
    if figure := covariates.effect_pairs(diagnostics):
        caption = "A trend suggests a correlation, which effects have only within a block."
        yield embed_plot(figure, "Pairs of random effects", caption)


def _format_individuals(table: pd.DataFrame, interval: float) -> dict[str, Any]:
    head, formatted = table.head(_MAX_TABLE_ROWS), {}
    suffixes = lower, _, upper = tuple(f"_{name}" for name in get_quantile_levels(interval))
    for name in table.columns:
        stem = name.removesuffix("_q50")
        if stem != name and not stem.startswith("eta_"):
            cells = head[[name, stem + lower, stem + upper]].to_numpy()
            formatted[stem] = [format_interval(*row) for row in cells]
        elif not name.endswith(suffixes):
            formatted[name] = list(map(columns.format_level, head[name]))
    return {"table": pd.DataFrame(formatted), "rows": len(table), "download": embed_csv(table)}


def _summarize_new_subjects(diagnostics: FitDiagnostics, records: Records) -> dict[str, Any]:
    model, rng = diagnostics.model, diagnostics.create_rng(5)
    summary: dict[str, Any] = {"count": len(records.subject_ids), "coverage": {}, "download": None}
    if records.observed.any():
        draws = draw_new_subjects(diagnostics.fit, records, 1000, rng)
        endpoints = predictions.select_endpoints(model, None, need_prediction=False)
        table = predictions.PredictionTables(
            draws, endpoints, rng, interval=diagnostics.interval
        ).predict_rows(records)
        summary["download"] = embed_csv(table)
        lower, _, upper = (table[f"DV_{x}"] for x in get_quantile_levels(diagnostics.interval))
        covered = ((lower <= records.dv) & (records.dv <= upper)).to_numpy()
        measured = records.observed & (records.censored == 0) & ~np.isnan(records.dv)
        for index in endpoints:
            if (rows := measured & (records.endpoint == index)).any():
                name = model.endpoints[index].name
                summary["coverage"][name] = covered[rows].mean(), rows.sum()
    caption = "Predicted from their doses and covariates alone: their observations were not used."
    summary["plots"] = [
        embed_plot(profiles.new_profiles(diagnostics, records, name), f"Predicted {name}", caption)
        for name in diagnostics.endpoints
    ]
    return summary
