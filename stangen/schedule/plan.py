"""What a program must handle, given the model and the events that its data hold."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from stangen.arrays import Mask
from stangen.dataset.doses import DOSE_AMOUNT_COLUMNS, expand_doses, find_first_rows
from stangen.dataset.records import Records
from stangen.model.dose_history import DoseHistory, is_clock, parse_dose_history
from stangen.model.model import Model, Route
from stangen.model.structure.analysis import (
    Structure,
    analyze_structure,
    find_constant_linear_forms,
    find_solved_states,
)
from stangen.model.structure.switches import resolve_switches
from stangen.model.tree import TIME, ZERO, Expr, Ref


@dataclass(frozen=True)
class DataFeatures:
    routes: tuple[Route, ...]
    given_rates: bool  # RATE > 0
    modelled_durations: bool  # RATE = -2
    modelled_rates: bool  # RATE = -1
    resets: bool
    steady_states: bool
    added_steady_states: bool  # SS = 2
    varying_covariates: bool
    dose_series: bool  # long runs of equal doses at equal intervals

    @property
    def infusions(self) -> bool:
        return self.given_rates or self.modelled_durations or self.modelled_rates


@dataclass(frozen=True, eq=False)
class Plan:
    model: Model
    structure: Structure
    features: DataFeatures
    # The program that adapts a grid. It has one more parameter for each step.
    estimates_step_errors: bool = field(default=False, kw_only=True)

    @cached_property
    def initial(self) -> dict[str, Expr]:
        solved = (state for state in self.model.compartments if state.name in self.structure.states)
        return {state.name: state.initial for state in solved if state.initial != ZERO}

    @cached_property
    def segment_columns(self) -> tuple[str, ...]:
        """A segment is a run of one subject's records over which these stay the same."""
        return _find_segment_columns(self.model, self.structure, self.features.routes)

    @cached_property
    def modifier_columns(self) -> tuple[str, ...]:
        """The columns that dose modifiers read where a dose enters, and not on its record."""
        routes = self.features.routes
        exprs = [
            expr
            for r in routes
            for expr in (r.bioavailability, r.duration, r.rate, r.transit_count, r.transit_time)
            if expr is not None
        ]
        names = _list_columns(self.model, self.model.collect_dependencies(exprs))
        return tuple(name for name in names if name not in DOSE_AMOUNT_COLUMNS)

    @cached_property
    def dose_histories(self) -> list[DoseHistory]:
        """Histories whose tad or last_dose a derivative reads. They change at ADDL doses too."""
        used = self.model.collect_dependencies(_list_derivatives(self.model, self.structure))
        return list(dict.fromkeys(filter(None, (parse_dose_history(ref)[1] for ref in used))))

    @cached_property
    def estimated_switch_times(self) -> list[Expr]:
        return [expr for expr in self.model.switch_times if is_estimated(self.model, expr)]

    @property
    def transit_routes(self) -> list[Route]:
        """The dosed routes with a gamma-distributed delay."""
        return [route for route in self.features.routes if route.transit_count]

    @property
    def has_lag(self) -> bool:
        return any(route.lag is not None for route in self.features.routes)

    @property
    def has_estimated_lag(self) -> bool:
        return any(
            route.lag and is_estimated(self.model, route.lag) for route in self.features.routes
        )

    @property
    def schedules_in_stan(self) -> bool:
        """Whether parameters decide when an input starts or stops, or a rate switches."""
        features = self.features
        has_bioavailability = any(route.bioavailability is not None for route in features.routes)
        return (
            self.has_lag
            or bool(self.estimated_switch_times)
            or features.modelled_durations
            or features.modelled_rates
            or (features.given_rates and has_bioavailability)
        )

    @property
    def uses_superposition(self) -> bool:
        """Whether all the doses between two samples can be summed into one step."""
        return (
            self.structure.is_closed_form
            and bool(self.features.routes)
            and not (self.features.infusions or self.initial or self.structure.network.sources)
            and not self.estimated_switch_times
        )

    @property
    def has_constant_rates(self) -> bool:
        changes = self.features.varying_covariates, self.dose_histories, self.model.switch_times
        return not any(changes)

    @property
    def has_exact_steady_state(self) -> bool:
        """Whether one dosing cycle at constant rates gives a steady state, with no run-in."""
        return self.structure.is_closed_form and not self.model.switch_times

    @cached_property
    def reads_time(self) -> bool:
        """Whether the derivative of a compartment with no closed form reads t."""
        states = self.structure.numerical_states
        derivatives = [
            state.derivative for state in self.model.compartments if state.name in states
        ]
        return TIME in self.model.collect_dependencies(derivatives)

    @cached_property
    def has_linear_derivatives(self) -> bool:
        """Whether every solved compartment is linear, with constant rates between records."""
        states = self.structure.states
        return len(find_constant_linear_forms(self.model, states)) == len(states)

    @property
    def solves_steady_states(self) -> bool:
        """Whether a numerical solver finds the amounts that one cycle reproduces."""
        is_periodic = not (self.model.switch_times or self.reads_time)
        can_solve = self.structure.uses_fixed_grid or self.model.solver.uses_newton
        return self.features.steady_states and can_solve and is_periodic

    @property
    def samples_between_steps(self) -> bool:
        """Whether steps end at doses, and samples are computed from the preceding step."""
        return self.uses_superposition and self.has_constant_rates and not self.has_lag

    @property
    def uses_geometric_series(self) -> bool:
        merges = self.features.dose_series and not self.has_lag
        return self.uses_superposition and (merges or self.sums_steady_states)

    @property
    def sums_steady_states(self) -> bool:
        """Whether the linear compartments reach steady state by a geometric series."""
        is_exact = self.features.steady_states and self.has_exact_steady_state
        return is_exact or self.solves_steady_states

    @property
    def has_resets(self) -> bool:
        return self.features.resets or self.features.steady_states

    @property
    def has_grid(self) -> bool:
        """Whether accuracy depends on the step size or the run-in length."""
        structure, features = self.structure, self.features
        has_runtime_infusions = features.infusions and self.schedules_in_stan
        needs_run_in = not self.has_exact_steady_state or has_runtime_infusions
        return structure.uses_fixed_grid or (features.steady_states and needs_run_in)

    def describe_features(self) -> list[str]:
        """Every property of the data that shapes the program, for its header."""
        features = self.features
        routes = [f"{route.name} (CMT {route.number})" for route in features.routes]
        descriptions = {
            f"doses to {' and '.join(routes)}" if routes else "no doses": True,
            "infusions at a given RATE": features.given_rates,
            "RATE = -1": features.modelled_rates,
            "RATE = -2": features.modelled_durations,
            "resets": features.resets,
            "steady states": features.steady_states,
            "SS = 2": features.added_steady_states,
            "covariates that change within a subject": features.varying_covariates,
            "long series of equal doses": self.uses_geometric_series
            and not self.sums_steady_states,
        }
        return [text for text, is_present in descriptions.items() if is_present]


