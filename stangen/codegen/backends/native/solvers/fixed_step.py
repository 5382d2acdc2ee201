"""Nonlinear compartments, by one fixed step of every subject at a time."""

from collections.abc import Mapping
from typing import ClassVar

from stangen.codegen.backends.native.solvers.numerical import NumericalSolver
from stangen.codegen.backends.native.solvers.recurrence import BATCH
from stangen.codegen.backends.native.solvers.stage_scope import HoistedTerms, StageScope
from stangen.codegen.backends.native.solvers.storage import Amounts, AmountStorage
from stangen.codegen.stan_ir.expression import ZERO, StanExpression, build_call
from stangen.codegen.stan_ir.statements import Assignment, StatementList
from stangen.codegen.stan_ir.symbols import make_symbol
from stangen.schedule.stan_types import Vector

STEP_ERROR_WEIGHT = "step_error_weight"
_STAGE_POSITION, _STAGE_WEIGHT = make_symbol("stage_position"), make_symbol("stage_weight")


class FixedStepSolver(NumericalSolver):
    """The batch loop. A subclass emits the step, from `start` to the amounts that it returns.

    If the plan estimates step errors, each step is taken whole and in halves. The result is that
    of the halves, plus the difference times a parameter. At 0, the gradient in that parameter is
    the effect of the step's error on the log density.
    """

    template = "native/fixed_step.j2"
    step_template: ClassVar[str]
    method_name: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        plan = self.context.plan
        self.states = plan.structure.ode_states
        self.batch_block, self.end_block = StatementList(), StatementList()
        self.is_doubled = plan.estimates_step_errors
        point_count = 5 if self.is_doubled else 3
        position = StanExpression(f"({1 / (point_count - 1)} * (point - 1))")
        offset = position * self.steps.length
        forcing_scope = self._create_scope(
            "n_steps",
            self._index_by_step,
            lambda: self.steps.time + offset,
            lambda state: self._evaluate_forcing(state, offset, self.hoisted.forcing_scope.block),
        )
        self.hoisted: HoistedTerms = HoistedTerms(forcing_scope, self.setup_block, point_count)
        self.transit_matrices = {
            state: self.hoisted.declare_matrix(
                transit.create_symbol("by_point"), transit.build_step_rates(position)
            )
            for state, transit in self.dosing.transits.items()
        }
        self.storage = AmountStorage(self.dosing, self.setup_block, BATCH)
        self.amounts, self.step = self.storage.amounts, self.storage.step
        self.length, self.time = self.steps.length[self.step], self.steps.time[self.step]
        take_step = self._double_step if self.is_doubled else self._take_step
        self.storage.store_amounts(self.end_block, take_step(self.storage.build_start_amounts()))

    def _emit_step(self) -> Amounts:
        raise NotImplementedError

    def _take_step(self, start: Amounts) -> Amounts:
        self.start = self._declare_batch_values("start", start)
        return self._emit_step()

    def _double_step(self, start: Amounts) -> Amounts:
        """The loop over `part` takes the whole step, then its first half, then its second."""
        self.outer_block, self.whole_block, self.half_block = (StatementList() for _ in range(3))
        whole = self._declare_batch_values("whole", start, self.outer_block)
        halves = self._declare_batch_values("halves", whole, self.outer_block)
        self.time += StanExpression("{0, 0, 0.5}[part]") * self.length
        self.length = StanExpression("{1, 0.5, 0.5}[part]") * self.length
        for state, end in self._take_step(halves).items():
            self.whole_block.add(Assignment(whole[state], end))
            self.half_block.add(Assignment(halves[state], end))
        self.parameters = {STEP_ERROR_WEIGHT: Vector(make_symbol("n_steps"))}
        weight = StanExpression(make_symbol(STEP_ERROR_WEIGHT), "n_steps", True)[self.step]
        return {s: halves[s] + weight * (whole[s] - halves[s]) for s in self.states}

    def _create_stage_scope(
        self, name: str, amounts: Amounts, point: str, position: StanExpression | None = None
    ) -> StageScope:
        """`point` is 1, 2 or 3 for the start, midpoint or end; `position` is 0, 0.5 or 1."""
        position = position or StanExpression(f"(0.5 * ({point}) - 0.5)")
        if self.is_doubled:
            point = f"{{-1, 0, 2}}[part] + {{2, 1, 1}}[part] * ({point})"
        return StageScope(
            self.context,
            name,
            "batch_size",
            segments=self.dosing.segments,
            from_segment=self._index_by_batch,
            emit_time=lambda: self.time + position * self.length,
            emit_state=amounts.__getitem__,
            is_enclosed=True,
            hoisted=self.hoisted,
            forcing_index=f"{self.step}, {point}",
        )

    def _emit_slope(self, scope: StageScope, state: str) -> StanExpression:
        inflow = self.dosing.rates.get(state, ZERO)[self.step]
        return self._emit_varying_slope(scope, state) + inflow

    def _emit_varying_slope(self, scope: StageScope, state: str) -> StanExpression:
        """The slope without infusions, which are constant during a step."""
        slope = scope.emit_vector(self.derivatives[state])
        if matrix := self.transit_matrices.get(state):
            name = self.dosing.transits[state].create_symbol(scope.name)
            slope += scope.read_forcing(name, matrix)
        return slope

    def _index_by_batch(self, value: StanExpression) -> StanExpression:
        batch_value = value[self.steps.segment[self.step]]
        if value.size and value.is_autodiff:
            name = self.names.create_symbol(value.text, "batch")
            return self.batch_block.bind_name(name, batch_value)
        return batch_value

    def _declare_batch_values(
        self, suffix: str, values: Mapping[str, StanExpression], block: StatementList | None = None
    ) -> Amounts:
        return {
            state: (block or self.batch_block).declare(
                self.names.create_symbol(state, suffix), value.as_vector("batch_size")
            )
            for state, value in values.items()
        }


class RungeKuttaSolver(FixedStepSolver):
    """The classical fourth-order method."""

    step_template = "native/runge_kutta.j2"
    method_name = "Runge-Kutta"
    transformed_data_template = "native/runge_kutta_data.j2"
    transformed_data: ClassVar = {"stage_position": Vector(4), "stage_weight": Vector(4)}

    def _emit_step(self) -> Amounts:
        self.accumulation_block, self.next_stage_block = StatementList(), StatementList()
        self.stage = self._declare_batch_values("stage", self.start)
        end = self._declare_batch_values("end", self.start)
        position = StanExpression(f"{_STAGE_POSITION}[stage]")
        scope = self._create_stage_scope("stage", self.stage, "1 + stage %/% 2", position)
        self.derivative_scope = scope
        weight = StanExpression(f"{_STAGE_WEIGHT}[stage]") * self.length
        advance = StanExpression(f"{_STAGE_POSITION}[stage + 1]") * self.length
        for state in self.states:
            name = self.names.create_symbol(f"d{state}", "dt")
            slope = scope.block.declare(name, self._emit_slope(scope, state))
            value = build_call("fma", weight, slope, end[state])
            self.accumulation_block.add(Assignment(end[state], value))
            value = build_call("fma", advance, slope, self.start[state])
            self.next_stage_block.add(Assignment(self.stage[state], value))
        return end
