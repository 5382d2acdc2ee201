import base64
import io
import json
import os
import re
import shutil
import subprocess

import arviz as az
import docx
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import stangen
from stangen import plots
from stangen.analysis import individuals
from stangen.analysis.checks import binning, sensitivity, vpc
from stangen.analysis.regimens import covariate_effects
from stangen.cli import main
from stangen.errors import InputError
from stangen.fits.output_files import is_generated_file
from stangen.reporting.findings import classify_sensitivity, collect_findings
from stangen.reporting.plots import style
from tests.helpers import bolus

MARKUP = '</pre><img src="missing.png"><script>console.error(1)</script>$\\oops{$'


@pytest.fixture(scope="module")
def diagnostics():
    return plots.Review(bolus.get_cached_fit())


@pytest.fixture(scope="module")
def page():
    """The report of a fit in which all free text is markup."""
    model, data = bolus.build_spec(description=MARKUP), bolus.simulate_trial(9)
    data["ID"] = MARKUP[-12:] + data["ID"].astype(str)
    data[MARKUP] = np.where(data["WT"] > 60, "$\\oops{$", "<b>")
    new = bolus.simulate_trial(3, seed=2)
    model["parameters"]["CL"]["description"] = "=1+1 \x07\\input{x} 50% & [a]"
    model["observations"]["concentration"]["unit"] = MARKUP[-8:]
    fit = bolus.run_fit(data, model, draws=100)
    options = {"data": new, "strata": [MARKUP], "interval": 0.8, "all_profiles": True}
    return stangen.report(fit, tables=fit.path.parent / "tables", **options)


def test_the_report_names_the_runtime_and_its_version(page):
    assert re.search(r"(stanli|CmdStan)\s+\d+\.\d+", page.read_text())


def test_text_stays_text_and_nothing_is_fetched(page):
    html = page.read_text()
    assert "<script" not in html
    assert "&lt;script&gt;console.error(1)" in html
    assert set(re.findall(r'(?:src|href)="(data:|#|[^"]*)', html)) == {"data:", "#"}
    assert "Do not rely on this fit" in html
    embedded = re.search(r'"individuals.csv" href="data:text/csv;base64,([^"]*)', html)[1]
    saved = pd.read_csv(page.with_name("individuals.csv"))
    pd.testing.assert_frame_equal(pd.read_csv(io.BytesIO(base64.b64decode(embedded))), saved)


