"""The timeline as Torsten's event table, leaving it only the rules that it shares with NONMEM.

ADDL doses are expanded. Each reset interval is a separate solve, and so is each
steady state that must be added to other amounts.
"""

import numpy as np
import pandas as pd

from stangen.arrays import Ints
from stangen.codegen.backends.torsten.plan import TorstenPlan
from stangen.dataset.errors import make_data_error
from stangen.dataset.records import Records
from stangen.model.tree import Expr, Ref
from stangen.schedule.grid import add_solver_breakpoints
from stangen.schedule.layout import EventArrays
from stangen.schedule.plan import find_segment_starts
from stangen.schedule.segments import Arrays, assign_segments
from stangen.schedule.time_scales import TimeScaleEstimator
from stangen.schedule.timeline import (
    INFINITE_INTERVAL,
    BreakpointKind,
    build_timeline,
    find_next_breakpoints,
)

_USE_STAN_HINT = "Use --target stan, which handles this."
# extra: how much longer an infusion runs than its amount says. lagged: 0 if no lag applies.
_NO_DOSE = {"route": -1, "amt": 0.0, "rate": 0.0, "ii": 0.0, "ss": 0, "extra": 0.0}
_NO_DOSE |= {"lagged": 1.0, "interval": INFINITE_INTERVAL}


def build_event_table(
    plan: TorstenPlan,
    records: Records,
    rows: Ints,
    time_scales: TimeScaleEstimator,
    refinement_level: int,
) -> EventArrays:
    """The result's `doses` is the full event table, with route -1 on non-dose events."""
    timeline = build_timeline(plan, records, rows, time_scales, refinement_level)
    breakpoints = add_solver_breakpoints(plan, records, timeline, time_scales, refinement_level)
    arrays = assign_segments(plan, records, breakpoints, timeline, time_scales)
    breakpoints = breakpoints.assign(
        segment=arrays.pop("breakpoint_segment"), mark=breakpoints.index, record=breakpoints.row
    )
    run_in_ends = breakpoints[
        (breakpoints.kind == BreakpointKind.END) & (breakpoints.slot == 0)
    ].set_index("span")
    doses = _build_dose_events(plan, timeline.doses, breakpoints, run_in_ends)
    events = _assign_solves(plan, records, breakpoints, doses)
    events = events.sort_values(["solve", "time", "mark", "route"], ascending=[True] * 3 + [False])
    events = events.reset_index(drop=True)
    _validate_constant_rates(plan, records, events)

    _, start, solve = np.unique(events.solve, return_index=True, return_inverse=True)
    # Torsten shuffles the parameters of events at one time, so all take those of the first.
    time_group = (
        np.cumsum((np.diff(solve, prepend=-1) != 0) | (events.time.diff() != 0).to_numpy()) - 1
    )
    segment = events.segment.to_numpy()
    cmt = [plan.compartment_order.index(route.entry_state) for route in plan.features.routes]
    events["cmt"] = np.array([*cmt, 0])[events.route]
    observations = events[(events.read >= 0) & ~events.is_added]
    event_of_row, segment_of_row = np.zeros((2, len(records.time)), np.int64)
    segment_of_row[observations.read] = observations.segment
    # Even a step of no length adds rounding errors, so a row is read where its amounts last
    # changed. That keeps a zero exact.
    changes = (events.route >= 0) | (events.kind == BreakpointKind.SS2)
    changes |= np.diff(time_group, prepend=-1) != 0
    event_of_row[observations.read] = np.maximum.accumulate(np.where(changes, events.index, 0))[
        observations.index
    ]
    added = events[(events.read >= 0) & events.is_added]
    added = added.assign(to=event_of_row[added.read]).drop_duplicates(["solve", "to"])
    arrays |= {
        "solve_first": start,
        "solve_last": np.append(start, len(events))[1:] - 1,
        "start_segment": segment[start],
        "start_time": events.time.to_numpy()[start],
        "event_solve": solve,
        "event_segment": segment[np.searchsorted(time_group, time_group)],
        "dose_segment": segment,
        "added_from": added.index.to_numpy(),
        "added_to": added.to.to_numpy(),
        "obs_event": event_of_row[rows],
        "obs_segment": segment_of_row[rows],
    }
    return EventArrays(arrays | _find_lag_sources(plan, records, events, time_group), events)


