"""Data as people save it: the clean file's records, or a message that names the cause."""

import io

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from stangen.dataset.reader import read_records
from stangen.errors import DataError, SpecError
from tests.helpers.datasets import build_factor, build_model, get_error_message, read_text_records

CLEAN = """\
ID,TIME,AMT,DV,WT,SEX
1,0,100,.,70.5,F
1,1.5,0,8.25,70.5,F
2,0,1250,.,81,M
2,2.125,0,1.234,81,M
"""
KEYS = build_factor('WT / 70 * (1 + (SEX == "F"))')
TEXT_VARIANTS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(";.;", ";;").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and empty cells": CLEAN.replace(",.,", ",,").replace(",", "\t"),
    "aligned": "  " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "padded": CLEAN.replace(",", " , "),
    "titles": "Study 12, sorted by ID and TIME\n\n,,,\n" + CLEAN,
    "nonmem table": "TABLE NO.  1\n" + CLEAN.replace(",", " "),
    "blank rows": CLEAN.replace("\n2,0", "\n\n,,,,,\n2,0") + "\n\n",
    "hash header": "#" + CLEAN,
    "hash comment": CLEAN.replace("\n2,0", "\n# the second cohort\n2,0"),
    "lower case": CLEAN.replace("ID,TIME,AMT,DV,WT,SEX", "id,Time,amt,dv,wt,Sex"),
    "units": CLEAN.replace("TIME,AMT", "TIME (h),AMT [mg]"),
    "NA": CLEAN.replace(",.,", ",NA,"),
    "AMT missing on an observation": CLEAN.replace(",0,8.25", ",.,8.25"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "thousands": CLEAN.replace("1250", '"1,250.00"'),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "comment column": "C,"
    + CLEAN.rstrip().replace("\n", "\n.,").replace("\n.,2,0", "\nC,1,9,0,lost\n.,2,0"),
}


def assert_clean(records):
    assert records.subject_ids == ("1", "2")
    assert records.time.tolist() == [0, 1.5, 0, 2.125]
    assert records.amt.tolist() == [100, 0, 1250, 0]
    assert records.evid.tolist() == [1, 0, 1, 0]
    assert records.dv[records.observed].tolist() == [8.25, 1.234]
    assert records.columns["WT"].tolist() == [70.5, 70.5, 81, 81]
    assert records.columns["SEX"].tolist() == ["F", "F", "M", "M"]


def read_clean_frame():
    return pd.read_csv(io.StringIO(CLEAN), na_values=".")


@pytest.mark.parametrize("form", TEXT_VARIANTS)
def test_text_forms_and_their_output_table(tmp_path, form):
    model, path = build_model(**KEYS), tmp_path / "données 1.txt"
    path.write_bytes(TEXT_VARIANTS[form].encode())
    assert_clean(records := read_records(model, path))
    records.table.to_csv(path, index=False)
    assert_clean(read_records(model, path))
    assert_clean(read_records(model, records.table))


def test_windows_text(tmp_path):
    (path := tmp_path / "data.csv").write_bytes(("Doses in µg\n" + CLEAN).encode("cp1252"))
    assert_clean(read_records(build_model(**KEYS), path))


WRITERS = {
    "xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2, startcol=1),
    "parquet": lambda table, path: table.to_parquet(path),
    "xpt": lambda table, path: pyreadstat.write_xport(
        table.astype({"SEX": object}), str(path), file_format_version=5
    ),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_binary_forms(tmp_path, suffix):
    WRITERS[suffix](read_clean_frame(), path := tmp_path / f"data.{suffix}")
    assert_clean(read_records(build_model(**KEYS), path))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(DataError, match="Cannot read"):
        read_records(build_model(**KEYS), path)


def test_spreadsheet_rows_and_sheets(tmp_path):
    table, path = read_clean_frame().astype(object), tmp_path / "data.xlsx"
    table.loc[3, "DV"] = "abc"
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"About": ["a study"]}).to_excel(workbook, sheet_name="Notes")
        table.to_excel(workbook, sheet_name="PK", index=False, startrow=2)
    with pytest.raises(DataError, match="row 7, subject 2: abc"):
        read_records(build_model(), path)
    with pd.ExcelWriter(path, mode="a") as workbook:
        table.to_excel(workbook, sheet_name="PK2")
    with pytest.raises(DataError, match="PK, PK2 all hold data"):
        read_records(build_model(), path)


def test_frames_are_read_exactly_and_not_mutated():
    table = (
        read_clean_frame().astype({"ID": float, "SEX": "category", "AMT": "Int64"}).set_index("ID")
    )
    before = table.copy()
    assert_clean(read_records(build_model(**KEYS), table))
    pd.testing.assert_frame_equal(table, before)
    times = np.sort(np.random.default_rng(1).random(50))
    records = read_records(
        build_model(), pd.DataFrame({"ID": 1, "TIME": times, "AMT": 1}), need_dv=False
    )
    assert records.time.tolist() == times.tolist()


