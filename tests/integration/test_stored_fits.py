"""Fit directories of every format open. Never regenerate one; add one for each new format."""

import csv
import shutil
from statistics import median_low

import numpy as np
import pytest
from scipy.linalg import expm

import stangen
from stangen.errors import InputError
from stangen.fits.metadata import FORMAT_VERSION
from stangen.spec.load import load_spec
from tests.helpers.paths import DATA_DIRECTORY, ROOT_DIRECTORY

FITS = DATA_DIRECTORY / "fits"


@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
def test_a_stored_fit_opens_completely(format_version):
    directory = FITS / f"format_{format_version}"
    fit = stangen.open_fit(directory)
    with (directory / "summary.csv").open(encoding="utf-8") as file:
        means = {row["name"]: float(row["mean"]) for row in csv.DictReader(file)}
    assert {
        name: draws.mean() for name, draws in fit.get_population_draws().items()
    } == pytest.approx(means)
    assert fit.records.observed.sum() == 12
    assert "generated quantities" in fit.code
    assert stangen.verify(fit, ROOT_DIRECTORY / "examples/reference/bcva_patient.csv").passed


def read_tree(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def predict_format_1_transit(time, mean_time):
    """Two transfers at rate 3 / MTT, then KA = 2 and CL / V = 0.1, after a dose of 100."""
    rates = np.array([3 / mean_time, 3 / mean_time, 2, 0.1])
    return 100 / 50 * expm((np.diag(-rates) + np.diag(rates[:-1], -1)) * time)[3, 0]


def test_a_format_1_transit_fit_keeps_its_meaning():
    directory = FITS / "format_1_transit"
    before = read_tree(directory)
    table = stangen.predict(directory).query("AMT == 0")
    draws = stangen.open_fit(directory).get_population_draws()["MTT"]
    expected = [
        median_low([predict_format_1_transit(time, draw) for draw in draws])
        for time in table["TIME"]
    ]
    np.testing.assert_allclose(table["IPRED_q50"], expected, rtol=1e-6)

    overrides = ["parameters.MTT.init=4"]
    table = stangen.simulate(directory / "spec.yaml", overrides=overrides, typical=True)
    expected = [predict_format_1_transit(time, 4) for time in table["TIME"]]
    np.testing.assert_allclose(table["PRED"], expected, rtol=1e-6)
    assert "depot_transit3" not in stangen.check(directory / "spec.yaml")
    assert read_tree(directory) == before


@pytest.mark.parametrize("count", [0, 1, 3])
def test_migration_evaluates_a_transit_count_expression(tmp_path, count):
    directory = shutil.copytree(FITS / "format_1_transit", tmp_path / "fit")
    text = (directory / "spec.yaml").read_text().replace("count: 2", "count: N - 1")
    (directory / "spec.yaml").write_text(text.replace("  KA: 2", f"  KA: 2\n  N: {count + 1}"))
    model = stangen.open_fit(directory).model
    assert len(model.compartments) == 2 + count
    assert [parameter.name for parameter in model.parameters] == ["MTT", "SIGMA"]


def test_a_study_does_not_resume_from_a_format_1_transit_fit_with_the_same_text(tmp_path):
    shutil.copytree(FITS / "format_1_transit", tmp_path / "fits/transit")
    for name in ("spec.yaml", "data.csv"):
        shutil.copy(FITS / "format_1_transit" / name, tmp_path)
    with pytest.raises(InputError, match=r"differs in spec\.yaml\. "):
        stangen.fit_variants(tmp_path / "spec.yaml", tmp_path / "fits", chains=2, draws=50)


def test_a_format_1_fit_of_data_that_are_now_rejected_keeps_its_meaning():
    """CRCL -99 is a number, TINF and BLQ are not read, and CMT 1 and 2 are one endpoint."""
    directory = FITS / "format_1_refused_data"
    table = stangen.predict(directory).query("AMT == 0")
    clearance = np.outer(
        stangen.open_fit(directory).get_population_draws()["CL"], np.exp(0.002 * table["CRCL"])
    )
    concentrations = 100 / 50 * np.exp(-clearance / 50 * table["TIME"].to_numpy())
    expected = [median_low(draws) for draws in concentrations.T]
    assert len(table) == 8
    np.testing.assert_allclose(table["IPRED_q50"], expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["format_1_transit", "format_1_refused_data"])
def test_a_format_1_fit_opens_in_every_command(tmp_path, name):
    directory = FITS / name
    page = stangen.report(directory, tmp_path / "report.html").read_text()
    assert "count: 2" not in page
    assert "SIGMA" in str(stangen.compare([directory]))
    assert stangen.verify(directory, directory / "summary.csv").table["agrees"].all()


def test_a_spec_with_an_empty_string_is_serialized():
    spec = load_spec(FITS / "format_2/spec.yaml", overrides=['description=""'])
    assert 'description: ""\n' in spec.to_yaml("data.csv")
