import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose

import stangen
from stangen.analysis.prediction import design
from stangen.cli import main
from stangen.codegen.program import generate_program
from stangen.dataset.reader import read_records
from stangen.errors import InputError, StangenError
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec
from tests.helpers import bolus

ALL_DRAWS = 10**6


@pytest.fixture(scope="module")
def fit():
    return bolus.get_cached_fit()


def get_individual_parameters(fit, number, weight):
    effects = fit.get_effect_draws()
    eta = effects["CL"][:, number - 1], effects["V"][:, number - 1]
    return bolus.compute_clearance_and_volume(fit.get_population_draws(), weight, *eta)


def assert_quantiles(row, name, draws, rtol):
    actual = [row[f"{name}_q{level}"] for level in (5, 50, 95)]
    assert_allclose(actual, np.quantile(draws, [0.05, 0.5, 0.95], method="weibull"), rtol=rtol)


def test_fitted_subjects_keep_their_rows_and_their_own_effects(fit):
    table = stangen.predict(fit, draws=ALL_DRAWS)
    assert table[["ID", "TIME"]].equals(bolus.simulate_trial()[["ID", "TIME"]])
    assert table.loc[table["EVID"] == 1, "IPRED_q50"].isna().all()
    for _, row in table[table["TIME"] == 6].iterrows():
        samples = bolus.compute_concentration(
            *get_individual_parameters(fit, int(row["ID"]), row["WT"]), 6
        )
        assert_quantiles(row, "IPRED", samples, 2e-3)
        assert row["DV_q5"] < row["IPRED_q5"] < row["IPRED_q95"] < row["DV_q95"]


def test_new_subjects_draw_new_effects_even_under_a_fitted_id(fit):
    data = bolus.build_subject(1, 50, {6: np.nan}).drop(columns=["DV", "BLQ"])
    row = stangen.predict(fit, data=data, draws=8000, targets=["DV > 5"]).iloc[1]
    rng = np.random.default_rng(0)
    values = {name: np.tile(draws, 50) for name, draws in fit.get_population_draws().items()}
    eta = rng.normal(0, values["omega_CL"]), rng.normal(0, values["omega_V"])
    ipred = bolus.compute_concentration(*bolus.compute_clearance_and_volume(values, 50, *eta), 6)
    measured = ipred * np.exp(rng.normal(0, values["SIGMA"]))
    assert_quantiles(row, "IPRED", ipred, 0.02)
    assert_quantiles(row, "DV", measured, 0.025)
    assert row["P(DV > 5)"] == pytest.approx(np.mean(measured > 5), abs=0.02)


def test_a_grid_follows_a_new_regimen_of_known_subjects(fit):
    data = pd.DataFrame({"ID": [7, 2], "TIME": 0, "AMT": 100, "II": 12, "ADDL": 1, "WT": 60})
    table = stangen.predict(fit, data=data, known=True, step=6, draws=ALL_DRAWS)
    assert list(table["ID"]) == [7] * 5 + [2] * 5
    assert list(table["TIME"]) == [0, 6, 12, 18, 24] * 2
    for _, row in table.iterrows():
        parameters, time = get_individual_parameters(fit, int(row["ID"]), 60), row["TIME"]
        samples = sum(
            bolus.compute_concentration(*parameters, time - dose_time)
            for dose_time in (0, 12)
            if dose_time <= time
        )
        assert_quantiles(row, "IPRED", samples, 3e-3)


