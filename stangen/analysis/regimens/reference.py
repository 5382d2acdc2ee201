"""A reference exposure range: stated, or simulated in another population at each draw."""

from dataclasses import dataclass

import numpy as np

from stangen.analysis.prediction.formulas import Formula
from stangen.analysis.regimens.scenarios import Scenario
from stangen.arrays import Floats
from stangen.spec.document import Node


@dataclass(frozen=True, eq=False)
class ReferenceRange:
    metric: Formula
    bounds: Floats  # [2, draws]
    description: str
    is_extrapolated: bool = False

    @property
    def target_text(self) -> str:
        return f"{self.metric.text} in the reference range"

    def find_inside(self, values: Floats, draws: slice) -> Floats:
        """Return 1 where `values`, [draws, subjects], are in range; NaN at a rejected draw."""
        low, high = self.bounds[:, draws, None]
        is_inside = (values >= low) & (values <= high)
        return np.asarray(np.where(np.isnan(values + low), np.nan, is_inside))


def validate_reference_keys(node: Node) -> None:
    entries = node.entries
    if "range" in entries:
        for key in (key for key in ("regimen", "population", "percentiles") if key in entries):
            raise entries[key].make_key_error(f"`range` leaves no use for `{key}`", "Remove one.")
    elif "regimen" not in entries:
        hint = "Add `range: [low, high]`, or the `regimen` whose exposure is the reference."
        raise node.make_key_error("`reference` has no range", hint)
    for name in entries.keys() & {"range", "percentiles"}:
        low, high = map(float, entries[name].to_python())
        if low >= high:
            raise entries[name].make_error(f"`{name}` must increase", "Write `[low, high]`.")


def validate_intervals(metric: Formula, reference: Scenario, scenarios: list[Scenario]) -> None:
    """Reject a comparison of totals over intervals of different lengths."""
    lengths = np.concatenate([x.schedule.interval[:, -1] for x in (reference, *scenarios)])
    is_total = "AUC" in metric.quantities or bool(metric.thresholds)
    if is_total and np.ptp(lengths) > 0 and "interval" not in metric.quantities:
        cause = f"the intervals differ, from {lengths.min():g} to {lengths.max():g}"
        hint = "Match `Cavg`, or divide the metric by `interval`."
        raise metric.node.make_error(f"{metric.text} is not comparable: {cause}", hint)
