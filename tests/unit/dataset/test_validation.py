"""Invalid records are rejected with their line, subject and cause."""

import numpy as np
import pandas as pd
import pytest

from stangen.dataset.errors import make_data_error
from stangen.dataset.reader import find_unused_headers, read_records
from stangen.errors import DataError, SpecError
from tests.helpers.datasets import (
    CONCENTRATION,
    build_endpoint,
    build_factor,
    build_model,
    get_error_message,
    read_text_records,
)

ITEMS = "ID,TIME,EVID,AMT,CMT,RATE,II,ADDL,SS,MDV,DV A,0,1,100,1,0,0,0,0,1,. A,1,0,.,1,.,.,.,.,0,5 "
WEIGHT = {
    "parameters": {"CL": {"lower": 0}, "V": 10, "power": 0.75},
    "covariates": {
        "power": {"column": "WT", "form": "allometric", "reference": 70, "affects": "CL"}
    },
}
TWO_ENDPOINTS = {
    "observations": {
        "conc": CONCENTRATION | {"when": "DVID == 1"},
        "effect": {"prediction": "BASE - central", "error": "additive(1)", "when": "DVID >= 2"},
    }
}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("A,2,0,0,1,0,0,0,0,0,abc", "DV is not a number"),
        ("A,2,0,0,1,0,0,0,0,0,inf", "DV is not a number"),
        ("A,2,0,0,1,0,0,0,0,0,<0.5", "censored"),
        ("A,2,0,0,1,0,0,0,0,0,BLQ", "censored"),
        ("A,2,0,0,1,0,0,0,0,0,.", "DV is missing, but MDV is 0"),
        ("A,2,1.5,9,1,0,0,0,0,1,.", "EVID must be one of"),
        ("A,2,0,0,1,0,0,0,0,2,1", "MDV must be one of"),
        ("A,.,0,0,1,0,0,0,0,0,1", "TIME is missing"),
        ("A,0.5,0,0,1,0,0,0,0,0,1", "TIME goes back"),
        ("A,2,0,9,1,0,0,0,0,0,1", "AMT is set on a row that gives no dose"),
        ("A,2,3,0,1,0,0,0,1,1,.", "SS is set on a row that gives no dose"),
        ("A,2,1,9,1,0,0,0,0,0,3", "also holds a DV"),
        ("A,2,1,.,1,0,0,0,0,1,.", "AMT is missing"),
        ("A,2,1,-9,1,0,0,0,0,1,.", "AMT must be 0 or more"),
        ("A,2,1,9,2,0,0,0,0,1,.", "CMT is none of 1 (central)"),
        ("A,2,2,0,-1,0,0,0,0,1,.", "negative CMT"),
        ("A,2,1,9,1,-3,0,0,0,1,.", "RATE must be"),
        ("A,2,1,9,1,-1,0,0,0,1,.", "central has no rate"),
        ("A,2,1,9,1,-2,0,0,0,1,.", "central has no duration"),
        ("A,2,1,0,1,5,0,0,0,1,.", "RATE is set but AMT is 0"),
        ("A,2,1,9,1,0,0,2,0,1,.", "ADDL needs II"),
        ("A,2,1,9,1,0,12,1.5,0,1,.", "ADDL must be a count"),
        ("A,2,1,9,1,0,-12,1,0,1,.", "II must be 0 or more"),
        ("A,2,1,9,1,0,0,0,1,1,.", "SS needs II"),
        ("A,2,1,9,1,0,12,0,3,1,.", "SS must be one of"),
        ("A,2,1,0,1,5,0,2,1,1,.", "cannot have ADDL"),
    ],
)
def test_one_bad_row_is_one_problem(tmp_path, row, cause):
    message = get_error_message(tmp_path, ITEMS + row)
    assert cause in message
    assert "line 4, subject A" in message
    assert "problems" not in message


