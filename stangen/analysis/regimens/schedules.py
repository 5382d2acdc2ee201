"""The doses of one regimen for every subject of a population, as arrays and as records."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from stangen.analysis.columns import list_required_covariates
from stangen.analysis.prediction.formulas import Formula
from stangen.analysis.prediction.metrics import Intervals
from stangen.analysis.regimens import population
from stangen.arrays import Floats
from stangen.dataset import covariates
from stangen.dataset.cells import Column
from stangen.dataset.reader import read_records
from stangen.dataset.records import Records
from stangen.dataset.table import RawDataset
from stangen.dataset.view import ITEMS, get_compartment_numbers, list_column_names
from stangen.model.computed_columns import list_source_columns
from stangen.model.model import Model
from stangen.model.structure.analysis import find_constant_linear_forms, find_solved_states
from stangen.model.structure.linear import extract_linear_form
from stangen.model.tree import ZERO
from stangen.spec.document import Node, suggest_name

STEADY_STATE = "steady_state"


@dataclass(frozen=True, eq=False)
class Schedule:
    """Consecutive dosing periods. Each array is [subjects, periods]."""

    table: RawDataset  # the subjects' covariates
    amount: Floats
    interval: Floats
    dose_count: Floats  # 0 for a steady state
    duration: Floats  # 0 for a bolus; -1 and -2 are the values of RATE for a modelled infusion
    compartment: Floats

    @cached_property
    def scale(self) -> Floats:
        """Each subject's largest dose."""
        return np.asarray(self.amount.max(axis=1))

    @cached_property
    def period_starts(self) -> Floats:
        lengths = self.interval * np.maximum(self.dose_count, 1)
        return np.asarray(np.c_[np.zeros(len(lengths)), lengths[:, :-1].cumsum(axis=1)])

    @property
    def last_intervals(self) -> Intervals:
        interval, duration = self.interval[:, -1], np.maximum(self.duration[:, -1], 0)
        start = self.period_starts[:, -1] + interval * np.maximum(self.dose_count[:, -1] - 1, 0)
        return Intervals(np.arange(len(start)), start, start + interval, duration % interval)

    def normalize_amounts(self) -> Self:
        """Return the schedule divided by `scale`."""
        scale = self.scale[:, None]
        unit = np.divide(self.amount, scale, out=np.ones_like(self.amount), where=scale > 0)
        return replace(self, amount=unit)

    def is_equivalent(self, other: "Schedule", model: Model) -> bool:
        """Whether `model` predicts the same for both schedules."""
        arrays = ("amount", "interval", "dose_count", "duration", "compartment")
        return (
            self.amount.shape == other.amount.shape
            and all(np.allclose(getattr(self, x), getattr(other, x), 1e-12, 0) for x in arrays)
            and all(
                np.array_equal(first.text, second.text)
                for first, second in zip(
                    *(schedule._select_columns(model) for schedule in (self, other)), strict=True
                )
            )
        )

    def _select_columns(self, model: Model) -> list[Column]:
        names = list_required_covariates(model)
        names += list_column_names(model, filter(None, [model.data.refuse]))
        matches = {x: self.table.find_column(x) for x in names if x not in ITEMS}
        return [replace(column, header=name) for name, column in matches.items() if column]

    def build_records(self, model: Model, fitted: Records) -> Records:
        """Return one dose record for each subject and period, validated as new data are."""
        subject = np.arange(len(self.amount)).repeat(self.amount.shape[1])
        table = replace(self.table, columns=self._select_columns(model))
        table = population.select_subjects(table, subject)
        rate = np.divide(self.amount, self.duration, out=self.duration * 1, where=self.duration > 0)
        items = {
            "ID": subject + 1,
            "TIME": self.period_starts,
            "EVID": np.ones_like(subject),
            "AMT": self.amount,
            "RATE": rate,
            "II": self.interval,
            "ADDL": np.maximum(self.dose_count - 1, 0),
            "SS": 1 * (self.dose_count == 0),
            "CMT": self.compartment,
        }
        # Each subject has one occasion.
        items |= {
            x.per: subject * 0 for x in model.blocks if x.per and not table.find_column(x.per)
        }
        for name, values in items.items():
            table = population.assign_column(table, name, values.ravel())
        rules = replace(model.data, columns={}, ignore=None, reset_on=None, renumbered={})
        rules = replace(rules, missing=rules.missing and ())  # the codes are blanked already
        return read_records(replace(model, data=rules), table, need_dv=False, fitted=fitted)


