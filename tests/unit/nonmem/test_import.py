"""NONMEM control streams become specs that mean the same."""

import importlib.util
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import stangen
from stangen.cli import main
from stangen.dataset.reader import read_records
from stangen.errors import DataError, InputError, SpecError
from stangen.model.evaluate import evaluate_expression
from stangen.model.lowering.passes import lower_spec
from stangen.model.population import build_covariance_matrix, compute_initial_values
from stangen.model.text import format_expression
from stangen.model.tree import Ref
from stangen.spec.load import load_spec, load_variants
from tests.helpers.control_streams import (
    CASES,
    CL,
    CLEARANCE,
    ONE_COMPARTMENT_PK,
    TABLE,
    V,
    build_control_stream,
)
from tests.helpers.nonmem_scenarios import SCENARIO_DIRECTORY, needs_scenarios
from tests.helpers.oracle import Route, System, predict_rows

if (PHARMPY := importlib.util.find_spec("pharmpy")) is None:
    pytest.skip("Pharmpy is not installed", allow_module_level=True)
EXAMPLES = Path(PHARMPY.origin).parent / "internals" / "example_models"


@pytest.fixture
def write_spec(tmp_path):
    def import_text(text, table=TABLE):
        data = tmp_path / "data.csv"
        data.write_text(table if isinstance(table, str) else table.to_csv(index=False))
        (tmp_path / "run1.ctl").write_text(text)
        return stangen.import_nonmem(tmp_path / "run1.ctl", tmp_path / "run1.yaml", overwrite=True)

    return import_text


@pytest.fixture
def import_model(write_spec):
    def load_model(pk=ONE_COMPARTMENT_PK, table=TABLE, subroutines="ADVAN1 TRANS2", **records):
        records.setdefault("INPUT", None if isinstance(table, str) else " ".join(table.columns))
        return lower_spec(
            load_spec(write_spec(build_control_stream(subroutines, pk, **records), table))
        )

    return load_model


def evaluate_at_inits(model, expr, effects=None, states=None, **columns):
    values = {
        Ref("population", name): value for name, value in compute_initial_values(model).items()
    }
    values |= {Ref("effect", e.name): 0 for block in model.blocks for e in block.effects}
    for kind, by_name in (("effect", effects), ("state", states), ("column", columns)):
        values |= {Ref(kind, name): value for name, value in (by_name or {}).items()}
    return float(evaluate_expression(model, expr, values))


def build_oracle_system(model):
    """The imported model's own equations, for the oracle to solve."""
    names = [compartment.name for compartment in model.compartments]
    fixed = {
        Ref("population", name): value for name, value in compute_initial_values(model).items()
    }
    fixed |= {Ref("effect", e.name): 0 for block in model.blocks for e in block.effects}

    def evaluate_at(expr, row, amounts=()):
        values = {Ref("column", name): value for name, value in vars(row).items()}
        values |= {Ref("state", name): value for name, value in zip(names, amounts, strict=False)}
        return float(evaluate_expression(model, expr, fixed | values))

    def build_routes(route):
        modifiers = {"lag": route.lag, "fraction": route.bioavailability}
        readers = {
            k: lambda row, e=e: evaluate_at(e, row) for k, e in modifiers.items() if e is not None
        }
        return [Route(names.index(route.entry_state), **readers)]

    return System(
        len(names),
        {1: build_routes(model.routes[0])},  # the data have no CMT
        lambda x, row: evaluate_at(model.endpoints[0].prediction, row, x),
        derivative=lambda x, row: np.array(
            [evaluate_at(c.derivative, row, x) for c in model.compartments]
        ),
        initial=lambda row: [
            evaluate_at(compartment.initial, row) for compartment in model.compartments
        ],
    )


