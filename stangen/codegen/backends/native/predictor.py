"""The native backend's `predict` function."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stangen.codegen.backends.native.dosing import Dosing
from stangen.codegen.backends.native.solver_function import (
    SolverFunction,
    get_declared_types,
    split_solver_statements,
)
from stangen.codegen.backends.native.solvers.fixed_step import RungeKuttaSolver
from stangen.codegen.backends.native.solvers.linear import (
    ClosedFormSolver,
    LinearSolver,
)
from stangen.codegen.backends.native.solvers.matrix_exponential import MatrixExponentialSolver
from stangen.codegen.backends.native.solvers.numerical import (
    AdaptiveSolver,
    NumericalSolver,
    QuadratureSolver,
)
from stangen.codegen.backends.native.solvers.rosenbrock import RosenbrockSolver
from stangen.codegen.data_variables import CodegenContext
from stangen.codegen.functions import infer_signature
from stangen.codegen.likelihood import EndpointEmitter
from stangen.codegen.predict import (
    Predictor,
    add_range_checks,
    build_index_range,
    build_outputs,
    create_segment_scope,
    emit_endpoint_outputs,
)
from stangen.codegen.scope import EmitScope
from stangen.codegen.stan_ir.expression import ZERO, StanExpression
from stangen.codegen.stan_ir.statements import Assignment, PassResult, StatementList
from stangen.codegen.templates import render_statements, render_template
from stangen.model.structure.analysis import SolverKind
from stangen.schedule.stan_types import Index, StanType, Vector

LINEAR_SOLVERS: dict[SolverKind, type[LinearSolver]] = {
    SolverKind.CLOSED_FORM: ClosedFormSolver,
    SolverKind.MATRIX_EXPONENTIAL: MatrixExponentialSolver,
}
NUMERICAL_SOLVERS: dict[SolverKind, type[NumericalSolver]] = {
    SolverKind.QUADRATURE: QuadratureSolver,
    SolverKind.RUNGE_KUTTA: RungeKuttaSolver,
    SolverKind.ROSENBROCK: RosenbrockSolver,
    SolverKind.ADAPTIVE: AdaptiveSolver,
}


@dataclass(frozen=True)
class ObservedAmount:
    """A compartment's amount at an endpoint's rows: one part of the result of `solve_amounts`."""

    rows: EndpointEmitter
    state: str
    symbol: str  # its variable in `predict`
    value: StanExpression  # its expression in `solve_amounts`
    index_range: StanExpression


class NativePredictor(Predictor):
    template = "native/function.j2"
    functions_template = "native/solver.j2"

    def __init__(self, context: CodegenContext, endpoints: Sequence[EndpointEmitter]) -> None:
        self.context, self.plan = context, context.plan
        structure = self.plan.structure
        self.segments = create_segment_scope(context)
        if self.plan.estimated_switch_times:
            self.segments.block.declare(
                "breakpoint_time", StanExpression("segment_end", "n_breakpoints")
            )
        individual_values = get_declared_types(self.segments.block)
        self.dosing = Dosing(context, self.segments)
        self.segments.block.set_heading("Rate constants")
        self.linear_solver = LINEAR_SOLVERS[structure.linear_solver](self.dosing)
        self.can_tie = self.linear_solver.can_tie
        self.numerical_solver = solver = None
        if structure.numerical_solver:
            assert isinstance(self.linear_solver, ClosedFormSolver)
            solver = NUMERICAL_SOLVERS[structure.numerical_solver](self.linear_solver)
            self.numerical_solver = solver
            self.transformed_data_template = solver.transformed_data_template
            self.transformed_data = solver.transformed_data
            self.parameters = solver.parameters
        self.segments.block.set_heading("")
        self.outputs, self.size = build_outputs(endpoints)
        self.amounts: list[ObservedAmount] = []
        self._amount_scopes: dict[EndpointEmitter, EmitScope] = {}
        arguments = self.segments, self.outputs, self._request_amount
        self.endpoint_scopes = [(e, emit_endpoint_outputs(e, *arguments)) for e in endpoints]
        scope = solver.derivative_scope if solver else None
        add_range_checks(self.segments, self.dosing.modifiers, self.endpoint_scopes, scope)
        self.amount_scopes = list(self._amount_scopes.items())
        self.amount_count = " + ".join(amount.rows.size for amount in self.amounts)
        self._store_amounts()
        model_code = "".join(render_statements(s.block) for _, s in self.endpoint_scopes)
        self.model_block, self.solver_block = split_solver_statements(
            self.segments.block, individual_values, model_code
        )
        self.result = self._pop_single_output()
        self.solver_function: SolverFunction | None = None

    def render_functions(self, scope: Mapping[str, object], types: Mapping[str, StanType]) -> str:
        if self.amounts:
            body, variables = (
                render_template("native/solver_body.j2", scope),
                self.context.data_variables,
            )
            individual_values = get_declared_types(self.model_block)
            signature = infer_signature(body, individual_values | dict(types), variables)

            def describe_argument(symbol: str) -> str:
                if symbol in individual_values:
                    return "its value in each segment, from predict"
                if symbol in variables:
                    return variables[symbol].comment or "see the data block"
                return "the model's variable of that name"

            comments = {symbol: describe_argument(symbol) for symbol in signature.arguments}
            self.solver_function = SolverFunction(body, signature, comments)
        return super().render_functions(scope, types)

    def _pop_single_output(self) -> StanExpression | None:
        """If `predict` ends by assigning its only output, remove that statement for a return."""
        if len(self.endpoint_scopes) == len(self.outputs) == 1:
            statements = self.endpoint_scopes[0][1].block.statements
            if isinstance(last := statements[-1], Assignment):
                statements.pop()
                return last.value
        return None

    def _store_amounts(self) -> None:
        solved = StanExpression("solved", "n_solved", is_autodiff=True)
        for amount in self.amounts:
            block = self._amount_scopes[amount.rows].block
            target = solved[amount.index_range] if self.amounts[1:] else solved
            if self.can_tie:
                name = self.context.symbols.create_symbol(amount.state, "at_node")
                block.add(PassResult(target, block.declare(name, amount.value)))
            else:
                block.add(Assignment(target, amount.value))

    def _request_amount(
        self, rows: EndpointEmitter, scope: EmitScope, state: str
    ) -> StanExpression:
        """Make the amount in `state` at these rows a result of `solve_amounts`."""
        parts = (state, "amount") if rows.is_only_endpoint else (rows.name, state, "amount")
        symbol = self.context.symbols.create_symbol(*parts)
        if all(amount.symbol != symbol for amount in self.amounts):
            if rows not in self._amount_scopes:
                self._amount_scopes[rows] = replace(scope, block=StatementList())
            value = self._emit_amount(rows, self._amount_scopes[rows], state)
            if value == ZERO:
                return value
            index_range = build_index_range([*(a.rows.size for a in self.amounts), rows.size])
            value = value.as_vector(rows.size)
            self.amounts.append(ObservedAmount(rows, state, symbol, value, index_range))
        return StanExpression(symbol, rows.size, is_autodiff=True)

    def _emit_amount(self, rows: EndpointEmitter, scope: EmitScope, state: str) -> StanExpression:
        comment = (
            "the latest step" if self.plan.samples_between_steps else "the step that ends at it"
        )
        step = rows.declare_layout_data("step", Index(upper="n_steps"), comment)
        if self.plan.samples_between_steps:
            assert isinstance(self.linear_solver, ClosedFormSolver)
            offset = rows.declare_layout_data("offset", Vector(), "time since that step")
            value = self.linear_solver.evaluate_at_offset(
                state, offset, lambda vector: vector[step], scope.from_segment, scope.block
            )
        elif self.numerical_solver and state in self.numerical_solver.amounts:
            value = self.numerical_solver.amounts[state][step]
        else:
            value = self.linear_solver.get_amount(state)[step]
        return value
