"""Code that depends on the order of records, and data that NM-TRAN rewrites."""

import math

import numpy as np
import pandas as pd
import pytest

import stangen
from stangen.dataset.reader import read_records
from stangen.errors import DataError, InputError, SpecError
from stangen.model.evaluate import compute_expression
from stangen.model.text import format_expression
from stangen.model.tree import Number, Ref, make_call
from stangen.nonmem.conditions import simplify_condition
from stangen.nonmem.equations import Equations
from tests.helpers.control_streams import CL, ONE_COMPARTMENT_PK, V
from tests.unit.nonmem.test_import import evaluate_at_inits

TABLE = pd.DataFrame(
    [
        (1, 0, 100, np.nan, 60),
        (1, 2, 0, 5, 65),
        (1, 10, 50, np.nan, 70),
        (1, 10, 0, 6, 72),
        (1, 13, 0, 4, 75),
        (2, 1, 80, np.nan, 80),
        (2, 5, 0, 3, 90),
    ],
    columns=["ID", "TIME", "AMT", "DV", "WT"],
)
NO_PREDPP = {"subroutines": None, "PK": None, "ERROR": None}


def predict_empty_system(model, table=None):
    """The prediction on each observation, with no drug in the compartment."""
    records = read_records(model, table)
    return [
        evaluate_at_inits(
            model,
            model.endpoints[records.endpoint[row]].prediction,
            states={"central": 0},
            **{name: values[row] for name, values in records.columns.items()},
        )
        for row in np.flatnonzero(records.observed)
    ]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("IF (AMT.GT.0) TDOS = TIME\nX = TIME - TDOS", [2, 0, 3, 4]),
        ("IF (NEWIND.LT.2) X = WT", [60, 60, 60, 80]),
        ("IF (NEWIND.EQ.0.OR.NEWIND.EQ.1) X = 0\nX = X + AMT", [100, 150, 150, 80]),
        ("IF (NEWIND.NE.2) PDV = 9\nX = PDV\nPDV = DV", [0, 0, 6, 0]),
        ("IF (NEWIND.NE.2) PDV = 9\nX = PDV\nIF (MDV.EQ.0) PDV = DV", [9, 5, 6, 9]),
        ("X = 0\nIF (AMT.EQ.0) X = THETA(1)*(TIME - LAST)\nLAST = TIME", [4, 0, 6, 8]),
        ("IF (AMT.GT.0) X = THETA(1)*AMT + WT", [260, 170, 170, 240]),
        ("X = 1\nIF (NEWIND.EQ.2) X = 3", [3, 3, 3, 3]),
        ("CALLFL = 1\nX = WT", [60, 60, 60, 80]),
        ("(NEW TIME)\nX = WT", [65, 70, 75, 90]),
        ("X = INT((70 - WT)/4) + 10*MOD(70 - WT, -3)", [21, -20, -21, -25]),
        ("X = MIN(WT, 73) - MAX(TIME, 3)", [62, 62, 60, 68]),
    ],
)
def test_carried_variable(import_stream, code, expected):
    model = import_stream(f"{code}\n{ONE_COMPARTMENT_PK}", TABLE, error="Y = F + X + EPS(1)")
    assert predict_empty_system(model) == expected


def test_carried_variable_is_recomputed_for_new_data(import_stream):
    pk = ONE_COMPARTMENT_PK + "IF (AMT.GT.0) TDOS = TIME"
    model = import_stream(pk, TABLE, error="Y = F + TDOS + EPS(1)")
    assert predict_empty_system(model, TABLE.assign(TIME=2 * TABLE.TIME)) == [0, 20, 20, 2]
    with pytest.raises(DataError, match="TDOS is missing"):
        read_records(model, TABLE.drop(index=5))


