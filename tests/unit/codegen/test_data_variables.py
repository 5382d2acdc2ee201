"""Data variables have their declared types, sizes and bounds."""

from dataclasses import replace

import numpy as np
import pytest

from scripts.refresh_golden import SPECS, TORSTEN_SPECS
from stangen.codegen.program import generate_program
from stangen.codegen.stan_ir.symbols import parse_size
from stangen.commands.inputs import load_records
from stangen.dataset.reader import read_records
from stangen.dataset.sampling_form import to_sampling_form
from stangen.model.lowering.passes import lower_spec
from stangen.schedule.stan_types import COUNT, Index, Int, Matrix, Real, Vector
from stangen.spec.load import load_spec
from tests.unit.codegen.test_program_identity import ORAL_ONE, build_table


def assert_data_match_declarations(model, records):
    program = generate_program(model, records)
    rendered = program.rendered
    variables = rendered.run_variables + rendered.data_variables + rendered.linearisation_variables
    data = program.build_stan_data(records)
    assert len(data) == len(variables)
    resolve_symbols = rendered.context.symbols.resolve_symbols

    scalars = dict(data)
    scalars["program_checksum"] = rendered.program_id

    def evaluate_size(size):
        return eval(resolve_symbols(parse_size(str(size))), {}, scalars)

    for variable in variables:
        name, stan_type = resolve_symbols(variable.symbol), variable.type
        value = np.asarray(data[name])
        assert value.shape == tuple(map(evaluate_size, stan_type.shape)), name
        assert value.dtype.kind == "i" or not isinstance(stan_type, Int), name
        assert stan_type.lower is None or (value >= evaluate_size(stan_type.lower)).all(), name
        assert stan_type.upper is None or (value <= evaluate_size(stan_type.upper)).all(), name


@pytest.mark.parametrize(
    ("spec", "target"),
    [*((spec, "stan") for spec in SPECS), *((spec, "torsten") for spec in TORSTEN_SPECS)],
    ids=lambda value: getattr(value, "stem", value),
)
def test_library_data_lie_within_their_declared_bounds(spec, target):
    model = replace(lower_spec(load_spec(spec)), target=target, threading=False)
    assert_data_match_declarations(*to_sampling_form(model, load_records(model, None)))


@pytest.mark.parametrize("target", ["stan", "torsten"])
@pytest.mark.parametrize("lag", [0, "0.1 * KA"])
@pytest.mark.parametrize("items", [{"addl": 9}, {"rate": 50}, {"ss": 1}, {"ss": 2, "rate": 50}])
def test_dose_event_data_lie_within_their_declared_bounds(items, lag, target):
    spec = load_spec(ORAL_ONE, overrides=[f"compartments.depot.lag={lag}"] if lag else [])
    model = replace(lower_spec(spec), target=target)
    assert_data_match_declarations(model, read_records(model, build_table(**items)))


@pytest.mark.parametrize(
    ("stan_type", "declaration", "argument"),
    [
        (COUNT, "int<lower=0>", "int"),
        (Real("n"), "array[n] real", "array[] real"),
        (Index("k", "n + 1", upper="m"), "array[k, n + 1] int<lower=1, upper=m>", "array[,] int"),
        (Vector("n", lower=0), "vector<lower=0>[n]", "vector"),
        (Matrix(2, "n", 3), "array[2] matrix[n, 3]", "array[] matrix"),
    ],
)
def test_types_are_formatted_in_stan_syntax(stan_type, declaration, argument):
    assert stan_type.format_declaration(with_bounds=True) == declaration
    assert stan_type.format_argument() == argument
