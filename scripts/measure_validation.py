"""The validation fits, and their comparison with references, true values and estimates.

`python -m scripts.measure_validation` prints the tables of docs/validation.md. Fits are cached in
the directory that STANGEN_FITS names.
"""

import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
from arviz_stats.base import array_stats

import stangen
from scripts.simulate_example_data import TRUE_VALUES
from stangen.model.population import draw_from_prior

EXAMPLES = Path(__file__).parents[1] / "examples"
PUBLISHED = Path(__file__).parents[1] / "tests/data/published"
ESTIMATES = pd.read_csv(PUBLISHED / "estimates.csv", comment="#")
QUANTILES = pd.read_csv(PUBLISHED / "quantiles.csv", comment="#", index_col="name")
REFERENCE_DRAWS = 10_000

# Each fit's spec and options; `external` names a data set that is not in the repository.
FITS = {name: (EXAMPLES / f"{name}.yaml", {}) for name in TRUE_VALUES}
FITS |= {
    "somatrogon_non_centered": (FITS["somatrogon"][0], {"variant": ["non_centered"]}),
    "somatrogon_no_weight": (
        FITS["somatrogon"][0],
        {"overrides": ["parameters.WT_CL=0", "parameters.WT_V=0"], "draws": 250},
    ),
    "bcva_patient_rk45": (FITS["bcva_patient"][0], {"overrides": ["solver.method=rk45"]}),
    "rich_pk_metrum": (FITS["rich_pk"][0], {"external": "metrum_pk"}),
}
FITS |= {
    "_".join([data, *variant]): (PUBLISHED / f"{data}.yaml", {"variant": variant, "external": data})
    for data, variants in {
        "theophylline": [["plain"], ["weight"]],
        "phenobarbital": [["covariates"], ["correlated"]],
        "warfarin_pk": [["plain"], ["weight"]],
        "warfarin_pkpd": [[]],
        "metrum_pk": [["run102"], ["run106"]],
        "one_comp_mm_elim_abs": [[]],
    }.items()
    for variant in variants
}

REFERENCES = {
    "somatrogon": "somatrogon_moderate",
    "somatrogon_non_centered": "somatrogon_moderate",
    "rich_pk_metrum": "rich_pk",
    "bcva_patient": "bcva_patient",
    "bcva_patient_rk45": "bcva_patient",
    "bcva_trial": "bcva_trial",
}
MISSPECIFIED = {"somatrogon_no_weight": "somatrogon_moderate"}


@cache
def get_temporary_directory():
    return TemporaryDirectory(prefix="stangen-validation-")


def get_fit(name):
    directory = Path(os.environ.get("STANGEN_FITS") or get_temporary_directory().name, name)
    if directory.exists():
        return stangen.open_fit(directory)
    spec, options = FITS[name][0], dict(FITS[name][1])
    if external := options.pop("external", None):
        if not (root := os.environ.get("STANGEN_REFERENCE_DATA")):
            pytest.skip("STANGEN_REFERENCE_DATA does not name the directory of external data")
        options["data"] = Path(root, "published-fits", f"{external}.csv")
    return stangen.fit(spec, directory, seed=1, **options)


def verify_fit(name):
    file = f"{(REFERENCES | MISSPECIFIED)[name]}.csv"
    return stangen.verify(get_fit(name), EXAMPLES / "reference" / file)


def measure_recovery(name):
    """Return each true value's z-score and coverage, and the posterior-to-prior width ratio."""
    fit = get_fit(name)
    truth = pd.Series(TRUE_VALUES[name])
    summary = fit.summary.loc[truth.index]
    prior = pd.DataFrame(draw_from_prior(fit.model, 4000, np.random.default_rng(0)))
    return pd.DataFrame(
        {
            "z": (summary["mean"] - truth) / summary["sd"],
            "covered": truth.between(summary["q5"], summary["q95"]),
            "width": (summary["q95"] - summary["q5"])
            / (prior.quantile(0.95) - prior.quantile(0.05)),
        }
    ).loc[truth.index]


