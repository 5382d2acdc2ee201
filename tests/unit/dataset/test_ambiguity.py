"""Files that could give a wrong number without an error: each is read correctly or refused."""

import unicodedata
from datetime import timedelta

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

import stangen
from stangen.dataset.csv_format import format_csv
from stangen.dataset.migration import get_format_1_data_keys
from stangen.dataset.reader import read_records
from stangen.errors import DataError, SpecError
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import load_spec
from tests.helpers.datasets import (
    build_endpoint,
    build_factor,
    build_model,
    get_error_message,
    read_text_records,
)
from tests.helpers.paths import DATA_DIRECTORY

CASES = DATA_DIRECTORY / "cases"


def load_case(name, *overrides):
    return lower_spec(load_spec(CASES / name / "spec.yaml", overrides=overrides))


def assert_round_trip(directory, records, **keys):
    path = directory / "stored.csv"
    path.write_text(format_csv(records.table), encoding="utf-8")
    for stored in (False, True):
        reread = read_records(build_model(**keys), path, stored=stored)
        for name in ("time", "evid", "amt", "rate", "cmt", "dv", "observed", "subject"):
            np.testing.assert_array_equal(getattr(reread, name), getattr(records, name))
        np.testing.assert_equal(reread.columns, records.columns)
        assert format_csv(reread.table) == format_csv(records.table)


def read_new_data(directory, fitted_text, new_text, **keys):
    fitted = read_text_records(directory, fitted_text, **keys)
    path = directory / "new.csv"
    path.write_text("\n".join(new_text.split()), encoding="utf-8")
    return read_records(build_model(**keys), path, need_dv=False, fitted=fitted)


def test_pooled_parent_and_metabolite_are_refused():
    with pytest.raises(DataError, match=r"(?s)differ in CMT \(1, 2\).*data.unused.*line 4,"):
        read_records(load_case("pooled_cmt"))
    selected = read_records(load_case("pooled_cmt", "observations.conc.when=CMT == 1"))
    parent = read_records(load_case("pooled_cmt"), CASES / "pooled_cmt/parent_only.csv")
    np.testing.assert_array_equal(selected.dv[selected.observed], parent.dv[parent.observed])


@pytest.mark.parametrize("name", ["CMT", "DVID", "YTYPE"])
def test_pooling_needs_unused_or_a_branching_prediction(tmp_path, name):
    text = f"ID,TIME,AMT,DV,{name},TYPE 1,0,9,.,1,1 1,1,0,2,1,1 1,1,0,3,2,2"
    assert f"differ in {name}" in get_error_message(tmp_path, text)
    assert read_text_records(tmp_path, text, data={"unused": name}).observed.sum() == 2
    for column in (name, "TYPE"):
        keys = build_endpoint(prediction=f"central / V * (1 + ({column} == 2))")
        assert read_text_records(tmp_path, text, **keys).observed.sum() == 2


def test_spellings_of_one_compartment_are_not_pooling(tmp_path):
    text = "ID,TIME,AMT,DV,CMT 1,0,9,.,1 1,1,0,2,1.0 1,2,0,2,central 1,3,0,2,. 1,4,0,2,0"
    assert read_text_records(tmp_path, text).observed.sum() == 4


def test_an_item_cannot_be_unused():
    with pytest.raises(SpecError, match="always read"):
        build_model(data={"unused": ["RATE"]})


def test_new_data_refuse_unseen_labels():
    model = load_case("unseen_label")
    with pytest.raises(DataError, match=r"(?s)never held.*EM, PM.*102: Poor.*103: P\.M\."):
        read_records(
            model, CASES / "unseen_label/new.csv", need_dv=False, fitted=read_records(model)
        )


def test_new_data_refuse_unseen_numeric_codes(tmp_path):
    fitted, new = "ID,TIME,AMT,DV,SEX 1,0,9,.,0 1,1,0,2,0 2,1,0,2,1", "ID,TIME,AMT,SEX 7,0,9,2"
    with pytest.raises(DataError, match="Use one of 0, 1"):
        read_new_data(tmp_path, fitted, new, **build_factor("1 + (SEX == 1)"))
    assert read_new_data(tmp_path, fitted, new, **build_factor("1 + SEX")).columns["SEX"] == [2]


