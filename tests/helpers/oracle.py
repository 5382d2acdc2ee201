"""An independent solver of NONMEM's event rules: one event at a time, sharing nothing with stangen.

Linear systems step by matrix exponential and others by solve_ivp. A steady state is reached by
repeating the dose until the amounts converge.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from scipy.integrate import solve_ivp
from scipy.linalg import expm

TIME_TOLERANCE = 1e-10
DEFAULT_ITEMS = {"EVID": 0, "AMT": 0, "CMT": 1, "RATE": 0, "II": 0, "ADDL": 0, "SS": 0}


@dataclass
class Route:
    """How a dose reaches one state. Each modifier is a function of a data row."""

    state: int
    lag: Callable = lambda row: 0.0
    fraction: Callable = lambda row: 1.0
    duration: Callable | None = None
    rate: Callable | None = None
    zero_order: bool = False


@dataclass
class System:
    size: int
    routes: dict[int, list[Route]]  # by CMT
    output: Callable  # (amounts, row) -> prediction
    matrix: Callable | None = None  # row -> K in dx/dt = K x
    derivative: Callable | None = None  # (amounts, row) -> dx/dt
    initial: Callable | None = None  # row -> amounts


@dataclass
class Infusion:
    state: int
    remaining_amount: float
    rate: Callable


@dataclass
class SubjectState:
    system: System
    amounts: np.ndarray
    pending_doses: list = field(default_factory=list)  # (time until it enters, dose record, route)
    active_infusions: list = field(default_factory=list)

    def schedule_dose(self, dose, repeats):
        for route in self.system.routes[dose.CMT]:
            for count in range(repeats + 1):
                delay = route.lag(dose) + count * dose.II
                if delay == 0:
                    self.apply_dose(dose, route, dose)
                else:
                    self.pending_doses.append((delay, dose, route))

    def apply_dose(self, dose, route, row):
        amount = dose.AMT * route.fraction(row)
        if amount == 0:
            return
        if route.zero_order or dose.RATE == -2:
            self.active_infusions.append(
                Infusion(route.state, amount, lambda _: amount / route.duration(row))
            )
        elif dose.RATE == -1:
            self.active_infusions.append(Infusion(route.state, amount, route.rate))
        elif dose.RATE > 0:
            self.active_infusions.append(Infusion(route.state, amount, lambda _: dose.RATE))
        else:
            self.amounts[route.state] += amount

    def advance_time(self, duration, row):
        """Advance by `duration` with the parameters of `row`, applying doses due at its end."""
        while duration > 0:
            delays = [
                delay for delay, _, _ in self.pending_doses if delay < duration - TIME_TOLERANCE
            ]
            step = min(
                [
                    duration,
                    *delays,
                    *(
                        infusion.remaining_amount / infusion.rate(row)
                        for infusion in self.active_infusions
                    ),
                ]
            )
            inflow = np.zeros(self.system.size)
            for infusion in self.active_infusions:
                inflow[infusion.state] += infusion.rate(row)
                infusion.remaining_amount -= infusion.rate(row) * step
            self.integrate_amounts(step, inflow, row)
            duration -= step
            self.active_infusions = [
                infusion
                for infusion in self.active_infusions
                if infusion.remaining_amount > 1e-13 * infusion.rate(row)
            ]
            pending, self.pending_doses = self.pending_doses, []
            for delay, dose, route in pending:
                if delay - step <= TIME_TOLERANCE:
                    self.apply_dose(dose, route, row)
                else:
                    self.pending_doses.append((delay - step, dose, route))

    def integrate_amounts(self, duration, inflow, row):
        system = self.system
        if system.matrix:
            size = system.size
            augmented = np.zeros((size + 3, size + 3))
            augmented[:size, : size + 1] = np.column_stack([system.matrix(row), inflow]) * duration
            # Two idle states avoid scipy's triangular shortcut, which loses digits at close rates.
            augmented[-1, -2] = augmented[-2, -1] = 1e-3
            self.amounts = (expm(augmented) @ np.append(self.amounts, [1, 0, 0]))[:size]
        else:
            solution = solve_ivp(
                lambda _, amounts: system.derivative(amounts, row) + inflow,
                (0, duration),
                self.amounts,
                method="LSODA",
                rtol=1e-11,
                atol=1e-13,
            )
            assert solution.success
            self.amounts = solution.y[:, -1].copy()


def create_initial_state(system, row):
    amounts = system.initial(row) if system.initial else np.zeros(system.size)
    return SubjectState(system, np.array(amounts, dtype=float))


def find_steady_state(system, dose):
    """The state just before the record's own dose."""
    state = create_initial_state(system, dose)
    tolerance = 1e-13 if system.matrix else 1e-10
    inflow = np.zeros(system.size)
    if dose.II == 0:
        for route in system.routes[dose.CMT]:
            inflow[route.state] += route.rate(dose) if dose.RATE == -1 else dose.RATE
    for cycle in range(100_000):
        if cycle == 5_000:  # by now the iteration only oscillates within its rounding error
            tolerance = max(tolerance, 1e-11)
        previous_amounts = state.amounts.copy()
        if dose.II == 0:
            state.integrate_amounts(100, inflow, dose)
        else:
            state.schedule_dose(dose, 0)
            state.advance_time(dose.II, dose)
        if np.all(
            np.abs(state.amounts - previous_amounts) <= tolerance * (np.abs(state.amounts) + 1e-2)
        ):
            return state
    raise AssertionError("no steady state")


def predict_rows(system, table, carry="backward"):
    """The prediction on every row of a DataFrame, after that row has acted."""
    predictions, previous = [], None
    for cells in table.to_dict("records"):
        row = SimpleNamespace(**(DEFAULT_ITEMS | cells))
        if previous is None or row.ID != previous.ID or row.EVID >= 3:
            state = create_initial_state(system, row)
        else:
            state.advance_time(row.TIME - previous.TIME, row if carry == "backward" else previous)
        if row.SS == 1:
            state = find_steady_state(system, row)
        elif row.SS == 2:
            steady_state = find_steady_state(system, row)
            state.amounts += steady_state.amounts
            state.pending_doses += steady_state.pending_doses
            state.active_infusions += steady_state.active_infusions
        if row.EVID in (1, 4):
            state.schedule_dose(row, int(row.ADDL))
        predictions.append(system.output(state.amounts, row))
        previous = row
    return np.array(predictions)
