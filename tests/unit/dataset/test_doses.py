"""ADDL expansion, and the time since the latest dose."""

import pytest

from stangen.dataset.doses import expand_doses
from tests.helpers.datasets import get_error_message, read_text_records

HEADER = "ID,TIME,EVID,AMT,II,ADDL,SS "


def format_sample(time, subject=1):
    return f" {subject},{time},0,0,0,0,0 "


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        # (record, time, row)
        (
            "1,0,1,5,12,2,0" + format_sample(12) + format_sample(12) + format_sample(99),
            [(0, 0, 0), (0, 12, 1), (0, 24, 3)],
        ),
        ("1,0,1,5,12,1,0 1,12,1,7,0,0,0", [(0, 0, 0), (0, 12, 1), (1, 12, 1)]),
        ("1,0.1,1,5,0.2,1,0" + format_sample(0.3) + format_sample(1), [(0, 0.1, 0), (0, 0.3, 1)]),
        ("1,0.1,1,5,0.2,1,0" + format_sample(0.3), [(0, 0.1, 0), (0, 0.3, 1)]),
        ("1,0.1,1,5,0.7,1,0" + format_sample(0.8), [(0, 0.1, 0), (0, 0.8, 1)]),
        (
            "1,0,1,5,12,9999999999,0" + format_sample(13) + format_sample(99, 2),
            [(0, 0, 0), (0, 12, 1)],
        ),
        ("1,0,1,5,12,5,0 1,6,3,0,0,0,0" + format_sample(99), [(0, 0, 0)]),
        (
            "1,0,1,5,12,5,0" + format_sample(13) + "1,0,4,7,0,0,0" + format_sample(99),
            [(0, 0, 0), (0, 12, 1), (2, 0, 2)],
        ),
        ("1,0,1,5,12,5,0 1,6,1,7,24,0,1" + format_sample(99), [(0, 0, 0), (1, 6, 1)]),
        ("1,0,1,5,12,1,0 1,6,1,7,24,0,2" + format_sample(99), [(0, 0, 0), (1, 6, 1), (0, 12, 2)]),
        (format_sample(0), []),
    ],
)
def test_expansion(tmp_path, rows, expected):
    doses = expand_doses(read_text_records(tmp_path, HEADER + rows, need_dv=False))
    assert list(zip(doses.record, doses.time, doses.row, strict=True)) == expected


def test_time_since_the_latest_dose(tmp_path):
    rows = (
        format_sample(0)
        + "1,0,1,5,12,1,0"
        + format_sample(12)
        + format_sample(20)
        + "1,20,1,7,0,0,0"
        + format_sample(23)
    )
    columns = read_text_records(
        tmp_path, HEADER + rows + "1,24,3,0,0,0,0" + format_sample(5, 2), need_dv=False
    ).columns
    assert columns["tad"].tolist() == [0, 0, 0, 8, 0, 3, 0, 0]
    assert columns["last_dose"].tolist() == [0, 5, 5, 5, 7, 7, 0, 0]


def test_too_many_doses_are_refused_before_they_are_made(tmp_path):
    message = get_error_message(
        tmp_path, HEADER + "1,0,1,5,1e-9,1e14,0" + format_sample(24), need_dv=False
    )
    assert "the limit is 10,000,000" in message
    assert "line 2, subject 1" in message
