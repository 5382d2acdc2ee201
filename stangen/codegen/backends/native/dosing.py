"""Doses as inputs to steps: their modifiers, when they enter, and what each step receives."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Ints
from stangen.codegen.backends.native.knots import DELAY_LIMIT_MESSAGE, KnotSchedule, VaryingRate
from stangen.codegen.backends.native.transit import TransitDoses, TransitInput
from stangen.codegen.data_variables import CodegenContext, ShardData
from stangen.codegen.predict import create_start_scope
from stangen.codegen.scope import EmitScope
from stangen.codegen.stan_ir.expression import (
    ONE,
    ZERO,
    StanExpression,
    build_call,
    call_library,
)
from stangen.codegen.stan_ir.statements import Assignment, NonNegativeCheck, StatementList
from stangen.dataset.doses import DOSE_AMOUNT_COLUMNS, concatenate_ranges
from stangen.errors import SpecError
from stangen.model.model import Route
from stangen.model.tree import Expr, Ref
from stangen.schedule.delays import has_varying_rate
from stangen.schedule.stan_types import COUNT, Index, Vector

type DoseFilter = Callable[[pd.DataFrame], pd.Series]


@dataclass(frozen=True)
class StepVariables:
    """Each step's values: data, except for the times of steps that end at knots."""

    length: StanExpression
    time: StanExpression
    segment: StanExpression
    carryover: StanExpression
    ss_interval: StanExpression
    is_ss2: StanExpression
    ss2_source: StanExpression
    start_step: StanExpression