def make_plan(model: Model, records: Records | None) -> Plan:
    """With no records, the plan covers every kind of event."""
    model = resolve_switches(model, find_solved_states(model))
    structure = analyze_structure(model)
    routes = tuple(route for route in model.routes if route.entry_state in structure.states)
    if records is None:
        dosed = bool(routes)
        features = DataFeatures(
            routes=routes,
            given_rates=dosed,
            modelled_durations=any(route.duration is not None for route in routes),
            modelled_rates=any(route.rate is not None for route in routes),
            resets=dosed,
            steady_states=dosed,
            added_steady_states=dosed,
            varying_covariates=bool(_find_segment_columns(model, structure, routes)),
            dose_series=False,
        )
        return Plan(model, structure, features)

    routes = tuple(route for route in routes if (records.cmt == route.number).any())
    route_rates = [get_route_rates(records, route)[records.cmt == route.number] for route in routes]
    rates = np.concatenate([[], *route_rates])
    columns = _find_segment_columns(model, structure, routes)
    features = DataFeatures(
        routes=routes,
        given_rates=bool((rates > 0).any()),
        modelled_durations=bool((rates == -2).any()),
        modelled_rates=bool((rates == -1).any()),
        resets=bool(structure.states) and bool((records.evid >= 3).any()),
        steady_states=bool(structure.states) and bool((records.ss > 0).any()),
        added_steady_states=bool(structure.states) and bool((records.ss == 2).any()),
        varying_covariates=bool(
            (find_segment_starts(records, columns) != find_first_rows(records.subject)).any()
        ),
        dose_series=_has_dose_series(records),
    )
    return Plan(model, structure, features)


def get_route_rates(records: Records, route: Route) -> np.ndarray:
    """Return the effective RATE: a zero-order route infuses every dose over its duration."""
    if not route.always_zero_order:
        return records.rate
    return np.where(records.amt > 0, -2.0, records.rate)


def find_segment_starts(records: Records, columns: Iterable[str]) -> Mask:
    starts = find_first_rows(records.subject)
    for name in columns:
        values = records.columns[name]
        starts[1:] |= values[1:] != values[:-1]
    return starts


def is_estimated(model: Model, expr: Expr) -> bool:
    return any(ref.kind in ("population", "effect") for ref in model.collect_dependencies([expr]))


def _list_derivatives(model: Model, structure: Structure) -> list[Expr]:
    return [state.derivative for state in model.compartments if state.name in structure.states]


def _find_segment_columns(
    model: Model, structure: Structure, routes: tuple[Route, ...]
) -> tuple[str, ...]:
    initial = [state.initial for state in model.compartments if state.name in structure.states]
    modifiers = [expr for route in routes for expr in route.modifiers]
    dosing = model.collect_dependencies(modifiers)
    exprs = [*_list_derivatives(model, structure), *initial, model.rejection or ZERO]
    used = model.collect_dependencies(exprs)
    used += [ref for ref in dosing if ref.kind != "column" or ref.name not in DOSE_AMOUNT_COLUMNS]
    return _list_columns(model, used)


def _list_columns(model: Model, used: list[Ref]) -> tuple[str, ...]:
    """The columns among `used`, and those that select its random effects."""
    columns = [ref.name for ref in used if ref.kind == "column" and not is_clock(ref)]
    columns += [
        block.per
        for block in model.blocks
        if block.per and any(Ref("effect", effect.name) in used for effect in block.effects)
    ]
    return tuple(dict.fromkeys(columns))


def _has_dose_series(records: Records) -> bool:
    """Whether most doses are repeats. A geometric series costs about as much as three doses."""
    doses = expand_doses(records)
    # Unobserved rows do not count, so that a plot's time grid needs no other program.
    samples_before = (np.cumsum(records.observed) - records.observed)[doses.row]
    repeats = (
        (np.diff(samples_before)[1:] == 0)
        & (np.diff(records.amt[doses.record])[1:] == 0)
        & np.isclose(np.diff(doses.time, 2), 0)
    )
    return bool(repeats.sum() > 0.6 * len(doses.time))
