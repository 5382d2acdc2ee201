"""The modes (exponential terms) of linear compartments: their rates and coefficients.

A unit amount in j gives the sum over modes m of coefficient(j, i, m) exp(-rate(m) t) in i. The
coefficients are the residues of the Laplace transform, summed over the paths from j to i.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import pairwise, product

from stangen.codegen.stan_ir.expression import (
    ONE,
    ZERO,
    StanExpression,
    build_call,
    build_product,
    build_sum,
    call_library,
)
from stangen.codegen.stan_ir.statements import StatementList
from stangen.codegen.stan_ir.symbols import StanSymbolTable
from stangen.model import tree
from stangen.model.structure.analysis import StrongComponent as States
from stangen.model.structure.analysis import find_central_compartment, get_ancestors
from stangen.model.structure.linear import Network
from stangen.model.tree import Expr

type Mode = tuple[States, int]  # a strong component and an eigenvalue index, fastest first
type PathSection = tuple[States, str, str]  # a component, and a path's entry and exit states

_EIGENVALUE_NAMES = ("alpha", "beta", "gamma")


@dataclass(eq=False)
class RateConstants:
    """A network's rate constants and eigenvalues, each declared when it is first used."""

    network: Network
    names: StanSymbolTable
    block: StatementList
    value: Callable[[Expr], StanExpression]
    _eigenvalues: dict[States, list[StanExpression]] = field(default_factory=dict)
    _declared_rates: dict[Expr, StanExpression] = field(default_factory=dict)

    def _declare_rate(self, expr: Expr, *parts: str) -> StanExpression:
        if expr not in self._declared_rates:
            name = self.names.create_symbol("k", *parts)
            self._declared_rates[expr] = self.block.bind_name(name, self.value(expr))
        return self._declared_rates[expr]

    def get_rate(self, origin: str, target: str) -> StanExpression:
        return self._declare_rate(self.network.get_rate(origin, target), origin, target)

    def _get_transfer_rate(self, origin: str, target: str) -> StanExpression:
        transfer = self.network.transfers.get((origin, target), tree.ZERO)
        is_full_rate = transfer == self.network.get_rate(origin, target)
        return self._declare_rate(
            transfer, origin, target, *(() if is_full_rate else ("transfer",))
        )

    def sum_outflow_rates(self, origin: str, within: Sequence[str] = ()) -> StanExpression:
        """Return the total rate out of `origin`, without transfers to the states `within`."""
        loss = self._declare_rate(self.network.losses.get(origin, tree.ZERO), origin, "out")
        targets = (state for state in self.network.states if state not in within)
        return build_sum([loss, *(self._get_transfer_rate(origin, state) for state in targets)])

    def get_exit_rate(self, origin: str) -> StanExpression:
        name = self.names.create_symbol("k", origin)
        return self.block.bind_name(name, self.sum_outflow_rates(origin))

    def _bind_value(
        self, states: States, name: str, value: StanExpression, comment: str = ""
    ) -> StanExpression:
        return self.block.bind_name(self.names.create_symbol(name, tag=states), value, comment)

    def get_eigenvalues(self, states: States) -> list[StanExpression]:
        if states not in self._eigenvalues:
            central = find_central_compartment(self.network, states)
            assert central is not None
            others = [state for state in states if state != central]
            solve = self._solve_quadratic if len(others) == 1 else self._solve_cubic
            self._eigenvalues[states] = (
                solve(states, central, *others) if others else [self.get_exit_rate(central)]
            )
        return self._eigenvalues[states]

    def _build_net_loss(self, states: States, central: str, other: str) -> StanExpression:
        """transfer(central, other) x exit(other) - rate out x rate back, without cancellation."""
        out, back = self.get_rate(central, other), self.get_rate(other, central)
        transfer_out = self._get_transfer_rate(central, other)
        transfer_back = self._get_transfer_rate(other, central)
        if (out, back) == (transfer_out, transfer_back):
            return out * self.sum_outflow_rates(other, states)
        return transfer_out * self.get_exit_rate(other) - out * back

    def _solve_quadratic(self, states: States, central: str, other: str) -> list[StanExpression]:
        first, second = self.get_exit_rate(central), self.get_exit_rate(other)
        exchange = 4 * self.get_rate(central, other) * self.get_rate(other, central)
        root_gap = build_call("sqrt", build_call("square", first - second) + exchange)
        bind = partial(self._bind_value, states)
        alpha = bind("alpha", 0.5 * (first + second + root_gap), "fast disposition rate")
        loss = self.sum_outflow_rates(central, states)
        determinant = loss * second + self._build_net_loss(states, central, other)
        return [alpha, bind("beta", determinant / alpha, "slow disposition rate")]

    def _solve_cubic(
        self, states: States, central: str, left: str, right: str
    ) -> list[StanExpression]:
        """Find the largest root by Viete's formula, and the others from the deflated quadratic."""
        bind, square = partial(self._bind_value, states), partial(build_call, "square")
        first, second, third = (self.get_exit_rate(state) for state in (central, left, right))
        loss = self.sum_outflow_rates(central, states)
        left_net, right_net = (
            self._build_net_loss(states, central, state) for state in (left, right)
        )
        to_left, to_right = (self._get_transfer_rate(central, state) for state in (left, right))
        cross_terms = to_left * third + to_right * second
        mean = bind("mean_rate", (first + second + third) / 3)
        pairs = loss * (second + third) + second * third + cross_terms + left_net + right_net
        pairs = bind("pair_products", pairs)
        triple = bind("rate_product", loss * second * third + left_net * third + right_net * second)
        radius = bind("radius", build_call("sqrt", square(mean) - pairs / 3))
        cosine = (mean * (square(mean) - pairs / 2) + triple / 2) / (radius * square(radius))
        # Rounding can push the cosine above 1 if both slow rates are far below the fast one.
        angle = build_call("acos", 0.999999999999999 * cosine) / 3
        alpha = bind("alpha", mean + 2 * radius * build_call("cos", angle), "disposition rates")
        slow_mean = bind("slow_mean", 0.5 * (pairs - triple / alpha) / alpha)
        beta = bind("beta", slow_mean + build_call("sqrt", square(slow_mean) - triple / alpha))
        return [alpha, beta, bind("gamma", triple / (alpha * beta))]