def test_chromium_loads_it_with_no_request_and_no_console_message(page, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")

    def load_page(path):
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
        flags += " --disable-background-networking --disable-component-update"
        flags += " --enable-logging=stderr" + " --no-sandbox" * (os.geteuid() == 0)
        path_flags = [
            f"--user-data-dir={tmp_path / path.stem}",
            f"--log-net-log={tmp_path / 'net'}",
        ]
        command = [chromium, *flags.split(), *path_flags, path.as_uri()]
        process = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
        events = json.loads((tmp_path / "net").read_text())["events"]
        requests = [event["params"] for event in events if "initiator" in event.get("params", {})]
        by_page = [request for request in requests if request["initiator"] in ("null", "file://")]
        return process.stdout, re.findall(r":CONSOLE.*", process.stderr), by_page

    dom, messages, requests = load_page(page)
    assert (messages, requests) == ([], [])
    assert dom.count("<img ") == dom.count("<figure>") == 14
    # The Content-Security-Policy turns any request into a console message, which is detected.
    broken = tmp_path / "broken.html"
    broken.write_text(page.read_text().replace("<nav>", '<nav><img src="missing.png">'))
    assert "missing.png" in "".join(load_page(broken)[1])


def test_the_verdict_passes_the_true_model_and_fails_a_wrong_structure(diagnostics):
    headline, _ = collect_findings(diagnostics)
    assert headline.text == "The fit converged, and the model reproduces the data."
    wrong = plots.Review(bolus.run_fit(bolus.simulate_trial(24, distribution_phase=40)))
    assert "does not reproduce concentration" in collect_findings(wrong)[0].text
    vpc_data = wrong.get_endpoint(None).build_vpc_data("time")
    medians = vpc.compute_vpc(vpc_data, corrected=True).statistics["median"]
    assert medians[0, 0] > np.quantile(medians[1:, 0], 0.975)


def test_a_prior_only_fit_gets_a_prior_predictive_check():
    fit = bolus.run_fit(
        bolus.simulate_trial(), bolus.build_spec(constants={"prior_CL": 0.02}), prior_only=True
    )
    html = stangen.report(fit).read_text()
    assert "The prior predictive check fails for concentration." in html
    assert "Prior predictive check" in html
    assert "Shrinkage" not in html
    with pytest.raises(InputError, match="no LOO"):
        stangen.compare([fit])


def test_individual_values_and_covariate_effects_follow_the_draws(diagnostics):
    values, effects = diagnostics.draws.population, diagnostics.draws.effects
    weights = bolus.simulate_trial().groupby("ID")["WT"].first().to_numpy()
    table = individuals.build_parameter_table(diagnostics.draws, diagnostics.records)
    clearance, _ = bolus.compute_clearance_and_volume(values, weights[4], effects["CL"][:, 4], 0)
    assert table.loc[4, "CL_q50"] == pytest.approx(np.median(clearance), rel=1e-3)
    forest = individuals.compute_covariate_effects(diagnostics.draws, diagnostics.records)
    assert list(forest["contrast"]) == [f"25 vs {weights[5]}", f"160 vs {weights[5]}"]
    ratios = (weights[[0, -1]] / weights[5]) ** np.median(values["WT_CL"])
    assert_allclose(forest["median"], ratios, rtol=1e-3)
    assert individuals.find_lognormal_effects(diagnostics.model) == {"CL", "V"}


def test_residuals_of_the_true_model_are_standard_normal(diagnostics):
    observed = diagnostics.get_endpoint("concentration")
    assert observed.censored.any()
    assert stats.kstest(observed.compute_residuals("individual"), "norm").pvalue > 0.05
    log_ratios = np.log(observed.dv / observed.typical)
    assert stats.pearsonr(log_ratios, observed.compute_residuals("population"))[0] > 0.5


def test_prediction_correction_removes_the_dose():
    typical = np.array([1.0, 10, 100, 1, 10, 100])
    values = np.array([2 * typical, typical, typical])
    vpc_data = vpc.VpcData(np.repeat([1.0, 2], 3), values, 0 * values, typical, True, False)
    assert_allclose(vpc.compute_vpc(vpc_data, corrected=True).points, 20)


def test_bins_keep_each_visit_together():
    visits = np.repeat([2, 24, 48, 50, 96, 168], [12, 100, 3, 30, 12, 12])
    times = visits + np.random.default_rng(0).uniform(-0.5, 0.5, len(visits))
    assert [len(rows) for rows in binning.assign_bins(times)] == [12, 100, 33, 12, 12]
    assert [len(rows) for rows in binning.assign_bins(np.arange(120.0))] == [30] * 4


def test_power_scaling_finds_a_prior_that_conflicts_with_the_data(diagnostics):
    assert classify_sensitivity(diagnostics.sensitivity)["CL"] == ""
    model = bolus.build_spec(constants={"prior_CL": 1.6, "prior_CL_sd": 0.1})
    table = plots.Review(bolus.run_fit(bolus.simulate_trial(), model, draws=250)).sensitivity
    row = table.assign(finding=classify_sensitivity(table)).loc["CL"]
    assert (row["finding"], row["source"]) == ("possible prior-data conflict", "CL")
    assert row["sensitivity"] > 2 * sensitivity.SENSITIVITY_THRESHOLD


def test_each_plot_is_a_function(diagnostics):
    figure = plots.profiles(diagnostics, subjects=[3, "5"])
    assert isinstance(figure, Figure)
    assert [ax.get_title() for ax in figure.axes] == ["ID 3", "ID 5"]
    with pytest.raises(InputError, match="no column SEX"):
        plots.vpc(diagnostics, by="SEX")


def test_plot_and_verdict_use_requested_bins(diagnostics, tmp_path, monkeypatch):
    lines = plots.vpc(diagnostics, bins=[0, 3, 24]).axes[0].get_lines()
    (median,) = (line for line in lines if line.get_label() == "observed median")
    assert list(median.get_xdata()) == [2, 12]
    requested = []

    def record_bins(x, bins, predictions):
        requested.append(bins)
        return binning.assign_bins(x, bins, predictions)

    monkeypatch.setattr(vpc, "assign_bins", record_bins)
    command = ["report", str(diagnostics.fit.path), "-o", str(tmp_path / "report.html"), "--bins"]
    assert CliRunner().invoke(main, [*command, "0,3,24"]).exit_code == 0
    assert requested == [[0, 3, 24]] * 3  # the verdict, and the plot's two panels
    assert CliRunner().invoke(main, [*command, "many"]).exit_code == 2


def test_verdict_is_unchecked_with_too_few_replicates():
    diagnostics = plots.Review(bolus.get_cached_fit())
    diagnostics.replicate_count = 50
    assert "unchecked" in collect_findings(diagnostics)[0].text


def test_tables_hold_the_posterior_and_keep_text_as_text(page):
    directory, draws = (
        page.parents[1] / "tables",
        stangen.open_fit(page.parent).get_population_draws(),
    )
    estimates = pd.read_csv(directory / "estimates.csv", index_col=0)
    expected = np.quantile(draws["CL"], [0.1, 0.5, 0.9])
    assert_allclose(estimates.loc["CL", ["lower", "median", "upper"]].to_numpy(float), expected)
    assert estimates.loc["CL", "Description"].startswith("'=1+1")
    latex = (directory / "estimates.tex").read_text()
    assert r"\textbackslash input\{x\} 50\% \& {[}a]" in latex
    assert r"80\% interval" in latex
    estimates, demographics, disposition = (
        [[cell.text for cell in row.cells] for row in table.rows]
        for table in docx.Document(directory / "tables.docx").tables
    )
    assert estimates[1][:3] == ["CL", "L/h", "=1+1  \\input{x} 50% & [a]"]
    assert float(estimates[1][3]) == pytest.approx(expected[1], rel=0.005)
    data = bolus.simulate_trial(9)
    weights = data.groupby("ID")["WT"].first()
    assert demographics[1][:3] == ["Subjects", "N", "9"]
    assert demographics[2][:3] == ["WT", "Mean (SD)", f"{weights.mean():.1f} ({weights.std():.1f})"]
    counts = {row[0]: row[2] for row in disposition}
    assert (counts["Observations"], counts["Censored"]) == ("45", str(data["BLQ"].sum()))
    for path in directory.iterdir():
        assert is_generated_file(path), path


def test_exposure_forest_follows_the_closed_form(diagnostics):
    regimen = covariate_effects.find_typical_regimen(diagnostics.records)
    assert (regimen.amount, regimen.interval, regimen.dose_count) == (100, 24, 1)
    draws = diagnostics.draws
    table = covariate_effects.compute_exposure_effects(draws, diagnostics.records, 0, regimen, 0.8)
    median_weight = bolus.simulate_trial().groupby("ID")["WT"].first()[6]
    metrics = []
    for weight in (160, median_weight):
        clearance, volume = bolus.compute_clearance_and_volume(draws.population, weight, 0, 0)
        decay = np.exp(-24 * clearance / volume)
        metrics.append(np.array([(1 - decay) / clearance, 1 / volume, decay / volume]))
    expected = np.quantile(metrics[0] / metrics[1], [0.1, 0.5, 0.9], axis=1, method="weibull").T
    assert_allclose(table[["lower", "median", "upper"]][3:], expected, rtol=0.005)


def test_the_verdict_names_a_covariate_that_the_model_misses():
    data, spec = bolus.simulate_trial(24), bolus.build_spec()
    data["AGE"], data["LNDV"] = data["ID"] * 7 % 24, np.log(data["DV"].where(data["DV"] > 0))
    for section in ("parameters", "covariates", "priors"):
        del spec[section]["WT_CL"]
    _, findings = collect_findings(plots.Review(bolus.run_fit(data, spec, draws=200)))
    (text,) = (finding.text for finding in findings if "misses" in finding.text)
    assert re.fullmatch(r"The model misses an effect of WT: .* of eta_CL \(p = \S+\)\.", text)


def test_axes_have_units(page):
    axes = plots.vpc(page.parent).axes[0]
    assert axes.get_ylabel() == f"concentration ({MARKUP[-8:]})"
    assert axes.figure.axes[1].get_xlabel() == "Time (h)"


def test_a_fit_displays_its_verdict_and_converts_to_arviz(diagnostics):
    fit = diagnostics.fit
    html = fit._repr_html_()
    assert "the model reproduces the data" in html
    assert "omega_CL" in html
    tree = fit.to_arviz(draws=100)
    assert "log_likelihood" not in fit.posterior
    posterior, row = tree["posterior"], bolus.simulate_trial().iloc[8]  # ID 2 at 3 h
    eta = (posterior[name].sel(subject="2") for name in ("eta_CL", "eta_V"))
    parameters = bolus.compute_clearance_and_volume(posterior, row["WT"], *eta)
    median = bolus.compute_concentration(*parameters, row["TIME"])
    expected = stats.lognorm.logpdf(row["DV"], posterior["SIGMA"], scale=median)
    assert_allclose(tree["log_likelihood"]["DV"][..., 6], expected, rtol=1e-6)
    assert tree["observed_data"]["DV"][6] == row["DV"]
    standardized = np.log(tree["posterior_predictive"]["DV"][..., 6] / median) / posterior["SIGMA"]
    assert stats.kstest(standardized.to_numpy().ravel(), "norm").pvalue > 0.01
    with pytest.warns(UserWarning, match="shape parameter"):  # with five samples per subject
        assert az.loo(tree).n_data_points == 60
    figure = style.detach_arviz_figure(az.plot_ppc_dist(tree, backend="matplotlib", num_samples=5))
    assert len(figure.axes[0].lines) == 6
    assert len(fit.predict(draws=20)) == len(bolus.simulate_trial())