def test_check_counts_the_subjects_of_each_level():
    counts = pd.read_csv(CASES / "unseen_label/data.csv").groupby("GENO").ID.nunique()
    expected = f"Subjects by GENO: EM {counts['EM']}, PM {counts['PM']}"
    assert expected in stangen.check(CASES / "unseen_label/spec.yaml")


@pytest.mark.parametrize(
    ("label", "cell", "is_refused"),
    [
        ("PM", "PM.", True),
        ("PM", "P-M", True),
        ("PM", "<b>PM</b>&nbsp;", True),
        ("PM", "\x1b[32mPM\x1b[0m", True),
        ("PM", "\uff30\uff2d", True),
        ("PM", "P\u200bM", True),
        ("Créteil", unicodedata.normalize("NFD", "Créteil"), True),
        ("1", "1.0", True),
        ("ADA+", "ADA-", False),
        ("ADA", "ADA-", False),
        ("<65", ">65", False),
        ("1.5mg", "15mg", False),
        ("*1/*2", "*1/*1", False),
    ],
)
def test_respelled_labels_are_refused(tmp_path, label, cell, is_refused):
    text = f"ID,TIME,AMT,DV,G 1,0,9,.,{label} 1,1,0,2,{label} 2,1,0,2,{cell}"
    keys = build_factor(f'1 + (G == "{label}")')
    if is_refused:
        assert "line 4, subject 2" in get_error_message(tmp_path, text, **keys)
    else:
        assert read_text_records(tmp_path, text, **keys).columns["G"][2] == cell


def test_ignore_needs_the_encoding(tmp_path):
    with pytest.raises(DataError, match=r"(?s)data\.encoding.*line 4"):
        read_records(load_case("ignore_cp1252"))
    keys = ["data.encoding=cp1252", "covariates.B_PM.column=CRCL == 1"]
    assert read_records(load_case("ignore_cp1252", *keys)).subject_ids == ("1",)
    with pytest.raises(SpecError, match="not a text encoding"):
        build_model(data={"encoding": "cp9999"})


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_stored_spec_reads_its_utf8_data(tmp_path, encoding):
    table = pd.read_csv(CASES / "ignore_cp1252/data.csv", encoding="cp1252")
    table.to_csv(tmp_path / "source.csv", index=False, encoding=encoding)
    overrides = [f"data.encoding={encoding}", "data.ignore=null"]
    spec = load_spec(CASES / "ignore_cp1252/spec.yaml", overrides=overrides)
    records = read_records(lower_spec(spec), tmp_path / "source.csv")
    (tmp_path / "data.csv").write_text(format_csv(records.table), encoding="utf-8")
    (tmp_path / "spec.yaml").write_text(spec.to_yaml("data.csv"), encoding="utf-8")
    reread = read_records(lower_spec(load_spec(tmp_path / "spec.yaml")))
    assert reread.table.SITE.tolist() == ["Lyon", "Lyon", "Créteil", "Créteil"]


SITES = "ID,TIME,AMT,DV,SITE 1,0,9,.,Lyon 1,1,0,2,Lyon 2,1,0,2,Créteil 3,1,0,2,CohortA"


@pytest.mark.parametrize("key", ["ignore", "refuse"])
@pytest.mark.parametrize("label", ["Creteil", "Cre\u0301teil", "Crétiel", "Crétail", "Lyons"])
def test_mistyped_condition_labels_are_refused(tmp_path, key, label):
    assert label in get_error_message(tmp_path, SITES, data={key: f'SITE == "{label}"'})


@pytest.mark.parametrize("key", ["ignore", "refuse"])
@pytest.mark.parametrize("label", ["Paris", "CohortB"])
def test_a_distinct_condition_label_may_be_absent(tmp_path, key, label):
    assert len(read_text_records(tmp_path, SITES, data={key: f'SITE == "{label}"'}).time) == 4


