"""The generated code and data, for specs whose errors a fit would not reveal."""

import re
from collections import Counter

import pandas as pd
import pytest

from stangen.codegen.program import generate_program
from stangen.dataset.reader import read_records
from stangen.errors import DataError, InputError
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec

TABLE = pd.DataFrame(
    {
        "ID": 1,
        "TIME": [0, 1, 12, 13, 20],
        "AMT": [100, 0, 200, 0, 0],
        "DV": [None, 1, None, 2, 3],
        "DVID": [0, 1, 0, 1, 2],
    }
)
SPEC = {
    "name": "small",
    "data": {"unused": ["DVID"]},
    "compartments": {"c": {"flows": {"out": "K"}}},
    "parameters": {name: {"lower": 0} for name in "KBF"},
    "priors": dict.fromkeys("KBF", "normal(0, 1)"),
    "observations": {"y": {"prediction": "c", "error": "additive(1)"}},
}


def render_predict(table=TABLE, **keys):
    """Return the functions solve_amounts and predict on one line, and the Stan data."""
    model = lower_spec(load_spec(SPEC | keys))
    records = read_records(model, table)
    program = generate_program(model, records)
    body = program.code.partition("vector solve_amounts(")[2].partition("\ndata {")[0]
    return " ".join(re.sub("//.*", "", body).split()), program.build_stan_data(records)


def build_compartments(**keys):
    return {"c": {"flows": {"out": "K"}, **keys}}


def find_checked_values(body):
    return re.findall(r"(?:sign|F)_factor\w* = ([^;]*); if \(sum_negative_parts", body)


def test_a_factor_that_a_flag_switches_off_may_be_negative():
    body, _ = render_predict(
        compartments=build_compartments(flows={"out": "K * (t > B) * (t - B)"})
    )
    (value,) = find_checked_values(body)
    assert re.search(r"switch\w* \.\* \(step_end - ", value)


def test_an_sd_is_checked_on_its_own_endpoint_only():
    observations = {
        "y": {"when": "DVID == 1", "prediction": "c", "error": "additive(B - K * t)"},
        "w": {"when": "DVID == 2", "prediction": "c", "error": "additive(1)"},
    }
    (value,) = find_checked_values(render_predict(observations=observations)[0])
    assert "y_TIME" in value


def test_a_bioavailability_with_amt_as_its_covariate_is_checked():
    effect = {"column": "AMT", "form": "proportional", "reference": 150, "affects": "F"}
    body, _ = render_predict(
        compartments=build_compartments(bioavailability="F"), covariates={"B": effect}
    )
    (value,) = find_checked_values(body)
    assert "dose_AMT - 150" in value


@pytest.mark.parametrize("rate", ["K", "K * last_dose"])
def test_last_dose_in_a_modifier_is_the_dose_itself(rate):
    compartments = build_compartments(
        flows={"out": rate}, lag="F", bioavailability="B / (B + last_dose)"
    )
    body, data = render_predict(compartments=compartments)
    assert "dose_last_dose" in re.search(r"dose_bioavailability = (.*?);", body)[1]
    # A dose is repeated for each interval that its estimated lag lets it enter in.
    assert set(data["dose_last_dose"]) == {100, 200}
    assert list(data["dose_last_dose"]) == list(data["dose_amt"])


def test_a_rate_never_sees_a_last_dose_of_zero_if_dosing_comes_first():
    _, data = render_predict(
        compartments=build_compartments(flows={"out": "K * (last_dose / 100)^B"})
    )
    by_step = data["segment_last_dose"][data["step_segment"] - 1]
    # The steps end at the reset, 1, 12, 13 and 20.
    assert list(by_step) == [100, 100, 100, 200, 200]


def test_two_modifiers_can_share_an_equation_of_amt():
    body, _ = render_predict(
        compartments=build_compartments(lag="x", bioavailability="x"),
        equations={"x": "B * AMT / 100"},
    )
    declared = Counter(re.findall(r"vector\[n_doses\] (\w+) =", body))
    assert set(declared.values()) == {1}


def test_a_compartment_may_share_its_name_with_a_disposition_rate():
    def count_declarations(first):
        compartments = {
            first: {"flows": {"c": "F"}},
            "c": {"volume": 10, "clearance": "K", "exchange": {"p": "B"}},
            "p": {"volume": 20},
        }
        return render_predict(compartments=compartments)[0].count(" = ")

    assert count_declarations("beta") == count_declarations("depot")


def render_at_steady_state(derivative, initial, ss=1):
    compartments = {"d": {"flows": {"out": "K"}}}
    compartments["c"] = {"derivative": derivative, "initial": initial}
    table = TABLE.assign(SS=[0, 0, ss, 0, 0], II=[0, 0, 12, 0, 0])
    return render_predict(table, compartments=compartments)


@pytest.mark.parametrize(
    ("derivative", "initial"), [("d", 0), ("B * c", 5), ("B * c - F * d * c", 5)]
)
def test_steady_state_is_refused_for_what_accumulates_or_grows(derivative, initial):
    with pytest.raises(DataError, match="no steady state, as c can rise"):
        render_at_steady_state(derivative, initial)


def test_a_self_renewing_baseline_has_a_steady_state_but_cannot_be_added():
    logistic = "B * c * (1 - c / 5) / (1 + d)"
    assert "c[obs_step]" in render_at_steady_state(logistic, 5)[0]
    with pytest.raises(DataError, match="baseline of c twice"):
        render_at_steady_state(logistic, 5, ss=2)


def test_design_needs_the_covariate_that_refuse_limits():
    model = lower_spec(load_spec(SPEC | {"data": {"refuse": "AGE > 65 or FLAG == 1"}}))
    design = TABLE[["ID", "TIME", "AMT"]]
    assert len(read_records(model, design.assign(AGE=30), need_dv=False).time) == 5
    with pytest.raises(InputError, match="AGE"):
        read_records(model, design, need_dv=False)
