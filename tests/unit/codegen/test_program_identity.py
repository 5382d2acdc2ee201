"""A program's header and `program_id` follow everything that shapes it."""

import json
import subprocess
from itertools import product

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML

import stangen
from stangen.errors import StangenError
from stangen.runtime.cmdstan.toolchain import find_toolchain
from stangen.runtime.stanli.executable import translate_executable
from tests.helpers.paths import DATA_DIRECTORY, ROOT_DIRECTORY
from tests.helpers.predictions import predict_on_initial_grid

ORAL_ONE = ROOT_DIRECTORY / "examples/oral_one.yaml"
ZERO_BIOAVAILABILITY = DATA_DIRECTORY / "cases/zero_bioavailability/spec.yaml"


def build_table(addl=2, rate=0, ss=0, evid=1, cmt=1, final_weight=70):
    columns = ["TIME", "EVID", "AMT", "II", "ADDL", "RATE", "SS", "CMT", "DV", "WT"]
    rows = [[0, evid, 100, 12, addl, rate, ss, cmt, None, 70]]
    rows.append([130, 0, 0, 0, 0, 0, 0, 2, 1, final_weight])
    return pd.DataFrame(rows, columns=columns).assign(ID=1)


def test_programs_with_one_header_have_the_same_statements():
    statements_by_header = {}
    for features in product([2, 9], [0, 50], [0, 1], [1, 4], [1, 2], [70, 60]):
        (code,) = stangen.render(ORAL_ONE, data=build_table(*features)).values()
        header, _, statements = code.partition("functions {")
        assert statements_by_header.setdefault(header, statements) == statements


def test_program_rejects_data_written_for_another():
    matching, mismatched = (
        stangen.render(ORAL_ONE, data=build_table(n), with_data=True) for n in (2, 9)
    )
    executable = translate_executable(matching["oral_one.stan"])
    inits = {name: np.array([v]) for name, v in json.loads(matching["oral_one.init.json"]).items()}
    assert np.isfinite(
        executable.load_data(json.loads(matching["oral_one.data.json"])).compute_log_density(inits)[
            0
        ]
    )
    with pytest.raises(StangenError, match="program_id"):
        executable.load_data(json.loads(mismatched["oral_one.data.json"])).compute_log_density(
            inits
        )


def test_bioavailability_of_zero_equals_a_constant_of_zero():
    table = pd.read_csv(ZERO_BIOAVAILABILITY.with_name("data.csv"), na_values=".")
    spec = YAML(typ="safe").load(ZERO_BIOAVAILABILITY) | {"constants": {"NONE": 0}}
    spec["compartments"]["depot"]["bioavailability"] = "NONE"
    np.testing.assert_allclose(
        predict_on_initial_grid(ZERO_BIOAVAILABILITY, table), predict_on_initial_grid(spec, table)
    )


@pytest.mark.parametrize("rate", [0, 50, -2])
@pytest.mark.parametrize(
    "keys",
    [{"bioavailability": 0}, {"lag": 0}, {"lag": "K", "bioavailability": 0}, {"flows": {"c": 0}}],
)
def test_literal_zero_gives_a_valid_program(keys, rate, tmp_path):
    spec = {
        "name": "zero",
        "compartments": {
            "depot": {"flows": {"c": "K"}, "duration": 2, **keys},
            "c": {"flows": {"out": "K * WT"}, "initial": 1},
        },
        "parameters": {"K": {"lower": 0}},
        "priors": {"K": "normal(0, 1)"},
        "observations": {"y": {"prediction": "c + depot", "error": "additive(1)"}},
    }
    stangen.render(spec, tmp_path, data=build_table(rate=rate))
    command = [find_toolchain().stanc, f"--o={tmp_path / 'zero.hpp'}", tmp_path / "zero.stan"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
