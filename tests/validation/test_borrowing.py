"""A fit of a second study under the first one's posterior, against the fit of both pooled."""

import numpy as np
import pandas as pd
import pytest

import stangen
from scripts.simulate_example_data import TRUE_VALUES
from tests.helpers.densities import EXAMPLES

pytestmark = pytest.mark.validation


def read_table(name):
    return pd.read_csv(EXAMPLES / "data" / f"{name}.csv", na_values=".")


def split_studies(name):
    if name == "somatrogon":
        first, second = read_table("somatrogon_phase2"), read_table("somatrogon_phase3")
        return first, second.assign(ID=second.ID + 10_000)
    table = read_table(name)
    return table[table.ID <= 24], table[table.ID > 24]


@pytest.fixture(scope="module", params=["rich_pk", "somatrogon"])
def first_study(request, tmp_path_factory):
    """The spec, both studies, and the override that borrows from the first."""
    spec, directory = EXAMPLES / f"{request.param}.yaml", tmp_path_factory.mktemp("first")
    first, second = split_studies(request.param)
    fit = stangen.fit(spec, directory / "fit", data=first, seed=1)
    stangen.prior(fit, directory / "prior.yaml")
    return spec, first, second, f"joint_prior.file={directory / 'prior.yaml'}"


def test_sequential_fit_matches_the_pooled_fit(first_study, tmp_path):
    spec, first, second, override = first_study
    sequential = stangen.fit(spec, tmp_path / "second", data=second, overrides=[override], seed=1)
    pooled = stangen.fit(spec, tmp_path / "pooled", data=pd.concat([first, second]), seed=1)
    assert sequential.converged and pooled.converged
    actual, expected = (
        fit.summary.filter(regex="^(?!var_|cov_)", axis=0) for fit in (sequential, pooled)
    )
    assert ((actual["mean"] - expected["mean"]).abs() / expected["sd"]).max() < 0.3
    assert (actual["sd"] / expected["sd"] - 1).abs().max() < 0.2


def test_an_arm_reduced_to_its_means_narrows_the_posterior(tmp_path):
    """Every fourth patient has 0.5 mg monthly. All are of one population: the true shift is 0."""
    table, spec = read_table("bcva_trial"), EXAMPLES / "bcva_trial.yaml"
    arm, others = table[table.ID % 4 == 0], table[table.ID % 4 != 0]
    visits = (
        arm.groupby([arm.groupby(["ID", "EVID"]).cumcount(), "EVID"]).mean().reset_index("EVID")
    )
    means = visits.assign(ID=1, N=25).sort_values(["TIME", "EVID"])
    means.to_csv(tmp_path / "means.csv", index=False)
    overrides = ["parameters.DELTA={}", "priors.DELTA=normal(0, 0.5)"]
    overrides += [
        f"aggregate_data.file={tmp_path / 'means.csv'}",
        "aggregate_data.virtual_subjects=32",
    ]
    overrides += ["aggregate_data.shifts={emax0: DELTA}"]
    with_means = stangen.fit(spec, tmp_path / "with", data=others, overrides=overrides, seed=1)
    without = stangen.fit(spec, tmp_path / "without", data=others, seed=1)
    assert with_means.converged and without.converged
    assert with_means.summary["q5"]["DELTA"] < 0 < with_means.summary["q95"]["DELTA"]
    assert with_means.summary["sd"]["R0"] < 0.95 * without.summary["sd"]["R0"]


def test_a_robust_prior_yields_to_a_doubled_clearance(first_study, tmp_path):
    """The second study keeps its design, and is simulated at the true values with CL doubled."""
    spec, _, second, override = first_study
    true_values = dict(TRUE_VALUES[spec.stem])
    true_values["CL"] *= 2
    for name in [name for name in true_values if name.startswith("cov_")]:
        a, b = name.split("_")[1:]
        sd_product = (true_values[f"var_{a}"] * true_values[f"var_{b}"]) ** 0.5
        true_values[f"cor_{a}_{b}"] = true_values.pop(name) / sd_product
    for name in [name for name in true_values if name.startswith("var_")]:
        true_values[f"omega_{name[4:]}"] = true_values.pop(name) ** 0.5
    inits = [f"parameters.{name}.init={value}" for name, value in true_values.items()]
    table = stangen.simulate(spec, data=second, overrides=inits, seed=1).drop(
        columns=["PRED", "IPRED"]
    )
    fit = stangen.fit(
        spec, tmp_path / "fit", data=table, overrides=[override, "joint_prior.weight=0.8"], seed=1
    )
    assert fit.converged
    assert fit.summary["mean"]["borrowed_weight"] < 0.1
    assert (
        np.quantile(fit.get_population_draws()["CL"], [0.025, 0.975]).searchsorted(
            true_values["CL"]
        )
        == 1
    )