def _build_dose_events(
    plan: TorstenPlan, all_doses: pd.DataFrame, breakpoints: pd.DataFrame, run_in_ends: pd.DataFrame
) -> pd.DataFrame:
    """Assign each dose its next breakpoint, and rewrite run-in doses for Torsten."""
    is_implied = all_doses.span.isin(run_in_ends.index)
    # A run-in's infusions continue in Torsten, so their continuations are not needed.
    doses = all_doses[is_implied | (all_doses.interval == INFINITE_INTERVAL)]
    doses = doses.assign(**{name: _NO_DOSE[name] for name in ("ii", "ss", "extra", "lagged")})
    is_implied = doses.span.isin(run_in_ends.index)
    start_time = doses.span.map(breakpoints.groupby("span").time.first())
    is_constant = doses.amt == INFINITE_INTERVAL
    doses.loc[is_constant, ["amt", "lagged"]] = 0.0
    doses.loc[is_constant, "extra"] = doses.span.map(run_in_ends.time) - start_time
    doses.loc[is_constant, "time"] = start_time
    if plan.has_exact_steady_state:
        # Torsten's steady state holds all earlier doses, but stops the infusions among them.
        earlier = is_implied & (doses.time < start_time)
        doses.loc[earlier, "extra"] = doses.time - start_time
        doses.loc[earlier, "time"] = start_time
        latest = is_implied & ~earlier & ~is_constant
        doses.loc[latest, "ss"], doses.loc[latest, "ii"] = 1, doses.interval
        doses = pd.concat([doses, doses[is_constant].assign(ss=1, extra=0.0)], ignore_index=True)
    reset_interval = doses.span.to_numpy()
    first = np.searchsorted(
        breakpoints.span + 1j * breakpoints.slot, reset_interval + 1j * doses.slot.to_numpy()
    )
    next_breakpoint = find_next_breakpoints(
        breakpoints, reset_interval, doses.time.to_numpy(), first
    )
    time = np.minimum(doses.time.to_numpy(), breakpoints.time.to_numpy()[next_breakpoint])
    segment = breakpoints.segment.to_numpy()
    return doses.assign(
        mark=next_breakpoint,
        time=time,
        segment=segment[next_breakpoint],
        record_segment=segment[first],
        read=-1,
    )


def _assign_solves(
    plan: TorstenPlan, records: Records, breakpoints: pd.DataFrame, doses: pd.DataFrame
) -> pd.DataFrame:
    """The events, each with the solve that it belongs to."""
    is_run_in = breakpoints.groupby("span").slot.transform("first") < 0
    non_doses = breakpoints[
        breakpoints.kind != np.where(is_run_in, BreakpointKind.RESET, BreakpointKind.END)
    ]
    events = pd.concat([non_doses.assign(**_NO_DOSE, record_segment=non_doses.segment), doses])
    events = events.reset_index(drop=True)
    # The run-in of SS = 1 comes directly before the reset interval that resumes from it.
    resumed = breakpoints.span[breakpoints.kind == BreakpointKind.SS1].to_numpy()
    run_ins = breakpoints.span.to_numpy()[
        np.flatnonzero(breakpoints.kind == BreakpointKind.SS1) - 1
    ]
    events["solve"] = events.span.map(pd.Series(resumed, run_ins)).fillna(events.span)
    events["is_added"] = False
    ss2 = breakpoints[breakpoints.kind == BreakpointKind.SS2]
    if not plan.has_exact_steady_state:
        if len(ss2):
            cause = "With an ODE or a switch, Torsten cannot add a steady state (SS = 2)."
            raise make_data_error(records, ss2.row.to_numpy(), f"{cause} {_USE_STAN_HINT}")
        return events

    # A steady state overwrites all amounts, so any but a solve's first is a separate, added solve.
    first_route = events.span.map(doses.groupby("span").route.min())
    is_separate = events.span.isin(ss2.source) | (
        events.span.isin(run_ins) & (events.route > first_route)
    )
    consumers = pd.concat(
        [ss2, breakpoints[breakpoints.kind == BreakpointKind.SS1].assign(source=run_ins)]
    )
    separate = events[is_separate & (events.route >= 0)]
    number = separate.groupby(["span", "route"]).ngroup()
    separate = separate.assign(solve=-1.0 - number, is_added=True)
    links = separate[["span", "solve"]].drop_duplicates()
    ends = links.merge(events[events.route < 0].drop(columns="solve"), on="span")
    links = links.rename(columns={"span": "source"}).merge(consumers[["source", "span", "mark"]])
    later = links[["solve", "span", "mark"]].merge(
        events[events.route < 0].drop(columns="solve"), on="span", suffixes=("_from", "")
    )
    later = later[later.mark >= later.mark_from].drop(columns="mark_from")
    return pd.concat(
        [events[~is_separate], separate, ends.assign(is_added=True), later.assign(is_added=True)]
    )