def test_exposure_under_event_kinds_absent_from_the_fitted_data(fit):
    """A steady-state infusion, and ADDL boluses with a weight that changes between them."""
    data = pd.DataFrame(
        [
            {"ID": 3, "TIME": 0, "AMT": 100, "RATE": 50, "II": 12, "SS": 1, "WT": 70, "MIC": 4},
            {"ID": 5, "TIME": 0, "AMT": 100, "II": 8, "ADDL": 1, "WT": 70, "MIC": 1},
            {"ID": 5, "TIME": 8, "EVID": 2, "WT": 70, "MIC": 1},
            {"ID": 5, "TIME": 16, "EVID": 2, "WT": 35, "MIC": 1},
        ]
    )
    target = "AUC / MIC > 26 and Ctrough > 1"
    table = stangen.predict(fit, data=data, known=True, targets=[target], draws=ALL_DRAWS)
    assert table[["ID", "dose", "start", "end"]].to_numpy().tolist() == [
        [3, 1, 0, 12],
        [5, 1, 0, 8],
        [5, 2, 8, 16],
    ]
    clearance, volume = get_individual_parameters(fit, 3, 70)
    rate = clearance / volume
    peak = 50 / clearance * np.expm1(-2 * rate) / np.expm1(-12 * rate)
    trough = peak * np.exp(-10 * rate)
    expected = {"AUC": 100 / clearance, "Cavg": 100 / clearance / 12, "Cmax": peak}
    for name, samples in (expected | {"Ctrough": trough}).items():
        assert_quantiles(table.iloc[0], name, samples, 3e-3)
    met = np.mean((100 / clearance / 4 > 26) & (trough > 1))
    assert 0.02 < met < 0.98
    assert table.loc[0, f"P({target})"] == pytest.approx(met, abs=2e-3)

    first = bolus.compute_concentration(*get_individual_parameters(fit, 5, 70), 8)
    clearance, volume = get_individual_parameters(fit, 5, 35)
    peak, decay = first + 100 / volume, np.exp(-8 * clearance / volume)
    assert_quantiles(table.iloc[1], "Ctrough", first, 3e-3)
    assert_quantiles(table.iloc[2], "Cmax", peak, 3e-3)
    assert_quantiles(table.iloc[2], "AUC", peak * (1 - decay) * volume / clearance, 3e-3)
    last = stangen.predict(fit, data=data, known=True, doses=[-1], draws=ALL_DRAWS)
    assert_allclose(last["AUC_q50"], table["AUC_q50"].iloc[[0, 2]], rtol=1e-4)


def make_crossover(carry="backward"):
    model = lower_spec(load_spec(bolus.build_spec(data={"carry": carry})))
    rows = [(0, 1, 100, 50), (10, 0, 0, 60), (0, 4, 100, 70), (0.9, 1, 50, 80), (3, 0, 0, 90)]
    table = pd.DataFrame(rows, columns=["TIME", "EVID", "AMT", "WT"]).assign(ID="a")
    return model, read_records(model, table, need_dv=False)


@pytest.mark.parametrize(
    ("carry", "weights"), [("backward", [60, 80, 80, 90]), ("forward", [50, 70, 80, 80])]
)
def test_an_added_sample_takes_the_record_that_drives_its_interval(carry, weights):
    model, records = make_crossover(carry)
    period, time = np.array([0, 1, 1, 1]), np.array([5, 0.5, 0.9, 2])
    extended, rows = design.insert_sample_rows(model, records, period, time, 0)
    assert list(extended.time) == [0, 5, 10, 0, 0.5, 0.9, 0.9, 2, 3]
    assert list(extended.columns["WT"][rows]) == weights
    assert_allclose(extended.columns["tad"][rows], [5, 0.5, 0, 1.1])
    assert list(extended.columns["last_dose"][rows]) == [100, 100, 50, 50]


def test_a_reset_starts_a_new_period():
    _, records = make_crossover()
    intervals = design.find_dosing_intervals(records, until=24)
    actual = intervals[["period", "dose", "start", "end"]].to_numpy().tolist()
    assert actual == [[0, 1, 0, 10], [1, 2, 0, 0.9], [1, 3, 0.9, 24]]
    period, time = design.build_time_grid(records, 0.3, None)
    assert list(time[period == 1][:5]) == [0, 0.3, 0.6, 0.9, 1.2]


