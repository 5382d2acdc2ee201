"""Conditions and functions of the spec language at each level, against Python's own evaluation."""

import math

import numpy as np
import pandas as pd
import pytest

from tests.helpers.predictions import assert_gradient_matches_differences, predict_typical_values

INITS = {"A": 1.5, "B": 0.7}
# Each expression is also Python, which evaluates only the branch that is taken.
EXPRESSIONS = [
    *(f"x * (x {operator} 0) + (x {operator} B)" for operator in ("<", "<=", ">", ">=")),
    "B * (x == 0) + A * (x != 0)",
    "B * (x > 0 and x < 2) + (x < 0 or x > 2) + 4 * (not x > 1)",
    "B if x else A",
    "log(x) if x > 0 else 0",
    "sqrt(x) if x > 0 else sqrt(-x) if x < 0 else B",
    "B / x if x != 0 else B",
    "x ** B if x > 0 else lgamma(1 - x)",
    "exp(-900 * x) if x >= 0 else B",
    "B if x > 0 and log(x) > 0.1 else A",
    "B if x <= 0 or 1 / sqrt(x) > 1 else A",
    "log(x) if A > 1 and x > 0 and not B > 1 else sin(x)",
    "min(x, B) + max(x, 0.1) + cos(x) + log10(1 + x * x)",
]
FUNCTIONS = vars(math) | {"min": min, "max": max}
OFFSETS = [-2, -0.3, 0, 0.2, 1, 3]


def build_spec(equations, prediction, **sections):
    return {
        "parameters": {name: {"lower": 0, "init": value} for name, value in INITS.items()},
        "priors": dict.fromkeys(INITS, "normal(0, 10)"),
        "equations": equations,
        "observations": {"y": {"prediction": prediction, "error": "additive(1)"}},
        **sections,
    }


def build_table(offsets=OFFSETS):
    return pd.DataFrame({"ID": range(len(offsets)), "TIME": 1, "DV": 1, "X": offsets})


def evaluate_in_python(expression, offset):
    return eval(expression, FUNCTIONS | INITS | {"x": INITS["A"] * offset})


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression_on_rows_matches_python(expression):
    spec = build_spec({"x": "A * X"}, f"B * 0.5 + ({expression})".replace("**", "^"))
    expected = [0.35 + evaluate_in_python(expression, offset) for offset in OFFSETS]
    np.testing.assert_allclose(predict_typical_values(spec, build_table()), expected, rtol=1e-13)
    assert_gradient_matches_differences(spec, build_table())


@pytest.mark.parametrize("offset", [-2, 3])
@pytest.mark.parametrize("expression", EXPRESSIONS[5:])
def test_expression_of_population_values_matches_python(expression, offset):
    spec = build_spec({"x": f"A * {offset}"}, f"B * X + ({expression})".replace("**", "^"))
    expected = 0.7 * np.array(OFFSETS) + evaluate_in_python(expression, offset)
    np.testing.assert_allclose(predict_typical_values(spec, build_table()), expected, rtol=1e-13)
    assert_gradient_matches_differences(spec, build_table())


@pytest.mark.parametrize("method", ["auto", "rk45"])
@pytest.mark.parametrize("expression", EXPRESSIONS[5:])
def test_expression_in_a_derivative_matches_python(expression, method):
    derivative = f"({expression}) - B * response * (1 + sin(t) ** 2 + cos(t) ** 2) / 2"
    compartments = {"response": {"initial": 0, "derivative": derivative.replace("**", "^")}}
    solver = {"method": method} | ({"rel_tol": 1e-11, "abs_tol": 1e-12} if method != "auto" else {})
    spec = build_spec({"x": "A * X"}, "response", compartments=compartments, solver=solver)
    table = pd.concat([build_table().assign(TIME=0), build_table()]).sort_values(["ID", "TIME"])
    table = table.reset_index(drop=True)
    production = np.array([evaluate_in_python(expression, offset) for offset in OFFSETS])
    expected = production * -np.expm1(-0.7) / 0.7
    np.testing.assert_allclose(predict_typical_values(spec, table)[1::2], expected, atol=1e-6)
    assert_gradient_matches_differences(spec, table)


def test_equation_is_not_evaluated_outside_its_domain_for_an_unselected_branch():
    spec = build_spec({"x": "A * X", "root": "sqrt(x)"}, "B * root if x > 0 else B")
    expected = [0.7 * math.sqrt(1.5 * offset) if offset > 0 else 0.7 for offset in OFFSETS]
    np.testing.assert_allclose(predict_typical_values(spec, build_table()), expected, rtol=1e-13)
    assert_gradient_matches_differences(spec, build_table())


@pytest.mark.parametrize(("operator", "expected"), [("<", [1, 1, 0]), (">=", [0, 0, 1])])
def test_comparison_accepts_an_infinite_operand(operator, expected):
    spec = build_spec({"x": "A * X"}, f"B * (log(x) {operator} 1)")
    predicted = predict_typical_values(spec, build_table([0, 1, 3]))
    np.testing.assert_allclose(predicted, 0.7 * np.array(expected))