def compare_with_estimates(name):
    """Return each median's distance from its estimate, in SEs or else in posterior SDs."""
    table = ESTIMATES[ESTIMATES.fit == name].join(get_fit(name).summary, on="name")
    return table.assign(z=(table.q50 - table.estimate) / table.se.fillna(table.sd))


def compare_with_quantiles():
    """Return the z-score of the fraction of draws below each reference quantile."""
    fit = get_fit("one_comp_mm_elim_abs")
    draws, rows = fit.get_population_draws(), []
    for (name, label), value in QUANTILES.stack().items():
        probability, chains = float(label), draws[name].reshape(fit.metadata.chains, -1)
        ess = float(array_stats.ess(chains, method="quantile", prob=probability))
        error = np.sqrt(probability * (1 - probability) * (1 / ess + 1 / REFERENCE_DRAWS))
        z = ((chains < value).mean() - probability) / error
        rows.append([name, probability, value, np.quantile(chains, probability), z])
    return pd.DataFrame(rows, columns=["name", "probability", "reference", "quantile_value", "z"])


def _format_row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def _format_fit_row(name, *cells):
    metadata = get_fit(name).metadata
    return _format_row(
        f"`{name}`", "yes" if metadata.converged else "**no**", metadata.divergences, *cells
    )


def _format_largest_z(z):
    return f"{z.abs().max():.1f} (`{z.abs().idxmax()}`)"


def _format_heading(*columns):
    return f"\n{_format_row(*columns)}\n{'|---' * len(columns)}|"


def format_tables():
    common_columns = ("Fit", "Converged", "Divergences")
    yield _format_heading(*common_columns, "Quantities", "Largest z", "Limit", "`verify`")
    for name in REFERENCES | MISSPECIFIED:
        result = verify_fit(name)
        z = result.table[["z_mean", "z_sd"]].abs().max(axis=1)
        verdict = "passes" if result.passed else "fails"
        yield _format_fit_row(name, len(z), _format_largest_z(z), f"{result.limit:.1f}", verdict)

    yield _format_heading(*common_columns, "True values in their 90% interval", "Largest z")
    for name in TRUE_VALUES:
        table = measure_recovery(name)
        coverage = f"{table.covered.sum()} of {len(table)}"
        yield _format_fit_row(name, coverage, _format_largest_z(table.z))

    compared = pd.concat(map(compare_with_estimates, ESTIMATES.fit.unique()))
    yield _format_heading(*common_columns, "Against", "Within 2", "Largest z")
    for (name, tool), table in compared.groupby(["fit", "tool"], sort=False):
        z = table.set_index("name").z
        agreement = f"{(z.abs() <= 2).sum()} of {len(z)}"
        yield _format_fit_row(name, tool, agreement, _format_largest_z(z))

    yield _format_heading(
        "Fit", "Quantity", "Median", "90% interval", "Against", "Estimate (SE)", "z"
    )
    for row in compared.itertuples():
        se = "" if np.isnan(row.se) else f" ({row.se:.2g})"
        z = f"**{row.z:.1f}**" if abs(row.z) > 2 else f"{row.z:.1f}"
        posterior = f"{row.q50:.4g} | {row.q5:.4g} to {row.q95:.4g}"
        estimate = f"{row.estimate:.4g}{se}"
        yield _format_row(f"`{row.fit}`", f"`{row.name}`", posterior, row.tool, estimate, z)

    yield _format_heading(
        "Quantity", *(f"{100 * float(probability):g}%" for probability in QUANTILES), "Largest z"
    )
    for name, table in compare_with_quantiles().groupby("name", sort=False):
        cells = [f"{row.quantile_value:.3g} ({row.reference:.3g})" for row in table.itertuples()]
        yield _format_row(f"`{name}`", *cells, f"{table.z.abs().max():.1f}")


if __name__ == "__main__":
    print("\n".join(format_tables()))
