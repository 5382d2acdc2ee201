"""The model and records that a fit samples, where they differ from those that it predicts from."""

from stangen.dataset.arms import append_virtual_subjects
from stangen.dataset.mixture import sum_out_classes
from stangen.dataset.records import Records
from stangen.model.aggregate import add_virtual_subjects
from stangen.model.model import Model


def to_sampling_form[R: (Records, Records | None)](model: Model, records: R) -> tuple[Model, R]:
    """Sum out a mixture's classes, or add the virtual subjects of aggregate data."""
    if model.aggregate is None:
        return sum_out_classes(model, records)
    if records is None:
        return add_virtual_subjects(model), records
    return append_virtual_subjects(model, records)
