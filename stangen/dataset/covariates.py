"""The columns that a model's expressions use: imputed by `data.fill`, and validated."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from stangen.arrays import AnyArray, Ints, Mask
from stangen.dataset.doses import DOSE_AMOUNT_COLUMNS
from stangen.dataset.view import DatasetView, find_compared_labels, list_column_names, walk_subtrees
from stangen.errors import SpecError
from stangen.model.model import Model
from stangen.model.structure.analysis import list_endpoint_expressions
from stangen.model.text import format_expression
from stangen.model.tree import Call, Expr, Ref

POWER_RULE = "must be above 0 in an allometric or power effect"


@dataclass(frozen=True, eq=False)
class ColumnUsage:
    """Expressions, and the rows on which they are evaluated."""

    exprs: list[Expr]
    rows: Mask
    dose_rows: Mask | None = None  # in dose modifiers, where AMT is a dose's own amount

    def get_rows(self, names: Iterable[str]) -> Mask:
        reads_amount = any(name in DOSE_AMOUNT_COLUMNS for name in names)
        return self.dose_rows if self.dose_rows is not None and reads_amount else self.rows


def _drop_none(exprs: Iterable[Expr | None]) -> list[Expr]:
    return [expr for expr in exprs if expr is not None]


def list_dynamics_exprs(model: Model) -> list[Expr]:
    exprs = [expr for state in model.compartments for expr in (state.derivative, state.initial)]
    return _drop_none([*exprs, model.initial_time, model.rejection])


def list_dose_modifiers(model: Model) -> list[Expr]:
    return [expr for route in model.routes for expr in route.modifiers]


def list_selector_exprs(model: Model) -> list[Expr]:
    return _drop_none(endpoint.when for endpoint in model.endpoints)


def list_censoring_exprs(model: Model) -> list[Expr]:
    rules = [rule for endpoint in model.endpoints for rule in endpoint.censoring]
    intervals = [rule for endpoint in model.endpoints for rule in endpoint.intervals]
    exprs = [expr for rule in rules for expr in (rule.when, rule.limit)]
    return exprs + [expr for rule in intervals for expr in (rule.when, rule.low, rule.high)]


def list_prediction_exprs(model: Model) -> list[Expr]:
    exprs = [expr for endpoint in model.endpoints for expr in list_endpoint_expressions(endpoint)]
    return list_dynamics_exprs(model) + list_dose_modifiers(model) + exprs


def list_all_exprs(model: Model) -> list[Expr]:
    conditions = list_selector_exprs(model) + list_censoring_exprs(model) + model.data.conditions
    return list_prediction_exprs(model) + conditions


def list_limit_columns(model: Model) -> list[str]:
    limits = [rule.limit for endpoint in model.endpoints for rule in endpoint.censoring]
    intervals = [rule for endpoint in model.endpoints for rule in endpoint.intervals]
    limits += [end for rule in intervals for end in (rule.low, rule.high)]
    return list_column_names(model, limits)


def list_occasion_columns(model: Model) -> list[str]:
    return [name for name in (model.data.reset_on, *(block.per for block in model.blocks)) if name]


def fill_missing_cells(view: DatasetView, subject: Ints) -> None:
    for name, rule in view.model.data.fill.items():
        if not view.has_column(name):
            continue
        column = view.get_column(name)
        codes = pd.Series(column.codes % len(column.unique_cells)).mask(column.missing)
        if isinstance(rule, str):
            grouped = codes.groupby(subject)
            codes = grouped.ffill() if rule == "forward" else grouped.bfill()
        else:
            codes = codes.fillna(len(column.unique_cells))
        cells = [*column.unique_cells, str(rule), ""]
        filled_codes = codes.fillna(-1).to_numpy(dtype=np.int64)
        view.filled[name] = replace(column, unique_cells=cells, codes=filled_codes)
        if count := np.sum(column.missing & ~view.get_column(name).missing):
            method = rule if isinstance(rule, str) else f"with {rule:g}"
            view.notes.append(f"Cells of {name} filled {method}: {count:,}.")


def find_required_rows(model: Model, usages: list[ColumnUsage]) -> dict[str, Mask]:
    """For each column, the rows on which an expression reads it."""
    required_rows: dict[str, Mask] = {}
    for usage in usages:
        for name in list_column_names(model, usage.exprs):
            required_rows[name] = usage.get_rows([name]) | required_rows.get(name, False)
    return required_rows


def read_columns(
    view: DatasetView, usages: list[ColumnUsage], need_dv: bool
) -> dict[str, AnyArray]:
    model = view.model
    exprs = [expr for usage in usages for expr in usage.exprs]
    labels = find_compared_labels(model, exprs)
    numeric_names = {node.name for node in walk_subtrees(model, exprs) if isinstance(node, Ref)}
    for name in numeric_names.intersection(labels):
        raise SpecError(
            model.locations[name],
            f"{name} is used both as a number and as a label",
            "Compare it with unquoted numbers throughout, or with quoted labels throughout.",
        )
    valid_rows = view.all_rows
    for name, rows in find_required_rows(model, usages).items():
        if name in model.positive_columns:
            invalid = rows & (view.get_values(name) <= 0)
            view.add_error(invalid, f"{view.get_header(name)} {POWER_RULE}.", view.get_values(name))
            valid_rows = valid_rows & ~invalid
        if name in view.resolved or (name == "DV" and not need_dv):
            continue
        column = view.get_column(name)
        missing = column.missing
        if name in labels:
            missing = missing & ~pd.Index(column.text).isin(labels[name])  # NA may be a label
        else:
            view.read_numbers(name, rows)
        report_missing(view, name, missing & rows)
    for usage in usages:
        _check_arithmetic(view, usage, valid_rows)
    conditions = list_selector_exprs(model) + list_censoring_exprs(model)
    text_names = set(labels) | (set(find_compared_labels(model, conditions)) - numeric_names)
    return {
        name: view.get_column(name).text if name in text_names else view.get_values(name)
        for name in list_column_names(model, exprs + conditions)
    }


def report_missing(view: DatasetView, name: str, rows: Mask) -> None:
    hint = f", or say how to: data: {{fill: {{{name}: forward}}}} (or backward, or a number)"
    if name in view.model.data.fill:
        hint = "; the subject has no value to fill it from"
    if name in view.model.data.computed:
        hint = " under data.computed, where it reads a missing value or precedes the first record"
    view.add_error(rows, f"{view.get_header(name)} is missing. Fill it in{hint}.")


def _walk_unconditional_calls(model: Model, exprs: list[Expr]) -> Iterator[tuple[Call, bool]]:
    """The calls outside any `if`, each with whether it is part of a parameter's value."""
    pending = [(expr, False) for expr in exprs]
    visited = set()
    while pending:
        expr, in_parameter = pending.pop()
        if isinstance(expr, Ref) and expr.kind == "definition" and expr not in visited:
            visited.add(expr)
            definition = model.definitions[expr.name]
            pending.append((definition.expr, definition.is_parameter))
        elif isinstance(expr, Call) and expr.function != "if":
            yield expr, in_parameter
            pending += [(argument, in_parameter) for argument in expr.arguments]


