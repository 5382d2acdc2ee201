"""The `data` keys under which a format-1 fit keeps its meaning."""

from dataclasses import replace

from stangen.dataset import conventions
from stangen.dataset.reader import read_records
from stangen.dataset.table import read_table
from stangen.dataset.view import DatasetView
from stangen.model.model import Model


def get_format_1_data_keys(model: Model) -> dict[str, list[str]]:
    """The keys to merge into the `data` of the stored spec that `model` was lowered from.

    `unused` lists only columns that the fit had and left out, so new data cannot add one unnoticed.
    The fit's own data must also be read with `read_records(..., stored=True)`.
    """
    model = replace(model, data=replace(model.data, unused=conventions.DOSE_AND_CENSORING_COLUMNS))
    records = read_records(model, stored=True)
    view = DatasetView(model, read_table(records.table, []))
    unused = [
        name
        for name in model.data.unused
        for column in conventions.find_columns(view, [name])
        if conventions.find_set_rows(column).any()
    ]
    unused += [name for name, *_ in conventions.find_pooled_rows(view, records)]
    return {"unused": list(dict.fromkeys(unused))} if unused else {}