@pytest.mark.parametrize(
    ("row", "evid", "cmt"),
    [
        ("A,2,1.0,9,1.0,0,0,0,0,1,0", 1, 1),
        ("A,2,.,9,.,.,.,.,.,.,.", 1, 1),
        ("A,2,1,9,central,0,24,0,0,1,.", 1, 1),
        ("A,2,1,0,1,0,0,0,0,1,.", 1, 1),
        ("A,2,.,0,1,5,0,0,1,1,.", 1, 1),
        ("A,0,4,9,1,0,0,0,0,1,.", 4, 1),
        ("A,2,0,0,99,0,24,0,0,1,BLQ", 0, 0),
    ],
)
def test_ordinary_rows_are_read(tmp_path, row, evid, cmt):
    records = read_text_records(tmp_path, ITEMS + row)
    assert (records.evid[2], records.cmt[2], records.observed[2]) == (evid, cmt, False)


def test_all_problems_are_listed_at_once(tmp_path):
    text = "ID,TIME,AMT,DV,WT 1,0,9,.,70 1,2,0,abc,70 1,1,0,1,. 2,0,x,.,0 1,5,0,1,70"
    message = get_error_message(tmp_path, text, **WEIGHT)
    assert "has 6 problems" in message
    for cause, location in {
        "DV is not a number": "line 3, subject 1: abc",
        "TIME goes back": "line 4, subject 1",
        "WT is missing": "line 4, subject 1",
        "AMT is not a number": "line 5, subject 2: x",
        "allometric": "line 5, subject 2: 0",
        "not together": "line 6, subject 1",
    }.items():
        assert location in message[message.index(cause) :].splitlines()[1]


def test_make_data_error_lists_rows(tmp_path):
    records = read_text_records(tmp_path, "ID,TIME,AMT,DV 7,0,1,. " + "7,1,0,1 " * 30)
    message = str(make_data_error(records, records.observed, "Because."))
    assert "Because.\n  line 3, subject 7\n" in message
    assert message.endswith("and 20 more, up to line 32")


@pytest.mark.parametrize(
    ("text", "keys", "cause"),
    [
        ("ID,TIME,AMT,DV 1,0,9,. 01,1,0,1", {}, "leading zeros"),
        ("ID,TIME,AMT,DV 1,0,9,. .,1,0,1", {}, "ID is missing"),
        ("ID,TIME,AMT,DV 1,0,9,4 1,1,0,1", {}, "also holds a DV"),
        ("ID,TIME,AMT,DV 1,0,9,.", {}, "No row is an observation"),
        ("ID,TIME,DOSE,DV 1,0,9,. 1,1,0,1", {}, "no AMT column"),
        ("ID,TIME,AMT,II,DV 1,0,9,24,. 1,1,0,0,1", {}, "no dose would repeat"),
        ("ID,TIME,AMT,DV 1,-1,9,. 1,1,0,1", {"initial_time": 0}, "earlier than initial_time"),
        ("ID,TIME,AMT,DV,X 1,0,9,.,0 1,1,0,1,1", build_factor("2 + log(X)"), "logarithm"),
        ("ID,TIME,AMT,DV,X 1,0,9,.,0 1,1,0,1,1", build_factor("2 / X"), "divisor"),
        ("ID,TIME,AMT,DV,S 1,0,9,.,M 1,1,0,1,M", build_factor('1 + (S == "F")'), "never holds"),
        ("ID,TIME,AMT,DV,S 1,0,9,.,F 1,1,0,1,f", build_factor('1 + (S == "F")'), "letter case"),
        ("ID,TIME,AMT,DV,S 1,0,9,.,F 1,1,0,1,.", build_factor('1 + (S == "F")'), "S is missing"),
        ("ID,TIME,AMT,DV,DVID,BASE 1,0,0,1,0,5", TWO_ENDPOINTS, "matches none"),
        ("ID,TIME,AMT,DV,DVID,BASE 1,0,0,1,2,.", TWO_ENDPOINTS, "BASE is missing"),
        ("ID,TIME,AMT,DV 1,0,9,. 1,1,0,0", build_endpoint(error="lognormal(1)"), "above 0"),
        (
            "ID,TIME,AMT,DV,BLQ,LLOQ 1,0,9,.,.,. 1,1,0,.,1,.",
            build_endpoint(censored={"when": "BLQ == 1", "below": "LLOQ"}),
            "censoring limit",
        ),
        (
            "ID,TIME,AMT,II,SS,DV 1,0,9,12,1,. 1,1,0,0,0,1",
            {"compartments": {"central": {"derivative": "-CL * t * central"}}},
            "depends on t",
        ),
        (
            "ID,TIME,AMT,II,SS,DV 1,0,9,12,2,. 1,1,0,0,0,1",
            {"compartments": {"central": {"derivative": "CL - central"}}},
            "baseline of central twice",
        ),
        (
            "ID,TIME,AMT,DV 1,0,9,. 1,1,0,1",
            {"compartments": {"central": {"flows": {"out": 1}, "duration": "CL"}}},
            "No dose uses the duration",
        ),
        (
            "ID,TIME,AMT,DV,OCC 1,0,9,.,1 1,1,0,1,1 2,1,0,1,2",
            {"random_effects": {"visit": {"affects": "CL", "per": "OCC"}}},
            "never varies",
        ),
    ],
)
def test_data_incompatible_with_the_model_are_rejected(tmp_path, text, keys, cause):
    assert cause in get_error_message(tmp_path, text, **keys)


