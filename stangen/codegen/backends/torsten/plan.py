"""Select the Torsten solver that is exact for a model and the events in its data."""

from dataclasses import dataclass, replace

from stangen.errors import InputError, SpecError
from stangen.model.model import Model
from stangen.model.structure.analysis import (
    SolverKind,
    Structure,
    can_switch_off,
    count_zero_rates,
)
from stangen.model.structure.linear import Network, build_network
from stangen.schedule.plan import Plan


@dataclass(frozen=True)
class CompartmentRoles:
    """The roles in Torsten's one- or two-compartment model."""

    depot: str | None
    central: str
    peripheral: str | None

    @property
    def model_name(self) -> str:
        return "twocpt" if self.peripheral else "onecpt"

    @property
    def compartment_order(self) -> tuple[str | None, ...]:
        """Torsten always has a depot, as compartment 1."""
        return (self.depot, self.central, *([self.peripheral] if self.peripheral else []))


@dataclass(frozen=True, eq=False)
class TorstenPlan(Plan):
    analytic: CompartmentRoles | None

    @property
    def is_linear(self) -> bool:
        return not self.structure.ode_states

    @property
    def compartment_order(self) -> tuple[str | None, ...]:
        """The state in each of Torsten's compartments."""
        linear = self.analytic.compartment_order if self.analytic else self.structure.network.states
        return (*linear, *self.structure.ode_states)

    @property
    def solver_function(self) -> str:
        parts = [self.analytic.model_name] if self.analytic else ["linode"] * self.is_linear
        return "_".join(["pmx_solve", *parts, *[self.model.solver.method] * (not self.is_linear)])


def make_torsten_plan(plan: Plan) -> TorstenPlan:
    model, structure, features = plan.model, plan.structure, plan.features
    if model.solver.method == "ckrk":
        raise InputError(
            "Torsten has no pmx_solve_ckrk. Use the method rk45, bdf or adams, or --target stan."
        )
    for route in model.routes:
        if route.transit_count and route.entry_state in structure.states:
            raise SpecError(
                model.locations[route.name],
                f"the transit count of `{route.name}` is not a constant integer, and Torsten has "
                "no solver for Savic's model",
                "Give an integer count, or use --target stan.",
            )
    network, ode_states = structure.network, structure.numerical_states
    # Torsten's amounts start at 0, and its linear solvers take no input but doses.
    starts_empty = not network.sources and not set(plan.initial) & set(network.states)
    # Its analytic solvers reject a rate of 0.
    rates = [*network.transfers.values(), *network.losses.values()]
    is_standard = starts_empty and not any(can_switch_off(model, rate) for rate in rates)
    analytic = _match_analytic_model(network) if is_standard else None
    if ode_states:
        # The coupled solvers leave the start of an interval out of their gradient.
        keeps_linear = analytic and not plan.schedules_in_stan and model.solver.method != "adams"
    else:
        inverts = features.infusions or features.steady_states
        keeps_linear = starts_empty and not (inverts and _is_singular(model, structure))
    if keeps_linear:
        solver_kind = SolverKind.ADAPTIVE if ode_states else None
        structure = Structure(network, structure.components, solver_kind, ode_states)
    else:
        states = tuple(c.name for c in model.compartments if c.name in structure.states)
        structure, analytic = Structure(build_network({}), (), SolverKind.ADAPTIVE, states), None
    if structure.ode_states and model.solver.is_automatic:
        model = replace(model, solver=replace(model.solver, method="rk45"))
    return TorstenPlan(model, structure, features, analytic)


def _is_singular(model: Model, structure: Structure) -> bool:
    """Whether the rate matrix may have an eigenvalue of 0."""
    return any(
        count_zero_rates(model, structure.network, component) for component in structure.components
    )


def _match_analytic_model(network: Network) -> CompartmentRoles | None:
    if network.gains or len(network.losses) != 1:
        return None
    (central,) = network.losses
    others = [state for state in network.states if state != central]
    peripheral = [state for state in others if (central, state) in network.transfers]
    depot = [state for state in others if state not in peripheral]
    links = {(state, central) for state in others} | {(central, state) for state in peripheral}
    if len(depot) > 1 or len(peripheral) > 1 or network.transfers.keys() != links:
        return None
    return CompartmentRoles(next(iter(depot), None), central, next(iter(peripheral), None))
