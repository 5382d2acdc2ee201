"""Subjects in groups that take about the same time to solve."""

import heapq

import numpy as np

from stangen.arrays import Ints
from stangen.dataset.records import Records
from stangen.schedule.layout import EventArrays

# A CmdStan thread reallocates its autodiff memory for each gradient, which large shards make slow.
ROWS_PER_SHARD = 400


def compute_shard_count(records: Records, threads: int) -> int:
    """Return a multiple of `threads`, so that each thread gets the same number of shards."""
    return threads * max(1, int(records.observed.sum()) // (threads * ROWS_PER_SHARD))


def split_rows(records: Records, rows: Ints, layout: EventArrays, shard_count: int) -> list[Ints]:
    """Return the indices into `rows` of each of at most `shard_count` non-empty shards."""
    subject = records.subject[rows]
    # Each step, dose, event and observed row has a segment, and each costs about the same.
    segments = [array for name, array in layout.arrays.items() if name.endswith("_segment")]
    item_subjects = records.subject[layout.arrays["segment_row"]][np.concatenate(segments)]
    costs, subjects = np.bincount(item_subjects), np.unique(subject)
    loads = [(0, shard) for shard in range(max(1, min(shard_count, len(subjects))))]
    subject_shard = np.zeros(len(records.subject_ids), np.int64)
    for index in subjects[np.argsort(-costs[subjects], kind="stable")]:
        load, subject_shard[index] = loads[0]
        heapq.heapreplace(loads, (load + int(costs[index]), loads[0][1]))
    return [np.flatnonzero(subject_shard[subject] == shard) for shard in range(len(loads))]
