"""The report's findings on convergence, predictive checks, prior sensitivity and shrinkage."""

from collections.abc import Iterator

import pandas as pd

from stangen.analysis.borrowing.assessment import assess_borrowing
from stangen.analysis.checks.binning import Bins
from stangen.analysis.checks.fit_diagnostics import EndpointObservations, FitDiagnostics
from stangen.analysis.checks.missed_covariates import select_significant
from stangen.analysis.checks.npde import compute_npde_p_value
from stangen.analysis.checks.sensitivity import SENSITIVITY_THRESHOLD
from stangen.analysis.checks.vpc import compute_vpc
from stangen.reporting.borrowing import describe_borrowing, describe_conflict
from stangen.reporting.formatting import Finding

VPC_SIGNIFICANCE_LEVEL = 0.01
HIGH_SHRINKAGE = 0.3
_PRIOR_TAIL = 0.025
_MAX_IQR_RATIO = 0.7
_CONFLICT = "possible prior-data conflict"
_DOMINATED, _SENSITIVE = "prior-dominated", "prior-sensitive"


def compute_vpc_p_value(observed: EndpointObservations, bins: Bins = None) -> float:
    """Return the predictive p-value of the prediction-corrected VPC, minimized over the axes."""
    inputs = [(observed.build_vpc_data(x), observed.select_bins(x, bins)) for x in observed.axes]
    return min(compute_vpc(data, corrected=True, bins=edges).p_value for data, edges in inputs)


def collect_findings(
    diagnostics: FitDiagnostics, bins: Bins = None
) -> tuple[Finding, list[Finding]]:
    """Return the headline and the individual findings."""
    p_values = {name: compute_vpc_p_value(x, bins) for name, x in diagnostics.endpoints.items()}
    p_values |= {name: x.compute_curves().p_value for name, x in diagnostics.event_checks.items()}
    failed = [name for name, p_value in p_values.items() if p_value <= VPC_SIGNIFICANCE_LEVEL]
    findings = [*_describe_sampling(diagnostics), *_describe_predictive_checks(diagnostics, failed)]
    is_fitted = not diagnostics.fit.metadata.prior_only
    residual_findings = dict(_describe_residuals(diagnostics)) if is_fitted else {}
    residual_findings |= _describe_borrowing(diagnostics)
    findings += residual_findings
    concerns = " and ".join(dict.fromkeys(filter(None, residual_findings.values())))
    names, checked = ", ".join(failed), _find_checked_endpoints(diagnostics)
    if not diagnostics.fit.converged:
        headline = Finding("bad", "Do not rely on this fit: it has not converged.")
    elif diagnostics.fit.metadata.prior_only:
        detail = f"The prior predictive check fails for {names}." if failed else ""
        headline = Finding("note", f"These are draws from the prior, not a fit. {detail}".strip())
    elif failed:
        headline = Finding("bad", f"The fit converged, but the model does not reproduce {names}.")
    elif concerns:
        headline = Finding("note", f"The fit converged, but {concerns}.")
    elif checked and _has_unchecked_rows(diagnostics, checked):
        text = f"The fit converged, and the model reproduces {', '.join(checked)}."
        headline = Finding("note", f"{text} The other endpoints are unchecked.")
    elif checked:
        headline = Finding("good", "The fit converged, and the model reproduces the data.")
    else:
        headline = Finding("note", "The fit converged. Its agreement with the data is unchecked.")
    if is_fitted:
        findings += _describe_identifiability(diagnostics)
    return headline, findings


def _find_checked_endpoints(diagnostics: FitDiagnostics) -> list[str]:
    """Return the endpoints with enough replicates for the p-value to be significant."""
    counts = {name: len(x.new_replicates) for name, x in diagnostics.endpoints.items()}
    counts |= {name: len(x.follow_up) - 1 for name, x in diagnostics.event_checks.items()}
    return [name for name, count in counts.items() if 1 / (1 + count) <= VPC_SIGNIFICANCE_LEVEL]


def _has_unchecked_rows(diagnostics: FitDiagnostics, checked: list[str]) -> bool:
    observed = set(diagnostics.records.endpoint[diagnostics.rows])
    return len(checked) < len(observed)


def _describe_borrowing(diagnostics: FitDiagnostics) -> Iterator[tuple[Finding, str]]:
    if borrowing := assess_borrowing(diagnostics.fit):
        is_biased, text = describe_conflict(borrowing)
        yield Finding("note", describe_borrowing(borrowing)), ""
        clause = "its data conflict with the joint prior" * is_biased
        yield Finding("bad" if is_biased else "note", text), clause


def _describe_sampling(diagnostics: FitDiagnostics) -> Iterator[Finding]:
    run, summary = diagnostics.fit.metadata, diagnostics.fit.summary
    yield Finding(
        "bad" if not diagnostics.fit.converged else "note" if run.divergences else "good",
        f"{run.chains} chains of {run.draws:,} draws: R-hat is at most "
        f"{summary['rhat'].max():.3f}, the effective sample size is at least "
        f"{summary[['ess_bulk', 'ess_tail']].min().min():,.0f}, and "
        f"{run.divergences or 'no'} retained draws diverged.",
    )
    yield from (Finding("note", warning) for warning in run.warnings)


