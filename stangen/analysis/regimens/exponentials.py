"""Exact exposure metrics of curves that are piecewise sums of exponentials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from stangen.arrays import Floats, Ints

_NODES = np.r_[
    np.linspace(0, 1, 12), 1
]  # the last is repeated, so that a turning point can take it
_BISECTION_COUNT = 16


@dataclass(frozen=True, eq=False)
class Phase:
    """offset + the sum of coefficient x exp(-rate x (t - start)). The last axis indexes curves."""

    start: Floats
    length: Floats
    offset: Floats
    coefficients: Floats  # [modes, curves]
    rates: Floats  # [modes, curves], above 0

    def select_curves(self, index: Ints) -> Self:
        return type(self)(**{name: values[..., index] for name, values in vars(self).items()})

    def evaluate(self, elapsed: Floats) -> Floats:
        total = self.offset + np.zeros_like(elapsed)
        for coefficient, rate in zip(self.coefficients, self.rates, strict=True):
            total += coefficient * np.exp(-rate * elapsed)
        return total

    def integrate(self) -> Floats:
        areas = -self.coefficients * np.expm1(-self.rates * self.length) / self.rates
        return np.asarray(self.offset * self.length + areas.sum(axis=0))

    def bisect_crossing(self, left: Floats, right: Floats, is_falling: np.ndarray) -> Floats:
        """Return where each curve crosses 0, which it does once between `left` and `right`."""
        middle, step = (left + right) / 2, (right - left) / 2
        for _ in range(_BISECTION_COUNT):
            step = step / 2
            middle = middle + np.where((self.evaluate(middle) > 0) == is_falling, step, -step)
        return middle


@dataclass(frozen=True, eq=False)
class _SampledPhase:
    """A phase with nodes, as [nodes, curves], between which each curve is monotonic."""

    phase: Phase

    @cached_property
    def nodes(self) -> Floats:
        phase, fastest = self.phase, self.phase.rates.max(axis=0)
        nodes = np.expm1(np.outer(_NODES, np.log1p(fastest * phase.length))) / fastest
        slope = replace(phase, offset=0 * fastest, coefficients=-phase.rates * phase.coefficients)
        is_rising = slope.evaluate(nodes) > 0
        node, curve = np.nonzero(is_rising[:-1] != is_rising[1:])
        nodes[node + 1, curve] = slope.select_curves(curve).bisect_crossing(
            nodes[node, curve], nodes[node + 1, curve], is_rising[node, curve]
        )
        return np.asarray(nodes)

    @cached_property
    def values(self) -> Floats:
        return self.phase.evaluate(self.nodes)

    def split_time(self, threshold: Floats) -> tuple[Floats, Floats]:
        """Return the times at or below `threshold`, and above it."""
        is_above, widths = self.values > threshold, np.diff(self.nodes, axis=0)
        above = widths * is_above[:-1]
        node, curve = np.nonzero(is_above[:-1] != is_above[1:])
        left, right = self.nodes[node, curve], self.nodes[node + 1, curve]
        excess = replace(self.phase, offset=self.phase.offset - threshold).select_curves(curve)
        crossing = excess.bisect_crossing(left, right, is_above[node, curve])
        above[node, curve] = np.where(is_above[node, curve], crossing - left, right - crossing)
        return (widths - above).sum(axis=0), above.sum(axis=0)


def compute_phase_metrics(
    phases: Sequence[Phase], length: Floats, thresholds: Mapping[str, Floats]
) -> dict[str, Floats]:
    """Return the metrics of consecutive `phases`, which together last for `length`."""
    sampled = [_SampledPhase(phase) for phase in phases if phase.length.any()]
    values = np.vstack([np.where(x.phase.length > 0, x.values, -np.inf) for x in sampled])
    times = np.vstack([x.phase.start + x.nodes for x in sampled])
    peak = values.argmax(axis=0), np.arange(len(length))
    area = sum((phase.integrate() for phase in phases), np.zeros_like(length))
    metrics = {"AUC": area, "Cavg": area / length, "Cmax": values[peak], "Tmax": times[peak]}
    metrics["Ctrough"] = phases[-1].evaluate(phases[-1].length)
    for name, threshold in thresholds.items():
        below, above = np.sum([x.split_time(threshold) for x in sampled], axis=0)
        metrics[name] = length * (above / (above + below))  # exact if never below
    return metrics


def evaluate_phases(phases: Sequence[Phase], times: Floats) -> Floats:
    """Return the curves at `times`, as [times, curves]; a phase's start belongs to that phase."""
    values = np.zeros(np.broadcast_shapes(times.shape, phases[0].start.shape))
    for phase in phases:
        elapsed = times - phase.start
        values = np.where(elapsed >= 0, phase.evaluate(np.maximum(elapsed, 0)), values)
    return values
