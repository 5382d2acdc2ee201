"""`regimens` on a one-compartment bolus model, against its closed forms."""

import copy
import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import stats

from stangen import regimens
from stangen.analysis.draws import load_population_draws
from stangen.analysis.regimens.superposition import SuperpositionSolver
from stangen.cli import main
from stangen.errors import InputError
from stangen.fits.output_files import is_generated_file
from tests.helpers import bolus

DRAW_COUNT = 200
STEADY = {"amount": 100, "interval": 12, "doses": "steady_state"}


@pytest.fixture(scope="module")
def fit():
    return bolus.get_cached_fit()


@pytest.fixture(scope="module")
def population(fit):
    return load_population_draws(fit, DRAW_COUNT)


def compute_median_auc(population, amount, weight):
    return amount / bolus.compute_clearance_and_volume(population, weight, 0, 0)[0]


def assert_interval(row, draws, interval=0.9, **tolerance):
    expected = np.quantile(draws, [0.5, (1 - interval) / 2, (1 + interval) / 2], method="weibull")
    assert_allclose(row[["median", "lower", "upper"]].to_numpy(float), expected, **tolerance)


@pytest.mark.parametrize("interval", [0.8, pytest.param(0.5, marks=pytest.mark.validation)])
def test_exposure_and_attainment_match_closed_forms(fit, population, tmp_path, interval):
    (tmp_path / "subjects.csv").write_text("WT\n40\n100\n")
    design = {
        "population": {"from": tmp_path / "subjects.csv"},
        "regimens": {"per_kg": STEADY | {"amount": "1.5 * WT"}},
        "groups": {"WT": [0, 70, 200]},
        "targets": ["AUC > 100"],
    }
    results = regimens(fit, design, draws=DRAW_COUNT, interval=interval)
    exposure = results.exposure.set_index(["group", "metric", "percentile"])
    for index, (group, weight) in enumerate([("0 <= WT < 70", 40), ("70 <= WT < 200", 100)]):
        median, omega = compute_median_auc(population, 1.5 * weight, weight), population["omega_CL"]
        for percentile in (5, 50, 95):
            auc = median * np.exp(omega * stats.norm.ppf(percentile / 100))
            assert_interval(exposure.loc[group, "AUC", percentile], auc, interval, rtol=0.005)
            assert_interval(exposure.loc[group, "Cavg", percentile], auc / 12, interval, rtol=0.005)
        attained = stats.norm.cdf(np.log(median / 100) / omega)
        assert_interval(results.attainment.iloc[index], attained, interval, atol=0.007)


@pytest.mark.parametrize(("is_superposed", "tolerance"), [(True, 2e-5), (False, 2e-3)])
def test_every_subject_follows_the_closed_form_on_shared_effects(
    fit, monkeypatch, is_superposed, tolerance
):
    if not is_superposed:
        monkeypatch.setattr(SuperpositionSolver, "is_applicable", False)
    design = {
        "population": {"size": 30},
        "regimens": {
            "single": {"amount": 8, "interval": 12, "doses": 1},
            "higher": {"amount": 11, "interval": 12, "doses": 1},
            "infused": STEADY | {"duration": "WT / 40"},
            "loaded": [
                {"amount": 200, "interval": 6, "doses": 1},
                {"amount": "WT", "interval": "8 if WT > 60 else 24", "doses": 3},
            ],
        },
        "metrics": "time_above(0.5)",
    }
    draws = regimens(fit, design, draws=20, keep_draws=True).draws
    single, higher, infused, loaded = (draws.sel(regimen=x) for x in design["regimens"])
    assert_allclose(higher["AUC"] / single["AUC"], 1.375, rtol=1e-6)

    volume, weight = 8 / single["Cmax"].to_numpy(), draws["WT"].to_numpy()
    rate = np.log(single["Cmax"] / single["Ctrough"]).to_numpy() / 12
    clearance, duration = rate * volume, weight / 40
    assert_allclose(single["AUC"], -8 * np.expm1(-12 * rate) / clearance, rtol=tolerance)
    above = np.clip(np.log(11 / volume / 0.5) / rate, 0, 12)
    assert_allclose(higher["time_above(0.5)"], above, atol=12 * tolerance)

    peak = 100 / duration / clearance * np.expm1(-duration * rate) / np.expm1(-12 * rate)
    assert_allclose(infused["AUC"], 100 / clearance, rtol=tolerance)
    assert_allclose(infused["Cmax"], peak, rtol=tolerance)
    assert_allclose(infused["Tmax"], duration + 0 * rate, rtol=tolerance)
    assert_allclose(infused["Ctrough"], peak * np.exp(rate * (duration - 12)), rtol=tolerance)

    tau = np.where(weight > 60, 8, 24)
    amount = 200 * np.exp(-rate * (6 + 2 * tau)) + sum(
        weight * np.exp(-rate * k * tau) for k in range(3)
    )
    assert_allclose(loaded["Cmax"], amount / volume, rtol=tolerance)
    assert_allclose(
        loaded["Cavg"], -amount * np.expm1(-tau * rate) / clearance / tau, rtol=tolerance
    )


