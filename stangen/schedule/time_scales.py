"""The model's time scales at typical values, for grid step sizes and fixed switch times."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from stangen.arrays import Floats, Ints
from stangen.dataset.records import Records
from stangen.model.evaluate import evaluate_expression
from stangen.model.population import compute_initial_values
from stangen.model.tree import TIME, Expr, Ref
from stangen.schedule.delays import INITIAL_LIMITS, DelayLimits
from stangen.schedule.plan import Plan

MAX_SAMPLED_ROWS = 50


@dataclass(frozen=True)
class AdaptedGrid:
    """Knots, as in `get_sort_keys`, that are added to the solver's grid of one refinement level."""

    points: tuple[complex, ...] = ()
    level: int = 0
    is_provisional: bool = False  # adapted during burn-in, and to be replaced

    @property
    def is_settled(self) -> bool:
        return bool(self.points) and not self.is_provisional


NO_ADAPTATION = AdaptedGrid()


@dataclass(frozen=True, eq=False)
class TimeScaleEstimator:
    plan: Plan
    records: Records
    reference_values: Mapping[str, float] | None = None  # None: the inits
    delay_limits: DelayLimits = INITIAL_LIMITS
    adapted_grid: AdaptedGrid = NO_ADAPTATION

    @cached_property
    def population(self) -> Mapping[str, float]:  # the inits are slow, and seldom needed
        return self.reference_values or compute_initial_values(self.plan.model)

    def evaluate_typical(
        self, expr: Expr, rows: Ints, overrides: Mapping[Ref, Floats] | None = None
    ) -> Floats:
        """Evaluate `expr` on `rows`, with random effects at zero."""
        model, records = self.plan.model, self.records
        values: dict[Ref, ArrayLike] = {TIME: records.time[rows]}
        if not rows.size:
            return np.zeros(0)
        for ref in model.collect_dependencies([expr]):
            if ref.kind == "column" and ref not in (overrides or {}):
                values[ref] = records.columns[ref.name][rows]
            elif ref.kind == "effect":
                values[ref] = 0.0
            elif ref.kind == "population":
                values[ref] = self.population[ref.name]
        result = evaluate_expression(model, expr, {**values, **(overrides or {})})
        return np.broadcast_to(result, rows.shape).astype(float)

    def _sample_clocks(self, rows: Ints) -> tuple[Ints, dict[Ref, Floats]]:
        """Return `rows` and their time variables, repeated on both sides of every switch time."""
        time = self.records.time[rows]
        names = [history.get_column("tad") for history in self.plan.dose_histories]
        columns = self.records.columns
        origins = {Ref("dose_time", name): time - columns[name][rows] for name in names}
        times = [time]
        for expr in self.plan.model.switch_times:
            switch = self.evaluate_typical(expr, rows, origins)
            is_relevant = (self.records.time.min() <= switch) & (switch <= self.records.time.max())
            times += [np.where(is_relevant, switch + side, time) for side in (-1e-6, 1e-6)]
        clocks = {TIME: np.concatenate(times)}
        for origin, values in origins.items():
            elapsed = np.maximum(clocks[TIME] - np.tile(values, len(times)), 0)
            clocks[Ref("column", origin.name)] = elapsed
        midpoints = {Ref("midpoint", ref.name): values for ref, values in clocks.items()}
        return np.tile(rows, len(times)), clocks | midpoints

    def estimate_rates(self, states: tuple[str, ...], empty_states: tuple[str, ...] = ()) -> Floats:
        """Return the non-zero eigenvalue magnitudes of the Jacobian, with and without drug.

        The compartments in `empty_states` hold no drug in either case.
        """
        indices = [self.plan.structure.states.index(state) for state in states]
        jacobians = self._compute_jacobians(empty_states) if empty_states else self._dosed_jacobians
        magnitudes = np.abs(np.linalg.eigvals(jacobians[:, indices][:, :, indices])).ravel()
        return np.asarray(magnitudes[magnitudes > 1e-9 * magnitudes.max(initial=0)], float)

    @cached_property
    def _dosed_jacobians(self) -> Floats:
        return self._compute_jacobians(())

    def _compute_jacobians(self, empty_states: tuple[str, ...]) -> Floats:
        states = self.plan.structure.states
        count = len(self.records.time)
        rows = np.linspace(0, count - 1, min(count, MAX_SAMPLED_ROWS)).astype(np.int64)
        rows, clocks = self._sample_clocks(rows.repeat(2))
        dose_amount = np.tile([0.0, self.records.amt.max()], len(rows) // 2)
        point = {state: dose_amount * (state not in empty_states) for state in states}
        for state, expr in self.plan.initial.items():
            point[state] = self.evaluate_typical(expr, rows)
        derivatives = {state.name: state.derivative for state in self.plan.model.compartments}

        def evaluate_derivatives(amounts: Mapping[str, Floats]) -> Floats:
            values = clocks | {Ref("state", state): amount for state, amount in amounts.items()}
            slopes = [self.evaluate_typical(derivatives[state], rows, values) for state in states]
            return np.stack(slopes, axis=-1)

        base, columns = evaluate_derivatives(point), []
        for state in states:
            step = 1e-6 * (np.abs(point[state]) + 1e-3)
            perturbed = evaluate_derivatives({**point, state: point[state] + step})
            columns.append((perturbed - base) / step[:, None])
        return np.asarray(np.nan_to_num(np.stack(columns, axis=-1), posinf=0, neginf=0), float)
