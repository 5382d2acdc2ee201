"""The storage order of steps, in which one slice advances all subjects at once."""

import numpy as np

from stangen.arrays import Ints
from stangen.schedule.segments import Arrays


def batch_steps(subject: Ints) -> tuple[Ints, Arrays]:
    """Return each step's storage index and the batch arrays, given `subject` in time order."""
    _, first, subject_index, counts = np.unique(
        subject, return_index=True, return_inverse=True, return_counts=True
    )
    batch = np.arange(len(subject)) - first[subject_index]
    batch_start = np.concatenate([[0], np.cumsum(np.bincount(batch))])
    position = batch_start[batch] + np.argsort(np.argsort(-counts, kind="stable"))[subject_index]
    rank = np.argsort(position)
    return position, {
        "batch_start": batch_start,
        "step_order": position,
        "step_rank": rank,
        "step_previous": position[rank - (batch[rank] > 0)],
    }
