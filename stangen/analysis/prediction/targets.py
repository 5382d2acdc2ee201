"""Targets such as `Ctrough > 10` on a data set's rows, and the choice among candidate doses."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from stangen.analysis.columns import find_column_header
from stangen.analysis.prediction.formulas import Formula, Namespace
from stangen.arrays import Floats, Ints
from stangen.dataset.cells import Column
from stangen.dataset.records import Records
from stangen.dataset.table import RawDataset
from stangen.model.model import Model
from stangen.spec.document import Node, SourceText


def parse_options(
    option: str, texts: Iterable[str], quantities: Sequence[str], model: Model, records: Records
) -> list[Formula]:
    """Parse the values of the command-line `option`; those of --target must be conditions."""
    find_header = partial(find_column_header, model, records)
    names = Namespace(quantities, list(records.table.columns), find_header, model.constants)
    parse = Formula.from_target if option == "--target" else Formula.from_node
    return [parse(Node(text, SourceText(option, text), 0, 0), names) for text in texts]


def select_cells(formulas: Iterable[Formula], records: Records, rows: Ints) -> RawDataset:
    """Return the cells that `formulas` read on `rows`."""
    headers = dict.fromkeys(header for formula in formulas for header in formula.headers)
    columns = [Column.from_cells(header, records.table[header].iloc[rows]) for header in headers]
    ragged = np.zeros(len(rows), dtype=bool)
    return RawDataset(records.source, records.line_label, records.line[rows], columns, ragged)


def compute_probability(is_met: Floats) -> Floats:
    """Return the mean over the draws, on axis 0, that are not NaN."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(is_met, axis=0) / np.sum(~np.isnan(is_met), axis=0))


def select_best_candidate(attainment: Floats, required: float | None) -> Ints:
    """Return the first index on axis 0 that reaches `required`, or else the first maximum.

    The candidates must be in ascending order of dose.
    """
    return np.asarray(np.minimum(attainment, required or 1).argmax(axis=0))