@pytest.mark.parametrize(
    ("distribution", "good", "bad"),
    [
        ("poisson(CL)", 0, 1.5),
        ("neg_binomial_2(CL, 2)", 7, -1),
        ("bernoulli_logit(CL)", 1, 2),
        ("binomial_logit(5, CL)", 5, 6),
        ("ordered_logistic(CL, [1, 2])", 3, 0),
        ("beta(CL, 2)", 0.5, 1),
        ("gamma(CL, 2)", 0.5, 0),
    ],
)
def test_support_of_distributions(tmp_path, distribution, good, bad):
    keys = build_endpoint(error=None, distribution=distribution)
    message = get_error_message(tmp_path, f"ID,TIME,AMT,DV 1,0,0,{good} 1,1,0,{bad}", **keys)
    assert "line 3" in message
    assert "line 2" not in message


def test_an_unknown_column_is_a_spec_error_with_a_suggestion(tmp_path):
    with pytest.raises(SpecError, match=r"(?s)WT is neither.*Did you mean WGT"):
        read_text_records(tmp_path, "ID,TIME,AMT,DV,WGT 1,0,0,1,70", **WEIGHT)


def test_an_endpoint_needs_its_columns_only_on_its_rows(tmp_path):
    text = "ID,TIME,AMT,DV,DVID,BASE 1,0,9,.,.,. 1,1,0,1,1,. 1,1,0,2,2,5"
    assert read_text_records(tmp_path, text, **TWO_ENDPOINTS).endpoint.tolist() == [-1, 0, 1]


def test_censored_rows_count_whatever_their_dv_and_mdv(tmp_path):
    rules = [
        {"when": 'DV == "BLQ" or FLAG == 1', "below": "LOW"},
        {"when": "FLAG == 2", "above": 9},
    ]
    text = "ID,TIME,AMT,MDV,DV,FLAG,LOW 1,0,9,1,.,1,. 1,1,0,0,BLQ,.,2 1,2,0,1,.,1,3 1,3,0,0,>9,2,."
    records = read_text_records(tmp_path, text + " 1,4,0,0,4,.,.", **build_endpoint(censored=rules))
    assert records.censored.tolist() == [0, -1, -1, 1, 0]
    assert records.observed.tolist() == [False, True, True, True, True]
    np.testing.assert_equal(records.limit, [np.nan, 2, 3, 9, np.nan])


