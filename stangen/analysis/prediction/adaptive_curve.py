"""The integral and maximum of sampled curves, with error estimates that select further nodes.

All draws share the nodes, but each draw has its own error estimates. A kink or a discontinuity is
therefore resolved in every draw, whatever its cause and time.
"""

from dataclasses import dataclass, field

import numpy as np

from stangen.arrays import Floats, Ints

TOLERANCE = 0.002  # relative, on each draw's integral and maximum
_PANEL_AREA_TOLERANCE = TOLERANCE / 4  # the error is concentrated in a few non-smooth panels
PEAK_TOLERANCE = 0.75 * TOLERANCE
_MAX_SUBDIVISIONS = 16
_MIN_RELATIVE_WIDTH = 1e-8
_MAX_NODE_COUNT = 20_000
_ONE_SIDED_FACTOR = 1e3


@dataclass(eq=False)
class SampledCurve:
    """Values as [draws, nodes] at increasing times. A panel lies between two adjacent nodes."""

    times: Floats = field(default_factory=lambda: np.empty(0))
    values: Floats = field(default_factory=lambda: np.empty((0, 0)))

    def add_nodes(self, times: Floats, values: Floats) -> None:
        if self.times.size:
            times, values = np.r_[self.times, times], np.hstack([self.values, values])
        self.times, indices = np.unique(times, return_index=True)
        self.values = values[:, indices]

    def integrate_panels(self) -> tuple[Floats, Floats]:
        """Return each panel's integral and error, from the parabolas through either neighbor."""
        widths = np.diff(self.times)
        curvature = np.diff(np.diff(self.values) / widths) / (widths[:-1] + widths[1:])
        left = _index_left_parabolas(len(widths))
        first, second = curvature[:, left], curvature[:, left + 1]
        trapezoids = widths * (self.values[:, :-1] + self.values[:, 1:]) / 2
        # The error term equals the worst case of a step within the panel.
        return trapezoids - widths**3 * (first + second) / 12, widths**3 * abs(first - second) / 2

    def bound_panel_maxima(self) -> Floats:
        """Return each panel's upper bound, by extrapolating the secants of its neighbors."""
        widths = np.diff(self.times)
        slopes = np.diff(self.values) / widths
        decrease = -np.diff(slopes)
        at_left = np.hstack([_ONE_SIDED_FACTOR * abs(decrease[:, :1]), decrease])
        at_right = np.hstack([decrease, _ONE_SIDED_FACTOR * abs(decrease[:, -1:])])
        left, right = self.values[:, :-1], self.values[:, 1:]
        left_slopes, right_slopes = slopes + at_left, slopes - at_right
        intersection = left + widths * left_slopes * at_right / (at_left + at_right)
        # A step makes the panel non-concave, and only the secant on its upper side applies.
        before_step = left + widths * np.minimum(left_slopes, -at_right)
        after_step = right + widths * np.minimum(-right_slopes, -at_left)
        is_concave = (at_left > 0) & (at_right > 0)
        return np.asarray(np.where(is_concave, intersection, np.maximum(before_step, after_step)))

    def select_nodes(self, error_ratios: Floats) -> Floats:
        """Return the times that subdivide each panel whose error ratio exceeds 1."""
        widths = np.diff(self.times)
        is_divisible = widths > _MIN_RELATIVE_WIDTH * np.abs(self.times).max()
        panels = np.flatnonzero((error_ratios > 1) & is_divisible)
        if not panels.size or len(self.times) > _MAX_NODE_COUNT:
            return np.empty(0)
        counts = np.minimum(np.ceil(np.sqrt(2 * error_ratios[panels])), _MAX_SUBDIVISIONS)
        steps = zip(self.times[panels], widths[panels], counts, strict=True)
        nodes = [start + width * np.arange(1, count) / count for start, width, count in steps]
        return np.concatenate(nodes)


def _index_left_parabolas(panel_count: int) -> Ints:
    """An outer panel has one parabola, so it takes the two of the adjacent panel."""
    return np.clip(np.arange(panel_count) - 1, 0, panel_count - 3)


def compute_area_weights(times: Floats) -> Floats:
    """Return the weights of the nodes in the sum of `SampledCurve.integrate_panels`."""
    widths = np.diff(times)
    left = _index_left_parabolas(len(widths))
    of_curvature = np.bincount(np.r_[left, left + 1], np.tile(widths**3 / 12, 2))
    of_slopes = np.diff(of_curvature / (widths[:-1] + widths[1:]), prepend=0, append=0)
    corrections = np.diff(of_slopes / widths, prepend=0, append=0)
    return np.asarray(np.convolve(widths, [0.5, 0.5]) - corrections)


def compute_error_ratios(pieces: list[SampledCurve], lengths: Floats) -> list[Floats]:
    """Return, for each panel of each piece of one curve, the worst draw's error over its limit.

    The times of a piece are fractions of its length; `lengths` is [draws, pieces].
    """
    with np.errstate(all="ignore"):  # rejected draws are NaN, and constant curves give 0 / 0
        integrals = [
            [lengths[:, [k]] * part for part in piece.integrate_panels()]
            for k, piece in enumerate(pieces)
        ]
        area_scale = np.hstack([abs(areas) for areas, _ in integrals]).sum(axis=1, keepdims=True)
        values = np.hstack([piece.values for piece in pieces])
        peak, peak_scale = values.max(axis=1, keepdims=True), abs(values).max(axis=1, keepdims=True)
        ratios = [
            np.fmax(
                errors / (_PANEL_AREA_TOLERANCE * area_scale),
                (piece.bound_panel_maxima() - peak) / (PEAK_TOLERANCE * peak_scale),
            )
            for piece, (_, errors) in zip(pieces, integrals, strict=True)
        ]
    return [np.where(np.isfinite(ratio), ratio, 0).max(axis=0) for ratio in ratios]