def test_conditioning_agrees_with_a_refit_that_includes_the_patient(fit):
    patient = bolus.build_subject(99, 40, {1: 14.0, 6: 6.1, 12: 2.9, 30: np.nan})
    unobserved = bolus.build_subject(100, 40, {30: np.nan})
    data = pd.concat([patient, unobserved])
    actual = stangen.predict(fit, data=data, condition=True, draws=4000)
    refit = bolus.run_fit(pd.concat([bolus.simulate_trial(), patient]), draws=1000)
    samples = bolus.compute_concentration(*get_individual_parameters(refit, 13, 40), 30)
    logged = np.log(actual[["IPRED_q5", "IPRED_q50", "IPRED_q95"]].to_numpy())
    exact = np.quantile(np.log(samples), [0.05, 0.5, 0.95])
    print(f"off by {np.abs(logged[4] - exact).max() / np.log(samples).std():.2f} SD")
    assert_allclose(logged[4], exact, atol=0.2 * np.log(samples).std())
    unconditioned = stangen.predict(fit, data=unobserved, draws=4000)
    assert logged[6, 1] == pytest.approx(np.log(unconditioned.loc[1, "IPRED_q50"]), abs=0.06)
    assert logged[6, 1] - logged[4, 1] > 1


def test_conditioning_rejects_unusable_observations(fit):
    with pytest.raises(InputError, match=r"(?s)DV is not a value.*row 3, subject 99"):
        data = bolus.build_subject(99, 40, {1: 14.0, 6: 1}).astype({"DV": object})
        stangen.predict(fit, data=data.replace({"DV": {1: "BLQ"}}), condition=True)
    with pytest.raises(InputError, match="needs observations"):
        stangen.predict(fit, data=bolus.build_subject(99, 40, {1: np.nan}), condition=True)
    with pytest.raises(StangenError, match="Check their units"):
        outlier = bolus.build_subject(99, 40, {1: 14000.0, 2: 0.2, 6: 6100.0})
        stangen.predict(fit, data=outlier, condition=True)


def test_a_target_finds_a_column_in_any_letter_case(fit):
    data = bolus.build_subject(1, 50, {6: np.nan}).assign(mic=1e6)
    table = stangen.predict(fit, data=data, targets=["IPRED < MIC"], draws=20)
    assert table["P(IPRED < MIC)"].iloc[1] == 1


def test_a_time_grid_needs_no_other_program(fit):
    data = pd.DataFrame({"ID": 1, "TIME": [0, 480], "AMT": [100, 0], "WT": 70})
    records = read_records(fit.model, data.assign(II=[12, 0], ADDL=[30, 0]), need_dv=False)
    extended, _ = design.insert_sample_rows(
        fit.model, records, *design.build_time_grid(records, 1, None), 0
    )
    assert generate_program(fit.model, extended).code == generate_program(fit.model, records).code


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"known": True}, "need --data"),
        ({"known": True, "data": bolus.build_subject(77, 70, {1: 1})}, "no subject with this ID"),
        ({"data": bolus.build_subject(1, 70, {})}, "no row to predict"),
        ({"data": bolus.build_subject(1, 70, {}), "exposure": True}, "no such dosing interval"),
        ({"targets": ["Cmin > 1"]}, "`Cmin` has no meaning here"),
        ({"targets": ["AUC + 1"]}, "a target is a comparison"),
        ({"targets": ["AUC > 1"], "step": 1}, "one at a time"),
        ({"output": "out.xlsx"}, r"Name the file \.csv"),
        ({"step": 1e-9}, "Change --step"),
        ({"endpoint": "effect"}, "no endpoint effect"),
    ],
)
def test_invalid_options_are_rejected(fit, options, message):
    with pytest.raises(InputError, match=message):
        stangen.predict(fit, **options)


def test_the_command_writes_its_table_but_never_over_the_fit(fit, tmp_path):
    command = ["predict", str(fit.path), "--dose", "-1", "--target", "Cmax > 0", "-o"]
    assert CliRunner().invoke(main, [*command, str(tmp_path / "out.csv")]).exit_code == 0
    assert list(pd.read_csv(tmp_path / "out.csv")["P(Cmax > 0)"]) == [1] * 12
    assert CliRunner().invoke(main, [*command, str(fit.path / "data.csv")]).exit_code == 2


