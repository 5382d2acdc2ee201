"""Expressions in the spec's own syntax."""

from stangen.model.tree import Call, Expr, Label, Number, Ref
from stangen.spec.expression import COMPARISONS, PRECEDENCE


def format_number_literal(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


def format_expression(expr: Expr) -> str:
    """Return text that parses back to the value of `expr`, with no redundant parentheses."""
    expr = _move_sign_inward(expr)
    match expr:
        case Number(value):
            return format_number_literal(value)
        case Label(text):
            return f"'{text}'" if '"' in text else f'"{text}"'
        case Ref(kind, name):
            return f"eta_{name}" if kind == "effect" else name
        case Call("if", (condition, then, otherwise)):
            branch, test = (_format_operand(e, PRECEDENCE["if"] + 1) for e in (then, condition))
            return f"{branch} if {test} else {format_expression(otherwise)}"
        case Call("neg", (inner,)):
            return f"-{_format_operand(inner, PRECEDENCE['neg'] + 1)}"
        case Call("not", (inner,)):
            return f"not {_format_operand(inner, PRECEDENCE['not'])}"
        case Call("^", (base, power)):
            level = PRECEDENCE["^"]
            return f"{_format_operand(base, level + 1)}^{_format_operand(power, level)}"
        case Call(operator, (left, right)) if operator in PRECEDENCE:
            level = PRECEDENCE[operator]
            first = _format_operand(left, level + (operator in COMPARISONS))
            return f"{first} {operator} {_format_operand(right, level + 1)}"
    inside = ", ".join(map(format_expression, expr.arguments))
    return f"[{inside}]" if expr.function == "list" else f"{expr.function}({inside})"


def _move_sign_inward(expr: Expr) -> Expr:
    """Rewrite -(a * b) as (-a) * b, which needs no parentheses."""
    match expr:
        case Call("neg", (Call("*" | "/" as operator, (left, right)),)):
            return Call(operator, (Call("neg", (left,)), right))
    return expr


def _format_operand(expr: Expr, level: int) -> str:
    """Format `expr`, in parentheses if its precedence is below `level`."""
    expr = _move_sign_inward(expr)
    is_negative = isinstance(expr, Number) and expr.value < 0
    operator = expr.function if isinstance(expr, Call) else "neg" if is_negative else ""
    text = format_expression(expr)
    return f"({text})" if PRECEDENCE.get(operator, level) < level else text
