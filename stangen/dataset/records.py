"""Validated records: one array per NONMEM item, in file order."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from stangen.arrays import AnyArray, Floats, Ints, Mask

ARM_SIZE = "arm size"  # the space keeps it apart from every name of a spec


@dataclass(frozen=True, eq=False, kw_only=True)
class Items:
    """A subject's rows are contiguous, and time goes back only at a reset."""

    source: str  # the file's name, for messages
    line_label: str = "line"  # what `line` counts: "row" where the source is not text
    line: Ints
    subject_ids: tuple[str, ...]
    subject: Ints  # index in subject_ids
    time: Floats
    evid: Ints
    amt: Floats  # this and the next five are 0 on rows that give no dose
    cmt: Ints
    rate: Floats
    ii: Floats
    addl: Ints
    ss: Ints


@dataclass(frozen=True, eq=False, kw_only=True)
class Observations:
    dv: Floats  # NaN where missing
    endpoint: Ints  # index in Model.endpoints of the endpoint that selects the row, or -1
    observed: Mask  # the row adds to the likelihood, censored or not
    censored: Ints  # -1 below the limit, 1 above it, else 0
    limit: Floats  # NaN where not censored
    # The ends of a censoring interval, else NaN. Such a row has `censored` 0; DV is its midpoint.
    interval_low: Floats
    interval_high: Floats

    @property
    def is_any_censored(self) -> Mask:
        """Whether each row is censored on a side or to an interval."""
        return np.asarray((self.censored != 0) | ~np.isnan(self.interval_low))

    def find_observed_rows(self, endpoint_index: int) -> Mask:
        return np.asarray(self.observed & (self.endpoint == endpoint_index))


@dataclass(frozen=True, eq=False, kw_only=True)
class Records(Items, Observations):
    table: pd.DataFrame  # the retained rows, for output; reading it again gives these records
    # Every column that the model uses, and always TIME, DV, AMT, tad and last_dose: floats, or
    # text for labels. A column that only an endpoint uses may be missing off its observed rows.
    columns: Mapping[str, AnyArray]
    notes: tuple[str, ...] = ()  # for the user: rows that were left out, cells that were filled
    group_columns: frozenset[str] = frozenset()  # those whose levels are groups of subjects
    arms: "Records | None" = None  # the aggregate data, with their sizes in the column ARM_SIZE
    # A fit may append copies and virtual subjects. This is, for every subject, the index of the
    # original whose random effects and shard it has.
    owners: tuple[int, ...] = ()

    @property
    def subject_count(self) -> int:
        """The number of subjects, without copies and virtual ones."""
        return max(self.owners) + 1 if self.owners else len(self.subject_ids)

    @property
    def owner(self) -> Ints:
        """The original subject of each row."""
        return np.array(self.owners)[self.subject] if self.owners else self.subject

    def copy_rows(self, rows: Ints) -> Self:
        arrays: dict[str, Any] = {
            name: array[rows] for name, array in vars(self).items() if isinstance(array, np.ndarray)
        }
        columns = {name: array[rows] for name, array in self.columns.items()}
        return replace(self, **arrays, table=self.table.iloc[rows], columns=columns)

    def select_subjects(self, subjects: Ints) -> tuple[Self, Ints]:
        """Return the records of `subjects` (ascending indices), and their row indices in `self`."""
        rows = np.flatnonzero(np.isin(self.subject, subjects))
        subject = np.searchsorted(subjects, self.subject[rows])
        ids = tuple(self.subject_ids[index] for index in subjects)
        return replace(self.copy_rows(rows), subject=subject, subject_ids=ids), rows
