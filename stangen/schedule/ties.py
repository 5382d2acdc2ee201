"""Detects rates that tie, for which a sum of exponentials needs interpolation."""

from itertools import combinations

import numpy as np

from stangen.model.structure.analysis import get_ancestors
from stangen.model.tree import Ref, make_call
from stangen.schedule.segments import Arrays, get_history_array_name
from stangen.schedule.time_scales import TimeScaleEstimator

TIE_TOLERANCE = 1e-5  # relative; a closer pair costs the gradient over 10 digits
INTERPOLATION_PASSES = 8


def count_passes(time_scales: TimeScaleEstimator, segments: Arrays) -> int:
    """Return 8 if, at typical values, two components in series share a rate in any segment."""
    plan, midpoint = time_scales.plan, segments["segment_midpoint"]
    clocks = {Ref("midpoint", "t"): midpoint}
    for history in plan.dose_histories:
        is_dosed, time, amount = (
            segments[get_history_array_name(history, quantity)]
            for quantity in ("is_dosed", "dose_time", "last_dose")
        )
        clocks[Ref("midpoint", history.get_column("tad"))] = is_dosed * (midpoint - time)
        clocks[Ref("column", history.get_column("last_dose"))] = amount
    network, eigenvalues = plan.structure.network, {}
    for states in plan.structure.components:
        entries = [
            network.get_exit_rate(a) if a == b else make_call("neg", network.get_rate(a, b))
            for a in states
            for b in states
        ]
        values = [time_scales.evaluate_typical(e, segments["segment_row"], clocks) for e in entries]
        matrices = np.stack(values, axis=-1).reshape(-1, len(states), len(states))
        eigenvalues[states] = np.linalg.eigvals(np.nan_to_num(matrices, posinf=0, neginf=0)).real
    ancestors = get_ancestors(network)
    for (first, a), (second, b) in combinations(eigenvalues.items(), 2):
        is_tied = np.abs(a[:, :, None] - b[:, None]) < TIE_TOLERANCE * np.abs(b[:, None])
        if first[0] in ancestors[second[0]] and is_tied.any():
            return INTERPOLATION_PASSES
    return 1