def test_an_undeclared_missing_code_is_refused():
    with pytest.raises(DataError, match=r"CRCL holds -99.*data\.missing"):
        read_records(load_case("missing_code"))
    with pytest.raises(DataError, match="CRCL is missing"):
        read_records(load_case("missing_code", "data.missing=[-99]"))
    assert read_records(load_case("missing_code", "data.missing=[]")).columns["CRCL"].min() == -99


def test_declared_codes_are_missing(tmp_path):
    text = "ID,TIME,AMT,DV,X 999,0,999,-99,5 999,1,-99,-99.0,unknown 999,2,0,3,999"
    keys = build_factor("X") | {
        "data": {"missing": [-99, 999, "unknown"], "fill": {"X": "forward"}}
    }
    records = read_text_records(tmp_path, text, **keys)
    assert records.amt.tolist() == [999, 0, 0]
    assert records.observed.tolist() == [False, False, True]
    assert records.columns["X"].tolist() == [5, 5, 5]
    assert_round_trip(tmp_path, records, **keys)


def test_codes_in_dv_ignore_and_new_data(tmp_path):
    header = "ID,TIME,AMT,DV,X 1,0,9,.,50 1,1,0,2,50 "
    assert "DV holds -999" in get_error_message(tmp_path, header + "1,2,0,-999,50")
    assert read_text_records(tmp_path, header + "1,2,0,-99,50 1,3,0,-40,50").observed.sum() == 3
    coded = header + "2,1,0,2,-99"
    assert "X holds -99" in get_error_message(tmp_path, coded, data={"ignore": "X < 18"})
    assert read_text_records(tmp_path, coded, data={"ignore": "X < 0"}).subject_ids == ("1",)
    assert (
        read_text_records(tmp_path, coded, **build_factor("1 if X == -99 else X")).columns["X"][2]
        == -99
    )
    with pytest.raises(DataError, match="X holds -99"):
        read_new_data(tmp_path, header, "ID,TIME,AMT,X 7,0,9,-99", **build_factor("exp(X / 90)"))


def test_tinf_case_is_an_infusion():
    assert read_records(load_case("tinf"), need_dv=False).rate.tolist() == [250, 0]


@pytest.mark.parametrize("name", ["TINF", "DUR", "Tinf(h)"])
def test_infusion_time_sets_the_rate(tmp_path, name):
    text = f"ID,TIME,AMT,DV,{name} 1,0,9,.,2 1,1,0,2,2 1,5,9,.,0 1,6,9,.,."
    records = read_text_records(tmp_path, text)
    assert records.rate.tolist() == [4.5, 0, 0, 0]
    assert_round_trip(tmp_path, records)
    assert not read_text_records(tmp_path, text, data={"unused": name[:4]}).rate.any()


def test_a_duration_covariate_is_not_an_infusion_time(tmp_path):
    assert not read_text_records(
        tmp_path, "ID,TIME,AMT,DV,DUR 1,0,9,.,2 1,1,0,2,2", **build_factor("DUR")
    ).rate.any()


def build_central(**keys):
    return {"compartments": {"central": {"volume": "V", "clearance": "CL", **keys}}}


CENSORED = build_endpoint(censored={"when": "CENS == 1", "below": 1})