def _check_arithmetic(view: DatasetView, usage: ColumnUsage, rows: Mask) -> None:
    """Report the `rows` outside the domain of a division, logarithm, square root or power."""
    for call, in_parameter in dict.fromkeys(_walk_unconditional_calls(view.model, usage.exprs)):
        if call.function not in ("^", "/", "log", "log10", "sqrt"):
            continue
        operand = call.arguments[call.function == "/"]
        names = list_column_names(view.model, [operand])
        if not names or not view.is_data(operand):
            continue
        values = view.evaluate_expr(operand)
        if call.function == "/":
            invalid, rule = values == 0, "is a divisor, so it must not be 0"
        elif call.function in ("log", "log10"):
            invalid, rule = values <= 0, "must be above 0 for its logarithm"
        elif call.function == "sqrt":
            invalid, rule = values < 0, "must be 0 or more for its square root"
        else:
            exponent = call.arguments[1]
            is_integer = view.is_data(exponent) and np.all(view.evaluate_expr(exponent) % 1 == 0)
            if in_parameter and (not is_integer or isinstance(exponent, Ref)):
                invalid, rule = values <= 0, POWER_RULE
            else:
                invalid = (values < 0) & (not is_integer)
                rule = "must be 0 or more under this power"
        if (invalid := invalid & rows & usage.get_rows(names)).any():
            view.add_error(invalid, f"{format_expression(operand)} {rule}.", values)
