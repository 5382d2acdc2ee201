"""Symbolic derivatives of expressions with respect to the amounts in compartments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from stangen.model.model import Model
from stangen.model.structure.linear import find_referenced_states
from stangen.model.structure.signs import is_positive
from stangen.model.tree import (
    ONE,
    ZERO,
    Call,
    Expr,
    Number,
    Ref,
    add,
    divide,
    make_call,
    multiply,
    negate,
    subtract,
    sum_terms,
)
from stangen.spec.expression import COMPARISONS

# Keeps the slope of a root or a Hill curve finite in an empty compartment, and its gradient too.
_FLOOR = Number(1e-30)
_SHARED_FUNCTIONS = ("+", "-", "*", "/", "^", "exp", "log", "sqrt", "hill_curve")


@dataclass(eq=False)
class Jacobian:
    """The partial derivatives of the rates of change of `states`.

    Attributes:
        entries: By (row, column), without those that are always 0.
        labels: Names for the subtrees that are the derivative of an equation, or that repeat.
    """

    model: Model
    states: Sequence[str]
    entries: dict[tuple[str, str], Expr] = field(default_factory=dict)
    labels: dict[Expr, str] = field(default_factory=dict)
    _by_definition: dict[tuple[str, str], Expr] = field(default_factory=dict)

    def __post_init__(self) -> None:
        derivatives = {c.name: c.derivative for c in self.model.compartments}
        for row in self.states:
            for column in self.states:
                if (entry := self.differentiate(derivatives[row], column)) != ZERO:
                    self.entries[row, column] = entry
        visited: set[Expr] = set()
        pending = [*self.entries.values(), *(derivatives[state] for state in self.states)]
        while pending:
            match expr := pending.pop():
                case Call(function, _) if expr in visited and function in _SHARED_FUNCTIONS:
                    self.labels.setdefault(expr, "term")
                case Call(_, arguments) if expr not in visited:
                    pending += arguments
                case Ref("definition", name) if expr not in visited:
                    pending.append(self.model.definitions[name].expr)
            visited.add(expr)

    def differentiate(self, expr: Expr, state: str) -> Expr:
        match expr:
            case Ref("state", name):
                return ONE if name == state else ZERO
            case Ref("definition", name) if state in find_referenced_states(self.model, expr):
                if (name, state) not in self._by_definition:
                    body = self.model.definitions[name].expr
                    slope = (
                        self._differentiate_call(body, expr, state)
                        if isinstance(body, Call)
                        else self.differentiate(body, state)
                    )
                    self._by_definition[name, state] = slope
                    self.labels.setdefault(slope, f"d{name}_d{state}")
                return self._by_definition[name, state]
            case Call():
                return self._differentiate_call(expr, expr, state)
        return ZERO

    def _differentiate_call(self, call: Call, value: Expr, state: str) -> Expr:
        """`value` is `call`, or the equation that holds it, which is then not computed again."""
        if call.function in (*COMPARISONS, "and", "or", "not"):
            return ZERO
        arguments = call.arguments
        slopes = [self.differentiate(argument, state) for argument in arguments]
        if all(slope == ZERO for slope in slopes):
            return ZERO
        match call.function:
            case "+":
                return add(*slopes)
            case "-":
                return subtract(*slopes)
            case "neg":
                return negate(*slopes)
            case "/":
                return divide(subtract(slopes[0], multiply(value, slopes[1])), arguments[1])
            case "if":
                return _select_branch(arguments[0], *slopes[1:])
            case "min" | "max":
                operator = "<=" if call.function == "min" else ">="
                return _select_branch(make_call(operator, *arguments), *slopes)
            case "abs":
                return _select_branch(make_call("<", *arguments, ZERO), negate(*slopes), *slopes)
        return sum_terms(map(multiply, self._list_partials(call, value), slopes))

    def _list_partials(self, call: Call, value: Expr) -> list[Expr]:
        """Return the derivative of `call` with respect to each of its arguments."""
        first = call.arguments[0]
        floored = first if is_positive(self.model, first) else add(first, _FLOOR)
        match call.function, call.arguments[1:]:
            case "*", (second,):
                return [second, first]
            case "^", (Number(2),):
                return [multiply(Number(2), first), ZERO]
            case "^", (exponent,):
                lowered = (
                    Number(exponent.value - 1)
                    if isinstance(exponent, Number)
                    else subtract(exponent, ONE)
                )
                by_base = multiply(exponent, make_call("^", floored, lowered))
                return [by_base, multiply(value, make_call("log", floored))]
            case "hill_curve", (half, exponent):
                level = add(make_call("abs", first), _FLOOR)
                response = make_call("hill_curve", level, half, exponent)
                spread = multiply(response, subtract(ONE, response))
                return [
                    divide(multiply(exponent, spread), level),
                    negate(divide(multiply(exponent, spread), half)),
                    multiply(spread, make_call("log", divide(level, half))),
                ]
        density = make_call("exp", multiply(Number(-0.5), make_call("^", first, Number(2))))
        partials = {
            "exp": value,
            "log": divide(ONE, first),
            "log10": divide(Number(1 / math.log(10)), first),
            "sqrt": divide(Number(0.5), add(value, _FLOOR)),
            "floor": ZERO,
            "sin": make_call("cos", first),
            "cos": negate(make_call("sin", first)),
            "logit": divide(ONE, multiply(first, subtract(ONE, first))),
            "inv_logit": multiply(value, subtract(ONE, value)),
            "lgamma": make_call("digamma", first),
            "Phi": divide(density, Number(math.sqrt(2 * math.pi))),
        }
        return [partials[call.function]]


def _select_branch(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return then if then == otherwise else make_call("if", condition, then, otherwise)
