"""NONMEM's data items: defaults, allowed values and invalid combinations."""

import numpy as np
import pandas as pd

from stangen.arrays import Floats, Ints, Mask
from stangen.dataset.doses import find_first_rows
from stangen.dataset.records import Items
from stangen.dataset.times import read_time
from stangen.dataset.view import DOSE_ITEMS, DatasetView, get_compartment_numbers
from stangen.model.tree import TIME

ALLOWED_VALUES = {"EVID": (0, 1, 2, 3, 4), "MDV": (0, 1), "SS": (0, 1, 2)}


def resolve_defaults(view: DatasetView) -> None:
    """Give empty and absent items their defaults. A non-numeric cell stays NaN."""

    def apply_default(name: str, value: float | Mask) -> Floats:
        column = view.get_column(name)
        view.resolved[name] = np.where(column.missing, value, column.numbers)
        return view.resolved[name]

    amt, rate, _, _, ss = (apply_default(name, 0) for name in DOSE_ITEMS)
    evid = apply_default("EVID", (amt > 0) | ((ss > 0) & (rate != 0)))
    apply_default("MDV", evid != 0)


def read_items(view: DatasetView) -> Items:
    """Read and validate the items. EVID is -1 on a row with an invalid item."""
    subject, subject_ids = _read_subjects(view)
    time = view.resolved["TIME"] = read_time(view, subject)
    is_valid = _check_cells(view)
    evid = np.where(is_valid, view.get_values("EVID"), -1).astype(np.int64)
    is_dose = (evid == 1) | (evid == 4)
    view.add_error(
        (np.diff(time, prepend=time[0]) < 0) & ~find_first_rows(subject) & is_valid & (evid < 3),
        "TIME goes back without a reset. Rows are never sorted for you: put them in order, "
        "start the new occasion with EVID 3 or 4, or name its column in data.reset_on.",
        view.get_column("TIME").text,
    )
    for name in ("AMT", "RATE", "ADDL", "SS"):
        view.add_error(
            is_valid & ~is_dose & (view.get_values(name) != 0),
            f"{name} is set on a row that gives no dose. Clear it, or give the dose its own row "
            "with EVID 1 or 4.",
            view.get_column(name).text,
        )
    amt, rate, ii, addl, ss = (np.where(is_dose, view.get_values(name), 0.0) for name in DOSE_ITEMS)
    _check_doses(view, is_dose)
    cmt = _read_compartments(view, is_dose, evid)
    rate[(amt == 0) & ((ss == 0) | (ii > 0))] = 0  # a placebo infusion takes no time
    return Items(
        source=view.table.source,
        line_label=view.table.line_label,
        line=view.table.line,
        subject_ids=subject_ids,
        subject=subject,
        time=time,
        evid=evid,
        amt=amt,
        cmt=cmt,
        rate=rate,
        ii=ii,
        addl=addl.astype(np.int64),
        ss=ss.astype(np.int64),
    )


def _read_subjects(view: DatasetView) -> tuple[Ints, tuple[str, ...]]:
    has_id = view.ids != ""
    view.add_error(~has_id, f"{view.get_header('ID')} is missing.")
    subject, ids = pd.factorize(view.ids)
    rows = np.flatnonzero(has_id)
    starts = rows[find_first_rows(subject[rows])]
    cause = "This subject's rows are not together. Move them, or give each subject its own ID."
    view.add_error(starts[pd.Index(subject[starts]).duplicated()], cause)
    is_variant = pd.Index([text.casefold().lstrip("0") or text for text in ids]).duplicated()
    view.add_error(
        starts[is_variant[subject[starts]]],
        "This ID differs from an earlier one only in letter case or leading zeros. "
        "Spell one subject one way, and two subjects differently.",
    )
    return subject.astype(np.int64), tuple(ids)


