"""Split a model's compartments into strong components, and select the solver for each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from graphlib import TopologicalSorter
from itertools import chain

from stangen.model.model import Endpoint, Model
from stangen.model.structure import linear
from stangen.model.structure.linear import LinearForm, Network, build_network, is_time_dependent
from stangen.model.structure.signs import can_be_zero
from stangen.model.structure.switches import MONITOR_STATE, resolve_switches
from stangen.model.tree import ZERO, Call, Expr, Number, negate, sum_terms

type StrongComponent = tuple[str, ...]

# Above these limits, a sum of exponentials loses too many digits where rates coincide.
MAX_COMPONENTS_IN_SERIES = 4
MAX_EQUAL_RATES = 2


class SolverKind(Enum):
    """The first two solve the linear network, and the others the remaining states."""

    CLOSED_FORM = auto()
    MATRIX_EXPONENTIAL = auto()
    QUADRATURE = auto()
    RUNGE_KUTTA = auto()
    ROSENBROCK = auto()
    ADAPTIVE = auto()


_FIXED_STEP_SOLVERS = {"auto": SolverKind.RUNGE_KUTTA, "rosenbrock": SolverKind.ROSENBROCK}


@dataclass(frozen=True)
class Turnover:
    """d(state)/dt = production - loss x state; either may follow time or linear compartments."""

    state: str
    production: Expr
    loss: Expr


@dataclass(frozen=True)
class Structure:
    """How the compartments that the observations depend on are solved."""

    network: Network  # linear, with rates that are constant between records
    components: tuple[StrongComponent, ...]  # of the network, each after those that feed it
    numerical_solver: SolverKind | None = None
    ode_states: tuple[str, ...] = ()
    turnovers: tuple[Turnover, ...] = ()
    linear_solver: SolverKind = SolverKind.CLOSED_FORM

    @property
    def states(self) -> tuple[str, ...]:
        return (*self.network.states, *self.numerical_states)

    @property
    def numerical_states(self) -> tuple[str, ...]:
        return (*(turnover.state for turnover in self.turnovers), *self.ode_states)

    @property
    def is_closed_form(self) -> bool:
        return self.linear_solver is SolverKind.CLOSED_FORM and not self.numerical_solver

    @property
    def uses_fixed_grid(self) -> bool:
        return self.numerical_solver not in (None, SolverKind.ADAPTIVE)


def list_endpoint_expressions(endpoint: Endpoint) -> list[Expr]:
    """List the expressions that an endpoint's likelihood reads."""
    exprs = [endpoint.prediction, endpoint.log_likelihood, endpoint.variance]
    if endpoint.error:
        exprs += [*endpoint.error.arguments, endpoint.error.df]
    if endpoint.distribution:
        exprs += endpoint.distribution.arguments
    if endpoint.events:
        exprs += [endpoint.events.hazard, endpoint.events.cumulative_hazard]
    if endpoint.truncation:
        exprs += [endpoint.truncation.lower, endpoint.truncation.upper]
    return [expr for expr in exprs if expr is not None]


def find_solved_states(model: Model) -> list[str]:
    """The compartments that an observation depends on, and the monitor of their switches."""
    upstream = find_upstream_states(model)
    exprs = (expr for endpoint in model.endpoints for expr in list_endpoint_expressions(endpoint))
    read = linear.find_referenced_states(model, *exprs)
    solved = {MONITOR_STATE}.union(*(upstream[state] for state in read))
    return [state for state in upstream if state in solved]


def analyze_structure(model: Model) -> Structure:
    model = resolve_switches(model, find_solved_states(model))
    derivatives = {c.name: c.derivative for c in model.compartments}
    upstream, solved = find_upstream_states(model), find_solved_states(model)

    # A gamma-distributed input has no closed form, nor has anything downstream of it.
    delayed = find_transit_states(model).intersection(solved)
    forms = find_constant_linear_forms(model, [state for state in solved if state not in delayed])
    nonlinear = [state for state in solved if state not in forms]
    network = build_network(forms)
    components = find_strong_components(network)
    has_closed_form = _has_closed_form(model, network, components)
    is_forced = model.solver.method != "auto"
    ode_solver = _FIXED_STEP_SOLVERS.get(model.solver.method, SolverKind.ADAPTIVE)
    is_fully_numerical = MONITOR_STATE in solved or (is_forced and not nonlinear)
    if is_fully_numerical or (nonlinear and not has_closed_form):
        return Structure(build_network({}), (), ode_solver if solved else None, tuple(solved))
    if not has_closed_form:
        return Structure(network, components, linear_solver=SolverKind.MATRIX_EXPONENTIAL)

    turnovers = []
    for state in nonlinear:
        form = linear.extract_linear_form(model, derivatives[state], [state])
        if form and not (is_forced or delayed) and upstream[state] <= {state, *forms}:
            loss = sum_terms(map(negate, form.coefficients.get(state, ())))
            turnovers.append(Turnover(state, sum_terms(form.source), loss))
    if len(turnovers) < len(nonlinear):
        return Structure(network, components, ode_solver, tuple(nonlinear))
    quadrature = SolverKind.QUADRATURE if nonlinear else None
    return Structure(network, components, quadrature, turnovers=tuple(turnovers))


