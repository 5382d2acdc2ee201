"""The model and records of a fit that sums out a mixture's classes."""

from dataclasses import replace

import numpy as np

from stangen.dataset.records import Records
from stangen.model.mixture import sum_out_model
from stangen.model.model import Model


def sum_out_classes[R: (Records, Records | None)](model: Model, records: R) -> tuple[Model, R]:
    """Return the summed-out model, and a copy of the records for each class, class by class."""
    if model.mixture is None:
        return model, records
    if records is None:
        return sum_out_model(model), records
    class_count, row_count = len(model.mixture.labels), len(records.time)
    class_index, rows = np.divmod(np.arange(class_count * row_count), row_count)
    copies = records.copy_rows(rows)
    return sum_out_model(model), replace(
        copies,
        subject=copies.subject + class_index * len(records.subject_ids),
        subject_ids=records.subject_ids * class_count,
        columns={**copies.columns, model.mixture.name: class_index + 1.0},
        owners=tuple(range(len(records.subject_ids))) * class_count,
    )