def test_a_design_needs_no_dv_flags_or_variety(tmp_path):
    keys = build_endpoint(censored={"when": "BLQ == 1", "below": 1}) | build_factor(
        '1 + (S == "F")'
    )
    keys["random_effects"] = {"visit": {"affects": "CL", "per": "OCC"}}
    text = "ID,TIME,AMT,MDV,S,OCC 1,0,9,.,M,1 1,1,0,.,M,1 1,2,0,1,M,1"
    assert read_text_records(tmp_path, text, need_dv=False, **keys).observed.tolist() == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("rule", "weights"), [("forward", [60, 60, 80]), ("backward", [60, 80, 80]), (70, [60, 70, 80])]
)
def test_missing_covariates_are_filled_only_as_the_spec_says(tmp_path, rule, weights):
    text, data = "ID,TIME,AMT,DV,WT 1,0,9,.,60 1,1,0,1,. 1,2,0,1,80", {"fill": {"WT": rule}}
    records = read_text_records(tmp_path, text, data=data, **WEIGHT)
    assert records.columns["WT"].tolist() == weights
    assert records.notes[0].startswith("Cells of WT filled")


def test_filling_stays_within_a_subject(tmp_path):
    text, data = "ID,TIME,AMT,DV,WT 1,0,9,.,60 2,1,0,1,.", {"fill": {"WT": "forward"}}
    assert "line 3, subject 2" in get_error_message(tmp_path, text, data=data, **WEIGHT)


def test_a_guarded_logarithm_is_not_refused(tmp_path):
    keys = build_factor("1 + log(X) if X > 0 else 1")
    assert (
        read_text_records(tmp_path, "ID,TIME,AMT,DV,X 1,0,9,.,0 1,1,0,1,2", **keys).observed.sum()
        == 1
    )


def test_conditions_can_use_tad(tmp_path):
    records = read_text_records(
        tmp_path, "ID,TIME,AMT,DV 1,5,9,. 1,6,0,1 1,9,0,1", **build_endpoint(when="tad > 2")
    )
    assert records.observed.tolist() == [False, False, True]


def test_a_placeholder_dv_in_a_design_is_no_measurement(tmp_path):
    keys = build_endpoint(error="lognormal(1)")
    records = read_text_records(
        tmp_path, "ID,TIME,AMT,DV 1,0,9,. 1,1,0,0 1,2,0,3", need_dv=False, **keys
    )
    assert records.observed.tolist() == [False, True, True]
    np.testing.assert_equal(records.dv, [np.nan, np.nan, 3])


RENAMED = {"data": {"columns": {"ID": "subject", "AMT": "dose", "II": "tau"}}}


def read_new_data(fitted_extras, **columns):
    model = build_model(**RENAMED)
    fitted_columns = {"subject": 1, "TIME": [0, 1], "dose": [5, 0], "tau": 0, "DV": [None, 1]}
    fitted = read_records(model, pd.DataFrame(fitted_columns | fitted_extras))
    table = pd.DataFrame({"TIME": [0]} | columns)
    return read_records(model, table, need_dv=False, fitted=fitted)


def test_new_data_may_use_the_specs_names_for_renamed_columns():
    records = read_new_data({}, id=7, AMT=150, II=24, ADDL=3)
    assert (records.subject_ids, records.amt[0], records.ii[0]) == (("7",), 150, 24)


@pytest.mark.parametrize(
    ("fitted_extras", "columns", "message"),
    [
        ({}, {"AMT": 150, "dose": 7.5}, "has both AMT and dose"),
        ({"AMT": [0.005, 0]}, {"AMT": 0.15}, "no column dose"),
        ({"II": 0}, {"dose": 150, "II": 24}, "no column tau"),
    ],
)
def test_new_data_reject_an_ambiguous_renamed_item(fitted_extras, columns, message):
    with pytest.raises(DataError, match=message):
        read_new_data(fitted_extras, subject=7, **columns)


def test_unused_headers_are_listed(tmp_path):
    text = "C,id,TIME,AMT,DV,interval,wt .,1,0,5,.,24,70 .,1,1,0,2,.,70"
    records = read_text_records(tmp_path, text, **build_factor("WT"))
    assert find_unused_headers(build_model(**build_factor("WT")), records) == ["interval"]
