"""A virtual population: a table with one row of covariates for each subject."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from stangen.analysis import columns
from stangen.analysis.prediction.formulas import Formula, Namespace, make_row_error
from stangen.analysis.regimens.schema import PopulationSection
from stangen.arrays import AnyArray, Ints
from stangen.dataset import covariates
from stangen.dataset.cells import Column
from stangen.dataset.missing import blank_missing_codes
from stangen.dataset.records import Records
from stangen.dataset.table import RawDataset, match_headers, read_table
from stangen.dataset.view import ITEMS, find_compared_labels, list_column_names
from stangen.errors import DataError
from stangen.model.model import Model
from stangen.spec.document import Node, suggest_name
from stangen.spec.expression import extract_names, parse_expression

log = logging.getLogger(__name__)

DEFAULT_SIZE = 1000


def get_model_name(model: Model, name: str) -> str:
    """Return the spec's name for a column that `data.columns` renames, or else `name`."""
    names = {header.casefold(): key for key, header in model.data.columns.items()}
    return name if name in model.data.columns else names.get(name.casefold(), name)


def validate_assignments(model: Model, root: Node) -> None:
    """Reject a column in `set` or `candidates` that would change nothing, as a misspelt one."""
    texts = [node.value for _, node in root.walk_tree() if isinstance(node.value, str)]
    required = columns.list_required_covariates(model)
    used = {*required, *root.get_section("groups")}.union(*map(extract_names, texts))
    used |= {*list_column_names(model, filter(None, [model.data.refuse]))}
    keys = {get_model_name(model, name).casefold() for name in used}
    for path, node in root.walk_tree():
        if path[-2:-1] not in (("set",), ("candidates",)) or path[:-2] == (
            "regimens",
        ):  # or a regimen's name
            continue
        name = get_model_name(model, str(path[-1]))
        if name in model.data.computed:
            hint = f"Assign the columns that it is computed from: {', '.join(required)}."
            raise node.make_key_error(f"the spec computes {name}", hint)
        if name.casefold() not in keys:
            cause = f"neither the model nor this file reads {name}"
            raise node.make_key_error(cause, suggest_name(name, required, "Remove it."))


def create_namespace(
    model: Model, table: RawDataset, quantities: tuple[str, ...] = ()
) -> Namespace:
    def find_header(name: str) -> str | None:
        column = table.find_column(name) or table.find_column(get_model_name(model, name))
        return column.header if column else None

    return Namespace(quantities, table.headers, find_header, model.constants)


def select_subjects(table: RawDataset, indices: Ints) -> RawDataset:
    selected = [replace(column, codes=column.codes[indices]) for column in table.columns]
    return replace(table, line=table.line[indices], columns=selected, ragged=table.ragged[indices])


def assign_column(table: RawDataset, header: str, values: AnyArray | float | str) -> RawDataset:
    """Return `table` with `values` in a new column, or in place of the one with that header."""
    replaced = match_headers(header, table.headers)
    column = Column.from_cells(header, np.broadcast_to(values, len(table.line)).copy())
    return replace(table, columns=[*(x for x in table.columns if x.header not in replaced), column])


def apply_settings(
    model: Model, table: RawDataset, settings: Mapping[str, Node], rng: np.random.Generator | None
) -> RawDataset:
    """Assign each column a formula, a label or, given `rng`, `uniform(low, high)`."""
    for name, node in settings.items():
        header = get_model_name(model, name)
        names, text, count = create_namespace(model, table), str(node.value), len(table.line)
        values: AnyArray | str
        is_label_column = header in find_label_columns(model) and not names.find_header(text)
        if is_label_column and not re.search("[\"']", text):
            values = text  # YAML removes the quotes of a value that is only a label
        elif (syntax := parse_expression(node)).kind == "label":
            values = syntax.text[1:-1]
        elif rng and (syntax.kind, syntax.text) == ("call", "uniform"):
            bounds = [float(x.text) for x in syntax.arguments if x.kind == "number"]
            if len(bounds) != 2 or len(syntax.arguments) != 2 or bounds[0] >= bounds[1]:
                cause = "uniform takes two increasing numbers that are 0 or more"
                raise node.make_error(cause, "Write `uniform(10, 40)`.")
            values = bounds[0] + np.ptp(bounds) * (rng.permutation(count) + 0.5) / count
        else:
            values = Formula.from_node(node, names).evaluate(table)
        table = assign_column(table, header, values)
    return table


