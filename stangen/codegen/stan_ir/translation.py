"""Translate a spec's expression tree to a Stan expression."""

from collections.abc import Callable

from stangen.codegen.stan_ir import expression as ir
from stangen.codegen.stan_ir.expression import (
    StanExpression,
    build_binary,
    build_call,
    build_literal,
)
from stangen.model.tree import Call, Expr, Label, Number, Ref

LOG_FLOOR = 1e-250  # a smaller one overflows the gradient
NAMED_POWERS = {2.0: "square", 0.5: "sqrt", -1.0: "inv"}
COMPARISON_OPERATORS = {
    **dict.fromkeys(("==", "!="), ir.EQUALITY),
    **dict.fromkeys(("<", "<=", ">", ">="), ir.COMPARISON),
}
BOOLEAN_FUNCTIONS = (*COMPARISON_OPERATORS, "and", "or", "not")
_ARITHMETIC_OPERATORS: dict[str, Callable[..., StanExpression]] = {
    "+": StanExpression.__add__,
    "-": StanExpression.__sub__,
    "*": StanExpression.__mul__,
    "/": StanExpression.__truediv__,
    "neg": StanExpression.__neg__,
}


def translate_expression(
    expr: Expr, override: Callable[[Expr], StanExpression | None]
) -> StanExpression:
    """Translate `expr`. `override` must handle every reference, and may handle any subtree."""
    if (result := override(expr)) is not None:
        return result
    if isinstance(expr, Number):
        return build_literal(expr.value)
    assert not isinstance(expr, Ref | Label)
    return translate_call(
        expr, [translate_expression(argument, override) for argument in expr.arguments]
    )


def translate_call(expr: Call, values: list[StanExpression]) -> StanExpression:
    """Apply `expr.function` to `values`. Comparisons and conditionals take scalars only."""
    is_autodiff = any(value.is_autodiff for value in values)
    match expr.function, values:
        case name, _ if name in _ARITHMETIC_OPERATORS:
            return _ARITHMETIC_OPERATORS[name](*values)
        case "^", [base, exponent]:
            return _build_power(base, exponent)
        case name, [left, right] if name in COMPARISON_OPERATORS:
            return build_binary(left, name, right, COMPARISON_OPERATORS[name])
        # stanli does not load && or || on parameters outside a condition.
        case "and", [left, right]:
            return _build_ternary(left, _as_boolean(right), ir.ZERO)
        case "or", [left, right]:
            return _build_ternary(left, ir.ONE, _as_boolean(right))
        case "not", [inner]:
            return build_binary(inner, "==", ir.ZERO, ir.EQUALITY)
        case "if", [condition, then, otherwise]:
            return _build_ternary(condition, then, otherwise)
        case "hill_curve", [level, half, exponent]:
            if exponent.literal_value == 1:
                return level / (half + level)
            log_level = build_call("log", build_call("abs", level) + LOG_FLOOR)
            return build_call("inv_logit", exponent * (log_level - build_call("log", half)))
        case "list", _:
            return StanExpression(
                f"[{', '.join(map(str, values))}]'", str(len(values)), is_autodiff
            )
        case (("min" | "max") as name, _):
            return build_call(f"f{name}", *values)
        case "abs", [inner]:
            return build_call("abs", inner.as_real())
    return build_call(expr.function, *values)


def _build_ternary(
    condition: StanExpression, then: StanExpression, otherwise: StanExpression
) -> StanExpression:
    parts = _as_boolean(condition), then, otherwise
    text = "{} ? {} : {}".format(*(part.parenthesize(ir.EQUALITY) for part in parts))
    is_autodiff = any(part.is_autodiff for part in parts)
    return StanExpression(text, None, is_autodiff, then.is_int and otherwise.is_int, ir.TERNARY)


def _as_boolean(value: StanExpression) -> StanExpression:
    return value if value.is_int else build_binary(value, "!=", ir.ZERO, ir.EQUALITY)


def _build_power(base: StanExpression, exponent: StanExpression) -> StanExpression:
    if exponent.literal_value in NAMED_POWERS:
        return build_call(NAMED_POWERS[exponent.literal_value], base)
    return build_call("pow", base, exponent)
