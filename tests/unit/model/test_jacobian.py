"""Symbolic derivatives against finite differences, and the proof of non-negative amounts."""

import numpy as np
import pytest

from stangen.model.evaluate import FUNCTIONS, evaluate_expression
from stangen.model.lowering.passes import lower_spec
from stangen.model.structure.jacobian import Jacobian
from stangen.model.structure.signs import find_nonnegative_states
from stangen.model.tree import Ref
from stangen.spec.load import load_spec

UNARY_FUNCTIONS = [name for name, (count, _) in FUNCTIONS.items() if count == 1]


def build_model(x_derivative, y_derivative="x * y", y_initial=1):
    spec = {
        "compartments": {
            "x": {"derivative": x_derivative},
            "y": {"derivative": y_derivative, "initial": y_initial},
        },
        "equations": {"ratio": "K * x / (x + y^2)"},
        "parameters": {"K": {"lower": 0}},
        "observations": {"z": {"prediction": "ratio", "error": "additive(1)"}},
        "priors": {"K": "normal(0, 1)"},
    }
    return lower_spec(load_spec(spec))


@pytest.mark.parametrize(
    "derivative",
    [
        *(f"{name}(x * y)" for name in UNARY_FUNCTIONS if name not in ("lgamma", "floor")),
        "x * y * floor(7 * x + y)",
        "abs(x - y)",
        "min(x, 2 * y) - max(x^3, y / 2)",
        "x^y + K^x + y^K",
        "hill_curve(x, y, 1 + ratio)",
        "-ratio * x if x > y else y / ratio",
    ],
)
def test_jacobian_matches_finite_differences(derivative):
    model = build_model(derivative)
    point = {"x": np.array([0.2, 0.9, 0.6]), "y": np.array([0.7, 0.3, 0.5])}

    def evaluate(expr, state, shift):
        values = {Ref("state", name): v + shift * (name == state) for name, v in point.items()}
        return evaluate_expression(model, expr, values | {Ref("population", "K"): 0.8})

    slope = model.compartments[0].derivative
    for state in point:
        expected = (evaluate(slope, state, 1e-6) - evaluate(slope, state, -1e-6)) / 2e-6
        entry = Jacobian(model, list(point)).entries["x", state]
        np.testing.assert_allclose(evaluate(entry, state, 0), expected, rtol=1e-6, atol=1e-8)


def test_jacobian_omits_the_entries_that_are_always_zero():
    assert Jacobian(build_model("-K * x^2"), "xy").entries.keys() == {
        ("x", "x"),
        ("y", "x"),
        ("y", "y"),
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("-K * (x * y - 2 * y)", "K * (x - y) - hill_curve(y, 1, 2)"), {"x", "y"}),
        (("y - K", "-y * ratio"), {"y"}),
        (("y - x", "-y", -1), set()),
        (("-x^-1", "1 - x"), set()),
        (("sin(y) * x", "cos(x)"), {"x"}),
    ],
)
def test_only_amounts_that_cannot_fall_below_zero_are_nonnegative(arguments, expected):
    assert find_nonnegative_states(build_model(*arguments)) == expected