def find_label_columns(model: Model) -> Collection[str]:
    return find_compared_labels(model, covariates.list_all_exprs(model)).keys()


def tabulate_fitted_subjects(model: Model, fitted: Records) -> RawDataset:
    """Return each subject's first value of every column that is not a NONMEM item."""
    names = {header: name for name, header in model.data.columns.items()}
    headers = [names.get(x, x) for x in fitted.table.columns.drop_duplicates(keep=False)]
    cells = {x: columns.get_column(model, fitted, x) for x in headers if x not in ITEMS}
    frame = pd.DataFrame(cells, pd.RangeIndex(len(fitted.time))).replace("", np.nan)
    frame = frame.groupby(fitted.subject).first()
    line = fitted.line[np.unique(fitted.subject, return_index=True)[1]]
    table = [Column.from_cells(str(header), values) for header, values in frame.items()]
    return RawDataset(fitted.source, fitted.line_label, line, table, np.zeros(len(line), bool))


def build_population(
    model: Model,
    fitted_subjects: RawDataset,
    section: PopulationSection,
    node: Node,
    directory: Path,
    assigned: Collection[str],
    rng: np.random.Generator,
) -> RawDataset:
    """Filter, resample and modify the source's rows. The regimens supply the columns `assigned`."""
    table = fitted_subjects
    if section.source != "fit":
        supplied = {get_model_name(model, name).casefold() for name in (*assigned, *section.set)}
        required = [
            x for x in columns.list_required_covariates(model) if x.casefold() not in supplied
        ]
        table = _read_population_table(model, directory / section.source, required)
    if where := node.get_child("where"):
        condition = Formula.from_node(where, create_namespace(model, table))
        if not condition.is_condition:
            raise where.make_error("`where` must be a condition", "Write one such as `WT < 40`.")
        indices = np.flatnonzero(condition.evaluate(table))
        if not indices.size:
            cause = f"none of the {len(table.line):,} subjects of {table.source} meets `where`"
            raise where.make_error(cause, "`where` applies before `set`.")
        table = select_subjects(table, indices)
    count = len(table.line)
    size = section.size or count * -(-DEFAULT_SIZE // count)
    # Every row is used equally often, which avoids the noise of sampling with replacement.
    table = select_subjects(table, np.sort(np.resize(rng.permutation(count), size)))
    return apply_settings(model, table, node.get_section("set"), rng)


def _read_population_table(model: Model, path: Path, required: list[str]) -> RawDataset:
    renamed = {name: x for name, x in model.data.columns.items() if name not in ITEMS}
    try:
        table = blank_missing_codes(model, read_table(path, required, renamed))
    except DataError as error:  # its hint applies to event data only
        hint = "A population table has a row for each subject, and the model's covariates"
        cause = str(error).partition("\nAdd a header")[0]
        raise DataError(f"{cause}\n{hint}: {', '.join(required) or 'none'}.") from error
    if (
        table.columns
        and (is_comment := table.columns[0].match_cells(r"^#(?![A-Z/0]+[!?]$|N/A$)")).any()
    ):
        table = table.select_rows(~is_comment)
    numeric = [
        table.find_column(name) for name in required if name not in find_label_columns(model)
    ]
    is_text = [column.non_numeric[:1].any() for column in numeric if column]
    if is_text and all(is_text) and not any(np.isfinite(x.numbers[0]) for x in table.columns):
        log.warning("%s: %s %d is left out as units.", path, table.line_label, table.line[0])
        table = table.select_rows(table.line != table.line[0])
    if not len(table.line):
        raise DataError(f"{path} has no rows under its header.")
    if table.ragged.any():
        cause = f"The row does not have the header's {len(table.columns)} cells."
        raise make_row_error(table, table.ragged, cause)
    ids = table.find_column(model.data.columns.get("ID", "ID")) or table.find_column("ID")
    if ids and (is_repeated := pd.Index(ids.text).duplicated()).any():
        cause = f"{ids.header} is repeated. A population table has one row for each subject."
        raise make_row_error(table, is_repeated, cause, ids.text)
    return table
