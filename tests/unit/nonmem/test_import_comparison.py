"""The import compares itself with the files that the run left beside its control stream."""

import logging

import numpy as np
import pytest

import stangen
from stangen.errors import InputError
from tests.helpers.control_streams import ONE_COMPARTMENT_PK, build_control_stream
from tests.unit.nonmem.test_import_records import TABLE

DATA = TABLE.drop(index=2)
EXPECTED = np.array([100] * 4 + [80] * 2) / 20 * np.exp(-0.2 * np.array([0, 2, 10, 13, 0, 4]))
ESTIMATES = """TABLE NO.     1: First Order: Problem=1 Subproblem=0
 ITERATION THETA1 THETA2 SIGMA(1,1) OMEGA(1,1) OBJ
 -1000000000 4.0E+00 2.0E+01 1.0E-02 1.0E-01 5
"""
LISTING = " PROBLEM NO.: 1\n TOT. NO. OF OBS RECS: {}\n TOT. NO. OF INDIVIDUALS: 2\n"


def write_run(directory, predictions=EXPECTED, observation_count=4, data_path="data.csv"):
    text = build_control_stream(
        "ADVAN1 TRANS2",
        ONE_COMPARTMENT_PK,
        INPUT=" ".join(DATA.columns),
        DATA=f"{data_path} IGNORE=@",
        THETA="(0, 1) (0, 10)",
        more="$EST METHOD=0\n$TABLE ID FIRSTONLY FILE=patab\n$TABLE ID NOPRINT FILE=Sdtab",
    )
    directory.mkdir(exist_ok=True)
    DATA.to_csv(directory / data_path, index=False, na_rep=".")
    (directory / "run.ctl").write_text(text)
    (directory / "run.ext").write_text(ESTIMATES)
    (directory / "run.lst").write_text(LISTING.format(observation_count))
    (directory / "patab").write_text("TABLE NO. 1\n ID PRED\n 1 9\n 2 9\n")
    rows = "".join(f" 1.0E+00 {value:.4E}\n" for value in predictions)
    (directory / "Sdtab").write_text(f"TABLE NO. 1\n ID PRED\n{rows}")
    return directory / "run.ctl"


def test_agreement_is_reported_for_a_run_in_its_own_directory(tmp_path, caplog):
    nested = write_run(tmp_path / "run", data_path="../data.csv")
    (tmp_path / "run.ctl").write_text(nested.read_text())
    with caplog.at_level(logging.INFO, "stangen"):
        stangen.import_nonmem(tmp_path / "run.ctl", tmp_path / "run.yaml")
    assert "2 subjects, 4 observations" in caplog.text
    assert "Sdtab on 4 observations" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"predictions": EXPECTED * [1, 1, 1, 1, 1, 1.003]}, r"1 of 4 .* subject 2 at TIME 5"),
        ({"predictions": EXPECTED[1:]}, "has 6 records"),
        ({"observation_count": 5}, r"4 observations, and .*run.lst has 5"),
    ],
)
def test_difference_fails_and_writes_nothing(tmp_path, keys, message):
    path, spec = write_run(tmp_path, **keys), tmp_path / "run.yaml"
    with pytest.raises(InputError, match=message):
        stangen.import_nonmem(path, spec)
    assert not spec.exists()
    assert stangen.import_nonmem(path, spec, compare=False).exists()


def test_table_is_not_compared_without_the_final_estimates(tmp_path, caplog):
    path = write_run(tmp_path)
    (tmp_path / "run.ext").write_text(ESTIMATES.replace("-1000000000", "10"))
    with caplog.at_level(logging.INFO, "stangen"):
        stangen.import_nonmem(path, tmp_path / "run.yaml")
    assert "PRED was not compared" in caplog.text
