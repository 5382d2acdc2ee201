"""The grouping levels of a random effect: subjects, occasions within them, or groups of them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from stangen.arrays import Ints
from stangen.dataset.labels import format_level
from stangen.dataset.records import Records


@dataclass(frozen=True, eq=False)
class EffectLevels:
    index_of_row: Ints
    subject: Ints  # of a group, its first
    labels: tuple[str, ...]


def build_effect_levels(records: Records, per: str | None) -> EffectLevels:
    ids, subject = (
        records.subject_ids[: records.subject_count],
        records.owner,
    )
    if per is None:
        return EffectLevels(subject, np.arange(len(ids)), ids)
    values = records.columns[per]
    if per in records.group_columns:
        index = pd.factorize(values)[0].astype(np.int64)
        first = np.unique(index, return_index=True)[1]
        return EffectLevels(index, subject[first], tuple(map(format_level, values[first])))
    index = pd.MultiIndex.from_arrays([subject, values]).factorize()[0].astype(np.int64)
    first = np.unique(index, return_index=True)[1]
    pairs = zip(records.subject[first], values[first], strict=True)
    labels = tuple(f"{ids[subject]}:{format_level(value)}" for subject, value in pairs)
    return EffectLevels(index, records.subject[first], labels)