def test_baseline_under_the_initialization_flag_follows_resets(import_case):
    model = import_case("a0flg")
    assert list(read_records(model).columns["BWT"]) == [61] * 3 + [62] * 3 + [63] * 3
    table = TABLE.assign(EVID=[1, 0, 4, 0, 0, 1, 0])
    assert list(read_records(model, table).columns["BWT"]) == [60, 60, 70, 70, 70, 80, 80]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("IF (TIME.GT.5) X = WT", "before it is set for that subject"),
        ("IF (NEWIND.NE.2) X = ETA(1)", "X is not set"),
        ("IF (NEWIND.NE.2) X = 0\nX = X + THETA(1)", "X is not set"),
        ("X = 1\nIF (NEWIND.EQ.0) X = 0", "NEWIND"),
        ("CALLFL = -2\nIF (AMT.GT.0) X = TIME", "X is not set"),
        ('X = 1\n" X = 2', "assigns X"),
        ('" IF (WT.GT.1) THEN\nX = 1\n" ENDIF', "verbatim"),
        ('" COMMON /PRCOM1/ N\n" INTEGER N\n" N = 1\nX = 1', "verbatim"),
        ('X = 1\n" GG(1,1,1) = 2', "verbatim"),
    ],
)
def test_inexact_dependence_is_refused(import_stream, code, message):
    with pytest.raises(SpecError, match=message):
        import_stream(f"{code}\n{ONE_COMPARTMENT_PK}", TABLE, error="Y = F + X + EPS(1)")


def test_output_and_declarations_leave_the_model_unchanged(import_stream):
    error = """"FIRST
" USE NMBAYES_INT, ONLY: ITER_REPORT
" REAL(KIND=DPSIZE) :: WORK
Y = F + WT + EPS(1)
D = 0
IF (NEWIND.EQ.0) WRITE (50,*) ID, THETA(1)
"LAST
" IF (ITER_REPORT>=0 .AND. TIME==0.0) THEN ! once
"   WORK = 2*CL
"   WRITE(50,'(I12,1X,F14.0)') ITER_REPORT, &
"     WORK
" ENDIF
" D = HH(1,2)"""
    assert predict_empty_system(import_stream(table=TABLE, error=error)) == [65, 72, 75, 90]


def test_exit_rejects_a_draw_or_refuses_a_row(import_stream):
    pk = "IF (WT.GT.60) THEN\nIF (CL.GT.9) EXIT 1 100\nENDIF\nIF (V.LT.1) EXIT 1 200"
    model = import_stream(ONE_COMPARTMENT_PK + pk, TABLE)
    assert format_expression(model.rejection) == "WT > 60 and CL > 9 or V < 1"
    pk = ONE_COMPARTMENT_PK + "IF (WT.LE.0) EXIT 1"
    model = import_stream(pk, TABLE, options={"overwrite": True})
    assert (model.rejection, format_expression(model.data.refuse)) == (None, "WT <= 0")


def test_model_time_switches_a_rate(import_stream, tmp_path):
    pk = "CL = THETA(1)*EXP(ETA(1))*(1 + 2*MPAST(1))\nMTIME(1) = 1 + THETA(3)\nV = THETA(2)\nS1 = V"
    import_stream(pk, TABLE)
    actual = stangen.simulate(tmp_path / "run.yaml", typical=True, runtime="stanli")["PRED"]
    exposures = np.array([1.8 + 3 * 0.2, 0.8 + 3 * 3.2])
    np.testing.assert_allclose(actual[[1, 6]], np.exp(-CL / V * exposures) * [100, 80] / V)


def test_item_response_model_refuses_only_unknown_levels(import_case):
    model = import_case("item_response")
    table = read_records(model).table
    assert read_records(model).observed.sum() == 48
    for column, level in (("ITEM", 9), ("DV", 6)):
        with pytest.raises(DataError, match="refuses rows"):
            read_records(model, table.assign(**{column: level}))
    actual = evaluate_at_inits(model, model.endpoints[0].log_likelihood, ITEM=3, DV=5)
    assert actual == pytest.approx(-math.log(1 + math.exp(5.3 - 0.5)))


@pytest.mark.parametrize(
    ("label", "dates", "options", "expected"),
    [
        ("DATE", ["10-1-86", "10-1-86", "10-2-86"], "", [0, 5.42, 23.25]),  # NONMEM's example
        ("DAT1", ["28/2/00", "29/2/00", "1/3/00"], "", [0, 29.42, 47.25]),
        ("DAT1", ["28/2", "28/2", "1/3"], "", [0, 5.42, 23.25]),
        ("DAT2", ["1999-12-31", "2000-01-01", "2000-01-03"], "", [0, 29.42, 71.25]),
        ("DAT3", ["50-31-12", "51-1-1", "51-2-1"], "LAST20=-1", [0, 29.42, 47.25]),
        ("DATE", [-1, 0, 1], "TRANSLATE=(TIME/24/3)", [0, 1.226, 1.969]),
    ],
)
def test_dates_become_relative_times(import_stream, label, dates, options, expected):
    columns = {"DAY": dates, "TIME": ["9:15", "14:40", "8.5"], "AMT": [9, 0, 0], "DV": [0, 1, 1]}
    table = pd.concat(pd.DataFrame({"ID": subject} | columns) for subject in (1, 2))
    inputs = f"ID {label}=DROP TIME AMT DV"
    model = import_stream(table=table, INPUT=inputs, DATA=f"data.csv IGNORE=@ {options}")
    assert list(read_records(model).time) == expected * 2


