"""Compartments with no closed form: the solvers' base, quadrature and Stan's own solvers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from stangen.arrays import Floats, Ints
from stangen.codegen.backends.native.solvers.linear import ClosedFormSolver, Lift
from stangen.codegen.backends.native.solvers.recurrence import Recurrence
from stangen.codegen.backends.native.solvers.storage import AmountStorage
from stangen.codegen.data_variables import ShardData
from stangen.codegen.predict import format_solver_controls
from stangen.codegen.scope import EmitScope
from stangen.codegen.stan_ir.expression import (
    COMPARISON,
    ONE,
    ZERO,
    StanExpression,
    build_binary,
    build_bolus_response,
    build_call,
    build_infusion_response,
    call_library,
)
from stangen.codegen.stan_ir.statements import Assignment, NonNegativeCheck, StatementList
from stangen.codegen.stan_ir.symbols import make_symbol
from stangen.model.structure.analysis import Turnover
from stangen.model.structure.linear import is_time_dependent
from stangen.schedule.cycles import NO_STEADY_STATE_MESSAGE
from stangen.schedule.layout_variables import FLAG, STEP
from stangen.schedule.stan_types import COUNT, Index, Matrix, StanType, Vector

# Over each step: the mean loss rate, the decay factor, and what remains of the production.
type Integral = tuple[StanExpression, StanExpression, StanExpression]

QUADRATURE_NODES = 4
_NODE_POSITION, _NODE_WEIGHT = make_symbol("node_position"), make_symbol("node_weight")


def compute_gauss_legendre_rule() -> dict[str, list[float] | list[list[float]]]:
    """Nodes and weights on 0 to 1, and the weights that integrate from each node to 1."""
    roots, weights = np.polynomial.legendre.leggauss(QUADRATURE_NODES)
    nodes, powers = (roots + 1) / 2, np.arange(1, QUADRATURE_NODES + 1)
    integrals = (1 - nodes[:, None] ** powers) / powers
    tail_weights = integrals @ np.linalg.inv(nodes[:, None] ** (powers - 1))
    rule = {"position": nodes, "weight": weights / 2, "tail_weight": tail_weights}
    return {name: values.round(12).tolist() for name, values in rule.items()}


@dataclass(eq=False)
class NumericalSolver:
    template: ClassVar[str]
    # The next three are passed on to the Predictor.
    functions_template: ClassVar[str | None] = None
    transformed_data_template: ClassVar[str | None] = None
    transformed_data: ClassVar[Mapping[str, StanType]] = {}
    linear: ClosedFormSolver
    setup_block: StatementList = field(default_factory=StatementList)
    amounts: dict[str, StanExpression] = field(default_factory=dict)  # at the end of each step
    parameters: Mapping[str, StanType] = field(default_factory=dict)  # added to the program's
    derivative_scope: EmitScope = field(init=False)  # where the solver evaluates the derivatives

    def __post_init__(self) -> None:
        self.dosing, self.steps = self.linear.dosing, self.linear.steps
        self.context, self.names = self.linear.context, self.linear.names
        self.derivatives = {c.name: c.derivative for c in self.context.plan.model.compartments}

    def _create_scope(
        self,
        size: str | None,
        from_segment: Lift,
        emit_time: Callable[[], StanExpression],
        emit_state: Callable[[str], StanExpression],
    ) -> EmitScope:
        return EmitScope(
            self.context,
            "point",
            size,
            segments=self.dosing.segments,
            from_segment=from_segment,
            emit_time=emit_time,
            emit_state=emit_state,
            is_enclosed=True,
        )

    def _index_by_step(self, value: StanExpression) -> StanExpression:
        if value.size and value.is_autodiff:
            name = self.names.create_symbol(value.text, "step")
            return self.setup_block.bind_name(name, value[self.steps.segment])
        return value[self.steps.segment]

    def _evaluate_forcing(
        self, state: str, offset: StanExpression, block: StatementList
    ) -> StanExpression:
        """Return the amount in the linear compartment `state` at `offset` into every step."""
        value = self.linear.evaluate_at_offset(
            state, offset, lambda x: x, self._index_by_step, block
        )
        if self.context.plan.solves_steady_states:
            value = self._declare_is_solved() * value
        return block.bind_name(self.names.create_symbol(state, "at_point"), value)

    def _declare_is_solved(self) -> StanExpression:
        comment = "0 in the cycle that only sums the linear compartments' steady state, else 1"
        self.context.declare_layout_array("step_is_solved", FLAG.with_shape("n_steps"), comment)
        return self.context["step_is_solved"]


class QuadratureSolver(NumericalSolver):
    """amount(end) = amount(start) x decay + the integral of production x its decay to the end."""

    template = "native/quadrature.j2"
    transformed_data_template = "native/quadrature_data.j2"
    transformed_data: ClassVar = {
        "node_position": Vector(QUADRATURE_NODES),
        "node_weight": Vector(QUADRATURE_NODES),
        "node_tail_weight": Matrix(QUADRATURE_NODES, QUADRATURE_NODES),
    }
    rule = compute_gauss_legendre_rule()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.after, self.tail_block = StatementList(), StatementList()
        self.recurrence = Recurrence(self.dosing)
        self.node_arrays: list[str] = []
        self.varying_losses: list[dict[str, str]] = []
        offset = StanExpression(f"{_NODE_POSITION}[node]") * self.steps.length
        self.derivative_scope = self._create_scope(
            "n_steps",
            self._index_by_step,
            lambda: self.steps.time + offset,
            lambda state: self._evaluate_forcing(state, offset, self.derivative_scope.block),
        )
        for turnover in self.context.plan.structure.turnovers:
            state = turnover.state
            is_varying = is_time_dependent(self.context.plan.model, turnover.loss)
            inflow = self.dosing.rates.get(state, ZERO)
            production = self.derivative_scope.emit_value(turnover.production) + inflow
            integrate = (
                self._integrate_varying_loss if is_varying else self._integrate_constant_loss
            )
            loss, decay, produced = integrate(turnover, production.as_vector("n_steps"))
            decay = self.after.bind_name(self.names.create_symbol(state, "decay"), decay)
            received = self.dosing.boluses.get(state, ZERO) * decay + produced
            if self.context.plan.solves_steady_states:
                received *= self._declare_accumulation(state, loss)
            name = self.names.get_user_symbol(state)
            self.amounts[state] = self.after.declare(name, received.as_vector("n_steps"))
            self.recurrence.add_carryover(name, {name: decay})

    def _declare_accumulation(self, state: str, loss: StanExpression) -> StanExpression:
        """Declare the geometric series that turns one cycle's input into the steady state."""
        context, block = self.context, self.after
        for name, stan_type, comment in (
            ("step_is_cycle", FLAG, "1 in a dosing cycle that stands for a steady state"),
            ("step_cycle_start", STEP, "the position in step_order before that cycle"),
            ("step_cycle_end", STEP, "the position of its last step"),
        ):
            context.declare_layout_array(name, stan_type.with_shape("n_steps"), comment)
        exponents = (loss * self.steps.length).as_vector("n_steps")[context["step_order"]]
        name = self.names.create_symbol(state, "cumulative_loss")
        cumulative = block.declare(name, build_call("cumulative_sum", exponents))
        total = cumulative[context["step_cycle_end"]] - cumulative[context["step_cycle_start"]]
        total = block.declare(self.names.create_symbol(state, "cycle_loss"), total)
        block.add(NonNegativeCheck(total, NO_STEADY_STATE_MESSAGE))
        is_cycle = context["step_is_cycle"]
        series = -is_cycle / build_call("expm1", -(total + (1 - is_cycle) + 1e-30))
        name = self.names.create_symbol(state, "accumulation")
        return block.declare(name, series + (self._declare_is_solved() - is_cycle))

    def _accumulate_term(
        self, block: StatementList, state: str, label: str, term: StanExpression
    ) -> StanExpression:
        name = self.names.create_symbol(state, label)
        total = self.setup_block.declare(name, ZERO.as_vector(term.size or "n_steps"))
        block.add(Assignment(total, term, "+="))
        return total

    def _integrate_constant_loss(self, turnover: Turnover, production: StanExpression) -> Integral:
        """Mean production, weighted by its decay: exact at a baseline, however long the step."""
        state, block, length = turnover.state, self.derivative_scope.block, self.steps.length
        segments = self.dosing.segments
        name = self.names.create_symbol("k", state)
        loss = segments.block.bind_name(name, segments.emit_value(turnover.loss))
        loss, weight = self._index_by_step(loss), StanExpression(f"{_NODE_WEIGHT}[node]")
        if loss == ZERO:
            mean = self._accumulate_term(block, state, "production", weight * production)
            return ZERO, ONE, length * mean
        index = None
        if loss.size is None and loss.is_autodiff and not length.is_autodiff:
            # One rate serves all subjects, so each distinct length needs its exponentials once.
            length, index = self._declare_distinct_lengths()

        def lift(value: StanExpression) -> StanExpression:
            return value[index] if index else value

        to_last = StanExpression(f"({_NODE_POSITION}[{QUADRATURE_NODES}] - {_NODE_POSITION}[node])")
        name = self.names.create_symbol(state, "weight")
        weight = block.declare(name, weight * build_bolus_response(loss, to_last * length))
        produced = self._accumulate_term(block, state, "production", lift(weight) * production)
        weight_sum = self._accumulate_term(block, state, "weight_sum", weight)
        name = self.names.create_symbol(state, "gain")
        gain = self.after.declare(name, build_infusion_response(loss, length) / weight_sum)
        return loss, lift(build_bolus_response(loss, length)), produced * lift(gain)

    def _declare_distinct_lengths(self) -> tuple[StanExpression, StanExpression]:
        """Declare the distinct step lengths, and each step's index into them."""

        def find_lengths(shard: ShardData) -> tuple[Floats, Ints]:
            return np.unique(shard.layout.arrays["step_length"], return_inverse=True)

        declare = self.context.declare_data
        declare("n_lengths", COUNT, "distinct step lengths", lambda s: len(find_lengths(s)[0]))
        index_type, comment = Index("n_steps", upper="n_lengths"), "into distinct_length"
        return (
            declare("distinct_length", Vector("n_lengths"), "", lambda s: find_lengths(s)[0]),
            declare("step_length_index", index_type, comment, lambda s: find_lengths(s)[1]),
        )

    def _integrate_varying_loss(self, turnover: Turnover, production: StanExpression) -> Integral:
        state, block, length = turnover.state, self.derivative_scope.block, self.steps.length
        stored, loss = {}, self.derivative_scope.emit_vector(turnover.loss)
        for label, value in (("production", production), ("loss", loss)):
            name = self.names.create_symbol(state, label, "by_node")
            self.node_arrays.append(name)
            stored[label] = StanExpression(f"{name}[node]", "n_steps", is_autodiff=True)
            block.add(Assignment(stored[label], value))
        name = self.names.create_symbol(state, "loss_integral")
        loss_integral = StanExpression(name, "n_steps", is_autodiff=True)
        self.varying_losses.append({"integral": loss_integral.text, "loss": self.node_arrays[-1]})
        weight = StanExpression(f"{_NODE_WEIGHT}[node]")
        mean_loss = self._accumulate_term(self.tail_block, state, "loss", weight * stored["loss"])
        surviving = weight * stored["production"] * build_bolus_response(loss_integral, length)
        mean_production = self._accumulate_term(self.tail_block, state, "production", surviving)
        return mean_loss, build_bolus_response(mean_loss, length), length * mean_production


