"""A distribution as it is written for a prior or an endpoint."""

import math
from collections.abc import Mapping, Sequence

from stangen.model.distributions import ARGUMENT_RANGES, FAMILIES, ArgumentKind
from stangen.model.lowering.symbol_table import COLUMNS, POPULATION, ExpressionContext, SymbolTable
from stangen.model.model import Distribution
from stangen.model.tree import Expr, make_call
from stangen.spec.document import Node, suggest_name
from stangen.spec.expression import SyntaxNode, parse_expression

_DISTRIBUTION_HINTS = {
    "half_normal": "Write `normal`, and give the parameter `lower: 0`.",
    "half_cauchy": "Write `cauchy`, and give the parameter `lower: 0`.",
    "laplace": "Stan calls it `double_exponential`.",
    "t": "Stan calls it `student_t`.",
    "wiener": "Stan cannot draw from it, so write its density as a `log_likelihood`.",
}


def parse_call(node: Node, description: str, signatures: Mapping[str, Sequence[str]]) -> SyntaxNode:
    """Parse a call to one of `signatures`, and check its argument count."""
    syntax = parse_expression(node)
    name = syntax.text

    def format_signature(known: str) -> str:
        return f"`{known}({', '.join(signatures[known])})`"

    if syntax.kind not in ("call", "name"):
        hint = f"Write one such as {format_signature(next(iter(signatures)))}."
        raise node.make_error(f"expected {description}", hint)
    if name not in signatures:
        hint = _DISTRIBUTION_HINTS.get(name, "") if "normal" in signatures else ""
        hint = hint or suggest_name(name, signatures)
        raise node.make_error(f"`{name}` is not {description}", hint, syntax.offset)
    if len(syntax.arguments) != (count := len(signatures[name])):
        cause = f"`{name}` takes {count} argument{'s' * (count != 1)}, not {len(syntax.arguments)}"
        raise node.make_error(cause, f"Write {format_signature(name)}.", syntax.offset)
    return syntax


def lower_distribution(
    symbols: SymbolTable, node: Node, context: ExpressionContext
) -> Distribution:
    is_prior = context is POPULATION
    families = {n: f for n, f in FAMILIES.items() if not (is_prior and f.is_discrete)}
    signatures = {name: family.arguments for name, family in families.items()}
    syntax = parse_call(node, f"a {'continuous ' * is_prior}Stan distribution", signatures)
    family = FAMILIES[syntax.text]

    def lower_argument(operand: SyntaxNode, name: str, kind: ArgumentKind) -> Expr:
        label = f"`{name}` of `{syntax.text}`"
        if kind == "vector":
            if operand.kind != "list" or not operand.arguments:
                hint = "Write a list: `[a, b]`."
                raise node.make_error(f"{label} is a vector", hint, operand.offset)
            items = (symbols.lower_expression(node, context, item) for item in operand.arguments)
            return make_call("list", *items)
        expr = symbols.lower_expression(node, COLUMNS if kind == "int" else context, operand)
        if (value := symbols.fold_constant(expr)) is None:
            return expr
        low, high = ARGUMENT_RANGES.get(kind, (-math.inf, math.inf))
        if not low < value < high or (kind == "int" and not value.is_integer()):
            ranges = {"positive": "positive", "probability": "between 0 and 1", "int": "an integer"}
            hint = f"It must be {ranges.get(kind, 'finite')}."
            raise node.make_error(f"{label} is {value:g}", hint, operand.offset)
        return expr

    arguments = tuple(map(lower_argument, syntax.arguments, family.arguments, family.kinds))
    if syntax.text == "binomial_logit":  # Stan has no _rng or _lcdf for it
        return Distribution("binomial", (arguments[0], make_call("inv_logit", arguments[1])))
    return Distribution(syntax.text, arguments)