@pytest.mark.parametrize(
    ("text", "keys", "cause"),
    [
        ("TINF,RATE 1,0,9,.,2,9 1,1,0,2,.,0", {}, "disagrees"),
        ("TINF,DUR 1,0,9,.,2,3 1,1,0,2,.,0", {}, "disagrees"),
        ("TINF 1,0,9,.,0:30 1,1,0,2,.", {}, "must be a number"),
        ("TINF(min) 1,0,9,.,30 1,1,0,2,.", {"data": {"time_unit": "h"}}, "not converted"),
        ("TINF .,h,mg,mg/L,min 1,0,9,.,30 1,1,0,2,.", {}, "not converted"),
        ("TINF 1,0,9,.,2 1,1,0,2,.", build_central(bioavailability=0.5), "could scale"),
        ("TINF 1,0,9,.,2 1,1,0,2,2", build_central(duration="TINF"), "no RATE column"),
        ("INFDUR 1,0,9,.,2 1,1,0,2,.", {}, "would be a bolus"),
        ("ADM 1,0,9,.,1 1,1,0,2,. 1,2,9,.,2", {}, "route of administration"),
        ("BLQ 1,0,9,.,. 1,1,0,2,0 1,2,0,0.5,1", {}, "no censored rule"),
        ("BLQ 1,0,9,.,. 1,1,0,2,N 1,2,0,.,Y", {}, "no censored rule"),
        ("CENS 1,0,9,.,. 1,1,0,1,1 1,2,0,90,-1", CENSORED, "no censored rule"),
        ("CENS,LIMIT 1,0,9,.,.,. 1,1,0,1,1,0", CENSORED, "censoring interval"),
        ("X a,b,c,d,e 1,0,9,.,. 1,1,0,2,.", {}, "units row"),
    ],
)
def test_conventional_columns_are_used_or_refused(tmp_path, text, keys, cause):
    assert cause in get_error_message(tmp_path, "ID,TIME,AMT,DV," + text, **keys)


def test_harmless_conventional_columns_are_read(tmp_path):
    text = "ID,TIME,AMT,DV,MDV,BLQ,ADM,TINF,RATE 1,0,1,.,1,1,1,0.33,3 "
    text += "1,1,0,2,0,0,.,.,0 1,2,0,.,1,1,.,.,0"
    assert read_text_records(tmp_path, text).rate.tolist() == [3, 0, 0]


@pytest.mark.parametrize(
    ("item", "keys"),
    [
        ("RATE", build_central(duration="CL")),
        (
            "CMT",
            {
                "compartments": {
                    "depot": {"flows": {"central": 1}},
                    **build_central()["compartments"],
                }
            },
        ),
    ],
)
def test_new_data_need_the_dose_items_of_the_fit(tmp_path, item, keys):
    fitted = f"ID,TIME,AMT,DV,{item} 1,0,9,.,{-2 if item == 'RATE' else 2} 1,1,0,2,0"
    with pytest.raises(DataError, match=f"no {item} column"):
        read_new_data(tmp_path, fitted, "ID,TIME,AMT 7,0,9", **keys)


@pytest.mark.parametrize("units", [",h,mg,ng/mL", "-,(hr),(mg),(ug/L)", ",[hours]"])
def test_a_units_row_is_skipped(tmp_path, units):
    records = read_text_records(tmp_path, f"ID,TIME,AMT,DV {units} 1,0,9,. 1,1,0,2")
    assert records.line.tolist() == [3, 4]
    assert_round_trip(tmp_path, records)


def test_clock_times_do_not_ignore_a_day_column(tmp_path):
    text = "ID,DAY,TIME,AMT,DV 1,1,08:00,9,. 1,3,10:00,0,2"
    assert "DAY changes" in get_error_message(tmp_path, text, data={"time_unit": "h"})


def test_reset_on_resets_at_doses_and_before_samples(tmp_path):
    text = "ID,TIME,AMT,DV,OCC 1,0,9,.,1 1,8,0,2,1 1,0,9,.,2 1,4,0,3,2 1,0,0,1,3 2,0,9,.,1"
    assert "data.reset_on" in get_error_message(tmp_path, text)
    records = read_text_records(tmp_path, text, data={"reset_on": "OCC"})
    assert records.evid.tolist() == [1, 0, 4, 0, 3, 0, 1]
    assert records.line.tolist() == [2, 3, 4, 5, 6, 6, 7]
    assert records.dv[records.observed].tolist() == [2, 3, 1]
    assert_round_trip(tmp_path, records, data={"reset_on": "OCC"})
    assert "OCC is missing" in get_error_message(
        tmp_path, text + " 2,1,0,1,.", data={"reset_on": "OCC"}
    )