@pytest.mark.parametrize("name", CASES)
def test_imported_equations_predict_as_the_control_stream(write_spec, name):
    model, table = lower_spec(load_spec(write_spec(CASES[name].text))), TABLE[TABLE.ID == 1]
    table = table.assign(EVID=(table.AMT > 0).astype(int))
    expected = predict_rows(CASES[name].system, table)
    np.testing.assert_allclose(predict_rows(build_oracle_system(model), table), expected, rtol=1e-7)


@pytest.mark.validation
@pytest.mark.parametrize("name", CASES)
def test_imported_program_predicts_as_the_control_stream(write_spec, name):
    actual = stangen.simulate(write_spec(CASES[name].text), typical=True)["PRED"]
    expected = predict_rows(CASES[name].system, TABLE.assign(EVID=(TABLE.AMT > 0).astype(int)))
    is_exact = CASES[name].system.matrix is not None
    np.testing.assert_allclose(actual, expected, rtol=1e-9 if is_exact else 1e-5)


@needs_scenarios
def test_phenobarbital_reproduces_nonmem(tmp_path):
    spec = stangen.import_nonmem(EXAMPLES / "pheno.mod", tmp_path / "pheno.yaml")
    expected = pd.read_csv(SCENARIO_DIRECTORY / "one_compartment_bolus_phenobarbital.csv").EXPECTED
    # NONMEM printed five digits of each prediction, and six of each of the three estimates.
    actual = stangen.simulate(spec, typical=True)["PRED"]
    np.testing.assert_allclose(actual, expected, rtol=5.1e-5)


def test_results_give_inits_and_three_prior_sets(tmp_path):
    spec = stangen.import_nonmem(EXAMPLES / "pheno.mod", tmp_path / "pheno.yaml")
    models = {variant.variant[0]: lower_spec(variant) for variant in load_variants(spec)}
    assert compute_initial_values(models["weak"]) == pytest.approx(
        {
            "CL": 4.69555e-3,
            "VC": 0.984258,
            "COVAPGR": 0.15892,
            "SIGMA": 0.115069,
            "omega_CL": 0.171321,
            "omega_VC": 0.167051,
        },
        rel=1e-5,
    )
    scales = {name: model.parameters[0].prior.arguments[1].value for name, model in models.items()}
    assert scales == {"weak": 1.5, "moderate": 0.5, "informative": 0.045}  # SE 2.1e-4
    assert "counts the data twice" in spec.read_text()
    assert len(read_records(models["weak"]).time) == 744


def test_results_of_another_model_are_refused(tmp_path, import_model):
    (tmp_path / "run1.ext").write_text((EXAMPLES / "pheno.ext").read_text())
    with pytest.raises(InputError, match="results of another model"):
        import_model()