@dataclass(eq=False)
class Dosing:
    """With an estimated lag, a dose is repeated wherever it may enter under other parameters."""

    context: CodegenContext
    segments: EmitScope
    modifier_block: StatementList = field(default_factory=StatementList)
    inflows: StatementList = field(default_factory=StatementList)
    modifiers: list[tuple[EmitScope, Expr]] = field(default_factory=list)
    boluses: dict[str, StanExpression] = field(default_factory=dict)  # at the start of each step
    rates: dict[str, StanExpression] = field(default_factory=dict)  # throughout each step
    transits: dict[str, TransitInput] = field(default_factory=dict)  # varying within each step

    def __post_init__(self) -> None:
        context, plan, block = self.context, self.context.plan, self.modifier_block
        self.routes, self.segment = plan.features.routes, context["dose_segment"]
        self.has_knots = plan.schedules_in_stan and not plan.uses_superposition
        self.steps = self._build_step_variables()
        block.set_heading(
            "Each dose takes its lag from its record, and all else from the segment it enters"
        )
        self.lag = self._build_modifier("lag", ZERO, context["dose_record_segment"], block)
        self.bioavailability = self._build_modifier("bioavailability", ONE, self.segment, block)
        if plan.has_lag and plan.features.steady_states:
            margin = block.declare("lag_margin", (1 - 1e-15) * context["dose_interval"] - self.lag)
            block.add(
                NonNegativeCheck(margin, "the lag of a steady-state dose is not below its II")
            )
        if plan.uses_superposition:
            self._prepare_superposition()
        elif self.has_knots:
            self._add_estimated_inputs()
        else:
            self._add_fixed_inputs()
        starts = create_start_scope(self.segments, "n_starts", self.inflows)
        for state, expr in plan.initial.items():
            value, operator = starts.emit_vector(expr), "+=" if state in self.boluses else "="
            bolus = self.boluses.get(state) or self._declare_empty_bolus(state)
            self.inflows.add(Assignment(bolus[self.steps.start_step], value, operator))

    def _build_step_variables(self) -> StepVariables:
        names = ("length", "time", "segment", "carryover", "ss_interval", "is_ss2", "ss2_source")
        variables = {name: self.context[f"step_{name}"] for name in names}
        if self.has_knots:
            variables["length"] = replace(variables["length"], is_autodiff=True)
            variables["time"] = StanExpression("step_end", "n_steps", True) - variables["length"]
        return StepVariables(**variables, start_step=self.context["start_step"])

    @cached_property
    def targets(self) -> list[str]:
        """The compartments that doses enter as boluses or infusions."""
        return list(dict.fromkeys(r.entry_state for r in self.routes if not r.transit_count))

    def _declare_dose_data(
        self, name: str, comment: str, value: Callable[[pd.DataFrame], object]
    ) -> StanExpression:
        return self.context.declare_data(
            name,
            Vector("n_doses"),
            comment,
            lambda shard: np.asarray(value(shard.layout.doses), float),
        )

    def _filter_by_target(self, target: str) -> DoseFilter:
        indices = [k for k, route in enumerate(self.routes) if route.entry_state == target]
        return lambda doses: doses.route.isin(indices)

    def _filter_by_route(self, route: Route, rate: int | None) -> DoseFilter:
        index = self.routes.index(route)
        return lambda doses: (doses.route == index) & (rate is None or doses.rate == rate)

    def get_bolus_amounts(self, target: str) -> StanExpression:
        """AMT of each bolus into `target`, and 0 for any other dose."""
        plan = self.context.plan
        is_only_input = not (self.targets[1:] or plan.features.infusions or plan.transit_routes)
        name = (
            "dose_amt" if is_only_input else self.context.symbols.create_symbol(target, "bolus_amt")
        )
        comment = "AMT" if is_only_input else f"AMT of a bolus into {target}, else 0"
        enters_target = self._filter_by_target(target)
        return self._declare_dose_data(
            name, comment, lambda doses: doses.amt * (enters_target(doses) & (doses.rate == 0))
        )

    def _select_doses(
        self, route: Route, rate: int | None
    ) -> tuple[StanExpression | None, DoseFilter]:
        """Return the indices of the doses of `route` with RATE `rate` (None: all), and a filter."""
        number, select_doses = self.routes.index(route), self._filter_by_route(route, rate)
        if rate is None and len(self.routes) == 1:
            return None, select_doses
        context = self.context
        parts = (route.name, {None: "doses", -1: "rate_doses", -2: "duration_doses"}[rate])
        comment = f"doses to CMT {route.number}" + (f" with RATE = {rate}" if rate else "")
        size = context.symbols.create_symbol("n", *parts, tag=number)
        context.declare_data(
            size, COUNT, comment, lambda s: int(select_doses(s.layout.doses).sum())
        )
        name = context.symbols.create_symbol(*parts, tag=number)
        stan_type = Index(size, upper="n_doses")
        subset = context.declare_data(
            name, stan_type, "", lambda s: np.flatnonzero(select_doses(s.layout.doses))
        )
        return subset, select_doses

    def _evaluate_on_doses(
        self,
        expr: Expr,
        route: Route,
        rate: int | None,
        segment: StanExpression,
        block: StatementList,
    ) -> tuple[StanExpression | None, StanExpression]:
        subset, select_doses = self._select_doses(route, rate)
        index = segment[subset] if subset else segment
        scope = EmitScope(
            self.context,
            subset.text if subset else "dose",
            index.size,
            block,
            select_rows=lambda s: s.layout.doses.loc[select_doses].record.to_numpy(),
            segments=self.segments,
            from_segment=lambda value: value[index],
            record_columns=DOSE_AMOUNT_COLUMNS,
        )
        self.modifiers.append((scope, expr))
        return subset, scope.emit_value(expr)

    def _build_modifier(
        self, attribute: str, default: StanExpression, segment: StanExpression, block: StatementList
    ) -> StanExpression:
        exprs = [(r, expr) for r in self.routes if (expr := getattr(r, attribute)) is not None]
        if not exprs:
            return default
        values = [
            self._evaluate_on_doses(expr, route, None, segment, block) for route, expr in exprs
        ]
        if len(self.routes) == 1:
            value = values[0][1]
            return value if value.lookup else block.bind_name(f"dose_{attribute}", value)
        full_vector = block.declare(f"dose_{attribute}", default.as_vector("n_doses"))
        for subset, value in values:
            assert subset is not None
            block.add(Assignment(full_vector[subset], value.as_vector(str(subset.size))))
        return full_vector

    def _prepare_superposition(self) -> None:
        """Set the `fraction` of each dose that enters, and the time `elapsed` to its step's end."""
        context, block = self.context, self.modifier_block
        self.fraction, self.elapsed = self.bioavailability, context["dose_elapsed"]
        if context.plan.has_estimated_lag:
            name = "lag_by_dose" if self.lag.text == "dose_lag" else "dose_lag"
            lag = (
                block.bind_name(name, self.lag.as_vector("n_doses"))
                if self.lag.lookup or not self.lag.size
                else self.lag
            )
            limit = context["dose_lag_limit"]
            headroom = limit - lag if self.lag.size else StanExpression(f"min({limit})") - self.lag
            margin = block.declare("lag_headroom", headroom)
            block.add(NonNegativeCheck(margin, DELAY_LIMIT_MESSAGE))
            is_inside = (lag - context["dose_min_lag"]) * (context["dose_max_lag"] - lag)
            entered = call_library("is_positive", block.declare("lag_position", is_inside))
            comment = "0 unless the dose enters in this step"
            self.fraction = block.declare("dose_fraction", self.fraction * entered, comment)
        else:
            lag = self.lag
        if context.plan.has_lag:
            comment = "abs keeps the doses that enter elsewhere finite"
            offset = block.declare("entry_offset", -build_call("abs", self.elapsed - lag), comment)
            self.elapsed = -offset

    def _declare_empty_bolus(self, state: str) -> StanExpression:
        name, empty = self.context.symbols.create_symbol(state, "bolus"), ZERO.as_vector("n_steps")
        self.boluses[state] = self.inflows.declare(name, empty, "as each step begins")
        return self.boluses[state]

    def _add_fixed_inputs(self) -> None:
        """The data fix every dose's step, and every infusion's rate and stop."""
        context = self.context
        self.inflows.set_heading("What each step receives")
        for target in self.targets:
            amounts = self.bioavailability * self.get_bolus_amounts(target)
            bolus = self._declare_empty_bolus(target)
            self.inflows.add(Assignment(bolus[context["dose_step"]], amounts))
            if context.plan.features.infusions:
                name = context.symbols.create_symbol(target, "infusion")
                compute = partial(_compute_infusion_rates, self._filter_by_target(target))
                comment = f"the rate of infusion into {target}"
                self.rates[target] = context.declare_data(name, Vector("n_steps"), comment, compute)
        self._add_transit_inputs(context["dose_time"], None)

    def _add_transit_inputs(
        self, entry_time: StanExpression, is_entered: StanExpression | None
    ) -> None:
        count = self._build_modifier("transit_count", ZERO, self.segment, self.modifier_block)
        times = self.steps.time, self.steps.length
        doses = TransitDoses(count, self.bioavailability, entry_time, is_entered, *times)
        for route in self.routes:
            if route.transit_time and (state := route.entry_state) not in self.transits:
                time = self.segments.emit_value(route.transit_time)
                self.transits[state] = TransitInput(self.context, self.inflows, state, time, doses)

    def _add_estimated_inputs(self) -> None:
        context, symbols = self.context, self.context.symbols
        duration, rate = ZERO, ZERO
        varying_rates: list[tuple[Route, VaryingRate]] = []
        if context.plan.features.infusions:
            duration, rate, varying_rates = self._declare_infusions()
        entry_time = context["dose_time"] + self.lag
        knots = KnotSchedule(
            context, self.inflows, entry_time, duration, [v for _, v in varying_rates]
        )
        self.inflows.set_heading("What each step receives")
        for target in self.targets:
            amounts = self.bioavailability * self.get_bolus_amounts(target)
            self.boluses[target] = knots.declare_boluses(
                symbols.create_symbol(target, "bolus"), amounts
            )
            if rate == ZERO:
                continue
            name, indicator = symbols.create_symbol(target, "infusion"), ONE
            if len(self.targets) > 1:
                flag_name = symbols.create_symbol("dose_enters", target)
                indicator = self._declare_dose_data(
                    flag_name, "1 or 0", self._filter_by_target(target)
                )
            total = knots.sum_active_infusions(name, indicator * rate)
            for route, varying in (pair for pair in varying_rates if pair[0].entry_state == target):
                flag_name = symbols.create_symbol("dose_has", varying.name)
                flag = self._declare_dose_data(
                    flag_name, "1 or 0", self._filter_by_route(route, -1)
                )
                count = knots.sum_active_infusions(
                    symbols.create_symbol(varying.name, "count"), flag
                )
                total += count * varying.segment_rates[self.steps.segment]
            self.rates[target] = self.inflows.declare(
                name, replace(total, size="n_steps"), "rate during each step"
            )
        self._add_transit_inputs(knots.entry_time, knots.is_entered)

    def _declare_infusions(
        self,
    ) -> tuple[StanExpression, StanExpression, list[tuple[Route, VaryingRate]]]:
        """Return each dose's duration and rate, and the rates that change while they run."""
        plan, block, varying_rates = self.context.plan, self.modifier_block, []
        rate = self._declare_dose_data(
            "dose_given_rate", "RATE > 0, else 0", lambda d: d.rate.clip(lower=0)
        )
        nominal_duration = self._declare_dose_data(
            "dose_given_duration",
            "AMT / RATE where RATE > 0, else 0",
            lambda doses: (doses.amt / doses.rate).where(doses.rate > 0, 0),
        )
        duration = (self.bioavailability * nominal_duration).as_vector("n_doses")
        duration = block.declare("dose_duration", duration)
        if plan.features.modelled_durations or plan.features.modelled_rates:
            rate = block.declare("dose_rate", rate)
        amount = self.bioavailability * self._declare_dose_data("dose_amt", "AMT", lambda d: d.amt)
        for route in self.routes:
            modelled = [(-2, route.duration, duration, rate)] * plan.features.modelled_durations
            if route.rate and has_varying_rate(plan, route):
                varying_rates.append((route, self._build_varying_rate(route, route.rate, amount)))
            elif plan.features.modelled_rates:
                modelled.append((-1, route.rate, rate, duration))
            for code, expr, stated, implied in modelled:
                if expr is not None:
                    subset, value = self._evaluate_on_doses(expr, route, code, self.segment, block)
                    assert subset is not None
                    block.add(Assignment(stated[subset], value))
                    block.add(Assignment(implied[subset], amount[subset] / stated[subset]))
        return duration, rate, varying_rates

    def _build_varying_rate(self, route: Route, expr: Expr, amount: StanExpression) -> VaryingRate:
        context, model = self.context, self.context.plan.model
        if any(
            Ref("column", name) in model.collect_dependencies([expr])
            for name in DOSE_AMOUNT_COLUMNS
        ):
            raise SpecError(
                model.locations[route.name],
                f"the rate of `{route.name}` uses AMT, and covariates that change while it runs",
                "Give a `duration` with RATE = -2 instead.",
            )
        name = context.symbols.create_symbol(route.name, "rate", tag=route)
        rates = self.segments.block.declare(name, self.segments.emit_vector(expr))
        is_selected = self._filter_by_route(route, -1)

        def find_stops(shard: ShardData) -> Ints:
            arrays, is_dose = shard.layout.arrays, is_selected(shard.layout.doses).to_numpy()
            return np.flatnonzero(is_dose[arrays["knot_dose"]] * arrays["knot_is_stop"])

        size, comment = (
            context.symbols.create_symbol("n", name, "stops"),
            "stops of doses with RATE = -1",
        )
        context.declare_data(size, COUNT, comment, lambda shard: len(find_stops(shard)))
        stops_name = context.symbols.create_symbol(name, "stops")
        stops = context.declare_data(stops_name, Index(size, upper="n_knots"), "", find_stops)
        return VaryingRate(name, stops, amount, rates)


def _compute_infusion_rates(enters_target: DoseFilter, shard: ShardData) -> Floats:
    """For each step, the total RATE of the selected infusions that run during it."""
    arrays, doses = shard.layout.arrays, shard.layout.doses
    rank, rate = arrays["step_rank"], (doses.rate * enters_target(doses)).to_numpy()
    starts, stops = rank[arrays["dose_step"]], rank[arrays["dose_stop_step"]]
    counts = stops - starts
    running = starts.repeat(counts) + concatenate_ranges(counts)
    return np.asarray(np.bincount(running, rate.repeat(counts), len(rank))[rank], float)
