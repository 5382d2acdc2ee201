"""The steady state of nonlinear compartments: the troughs that one dosing cycle reproduces."""

from dataclasses import dataclass, field

from stangen.codegen.backends.native.dosing import Dosing
from stangen.codegen.backends.native.solvers.elimination import factorize_matrix
from stangen.codegen.scope import EmitScope
from stangen.codegen.stan_ir.expression import (
    ZERO,
    StanExpression,
    build_call,
    build_index_array,
    build_product,
    build_sum,
    call_library,
)
from stangen.codegen.stan_ir.statements import Assignment, NonNegativeCheck, StatementList
from stangen.model import tree
from stangen.model.structure.analysis import find_upstream_states
from stangen.schedule.cycles import NO_STEADY_STATE_MESSAGE
from stangen.schedule.stan_types import COUNT, Index, StanType, Vector

# Fractions of a trough for the Jacobian's finite differences. An adaptive solver's are noisier.
_FIXED_STEP_SHIFT, _ADAPTIVE_SHIFT = 1e-5, 1e-3
_TOLERANCE = 1e-4  # of the last Newton step, which leaves about its square
_SLOT, _STEP = Index(upper="n_slots"), Index(upper="n_steps")
# Each count with its comment, and the arrays of that length.
_SLOT_ARRAYS: dict[tuple[str, str], dict[str, tuple[StanType, str]]] = {
    ("n_slots", "the troughs of every copy of every cycle, then the solver's steps by batch"): {
        "slot_step": (_STEP, "the step that it holds the result of"),
        "slot_previous": (_SLOT, "where that step starts from"),
    },
    ("n_cycles", "dosing cycles that stand for steady states"): {
        "cycle_segment": (Index(upper="n_segments"), "whose parameters drive it"),
    },
    ("n_copies", "the cycles, and then again with each compartment perturbed"): {
        "copy_cycle": (Index(upper="n_cycles"), ""),
        "copy_end_slot": (_SLOT, "its last step"),
    },
    ("n_newton_steps", "iterations for each steady state"): {
        "newton_damping": (Vector(lower=0), "a step advances by at most 1 + 1 / this many cycles"),
    },
}


