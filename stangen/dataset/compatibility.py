"""Validation of well-formed records against the model."""

import numpy as np
import pandas as pd

from stangen.dataset.doses import find_first_rows
from stangen.dataset.labels import check_labels
from stangen.dataset.records import Items, Observations
from stangen.dataset.view import DatasetView, list_column_names, walk_subtrees
from stangen.model.dose_history import QUANTITIES
from stangen.model.evaluate import evaluate_expression
from stangen.model.structure.analysis import analyze_structure, find_unbounded_states
from stangen.model.structure.signs import is_zero_when_empty
from stangen.model.text import format_expression
from stangen.model.tree import ZERO, Call


def check_refuse_condition(view: DatasetView, need_dv: bool) -> None:
    if (condition := view.model.data.refuse) is None:
        return
    # A design may lack the flags that go with DV, but not a covariate whose range is limited.
    limits = [
        node
        for node in walk_subtrees(view.model, [condition])
        if isinstance(node, Call) and node.function in ("<", "<=", ">", ">=")
        if "DV" not in list_column_names(view.model, [node])
    ]
    view.require_columns(list_column_names(view.model, [condition] if need_dv else limits))
    check_labels(view, [condition])
    view.add_error(
        view.evaluate_condition(condition, view.all_rows, "refuse"),
        f"The spec refuses rows where {format_expression(condition)}. Extend the model to them "
        "and change refuse under data, or leave them out.",
    )


def check_initial_time(view: DatasetView, items: Items) -> None:
    if view.model.initial_time is None:
        return
    start, is_first = view.evaluate_expr(view.model.initial_time), find_first_rows(items.subject)
    is_changed = (np.abs(np.diff(start, prepend=start[0])) > 0) & ~is_first
    view.add_error(is_changed, "initial_time changes within the subject.", start)
    before_reset = pd.Series(items.evid >= 3).groupby(items.subject).cumsum().to_numpy() == 0
    view.add_error(
        (is_first | before_reset) & (items.time < start),
        "The record is earlier than initial_time. Move initial_time, or leave the row out.",
        view.get_column("TIME").text,
    )


def check_estimable(view: DatasetView, items: Items, observations: Observations) -> None:
    """Report data that leave the model, or a dose's rate or duration, without a likelihood term."""
    model, messages = view.model, view.errors.messages
    if messages:
        return
    if not observations.observed.any():
        messages.append("No row is an observation: one with EVID 0, a DV and no MDV of 1.")
    for route in model.routes:
        is_dose = (items.cmt == route.number) & (items.amt > 0)
        if route.always_zero_order or not is_dose.any():
            continue
        for code, key, modifier in ((-1, "rate", route.rate), (-2, "duration", route.duration)):
            is_estimated = modifier is not None and not view.is_data(modifier)
            if is_estimated and not np.any((items.cmt == route.number) & (items.rate == code)):
                messages.append(
                    f"No dose uses the {key} of {route.name}. Set RATE to {code} on those that do."
                )


def check_steady_state(view: DatasetView, items: Items) -> None:
    for name in find_unbounded_states(view.model) if items.ss.any() else ():
        cause = f"There is no steady state, as {name} can rise without limit."
        view.add_error(items.ss > 0, f"{cause} Give the doses with ADDL.")


def check_superposition(view: DatasetView, items: Items) -> None:
    """SS = 2 adds a whole steady state, so it would count a drug-free baseline twice."""
    if not (items.ss == 2).any():
        return
    model = view.model
    structure = analyze_structure(model)
    for state in model.compartments:
        refs = model.collect_dependencies([state.derivative])
        inputs = [ref for ref in refs if ref.kind != "definition"]
        # States are 0; the other inputs take an arbitrary positive value.
        values = {ref: 0.7 * (ref.kind != "state") for ref in inputs if ref.kind != "constant"}
        is_produced = abs(evaluate_expression(model, state.derivative, values)) > 0
        # A self-renewing state also has a baseline, from which a run-in starts.
        has_baseline = state.name in structure.numerical_states and state.initial != ZERO
        if state.name in structure.states and (is_produced or has_baseline):
            view.add_error(
                items.ss == 2,
                f"SS 2 would count the baseline of {state.name} twice, as it is produced without "
                "any drug. Give these doses with ADDL.",
            )


def check_dose_column(view: DatasetView) -> None:
    """Report a missing AMT column, unless the first dosing compartment has another input."""
    model = view.model
    if view.has_column("AMT") or view.get_values("SS").any():
        return
    empty = {state.name: state.derivative for state in model.compartments if state.initial == ZERO}
    for _ in model.compartments:
        empty = {key: rate for key, rate in empty.items() if is_zero_when_empty(model, rate, empty)}
    if model.routes and model.routes[0].entry_state in empty:
        view.errors.messages.append(
            f"There is no AMT column, so {model.routes[0].name} would stay empty. "
            "Name the column that holds the doses, as in data: {columns: {AMT: DOSE}}."
        )


def check_dose_history(view: DatasetView, items: Items) -> None:
    """Report an unqualified tad or last_dose in a derivative, if several compartments are dosed."""
    model, cmt = view.model, items.cmt[items.amt > 0]
    if view.is_stored or len(np.unique(cmt)) < 2:
        return
    for state in model.compartments:
        columns = list_column_names(model, [state.derivative])
        if names := [name for name in columns if name in QUANTITIES]:
            view.add_error(
                (items.amt > 0) & (items.cmt != cmt[0]),
                f"Doses go to several compartments, and the derivative of {state.name} reads "
                f"{names[0]}, which follows them all. Name the compartment whose doses count, as "
                f"in {names[0]}({model.routes[0].name}).",
            )
            return