def test_same_blocks_become_effects_per_occasion(tmp_path):
    model = lower_spec(load_spec(stangen.import_nonmem(EXAMPLES / "moxo.mod", tmp_path / "m.yaml")))
    assert format_expression(model.definitions["CL"].expr) == "CL * exp(eta_CL + eta_CL_VISI)"
    assert [block.per for block in model.blocks] == [None, None, "VISI", "VISI"]
    actual = build_covariance_matrix(model.blocks[0], model, compute_initial_values(model))
    np.testing.assert_allclose(actual, [[0.0751115, 0.0259926], [0.0259926, 0.144646]], rtol=2e-5)
    assert model.endpoints[0].error.model.name == "proportional"
    assert "CMT" not in pd.read_csv(model.data.file)  # CMT=DROP


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("CL = THETA(1)*EXP(ETA(1))", CL * math.exp(0.3)),
        (
            "MU_1 = LOG(THETA(1)) + THETA(3)*LOG(WT/70)\nCL = EXP(MU_1 + ETA(1))",
            CL * 0.5**0.8 * math.exp(0.3),
        ),
        ("MU_1 = THETA(1) + 0.01*WT\nCL = EXP(MU_1 + ETA(1))", math.exp(CL + 0.35 + 0.3)),
        ("CL = THETA(1)*(1 + ETA(1))", CL * 1.3),
        ("CL = THETA(1) + ETA(1)", CL + 0.3),
        ("CL = 1/(1 + EXP(-(THETA(1) + ETA(1))))", 1 / (1 + math.exp(-CL - 0.3))),
        ("X = THETA(1)\nCL = X*EXP(ETA(1)) + X", CL * math.exp(0.3) + CL),
        ("CL = THETA(1)*THETA(1)*EXP(ETA(1))*EXP(ETA(1))", CL**2 * math.exp(0.6)),
        ("CL = (THETA(1) + THETA(3)*WT)*EXP(ETA(1))", (CL + 28) * math.exp(0.3)),
        ("CL = THETA(1)*EXP(THETA(3)*(WT - 30) + ETA(1))", CL * math.exp(4.3)),
        ("cl = theta(1)*(1 + theta(3)*(wt - 30))*exp(eta(1))", CL * 5 * math.exp(0.3)),
        ("X = -2**2\nCL = (5 + X + 1/2 + 1D-1)*EXP(ETA(1))", 1.6 * math.exp(0.3)),
        ("CL = THETA(1)*EXP(ETA(1))\nCL = CL*2\nX = MOD(WT, 2)", 2 * CL * math.exp(0.3)),
        ("IF (SEX.EQ.0) X = 2\nIF (SEX.EQ.1) X = 3\nCL = X + ETA(1)", 3.3),
        (
            "IF (WT.GT.80) THEN\nX = 1\nELSE IF (WT.LT.60.AND.SEX/=0) THEN\n"
            "X = 2\nELSE\nX = 3\nENDIF\nCL = X + ETA(1)",
            2.3,
        ),
        ("IF (ICALL.EQ.4) THEN\nCALL RANDOM(2, R)\nENDIF\nCL = 1 + ETA(1)", 1.3),
    ],
)
def test_individual_values_survive_rewriting(import_model, code, expected):
    model = import_model(f"{code}\nV = THETA(2)\n")
    effects = {model.blocks[0].effects[0].name: 0.3}
    rate = evaluate_at_inits(
        model, model.compartments[0].derivative, effects, {"central": 1}, WT=35, SEX=1
    )
    assert -rate * V == pytest.approx(expected)


def test_labels_and_repeats_in_the_estimates(import_model):
    pk = "CL = THETA(A)*EXP(ETA(IIV))\nV = THETA(B) + THETA(4)"
    model = import_model(pk, THETA="(0, 9)x2\nB=(0, 3) ; volume\n4 A=(0,7)", OMEGA="1\nIIV=0.25")
    assert compute_initial_values(model) == {
        "B": 3,
        "THETA4": 4,
        "CL": 7,
        "SIGMA1": 0.2,
        "omega_CL": 0.5,
    }


@pytest.mark.parametrize(
    ("omega", "blocks"),
    [
        ("BLOCK(3) VALUES(0.2, 0.05)", [[[0.2, 0.05, 0.05], [0.05, 0.2, 0.05], [0.05, 0.05, 0.2]]]),
        ("BLOCK(3) 1 0 2 0 0.5 3", [[[1]], [[2, 0.5], [0.5, 3]]]),
        ("BLOCK(2) SD CORRELATION 2 0.5 3\n$OMEGA 0 FIX", [[[4, 3], [3, 9]]]),
        ("0.3 FIX 0 FIX (0.5 SD)", [[[0.3]], [[0.25]]]),
    ],
)
def test_omega_forms(import_model, omega, blocks):
    model = import_model(f"{ONE_COMPARTMENT_PK}V = V*EXP(ETA(2))\nF1 = EXP(ETA(3))", OMEGA=omega)
    actual = [
        build_covariance_matrix(block, model, compute_initial_values(model))
        for block in model.blocks
    ]
    for matrix, expected in zip(actual, blocks, strict=True):
        np.testing.assert_allclose(matrix, expected, rtol=1e-5)


