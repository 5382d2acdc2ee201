"""The importer translates each construct exactly, or refuses it by name."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import stangen
from stangen.analysis.individuals import find_lognormal_effects
from stangen.dataset.reader import read_records
from stangen.errors import DataError, SpecError
from stangen.inference.evaluation import evaluate_model
from stangen.inference.inits import build_initial_population, build_zero_effects
from tests.helpers.control_streams import CL, TABLE, V
from tests.helpers.oracle import predict_rows
from tests.helpers.paths import DATA_DIRECTORY
from tests.unit.nonmem.test_import import ONE_COMPARTMENT_PK, build_oracle_system, evaluate_at_inits

CASES_DIRECTORY = DATA_DIRECTORY / "cases" / "nonmem"


def predict_observations(model):
    """The typical predictions of the imported equations, solved by the oracle."""
    table = (
        pd.read_csv(model.data.file, na_values=".").fillna(0).drop(columns="CMT", errors="ignore")
    )
    table = table.assign(EVID=(table.AMT > 0).astype(int))
    return np.asarray(predict_rows(build_oracle_system(model), table))[table.EVID == 0]


def compute_oral_concentration(times, ka, clearance, volume):
    k, times = clearance / volume, np.array(times)
    return 100 / volume * ka / (ka - k) * (np.exp(-k * times) - np.exp(-ka * times))


def test_unnamed_compartments_are_counted(import_case):
    predictions = predict_observations(import_case("bare_comp"))
    np.testing.assert_allclose(predictions, [2.9750, 1.3161, 2.0930, 1.2136], atol=5e-5)
    rates = np.array([[-0.6, 0.3], [0.5, -0.3]])
    np.testing.assert_allclose(predictions[0], 5 * linalg.expm(rates)[0, 0], rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "file_name", "times", "parameters"),
    [
        ("bare_comp", "then_named.ctl", [1, 6, 2, 8], (1, 2, 20)),
        ("tol_no_equals", "run.ctl", [1, 6, 2, 8], (1, 2, 20)),
        ("comp_empty", "run.ctl", [1, 6], (1, 2, 20)),
        ("twomodel", "run.ctl", [1, 4] * 3, (5, 1, 10)),
    ],
)
def test_oral_model_predictions(import_case, name, file_name, times, parameters):
    expected = compute_oral_concentration(times, *parameters)
    np.testing.assert_allclose(predict_observations(import_case(name, file_name)), expected, 1e-7)


@pytest.mark.parametrize(
    ("name", "times", "initial_concentrations"),
    [
        ("a_initial", [1, 4] * 3, 10 + 5),
        ("input_commas", [1, 6, 2, 8], 5),
        ("subcomma", [1, 4] * 3, 10),
        ("amp", [1, 4] * 3, 700 / np.array([61, 71, 62, 72, 63, 73])),
        ("thetanocomma", [1, 4] * 3, 10),
        ("randcond", [1, 4] * 3, 100 / np.array([10, 10, 15, 15, 15, 15])),
    ],
)
def test_bolus_model_predictions(import_case, name, times, initial_concentrations):
    expected = initial_concentrations * np.exp(-0.1 * np.array(times))
    np.testing.assert_allclose(predict_observations(import_case(name)), expected, 1e-7)


@pytest.mark.parametrize(
    ("name", "row_count", "subject_count", "observation_count"),
    [
        ("noheader", 9, 3, 6),
        ("pred_amt", 5, 2, 5),
        ("pred_ignore", 3, 1, 2),
        ("shifted_header", 6, 2, 4),
        ("reused_id", 8, 3, 5),
    ],
)
def test_record_counts(import_case, name, row_count, subject_count, observation_count):
    records = read_records(import_case(name))
    assert len(records.time) == row_count
    assert len(set(records.subject)) == subject_count
    assert records.observed.sum() == observation_count


def test_amt_is_a_covariate_under_pred(import_case):
    model = import_case("pred_amt")
    records = read_records(model)
    terms = [
        evaluate_at_inits(model, model.endpoints[0].log_likelihood, AMT_3=amount, DV=dv)
        for amount, dv in zip(records.columns["AMT_3"], records.dv, strict=True)
    ]
    assert sum(terms) == pytest.approx(-4.2678, abs=5e-5)


@pytest.mark.parametrize("name", ["ylo", "ctlo"])
def test_truncated_and_interval_likelihoods(import_case, name):
    model = replace(import_case(name), runtime_choice="stanli")
    records = read_records(model)
    values = build_initial_population(model), build_zero_effects(model, records)
    dv, normal = records.dv[records.observed], stats.norm(10 * np.exp([-0.1, -0.4] * 3), 0.1**0.5)
    expected = {
        "ylo": normal.logpdf(dv) - normal.logsf(2.5),
        "ctlo": np.log(normal.cdf(dv + 0.5) - normal.cdf(dv - 0.5)),
    }
    assert model.endpoints[0].error is not None  # so it can be simulated
    actual = evaluate_model(model, records, *values)["log_lik"][0]
    np.testing.assert_allclose(actual, expected[name], rtol=1e-5)


@pytest.mark.parametrize("mean", [1.0, 5.1, 9.0])
def test_interval_with_estimated_limits(import_stream, mean):
    error = "CTLO = DV - THETA(8)\nCTUP = DV + 0.6\nY = F + 2*EPS(1)"
    model, normal = import_stream(error=error), stats.norm(abs(mean - 5), 0.4)
    actual = evaluate_at_inits(
        model, model.endpoints[0].log_likelihood, None, {"central": V * mean}, DV=5
    )
    assert actual == pytest.approx(math.log(normal.cdf(0.6) - normal.cdf(-0.6)))


@pytest.mark.parametrize(
    ("bounds", "intervals"),
    [
        ("YUP = THETA(1) + 0.1", [(-np.inf, 2.1)]),
        ("YLO = 1.4\nYUP = THETA(1) + 0.1", [(1.4, 2.1)]),
        ("YLO = 2.1\nYUP = 1.6", [(-np.inf, 1.6), (2.1, np.inf)]),
    ],
)
def test_truncation_bounds(import_stream, bounds, intervals):
    model, normal = import_stream(error=f"{bounds}\nY = F + F*EPS(1)"), stats.norm(2, 0.4)
    actual = evaluate_at_inits(
        model, model.endpoints[0].log_likelihood, None, {"central": 2 * V}, DV=1.5
    )
    probability = sum(normal.cdf(high) - normal.cdf(low) for low, high in intervals)
    assert actual == pytest.approx(normal.logpdf(1.5) - math.log(probability))


def test_addl_doses_read_their_own_amount(tmp_path):
    spec = stangen.import_nonmem(CASES_DIRECTORY / "callfl2" / "run.ctl", tmp_path / "run.yaml")
    predictions = stangen.simulate(spec, typical=True)["PRED"].to_numpy()[[1, 3]]
    decay = np.exp(-0.1 * (40 - 12 * np.arange(4))).sum()
    np.testing.assert_allclose(predictions, [50 * decay, decay], rtol=1e-7)


def test_logit_normal_effect_is_not_lognormal(import_case):
    model = import_case("logit2")
    assert find_lognormal_effects(model) == {"CL", "V"}
    fraction = evaluate_at_inits(model, model.routes[0].bioavailability, {"ETA3": math.log(3)})
    assert fraction == pytest.approx(0.75)


def test_initialization_block_sets_initial_amounts_and_constants(import_stream):
    block = "IF (A_0FLG.EQ.1) THEN\nB = WT*2\nC = THETA(1)\nA_0(1) = B\nENDIF\nV = V*C"
    model = import_stream(ONE_COMPARTMENT_PK + block)
    assert evaluate_at_inits(model, model.compartments[0].initial, WT=30) == 60
    derivative = evaluate_at_inits(model, model.compartments[0].derivative, None, {"central": 1})
    assert derivative == pytest.approx(-CL / (V * CL))


@pytest.mark.parametrize(("name", "word"), [("sc", "SC")])
def test_case_is_refused_by_name(import_case, name, word):
    with pytest.raises(SpecError, match=rf"{word} in \$PK cannot be translated"):
        import_case(name)


@pytest.mark.parametrize(
    ("records", "word"),
    [
        ({"pk": ONE_COMPARTMENT_PK + "CORRL2(1,1) = 0.5"}, "CORRL2"),
        ({"pk": ONE_COMPARTMENT_PK + "FUTURE(1) = 2"}, "FUTURE"),
        ({"pk": ONE_COMPARTMENT_PK + "ADDL_TIME = 2"}, "ADDL_TIME"),
        ({"pk": ONE_COMPARTMENT_PK + "IF (ICALL.EQ.1) WT = WT/70"}, "WT"),
        ({"pk": ONE_COMPARTMENT_PK + "F1 = AMT/100"}, "AMT"),
        ({"pk": ONE_COMPARTMENT_PK + "CALLFL = -2\nCL = CL + AMT"}, "AMT"),
        (
            {
                "pk": ONE_COMPARTMENT_PK
                + "IF (WT.GT.60) THEN\nX = ETA(1)\nELSE\nX = X\nENDIF\nV = V + X"
            },
            "X",
        ),
        ({"pk": ONE_COMPARTMENT_PK + "PRED_IGNORE_DATA = THETA(1)"}, "PRED_IGNORE_DATA"),
        ({"error": "CALLFL = 1\nY = F + EPS(1)"}, "CALLFL"),
        ({"ERROR": "(ONCE PER IR)\nY = F + EPS(1)"}, "ONCE PER IR"),
        ({"error": "YLO = 1\nCTUP = DV\nY = F + EPS(1)"}, "YLO"),
        ({"error": "IF (WT.GT.60) YLO = 1\nY = F + EPS(1)"}, "YLO"),
        ({"more": "$EST METHOD=1 CENTERING"}, "CENTERING"),
        ({"more": "$EST METHOD=NUTS,OLKJDF=4"}, "OLKJDF"),
        ({"more": "$TABLE ID\ninclude more.ctl\n"}, "more.ctl"),
        ({"INPUT": "ID TIME AMT RATE II ADDL DV WT REPL_"}, "REPL_"),
        ({"subroutines": "ADVAN5", "MODEL": "NEQUIL=1 COMP=(CENTRAL)"}, "NEQUIL"),
        ({"table": TABLE.assign(DV=TABLE.DV.where(TABLE.TIME != 5))}, "null DV"),
    ],
)
def test_construct_is_refused_by_name(import_stream, records, word):
    with pytest.raises(SpecError) as caught:
        import_stream(**records)
    assert word in caught.value.cause


def test_all_refusals_are_listed_in_one_message(import_stream):
    with pytest.raises(SpecError) as caught:
        import_stream(
            ONE_COMPARTMENT_PK + "I_SS = 1\nV = V + NEWIND + TAN(WT)\nX = 1 +* 2",
            error="IF (F.LT.1) EXIT 1 100\nY = F + EPS(1) + SQRT(EPS(2))",
            SIGMA="BLOCK(2) 1 0.1 1",
            OMEGA="BLOCK(3) 1 0.1 1 0.1 0 1",
            subroutines="ADVAN1 TRANS2 OTHER=my.f90",
            DATA="data.csv IGNORE=@ REPL=5",
            more="$PRIOR TNPRI\n$EST CENTERING\n",
        )
    words = [error.cause.split()[0] for error in caught.value.errors]
    assert words == [
        *("REPL", "OTHER", "I_SS", "NEWIND", "TAN", "Pharmpy", "EXIT", "EPS(2)", "an"),
        *("correlated", "TNPRI", "CENTERING"),
    ]
    assert str(caught.value).count("cannot ") == len(words)


def test_harmless_constructs_leave_the_model_unchanged(import_stream):
    model = import_stream(
        "include nonmem_reserved_general\nMXSTEP = 1000\n" + ONE_COMPARTMENT_PK,
        error="MDVRES = 1\nDV_LOQ = 0.1\nY = F + EPS(1)",
        more="$ESTM METH=COND,INTER MAX=9999 NSIG 3 MSFO=run.msf FORMAT=,1PE13.6 TTDF=0\n",
    )
    assert evaluate_at_inits(model, model.endpoints[0].prediction, None, {"central": 2 * V}) == 2


def test_unobserved_compartment_is_refused_in_other_data(import_stream):
    table = TABLE.assign(CMT=np.where(TABLE.AMT > 0, 1, 2))
    model = import_stream(ONE_COMPARTMENT_PK + "KA = THETA(3)", table, "ADVAN2 TRANS2")
    assert read_records(model, table).observed.sum() == 14
    assert len(read_records(model, TABLE, need_dv=False).time) == 18  # a design needs no CMT
    with pytest.raises(DataError, match=r"refuses rows where .*CMT == 1"):
        read_records(model, table.assign(CMT=1))


def test_conventional_columns_and_codes_keep_nonmems_meaning(import_stream):
    table = TABLE.assign(TINF=2, BLQ=1, DVID=TABLE.ID, AGE=np.where(TABLE.ID == 1, -99, 30))
    records = read_records(import_stream(ONE_COMPARTMENT_PK + "V = V*EXP(AGE/100)", table))
    assert list(records.rate) == list(TABLE.RATE)
    assert records.observed.sum() == 14
    assert set(records.columns["AGE"]) == {-99, 30}
