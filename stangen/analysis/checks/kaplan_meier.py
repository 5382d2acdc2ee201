"""The Kaplan-Meier VPC of a hazard endpoint: the data's curves against those of replicates."""

from dataclasses import dataclass

import numpy as np

from stangen.analysis.checks.vpc import VpcStatistics
from stangen.analysis.draws import JointDraws
from stangen.analysis.events import find_end_rows, find_start_times, simulate_events
from stangen.arrays import Floats, Ints, Mask
from stangen.dataset.records import Records

_GRID_SIZE = 40
_ORDINALS = ("first", "second", "third")


def estimate_survival(entry: Floats, end: Floats, is_event: Mask, times: Floats) -> Floats:
    """Return the Kaplan-Meier estimate at `times`. A subject is at risk after its `entry`."""
    event_times, counts = np.unique(end[is_event], return_counts=True)
    at_risk = np.searchsorted(np.sort(entry), event_times) - np.searchsorted(
        np.sort(end), event_times
    )
    survival = np.r_[1, np.cumprod(1 - counts / np.maximum(at_risk, counts))]
    return np.asarray(survival[np.searchsorted(event_times, times, side="right")])


@dataclass(frozen=True, eq=False)
class EventCheck:
    """In `follow_up` and `event_times`, row 0 is the data and the rest are replicates."""

    end_rows: Ints  # of each subject
    entry: Floats
    follow_up: Floats  # [1 + replicates, subjects]
    event_times: dict[str, Floats]  # of the first event, the second and so on; inf if none

    def compute_curves(self, rows: Mask | None = None, point_count: int = 12) -> VpcStatistics:
        """Return the probability of not having had each event, for the subjects of `rows`."""
        mask = slice(None) if rows is None else rows[self.end_rows]
        entry, follow_up, curves = self.entry[mask], self.follow_up[:, mask], {}
        times = np.linspace(entry.min(), follow_up[0].max(), point_count)
        for label, events in self.event_times.items():
            pairs = zip(events[:, mask], follow_up, strict=True)
            rows_by_draw = [
                estimate_survival(entry, np.minimum(t, c), t <= c, times) for t, c in pairs
            ]
            curves[label] = np.array(rows_by_draw)
        return VpcStatistics(times, curves, np.zeros((len(follow_up), 1)), None)


def build_event_check(
    draws: JointDraws, records: Records, endpoint: int, rng: np.random.Generator
) -> EventCheck:
    process, end_rows = draws.model.endpoints[endpoint].events, find_end_rows(records, endpoint)
    assert process is not None
    subjects, end = records.subject[end_rows], records.time[end_rows]
    entry = find_start_times(draws.model, records)[subjects]
    is_cut_short = (records.dv[end_rows] == 1) & (not process.is_repeated)
    follow_up = np.vstack([end, _draw_follow_up(entry, end, is_cut_short, draws.size, rng)])
    events = simulate_events(draws, records, endpoint, rng, follow_up.max(axis=0), _GRID_SIZE)
    rows = records.find_observed_rows(endpoint) & (records.dv == 1)
    draw = np.r_[np.zeros(rows.sum(), np.int64), events.draw + 1]
    index = np.searchsorted(subjects, np.r_[records.subject[rows], events.subject])
    cell, time = draw * len(subjects) + index, np.r_[records.time[rows], events.time]
    rank = np.arange(len(cell)) - np.searchsorted(cell, cell)
    event_times = {}
    for number, label in enumerate(_ORDINALS if process.is_repeated else ("",)):
        values = np.full(follow_up.shape, np.inf)
        values.flat[cell[rank == number]] = time[rank == number]
        event_times[f"{label} event".strip()] = values
    return EventCheck(end_rows, entry, follow_up, event_times)


def _draw_follow_up(
    entry: Floats, end: Floats, is_cut_short: Mask, count: int, rng: np.random.Generator
) -> Floats:
    """An event hides how long follow-up would have lasted, so draw that from the others'."""
    times = np.unique(end)
    survival = estimate_survival(entry, end, ~is_cut_short, times)
    before = np.r_[1, survival][np.searchsorted(times, end)]
    indices = np.searchsorted(-survival, -before * rng.random((count, len(end))))
    return np.where(is_cut_short, np.maximum(times[np.minimum(indices, len(times) - 1)], end), end)