def test_standard_forms_are_written_as_covariates(write_spec):
    pk = "CL = THETA(1)*(WT/70)**THETA(3)*EXP(ETA(1))\nV = THETA(2)*(WT/70)**THETA(3)"
    content = load_spec(write_spec(build_control_stream("ADVAN1 TRANS2", pk))).root.to_python()
    assert content["covariates"] == {
        "THETA3": {"column": "WT", "form": "power", "reference": "70", "affects": ["CL", "V"]}
    }
    assert content["random_effects"] == {"CL": {}}


@pytest.mark.parametrize(
    ("code", "sigma", "name", "arguments"),
    [
        ("Y = F + EPS(1)", "0.04", "additive", [0.2]),
        ("Y = F*(1 + ERR(1))", "0.04", "proportional", [0.2]),
        ("Y = F*EXP(EPS(1))", "0.04", "proportional", [0.2]),  # NONMEM linearises in EPS
        ("Y = F*(1 + EPS(1)) + EPS(2)", "0.04 0.25", "combined", [0.5, 0.2]),
        ("Y = F*(1 + EPS(1)) + EPS(2)", "0.04 0 FIX", "proportional", [0.2]),
        (
            "W = SQRT(THETA(3)**2 + (THETA(8)*F)**2)\nY = F + W*EPS(1)",
            "1 FIX",
            "combined",
            [0.8, 0.6],
        ),
        (
            "W = SQRT(THETA(8)**2*F*F + THETA(3)**2)\nY = F + W*EPS(1)",
            "1 FIX",
            "combined",
            [0.8, 0.6],
        ),
        ("W = THETA(3) + THETA(8)*F\nY = F + W*EPS(1)", "1 FIX", "combined_linear", [0.8, 0.6]),
        ("W = THETA(3) + THETA(8)*F\nY = F + W*EPS(1)", "4 FIX", "additive", [2 * (0.8 + 0.6 * 2)]),
        ("Y = F + F**THETA(3)*EPS(1)", "0.04", "additive", [0.2 * 2**0.8]),
        ("Y = LOG(F) + EPS(1)", "0.04", "additive", [0.2]),
    ],
)
def test_error_models(import_model, code, sigma, name, arguments):
    model = import_model(error=code, SIGMA=sigma)
    error, states = model.endpoints[0].error, {"central": 2 * V}
    assert error.model.name == name
    assert [
        evaluate_at_inits(model, argument, None, states) for argument in error.arguments
    ] == pytest.approx(arguments)
    prediction = evaluate_at_inits(model, model.endpoints[0].prediction, None, states)
    assert prediction == pytest.approx(math.log(2) if "LOG" in code else 2)


def test_a_theta_that_is_only_an_sd_stays_positive(import_model):
    model = import_model(error="Y = F + THETA(3)*EPS(1)", THETA="(0, 1) (0, 2) -0.5", SIGMA="1 FIX")
    assert (model.parameters[2].lower, model.parameters[2].init) == (0, 0.5)


def test_cmt_chooses_the_observed_compartment(import_model):
    table = TABLE.assign(CMT=np.where(TABLE.AMT > 0, 1, np.where(TABLE.TIME > 20, 2, 1)))
    error = "IF (CMT.EQ.1) Y = F + EPS(1)\nIF (CMT.EQ.2) Y = F + F*EPS(2)"
    pk = f"{CLEARANCE}V1 = THETA(2)\nQ = THETA(4)\nV2 = THETA(5)\nS1 = V1"
    model = import_model(pk, table, "ADVAN3 TRANS4", error=error, SIGMA="1 1")
    states = {"central": 30, "peripheral": 7}
    assert [
        (
            format_expression(endpoint.when),
            evaluate_at_inits(model, endpoint.prediction, None, states),
            endpoint.error.model.name,
        )
        for endpoint in model.endpoints
    ] == [("CMT == 1", 2, "additive"), ("CMT == 2", 7, "proportional")]


