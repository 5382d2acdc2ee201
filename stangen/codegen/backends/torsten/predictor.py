"""The torsten target's predict function: an event table, theta, and one of the pmx_solve calls."""

from collections.abc import Sequence

from stangen.codegen.backends.torsten.event_table import EVENT_INDEX, EventTable
from stangen.codegen.backends.torsten.plan import CompartmentRoles, TorstenPlan
from stangen.codegen.data_variables import CodegenContext
from stangen.codegen.likelihood import EndpointEmitter
from stangen.codegen.predict import (
    Predictor,
    add_range_checks,
    build_outputs,
    collect_solver_dependencies,
    create_segment_scope,
    create_start_scope,
    emit_endpoint_outputs,
    format_solver_controls,
)
from stangen.codegen.scope import EmitScope
from stangen.codegen.stan_ir.expression import (
    COMPARISON,
    ZERO,
    StanExpression,
    build_binary,
    build_literal,
    call_library,
)
from stangen.codegen.stan_ir.statements import StatementList
from stangen.model import tree
from stangen.model.dose_history import is_clock
from stangen.model.tree import Call, Expr
from stangen.schedule.stan_types import Index


class TorstenPredictor(Predictor):
    template = "torsten/function.j2"

    def __init__(
        self, context: CodegenContext, plan: TorstenPlan, endpoints: Sequence[EndpointEmitter]
    ) -> None:
        self.context, self.plan = context, plan
        self.segments = create_segment_scope(context)
        self.events = EventTable(context, self.plan, self.segments)
        self.segment = StanExpression("s", is_int=True)  # the segment index of the current event
        self.theta: list[StanExpression] = []  # of one event
        self.rate_matrix: list[list[StanExpression]] = []  # or its K, for pmx_solve_linode
        self.slopes: list[StanExpression] = []
        self.starts = StatementList()
        self.baselines = self._declare_baselines()
        if self.plan.analytic:
            self.theta = self._build_analytic_theta(self.plan.analytic)
        elif self.plan.is_linear:
            self.rate_matrix = self._build_rate_matrix()
        if not self.plan.is_linear:
            self.functions_template = "torsten/derivative.j2"
            self._add_derivative()
        self.outputs, self.size = build_outputs(endpoints)
        self.endpoint_scopes = [
            (rows, emit_endpoint_outputs(rows, self.segments, self.outputs, self._read_amount))
            for rows in endpoints
        ]
        solver = None if self.plan.is_linear else self.derivative_scope
        add_range_checks(self.segments, self.events.modifiers, self.endpoint_scopes, solver)
        self.theta = self.theta or [ZERO]  # Torsten rejects an empty theta

    @property
    def compartment_count(self) -> int:
        return len(self.plan.compartment_order) + self.has_clock

    @property
    def has_clock(self) -> bool:
        """If parameters move events, Torsten's gradient is correct only if f ignores its t."""
        reads_time = any(map(is_clock, collect_solver_dependencies(self.plan)))
        return self.plan.schedules_in_stan and reads_time

    @property
    def controls(self) -> list[str]:
        return [] if self.plan.is_linear else format_solver_controls(self.plan.model.solver)

    @property
    def reads_segments(self) -> bool:
        values = [*self.theta, *(value for row in self.rate_matrix for value in row)]
        return any(f"[{self.segment}]" in value.text for value in values)

    def _evaluate_at_event(self, expr: Expr, name: str) -> StanExpression:
        label = self.context.symbols.create_symbol(name, tag="theta")
        return self.segments.block.bind_name(label, self.segments.emit_value(expr))[self.segment]

    def _build_analytic_theta(self, roles: CompartmentRoles) -> list[StanExpression]:
        network, central, peripheral = self.plan.structure.network, roles.central, roles.peripheral
        loss = network.losses[central]
        out, back = (
            network.get_rate(*link) if peripheral else tree.ZERO
            for link in ((central, peripheral or ""), (peripheral or "", central))
        )
        # Torsten works with amounts, so where the spec gives rates the volume is arbitrary.
        volume = _get_divisor(loss)
        exchange = _multiply_by_volume(out, volume)
        values = {"CL": _multiply_by_volume(loss, volume), "V": volume}
        if peripheral:
            is_given = back == tree.divide(exchange, _get_divisor(back))
            peripheral_volume = _get_divisor(back) if is_given else tree.divide(exchange, back)
            values = {"CL": values["CL"], "Q": exchange, "V2": volume, "V3": peripheral_volume}
        theta = {name: self._evaluate_at_event(expr, name) for name, expr in values.items()}
        k10, k12, k21 = theta["CL"] / theta.get("V", theta.get("V2", ZERO)), ZERO, ZERO
        if peripheral:
            k12, k21 = theta["Q"] / theta["V2"], theta["Q"] / theta["V3"]
        if roles.depot:
            ka = self._evaluate_at_event(network.get_rate(roles.depot, central), "ka")
            return [*theta.values(), call_library("perturb_degenerate_ka", ka, k10, k12, k21)]
        # With an empty depot ka is arbitrary, but a steady state needs ka > 0.
        is_needed = self.plan.sums_steady_states
        return [*theta.values(), 2 * (k10 + k12 + k21) if is_needed else ZERO]

    def _build_rate_matrix(self) -> list[list[StanExpression]]:
        network = self.plan.structure.network

        def emit_entry(origin: str, target: str) -> StanExpression:
            if origin == target:
                return -self._evaluate_at_event(network.get_exit_rate(origin), f"k_{origin}")
            return self._evaluate_at_event(network.get_rate(origin, target), f"k_{origin}_{target}")

        return [[emit_entry(origin, row) for origin in network.states] for row in network.states]

    def _declare_baselines(self) -> dict[str, StanExpression]:
        """Torsten's states start at 0, so it solves for the change from these initial values."""
        scope, baselines = create_start_scope(self.segments, "n_solves", self.starts), {}
        for state, expr in self.plan.initial.items():
            name = self.context.symbols.create_symbol(state, "initial")
            baselines[state] = self.starts.bind_name(name, scope.emit_value(expr))
        return baselines

    def _add_derivative(self) -> None:
        context, plan, names = self.context, self.plan, self.context.symbols
        states, solve = plan.structure.ode_states, context["event_solve"][EVENT_INDEX]

        def add_to_theta(value: StanExpression, index: StanExpression) -> StanExpression:
            if value.literal_value is not None:
                return value
            if value[index] not in self.theta:
                self.theta.append(value[index])
            element = StanExpression(f"theta[{self.theta.index(value[index]) + 1}]")
            is_named = value.size is None and not any(c in value.text for c in " ([-")
            name = value.text
            if not is_named:
                name = names.create_symbol(name, tag=("theta", name))
            return self.derivative_scope.block.declare(name, element)

        def emit_state(state: str) -> StanExpression:
            if state not in states:
                value = StanExpression(f"y_pk[{plan.compartment_order.index(state) + 1}]")
            else:
                baseline = add_to_theta(self.baselines.get(state, ZERO), solve)
                value = StanExpression(f"y[{states.index(state) + 1}]") + baseline
            return self.derivative_scope.block.declare(names.get_user_symbol(state), value)

        def emit_time() -> StanExpression:
            if not self.has_clock:
                return StanExpression("t")
            elapsed = StanExpression(f"y[{self.compartment_count}]")
            return add_to_theta(context["start_time"], solve) + elapsed

        self.derivative_scope = EmitScope(
            context,
            "point",
            None,
            segments=self.segments,
            from_segment=lambda value: add_to_theta(value, self.segment),
            emit_time=emit_time,
            emit_state=emit_state,
            is_enclosed=True,
            is_in_step=lambda: build_binary(
                emit_time(), "<=", add_to_theta(self.events.time, EVENT_INDEX), COMPARISON
            ),
        )
        derivatives = {c.name: c.derivative for c in plan.model.compartments}
        self.slopes = [self.derivative_scope.emit_value(derivatives[state]) for state in states]
        self.slopes += [build_literal(1)] * self.has_clock

    def _read_amount(self, rows: EndpointEmitter, scope: EmitScope, state: str) -> StanExpression:
        event = rows.declare_layout_data(
            "event", Index(upper="n_events"), "the event that it is read at"
        )
        cmt = self.plan.compartment_order.index(state) + 1
        value = StanExpression(f"x[{cmt}, {event}]'", rows.size, is_autodiff=True)
        baseline = self.baselines.get(state, ZERO)[self.context["event_solve"][event]]
        name = self.context.symbols.create_symbol(state, "amount")
        return scope.block.declare(name, value + baseline)


def _get_divisor(rate: Expr) -> Expr:
    return rate.arguments[1] if isinstance(rate, Call) and rate.function == "/" else tree.ONE


def _multiply_by_volume(rate: Expr, volume: Expr) -> Expr:
    match rate:
        case Call("/", (clearance, divisor)) if divisor == volume:
            return clearance
    return tree.multiply(rate, volume)
