"""Expressions whose names are resolved. Equal trees compare and hash equal."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Literal

type RefKind = Literal[
    "population",  # an estimated population value, omega_X or cor_X_Y
    "constant",  # a constant or a fixed parameter: Model.constants
    "column",  # a data column, TIME, DV, AMT, tad or last_dose
    "effect",  # a random effect, by its entry's name: "CL" for eta_CL
    "definition",  # an individual parameter or an equation: Model.definitions
    "state",  # the amount in a compartment
    "time",  # t
    "midpoint",  # t or a tad, halfway through the interval between two breakpoints
    "dose_time",  # when the tad of this name was last 0
]


@dataclass(frozen=True)
class Number:
    value: float


@dataclass(frozen=True)
class Label:
    """A string literal. It occurs only in == or != with a column."""

    text: str


@dataclass(frozen=True)
class Ref:
    kind: RefKind
    name: str


@dataclass(frozen=True)
class Call:
    """A function of the spec language by its name, or an operator.

    Operators: + - * / ^ < <= > >= == != and or (two arguments each), neg, not,
    if (condition, then, otherwise), and list (a vector argument of a distribution).
    min and max have two arguments.
    """

    function: str
    arguments: tuple["Expr", ...]


type Expr = Number | Label | Ref | Call

ZERO = Number(0.0)
ONE = Number(1.0)
TIME = Ref("time", "t")


def make_call(function: str, *arguments: Expr) -> Call:
    return Call(function, arguments)


def negate(value: Expr) -> Expr:
    match value:
        case Number(number):
            return Number(0.0 - number)
        case Call("neg", (inner,)):
            return inner
    return make_call("neg", value)


def add(left: Expr, right: Expr) -> Expr:
    match left, right:
        case Number(0), _:
            return right
        case _, Number(0):
            return left
        case _, Call("neg", (inner,)):
            return subtract(left, inner)
    return make_call("+", left, right)


def subtract(left: Expr, right: Expr) -> Expr:
    match left, right:
        case _, Number(0):
            return left
        case Number(0), _:
            return negate(right)
        case _, Call("neg", (inner,)):
            return add(left, inner)
        case Call("neg", (inner,)), _:
            return negate(add(inner, right))
    return make_call("-", left, right)


def multiply(left: Expr, right: Expr) -> Expr:
    match left, right:
        case (Number(0), _) | (_, Number(0)):
            return ZERO
        case (Number(1), other) | (other, Number(1)):
            return other
        case (Number(-1), other) | (other, Number(-1)):
            return negate(other)
        case (Call("neg", (inner,)), _):
            return negate(multiply(inner, right))
        case (_, Call("neg", (inner,))):
            return negate(multiply(left, inner))
        case (other, Call("/", (Number(1), divisor))) | (Call("/", (Number(1), divisor)), other):
            return divide(other, divisor)
    return make_call("*", left, right)


def divide(left: Expr, right: Expr) -> Expr:
    match left, right:
        case (Number(0), _) | (_, Number(1)):
            return left
        case Call("neg", (inner,)), _:
            return negate(divide(inner, right))
    return make_call("/", left, right)


def sum_terms(terms: Iterable[Expr]) -> Expr:
    """Add the terms. A long sum is split in halves, to bound the depth of its tree."""
    parts = [ZERO, *terms]
    if len(parts) > 100:
        half = len(parts) // 2
        return add(sum_terms(parts[1:half]), sum_terms(parts[half:]))
    return reduce(add, parts)


def multiply_factors(factors: Iterable[Expr]) -> Expr:
    return reduce(multiply, [ONE, *factors])


def iter_references(expr: Expr) -> Iterator[Ref]:
    """Yield the references in `expr` from left to right, without expanding definitions."""
    if isinstance(expr, Ref):
        yield expr
    elif isinstance(expr, Call):
        for argument in expr.arguments:
            yield from iter_references(argument)


def collect_references(exprs: Iterable[Expr], expand: Callable[[str], Expr]) -> dict[Ref, None]:
    """Return the references in `exprs` in preorder. `expand` looks up a definition by name."""
    visited: dict[Ref, None] = {}
    pending = [ref for expr in exprs for ref in iter_references(expr)][::-1]
    while pending:
        if (ref := pending.pop()) not in visited:
            visited[ref] = None
            if ref.kind == "definition":
                pending += [*iter_references(expand(ref.name))][::-1]
    return visited


def rewrite_tree(expr: Expr, replacement: Callable[[Expr], Expr | None]) -> Expr:
    """Replace the outermost subtrees for which `replacement` does not return None."""
    if (replaced := replacement(expr)) is not None:
        return replaced
    if isinstance(expr, Call):
        return make_call(expr.function, *(rewrite_tree(e, replacement) for e in expr.arguments))
    return expr
