"""The last dosing interval of a linear model with constant covariates, as sums of exponentials.

The program needs about 150 times on a curve to find its peak, and this needs none. The rates and
dose modifiers are the model's own expressions, and `simulation` checks the result on the program.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from stangen.analysis.columns import list_required_covariates
from stangen.analysis.regimens.exponentials import Phase
from stangen.analysis.regimens.schedules import Schedule, is_dose_proportional
from stangen.arrays import AnyArray, Floats, Ints
from stangen.dataset.covariates import list_dose_modifiers
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Model, Route
from stangen.model.structure.analysis import Structure, analyze_structure
from stangen.model.structure.linear import extract_linear_form
from stangen.model.tree import ONE, ZERO, Expr, Ref, iter_references, sum_terms

_MIN_RATE_GAP = 1e-7  # relative; Sylvester's formula divides by the differences of rates

type Evaluator = Callable[[Expr], Floats]


@dataclass(frozen=True, eq=False)
class SuperpositionSolver:
    model: Model  # with one endpoint
    schedule: Schedule

    @cached_property
    def structure(self) -> Structure:
        return analyze_structure(self.model)

    @cached_property
    def period_routes(self) -> list[list[Route]]:
        numbers = self.schedule.compartment[0]
        return [[route for route in self.model.routes if route.number == x] for x in numbers]

    @cached_property
    def output_terms(self) -> dict[str, Expr]:
        prediction = self.model.endpoints[0].prediction or ZERO
        form = extract_linear_form(self.model, prediction, self.structure.states)
        return {k: sum_terms(terms) for k, terms in form.coefficients.items()} if form else {}

    @cached_property
    def constant_columns(self) -> list[str]:
        """The covariates, and the columns that are computed from those alone."""
        names = list_required_covariates(self.model)
        for name, expr in self.model.data.computed.items():
            if all(ref.kind == "column" and ref.name in names for ref in iter_references(expr)):
                names.append(name)
        return names

    @cached_property
    def is_applicable(self) -> bool:
        model, states = self.model, self.structure.states
        if not (states and self.structure.is_closed_form and is_dose_proportional(model)):
            return False
        exprs = [state.derivative for state in model.compartments if state.name in states]
        exprs += [*self.output_terms.values(), *list_dose_modifiers(model), model.rejection or ZERO]
        return all(len(routes) == 1 for routes in self.period_routes) and all(
            ref.kind in ("population", "constant", "effect", "definition", "state")
            or (ref.kind == "column" and ref.name in self.constant_columns)
            for ref in model.collect_dependencies(exprs)
        )

    def build_phases(self, values: Mapping[Ref, AnyArray], subjects: Ints) -> list[Phase] | None:
        """Return the phases before, during and after the last input, with a curve per subject.

        `subjects` may have any shape that `values` broadcast to, and is flattened. Returns None if
        rates tie, an input outlasts its interval, or a value is one that the program rejects.
        """
        known = dict(values)
        for ref in (Ref("definition", name) for name in self.model.definitions):
            inputs = self.model.collect_dependencies([ref])
            if all(x in known or x.kind in ("definition", "constant") for x in inputs):
                known[ref] = evaluate_expression(self.model, ref, known)

        def evaluate_flat(expr: Expr) -> Floats:
            result = evaluate_expression(self.model, expr, known)
            return np.broadcast_to(result, subjects.shape).ravel()

        if evaluate_flat(self.model.rejection or ZERO).any():
            return None
        for rule in self.model.ranges:
            if all(x in known or x.kind == "constant" for x in iter_references(rule.expr)):
                value = evaluate_flat(rule.expr)
                if (value < rule.lower).any() or (
                    rule.upper is not None and (value > rule.upper).any()
                ):
                    return None
        with np.errstate(all="ignore"):
            rates = self._compute_rates(evaluate_flat)
            gaps = [np.abs(first / second - 1).min() for first, second in combinations(rates, 2)]
            if not (rates.min() > 0 and min(gaps, default=1) > _MIN_RATE_GAP):
                return None
            phases = self._sum_doses(evaluate_flat, rates, subjects.ravel())
        return phases if phases and all(np.isfinite(x.coefficients).all() for x in phases) else None

    def _compute_rates(self, evaluate: Evaluator) -> Floats:
        """Return the eigenvalues of the negated rate matrix, as [modes, curves]."""
        network = self.structure.network
        rates: list[Floats] = []
        for states in self.structure.components:
            # Compartments that exchange with a central one are similar to a symmetric matrix.
            entries = [
                evaluate(network.get_exit_rate(a))
                if a == b
                else np.sqrt(evaluate(network.get_rate(a, b)) * evaluate(network.get_rate(b, a)))
                for a in states
                for b in states
            ]
            matrices = np.nan_to_num(np.stack(entries, axis=-1), posinf=0, neginf=0)
            rates += (
                [*np.linalg.eigvalsh(matrices.reshape(-1, len(states), len(states))).T]
                if states[1:]
                else entries
            )
        return np.array(rates)

    def _compute_response(self, evaluate: Evaluator, rates: Floats, entry_state: str) -> Floats:
        """Return each mode's coefficient after a unit bolus, by Sylvester's formula."""
        network, states = self.structure.network, self.structure.states
        exits = {state: evaluate(network.get_exit_rate(state)) for state in states}
        flows = {
            (a, b): evaluate(network.get_rate(a, b))
            for a in states
            for b in states
            if a != b and network.get_rate(a, b) != ZERO
        }
        outputs = {state: evaluate(term) for state, term in self.output_terms.items()}
        response = np.zeros_like(rates)
        for mode, rate in enumerate(rates):
            amounts = {state: np.array(float(state == entry_state)) for state in states}
            for other in np.delete(rates, mode, axis=0):
                product = {state: (other - exits[state]) * amounts[state] for state in states}
                for (source, target), flow in flows.items():
                    product[target] += flow * amounts[source]
                amounts = {state: amount / (other - rate) for state, amount in product.items()}
            response[mode] = sum(factor * amounts[state] for state, factor in outputs.items())
        return response

    def _sum_doses(self, evaluate: Evaluator, rates: Floats, subjects: Ints) -> list[Phase] | None:
        schedule, carried = self.schedule, np.zeros_like(rates)
        for period, (route,) in enumerate(self.period_routes):
            amount, interval, count, duration = (
                values[subjects, period]
                for values in (
                    schedule.amount,
                    schedule.interval,
                    schedule.dose_count,
                    schedule.duration,
                )
            )
            fraction, lag = evaluate(route.bioavailability or ONE), evaluate(route.lag or ZERO)
            is_modelled = (duration == -2) | route.always_zero_order
            duration = np.where(is_modelled, evaluate(route.duration or ZERO), fraction * duration)
            remaining = interval - lag - duration
            if not min(lag.min(), duration.min(), remaining.min()) >= 0 or (lag == interval).any():
                return None
            dose = fraction * amount * self._compute_response(evaluate, rates, route.entry_state)
            plateau = np.where(duration > 0, dose / (rates * duration), 0)
            added = np.where(duration > 0, -plateau * np.expm1(-rates * duration), dose)
            # `carried` holds the modes at a dose's time; the doses before the last are a series.
            at_end = added * np.exp(-rates * remaining)
            elapsed = np.where(count == 0, np.inf, (count - 1) * interval)
            series = np.expm1(-rates * elapsed) / np.expm1(-rates * interval)
            before = carried * np.exp(-rates * elapsed) + at_end * series
            carried = before * np.exp(-rates * interval) + at_end
        at_entry, zero = before * np.exp(-rates * lag), np.zeros_like(lag)
        at_stop = at_entry * np.exp(-rates * duration) + added
        return [
            Phase(zero, lag, zero, before, rates),
            Phase(lag, duration, plateau.sum(axis=0), at_entry - plateau, rates),
            Phase(lag + duration, remaining, zero, at_stop, rates),
        ]
