"""Groups of a virtual population, and their covariates outside the fitted range."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import pandas as pd

from stangen.analysis.prediction.formulas import make_row_error, read_numbers
from stangen.analysis.regimens.population import create_namespace
from stangen.arrays import Ints
from stangen.dataset.cells import Column, parse_number
from stangen.dataset.labels import format_level
from stangen.dataset.table import RawDataset
from stangen.model.model import Model
from stangen.spec.document import Node

MAX_GROUPS = 60


def assign_groups(
    model: Model, table: RawDataset, nodes: Mapping[str, Node]
) -> tuple[Ints, list[str]]:
    """Return each subject's group index, and the labels of the groups that have subjects."""
    if not nodes:
        return np.zeros(len(table.line), np.int64), ["all"]
    names, codes, labels = create_namespace(model, table), [], []
    for name, node in nodes.items():
        if (header := names.find_header(name)) is None:
            cause = f"the population has no column `{name}`"
            raise node.make_key_error(cause, names.suggest_names(name))
        column_codes, column_labels = _split_column(table, header, name, node)
        codes.append(column_codes)
        labels.append(column_labels)
    cells, index = np.unique(np.transpose(codes), axis=0, return_inverse=True)
    if len(cells) > MAX_GROUPS:
        cause = f"there are {len(cells):,} groups, and the limit is {MAX_GROUPS}"
        raise node.make_key_error(cause, "Give edges, as in `WT: [10, 15, 25, 40]`.")
    return index, [", ".join(x[k] for x, k in zip(labels, cell, strict=True)) for cell in cells]


def _split_column(table: RawDataset, header: str, name: str, node: Node) -> tuple[Ints, list[str]]:
    """Split at edges, or by level if the list is empty or holds every value of the column."""
    column = table.columns[table.headers.index(header)]
    if column.missing.any():
        raise make_row_error(table, column.missing, f"`groups` needs a value in {header}.")
    listed: list[str] = node.to_python()
    edges = np.array(list(map(parse_number, listed)))
    has_labels = np.isnan(edges).any() and column.non_numeric.any()
    if has_labels or not listed or np.isin(column.numbers, edges).all():
        codes, levels = pd.factorize(column.levels, sort=True)
        if has_labels and (unlisted := ~np.isin(column.text, listed)).any():
            cause = f"`groups` does not list this level of {header}."
            raise make_row_error(table, unlisted, cause, column.text)
        return codes, [f"{name} = {format_level(level)}" for level in levels]
    if np.isnan(edges).any() or (np.diff(edges) <= 0).any():
        cause = f"the edges of {name} must be increasing numbers"
        raise node.make_error(cause, "Write them as in `[10, 15, 25, 40]`.")
    values, texts = read_numbers(table, header, "`groups`"), list(map(format_level, edges))
    codes = np.searchsorted(edges, values, side="right")
    labels = [f"{name} < {texts[0]}", *(f"{a} <= {name} < {b}" for a, b in pairwise(texts))]
    if len(edges) > 1 and values.max() == edges[-1]:  # rather than a group of one value
        codes = np.minimum(codes, len(edges) - 1)
        labels[-1] = f"{texts[-2]} <= {name} <= {texts[-1]}"
    return codes, [*labels, f"{name} >= {texts[-1]}"]


def describe_extrapolation(table: RawDataset, fitted: Mapping[str, Column], rows: Ints) -> str:
    """Describe the covariates of `rows` outside the `fitted` columns' ranges; "" if none is."""
    descriptions = []
    for name, expected in fitted.items():
        if (column := table.find_column(name)) is None:
            continue
        if expected.non_numeric.any():
            if unseen := sorted(set(column.text[rows]) - set(expected.text)):
                descriptions.append(f"{name} {', '.join(unseen)} (not in the fitted data)")
        elif (known := expected.numbers[~expected.missing]).size:
            low, high, values = known.min(), known.max(), column.numbers[rows]
            if values.min() < low or values.max() > high:
                actual = _format_range(values.min(), values.max())
                descriptions.append(f"{name} {actual} (fitted: {_format_range(low, high)})")
    return "; ".join(descriptions)


def _format_range(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys([f"{low:.4g}", f"{high:.4g}"]))