@dataclass(eq=False)
class Modes:
    rates: RateConstants
    components: Sequence[States]
    block: StatementList  # inside the loop that perturbs degenerate rates
    can_tie: bool = False  # the coefficients divide by differences of rates

    def __post_init__(self) -> None:
        self.upstream = get_ancestors(self.rates.network)
        self.component_of = {
            state: component for component in self.components for state in component
        }
        eigenvalues = {
            component: self.rates.get_eigenvalues(component) for component in self.components
        }
        self.rate: dict[Mode, StanExpression] = {}
        perturbation = StanExpression("rate_perturbation")
        for multiple, component in enumerate(reversed(self.components)):
            downstream = [
                rate
                for (other, _), rate in self.rate.items()
                if component[0] in self.upstream[other[0]] and rate != ZERO
            ]
            for position, rate in enumerate(eigenvalues[component]):
                name = self.rates.names.create_symbol(
                    self.get_label((component, position)), "rate", tag=component
                )
                if downstream and rate != ZERO:
                    self.can_tie = True
                    rate = reduce(_separate_rates, downstream, (1 + multiple * perturbation) * rate)
                self.rate[component, position] = self.block.bind_name(name, rate)

    def get_label(self, mode: Mode) -> str:
        component, position = mode
        if len(component) == 1:
            return component[0]
        is_only = sum(len(other) > 1 for other in self.components) == 1
        return ("" if is_only else f"{component[0]}_") + _EIGENVALUE_NAMES[position]

    def create_symbol(self, mode: Mode, *suffix: str) -> str:
        return self.rates.names.create_symbol(self.get_label(mode), *suffix, tag=mode)

    def list_modes(self, origin: str, target: str | None = None) -> list[Mode]:
        """List the modes of the compartments on the paths from `origin`, to `target` if given."""
        return [
            (component, position)
            for component in self.components
            if origin in self.upstream[component[0]]
            and (not target or component[0] in self.upstream[target])
            for position in range(len(component))
        ]

    def get_base_mode(self, target: str) -> Mode:
        """Return the mode whose coefficient is implied: the fastest, for accuracy at late times."""
        return self.component_of[target], 0

    def get_coefficient(self, origin: str, target: str, mode: Mode) -> StanExpression:
        rate, terms = self.rate[mode], []
        for path in self._enumerate_paths(origin, target):
            if any(component == mode[0] for component, _, _ in path):
                links = [self.rates.get_rate(a[2], b[1]) for a, b in pairwise(path)]
                cofactors = [self._build_cofactor(*section, rate) for section in path]
                modes = [(component, k) for component, _, _ in path for k in range(len(component))]
                gaps = [self._get_rate_difference(other, mode) for other in modes if other != mode]
                sign = math.prod(-1 if gap.negated else 1 for gap in gaps)
                denominator = build_product(gap.negated or gap for gap in gaps)
                term = build_product([*links, *cofactors]) / denominator
                terms.append(term if sign > 0 else -term)
        label = self.get_label(mode)
        name = self.rates.names.create_symbol("coef", origin, "to", target, label, tag=mode)
        return self.block.bind_name(name, build_sum(terms))

    def _get_rate_difference(self, first: Mode, second: Mode) -> StanExpression:
        order = [(component, k) for component in self.components for k in range(len(component))]
        if order.index(first) > order.index(second):
            return -self._get_rate_difference(second, first)
        parts = (self.get_label(first), "minus", self.get_label(second))
        name = self.rates.names.create_symbol(*parts, tag=(first, second))
        return self.block.bind_name(name, self.rate[first] - self.rate[second])

    def _enumerate_paths(self, origin: str, target: str) -> Iterator[list[PathSection]]:
        component = self.component_of[origin]
        if target in component:
            yield [(component, origin, target)]
            return
        for exit_state, entry_state in product(component, self.component_of):
            is_link = self.rates.network.get_rate(exit_state, entry_state) != tree.ZERO
            if is_link and entry_state not in component and entry_state in self.upstream[target]:
                for rest in self._enumerate_paths(entry_state, target):
                    yield [(component, origin, exit_state), *rest]

    def _build_cofactor(
        self, component: States, origin: str, target: str, rate: StanExpression
    ) -> StanExpression:
        """The numerator of the component's transform from origin to target, at s = -rate."""
        rates, central = self.rates, find_central_compartment(self.rates.network, component)
        assert central is not None
        route = list(
            dict.fromkeys([origin, target] if origin == target else [origin, central, target])
        )
        links = [rates.get_rate(a, b) for a, b in pairwise(route)]
        rest = [state for state in component if state not in route]
        remainder = build_product(rates.get_exit_rate(state) - rate for state in rest)
        if len(rest) == 2:
            remainder -= rates.get_rate(*rest) * rates.get_rate(*reversed(rest))
        return build_product([*links, remainder]) if links or rest else ONE


def _separate_rates(rate: StanExpression, other: StanExpression) -> StanExpression:
    size = rate.size or other.size
    vectors = (value.as_vector(size or "1") for value in (rate, other))
    separated = call_library("separate_rates", *vectors)
    return separated if size else replace(build_call("sum", separated), size=None)
