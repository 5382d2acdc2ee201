"""Stan expressions that know their shape, so that Python arithmetic emits the right operator."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

from stangen.codegen.stan_ir.symbols import make_symbol, parse_size
from stangen.model.text import format_number_literal

TERNARY, EQUALITY, COMPARISON, SUM, PRODUCT, UNARY, POWER, ATOM = range(8)


@dataclass(frozen=True)
class StanExpression:
    text: str
    size: str | None = None  # the length of a vector or array; None for a scalar
    is_autodiff: bool = False  # Stan tracks its gradient
    is_int: bool = False
    precedence: int = ATOM
    literal_value: float | None = None  # the value of a literal
    lookup: "tuple[StanExpression, StanExpression] | None" = None  # (x, i), where this is x[i]
    negated: "StanExpression | None" = None  # x, where this is -x

    def __str__(self) -> str:
        return self.text

    def parenthesize(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"

    def __getitem__(self, index: "StanExpression") -> "StanExpression":
        """Index a vector or array. A scalar broadcasts, so it is returned unchanged."""
        if self.size is None:
            return self
        if self.lookup and ":" not in self.lookup[1].text:
            return self.lookup[0][self.lookup[1][index]]
        text = f"{self.parenthesize(ATOM)}[{index}]"
        return StanExpression(text, index.size, self.is_autodiff, self.is_int, lookup=(self, index))

    def __neg__(self) -> "StanExpression":
        if self.literal_value is not None:
            return build_literal(0.0 - self.literal_value)
        text = f"-{self.parenthesize(POWER)}"
        return self.negated or StanExpression(
            text, self.size, self.is_autodiff, self.is_int, UNARY, negated=self
        )

    def __add__(self, other: "Operand") -> "StanExpression":
        other = as_expression(other)
        if self.literal_value == 0 or other.literal_value == 0:
            return other if self.literal_value == 0 else self
        return self - other.negated if other.negated else build_binary(self, "+", other, SUM)

    def __sub__(self, other: "Operand") -> "StanExpression":
        other = as_expression(other)
        if self.literal_value == 0 or other.literal_value == 0:
            return -other if self.literal_value == 0 else self
        return self + other.negated if other.negated else build_binary(self, "-", other, SUM)

    def __mul__(self, other: "Operand") -> "StanExpression":
        other = as_expression(other)
        if self.literal_value == 0 or other.literal_value == 0:
            return ZERO
        if self.literal_value == 1 or other.literal_value == 1:
            return other if self.literal_value == 1 else self
        left, right = _broadcast_operands(self, other)
        return build_binary(left, ".*" if left.size and right.size else "*", right, PRODUCT)

    def __truediv__(self, other: "Operand") -> "StanExpression":
        other = as_expression(other)
        if self.literal_value == 0 or other.literal_value == 1:
            return self
        left, right = _broadcast_operands(self.as_real() if other.is_int else self, other)
        return build_binary(left, "./" if right.size else "/", right, PRODUCT)

    def __radd__(self, other: float) -> "StanExpression":
        return build_literal(other) + self

    def __rsub__(self, other: float) -> "StanExpression":
        return build_literal(other) - self

    def __rmul__(self, other: float) -> "StanExpression":
        return build_literal(other) * self

    def __rtruediv__(self, other: float) -> "StanExpression":
        return build_literal(other) / self

    def as_real(self) -> "StanExpression":
        """Promote an int to real, as Stan truncates integer division and lets integers overflow."""
        if not self.is_int:
            return self
        if self.literal_value is not None:
            return replace(self, text=f"{self.text}.0", is_int=False)
        return StanExpression(f"1.0 * {self.parenthesize(UNARY)}", precedence=PRODUCT)

    def as_vector(self, size: str) -> "StanExpression":
        return (
            self
            if self.size
            else StanExpression(f"rep_vector({self}, {parse_size(size)})", size, self.is_autodiff)
        )


type Operand = StanExpression | float


def build_literal(value: float) -> StanExpression:
    text = format_number_literal(value) if abs(value) < 1e9 else repr(float(value))
    is_int = text.lstrip("-").isdigit()
    return StanExpression(text, None, False, is_int, UNARY if value < 0 else ATOM, value)


ZERO, ONE = build_literal(0), build_literal(1)


def as_expression(value: Operand) -> StanExpression:
    return value if isinstance(value, StanExpression) else build_literal(value)


def build_index_array(name: str, size: str) -> StanExpression:
    return StanExpression(name, size, is_int=True)


def _broadcast_operands(
    left: StanExpression, right: StanExpression
) -> tuple[StanExpression, StanExpression]:
    """Broadcast an autodiff scalar against a data vector, so that Stan vectorizes the gradient."""
    if left.is_autodiff and right.size and not right.is_autodiff:
        return left.as_vector(right.size), right
    if right.is_autodiff and left.size and not left.is_autodiff:
        return left, right.as_vector(left.size)
    return left, right


def build_binary(
    left: StanExpression, operator: str, right: StanExpression, precedence: int
) -> StanExpression:
    left, right = _broadcast_operands(left, right)
    if left.is_int and right.is_int and operator in ("+", "-", "*"):
        left = left.as_real()
    # A comparison of comparisons reads as a chain, so it gets parentheses.
    required = (SUM, SUM) if precedence in (EQUALITY, COMPARISON) else (precedence, precedence + 1)
    return StanExpression(
        f"{left.parenthesize(required[0])} {operator} {right.parenthesize(required[1])}",
        left.size or right.size,
        left.is_autodiff or right.is_autodiff,
        precedence < SUM,
        precedence,
    )


def build_call(function: str, *arguments: Operand) -> StanExpression:
    """Call a Stan function whose result has the shape of its arguments."""
    operands = [as_expression(operand) for operand in arguments]
    size = next((operand.size for operand in operands if operand.size), None)
    text = f"{function}({', '.join(operand.text for operand in operands)})"
    return StanExpression(text, size, any(operand.is_autodiff for operand in operands))


def call_library(function: str, *arguments: Operand) -> StanExpression:
    """Call the function in templates/functions/`function`.j2, which the program then includes."""
    return build_call(make_symbol(function), *arguments)


def build_sum(terms: Iterable[StanExpression]) -> StanExpression:
    return reduce(StanExpression.__add__, terms, ZERO)


def build_product(factors: Iterable[StanExpression]) -> StanExpression:
    return reduce(StanExpression.__mul__, factors, ONE)


def build_bolus_response(rate: StanExpression, time: StanExpression) -> StanExpression:
    """Return exp(-rate * time), the amount that remains of a unit bolus."""
    return ONE if rate.literal_value == 0 else build_call("exp", -time * rate)


def build_infusion_response(rate: StanExpression, time: StanExpression) -> StanExpression:
    """Return the amount after a unit-rate infusion. Adding 1e-30 keeps it finite at rate 0."""
    if rate.literal_value == 0:
        return time
    return -build_call("expm1", -time * (rate + 1e-30)) / (rate + 1e-30)
