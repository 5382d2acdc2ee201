"""Simulate DV for all rows of an endpoint at once, with NaN where a row lacks a column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stangen.codegen.stan_ir.expression import (
    ZERO,
    Operand,
    StanExpression,
    as_expression,
    build_call,
    build_literal,
    build_sum,
    call_library,
)
from stangen.codegen.stan_ir.statements import RowLoop, StatementList
from stangen.codegen.stan_ir.symbols import make_symbol
from stangen.codegen.stan_ir.translation import translate_call
from stangen.model.distributions import FAMILIES
from stangen.model.tree import Call

type Argument = StanExpression | list[StanExpression]  # a list is a vector within each row
ROW_INDEX = StanExpression("n", is_int=True)
# Families that stanli cannot draw from, in terms of those that it can. The first argument is
# `draw(family, *arguments)`, and the others are the family's.
_DERIVED_DRAWS: dict[str, Callable[..., StanExpression]] = {
    "std_normal": lambda draw: draw("normal", 0, 1),
    "skew_normal": lambda draw, xi, omega, alpha: (
        xi
        + omega
        * (alpha * build_call("abs", draw("normal", 0, 1)) + draw("normal", 0, 1))
        / build_call("sqrt", 1 + alpha * alpha)
    ),
    "exp_mod_normal": lambda draw, mu, sigma, rate: (
        draw("normal", mu, sigma) + draw("exponential", rate)
    ),
    "skew_double_exponential": lambda draw, mu, sigma, tau: (
        mu + 0.5 * sigma * (draw("exponential", tau) - draw("exponential", 1 - tau))
    ),
    "inv_chi_square": lambda draw, nu: 1 / draw("chi_square", nu),
    "scaled_inv_chi_square": lambda draw, nu, sigma: nu * sigma * sigma / draw("chi_square", nu),
    "frechet": lambda draw, alpha, sigma: sigma / draw("weibull", alpha, 1),
    "rayleigh": lambda draw, sigma: sigma * build_call("sqrt", draw("chi_square", 2)),
    "loglogistic": lambda draw, alpha, beta: (
        alpha * build_call("exp", draw("logistic", 0, 1) / beta)
    ),
    "pareto": lambda draw, y_min, alpha: y_min * build_call("exp", draw("exponential", alpha)),
    "pareto_type_2": lambda draw, mu, scale, alpha: (
        mu + scale * build_call("expm1", draw("exponential", alpha))
    ),
    "beta_proportion": lambda draw, mu, kappa: draw("beta", mu * kappa, (1 - mu) * kappa),
    "neg_binomial": lambda draw, alpha, beta: draw("neg_binomial_2", alpha / beta, alpha),
    "discrete_range": lambda draw, lower, upper: build_call(
        "floor", draw("uniform", build_call("to_vector", lower), build_call("to_vector", upper) + 1)
    ),
}
_LATENT_FAMILIES = {"ordered_logistic": "logistic", "ordered_probit": "normal"}


def index_argument(argument: Argument, index: StanExpression) -> StanExpression:
    if isinstance(argument, list):
        return translate_call(Call("list", ()), [element[index] for element in argument])
    return argument[index]


def is_scalar_only(family: str) -> bool:
    """Whether Stan's functions for `family` take one row at a time."""
    return family == "hypergeometric" or "vector" in FAMILIES[family].kinds


@dataclass(frozen=True)
class ReplicateEmitter:
    """Emits a vector of `size` draws. `block` receives the statements that it needs."""

    size: str
    create_symbol: Callable[[str], str]
    block: StatementList = field(default_factory=StatementList)

    def emit_draws(
        self, family: str, arguments: Sequence[Argument], inputs: Sequence[StanExpression]
    ) -> StanExpression:
        """Draw from `family`. A row's draw is NaN if any vector of `inputs` is NaN there."""
        match family, arguments:
            case "normal", [StanExpression() as mean, StanExpression() as sd]:
                # Arithmetic propagates NaN, so only the other inputs need a mask.
                draws = mean + sd * self._draw_standard("normal")
                return draws + self._declare_missing([x for x in inputs if x not in (mean, sd)])
        missing = self._declare_missing(inputs)
        match arguments:
            case [StanExpression() as location, list(cutpoints)] if family in _LATENT_FAMILIES:
                noise = self._draw_standard(_LATENT_FAMILIES[family])
                latent = self.block.declare(self.create_symbol("latent"), location + noise)
                exceeded = (call_library("is_positive", latent - point) for point in cutpoints)
                return (1 + build_sum(exceeded)).as_vector(self.size) + missing
        filled = self._fill_arguments(family, arguments, missing)
        if not is_scalar_only(family):
            vectors = [argument for argument in filled if isinstance(argument, StanExpression)]
            if family in _DERIVED_DRAWS:
                return _DERIVED_DRAWS[family](self._draw_vector, *vectors) + missing
            return self._draw_vector(family, *vectors) + missing
        draw = build_call(f"{family}_rng", *(index_argument(x, ROW_INDEX) for x in filled))
        name = self.create_symbol("draw")
        self.block.add(RowLoop(name, self.size, draw))
        return StanExpression(name, self.size) + missing

    def _declare_missing(self, inputs: Sequence[StanExpression]) -> StanExpression:
        if not inputs:
            return ZERO
        total = build_sum(inputs)
        mask = StanExpression(f"0 * ({total})" if inputs[1:] else f"0 * {total}", self.size)
        return self.block.declare(self.create_symbol("missing"), mask, "NaN or 0")

    def _fill_arguments(
        self, family: str, arguments: Sequence[Argument], missing: StanExpression
    ) -> list[Argument]:
        def fill_value(label: str, value: StanExpression, placeholder: float) -> StanExpression:
            if (value.is_int and value.size) or missing == ZERO:
                return value
            vector = value.as_vector(self.size)
            filled = call_library("fill_missing", vector, missing, build_literal(placeholder))
            return self.block.declare(self.create_symbol(f"{label}_filled"), filled)

        filled: list[Argument] = []
        signature = zip(FAMILIES[family].arguments, FAMILIES[family].kinds, arguments, strict=True)
        for position, (label, kind, argument) in enumerate(signature):
            if isinstance(argument, list):
                items = enumerate(argument, 1)
                filled.append([fill_value(f"{label}{k}", x, 1 / len(argument)) for k, x in items])
            else:
                # The placeholders increase, as uniform's bounds must.
                placeholder = 0.5 if kind == "probability" else 3 + position
                filled.append(fill_value(label, argument, placeholder))
        return filled

    def _draw_standard(self, family: str) -> StanExpression:
        if family == "normal":
            return StanExpression(f"{make_symbol('standard_normals_rng')}({self.size})", self.size)
        return self._draw_vector(family, 0, 1)

    def _draw_vector(self, family: str, *arguments: Operand) -> StanExpression:
        # Given a scalar and an empty vector, an _rng function would make one draw.
        vectors = (as_expression(argument).as_vector(self.size) for argument in arguments)
        return build_call("to_vector", build_call(f"{family}_rng", *vectors))
