"""Any spec ends in a program that stanc accepts, or in an error with a source location.

FUZZ_SEEDS=1000:2000 runs other seeds.
"""

import os
import re
import subprocess
from functools import cache

import numpy as np
import pandas as pd
import pytest

from stangen.codegen.program import generate_program
from stangen.dataset.reader import read_records
from stangen.errors import DataError, SpecError
from stangen.model.lowering.passes import lower_spec
from stangen.resources import get_resource_directory
from stangen.runtime.cmdstan.toolchain import find_toolchain
from stangen.spec.load import load_spec
from stangen.spec.yaml_text import write_yaml
from tests.helpers.random_specs import RESERVED, generate_random_spec, mutate_text

SEEDS = range(*map(int, os.environ.get("FUZZ_SEEDS", "0:30").split(":")))
EXAMPLES = sorted(get_resource_directory("examples").glob("*.yaml"))
ITEMS = {"ID", "EVID", "MDV", "CMT", "RATE", "II", "ADDL", "SS", "DVID", "out", "disposition"}
DECAY = {
    "compartments": {"a": {"derivative": "-x"}},
    "parameters": {"K": {"lower": 0}},
    "equations": {"x": "K * a"},
    "observations": {"y": {"prediction": "a", "error": "additive(1)"}},
    "priors": {"K": "normal(0, 1)"},
}


@cache
def collect_program_identifiers():
    """Return the internal identifiers of generated programs."""
    code = "\n".join(
        generate_program(lower_spec(load_spec(path)), None).code for path in EXAMPLES[::4]
    )
    words = set(re.findall(r"\b[A-Za-z]\w*", re.sub(r'//.*|".*"', "", code)))
    reserved = r"(eta|omega|var|cor|cov)_.*|and|or|not|if|else"
    return sorted(word for word in words - ITEMS if not re.fullmatch(reserved, word))


def generate_spec(seed):
    return generate_random_spec(seed, RESERVED if seed % 3 == 0 else collect_program_identifiers())


def generate_records(model, seed):
    """Draw random event kinds, as a program contains only the code that its data need."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"ID": [1] * 4 + [2] * 4, "TIME": [0, 1, 5, 9] * 2, "DV": 1})
    table["AMT"], table["DVID"] = [10, 0, 0, 0] * 2, np.arange(8) % len(model.endpoints)
    table["RATE"] = 0  # required by a compartment whose duration is data
    for items in ({"RATE": 5}, {"II": 12, "ADDL": 2}, {"II": 12, "SS": 1}):
        if rng.random() < 0.25:
            table = table.assign(**{name: value * (table.AMT > 0) for name, value in items.items()})
    for name in model.locations:
        if name not in (*table, "tad", "last_dose"):
            table[name] = rng.choice([1, 2], 8) if rng.random() < 0.5 else table.ID
    return read_records(model, table, need_dv=False)


def render_and_parse(source, directory, seed=None):
    try:
        model = lower_spec(load_spec(source))
        try:
            records = None if seed is None else generate_records(model, seed)
        except DataError:
            records = None
        code = generate_program(model, records).code
    except SpecError as error:
        assert error.location.line >= 1
        assert error.location.column >= 1
        assert error.cause
        assert error.hint
        return "rejected"
    assert "target += 1;" not in re.sub(r'//.*|"[^"\n]*"', "", code)
    (program := directory / "model.stan").write_text(code, encoding="utf-8")
    command = [find_toolchain().stanc, f"--o={directory / 'model.hpp'}", program]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return "accepted"


def test_random_specs_with_colliding_names(tmp_path):
    outcomes = [
        render_and_parse(generate_spec(seed), tmp_path, seed if seed % 2 else None)
        for seed in SEEDS
    ]
    assert outcomes.count("accepted") > len(outcomes) / 2


def build_equation_chain(count, term, first):
    equations = {f"x{n + 1}": term.format(f"x{n}") for n in range(count)}
    return {"equations": equations | {"x0": first, "x": f"x{count}"}}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"equations": {"x": "exp(" * 98 + "a" + ")" * 98}}, "accepted"),
        (build_equation_chain(95, "{0} + a", "K * a"), "accepted"),
        (build_equation_chain(11, "{0} + K * {0}", "a"), "accepted"),
        ({"equations": {"x": "min(" * 20 + "K" + (", K" * 99 + ")") * 20}}, "rejected"),
        (
            {"covariates": {f"c{n}": {"factor": "WT", "affects": "K"} for n in range(1500)}},
            "rejected",
        ),
    ],
)
def test_specs_near_the_limits(tmp_path, keys, expected):
    assert render_and_parse(DECAY | keys, tmp_path) == expected


def test_a_name_that_is_a_c_macro_is_renamed():
    code = generate_program(lower_spec(load_spec(DECAY | {"constants": {"ETIME": 1}})), None).code
    assert re.search(r"real ETIME\w+;", code)


@pytest.mark.parametrize("origin", ["example", "random"])
def test_mutated_specs_are_accepted_or_rejected_with_location(tmp_path, origin):
    outcomes = []
    for seed in range(2 * SEEDS.start, 2 * SEEDS.stop):
        text = EXAMPLES[seed % len(EXAMPLES)].read_text(encoding="utf-8")
        text = mutate_text(text if origin == "example" else write_yaml(generate_spec(seed)), seed)
        (path := tmp_path / "spec.yaml").write_text(text, encoding="utf-8")
        outcomes.append(render_and_parse(path, tmp_path))
    assert set(outcomes) == {"accepted", "rejected"}
