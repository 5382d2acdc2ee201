"""The Kaplan-Meier VPC of a hazard endpoint, and published means against simulated arms."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from stangen.analysis.checks.kaplan_meier import EventCheck
from stangen.arrays import Floats, Mask
from stangen.dataset.records import Records
from stangen.model.model import Model
from stangen.reporting.plots import style

_CURVE_POINTS = 150
_BAND = [0.025, 0.975]


@style.apply_style
def plot_kaplan_meier(
    time_label: str, check: EventCheck, strata: Mapping[str, Mask | None]
) -> Figure:
    curves = {label: check.compute_curves(rows, _CURVE_POINTS) for label, rows in strata.items()}
    count = len(check.event_times)
    column_count = count if count > 1 else min(len(strata), 2)
    figure, axes = style.create_panels(count * len(curves), column_count, 2.6, sharey=True)
    panels = [
        (k, result.x, *item) for k, result in curves.items() for item in result.statistics.items()
    ]
    for (stratum, times, event, values), ax in zip(panels, axes, strict=True):
        low, high = np.quantile(values[1:], _BAND, axis=0)
        ax.fill_between(
            times, low, high, step="post", color=style.BLUE, alpha=0.28, lw=0, label="simulated"
        )
        ax.step(times, values[0], where="post", color=style.BLACK, lw=1.2, label="observed")
        ax.set(title=stratum, xlabel=time_label, ylabel=f"Fraction with no {event}")
    style.add_legend(figure, axes)
    return figure


@style.apply_style
def plot_arm_means(time_label: str, model: Model, arms: Records, simulated: Floats) -> Figure:
    """`simulated` has a row for each draw, and a column for each observed row of `arms`."""
    rows = np.flatnonzero(arms.observed)
    pairs = sorted(set(zip(arms.subject[rows], arms.endpoint[rows], strict=True)))
    figure, axes = style.create_panels(len(pairs), min(len(pairs), 3), 2.6)
    low, high = np.nanquantile(simulated, _BAND, axis=0)
    for (arm, endpoint), ax in zip(pairs, axes, strict=True):
        mask = (arms.subject[rows] == arm) & (arms.endpoint[rows] == endpoint)
        times = arms.time[rows[mask]]
        ax.vlines(
            times, low[mask], high[mask], color=style.BLUE, alpha=0.4, lw=7, label="simulated"
        )
        ax.plot(times, arms.dv[rows[mask]], "o", color=style.BLACK, markersize=4, label="published")
        name = model.endpoints[endpoint].name
        ax.set(title=f"Arm {arms.subject_ids[arm]}", xlabel=time_label, ylabel=f"Mean {name}")
    style.add_legend(figure, axes)
    return figure