def _describe_predictive_checks(
    diagnostics: FitDiagnostics, failed: list[str]
) -> Iterator[Finding]:
    source = "the prior" if diagnostics.fit.metadata.prior_only else "the fit"
    for index, endpoint in enumerate(diagnostics.model.endpoints):
        name = endpoint.name
        if name in failed:
            yield Finding(
                "bad",
                f"The observed {name} differs from trials simulated from {source} (VPC p ≤ "
                f"{VPC_SIGNIFICANCE_LEVEL}). The predictive checks below show where.",
            )
        elif name in _find_checked_endpoints(diagnostics):
            yield Finding("good", f"The observed {name} matches trials simulated from {source}.")
        elif name in diagnostics.endpoints:
            count = len(diagnostics.endpoints[name].new_replicates)
            yield Finding("note", f"{name} is unchecked: only {count} trials could be simulated.")
        elif (diagnostics.records.endpoint[diagnostics.rows] == index).any():
            text = f"{name} is given as a log likelihood, which cannot be simulated or checked."
            yield Finding("note", text)
        else:
            yield Finding("note", f"The data contain no observation of {name}.")


def _describe_residuals(diagnostics: FitDiagnostics) -> Iterator[tuple[Finding, str]]:
    """Yield findings, each with its clause for the headline, or "" if it needs none."""
    for name in filter(diagnostics.endpoints.get, _find_checked_endpoints(diagnostics)):
        observed = diagnostics.endpoints[name]
        p_value = compute_npde_p_value(observed.npde, diagnostics.records.subject[observed.rows])
        moments = f"mean {observed.npde[0].mean():z.2f}, SD {observed.npde[0].std():.2f}"
        if p_value <= VPC_SIGNIFICANCE_LEVEL:
            clause = f"the NPDE of {name} are not independent and standard normal"
            yield (
                Finding("note", f"T{clause[1:]} ({moments}, p ≤ {VPC_SIGNIFICANCE_LEVEL})."),
                clause,
            )
        else:
            yield Finding("good", f"The NPDE of {name} agree with the model ({moments})."), ""
    significant = select_significant(diagnostics.associations)
    # An effect tells which parameter the covariate belongs on, so it takes precedence.
    on_effects = {x.covariate for x in significant if x.response.startswith("eta_")}
    significant = [
        x for x in significant if x.response.startswith("eta_") or x.covariate not in on_effects
    ]
    for response in dict.fromkeys(x.response for x in significant):
        first, *others = (x for x in significant if x.response == response)
        text = (
            f"The model misses an effect of {first.covariate}: it explains {first.explained:.0%} "
            f"of the variance of {response} (p = {first.p_value:.1g})."
        )
        if others:
            text += f" It may stand in for {', '.join(x.covariate for x in others)}."
        yield Finding("note", text), f"the model misses an effect of {first.covariate}"
    if diagnostics.associations and not significant:
        yield Finding("good", "No data column explains the random effects or the residuals."), ""


def classify_sensitivity(table: pd.DataFrame) -> "pd.Series[str]":
    """Return the diagnosis of each row of `compute_prior_sensitivity`, or "" if it has none."""
    is_sensitive = table["sensitivity"] >= SENSITIVITY_THRESHOLD
    is_central = table["prior_cdf"].between(_PRIOR_TAIL, 1 - _PRIOR_TAIL, inclusive="neither")
    # A flat prior has zero sensitivity, so the IQR ratio applies regardless of it.
    labels = is_sensitive.map({True: _SENSITIVE, False: ""})
    labels = labels.mask(table["width"] > _MAX_IQR_RATIO, _DOMINATED)
    return labels.mask(is_sensitive & ~is_central, _CONFLICT)


def _describe_identifiability(diagnostics: FitDiagnostics) -> Iterator[Finding]:
    meanings = {
        _CONFLICT: "Possible prior-data conflict for {}: the posterior is in the prior's tail.",
        _DOMINATED: "The prior dominates {}: the data narrow it by less than 30%.",
        _SENSITIVE: "A stronger or weaker prior would shift {}.",
    }
    findings = classify_sensitivity(diagnostics.sensitivity)
    for finding, meaning in meanings.items():
        if names := list(findings.index[findings == finding]):
            yield Finding("note", meaning.format(", ".join(names)))
    if (findings == "").all():
        yield Finding("good", "No estimate is sensitive to its prior.")
    high = [f"eta_{k} ({v:.0%})" for k, v in diagnostics.shrinkage.items() if v > HIGH_SHRINKAGE]
    if high:
        yield Finding(
            "note",
            f"Shrinkage is high for {', '.join(high)}: individual estimates are imprecise, and "
            "plots against covariates may hide a trend.",
        )