def test_typical_subjects_pred_and_covariates_on_a_grid(fit):
    data = pd.DataFrame({"ID": [7, 2], "TIME": 0, "AMT": 100, "WT": [40, 90], "ARM": ["a", "b"]})
    options = {"data": data, "step": 6, "until": 6, "draws": 4000}
    typical = stangen.predict(fit, typical=True, interval=0.95, **options)
    assert typical[["WT", "ARM"]].to_numpy().tolist() == [[40, "a"]] * 2 + [[90, "b"]] * 2
    parameters = bolus.compute_clearance_and_volume(fit.get_population_draws(), 90, 0, 0)
    expected = np.quantile(bolus.compute_concentration(*parameters, 6), [0.025, 0.5, 0.975])
    actual = typical.loc[3, ["IPRED_q2.5", "IPRED_q50", "IPRED_q97.5"]].to_numpy(float)
    assert_allclose(actual, expected, rtol=2e-3)
    assert stangen.predict(fit, **options).loc[3, "PRED"] == pytest.approx(expected[1], rel=1e-3)


def test_draws_of_tmax_and_time_above_in_each_format(fit, tmp_path):
    data = pd.DataFrame({"ID": [3], "TIME": 0, "AMT": 100, "RATE": 50, "II": 48, "SS": 1})
    options = {"data": data.assign(WT=70, MIC=2), "known": True, "draws": ALL_DRAWS}
    options["metrics"] = ["time_above(2 * MIC)", "AUC / MIC"]
    draws = stangen.predict(fit, return_draws=True, save_draws=tmp_path / "a.nc", **options)
    clearance, volume = get_individual_parameters(fit, 3, 70)
    rate, plateau = clearance / volume, 50 / clearance
    peak = plateau * np.expm1(-2 * rate) / np.expm1(-48 * rate)
    rise = np.log((plateau - peak * np.exp(-46 * rate)) / (plateau - 4)) / rate
    expected = 2 - rise + np.log(peak / 4) / rate
    assert_allclose(draws["time_above(2 * MIC)"][:, 0], expected, rtol=1e-4)
    assert_allclose(draws["Tmax"], 2)
    assert draws["WT"].item() == 70
    saved = xr.load_dataset(tmp_path / "a.nc", engine="h5netcdf")
    assert_allclose(saved["AUC \N{DIVISION SLASH} MIC"][:, 0], 50 / clearance, rtol=2e-3)
    for _ in range(2):  # an earlier file is replaced
        stangen.predict(fit, save_draws=tmp_path / "rows.parquet", draws=20)
    long = pd.read_parquet(tmp_path / "rows.parquet")
    assert long.groupby("TIME")["IPRED"].count().to_dict() == dict.fromkeys(bolus.TIMES, 20 * 12)


def test_a_dose_is_recommended_from_the_patients_own_samples(fit):
    """The samples follow a clearance of 0.6, so that 60 gives an AUC of 100 at steady state."""
    samples = {t: bolus.compute_concentration(0.6, 10, t) for t in (1, 3, 6, 12, 24, 36)}
    planned = pd.DataFrame({"ID": [99], "TIME": 48, "EVID": 1, "AMT": 100, "II": 12, "ADDL": 20})
    data = pd.concat([bolus.build_subject(99, 70, samples), planned.assign(WT=70, BLQ=0)])
    options = {"data": data, "candidates": [100, 30, 60], "targets": ["AUC > 75", "AUC < 120"]}
    table = stangen.predict(fit, condition=True, **options)
    assert table[["AMT", "recommended"]].to_numpy().tolist() == [[30, 0], [60, 1], [100, 0]]
    assert_allclose(table["AUC_q50"] / table["AMT"], 1 / 0.6, rtol=0.1)
    assert table.loc[2, "AUC_q5"] / table.loc[1, "AUC_q5"] == pytest.approx(100 / 60, rel=1e-4)
    with pytest.raises(InputError, match="Add the planned doses"):
        stangen.predict(fit, **options | {"data": data[:-1]})
