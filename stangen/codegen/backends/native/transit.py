"""Savic's transit model as an input rate: a gamma density for each dose that is in transit.

A dose's progress is the integral of 1 / mean time since it entered, so a change of the mean time
acts on the drug in transit as it does in a chain of compartments. The count is set at entry.
"""

from dataclasses import dataclass

from stangen.codegen.data_variables import CodegenContext
from stangen.codegen.stan_ir.expression import (
    ONE,
    StanExpression,
    build_call,
    build_index_array,
    call_library,
)
from stangen.codegen.stan_ir.statements import NonNegativeCheck, StatementList
from stangen.schedule.delays import TRANSIT_TAIL_EXPONENT
from stangen.schedule.layout_variables import FLAG, STEP
from stangen.schedule.stan_types import Index, StanType, Vector
from stangen.schedule.transit import get_pair_array_name

_MAX_PULSE_DISTANCE = 4  # in SDs of the delay, from its mean to the ends of the step around it


@dataclass(frozen=True)
class TransitDoses:
    """The doses' values, and those of the steps, from which every transit input is computed.

    Attributes:
        is_entered: 0 for a candidate that enters under other parameters. None if the data fix the
            step in which each dose enters.
    """

    count: StanExpression
    fraction: StanExpression
    entry_time: StanExpression
    is_entered: StanExpression | None
    step_time: StanExpression
    step_length: StanExpression


class TransitInput:
    """The rate at which doses reach one compartment.

    Attributes:
        constants: By pair, the arguments of `compute_transit_outflow` that hold for a whole step.
        progress: By pair, at the start of the step.
        rate: By step, the progress per unit of time.
    """

    def __init__(
        self,
        context: CodegenContext,
        block: StatementList,
        state: str,
        mean_time: StanExpression,
        doses: TransitDoses,
    ) -> None:
        self.context, self.block, self.state = context, block, state
        self._declare_pair_data()
        block.set_heading(
            f"Transit into {state}, for each pair of a dose and a step in which it may be in "
            "transit. Its progress is the time since it entered, in mean transit times."
        )
        step_time = mean_time[context["step_segment"]].as_vector("n_steps")
        self.rate = self._declare("rate", build_call("inv", step_time), "by step")
        rate = self._declare("pair_rate", self.rate[self.step])
        length = doses.step_length[self.step]
        age = self._declare("age", doses.step_time[self.step] - doses.entry_time[self.dose])
        is_active = ONE
        if doses.is_entered:
            has_entered = call_library("is_positive", age + 0.5 * length)
            is_active = self._declare("is_active", doses.is_entered[self.dose] * has_entered)
        self.advance = self._declare("advance", is_active * length * rate, "during the step")
        progress = is_active * self._build_progress(age, rate) + 1e-10
        comment = "as the step begins; 1e-10 keeps its logarithm finite"
        self.progress = self._declare("progress", progress, comment)
        shape = self._declare("shape", (doses.count + 1).as_vector("n_doses"), "by dose")
        log_scale = shape * build_call("log", shape) - build_call("lgamma", shape)
        weight = is_active * doses.fraction[self.dose] * self.amount * rate
        self.constants = (
            self._declare("weight", weight),
            pair_shape := self._declare("pair_shape", shape[self.dose]),
            self._declare("log_scale", log_scale[self.dose]),
        )
        self._add_checks(pair_shape, is_active)

    def create_symbol(self, *parts: str) -> str:
        return self.context.symbols.create_symbol(self.state, "transit", *parts)

    def _declare(self, label: str, value: StanExpression, comment: str = "") -> StanExpression:
        return self.block.declare(self.create_symbol(label), value, comment)

    def _declare_array(self, quantity: str, stan_type: StanType, comment: str) -> StanExpression:
        key = get_pair_array_name(self.state, quantity)
        name = self.create_symbol(quantity)
        return self.context.declare_data(name, stan_type, comment, lambda s: s.layout.arrays[key])

    def _declare_count(self, label: str, quantity: str, comment: str) -> str:
        name = self.context.symbols.create_symbol("n", self.state, label)
        self.context.declare_array_count(name, get_pair_array_name(self.state, quantity), comment)
        return name

    def _declare_pair_data(self) -> None:
        declare = self._declare_array
        comment = "a dose and a step in which it may be in transit; the first pair is empty"
        self.pair_count = size = self._declare_count("pairs", "dose", comment)
        self.dose = declare("dose", Index(size, upper="n_doses"), "")
        self.step = declare("step", STEP.with_shape(size), "consecutive for each dose")
        self.amount = declare("amt", Vector(size), "AMT")
        self.first = declare("first", Index(size, upper=size), "the dose's first pair")
        self.previous = declare("previous", Index(size, upper=size), "the pair before this one")
        comment = "1 where the dose is taken to have left the chain after this step"
        self.is_final = declare("is_final", FLAG.with_shape(size), comment)

    def _build_progress(self, age: StanExpression, rate: StanExpression) -> StanExpression:
        if self.context.plan.has_constant_rates:
            return build_call("abs", age) * rate
        # The earlier doses of a steady state entered before their first step.
        initial = self._declare("initial", call_library("is_positive", age) * age * rate)
        cumulative = self._declare("cumulative", build_call("cumulative_sum", self.advance))
        before = self._declare("before", cumulative[self.previous])
        return initial[self.first] + (before - before[self.first])

    def _add_checks(self, shape: StanExpression, is_active: StanExpression) -> None:
        """A pulse that no grid point sees would pass the comparison of two grids."""
        end = self._declare("end", self.progress + self.advance)
        margin = _MAX_PULSE_DISTANCE**2 - shape * (1 - self.progress) * (end - 1)
        is_filled = call_library("is_positive", self.amount)
        message = "a transit delay is too narrow for the solver's grid"
        self.block.add(NonNegativeCheck(self._declare("grid_margin", is_filled * margin), message))
        tail = TRANSIT_TAIL_EXPONENT * build_call("inv", shape)
        margin = self.is_final * is_active * (end - 1 - build_call("sqrt", 2 * tail) - tail)
        message = "a transit delay exceeds the limit that the data file was written for"
        self.block.add(NonNegativeCheck(self._declare("tail_margin", margin), message))

    def build_step_rates(self, position: StanExpression) -> StanExpression:
        """Return the input rate at the fraction `position` of every step."""
        declare, size = self._declare_array, self.pair_count
        comment = "offsets of the diagonals in which sum_by_group adds up each step's pairs"
        offset_count = self._declare_count("offsets", "diagonal_start", comment)
        order = declare("diagonal_order", Index(size, upper=size), "the pairs, by diagonal")
        start = declare("diagonal_start", Index(offset_count, upper=f"{size} + 1"), "")
        rank = declare("step_rank", STEP.with_shape("n_steps"), "its position in a diagonal")
        progress = self.progress + position * self.advance
        outflow = call_library("compute_transit_outflow", *self.constants, progress)
        call = call_library("sum_by_group", outflow[order], start, rank)
        return StanExpression(call.text, "n_steps", is_autodiff=True)

    def select_pairs(self, step: StanExpression) -> StanExpression:
        """Return the indices of the pairs of one step."""
        size = self._declare_count("slots", "by_step", "the pairs, and the empty one for each step")
        pairs = self._declare_array("by_step", Index(size, upper=self.pair_count), "")
        offsets = Index("n_steps + 1", upper=f"{size} + 1")
        start = self._declare_array("step_start", offsets, "where each step's slots begin")
        return pairs[build_index_array(f"{start}[{step}] : {start}[{step} + 1] - 1", size)]
