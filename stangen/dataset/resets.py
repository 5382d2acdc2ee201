"""`data.reset_on` as explicit reset records, so that the output table reads back unchanged."""

from dataclasses import replace

import numpy as np
import pandas as pd

from stangen.dataset import covariates
from stangen.dataset.cells import Column
from stangen.dataset.items import resolve_defaults
from stangen.dataset.view import DatasetView


def insert_resets(view: DatasetView) -> DatasetView:
    """Where the column changes, a dose becomes EVID 4, and any other row follows a new EVID 3."""
    if (name := view.model.data.reset_on) is None:
        return view
    view.require_columns([name])
    subject = pd.factorize(view.ids)[0].astype(np.int64)
    filled = DatasetView(view.model, view.table)
    covariates.fill_missing_cells(filled, subject)
    occasion = filled.get_column(name)
    covariates.report_missing(view, name, occasion.missing)
    levels = occasion.levels
    is_change = np.append(False, (levels[1:] != levels[:-1]) & (np.diff(subject) == 0))
    evid = view.get_values("EVID")
    is_reset_dose, needs_row = is_change & (evid == 1), is_change & np.isin(evid, (0, 2))
    if occasion.missing.any() or not (is_reset_dose | needs_row).any():
        return view

    source_rows = np.repeat(np.arange(view.row_count), 1 + needs_row)
    is_inserted = np.append(np.diff(source_rows) == 0, False)
    cells_by_column = {column: column.text[source_rows] for column in view.table.columns}
    evid_column = view.get_column("EVID")
    if not view.has_column("EVID"):  # the other rows keep an empty EVID, and so its default
        evid_column = replace(evid_column, header=view.get_header("EVID"))
        cells_by_column[evid_column] = evid_column.text[source_rows]
    cells_by_column[evid_column][is_reset_dose[source_rows]] = "4"
    cells_by_column[evid_column][is_inserted] = "3"
    for item, cell in (("DV", "."), ("MDV", "1")):
        if view.has_column(item):
            cells_by_column[view.get_column(item)][is_inserted] = cell
    columns = []
    for column, cells in cells_by_column.items():
        parsed = Column.from_cells(column.header, cells)
        columns.append(replace(parsed, ambiguous_cells=column.ambiguous_cells, unit=column.unit))
    line, ragged = view.table.line[source_rows], view.table.ragged[source_rows]
    table = replace(view.table, line=line, ragged=ragged, columns=columns)
    result = view.replace_table(table)
    resolve_defaults(result)
    result.notes.append(
        f"Resets at a change of {occasion.header}: {np.sum(is_reset_dose | needs_row):,} "
        f"({needs_row.sum():,} as an added row with EVID 3)."
    )
    return result