def is_dose_proportional(model: Model) -> bool:
    """Whether scaling every dose, at a fixed duration, scales the only endpoint's prediction."""
    states, prediction = find_solved_states(model), model.endpoints[0].prediction or ZERO
    forms = find_constant_linear_forms(model, states)
    output = extract_linear_form(model, prediction, states)
    exprs = [*covariates.list_prediction_exprs(model), model.data.refuse or ZERO]
    columns = list_column_names(model, exprs) + list_source_columns(model.data.computed)
    return (
        output is not None
        and len(forms) == len(states)
        and not any(form.source for form in (output, *forms.values()))
        and all(state.initial == ZERO for state in model.compartments if state.name in states)
        and not any(route.rate is not None for route in model.routes)
        and not any(name in ("AMT", "RATE") or name.startswith("last_dose") for name in columns)
    )


def build_schedule(
    model: Model, fitted: Records, table: RawDataset, periods: Sequence[Node]
) -> Schedule:
    """Evaluate the validated `periods` of a regimen for each subject of `table`."""
    columns = [
        _evaluate_period(model, fitted, table, period, is_first=index == 0)
        for index, period in enumerate(periods)
    ]
    return Schedule(table, *np.stack(columns, axis=-1))


def _evaluate_period(
    model: Model, fitted: Records, table: RawDataset, period: Node, *, is_first: bool
) -> Floats:
    names, entries = population.create_namespace(model, table), period.entries

    def evaluate_key(key: str, rule: str) -> Floats:
        values = Formula.from_node(entries[key], names).evaluate(table)
        is_valid = {
            "0 or more": values >= 0,
            "above 0": values > 0,
            f"an integer of 1 or more, or {STEADY_STATE}": (values >= 1) & (values % 1 == 0),
            "0 or more, -1 or -2": (values >= 0) | np.isin(values, (-1, -2)),
        }[rule] & np.isfinite(values)
        if not is_valid.all():
            row = np.argmin(is_valid)
            source = f"{table.source}, {table.line_label} {table.line[row]}"
            hint = f"It is {values[row]:g}" + f" for the subject from {source}" * bool(
                is_valid.any()
            )
            raise entries[key].make_error(f"`{key}` must be {rule}", f"{hint}.")
        return values

    amount, interval = evaluate_key("amount", "0 or more"), evaluate_key("interval", "above 0")
    doses = entries["doses"]
    if doses.value != STEADY_STATE:
        if str(doses.value).lower().replace(" ", "_").replace("-", "_") in ("ss", STEADY_STATE):
            raise doses.make_error(f"`doses` cannot be `{doses.value}`", f"Write `{STEADY_STATE}`.")
        dose_count = evaluate_key("doses", f"an integer of 1 or more, or {STEADY_STATE}")
    elif is_first:
        dose_count = np.zeros_like(amount)
    else:
        cause = "a steady state does not depend on the periods before it"
        raise doses.make_error(cause, "Remove those periods, or give a count of doses.")
    number = _select_compartment(model, fitted, period)
    if "duration" in entries and "rate" in entries:
        raise entries["rate"].make_key_error("`duration` already sets the rate", "Remove one.")
    if "duration" in entries:
        duration = evaluate_key("duration", "0 or more")
    elif "rate" in entries:
        rate = evaluate_key("rate", "0 or more, -1 or -2")
        duration = np.divide(amount, rate, out=rate * 1, where=rate > 0)
    else:
        duration = np.full_like(amount, _get_fitted_rate(fitted, number, period))
    return np.array([amount, interval, dose_count, duration, np.full_like(amount, number)])


def _select_compartment(model: Model, fitted: Records, period: Node) -> int:
    numbers = get_compartment_numbers(model)
    if node := period.get_child("compartment"):
        by_text = numbers | {str(number): number for number in numbers.values()}
        if node.value not in by_text:
            cause = f"the model has no compartment `{node.value}`"
            raise node.make_error(cause, suggest_name(str(node.value), numbers))
        return by_text[str(node.value)]
    dosed = np.unique(fitted.cmt[fitted.amt > 0])
    if len(dosed) > 1:
        choices = " or ".join(name for name, number in numbers.items() if number in dosed)
        cause = "the fitted data have doses to several compartments"
        raise period.make_error(cause, f"Add `compartment`: {choices}.")
    return int(dosed[0]) if dosed.size else next(iter(numbers.values()), 1)


def _get_fitted_rate(fitted: Records, compartment: int, period: Node) -> float:
    """Return the RATE of the fitted doses to `compartment`, if they are all of one kind."""
    rates = np.unique(np.minimum(fitted.rate[(fitted.cmt == compartment) & (fitted.amt > 0)], 1e-9))
    if len(rates) > 1 or (rates > 0).any():
        hint = "Add `duration`, which is 0 for a bolus"
        hint += "".join(f", or `rate: {rate:g}`" for rate in rates if rate < 0)
        raise period.make_error("the fitted data have infusions into this compartment", f"{hint}.")
    return float(rates[0]) if rates.size else 0.0
