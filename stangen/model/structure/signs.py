"""Static sign analysis, which decides the non-negativity checks needed at run time."""

from collections.abc import Collection, Iterator
from functools import cache

from stangen.model.dose_history import parse_dose_history
from stangen.model.model import Model
from stangen.model.tree import ZERO, Call, Expr, Number, Ref, negate
from stangen.spec.expression import COMPARISONS

_NEVER_NEGATIVE = ("exp", "sqrt", "abs", "inv_logit", "Phi", "hill_curve", "not", "and", "or")


def find_unproven_sign_factor(model: Model, expr: Expr) -> Expr | None:
    """Return the smallest factor with the sign of `expr`; None if it is provably non-negative."""
    lower = {parameter.name: parameter.lower for parameter in model.parameters}
    cache: dict[str, Expr | None] = {}

    def find_factor(part: Expr) -> Expr | None:
        match part:
            case Number(value) if value >= 0:
                return None
            case Ref("constant", name) if model.constants[name] >= 0:
                return None
            case Ref("population", name) if (bound := lower.get(name)) is not None and bound >= 0:
                return None
            case Ref("column", name) if name in {*model.positive_columns, "AMT"}:
                return None
            case Ref() if parse_dose_history(part)[0] and part.kind != "dose_time":
                return None
            case Ref("state", _):
                return None
            case Ref("definition", name):
                if name not in cache:
                    inner = model.definitions[name].expr
                    cache[name] = part if (factor := find_factor(inner)) == inner else factor
                return cache[name]
            case Call(function, _) if function in (*_NEVER_NEGATIVE, *COMPARISONS):
                return None
            case Call("^", (base, exponent)) if exponent == Number(2) or find_factor(base) is None:
                return None
            case Call("*" | "/", (left, right)):
                first, second = find_factor(left), find_factor(right)
                if first and second:
                    return part
                # Where the other factor is 0, as in (t > T) * (t - T), any sign will do.
                factor, other = (first, right) if first else (second, left)
                return part if factor and can_be_zero(model, other) else factor
            case Call("+" | "min", arguments) | Call("if", (_, *arguments)):
                return part if any(map(find_factor, arguments)) else None
            case Call("max", arguments):
                return part if all(map(find_factor, arguments)) else None
        return part

    return find_factor(expr)


def is_positive(model: Model, expr: Expr) -> bool:
    return find_unproven_sign_factor(model, expr) is None and not can_be_zero(model, expr)


def can_be_zero(model: Model, expr: Expr) -> bool:
    """Whether an expression that is never negative may be exactly 0."""
    match expr:
        case Number(value):
            return value == 0
        case Ref("constant", name):
            return model.constants[name] == 0
        case Ref("column", name):
            return name not in model.positive_columns
        case Ref("population", _) | Call("exp" | "inv_logit" | "Phi", _):
            return False
        case Ref("definition", name):
            return can_be_zero(model, model.definitions[name].expr)
        case Call("+", arguments):
            return all(can_be_zero(model, argument) for argument in arguments)
        case Call("*", arguments):
            return any(can_be_zero(model, argument) for argument in arguments)
        case Call("/" | "^", (first, _)):
            return can_be_zero(model, first)
    return True


def split_terms(model: Model, expr: Expr) -> Iterator[Expr]:
    """Yield the signed terms of a sum, expanding definitions."""
    match expr:
        case Ref("definition", name):
            yield from split_terms(model, model.definitions[name].expr)
        case Call("+" | "-" as operator, (left, right)):
            yield from split_terms(model, left)
            yield from split_terms(model, right if operator == "+" else negate(right))
        case Call("neg", (inner,)):
            yield from map(negate, split_terms(model, inner))
        case _:
            yield expr


def is_zero_when_empty(model: Model, expr: Expr, empty: Collection[str]) -> bool:
    """Whether the expression is provably 0 while these compartments are empty."""
    match expr:
        case Ref("state", name):
            return name in empty
        case Ref("definition", name):
            return is_zero_when_empty(model, model.definitions[name].expr, empty)
        case Call("+" | "-" | "neg", terms):
            return all(is_zero_when_empty(model, term, empty) for term in terms)
        case Call("*", factors):
            return any(is_zero_when_empty(model, factor, empty) for factor in factors)
        case Call("/", (numerator, _)):
            return is_zero_when_empty(model, numerator, empty)
    return expr == ZERO


def stays_nonnegative(model: Model, states: Collection[str]) -> bool:
    return find_nonnegative_states(model).issuperset(states)


def find_nonnegative_states(model: Model) -> set[str]:
    """The compartments that provably start at 0 or above, and lose nothing once empty."""
    states = {c.name for c in model.compartments}
    while True:
        proven = {
            c.name
            for c in model.compartments
            if c.name in states
            and -1 not in _find_signs(model, c.initial, c.name, states)
            and -1 not in _find_signs(model, c.derivative, c.name, states)
        }
        if proven == states:
            return states
        states = proven


def _find_signs(model: Model, expr: Expr, empty: str, nonnegative: Collection[str]) -> set[int]:
    """Return which of -1 and 1 `expr` can have as its sign while the state `empty` is 0."""
    checked = [constraint.expr for constraint in model.ranges if constraint.lower >= 0]

    @cache
    def find_signs(part: Expr) -> frozenset[int]:
        signs = frozenset(derive_signs(part))
        return signs - {-1} if -1 in signs and part in checked else signs

    def derive_signs(part: Expr) -> Collection[int]:
        match part:
            case Number(0):
                return ()
            case Ref("state", name):
                return () if name == empty else (1,) if name in nonnegative else (-1, 1)
            case Ref("definition", name):
                return find_signs(model.definitions[name].expr)
            case Call("neg", (inner,)):
                return [-sign for sign in find_signs(inner)]
            case Call("-", (left, right)):
                return find_signs(left) | find_signs(Call("neg", (right,)))
            case Call("*", (left, right)):
                return [a * b for a in find_signs(left) for b in find_signs(right)]
            case Call("/", (left, right)):
                return [a * b for a in find_signs(left) for b in find_signs(right) or (-1, 1)]
            case Call("+" | "min", (left, right)) | Call("if", (_, left, right)):
                return find_signs(left) | find_signs(right)
            case Call("max", (left, right)):
                first, second = find_signs(left), find_signs(right)
                return (first | second) - {-1} | (first & second)
            case Call("^", (base, exponent)):
                if not find_signs(base) and is_positive(model, exponent):
                    return ()
                return (1,) if exponent == Number(2) or -1 not in find_signs(base) else (-1, 1)
            case Call("hill_curve" | "sqrt" | "abs", (first, *_)) if not find_signs(first):
                return ()
        return (-1, 1) if find_unproven_sign_factor(model, part) else (1,)

    return set(find_signs(expr))
