"""Steps that end at dose entries and infusion stops whose times depend on parameters.

A knot is a candidate for one such event in one interval between breakpoints. Each knot ends a
step. The knots of an interval are sorted by 0/1 weights, so no index depends on a parameter.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stangen.codegen.data_variables import CodegenContext
from stangen.codegen.stan_ir.expression import (
    ONE,
    ZERO,
    StanExpression,
    build_call,
    call_library,
)
from stangen.codegen.stan_ir.statements import Assignment, NonNegativeCheck, StatementList

DELAY_LIMIT_MESSAGE = "a lag or duration exceeds the limit that the data file was written for"


@dataclass(frozen=True)
class VaryingRate:
    """Infusions whose modelled rate changes while they run."""

    name: str
    stop_knots: StanExpression
    amount: StanExpression  # of each dose
    segment_rates: StanExpression


class KnotSchedule:
    """Declares `step_end` and `step_length`, and maps values of doses to the steps."""

    def __init__(
        self,
        context: CodegenContext,
        block: StatementList,
        entry_time: StanExpression,
        duration: StanExpression,
        varying_rates: Sequence[VaryingRate],
    ) -> None:
        self.context, self.block = context, block
        self.dose, breakpoint_time = context["knot_dose"], context["breakpoint_time"]
        self.count_change: StanExpression | None = None
        self.is_stop = context["knot_is_stop"] if context.plan.features.infusions else ZERO
        block.set_heading(
            "A knot is a dose's entry or an infusion's stop, in one interval that it may fall in"
        )
        self.entry_time = block.bind_name("entry_time", entry_time)
        time = self.entry_time[self.dose] + self.is_stop * duration[self.dose]
        time = block.declare("knot_time", time)
        following = context["knot_breakpoint"]
        preceding = context["breakpoint_previous"][following]
        start = block.declare("knot_start", breakpoint_time[preceding])
        end = block.declare("knot_end", breakpoint_time[following])
        after_start = block.declare("after_start", time - start)
        after_end = block.declare("after_end", time - end)
        for varying in varying_rates:
            self._locate_varying_stops(varying, time, end, after_start, after_end)
        block.set_heading("")
        has_started = call_library("is_positive", after_start - context["knot_start_slack"])
        has_started = block.declare("is_after_start", has_started)
        has_ended = call_library("is_positive", after_end - context["knot_end_slack"])
        has_ended = block.declare("is_after_end", has_ended)
        self.is_entered = ONE
        if (self.is_stop != ZERO or context.plan.transit_routes) and context.plan.has_estimated_lag:
            entered = has_started[context["dose_first_knot"]] - has_ended[context["dose_last_knot"]]
            comment = "0 if the dose enters under other parameters"
            self.is_entered = block.declare("dose_is_entered", entered, comment)
        is_entered = self.is_entered[self.dose]
        margin = block.declare("knot_margin", is_entered * (context["knot_deadline"] - time))
        block.add(NonNegativeCheck(margin, DELAY_LIMIT_MESSAGE))
        weight = is_entered * (has_started - has_ended)
        self.weight = block.declare(
            "knot_weight", weight, "1 where the event falls in the interval"
        )
        self._declare_steps(
            block.declare("clamped_time", call_library("clamp_to_interval", time, start, end))
        )

    def _locate_varying_stops(
        self,
        varying: VaryingRate,
        time: StanExpression,
        end: StanExpression,
        after_start: StanExpression,
        after_end: StanExpression,
    ) -> None:
        """Measure these knots in cumulative amount, in which each infusion has a fixed length."""
        context, block, knots = self.context, self.block, varying.stop_knots

        def declare(label: str, value: StanExpression) -> StanExpression:
            return block.declare(context.symbols.create_symbol(varying.name, label), value)

        block.set_heading("A modelled rate follows the covariates, and stops when its amount is in")
        breakpoint_time, previous = context["breakpoint_time"], context["breakpoint_previous"]
        rate = declare("by_breakpoint", varying.segment_rates[context["breakpoint_segment"]])
        increments = rate * (breakpoint_time - breakpoint_time[previous])
        cumulative = declare("cumulative", build_call("cumulative_sum", increments))
        dose, following = self.dose[knots], context["knot_breakpoint"][knots]
        entry = context["knot_breakpoint"][context["dose_first_knot"][dose]]
        at_entry = cumulative[entry] - rate[entry] * (
            breakpoint_time[entry] - self.entry_time[dose]
        )
        at_stop = declare("at_stop", at_entry + varying.amount[dose])
        excess = declare("excess", at_stop - cumulative[following])
        block.add(Assignment(after_start[knots], at_stop - cumulative[previous[following]]))
        block.add(Assignment(after_end[knots], excess))
        block.add(Assignment(time[knots], end[knots] + excess / rate[following]))

    def _declare_steps(self, time: StanExpression) -> None:
        context, block = self.context, self.block
        block.set_heading("In order of time, each knot and each breakpoint ends a step")
        names = ("knot_position", "pair_knot", "pair_other", "diagonal_start", "knot_group_rank")
        call = call_library("compute_sorting_weights", time, *(context[name] for name in names))
        self.sorting = block.declare("sorting_weight", StanExpression(call.text, "n_pairs"))
        end = block.declare("step_end", ZERO.as_vector("n_steps"))
        block.add(Assignment(end[context["breakpoint_step"]], context["breakpoint_time"]))
        block.add(Assignment(end[context["knot_end_step"]], self._sort_knots(time)))
        block.declare(
            "step_length", context["step_is_contiguous"] * (end - end[context["step_previous"]])
        )

    def _sort_knots(self, values: StanExpression) -> StanExpression:
        context = self.context
        terms = self.sorting * values[context["pair_other"]]
        call = call_library(
            "sum_by_group", terms, context["diagonal_start"], context["knot_group_rank"]
        )
        return StanExpression(call.text, "n_knots", is_autodiff=True)

    def _scatter_to_steps(self, name: str, values: StanExpression, comment: str) -> StanExpression:
        """Declare the vector that holds each knot's value at the step that follows the knot."""
        values = self.block.declare(
            self.context.symbols.create_symbol(name, "by_knot"), values.as_vector("n_knots")
        )
        by_step = self.block.declare(name, ZERO.as_vector("n_steps"), comment)
        self.block.add(
            Assignment(by_step[self.context["knot_next_step"]], self._sort_knots(values))
        )
        return by_step

    def declare_boluses(self, name: str, amounts: StanExpression) -> StanExpression:
        """`amounts` must be 0 for every infusion."""
        return self._scatter_to_steps(name, self.weight * amounts[self.dose], "as each step begins")

    def sum_active_infusions(self, name: str, values: StanExpression) -> StanExpression:
        """For each step, the sum of `values` over the infusions that run during it."""
        context = self.context
        sign = self.weight * context["knot_sign"]
        if self.count_change is None:
            symbol = context.symbols.create_symbol("infusion_count_change")
            self.count_change = self._scatter_to_steps(symbol, sign, "")
        symbol = context.symbols.create_symbol(name, "change")
        change = self._scatter_to_steps(symbol, sign * values[self.dose], "")
        order = context["step_order"], context["step_rank"]
        return call_library("sum_active_infusions", change, self.count_change, *order)
