"""What NM-TRAN changes in the data, or reads otherwise than stangen, as edits to their copy."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from stangen.arrays import Floats
from stangen.model.tree import Ref
from stangen.nonmem import times
from stangen.nonmem.dataset import Dataset

_TIME_DIGITS = 2  # NM-TRAN rounds translated times


def _read_column(data: Dataset, name: str) -> Floats:
    return data.evaluate_rows(Ref("column", name))


def apply_data_edits(data: Dataset, *, is_single_subject: bool) -> None:
    control = data.control
    has_predpp = "PRED" not in control.texts
    if "ID" not in data.names and not is_single_subject:
        cause = "population data with no ID cannot be translated"
        control.add_error("INPUT", "", cause, "Label the subjects' column ID.")
    if data.cells is None:
        for label in {*times.DATE_ORDERS} & data.labels.keys() | {"TRANS"} & data.options.keys():
            cause = f"{label} needs a copy of the data, and {data.path} is missing"
            control.add_error("INPUT", label, cause, "Put the data file there.")
        return
    ids = _read_column(data, "ID")
    if is_single_subject and ("ID" not in data.names or (has_predpp and len(set(ids)) > 1)):
        data.demote_item("ID", 1)
    for name in ("TIME", "II"):
        if name in data.names:
            _translate_times(data, name, has_predpp)
    is_backward = (np.diff(_read_column(data, "TIME")) < 0) & (np.diff(ids) == 0)
    if not has_predpp and is_backward.any():
        data.demote_item("TIME", 0)
    if "TIME" in data.names and data.get_cells("TIME").isin(("", ".")).any():
        data.replace_column("TIME", _read_column(data, "TIME"))
    if ((steady_state := _read_column(data, "SS")) == 3).any():  # 3 only seeds the solver
        data.replace_column("SS", np.where(steady_state == 3, 1, steady_state))
    evid = _read_column(data, "EVID")
    if "MDV" not in data.names and ((evid != 0) & (_read_column(data, "DV") != 0)).any():
        data.replace_column("MDV", _read_column(data, "MDV"))


def validate_switched_compartments(data: Dataset, state_count: int) -> None:
    """A negative CMT switches a compartment off. No model reads the output compartment."""
    if data.cells is None or not ((cmt := _read_column(data, "CMT")) < 0).any():
        return
    is_output = np.isin(cmt, (-state_count - 1, -100, -1000)) & (_read_column(data, "EVID") == 2)
    data.replace_column("CMT", np.where(is_output, 0, cmt))
    if ((cmt < 0) & ~is_output).any():
        cause = "a negative CMT, which switches a compartment off, cannot be translated"
        data.control.add_error("INPUT", "CMT", cause, "Only the output compartment's is omitted.")


def add_evid_column(data: Dataset) -> None:
    """For a model that reads EVID: NM-TRAN gives a record with MDV 1 and no dose EVID 2."""
    is_generated = data.cells is not None and "EVID" not in data.names
    if is_generated and ((evid := _read_column(data, "EVID")) == 2).any():
        data.replace_column("EVID", evid)


def _parse_cells(data: Dataset, name: str, parse: Callable[[str], float]) -> Floats:
    values = {}
    for cell in (cells := data.get_cells(name)).unique():
        try:
            values[cell] = parse(cell)
        except (ValueError, OverflowError):
            label = next(label for label, column in data.labels.items() if column == name)
            cause = f"{label} holds {cell}, which is not a valid date or time"
            raise data.control.make_error("INPUT", label, cause, f"Correct {data.path}.") from None
    return cells.map(values).to_numpy(dtype=float)


def _translate_times(data: Dataset, name: str, has_predpp: bool) -> None:
    dates = [label for label in times.DATE_ORDERS if label in data.labels and name == "TIME"]
    is_clock = bool(dates) or data.get_cells(name).str.contains(":").any()
    option = data.options.get("TRANS", "")
    scaling = re.search(rf"\b{name}\s*/\s*(\d*\.?(\d*))(?:\s*/\s*(\d+))?", option)
    if not (is_clock or scaling):
        return
    hours = _parse_cells(data, name, times.parse_hours)
    for label in dates[:1]:
        last20 = data.read_integer_option("LAST2", 50)
        parse = partial(times.parse_day, order=times.DATE_ORDERS[label], last20=last20)
        days = _parse_cells(data, data.labels[label], parse)
        hours = hours + 24 * (days - days.min())
    if is_clock and name == "TIME":
        is_origin = np.diff(_read_column(data, "ID"), prepend=np.nan) != 0
        is_reset = (_read_column(data, "EVID") >= 3) & has_predpp
        hours = times.compute_relative_times(hours, is_origin | is_reset)
    digits = _TIME_DIGITS
    if scaling:
        hours = hours / float(scaling[1])
        digits = int(scaling[3] or len(scaling[2])) or _TIME_DIGITS
    data.replace_column(name, np.round(hours, digits))
