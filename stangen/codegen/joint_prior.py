"""The joint prior's coordinates as Stan expressions, and the data that hold its numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from stangen.arrays import Floats
from stangen.codegen.data_variables import StanDataVariable
from stangen.codegen.stan_ir.expression import (
    StanExpression,
    build_call,
    build_literal,
    build_sum,
)
from stangen.codegen.stan_ir.translation import translate_expression
from stangen.model.joint_prior import BORROWED_WEIGHT, JointPrior, list_jacobian_exponents
from stangen.model.model import EffectBlock
from stangen.model.population import compute_part_log_masses, get_correlation_indices
from stangen.model.tree import Expr, Ref
from stangen.schedule.stan_types import Int, Matrix, StanType, Vector

if TYPE_CHECKING:
    from stangen.codegen.population import PopulationEmitter

_LOG_ZERO = -1e10  # finite, for JSON


@dataclass(frozen=True)
class PartialCorrelations:
    """The Stan vector `symbol`, computed from the Cholesky factor `factor`."""

    symbol: str
    size: int
    factor: str


class JointPriorEmitter:
    def __init__(self, population: "PopulationEmitter", prior: JointPrior) -> None:
        self.population, self.prior = population, prior
        self.weight_symbol = population.symbols.get_user_symbol(BORROWED_WEIGHT)
        self.partial_correlations: list[PartialCorrelations] = []
        self._elements: dict[Expr, StanExpression] = {}
        blocks = [block for block in population.model.blocks if population.model.is_borrowed(block)]
        block_terms = [self._emit_block_jacobian(block) for block in blocks]
        coordinates = prior.system.coordinates
        self.coordinates = [self._emit_expression(item.unconstrained) for item in coordinates]
        terms = (self._emit_expression(item.log_jacobian) for item in coordinates)
        self.log_jacobian = build_sum(terms) - build_sum(block_terms)
        # For each single parameter: its position, its prior in the spec, and its log Jacobian.
        names = [
            item.name for item in population.model.parameters if population.model.is_borrowed(item)
        ]
        self.singles = [
            (
                k + 1,
                population.vague_priors[names.index(item.name)],
                self._emit_expression(item.log_jacobian),
            )
            for name in prior.single_names
            for k, item in enumerate(coordinates)
            if item.name == name
        ]

    def _emit_expression(self, expr: Expr) -> StanExpression:
        def emit_reference(part: Expr) -> StanExpression | None:
            if not isinstance(part, Ref):
                return None
            return self._elements.get(part) or self.population.emit_expression(part)

        return translate_expression(expr, emit_reference)

    def _emit_block_jacobian(self, block: EffectBlock) -> StanExpression:
        """Emit the log Jacobian from SDs and partial correlations to the block's parameter."""
        assert block.prior is not None
        population, is_cholesky = self.population, block.prior.name == "lkj"
        names, terms = list(get_correlation_indices(block)), []
        matrix = population.get_matrix_symbol(block)
        symbol = population.symbols.create_symbol(block.name, "partial")
        if names:
            factor = matrix if is_cholesky else f"cholesky_decompose({matrix})"
            self.partial_correlations.append(PartialCorrelations(symbol, len(names), factor))
        exponents = list_jacobian_exponents(len(names), is_cholesky=is_cholesky)
        for index, (name, exponent) in enumerate(zip(names, exponents, strict=True), 1):
            element = StanExpression(f"{symbol}[{index}]", is_autodiff=True)
            self._elements[Ref("population", name)] = element
            terms.append(exponent * build_call("log1m", build_call("square", element)))
        if not is_cholesky:
            omegas = map(StanExpression, population.get_omega_symbols(block))
            size = build_literal(len(block.effects))
            terms.append(size * build_call("log", 2))
            terms += [size * build_call("log", omega) for omega in omegas]
        return build_sum(terms)

    def declare_data(self) -> list[StanDataVariable[Any]]:
        """Return the arguments of joint_prior_lpdf and then, if it is robust, the weights."""
        prior, size, count = self.prior, len(self.coordinates), "n_prior_components"
        variables: list[StanDataVariable[Any]] = []

        def add_variable(name: str, type_: StanType, comment: str, get: Callable[[], Any]) -> None:
            variables.append(StanDataVariable(name, type_, comment, lambda _: get()))

        transform, mixture = prior.transform, prior.mixture
        add_variable(count, Int(lower=1), "", lambda: len(mixture.weights))
        add_variable("prior_center", Vector(size), "", lambda: transform.center)
        add_variable("prior_width", Vector(size, lower=0), "", lambda: transform.width)
        add_variable("prior_skew", Vector(size), "", lambda: transform.skew)
        add_variable("prior_tail", Vector(size, lower=0), "", lambda: transform.tail)
        add_variable("component_weight", Vector(count, lower=0), "", lambda: mixture.weights)
        add_variable("component_mean", Vector(count, size), "", lambda: mixture.means)
        comment = "of each covariance, divided by the joint prior's power"
        factors = Matrix(count, size, size)
        add_variable("component_cholesky", factors, comment, lambda: mixture.cholesky_factors)
        self.arguments = [variable.symbol for variable in variables[1:]]
        if prior.single_names:
            add_variable(
                "component_precision", factors, "", lambda: np.linalg.inv(mixture.covariances)
            )
        if prior.is_robust:
            comment = (
                "of borrowing all, none, and all but one; divided by its mass within the bounds"
            )
            type_ = Vector(len(prior.part_weights))
            add_variable("prior_log_weight", type_, comment, cache(self._compute_log_weights))
        return variables

    def _compute_log_weights(self) -> Floats:
        with np.errstate(divide="ignore"):
            log_weights = np.maximum(np.log(self.prior.part_weights), _LOG_ZERO)
        return np.asarray(log_weights - compute_part_log_masses(self.population.model))