M3 = """W = THETA(3)*F
IF (BLQ.EQ.0) THEN
  Y = F + W*EPS(1)
ELSE
  F_FLAG = 1
  Y = PHI((0.5 - F)/{})
ENDIF"""


def test_m3_becomes_censoring_and_other_likelihoods_stay_as_written(import_model):
    table = TABLE.assign(BLQ=(TABLE.TIME == 70).astype(int))
    for code in (M3.format("W"), M3.replace("{})", "W) + 1E-30")):
        records = read_records(import_model(table=table, error=code, SIGMA="1 FIX"))
        assert list(records.censored) == list(-table.BLQ)
        assert set(records.limit[table.BLQ == 1]) == {0.5}
    model = import_model(table=table, error=M3.format("3"), SIGMA="1 FIX")
    actual = evaluate_at_inits(model, model.endpoints[1].log_likelihood, None, {"central": 0.5 * V})
    assert actual == pytest.approx(math.log(0.5))


@pytest.mark.parametrize(
    "code",
    [
        {"pk": ONE_COMPARTMENT_PK + "IF (ARM.EQ.0) X = 2\nIF (ARM.EQ.1) X = 3\nV = V*X"},
        {"error": "IF (ARM.LT.2) Y = F + EPS(1)"},
        {"error": "Y = F + EPS(1)\nIF (ARM.EQ.2) Y = 2*F + EPS(1)"},
    ],
)
def test_rows_that_the_runs_own_data_lack_are_refused_in_other_data(import_model, code):
    table = TABLE.assign(ARM=TABLE.ID % 2)
    model = import_model(table=table, **code)
    for need_dv in (True, False):
        assert len(read_records(model, table, need_dv=need_dv).time) == len(table)
        with pytest.raises(DataError, match=r"refuses rows where .*ARM"):
            read_records(model, table.assign(ARM=2), need_dv=need_dv)


def test_pred_needs_no_compartments(import_model):
    code = "\nB = THETA(2)\nIF (WT.GT.80) B = 0\nY = THETA(1)*EXP(ETA(1)) + B*WT + EPS(1)"
    table = TABLE[TABLE.AMT == 0][["ID", "DV", "WT"]]
    model = import_model(table=table, subroutines=None, PK=None, ERROR=None, PRED=code)
    (endpoint,) = model.endpoints
    assert [evaluate_at_inits(model, endpoint.prediction, WT=weight) for weight in (2, 90)] == [
        CL + 2 * V,
        CL,
    ]
    assert read_records(model).observed.all()


ROWS = "1,0,100,.,70,0\n1,1,.,5,70,0\n1,2,.,4,70,1\n1,3,.,3,.,2\n"


@pytest.mark.parametrize(
    ("text", "inputs", "options", "times", "is_copied"),
    [
        (
            "ID,TIME,AMT,DV,WT,FLAG\n",
            "ID TIME AMT DV WT FLAG",
            "IGNORE=@ IGNORE=(FLAG.EQ.1)",
            [0, 1, 3],
            False,
        ),
        (
            "SUBJ,HR,DOSE,CONC,BW,X\n",
            "ID TIME DOSE=AMT DV=CP WT FLAG",
            "ign=@ ign(FLAG.gt.0)",
            [0, 1],
            False,
        ),
        (
            "ID,TIME,AMT,DV,WT,FLAG\n",
            "ID TIME AMT DV WT FLAG=DROP",
            "IGN=@ ACCEPT=(FLAG=0,FLAG=2)",
            [0, 1, 3],
            False,
        ),
        ("", "ID TIME AMT DV WT DROP", "", [0, 1, 2, 3], True),
        ("ID,TIME,AMT,DV,WT,MDV\n", "ID TIME AMT DV WT MDV=DROP", "IGNORE=@", [0, 1, 2, 3], True),
        (
            "ID,TIME,AMT,DV,WT,FLAG\nx1,0,9,.,70,0\n",
            "ID TIME AMT DV WT",
            "IGNORE=@",
            [0, 1, 2, 3],
            True,
        ),
    ],
)
def test_data_are_read_as_nonmem_reads_them(import_model, text, inputs, options, times, is_copied):
    model = import_model(
        f"{ONE_COMPARTMENT_PK}CL = CL + WT", text + ROWS, INPUT=inputs, DATA=f"data.csv {options}"
    )
    records = read_records(model)
    assert list(records.time) == times
    assert list(records.amt) == [100] + [0] * (len(times) - 1)
    assert list(records.observed) == [False] + [True] * (len(times) - 1)
    assert list(records.columns["WT"]) == [0 if time == 3 else 70 for time in times]
    assert Path(model.data.file).name == ("run1_data.csv" if is_copied else "data.csv")