def test_excel_text_cells_follow_the_decimal_commas():
    records = read_records(load_case("xlsx_thousands"))
    assert records.amt[records.amt > 0].tolist() == [1500, 250, 1000]


def write_workbook(path, *rows):
    workbook = openpyxl.Workbook()
    for row in (("ID", "TIME", "AMT", "DV"), *rows):
        workbook.active.append(row)
    workbook.save(path)
    return path


def test_excel_numbers_durations_and_errors(tmp_path):
    model, path = build_model(data={"time_unit": "h"}), tmp_path / "data.xlsx"
    rows = [(1, timedelta(0), 1.234, None), (1, timedelta(hours=28), "1.234", None)]
    records = read_records(model, write_workbook(path, *rows, (1, timedelta(hours=56), 0, "2,5")))
    assert (records.time.tolist(), records.amt.tolist()) == ([0, 28, 56], [1.234, 1234, 0])
    with pytest.raises(DataError, match="AMT is not a number"):
        read_records(model, write_workbook(path, (1, 0, "#DIV/0!", None), (1, 1, 0, 2)))


def test_a_point_among_quoted_decimal_commas_is_refused(tmp_path):
    assert "decimal or thousands" in get_error_message(
        tmp_path, 'ID,TIME,AMT,DV 1,0,1.500,. 1,1,0,"2,5"'
    )


def test_sas_times_do_not_wrap_and_unused_bytes_are_harmless():
    model = load_case("sas_time")
    assert read_records(model).time.tolist() == [0, 2, 28, 56]
    path = CASES / "sas_time/cp1252_unit.xpt"
    assert read_records(model, path).dv[1] == 8
    assert read_records(load_case("sas_time", "data.encoding=cp1252"), path).table.UNIT[0] == "µg/L"


@pytest.mark.parametrize("sas_format", ["TIME10.2", "HHMM5.", "DATETIME19.", "DATE9."])
def test_sas_formats_give_elapsed_time(tmp_path, sas_format):
    times = [0.0, 2.0] if sas_format == "DATE9." else [0.0, 2 * 86400.0]
    table = pd.DataFrame({"ID": 1, "TIME": times, "AMT": 1, "SITE": "Créteil"})
    path = tmp_path / "data.xpt"
    pyreadstat.write_xport(
        table.astype({"SITE": object}), str(path), variable_format={"TIME": sas_format}
    )
    records = read_records(build_model(data={"time_unit": "h"}), path, need_dv=False)
    assert (records.time.tolist(), records.table.SITE[0]) == ([0, 48], "Créteil")


def test_format_1_data_keep_their_meaning(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text(
        "ID,TIME,AMT,DV,CMT,TINF,DUR,BLQ,X,G\n1,0,9,.,1,2,0,0,-99,PM\n1,1,0,2,1,.,0,1,-99,PM\n"
        "2,1,0,3,2,.,0,0,5,PM.\n3,1,0,3,2,.,0,0,5,Cr\\xe9teil\n"
    )
    keys = build_factor('exp(X / 90) * (1 + (G == "PM"))')
    data_keys = get_format_1_data_keys(build_model(data=str(path), **keys))
    assert data_keys == {"unused": ["TINF", "BLQ", "CMT"]}
    model = build_model(data={"file": str(path)} | data_keys, **keys)
    fitted = read_records(model, stored=True)
    assert (fitted.rate.any(), fitted.observed.sum(), fitted.columns["X"][0]) == (False, 3, -99)
    assert fitted.columns["G"].tolist() == ["PM", "PM", "PM.", "Cr\\xe9teil"]

    new = pd.DataFrame({"ID": [7], "TIME": 0, "AMT": 8, "DUR": 2, "X": 5, "G": "PM"})
    assert read_records(model, new, need_dv=False, fitted=fitted).rate == [4]
    for change, cause in (({"X": -99}, "holds -99"), ({"G": "Poor"}, "never held")):
        with pytest.raises(DataError, match=cause):
            read_records(model, new.assign(**change), need_dv=False, fitted=fitted)
