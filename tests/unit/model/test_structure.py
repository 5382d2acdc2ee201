"""The solver that structural analysis selects for each compartment."""

import re

import pytest

from stangen.model.lowering.passes import lower_spec
from stangen.model.structure.analysis import analyze_structure
from stangen.spec.load import load_spec


def select_solvers(compartments, prediction, **extra_keys):
    rates = set(re.findall(r"\b[A-Z]\w*", str(compartments)))
    spec = {
        "name": "model",
        "compartments": compartments,
        "constants": dict.fromkeys(rates, 0.5),
        "observations": {"y": {"prediction": prediction, "error": "additive(1)"}},
    }
    structure = analyze_structure(lower_spec(load_spec(spec | extra_keys)))
    return (
        dict.fromkeys(structure.network.states, structure.linear_solver.name.lower())
        | {turnover.state: "quadrature" for turnover in structure.turnovers}
        | dict.fromkeys(structure.ode_states, "ode")
    )


ORAL = {"gut": {"flows": {"blood": "KA"}}, "blood": {"flows": {"out": "K"}}}
CLOSED = {"gut": "closed_form", "blood": "closed_form"}


def test_a_linear_system_typed_as_derivatives_gets_the_closed_form():
    typed = {
        "gut": {"derivative": "-gut * KA"},
        "blood": {"derivative": "KA * gut - Q * (blood / V - tissue / VP) - CL * blood / V"},
        "tissue": {"derivative": "(blood / V - tissue / VP) * Q"},
    }
    assert select_solvers(typed, "blood") == CLOSED | {"tissue": "closed_form"}


@pytest.mark.parametrize(
    ("derivative", "method"),
    [
        ("KE * (blood - response)", "closed_form"),
        ("KIN * (1 + SLOPE * blood) - KOUT * response", "closed_form"),
        ("KIN / (1 + blood) - KOUT * response", "quadrature"),
        ("KIN - KOUT * (1 + blood) * response", "quadrature"),
        ("KIN * blood * exp(-t)", "quadrature"),
        ("KIN * blood - KOUT * response^2", "ode"),
    ],
)
def test_a_response_gets_cheapest_exact_method_and_pk_stays_closed_form(derivative, method):
    solvers = select_solvers(ORAL | {"response": {"derivative": derivative}}, "response")
    assert solvers == CLOSED | {"response": method}


def test_a_cycle_has_no_closed_form():
    cycle = {a: {"flows": {b: f"K{a}"}} for a, b in ("ab", "bc", "ca")}
    assert set(select_solvers(cycle, "a").values()) == {"matrix_exponential"}


def test_a_compartment_that_nothing_reads_is_not_solved():
    assert (
        select_solvers(ORAL | {"unread": {"derivative": "blood^2 - unread^2"}}, "blood") == CLOSED
    )


def test_a_forced_solver_applies_to_a_fully_linear_model():
    assert select_solvers(ORAL, "blood", solver={"method": "rk45"}) == {
        "gut": "ode",
        "blood": "ode",
    }