def _select_referenced_columns(plan: TorstenPlan, records: Records, expr: Expr) -> pd.DataFrame:
    """For each record, the columns that the expression depends on."""
    model, refs = plan.model, plan.model.collect_dependencies([expr])
    names = [ref.name for ref in refs if ref.kind == "column"] + [
        block.per
        for block in model.blocks
        if block.per and any(Ref("effect", effect.name) in refs for effect in block.effects)
    ]
    return pd.DataFrame({name: records.columns[name] for name in names}, range(len(records.time)))


def _validate_constant_rates(plan: TorstenPlan, records: Records, events: pd.DataFrame) -> None:
    for number, route in enumerate(plan.features.routes):
        modelled = events[(events.route == number) & (events.rate == -1)]
        if route.rate is None or modelled.empty:
            continue
        columns = _select_referenced_columns(plan, records, route.rate).columns.difference(["AMT"])
        starts = find_segment_starts(records, columns).astype(np.int64)
        segment = pd.Series(starts.cumsum()[events.record.astype(int)])
        last = segment.groupby(events.solve).transform("max")
        if (changes := (last > segment)[modelled.index]).any():
            raise make_data_error(
                records,
                modelled.record[changes].to_numpy(),
                f"The modelled rate of {route.name} (RATE = -1) follows columns that change after "
                f"these doses, and Torsten holds an infusion's rate. {_USE_STAN_HINT}",
            )


def _find_lag_sources(
    plan: TorstenPlan, records: Records, events: pd.DataFrame, time_group: Ints
) -> Arrays:
    """For each lagged compartment and event, the event whose lag holds at that time."""
    arrays = {}
    for number, route in enumerate(plan.features.routes):
        if route.lag is None or (name := f"lag_{route.entry_state}") in arrays:
            continue
        same = [k for k, r in enumerate(plan.features.routes) if r.entry_state == route.entry_state]
        doses = events[events.route.isin(same)]
        columns = _select_referenced_columns(plan, records, route.lag)
        values = columns.iloc[doses.record].set_index(doses.index)
        values = pd.concat([values, doses.lagged.rename(number)], axis=1)
        if (conflicts := values.groupby(time_group[doses.index]).transform("nunique") > 1).any(
            axis=None
        ):
            raise make_data_error(
                records,
                doses.record[conflicts.any(axis=1)].to_numpy(),
                f"These records give {route.name} doses at one time with different lags, and "
                f"Torsten takes one lag for each time. {_USE_STAN_HINT}",
            )
        source = np.searchsorted(time_group, np.arange(time_group.max(initial=-1) + 1))
        boluses_last = doses.sort_values("rate", key=lambda rate: rate == 0).index
        source[time_group[boluses_last]] = boluses_last
        arrays[name] = source[time_group]
    return arrays