def find_transit_states(model: Model) -> set[str]:
    """The compartments whose doses arrive after a gamma-distributed delay."""
    return {route.entry_state for route in model.routes if route.transit_count}


def find_constant_linear_forms(model: Model, states: Sequence[str]) -> dict[str, LinearForm]:
    """Return the `states` that, with all their ancestors, are linear with constant rates."""
    derivatives = {c.name: c.derivative for c in model.compartments}
    forms = {}
    for state in states:
        form = linear.extract_linear_form(model, derivatives[state], derivatives)
        if form and not is_time_dependent(model, *chain(form.source, *form.coefficients.values())):
            forms[state] = form
    upstream = find_upstream_states(model)
    return {state: form for state, form in forms.items() if upstream[state] <= forms.keys()}


def find_unbounded_states(model: Model) -> list[str]:
    """The solved compartments that only accumulate, or may grow from their initial value."""
    upstream, solved = find_upstream_states(model), analyze_structure(model).states
    unbounded = []
    for compartment in (c for c in model.compartments if c.name in solved):
        others = set(linear.find_referenced_states(model, compartment.derivative))
        others.discard(compartment.name)
        form = linear.extract_linear_form(model, compartment.derivative, [compartment.name])
        if form is None or any(compartment.name in upstream[other] for other in others):
            continue  # saturation or feedback may bound it
        self_terms = form.coefficients.get(compartment.name, ())
        may_grow = any(_has_negative_term(negate(term)) for term in self_terms)
        if not self_terms or (may_grow and not form.source and compartment.initial != ZERO):
            unbounded.append(compartment.name)
    return unbounded


def find_upstream_states(model: Model) -> dict[str, set[str]]:
    derivatives = {c.name: c.derivative for c in model.compartments}
    references = {s: linear.find_referenced_states(model, expr) for s, expr in derivatives.items()}
    return _compute_transitive_closure(references)


def _compute_transitive_closure(predecessors: Mapping[str, Sequence[str]]) -> dict[str, set[str]]:
    """Map each state to itself and its ancestors."""
    closure = {state: {state, *direct} for state, direct in predecessors.items()}
    for middle in closure:
        for ancestors in closure.values():
            if middle in ancestors:
                ancestors |= closure[middle]
    return closure


def get_predecessors(network: Network) -> dict[str, list[str]]:
    return {
        target: [origin for origin in network.states if network.get_rate(origin, target) != ZERO]
        for target in network.states
    }


def get_ancestors(network: Network) -> dict[str, set[str]]:
    return _compute_transitive_closure(get_predecessors(network))


def find_strong_components(network: Network) -> tuple[StrongComponent, ...]:
    """The sets of compartments that exchange with each other, upstream ones first."""
    ancestors, predecessors = get_ancestors(network), get_predecessors(network)
    component_of = {
        state: tuple(s for s in network.states if s in ancestors[state] and state in ancestors[s])
        for state in network.states
    }
    graph = {
        members: [component_of[a] for b in members for a in predecessors[b] if a not in members]
        for members in component_of.values()
    }
    return tuple(TopologicalSorter(graph).static_order())


def find_central_compartment(network: Network, component: StrongComponent) -> str | None:
    """The compartment that every other one in `component` exchanges with, and with no other."""
    links = [(a, b) for a in component for b in component if network.get_rate(a, b) != ZERO]
    return next((state for state in component if all(state in link for link in links)), None)


