"""Torsten's event table: its data, and the amounts, rates and lags that the model sets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pandas as pd

from stangen.codegen.backends.torsten.plan import TorstenPlan
from stangen.codegen.data_variables import CodegenContext, ShardData
from stangen.codegen.scope import EmitScope
from stangen.codegen.stan_ir.expression import ZERO, StanExpression, build_call, build_index_array
from stangen.codegen.stan_ir.statements import Assignment, NonNegativeCheck, StatementList
from stangen.codegen.stan_ir.symbols import make_symbol
from stangen.dataset.doses import DOSE_AMOUNT_COLUMNS
from stangen.model.model import Route
from stangen.model.structure.analysis import list_endpoint_expressions
from stangen.model.structure.linear import find_referenced_states
from stangen.model.tree import Expr
from stangen.schedule.stan_types import COUNT, Index, Int, Real, StanType, Vector

EVENT_INDEX = StanExpression("e", is_int=True)
# Torsten applies a lagged dose after a record at the same time, and NONMEM before it.
LAG_ADVANCE = 1e-14  # relative to the time
SWITCH_SEPARATION = 1e-10  # relative to the interval


def _declare_data_variables(context: CodegenContext) -> None:
    """Declare the event table and its index arrays, which layout.py fills."""

    def declare_column(
        name: str, stan_type: StanType, comment: str, compute: Callable[[pd.DataFrame], object]
    ) -> None:
        sized_type = stan_type.with_shape("n_events")
        context.declare_data(
            name, sized_type, comment, lambda s: np.asarray(compute(s.layout.doses))
        )

    def declare_index(name: str, size: str, upper: str, comment: str = "") -> None:
        context.declare_layout_array(name, Index(size, upper=upper), comment)

    for name in ("dose_segment", "start_segment", "start_time"):
        del context.data_variables[make_symbol(name)]  # redeclared below with other sizes
    context.declare_array_count("n_events", "event_solve", "Torsten's event table")
    declare_column("time", Real(), "", lambda e: e.time)
    declare_column("amt", Real(lower=0), "", lambda e: e.amt)
    declare_column(
        "rate", Real(lower=0), "0 where the model sets it", lambda e: e.rate.clip(lower=0)
    )
    declare_column("ii", Real(lower=0), "", lambda e: e.ii)
    declare_column(
        "evid",
        Int(lower=0, upper=2),
        "",
        lambda e: np.select([e.route >= 0, e.read >= 0], [1, 0], 2),
    )
    declare_column("cmt", Int(lower=1), "as Torsten numbers them", lambda e: e.cmt + 1)
    declare_column("addl", COUNT, "0, as ADDL doses have rows of their own", lambda e: 0 * e.cmt)
    declare_column("ss", Int(lower=0, upper=1), "", lambda e: e.ss)
    declare_column(
        "extra_time", Vector(), "added to the infusions of a steady state", lambda e: e.extra
    )
    comment = "whose parameters drive the interval up to its time"
    declare_index("event_segment", "n_events", "n_segments", comment)
    declare_index("dose_segment", "n_events", "n_segments", "in which it enters if it has no lag")
    declare_index("event_solve", "n_events", "n_solves")
    comment = "calls of the solver: each subject, split at resets"
    context.declare_array_count("n_solves", "solve_first", comment)
    declare_index("solve_first", "n_solves", "n_events", "its first event")
    declare_index("solve_last", "n_solves", "n_events", "its last event")
    declare_index("start_segment", "n_solves", "n_segments")
    context.declare_layout_array("start_time", Vector("n_solves"))
    comment = "amounts from steady states that are solved apart"
    context.declare_array_count("n_added", "added_to", comment)
    declare_index("added_from", "n_added", "n_events", "the event that holds them")
    declare_index("added_to", "n_added", "n_events", "the event that they are added to")


@dataclass(eq=False)
class EventTable:
    context: CodegenContext
    plan: TorstenPlan
    segments: EmitScope
    lag_block: StatementList = field(default_factory=StatementList)
    doses: StatementList = field(default_factory=StatementList)
    tlag: dict[int, StanExpression] = field(default_factory=dict)  # for each event, by compartment
    modifiers: list[tuple[EmitScope, Expr]] = field(default_factory=list)

    def __post_init__(self) -> None:
        context, features = self.context, self.plan.features
        _declare_data_variables(context)
        self.time = context["time"]
        if self.plan.estimated_switch_times:
            self._add_switch_events()
        for route in features.routes:
            if route.lag is not None:
                self._add_lag(route, route.lag)
        self.uses_entry_event = False
        self.amt, self.rate = context["amt"].text, context["rate"].text
        self._add_amounts()

    @property
    def has_added_solves(self) -> bool:
        features = self.plan.features
        numbers = [route.number for route in features.routes]
        is_split = features.steady_states and len(set(numbers)) < len(numbers)
        return self.plan.has_exact_steady_state and (features.added_steady_states or is_split)

    def _create_scope(
        self,
        name: str,
        size: str,
        block: StatementList,
        segment: StanExpression,
        find_events: Callable[[ShardData], np.ndarray],
    ) -> EmitScope:
        return EmitScope(
            self.context,
            name,
            size,
            block,
            select_rows=lambda s: s.layout.doses.record.to_numpy(np.int64)[find_events(s)],
            segments=self.segments,
            from_segment=lambda value: value[segment],
            record_columns=DOSE_AMOUNT_COLUMNS,
        )

    def _add_switch_events(self) -> None:
        is_floating = self.context.declare_data(
            "event_is_switch",
            Vector("n_events"),
            "1 where an estimated switch sets the time",
            lambda s: (s.layout.doses.time < s.layout.doses.interval_end).astype(float),
        )
        nominal = build_call("to_vector", self.context["time"])
        segment_end = StanExpression("segment_end", "n_segments", True)
        shift = segment_end[self.context["dose_segment"]] - nominal
        comment = "stopping just short keeps the events distinct, as Torsten needs"
        time = nominal + (1 - SWITCH_SEPARATION) * is_floating * shift
        self.time = self.segments.block.declare("event_time", time, comment)

    def _add_lag(self, route: Route, expr: Expr) -> None:
        context, plan, names = self.context, self.plan, self.context.symbols
        if (cmt := plan.compartment_order.index(route.entry_state) + 1) in self.tlag:
            return

        def get_sources(shard: ShardData) -> np.ndarray:
            return shard.layout.arrays[f"lag_{route.entry_state}"]

        def get_segments(shard: ShardData) -> object:
            return shard.layout.doses.record_segment.to_numpy(np.int64)[get_sources(shard)]

        def declare_flag(
            label: str, comment: str, get_column: Callable[[pd.DataFrame], pd.Series]
        ) -> StanExpression:
            def compute_flag(shard: ShardData) -> object:
                return get_column(shard.layout.doses).to_numpy(float)[get_sources(shard)]

            return context.declare_data(
                names.create_symbol(stem, label), Vector("n_events"), comment, compute_flag
            )

        stem = names.create_symbol(route.name, "lag")
        comment = "that of the dose record at this time"
        segment = context.declare_data(
            names.create_symbol(stem, "segment"),
            Index("n_events", upper="n_segments"),
            comment,
            get_segments,
        )
        scope = self._create_scope(stem, "n_events", self.lag_block, segment, get_sources)
        self.modifiers.append((scope, expr))
        lag = scope.emit_vector(expr)
        if plan.features.steady_states and plan.features.infusions:
            lag *= declare_flag(
                "applies", "0 at a constant infusion, else 1", lambda table: table.lagged
            )
        lag = self.lag_block.declare(stem, lag)
        if plan.features.steady_states:
            limit = context.declare_data(
                names.create_symbol(stem, "limit"),
                Vector("n_events"),
                "II of a steady-state dose, else 1e100",
                lambda s: s.layout.doses.interval.where(s.layout.doses.cmt == cmt - 1, 1e100),
            )
            margin = self.lag_block.declare(names.create_symbol(stem, "margin"), limit - lag)
            self.lag_block.add(
                NonNegativeCheck(margin, "the lag of a steady-state dose is not below its II")
            )
        read = chain.from_iterable(map(list_endpoint_expressions, plan.model.endpoints))
        if route.entry_state in find_referenced_states(plan.model, *read):
            size = build_call("abs", build_call("to_vector", context["time"])) + lag
            if plan.features.infusions:
                size *= declare_flag("is_bolus", "1 or 0", lambda table: table.rate == 0)
            comment = "so that a sample at that time sees the dose, as in NONMEM"
            lag = self.lag_block.declare(
                names.create_symbol(stem, "early"), lag - LAG_ADVANCE * size, comment
            )
        self.tlag[cmt] = lag

    def _evaluate_modifier(
        self, route: Route, expr: Expr, rate: int | None
    ) -> tuple[StanExpression, StanExpression]:
        """Return the dose events of `route` with RATE `rate` (None: any), and `expr` at each."""
        context, number = self.context, self.plan.features.routes.index(route)

        def find_events(shard: ShardData) -> np.ndarray:
            table = shard.layout.doses
            return np.flatnonzero((table.route == number) & (rate is None or table.rate == rate))

        parts = (route.name, {None: "doses", -1: "rate_doses", -2: "duration_doses"}[rate])
        comment = f"doses to CMT {route.number}" + (f" with RATE = {rate}" if rate else "")
        size = context.symbols.create_symbol("n", *parts, tag=number)
        name = context.symbols.create_symbol(*parts, tag=number)
        context.declare_data(size, COUNT, comment, lambda shard: len(find_events(shard)))
        subset = context.declare_data(name, Index(size, upper="n_events"), "", find_events)
        entry_events = subset
        if route.lag is not None and not self.plan.has_constant_rates:
            self.uses_entry_event, entry_events = (
                True,
                build_index_array("entry_event", "n_events")[subset],
            )
        scope = self._create_scope(
            name, size, self.doses, context["dose_segment"][entry_events], find_events
        )
        self.modifiers.append((scope, expr))
        return subset, scope.emit_vector(expr)

    def _add_amounts(self) -> None:
        """Torsten's biovar would scale an infusion's rate, so F goes into the amount."""
        block, features = self.doses, self.plan.features

        def declare_copy(name: str) -> StanExpression:
            setattr(self, name, f"dose_{name}")
            return block.declare(f"dose_{name}", build_call("to_vector", self.context[name]))

        for route in features.routes:
            if route.bioavailability is not None:
                doses, value = self._evaluate_modifier(route, route.bioavailability, None)
                amounts = declare_copy("amt")[doses]
                block.add(Assignment(amounts, amounts * value))
            if route.duration is not None and features.modelled_durations:
                doses, value = self._evaluate_modifier(route, route.duration, -2)
                rates = declare_copy("rate")[doses]
                block.add(Assignment(rates, declare_copy("amt")[doses] / value))
            if route.rate is not None and features.modelled_rates:
                doses, value = self._evaluate_modifier(route, route.rate, -1)
                block.add(Assignment(declare_copy("rate")[doses], value))
        if features.steady_states and features.infusions:
            rate = StanExpression(self.rate, "n_events")
            if self.rate == self.context["rate"].text:  # the data variable is an array
                rate = build_call("to_vector", rate)
            amount = declare_copy("amt") + rate * self.context["extra_time"]
            block.add(Assignment(declare_copy("amt"), build_call("fmax", amount, ZERO.as_real())))