def test_best_candidate_and_its_probability(fit, population):
    amounts = np.array([60, 75, 90, 105, 120, 200])
    design = {
        "population": {"set": {"WT": 70}},
        "regimens": {"flat": STEADY | {"amount": "D", "candidates": {"D": amounts[::-1]}}},
        "targets": ["AUC > 80", "AUC < 120"],
    }
    median, omega = compute_median_auc(population, amounts[:, None], 70), population["omega_CL"]
    above, too_high = (stats.norm.cdf(np.log(median / limit) / omega) for limit in (80, 120))
    best = np.median(above - too_high, axis=1).argmax()
    row = regimens(fit, design, draws=DRAW_COUNT).doses.iloc[0]
    assert (row["candidate"], row["target"]) == (f"D={amounts[best]}", "all targets")
    assert_interval(row, (above - too_high)[best], atol=0.01)
    expected = np.mean((above - too_high).argmax(axis=0) == best)
    assert 0.3 < expected < 0.95
    assert row["probability_best"] == pytest.approx(expected, abs=0.03)

    lowest = regimens(fit, design | {"targets": "AUC > 80", "attainment": 0.6}, draws=DRAW_COUNT)
    assert lowest.doses.loc[0, "amount"] == amounts[np.median(above, axis=1) >= 0.6][0] < 200


@pytest.mark.validation
def test_a_reference_range_is_simulated_at_each_draw(fit, population):
    design = {
        "population": {"set": {"WT": 30}},
        "regimens": {"child": STEADY | {"amount": "D", "candidates": {"D": [25, 50, 100]}}},
        "reference": {"metric": "AUC", "population": {"set": {"WT": 70}}, "regimen": STEADY},
    }
    results = regimens(fit, design, draws=DRAW_COUNT)
    ratio = compute_median_auc(population, 50, 30) / compute_median_auc(population, 100, 70)
    shift, z = np.log(ratio) / population["omega_CL"], stats.norm.ppf(0.95)
    assert results.doses.loc[0, "candidate"] == "D=50"
    inside = stats.norm.cdf(z - shift) - stats.norm.cdf(-z - shift)
    assert_interval(results.doses.iloc[0], inside, atol=0.015)

    design["reference"] = {"metric": "AUC", "range": [90, 1e9]}
    above = stats.norm.cdf(
        np.log(compute_median_auc(population, 50, 30) / 90) / population["omega_CL"]
    )
    assert_interval(regimens(fit, design, draws=DRAW_COUNT).attainment.iloc[1], above, atol=0.007)


