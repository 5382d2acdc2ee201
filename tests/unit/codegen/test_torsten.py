"""The torsten target's solver selection and input errors, which need no Torsten."""

import subprocess

import pandas as pd
import pytest

import stangen
from stangen.errors import InputError
from stangen.runtime.cmdstan.toolchain import find_toolchain
from tests.helpers import structures as s
from tests.helpers.torsten_signatures import add_torsten_declarations

RK45, BDF, ADAMS = ({"solver": {"method": name}} for name in ("rk45", "bdf", "adams"))
AREA = s.Structure("area", s.CENTRAL | {"area": {"derivative": "central / v"}}, "area", None)


def build_table(structure, *rows):
    defaults = dict.fromkeys(["AMT", "RATE", "II", "ADDL", "SS", "DV"], 0) | {"ID": 1, "CMT": 1}
    defaults |= dict.fromkeys(structure.columns, 2.0)
    all_rows = [*({"EVID": 1, "AMT": 10} | row for row in rows), {"TIME": 50, "EVID": 0, "DV": 1}]
    return pd.DataFrame([defaults | row for row in all_rows])


@pytest.mark.parametrize(
    ("structure", "keys", "dose", "solver"),
    [
        (s.INTRAVENOUS, {}, {"SS": 1, "II": 12}, "onecpt"),
        (s.ORAL.add_modifiers(), {}, None, "onecpt"),
        (s.PARALLEL, {"threading": True}, None, "onecpt"),
        (s.TWO_COMPARTMENT, {}, None, "twocpt"),
        (s.THREE_COMPARTMENT.add_modifiers(), {}, None, "linode"),
        (AREA, {}, {}, "linode"),
        (AREA, {}, {"RATE": 5}, "rk45"),  # linode would invert a singular matrix
        (s.ORAL, RK45, {}, "rk45"),
        (s.TURNOVER, {}, None, "onecpt_rk45"),
        (s.TURNOVER, BDF, {}, "onecpt_bdf"),
        (s.TURNOVER, ADAMS, {}, "adams"),
        (s.TURNOVER.add_modifiers("lag"), {}, {}, "rk45"),  # the coupled gradient would be wrong
        (s.WARFARIN, BDF, None, "bdf"),
    ],
    ids=lambda argument: getattr(argument, "name", argument if isinstance(argument, str) else ""),
)
def test_solver_selection_and_type_checking(structure, keys, dose, solver, tmp_path):
    data = None if dose is None else build_table(structure, {"TIME": 0, **dose})
    [code] = stangen.render(structure.build_spec(**keys), data=data, target="torsten").values()
    assert f"= pmx_solve_{solver}(" in code
    (tmp_path / "model.stan").write_text(add_torsten_declarations(code))
    command = [find_toolchain().stanc, "--allow-undefined", tmp_path / "model.stan"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("structure", "keys", "doses", "message"),
    [
        (s.ORAL, {"solver": {"method": "ckrk"}}, [{"TIME": 0}], "no pmx_solve_ckrk"),
        (s.SATURABLE, {}, [{"TIME": 0}, {"TIME": 6, "SS": 2, "II": 12}], r"SS = 2(?s:.*)row 2"),
        (
            s.ORAL.add_modifiers("rate", cmts=[1]),
            {},
            [{"TIME": 0, "RATE": -1, "R1": 1}],
            r"rate of depot \(RATE = -1\)(?s:.*)row 1",
        ),
        (
            s.ORAL.add_modifiers("lag"),
            {},
            [{"TIME": 0, "ADDL": 1, "II": 6}, {"TIME": 6, "LAG1": 1}],
            r"one time with different lags(?s:.*)row 1(?s:.*)row 2",
        ),
    ],
    ids=["ckrk", "nonlinear SS 2", "changing rate", "two lags"],
)
def test_unsupported_input_raises_an_error_with_its_cause(structure, keys, doses, message):
    spec, data = structure.build_spec(**keys), build_table(structure, *doses)
    assert "is valid" in stangen.check(spec, data=data)
    with pytest.raises(InputError, match=message):
        stangen.check(spec, data=data, target="torsten")


def test_fit_without_torsten_fails_before_compiling(monkeypatch, tmp_path):
    monkeypatch.delenv("STANGEN_TORSTEN", raising=False)
    monkeypatch.delenv("CMDSTAN", raising=False)
    with pytest.raises(InputError, match="Set STANGEN_TORSTEN"):
        stangen.fit(
            s.ORAL.build_spec(), tmp_path, data=build_table(s.ORAL, {"TIME": 0}), target="torsten"
        )
