"""Stiff compartments, by linearly implicit steps: the L-stable, third-order method RODAS3.

With h the step length, J the Jacobian and d = h df/dt at the start y, each stage solves
(2 / h - J) k = r for the right-hand side

    r1 = f(y) + d / 2
    r2 = f(y) + 3 d / 2 + 4 k1 / h
    r3 = f(y + 2 k1) + (k1 - k2) / h
    r4 = f(y + 2 k1 + k3) + (k1 - k2 - 8 k3 / 3) / h

The last two evaluate f at the end of the step. The result is y + 2 k1 + k3 + k4.
"""

from stangen.codegen.backends.native.solvers.elimination import factorize_matrix
from stangen.codegen.backends.native.solvers.fixed_step import FixedStepSolver
from stangen.codegen.backends.native.solvers.storage import Amounts
from stangen.codegen.stan_ir.expression import ONE, ZERO, StanExpression, build_call
from stangen.codegen.stan_ir.statements import Assignment, StatementList
from stangen.model.dose_history import is_clock
from stangen.model.structure.jacobian import Jacobian
from stangen.model.structure.signs import find_nonnegative_states


class RosenbrockSolver(FixedStepSolver):
    step_template = "native/rosenbrock.j2"
    method_name = "Rosenbrock (RODAS3)"

    def _emit_step(self) -> Amounts:
        comment = "an empty step changes nothing"
        rate = build_call("inv", self.length + 1e-30)
        self.inverse_length = self.batch_block.declare("inverse_length", rate, comment)
        self.stage = self._declare_batch_values("stage", self.start)
        # Ranges are checked on the solution: a stage of a stiff step may overshoot them.
        self.derivative_scope = scope = self._create_stage_scope("initial", self.start, "1", ZERO)
        jacobian = Jacobian(self.context.plan.model, self.states)
        scope.labels = jacobian.labels
        slopes = {state: self._emit_slope(scope, state) for state in self.states}
        self.slope = self._declare_batch_values("slope", slopes, scope.block)
        scope.block.set_heading("The LU factors of 2 / step_length - Jacobian, without its zeros")
        entries = {key: scope.emit_value(entry) for key, entry in jacobian.entries.items()}
        diagonal = dict.fromkeys(self.states, 2 * self.inverse_length)
        factors = factorize_matrix(scope.block, self.names, diagonal, entries)

        self.drift = self._declare_drift()
        empty = dict.fromkeys(self.states, ZERO)
        self.first_increment, self.increment = (
            self._declare_batch_values(suffix, empty) for suffix in ("k1", "k")
        )
        self.correction = self._declare_batch_values(
            "correction", {s: 0.5 * self.drift.get(s, ZERO) for s in self.states}, scope.block
        )
        self.stage_scope = self._create_stage_scope("stage", self.stage, "3", ONE)
        self.solve_block = StatementList()
        for state, slope in self.slope.items():
            self.stage_scope.block.add(Assignment(slope, self._emit_slope(self.stage_scope, state)))
            self.solve_block.add(Assignment(self.increment[state], slope + self.correction[state]))
        factors.solve_in_place(self.solve_block, self.increment)
        self.update_blocks = self._build_stage_updates()
        nonnegative = find_nonnegative_states(self.context.plan.model)
        ends = {state: self.stage[state] + self.increment[state] for state in self.states}
        if nonnegative & ends.keys():
            self.end_block.set_heading(
                "Only too long a step makes an amount negative, where a binding equilibrium has a "
                "second root. abs returns it to the right one."
            )
        return {s: build_call("abs", end) if s in nonnegative else end for s, end in ends.items()}

    def _declare_drift(self) -> Amounts:
        """Declare h df/dt, from a parabola through f at the start, midpoint and end."""
        model, self.drift_scope = (
            self.context.plan.model,
            self._create_stage_scope("shifted", self.start, "point"),
        )
        forced = [
            state
            for state in self.states
            if state in self.transit_matrices
            or any(
                is_clock(ref) or (ref.kind == "state" and ref.name not in self.states)
                for ref in model.collect_dependencies([self.derivatives[state]])
            )
        ]
        drift = self._declare_batch_values("drift", dict.fromkeys(forced, ZERO))
        for state in forced:
            slope = self._emit_varying_slope(self.drift_scope, state)
            weighted = StanExpression("{-3.0, 4.0, -1.0}[point]") * slope
            self.drift_scope.block.add(Assignment(drift[state], weighted, "+="))
        return drift

    def _build_stage_updates(self) -> list[StatementList]:
        """Return what follows each of the first three stages."""
        first, second, third = blocks = [StatementList() for _ in range(3)]
        rate = self.inverse_length
        for state in self.states:
            k, k1 = self.increment[state], self.first_increment[state]
            stage, correction = self.stage[state], self.correction[state]
            first.add(Assignment(k1, k))
            first.add(Assignment(correction, 4 * rate * k + 1.5 * self.drift.get(state, ZERO)))
            second.add(Assignment(stage, build_call("fma", 2.0, k1, self.start[state])))
            second.add(Assignment(correction, rate * (k1 - k)))
            third.add(Assignment(stage, stage + k))
            third.add(Assignment(correction, build_call("fma", -8 * rate / 3, k, correction)))
        return blocks