def test_the_command_marks_extrapolation_and_keeps_text_as_text(fit, tmp_path):
    name = "=<script>$\\x{$"
    (tmp_path / "subjects.csv").write_text("ID,Wt,SEX\n-,kg,-\n1,10,F\n2,50,F\n3,60,M\n4,500,M\n")
    (tmp_path / "regimens.yaml").write_text(f"""
population: {{from: subjects.csv, size: 90, where: WT < 100}}
regimens:
  '{name}':
    {{amount: 'D if SEX == "F" else 2 * D', interval: 12, doses: 3, candidates: {{D: [1, 50]}}}}
groups: {{WT: [20, 60], SEX: [F, M]}}
targets: Ctrough > 1
""")
    output, draws = tmp_path / "out", tmp_path / "draws.nc"
    command = ["regimens", fit.path, tmp_path / "regimens.yaml", "-o", output, "--draws", 20]
    result = CliRunner().invoke(main, list(map(str, [*command, "--save-draws", draws])))
    assert result.exit_code == 0, result.output
    assert all(map(is_generated_file, [*output.iterdir(), draws]))  # a new run may replace them
    note = "WT 10 (fitted: 25 to 160)"
    assert f"WT < 20, SEX = F † is outside the fitted data: {note}" in result.output
    for file in ("exposure", "attainment", "doses"):
        table = pd.read_csv(output / f"{file}.csv", keep_default_na=False)
        assert table.loc[0, "regimen"].startswith(f"'{name}")
        assert dict(zip(table["group"], table["extrapolated"], strict=True)) == {
            "WT < 20, SEX = F": note,
            "20 <= WT <= 60, SEX = F": "",
            "20 <= WT <= 60, SEX = M": "",
        }
    assert table[["amount", "subjects"]].to_numpy().tolist() == [[50, 30], [50, 30], [100, 30]]
    html = (output / "report.html").read_text()
    assert note in html
    assert "<script" not in html
    assert set(re.findall(r'(?:src|href)="(data:|#|[^"]*)', html)) == {"data:", "#"}
    saved = xr.load_dataset(draws, engine="h5netcdf")
    assert saved["AUC"].shape == (2, 20, 90)
    assert set(saved["extrapolated"].to_numpy().ravel()) == {"", note}


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("regimens.a.intervall", 12, r"(?s):\d+:\d+: unknown key `intervall`.*mean `interval`"),
        ("regimens.a.amount", "2 * WTT", r"(?s)`WTT` has no meaning.*mean `WT`"),
        ("regimens.a.amount", "WT - 30", r"(?s)`amount` must be 0 or more.*It is -5 .*line 2"),
        ("regimens.a.interval", 0, "`interval` must be above 0"),
        ("regimens.a.doses", 2.5, "`doses` must be an integer"),
        ("regimens.a.doses", "steady state", "Write `steady_state`"),
        ("regimens.a.compartment", "depot", "no compartment `depot`"),
        ("regimens.a.rate", -2, "central has no duration"),
        ("regimens.a.candidates", {"D": [1, 2]}, "reads D"),
        ("population.set", {"WTT": 9}, r"(?s)reads WTT.*mean `WT`"),
        ("regimens.a", [STEADY, STEADY], "does not depend on the periods before it"),
        ("population.where", "WT < 1", "none of the 12 subjects"),
        ("population.set", {"WT": 0}, "WT must be above 0"),
        ("population.from", "absent.csv", "Cannot read absent.csv"),
        ("groups", {"WT": [40, 20]}, "must be increasing"),
        ("groups", {"AGE": [1, 2]}, "no column `AGE`"),
        ("targets", ["AUC"], "a target is a comparison"),
        ("targets", ["time_above(Cmax) > 1"], "takes one threshold"),
        ("reference", {"metric": "AUC"}, "has no range"),
        ("reference", {"metric": "AUC", "regimen": STEADY | {"interval": 24}}, "Match `Cavg`"),
        ("endpoint", "effect", "no endpoint effect"),
    ],
)
def test_invalid_files_are_rejected(fit, path, value, message):
    design = section = copy.deepcopy({"population": {}, "regimens": {"a": STEADY}})
    *parents, key = path.split(".")
    for parent in parents:
        section = section[parent]
    section[key] = value
    with pytest.raises(InputError, match=message):
        regimens(fit, design, draws=20)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID,WT\n1,50\n2,.\n", r"(?s)WT is missing.*line 3"),
        ("ID,WT\n1,50\n2,heavy\n", r"line 3.*heavy"),
        ("ID,WT\n1,50\n1,60\n", r"(?s)ID is repeated.*line 3"),
        ("ID,AGE\n1,5\n", "no header names the column WT"),
    ],
)
def test_invalid_population_tables_are_rejected(fit, tmp_path, text, message):
    (path := tmp_path / "subjects.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        regimens(fit, {"population": {"from": path}, "regimens": {"a": STEADY}}, draws=20)