@pytest.mark.parametrize(
    ("keys", "word"),
    [
        ({"more": "$MIX\nNSPOP = 2\nP(1) = WT/200\nP(2) = 0.5"}, "P(1)"),
        ({"more": "$PRIOR TNPRI\n"}, "TNPRI"),
        ({"subroutines": "ADVAN3 TRANS5"}, "TRANS5"),
        ({"subroutines": "ADVAN1 TRANS2 OTHER=my.f90"}, "OTHER"),
        ({"pk": ONE_COMPARTMENT_PK + "MTIME(1) = 2\nF1 = MPAST(1)"}, "MPAST(1)"),
        ({"pk": ONE_COMPARTMENT_PK + "V = V + TAN(WT)"}, "TAN"),
        ({"pk": ONE_COMPARTMENT_PK + "V = V + A(1)"}, "A(1)"),
        ({"pk": ONE_COMPARTMENT_PK + "V = V + NEWIND"}, "NEWIND"),
        ({"pk": ONE_COMPARTMENT_PK + "IF (RATE.GT.0) TDOS = TIME\nV = V + TIME - TDOS"}, "TDOS"),
        ({"pk": ONE_COMPARTMENT_PK + "TOTAL = TOTAL + AMT\nV = V + TOTAL"}, "TOTAL"),
        ({"pk": ONE_COMPARTMENT_PK + "DO WHILE (V.LT.1)\nV = V + 1\nENDDO"}, "DO WHILE"),
        ({"error": "IF (F.LT.1) EXIT 1 100\nY = F + EPS(1)"}, "EXIT"),
        ({"pk": ONE_COMPARTMENT_PK + '" CALL MINE(V)'}, "verbatim"),
        ({"OMEGA": "BLOCK(3) 1 0.1 1 0.1 0 1"}, "BLOCK"),
        (
            {
                "pk": ONE_COMPARTMENT_PK + "V = V*EXP(ETA(3))",
                "OMEGA": "BLOCK(2) 1 0.1 1\n$OMEGA BLOCK(2) SAME",
            },
            "SAME",
        ),
        ({"error": "Y = F + F*EPS(1) + EPS(2)", "SIGMA": "BLOCK(2) 1 0.1 1"}, "correlated"),
        ({"DATA": "data.csv IGNORE=@ REPL=5"}, "REPL"),
    ],
)
def test_unsupported_construct_is_refused_by_name(tmp_path, import_model, keys, word):
    with pytest.raises(SpecError) as caught:
        import_model(**keys)
    assert word in caught.value.cause
    assert "cannot be translated" in caught.value.cause
    assert word.islower() or word in caught.value.location.source_line
    assert not (tmp_path / "run1.yaml").exists()


def test_command_does_not_overwrite_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["import", str(EXAMPLES / "pheno.mod")]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    Path("pheno.yaml").write_text("edited")
    assert CliRunner().invoke(main, arguments).exit_code == 2
    assert Path("pheno.yaml").read_text() == "edited"
