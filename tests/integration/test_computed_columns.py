"""`data.computed`, `reject` and `prior_correlations`, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import stangen
from stangen.analysis.prediction.design import insert_sample_rows
from stangen.dataset.reader import read_records
from stangen.errors import DataError, InputError, SpecError, StangenError
from stangen.model.lowering.passes import lower_spec
from stangen.model.population import draw_from_prior, evaluate_population
from stangen.spec.load import load_spec

TABLE = pd.DataFrame(
    [
        (1, 0, 100, np.nan, 60),
        (1, 2, 0, 5, 65),
        (1, 10, 50, np.nan, 70),
        (1, 13, 0, 4, 75),
        (2, 1, 100, np.nan, 80),
        (2, 5, 0, 3, 90),
    ],
    columns=["ID", "TIME", "AMT", "DV", "WT"],
)
DOSE_TIME = {"TDOS": "TIME if AMT > 0 else previous(TDOS)"}


def build_spec(prediction="A", computed=None, **keys):
    return {
        "data": {"computed": computed or {}},
        "parameters": {"A": {"init": 2}, "B": {"init": 1}},
        "observations": {"y": {"prediction": prediction, "error": "additive(exp(B))"}},
        "priors": {"A": "normal(2, 3)", "B": "normal(1, 0.5)"},
    } | keys


def build_model(*arguments, **keys):
    return lower_spec(load_spec(build_spec(*arguments, **keys)))


def test_computed_columns_follow_each_subjects_records():
    computed = DOSE_TIME | {
        "SCALED": "BWT / 10",
        "BWT": "WT if first_record else previous(BWT)",
        "TOTAL": "AMT + (0 if first_record else previous(TOTAL))",
    }
    spec = build_spec("A * (TIME - TDOS) + SCALED + TOTAL", computed)
    actual = stangen.simulate(spec, data=TABLE, typical=True, runtime="stanli")["PRED"]
    np.testing.assert_allclose(actual, [106, 110, 156, 162, 108, 116])


@pytest.mark.parametrize("text", ["previous(X)", "previous(WT) > 0", "1 if previous(WT) else 2"])
def test_no_value_is_carried_between_subjects(text):
    model = build_model("A * X", {"X": f"TIME if AMT > 0 else ({text})"})
    with pytest.raises(DataError, match=r"(?s)X is missing.*data.computed.*subject 2"):
        read_records(model, TABLE.drop(index=4))


def test_logic_needs_only_its_decisive_operand():
    model = build_model("A * X", {"X": "first_record or previous(WT) > 62"})
    assert list(read_records(model, TABLE).columns["X"]) == [1, 0, 1, 1, 1, 1]


def test_inserted_samples_follow_the_record_before_them():
    model = build_model("A * TDOS + STEP", DOSE_TIME | {"STEP": "TIME - previous(TIME)"})
    times = np.array([4.0, 9.0, 11.0])
    records, rows = insert_sample_rows(
        model, read_records(model, TABLE), np.zeros(3, dtype=int), times, 0
    )
    assert list(records.columns["TDOS"][rows]) == [0, 0, 10]
    assert list(records.columns["STEP"][rows]) == [2, 7, 1]


def test_model_of_the_previous_dv_is_not_simulated():
    with pytest.raises(InputError, match="not simulated"):
        stangen.simulate(build_spec("A * X", {"X": "previous(DV)"}), data=TABLE)


def test_check_accepts_a_design_only_if_its_dv_is_present_and_empty():
    assert "are a design" in stangen.check(build_spec(), data=TABLE.assign(DV=np.nan))
    for table in (TABLE.drop(columns="DV"), TABLE.assign(DV="x")):
        with pytest.raises(InputError, match="DV"):
            stangen.check(build_spec(), data=table)


@pytest.mark.parametrize("condition", ["A * WT >= 180", "WT >= 90"])
@pytest.mark.parametrize("has_compartment", [False, True])
def test_reject_reads_every_record(has_compartment, condition):
    keys = {"compartments": {"x": {"flows": {"out": "A"}}}} if has_compartment else {}
    spec = build_spec("x" if has_compartment else "A", reject=condition, **keys)
    lighter = TABLE.assign(WT=TABLE.WT - 1)
    assert stangen.simulate(spec, data=lighter, typical=True, runtime="stanli").PRED.notna().all()
    with pytest.raises(StangenError, match="reject condition"):
        stangen.simulate(spec, data=TABLE, typical=True, runtime="stanli")


def test_correlated_priors_are_a_truncated_multivariate_normal():
    parameters = {"A": {"lower": 0}, "B": {"lower": 1}}
    model = build_model(parameters=parameters, prior_correlations={"B": {"A": 0.8}})
    joint, point = stats.multivariate_normal([2, 1], [[9, 1.2], [1.2, 0.25]]), {"A": 4, "B": 1.1}
    terms = [
        stats.norm(*(evaluate_population(model, x, point) for x in p.prior.arguments)).logpdf(x)
        for p, x in zip(model.parameters, point.values(), strict=True)
    ]
    assert sum(terms) == pytest.approx(joint.logpdf([4, 1.1]))
    assert model.parameters[1].truncation == (None, None)
    expected = joint.rvs(100_000, random_state=1)
    expected = expected[(expected > [0, 1]).all(axis=1)].mean(axis=0)
    draws = draw_from_prior(model, 20_000, np.random.default_rng(2))
    np.testing.assert_allclose([draws["A"].mean(), draws["B"].mean()], expected, rtol=0.02)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"computed": {"X": "X + 1"}}, "depends on itself"),
        ({"computed": {"X": "previous(A)"}}, "name of a column"),
        ({"computed": {"X": "A"}}, "estimated parameter"),
        ({"computed": {"A": "WT"}}, "already a parameter"),
        ({"computed": {"X": 'SEX == "F"'}}, "labels"),
        ({"data": {"computed": {"X": "WT"}, "ignore": "X > 1"}}, "computed after"),
        ({"reject": "A > tad"}, "tad"),
        ({"prior_correlations": {"A": {"B": 1}}}, "positive definite"),
        ({"prior_correlations": {"A": {"C": 0.1}}}, "not an estimated parameter"),
        ({"prior_correlations": {"A": {"B": 0.1}, "B": {"A": 0.2}}}, "already defined"),
    ],
)
def test_invalid_spec_is_refused(keys, message):
    with pytest.raises(SpecError, match=message):
        build_model(**keys)


def test_lag_may_be_an_expression_of_population_values():
    spec = build_spec("x", compartments={"x": {"flows": {"out": "0.1"}, "lag": "abs(A) / 2"}})
    actual = stangen.simulate(spec, data=TABLE, typical=True, runtime="stanli")["PRED"]
    np.testing.assert_allclose(actual[[1, 5]], 100 * np.exp([-0.1, -0.3]))