def test_text_ids_keep_their_spelling(tmp_path):
    records = read_text_records(
        tmp_path, "ID,TIME,AMT,DV 007,0,1,. 007,1,0,2 S-1.10,1,0,3 S-1.1,1,0,4"
    )
    assert records.subject_ids == ("007", "S-1.10", "S-1.1")
    assert records.table.ID[0] == "007"


def test_renamed_columns(tmp_path):
    data = {"columns": {"ID": "USUBJID", "AMT": "DOSE"}}
    records = read_text_records(tmp_path, "usubjid,ID,TIME,DOSE,DV a,9,0,5,. a,8,1,0,2", data=data)
    assert (records.subject_ids, records.amt.tolist()) == (("a",), [5, 0])
    assert list(records.table) == ["USUBJID", "ID", "TIME", "DOSE", "DV"]
    with pytest.raises((DataError, SpecError), match="Did you mean DOSES"):
        read_text_records(tmp_path, "USUBJID,TIME,DOSES,DV a,0,5,. a,1,0,2", data=data)


def test_an_ignored_row_may_hold_anything(tmp_path):
    text = "ID,TIME,AMT,DV,FLAG 1,0,5,.,. 1,late,x,lost,1 1,1,0,-1,0 1,2,0,2,0"
    records = read_text_records(tmp_path, text, data={"ignore": "FLAG == 1 or DV <= 0"})
    assert records.line.tolist() == [2, 5]
    assert records.notes == ("Rows left out by ignore: 2 (0 with a dose).",)
    assert "FLAG is missing" in get_error_message(tmp_path, text, data={"ignore": "FLAG != 2"})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-02-28T08:00", "2024-03-01T09:30:00"),
        ("2024-02-28 08:00+01:00", "2024-03-01 10:30+02:00"),
        ("28/02/2024 08:00", "01/03/2024 09:30"),
        ("2/28/2024 8:00 AM", "3/1/2024 9:30 AM"),
        ("28FEB2024:08:00:00", "01MAR2024:09:30:00"),
        (pd.Timestamp("2024-02-28 08:00"), pd.Timestamp("2024-03-01 09:30")),
        ("8:00", "57:30"),
    ],
)
def test_date_times(first, second):
    table = pd.DataFrame({"ID": [1, 1, 2], "TIME": [first, second, second], "AMT": 1})
    records = read_records(build_model(data={"time_unit": "h"}), table, need_dv=False)
    assert records.time.tolist() == [0, 49.5, 0]
    with pytest.raises(DataError, match="time_unit"):
        read_records(build_model(), table, need_dv=False)


def test_date_column_beside_clock_times(tmp_path):
    text = "ID,DATE,TIME,AMT,DV 1,2024-01-31,20:00,1,. 1,2024-02-02,08:00,0,1"
    assert read_text_records(tmp_path, text, data={"time_unit": "d"}).time.tolist() == [0, 1.5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ID,TIME,AMT,DV 1,01/02/2024,1,. 1,01/03/2024,0,1", "day/month or month/day"),
        ("ID,TIME,AMT,DV 1,45306.25,1,. 1,45306.5,0,1", "serial numbers"),
        ("ID;TIME;AMT;DV 1;0;1,250;. 1;1;0;2", "decimal or thousands"),
        ("ID;TIME;AMT;DV 1;0;1.250;. 1;1;0;2", "decimal or thousands"),
        ("ID,TIME,AMT,DV 1,0,1,. 1,1,0,2,5", "header's 4 cells"),
        ("ID,TIME,AMT,DV 1,0,1,. 1,1,2", "header's 4 cells"),
        ('ID,TIME,DV,NOTE 1,0,1,"late 1,1,2,. 1,2,2,.', "line 2 opens a quote"),
        ("ID,TIME,DV,DV 1,0,1,2", "2 columns could be DV"),
        ("1,0,100,. 1,1,0,2", "no header names the columns ID and TIME"),
        ("Title subject,Time,DV 1,0,1", "the column ID. The closest row is 'subject, Time, DV'"),
        ("C,ID,TIME,DV .,1,0,1 x,1,1,2", "does not start with C"),
        ("ID,TIME,DV", "no rows"),
        ("", "no header"),
    ],
)
def test_ambiguous_files_are_rejected(tmp_path, text, cause):
    assert cause in get_error_message(tmp_path, text, data={"time_unit": "h"})


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"Cannot read .*absent\.csv"):
        read_records(build_model(), tmp_path / "absent.csv")
