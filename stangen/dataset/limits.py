"""Interval-censored rows, and the validation of DV and its limits against a truncation."""

import numpy as np

from stangen.arrays import Floats, Ints, Mask
from stangen.dataset.records import Observations
from stangen.dataset.support import find_support_violations
from stangen.dataset.view import DatasetView, list_column_names


def read_intervals(
    view: DatasetView, indices: Ints, is_sample: Mask, censored: Ints, need_dv: bool
) -> tuple[Floats, Floats]:
    """Return the ends of each row's censoring interval; NaN where it has none."""
    low, high = np.full((2, view.row_count), np.nan)
    for index, endpoint in enumerate(view.model.endpoints):
        candidates = is_sample & (indices == index)
        for rule in endpoint.intervals:
            names = list_column_names(view.model, [rule.when, rule.low, rule.high])
            if not need_dv and not all(map(view.has_column, set(names) - view.resolved.keys())):
                continue  # a design for new subjects has no flags yet
            role = f"censoring of {endpoint.name}"
            rows = candidates & view.evaluate_condition(rule.when, candidates, role)
            if "DV" in list_column_names(view.model, [rule.low, rule.high]):
                # As for a rounded score: without a usable DV, the row is not an observation.
                rows &= ~view.get_column("DV").missing & (view.get_values("MDV") == 0)
            is_taken = (censored != 0) | ~np.isnan(low)
            view.add_error(rows & is_taken, "The row matches two censoring rules.")
            low[rows], high[rows] = (view.evaluate_expr(end)[rows] for end in (rule.low, rule.high))
            view.add_error(
                rows & ~(np.isfinite(low + high) & (low < high)),
                f"The censoring interval of {endpoint.name} needs two numbers, the lower first.",
            )
            # The lower end may be 0 under a positive error model, but Stan's CDFs need more.
            ends = np.where((low == 0) & bool(endpoint.error), high, low), high
            for end in ends if need_dv else ():
                for invalid, cause in find_support_violations(view, endpoint, end):
                    message = cause.replace("DV must", "Each end of a censoring interval must")
                    view.add_error(
                        rows & invalid, f"{message.partition('. ')[0].rstrip('.')}.", end
                    )
    return low, high


def check_truncation(view: DatasetView, observations: Observations, need_dv: bool) -> None:
    for index, endpoint in enumerate(view.model.endpoints):
        if (truncation := endpoint.truncation) is None:
            continue
        rows = observations.find_observed_rows(index)
        lower, upper = (view.evaluate_expr(limit) for limit in truncation.limits)
        view.add_error(
            rows & (lower >= upper), f"The truncation of {endpoint.name} leaves no range.", lower
        )
        if not need_dv and view.fitted is None:
            continue
        limit, is_censored = observations.limit, observations.censored != 0
        low = np.fmin(observations.interval_low, observations.dv)
        high = np.fmax(observations.interval_high, observations.dv)
        view.add_error(
            rows & ~is_censored & ((low < lower) | (high > upper)),
            f"DV is outside the range that {endpoint.name} is truncated to. Correct it or the "
            "range, or leave the row out.",
            view.get_column("DV").text,
        )
        view.add_error(
            rows & is_censored & ((limit <= lower) | (limit >= upper)),
            f"The censoring limit is not inside the range that {endpoint.name} is truncated to.",
            limit,
        )