def _check_cells(view: DatasetView) -> Mask:
    """Report invalid item values, and return a mask of the valid rows."""
    valid_rows = view.all_rows.copy()
    for name in ("EVID", "MDV", *DOSE_ITEMS):
        values = view.read_numbers(name, view.all_rows)
        if name in ALLOWED_VALUES:
            valid = np.isin(values, ALLOWED_VALUES[name])
            rule = f"one of {str(ALLOWED_VALUES[name])[1:-1]}"
        elif name == "RATE":
            valid = (values >= 0) | np.isin(values, (-1, -2))
            rule = "0 or more, -1 (modelled rate) or -2 (modelled duration)"
        elif name == "ADDL":
            valid = (values >= 0) & (values < 1e15) & (values % 1 == 0)
            rule = "a count of doses"
        else:
            valid, rule = values >= 0, "0 or more"
        if not valid.all():
            cause = f"{view.get_header(name)} must be {rule}."
            view.add_error(~valid & ~np.isnan(values), cause, view.get_column(name).text)
        valid_rows &= valid
    return valid_rows


def _check_doses(view: DatasetView, is_dose: Mask) -> None:
    amt, rate, ii, addl, ss = (view.get_values(name) for name in DOSE_ITEMS)
    is_constant = (ss > 0) & (amt == 0) & (ii == 0) & ((rate > 0) | (rate == -1))
    rules = {
        "AMT is missing on a dose record.": view.get_column("AMT").missing & ~is_constant,
        "ADDL needs II, the time between doses.": (addl > 0) & (ii == 0) & ~is_constant,
        "A constant steady-state infusion cannot have ADDL.": (addl > 0) & is_constant,
        "SS needs II, the time between doses; or, for a constant infusion, AMT 0 and a RATE "
        "above 0 or of -1.": (ss > 0) & (ii == 0) & ~is_constant,
        "RATE is set but AMT is 0. Only a constant steady-state infusion, with SS and with II 0, "
        "has no amount.": (rate > 0) & (amt == 0) & ~is_constant,
    }
    if not view.has_column("ADDL"):
        cause = "II is set, but there is neither SS nor an ADDL column, so no dose would repeat."
        rules[cause] = (ii > 0) & (ss == 0)
    derivatives = [state.derivative for state in view.model.compartments]
    if TIME in view.model.collect_dependencies(derivatives):
        cause = "There is no steady state, as a derivative depends on t. Give the doses with ADDL."
        rules[cause] = ss > 0
    for cause, rows in rules.items():
        view.add_error(is_dose & rows, cause)


def _read_compartments(view: DatasetView, is_dose: Mask, evid: Ints) -> Ints:
    model, column = view.model, view.get_column("CMT")
    numbers = get_compartment_numbers(model)
    if not numbers:  # doses reach the prediction only through tad and last_dose
        return is_dose.astype(np.int64)
    by_name = column.map_cells(lambda cell: numbers.get(cell, np.nan), float)
    cmt = np.where(np.isnan(by_name), column.numbers, by_name)
    cause = "Switching a compartment off with a negative CMT is not supported."
    view.add_error((evid == 2) & (cmt < 0), cause)
    cmt[column.missing | (cmt == 0)] = next(iter(numbers.values()))
    for number, error in model.data.renumbered.items():
        if np.any(is_dose & (cmt == number)):
            raise error
    is_known = np.isin(cmt, list(numbers.values()))
    choices = ", ".join(f"{number} ({name})" for name, number in numbers.items())
    cause = f"The dose's CMT is none of {choices}. A compartment's cmt key sets its number."
    view.add_error(is_dose & ~is_known, cause, column.text)
    rate = view.get_values("RATE")
    for route in model.routes:
        if route.transit_count:
            view.add_error(
                is_dose & (cmt == route.number) & (rate > 0),
                f"RATE is above 0, but {route.name} takes no infusions, as its transit count is "
                "not a constant integer. Give an integer count, or boluses.",
            )
        for code, key, modifier in ((-1, "rate", route.rate), (-2, "duration", route.duration)):
            if modifier is None and not route.always_zero_order:
                cause = f"the compartment {route.name} has no {key} in the spec"
                rows = is_dose & (cmt == route.number) & (rate == code)
                view.add_error(rows, f"RATE is {code}, but {cause}.")
    return np.where(is_dose & is_known, cmt, 0).astype(np.int64)