def test_invalid_date_is_located(import_stream):
    with pytest.raises(SpecError, match="DATE holds 2/30/99"):
        import_stream(table=TABLE.assign(DATE="2/30/99"))


@pytest.mark.parametrize(
    ("table", "options", "times"),
    [
        (TABLE, "RECORDS=4 IGNORE=(WT.EQN.70)", [0, 2, 10]),
        (TABLE, "RECS=ID", [0, 2, 10, 10, 13]),
        (TABLE, "\n$DATA IGNORE=(WT.GT.66)", [0, 2]),
        (TABLE, "IGNORE=(DV.LT.3.5)", [2, 10, 13]),  # a null is 0
        (TABLE.assign(WT=TABLE.WT.where(TABLE.ID == 1)), "ACCEPT=(WT.GT.0)", [0, 2, 10, 10, 13]),
        (TABLE.assign(DV=1, SS=3 * (TABLE.AMT > 0), II=TABLE.AMT), "", list(TABLE.TIME)),
    ],
)
def test_data_options_select_nonmems_records(import_stream, table, options, times):
    model = import_stream(table=table, DATA=f"data.csv IGNORE=@ {options}")
    assert list(read_records(model).time) == times


def test_single_subject_data_have_only_a_residual_error(import_stream):
    table = TABLE.dropna()[["TIME", "DV"]]
    code = "\nY = THETA(1)*TIME + ETA(1)"
    model = import_stream(table=table, PRED=code, SIGMA=None, **NO_PREDPP)
    assert predict_empty_system(model) == [4, 20, 26, 10]
    assert (model.blocks, evaluate_at_inits(model, model.endpoints[0].error.arguments[0])) == (
        (),
        0.3,
    )


def test_problem_takes_its_code_from_the_first(import_stream, tmp_path):
    (tmp_path / "code.txt").write_text("; included\n" + ONE_COMPARTMENT_PK)
    more = """$EST MSFO=first.msf
$PROBLEM 2
$DATA data.csv IGNORE=@ IGNORE=(ID.EQ.1) REWIND
$THETA (0, 7) (0, 8)
$OMEGA 1
$SIGMA 1
$PROBLEM 3
$MSFI first.msf"""

    def import_problem(problem):
        options = {"problem": problem, "overwrite": True}
        model = import_stream("include code.txt", TABLE, more=more, options=options)
        return model.parameters[0].init, len(read_records(model).time)

    assert list(map(import_problem, (None, 2, 3))) == [(CL, 7), (7, 2), (CL, 2)]
    with pytest.raises(InputError, match=r"has 3 \$PROBLEM"):
        import_problem(4)


def test_only_the_output_compartment_may_be_switched_off(import_stream):
    table = TABLE.assign(EVID=[1, 0, 1, 2, 0, 1, 0], CMT=[1, 1, 1, -2, 1, 1, 1])
    with pytest.raises(SpecError, match="negative CMT"):
        import_stream(table=table.replace({"CMT": {-2: -1}}))
    assert read_records(import_stream(table=table)).observed.sum() == 3


def test_simplified_condition_is_equivalent():
    x, y = Ref("column", "X"), Ref("column", "Y")
    rng, grid = np.random.default_rng(1), np.meshgrid(*[np.arange(-1, 6, 0.5)] * 2)

    def draw_condition(depth):
        if not depth:
            operator = rng.choice(["==", "!=", "<", ">=", "==", "<="])
            return make_call(str(operator), (x, y)[rng.integers(2)], Number(float(rng.integers(5))))
        operands = draw_condition(depth - 1), make_call("not", draw_condition(depth - 1))
        return make_call(str(rng.choice(["and", "or"])), *operands)

    for _ in range(20):
        pair = (condition := draw_condition(4)), simplify_condition(Equations(), condition)
        expected, actual = (compute_expression(e, {x: grid[0], y: grid[1]}.get) for e in pair)
        assert (actual == expected).all()
