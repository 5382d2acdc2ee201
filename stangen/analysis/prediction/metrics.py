"""Exposure metrics of curves that are sampled densely over a dosing interval."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from stangen.analysis.prediction.adaptive_curve import PEAK_TOLERANCE, compute_area_weights
from stangen.analysis.prediction.design import compute_time_before
from stangen.arrays import Floats, Ints

METRICS = ("AUC", "Cavg", "Cmax", "Tmax", "Ctrough")

type Thresholds = Mapping[str, Floats]  # by metric name, such as time_above(2); each [intervals]


@dataclass(frozen=True, eq=False)
class Intervals:
    """Dosing intervals that share their nodes. An infusion's nominal end separates two pieces."""

    period: Ints
    start: Floats
    end: Floats
    infusion: Floats

    def select_items(self, index: Ints | slice) -> Self:
        return type(self)(
            self.period[index], self.start[index], self.end[index], self.infusion[index]
        )

    @property
    def length(self) -> Floats:
        return self.end - self.start

    @cached_property
    def is_split(self) -> np.ndarray:
        return np.asarray(np.abs(self.infusion / self.length - 0.5) < 0.5 - 1e-6)

    def compute_edges(self, piece_count: int) -> Floats:
        """Return the times that bound the pieces, as [intervals, piece_count + 1]."""
        middle = self.start + np.where(self.is_split, self.infusion, self.length / 2)
        stop = compute_time_before(self.end, self.start)
        return np.transpose([self.start, *[middle] * (piece_count - 1), stop])


@dataclass(frozen=True, eq=False)
class NodeGrid:
    """Nodes in order of time, each at a fraction of one piece of an interval."""

    piece: Ints
    fraction: Floats

    def compute_widths(self, intervals: Intervals) -> Floats:
        """Return the length of each node's piece, as [intervals, nodes]."""
        return np.diff(intervals.compute_edges(self.piece[-1] + 1))[:, self.piece]

    def compute_times(self, intervals: Intervals) -> Floats:
        starts = intervals.compute_edges(self.piece[-1] + 1)[:, self.piece]
        return starts + self.compute_widths(intervals) * self.fraction

    @cached_property
    def area_weights(self) -> Floats:
        pieces = (self.fraction[self.piece == piece] for piece in np.unique(self.piece))
        return np.concatenate([compute_area_weights(fractions) for fractions in pieces])


@dataclass(frozen=True, eq=False)
class MetricCalculator:
    """Maps values at the nodes, as [draws, intervals, nodes], to metrics as [draws, intervals]."""

    grid: NodeGrid
    intervals: Intervals

    @cached_property
    def elapsed(self) -> Floats:
        return self.grid.compute_times(self.intervals) - self.intervals.start[:, None]

    @cached_property
    def weights(self) -> Floats:
        return self.grid.compute_widths(self.intervals) * self.grid.area_weights

    def compute_metrics(self, values: Floats, thresholds: Thresholds) -> dict[str, Floats]:
        with np.errstate(all="ignore"):  # rejected draws are NaN
            area = np.einsum("din,in->di", values, self.weights)
            peak, peak_time = self._locate_peaks(values)
            times = {name: self._compute_time_above(values, x) for name, x in thresholds.items()}
        metrics = {"AUC": area, "Cavg": area / self.intervals.length, "Cmax": peak}
        metrics |= {"Tmax": peak_time, "Ctrough": values[..., -1], **times}
        return {name: np.where(np.isnan(area), np.nan, x) for name, x in metrics.items()}

    def _locate_peaks(self, values: Floats) -> tuple[Floats, Floats]:
        """Refine the highest node by the parabola through its neighbors, if the peak is smooth."""
        draw, interval = np.ogrid[: values.shape[0], : values.shape[1]]
        nodes = np.clip(np.add.outer([-1, 0, 1], values.argmax(-1)), 0, values.shape[-1] - 1)
        y, t = values[draw, interval, nodes], self.elapsed[interval, nodes]
        left, right = np.diff(y, axis=0) / np.diff(t, axis=0)
        curvature = (right - left) / (t[2] - t[0])
        shift = -(left + curvature * (t[1] - t[0])) / (2 * curvature)
        gain = -curvature * shift**2
        is_smooth = (gain >= 0) & (gain <= PEAK_TOLERANCE * np.abs(y[1]))
        return y[1] + np.where(is_smooth, gain, 0), t[1] + np.where(is_smooth, shift, 0)

    def _compute_time_above(self, values: Floats, threshold: Floats) -> Floats:
        is_above, widths = values > threshold[:, None], np.diff(self.elapsed)
        total = np.einsum("din,in->di", is_above[..., :-1] & is_above[..., 1:], widths)
        draw, interval, node = np.nonzero(is_above[..., :-1] != is_above[..., 1:])
        first, second = values[draw, interval, node], values[draw, interval, node + 1]
        level, is_falling = threshold[interval], first > second
        crossing = np.where(
            is_falling & (second > 0),  # elimination is closer to exponential than to linear
            np.log(first / level) / np.log(first / second),
            (first - level) / (first - second),
        )
        fractions = np.where(is_falling, crossing, 1 - crossing)
        np.add.at(total, (draw, interval), fractions * widths[interval, node])
        return np.where(is_above.all(axis=-1), self.intervals.length, total)