@dataclass(eq=False)
class NewtonIteration:
    """Newton's method on the troughs, around the batch loop.

    Each sweep advances every cycle from its troughs, and also from each perturbed trough. The
    damping starts with a plain cycle and then fades, so the troughs approach the steady state
    that repeated doses reach, and a conserved total keeps its initial value.
    """

    dosing: Dosing
    setup_block: StatementList
    check_block: StatementList
    start_block: StatementList = field(default_factory=StatementList)  # begins every sweep
    update_block: StatementList = field(default_factory=StatementList)
    limit_block: StatementList = field(default_factory=StatementList)  # in the early sweeps

    def __post_init__(self) -> None:
        self.context = context = self.dosing.context
        self._declare_slot_data()
        states, block = context.plan.structure.ode_states, self.update_block
        self.slot_amounts = {
            s: self._declare(self.setup_block, ZERO.as_vector("n_slots"), s, "by_slot")
            for s in states
        }
        troughs = self._declare_initial_troughs()
        fraction = _FIXED_STEP_SHIFT if context.plan.structure.uses_fixed_grid else _ADAPTIVE_SHIFT
        shifts, ends, corrections = {}, {}, {}
        for copy, (state, amounts) in enumerate(self.slot_amounts.items(), start=1):
            shift = fraction * build_call("abs", troughs[state]) + 1e-30
            shifts[state] = self._declare(self.start_block, shift, state, "shift")
            copies = build_index_array(f"1 : {context['n_copies']}", "n_copies")
            self.start_block.add(Assignment(amounts[copies], troughs[state][context["copy_cycle"]]))
            self.start_block.add(
                Assignment(amounts[self._locate_copy(copy)], troughs[state] + shifts[state])
            )
            ends[state] = self._declare(block, self._get_cycle_ends(state, 0), state, "cycle_end")
            residual = ends[state] - troughs[state]
            corrections[state] = self._declare(block, residual, state, "correction")
        upstream = find_upstream_states(context.plan.model)
        responses = {
            (row, column): self._get_cycle_ends(row, copy) - ends[row]
            for row in states
            for copy, column in enumerate(states, start=1)
            if column in upstream[row]
        }
        gain = block.declare("gain", 1 + context["newton_damping"][StanExpression("sweep")])
        diagonal = {state: gain * shift for state, shift in shifts.items()}
        factors = factorize_matrix(block, context.symbols, diagonal, responses)
        factors.solve_in_place(block, corrections)
        for state, correction in corrections.items():
            block.add(Assignment(correction, diagonal[state] * correction))
            block.add(Assignment(troughs[state], troughs[state] + correction))
            self._limit_overshoot(state, troughs[state], ends[state])
        stability = build_product(factors.inverse_pivots[s] * shifts[s] for s in states)
        self._check_convergence(troughs, corrections, stability)

    def _declare(self, block: StatementList, value: StanExpression, *parts: str) -> StanExpression:
        return block.declare(self.context.symbols.create_symbol(*parts, tag="newton"), value)

    def _declare_slot_data(self) -> None:
        context = self.context
        for (count, comment), arrays in _SLOT_ARRAYS.items():
            context.declare_array_count(count, next(iter(arrays)), comment)
            for name, (stan_type, comment) in arrays.items():
                context.declare_layout_array(name, stan_type.with_shape(count), comment)
        context.declare_layout_array("step_slot", _SLOT.with_shape("n_steps"), "holds its result")
        context.declare_data(
            "n_slot_batches",
            COUNT,
            "those of the cycles, then those of the other steps",
            lambda shard: len(shard.layout.arrays["slot_batch_start"]) - 1,
        )
        context.declare_data(
            "n_cycle_batches", COUNT, "", lambda s: int(s.layout.arrays["cycle_batch_count"])
        )
        offsets = Index("n_slot_batches + 1", upper="n_slots + 1")
        context.declare_layout_array("slot_batch_start", offsets, "where each batch begins")

    def _declare_initial_troughs(self) -> dict[str, StanExpression]:
        context = self.context
        scope = EmitScope(
            context,
            "cycle",
            "n_cycles",
            self.setup_block,
            segments=self.dosing.segments,
            from_segment=lambda value: value[context["cycle_segment"]],
            emit_time=lambda: ZERO,
        )
        initial = {s: context.plan.initial.get(s, tree.ZERO) for s in self.slot_amounts}
        return {
            state: self._declare(self.setup_block, scope.emit_vector(expr), state, "trough")
            for state, expr in initial.items()
        }

    def _locate_copy(self, copy: int) -> StanExpression:
        count = self.context["n_cycles"]
        offsets = {0: "0", 1: f"{count}"}
        before, last = (offsets.get(k, f"{k} * {count}") for k in (copy, copy + 1))
        return build_index_array(f"{before} + 1 : {last}".removeprefix("0 + "), "n_cycles")

    def _get_cycle_ends(self, state: str, copy: int) -> StanExpression:
        return self.slot_amounts[state][self.context["copy_end_slot"][self._locate_copy(copy)]]

    def _limit_overshoot(self, state: str, trough: StanExpression, end: StanExpression) -> None:
        shortfall = self._declare(self.limit_block, 0.1 * end - trough, state, "shortfall")
        is_limited = call_library("is_positive", end * shortfall)
        self.limit_block.add(Assignment(trough, trough + is_limited * shortfall))

    def _check_convergence(
        self,
        troughs: dict[str, StanExpression],
        corrections: dict[str, StanExpression],
        stability: StanExpression,
    ) -> None:
        """One check after the loop, as stanli builds a separate program for each branch."""
        block, ones = self.update_block, StanExpression("1").as_vector("n_cycles")
        sizes = {state: build_call("abs", trough) for state, trough in troughs.items()}
        total = block.declare("trough_total", build_sum(sizes.values()) + 1e-30)
        excess = build_sum(
            build_call("square", corrections[state] / (size + 1e-6 * total))
            for state, size in sizes.items()
        )
        checks = {
            "newton_stability": (stability, "the steady state of a dose with SS is unstable"),
            "newton_margin": (_TOLERANCE**2 - excess, NO_STEADY_STATE_MESSAGE),
        }
        for name, (value, message) in checks.items():
            variable = self.setup_block.declare(name, ones)
            block.add(Assignment(variable, value))
            self.check_block.add(NonNegativeCheck(variable, message))