def has_real_eigenvalues(network: Network, component: StrongComponent) -> bool:
    """Whether a formula gives the component's eigenvalues, all real."""
    rates = [network.get_rate(origin, target) for origin in component for target in component]
    is_mammillary = find_central_compartment(network, component) is not None
    return len(component) <= 3 and is_mammillary and not any(map(_has_negative_term, rates))


def _has_negative_term(rate: Expr) -> bool:
    match rate:
        case Number(value):
            return value < 0
        case Call("neg" | "-", _):
            return True
        case Call("+" | "*" | "/" | "if", arguments):
            return any(map(_has_negative_term, arguments))
    return False


def can_switch_off(model: Model, rate: Expr) -> bool:
    """Whether the rate is 0, or a switch may make it 0."""
    is_switched = any(ref.kind == "midpoint" for ref in model.collect_dependencies([rate]))
    return rate == ZERO or (is_switched and can_be_zero(model, rate))


def count_zero_rates(model: Model, network: Network, component: StrongComponent) -> int:
    """An upper bound on how many of the component's eigenvalues are 0 at one time."""
    central = find_central_compartment(network, component)
    rates = [sum_terms(network.get_exit_rate(state, leaving=component) for state in component)]
    rates += [network.get_exit_rate(state) for state in component if state != central]
    return sum(can_switch_off(model, rate) for rate in rates)


def _has_closed_form(model: Model, network: Network, components: Sequence[StrongComponent]) -> bool:
    if not all(has_real_eigenvalues(network, component) for component in components):
        return False
    predecessors = get_predecessors(network)

    def list_paths(component: StrongComponent, depth: int) -> Iterator[list[StrongComponent]]:
        yield [component]
        origins = {origin for state in component for origin in predecessors[state]} - set(component)
        for earlier in components if depth <= MAX_COMPONENTS_IN_SERIES else ():
            if origins & set(earlier):
                yield from ([*path, component] for path in list_paths(earlier, depth + 1))

    for path in (path for component in components for path in list_paths(component, 1)):
        rates = Counter(network.get_exit_rate(members[0]) for members in path if len(members) == 1)
        if (
            len(path) > MAX_COMPONENTS_IN_SERIES
            or max(rates.values(), default=0) > MAX_EQUAL_RATES
            or sum(count_zero_rates(model, network, component) for component in path) > 1
        ):
            return False
    return True


def describe_solvers(model: Model) -> list[str]:
    """Which method solves each compartment, and why."""
    structure = analyze_structure(model)
    lines = []
    if states := ", ".join(structure.network.states):
        lines.append(
            f"{states}: sums of exponentials, as they are linear with rates that are constant "
            "between records."
            if structure.linear_solver is SolverKind.CLOSED_FORM
            else f"{states}: matrix exponential, as they are linear but have a long chain, equal "
            "rates or a shape with no closed form."
        )
    lines += [
        f"{turnover.state}: integrating factor and Gauss-Legendre quadrature, as it is linear in "
        "itself and driven by time or by linear compartments."
        for turnover in structure.turnovers
    ]
    if MONITOR_STATE in structure.states:
        lines.append(
            f"{', '.join(structure.states[:-1])}: Stan's adaptive {model.solver.method} solver, as "
            "a derivative switches at times that have no formula. One more state, which rises "
            "steeply near a switch, keeps the steps short there."
        )
    elif states := ", ".join(structure.ode_states):
        reason = "they are nonlinear or coupled to compartments that have no closed form"
        if find_transit_states(model).intersection(structure.states):
            reason = "a gamma-distributed transit delay has no closed form"
        descriptions: dict[SolverKind | None, str] = {
            SolverKind.RUNGE_KUTTA: f"Runge-Kutta steps on a checked grid, as {reason}.",
            SolverKind.ROSENBROCK: "linearly implicit Rosenbrock steps on a checked grid, as they "
            "have no closed form and are too stiff for explicit steps.",
            SolverKind.ADAPTIVE: f"Stan's adaptive {model.solver.method} solver, as the spec asks.",
        }
        lines.append(f"{states}: {descriptions[structure.numerical_solver]}")
    if model.switch_times:
        lines.append("Every switch on t or tad is a breakpoint: the solver restarts there.")
    if unread := [c.name for c in model.compartments if c.name not in structure.states]:
        lines.append(f"{', '.join(unread)}: not solved, as no observation depends on them.")
    return lines or ["No compartments: the predictions are plain algebra."]
