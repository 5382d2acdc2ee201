"""Solvers for linear compartments: amounts = carryover from the previous step + step inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from stangen.codegen.backends.native.dosing import Dosing
from stangen.codegen.backends.native.solvers.modes import Mode, Modes, RateConstants
from stangen.codegen.backends.native.solvers.recurrence import Recurrence
from stangen.codegen.stan_ir.expression import (
    ONE,
    ZERO,
    StanExpression,
    build_bolus_response,
    build_call,
    build_infusion_response,
    build_sum,
    call_library,
)
from stangen.codegen.stan_ir.statements import StatementList
from stangen.model import tree
from stangen.model.structure.analysis import get_ancestors

type Lift = Callable[[StanExpression], StanExpression]
type ModeAmounts = dict[Mode, StanExpression]


@dataclass(eq=False)
class LinearSolver:
    """The base of the linear solvers: the inputs, and the compartments reachable from them."""

    template: ClassVar[str]  # what precedes `block` in the predict function
    dosing: Dosing
    can_tie: bool = False  # the solution divides by differences of rates
    block: StatementList = field(default_factory=StatementList)
    after: StatementList = field(default_factory=StatementList)

    def __post_init__(self) -> None:
        dosing, segments = self.dosing, self.dosing.segments
        self.context, self.steps = dosing.context, dosing.steps
        self.plan, self.names = self.context.plan, self.context.symbols
        self.network = self.plan.structure.network
        self.rates = RateConstants(self.network, self.names, segments.block, segments.emit_value)
        self.recurrence = Recurrence(dosing)
        self.inflow = {
            state: dosing.rates.get(state, ZERO)
            + self.index_by_step(segments.emit_value(self.network.sources.get(state, tree.ZERO)))
            for state in self.network.states
        }
        inputs = {*dosing.targets, *dosing.boluses, *self.network.sources}
        self.input_states = [state for state in self.network.states if state in inputs]
        self.upstream = get_ancestors(self.network)
        self.states = [s for s in self.network.states if self.upstream[s] & inputs]
        self.amounts: dict[str, StanExpression] = {}

    def index_by_step(self, value: StanExpression) -> StanExpression:
        return value[self.steps.segment]

    def get_amount(self, state: str) -> StanExpression:
        """Return the amount in `state` at the end of each step."""
        return self.amounts.get(state, ZERO)


class ClosedFormSolver(LinearSolver):
    """With constant rates each mode decays independently; otherwise amounts are carried over."""

    template = "native/closed_form.j2"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.coefficient_block = StatementList()
        components = [c for c in self.plan.structure.components if c[0] in self.states]
        self.modes = Modes(self.rates, components, self.coefficient_block)
        self.can_tie = self.modes.can_tie
        self.block.set_heading("Decay factor exp(-rate * step_length) of each mode")
        self.decay: ModeAmounts = {}
        for mode in sorted(self.modes.rate, key=lambda mode: components.index(mode[0])):
            decay = build_bolus_response(self._get_step_rate(mode), self.steps.length)
            self.decay[mode] = self._bind_mode_value("decay", mode, decay)
        self.block.set_heading("Amount in each mode at the end of a step, from that step's inputs")
        self.mode_amounts = {s: self._declare_mode_amounts(s) for s in self.input_states}
        if self.plan.has_constant_rates:
            for amounts in self.mode_amounts.values():
                for mode, amount in amounts.items():
                    self.recurrence.add_carryover(amount.text, {amount.text: self.decay[mode]})
        else:
            self._carry_amounts()

    def _bind_mode_value(self, suffix: str, mode: Mode, value: StanExpression) -> StanExpression:
        return self.block.bind_name(self.modes.create_symbol(mode, suffix), value)

    def _get_step_rate(self, mode: Mode) -> StanExpression:
        rate = self.index_by_step(self.modes.rate[mode])
        is_reused = not self.plan.uses_superposition and (self.plan.has_resets or self.dosing.rates)
        return self._bind_mode_value("step_rate", mode, rate) if is_reused else rate

    def _declare_mode_amounts(self, origin: str) -> ModeAmounts:
        sum_inputs = (
            self._superpose_doses if self.plan.uses_superposition else self._sum_step_inputs
        )
        suffix = (
            ("mode_amount",) if len(self.input_states) == 1 else ("mode_amount", "from", origin)
        )
        return {
            mode: self.block.declare(
                self.modes.create_symbol(mode, *suffix),
                sum_inputs(origin, mode).as_vector("n_steps"),
            )
            for mode in self.modes.list_modes(origin)
        }

    def _superpose_doses(self, origin: str, mode: Mode) -> StanExpression:
        context, dosing = self.context, self.dosing
        rate = self.modes.rate[mode][dosing.segment]
        series_sum = ONE
        if self.plan.uses_geometric_series:
            rate = self._bind_mode_value("dose_rate", mode, rate)
            arguments = (
                rate.as_vector("n_doses"),
                context["dose_series_interval"],
                context["dose_series_duration"],
            )
            series_sum = call_library("geometric_sum", *arguments)
        amounts = dosing.fraction * dosing.get_bolus_amounts(origin)
        amounts = self.block.bind_name(self.names.create_symbol(origin, "dose"), amounts)
        response = build_bolus_response(rate, dosing.elapsed) * series_sum
        if len(self.input_states) > 1:
            response = self._bind_mode_value("dose_decay", mode, response)
        indices = context["diagonal_start"], context["step_group_rank"]
        call = call_library("sum_by_group", (amounts * response).as_vector("n_doses"), *indices)
        return StanExpression(call.text, "n_steps", call.is_autodiff)

    def _sum_step_inputs(self, origin: str, mode: Mode) -> StanExpression:
        rate = self._get_step_rate(mode)
        bolus = self.dosing.boluses.get(origin, ZERO) * self.decay[mode]
        received = bolus + self.inflow[origin] * build_infusion_response(rate, self.steps.length)
        if received == self.dosing.boluses.get(origin):
            # Optimised Stan would share the two vectors, and the recurrence changes this one.
            received += ZERO.as_vector("n_steps")
        if self.plan.sums_steady_states:
            return received / -build_call("expm1", -self.steps.ss_interval * (rate + 1e-30))
        return received

    def _combine_modes(
        self,
        target: str,
        mode_amounts: Mapping[str, ModeAmounts],
        block: StatementList | None = None,
    ) -> StanExpression:
        """Return the amount in `target`, from the amount in each mode of each origin.

        Subexpressions that several targets share are declared once in `block`, if it is given.
        """
        modes, base, terms = self.modes, self.modes.get_base_mode(target), []
        for origin in (state for state in mode_amounts if state in self.upstream[target]):
            weight = mode_amounts[origin]
            terms += [weight[base]] if origin == target else []
            for mode in (m for m in modes.list_modes(origin, target) if m != base):
                difference = weight[mode] - weight[base]
                if block and weight[mode].literal_value is None:
                    parts = weight[mode].text, "minus", modes.get_label(base)
                    name = self.names.create_symbol(*parts, tag=base)
                    difference = block.bind_name(name, difference)
                terms.append(self._get_step_coefficient(origin, target, mode, block) * difference)
        return build_sum(terms)

    def _get_step_coefficient(
        self, origin: str, target: str, mode: Mode, block: StatementList | None
    ) -> StanExpression:
        coefficient = self.modes.get_coefficient(origin, target, mode)
        if block and origin in self.input_states and coefficient.size:
            name = self.names.create_symbol(coefficient.text, "step", tag=block is self.after)
            return block.bind_name(name, self.index_by_step(coefficient))
        return self.index_by_step(coefficient)

    def _carry_amounts(self) -> None:
        block = self.block
        block.set_heading("Amounts at the end of each step, from that step's inputs")
        for target in self.states:
            value = self._combine_modes(target, self.mode_amounts, block).as_vector("n_steps")
            self.amounts[target] = block.declare(self.names.get_user_symbol(target), value)
        block.set_heading(
            "Transition matrix: a_to_b is the fraction of the amount in a that a step moves to b"
        )
        for target in self.states:
            carried = {
                self.names.get_user_symbol(origin): block.bind_name(
                    self.names.create_symbol(origin, "to", target),
                    self._combine_modes(target, {origin: self.decay}, block),
                )
                for origin in self.states
                if origin in self.upstream[target]
            }
            self.recurrence.add_carryover(self.names.get_user_symbol(target), carried)

    def get_amount(self, state: str) -> StanExpression:
        if self.plan.has_constant_rates and state in self.states:
            value = self._combine_modes(state, self.mode_amounts)
            return self.after.declare(self.names.get_user_symbol(state), value)
        return super().get_amount(state)

    def _declare_start_amounts(self) -> dict[str, ModeAmounts]:
        """Declare the amount in each mode at the start of each step, after any bolus."""

        def declare_start(end_amount: StanExpression, origin: str) -> StanExpression:
            value = self.steps.carryover * end_amount[self.context["step_previous"]]
            name = self.names.create_symbol(end_amount.text, "start")
            return self.after.declare(name, value + self.dosing.boluses.get(origin, ZERO))

        if self.plan.has_constant_rates:
            return {
                o: {m: declare_start(amount, o) for m, amount in amounts.items()}
                for o, amounts in self.mode_amounts.items()
            }
        return {
            s: dict.fromkeys(self.modes.list_modes(s), declare_start(self.amounts[s], s))
            for s in self.states
        }

    def evaluate_at_offset(
        self, target: str, offset: StanExpression, lift: Lift, lift_rate: Lift, block: StatementList
    ) -> StanExpression:
        """Return the amount at `offset` from a step's start, or its end if samples lie between."""
        if target not in self.states:
            return ZERO
        modes, base = self.modes, self.modes.get_base_mode(target)

        def sum_modes(
            label: str,
            mode_amounts: Mapping[str, ModeAmounts],
            build_response: Callable[..., StanExpression],
        ) -> StanExpression:
            def evaluate_mode(mode: Mode) -> StanExpression:
                name = self.names.create_symbol(modes.get_label(mode), label, tag=(mode, "later"))
                return block.bind_name(name, build_response(lift_rate(modes.rate[mode]), offset))

            origins = [origin for origin in mode_amounts if origin in self.upstream[target]]
            if not origins:
                return ZERO
            amplitudes = {}
            for mode in dict.fromkeys(m for o in origins for m in modes.list_modes(o, target)):
                if mode != base:
                    parts = (
                        self._get_step_coefficient(origin, target, mode, self.after)
                        * mode_amounts[origin][mode]
                        for origin in origins
                        if mode in modes.list_modes(origin, target)
                    )
                    mode_label = modes.get_label(mode)
                    name = self.names.create_symbol(target, label, "by", mode_label, tag=mode)
                    amplitudes[mode] = self.after.bind_name(name, build_sum(parts))
            # Computed as a remainder, so that the terms sum to exactly 0 just after an oral dose.
            remainder = self._combine_modes(target, mode_amounts, self.after) - build_sum(
                amplitudes.values()
            )
            name = self.names.create_symbol(target, label, "by", modes.get_label(base), tag=base)
            remainder = self.after.bind_name(name, remainder)
            others = build_sum(
                lift(amplitude) * evaluate_mode(mode) for mode, amplitude in amplitudes.items()
            )
            return lift(remainder) * evaluate_mode(base) + others

        if self.plan.samples_between_steps:
            return sum_modes("decay_factor", self.mode_amounts, build_bolus_response)
        inflows = {
            o: dict.fromkeys(modes.list_modes(o), u) for o, u in self.inflow.items() if u != ZERO
        }
        decayed = sum_modes("decay_factor", self._declare_start_amounts(), build_bolus_response)
        return decayed + sum_modes("inflow", inflows, build_infusion_response)