class AdaptiveSolver(NumericalSolver):
    """One call of Stan's solver for each step, on a clock that starts with the step."""

    template = "native/adaptive.j2"
    functions_template = "native/derivative.j2"

    def __post_init__(self) -> None:
        super().__post_init__()
        states, solver = self.context.plan.structure.ode_states, self.context.plan.model.solver
        self.storage = AmountStorage(
            self.dosing, self.setup_block, StanExpression("k", is_int=True)
        )
        self.amounts, step = self.storage.amounts, self.storage.step
        elapsed = StanExpression("elapsed", is_autodiff=True)
        self.arguments: dict[str, StanExpression] = {}
        self.function = f"ode_{solver.method}_tol"
        self.controls = format_solver_controls(solver)

        def add_argument(value: StanExpression, name: str | None = None) -> StanExpression:
            if value.literal_value is not None:
                return value
            source = value.lookup[0] if value.lookup else value
            name = self.names.create_symbol(name or source.text, tag=("argument", value.text))
            name = value.text if value.size is None else name
            self.arguments[name] = value[step]
            return StanExpression(name, is_autodiff=value.is_autodiff)

        def from_segment(value: StanExpression) -> StanExpression:
            return add_argument(value[self.steps.segment])

        def emit_state(state: str) -> StanExpression:
            if state in states:
                value = StanExpression(f"amounts[{states.index(state) + 1}]", is_autodiff=True)
            else:
                value = self.linear.evaluate_at_offset(
                    state, elapsed, add_argument, from_segment, self.derivative_scope.block
                )
            return self.derivative_scope.block.declare(self.names.get_user_symbol(state), value)

        self.derivative_scope = self._create_scope(
            None,
            from_segment,
            lambda: add_argument(self.steps.time, "start_time") + elapsed,
            emit_state,
        )
        self.derivative_scope.is_in_step = lambda: build_binary(
            elapsed, "<=", add_argument(self.steps.length), COMPARISON
        )

        def emit_transit_input(state: str) -> StanExpression:
            if (transit := self.dosing.transits.get(state)) is None:
                return ZERO
            vectors = [*transit.constants, transit.progress]
            pairs = transit.select_pairs(step)
            self.arguments |= {vector.text: vector[pairs] for vector in vectors}
            # A multistep solver may overshoot the step's end, and would then miss a pulse.
            time = build_call("fmin", elapsed, add_argument(self.steps.length))
            progress = transit.progress + time * add_argument(transit.rate)
            outflow = call_library("compute_transit_outflow", *transit.constants, progress)
            return StanExpression(f"sum({outflow})", is_autodiff=True)

        slopes = [
            self.derivative_scope.emit_value(self.derivatives[state])
            + add_argument(self.dosing.rates.get(state, ZERO))
            + emit_transit_input(state)
            for state in states
        ]
        self.slopes, self.length = _format_vector(slopes), self.steps.length[step]
        self.start = _format_vector([*self.storage.build_start_amounts().values()])
        self.end_block = StatementList()
        ends = {state: StanExpression(f"amounts[{k}]") for k, state in enumerate(states, start=1)}
        self.storage.store_amounts(self.end_block, ends)


def _format_vector(values: list[StanExpression]) -> str:
    return f"[{build_call('', *values).text[1:-1]}]'"
