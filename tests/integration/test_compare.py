import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import stangen
from stangen.analysis.comparison import loo
from stangen.analysis.comparison.tables import read_estimates
from stangen.cli import main
from stangen.errors import InputError
from tests.helpers import bolus


@pytest.fixture(scope="module")
def without_weight():
    """The subjects are also reordered, which must not affect the comparison."""
    data = bolus.simulate_trial().assign(WT=70).sort_values("ID", ascending=False, kind="stable")
    return bolus.run_fit(data, name="no_weight", draws=250)


def compute_refit_errors(subjects):
    data, actual = bolus.simulate_trial(), loo.compute_subject_loo(bolus.get_cached_fit())
    # One fit's estimate of k varies by about 0.15 with the seed.
    others = [loo.compute_subject_loo(bolus.run_fit(data, draws=1000, seed=s)) for s in (2, 3)]
    pareto_k = np.median([table["pareto_k"] for table in (actual, *others)], axis=0)
    assert (pareto_k < actual["k_limit"]).mean() > 0.9
    exact = [
        bolus.compute_log_predictive_density(
            bolus.run_fit(data[data["ID"] != subject]), data[data["ID"] == subject]
        )
        for subject in subjects
    ]
    return actual.loc[list(map(str, subjects)), "elpd"].to_numpy() - exact


def test_loo_by_subject_agrees_with_refits():
    assert np.abs(compute_refit_errors([1, 12])).max() < 0.2


@pytest.mark.validation
def test_loo_by_subject_agrees_with_every_refit():
    errors = compute_refit_errors(range(1, 13))
    print(f"largest error {np.abs(errors).max():.3f}, total {errors.sum():.3f}")
    assert np.abs(errors).max() < 0.3
    assert abs(errors.sum()) < 0.7


def test_loo_by_observation_agrees_with_a_refit():
    data, row = bolus.simulate_trial(), 15
    refit = bolus.run_fit(data.drop(index=row))
    values, effects, left_out = (
        refit.get_population_draws(),
        refit.get_effect_draws(),
        data.loc[row],
    )
    eta = effects["CL"][:, 2], effects["V"][:, 2]
    individual = bolus.compute_clearance_and_volume(values, left_out["WT"], *eta)
    z = (
        np.log(left_out["DV"] / bolus.compute_concentration(*individual, left_out["TIME"]))
        / values["SIGMA"]
    )
    density = np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * values["SIGMA"] * left_out["DV"])
    actual = loo.compute_observation_loo(bolus.get_cached_fit()).loc[row, "elpd"]
    assert actual == pytest.approx(np.log(density.mean()), abs=0.08)


def test_the_table_prefers_the_true_model_and_includes_external_estimates(without_weight, tmp_path):
    external = tmp_path / "non|mem.csv"
    external.write_text("Name;Estimate;SE\nCL;1,25;0,1\nvar_V;0,06;\nTHETA9;4;\n")
    fit = bolus.get_cached_fit()
    sources = [str(path) for path in (fit.path, without_weight.path, external)]
    result = stangen.compare(sources, tmp_path / "table.csv", plots=tmp_path / "plots")
    worse = result.loo["subject"].loc["no_weight"]
    print(result)
    assert worse["difference"] < -2 * worse["difference_se"] < 0
    assert "By subject, with_weight predicts clearly better than no_weight." in result.notes()
    table = result.table()
    assert table.loc["CL (L/h)", "non|mem"] == "1.25 (1.09, 1.41)"
    assert table.loc["var_V", "non|mem"] == "0.0600"
    assert list(table.loc["THETA9"]) == ["", "", "4.00"]
    assert "| with_weight | no_weight | non\\|mem |" in result.to_markdown()
    written = pd.read_csv(tmp_path / "table.csv").set_index(["section", "fit", "name"])["value"]
    assert written["estimate", "with_weight", "V"] == pytest.approx(
        fit.get_population_draws()["V"].mean()
    )
    speed = fit.summary["ess_bulk"].min() / fit.run["seconds"]["sample"]
    assert written["sampling", "with_weight", "ess_per_second"] == pytest.approx(speed)
    for name in ("forest.png", "trace.png"):
        assert (tmp_path / "plots" / name).read_bytes().startswith(b"\x89PNG")


def test_fits_of_different_observations_are_rejected(tmp_path):
    data = bolus.simulate_trial()
    data.loc[8, "DV"] += 1
    other = bolus.run_fit(data, draws=50)
    command = ["compare", str(bolus.get_cached_fit().path), str(other.path.parent)]
    refused = CliRunner().invoke(main, command)
    assert refused.exit_code == 2
    assert "`DV` differs for subject 2 at time 3" in refused.output
    shown = CliRunner().invoke(main, [*command, "--no-loo", "-o", str(tmp_path / "table.md")])
    assert "Not converged, and therefore unreliable: fit." in shown.output
    assert "LOO" not in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize(
    "text",
    ["name,estimate\nCL,1\nV,ten", "name,estimate\nCL,1\nCL,2", "name,mean,q5\nCL,1,\nV,2,1"],
)
def test_invalid_external_estimates_name_their_line(text, tmp_path):
    (tmp_path / "outside.csv").write_text(text)
    with pytest.raises(InputError, match="line 3"):
        read_estimates(tmp_path / "outside.csv")


@pytest.mark.parametrize(("draw_count", "expected"), [(100, 0.5), (1000, 2 / 3), (4000, 0.7)])
def test_pareto_k_limit_depends_on_draw_count(draw_count, expected):
    assert loo.get_pareto_k_limit(draw_count) == pytest.approx(expected)


def test_intervals_follow_the_requested_level():
    fit = bolus.get_cached_fit()
    external = pd.DataFrame({"name": ["CL"], "estimate": [1.0], "se": [0.1]})
    result = stangen.compare({"fit": fit, "other": external}, loo=False, interval=0.95)
    expected = np.quantile(fit.get_population_draws()["CL"], [0.025, 0.975])
    assert list(result.estimates.loc["CL", "fit"][["q2.5", "q97.5"]]) == pytest.approx(expected)
    assert result.estimates.loc["CL", ("other", "q97.5")] == pytest.approx(1.196, abs=1e-4)
    assert "95% intervals" in str(result)
    with pytest.raises(InputError, match=r"needs q2\.5 and q97\.5"):
        stangen.compare([fit, external.drop(columns="se").assign(q5=0.8, q95=1.2)], interval=0.95)
