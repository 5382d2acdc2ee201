"""Subjects' predictions over time, with their observations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.ndimage import uniform_filter1d

from stangen.analysis.checks import fit_diagnostics
from stangen.analysis.checks.fit_diagnostics import Axis, EndpointObservations, FitSource
from stangen.analysis.draws import JointDraws, compute_quantiles, draw_new_subjects
from stangen.analysis.prediction import design
from stangen.arrays import Floats, Ints, Mask
from stangen.dataset.records import Records
from stangen.errors import InputError
from stangen.reporting.formatting import format_percent
from stangen.reporting.plots import style
from stangen.reporting.plots.goodness_of_fit import plot_observations
from stangen.reporting.units import Units
from stangen.runtime.draws import get_thinned_indices

DEFAULT_PROFILE_COUNT = 9
_POINTS_PER_CURVE = 240
_MAX_DOSES = 15
_SMOOTHING_WINDOW = 9


@style.apply_style
def profiles(
    fit: FitSource, endpoint: str | None = None, *, subjects: Sequence[object] | None = None
) -> Figure:
    """Plot fitted subjects' predictions over time, with bands and their observations.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.
    endpoint
        Name of the endpoint; by default the first.
    subjects
        Subject IDs; by default 9 subjects, ordered from the best fitted to the worst.

    Returns
    -------
    Figure
        A panel for each subject.

    Examples
    --------
    >>> from stangen import plots
    >>> [ax.get_title() for ax in plots.profiles("fits/oral_one", subjects=[1, 2]).axes]
    ['ID 1', 'ID 2']
    """
    diagnostics = fit_diagnostics.get_diagnostics(fit)
    observed, records = diagnostics.get_endpoint(endpoint), diagnostics.records
    if subjects is None:
        squares = pd.Series(observed.compute_residuals("individual") ** 2)
        mean_squares = squares.groupby(records.subject[observed.rows]).mean()
        ranked = mean_squares.sort_values().index.to_numpy()
        selected = ranked[get_thinned_indices(len(ranked), DEFAULT_PROFILE_COUNT)]
    else:
        selected = pd.Index(records.subject_ids).get_indexer(pd.Index(map(str, subjects)))
        if not selected.size or (selected < 0).any():
            raise InputError(f"The fit does not have all of the subjects {list(subjects)}.")
    draws = diagnostics.draws.thin_to(_get_draw_count(selected))
    return _plot_profiles(observed, draws, records, selected)


@style.apply_style
def new_profiles(fit: FitSource, records: Records, endpoint: str | None = None) -> Figure:
    """Plot predictions over time for new subjects, with simulated random effects.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.
    records
        The subjects' doses and covariates. Their observations are plotted but not used.
    endpoint
        Name of the endpoint; by default the first.

    Returns
    -------
    Figure
        A panel for each of up to 9 subjects, evenly spaced through `records`.

    Examples
    --------
    >>> import stangen
    >>> from stangen import plots
    >>> fit = stangen.open_fit("fits/oral_one")
    >>> len(plots.new_profiles(fit, fit.records).axes)
    9
    """
    diagnostics = fit_diagnostics.get_diagnostics(fit)
    selected = get_thinned_indices(len(records.subject_ids), DEFAULT_PROFILE_COUNT)
    count, rng = _get_draw_count(selected), diagnostics.create_rng(3)
    draws = draw_new_subjects(diagnostics.fit, records, count, rng)
    return _plot_profiles(diagnostics.get_endpoint(endpoint), draws, records, selected)


def _get_draw_count(selected: Ints) -> int:
    return max(300, 2700 // len(selected))


def _plot_profiles(
    observed: EndpointObservations, draws: JointDraws, records: Records, selected: Ints
) -> Figure:
    measured = np.where(records.censored == 0, records.dv, records.limit)
    is_measured = records.observed & (records.endpoint == observed.index) & ~np.isnan(measured)
    axis, curves = _build_curves(records, selected, is_measured, allow_tad="tad" in observed.axes)
    sizes = [len(curve.time) for curve in curves]
    period = np.repeat([curve.period for curve in curves], sizes)
    time = np.concatenate([curve.time for curve in curves])
    extended, rows = design.insert_sample_rows(draws.model, records, period, time, observed.index)
    outputs = draws.evaluate_rows(extended, rows, observed.diagnostics.create_rng(4))
    interval, units = observed.diagnostics.interval, Units.from_fit(observed.diagnostics.fit)
    ipred, replicate = (compute_quantiles(outputs[x], interval) for x in ("ipred", "replicate"))
    curve_index = np.repeat(np.arange(len(curves)), sizes)

    ncols = 1 if len(selected) == 1 else 2 if len(selected) in (2, 4) else 3
    figure, axes = style.create_panels(len(selected), ncols, 3.2 if ncols == 1 else 2.1)
    for subject, ax in zip(selected, axes, strict=True):
        subject_mask = extended.subject[rows] == subject
        overlaid = np.unique(curve_index[subject_mask])
        for number in overlaid:
            mask = curve_index == number
            x = time[mask] - curves[number].origin
            band = _smooth_band(replicate[:, mask], ipred[:, mask], observed)
            for (low, _, high), opacity, label in (
                (band, 0.13, f"{format_percent(interval)} of observations"),
                (ipred[:, mask], 0.35, f"{format_percent(interval)} of predictions"),
            ):
                alpha = 1 - (1 - opacity) ** (1 / len(overlaid))
                ax.fill_between(x, low, high, color=style.BLUE, alpha=alpha, lw=0, label=label)
            ax.plot(x, ipred[1, mask], color=style.BLUE, linewidth=0.6, label="median")
        points = is_measured & (records.subject == subject)
        x = (records.time if axis == "time" else records.columns["tad"])[points]
        plot_observations(ax, x, measured[points], records.censored[points] * 1.0, style.BLACK)
        top = np.nanmax(np.r_[replicate[2, subject_mask], measured[points], -np.inf])
        if observed.is_logarithmic and top > 0:
            positive = measured[points][measured[points] > 0]
            bottom = min(positive.min() / 3 if positive.size else top / 1000, top / 30)
            style.set_log_scale(ax.yaxis, [bottom, top])
            ax.set_ylim(bottom, 1.3 * top)
        ax.set_title(f"ID {records.subject_ids[subject]}")
    suffix = ", with a curve for each sampled dosing interval" * (axis == "tad")
    figure.supxlabel(units.format_time(axis) + suffix)
    figure.supylabel(units.format_endpoint(observed.endpoint.name))
    style.add_legend(figure, axes)
    for patch, opacity in zip(figure.legends[0].get_patches(), (0.13, 0.43), strict=True):
        patch.set_alpha(opacity)  # the combined opacity of the overlaid bands
    return figure


def _smooth_band(replicate: Floats, ipred: Floats, observed: EndpointObservations) -> Floats:
    """Smooth the residual error's part of a band over time, to reduce Monte Carlo noise."""
    model = observed.endpoint.error and observed.endpoint.error.model
    if model and model.is_additive:
        return np.asarray(ipred + uniform_filter1d(replicate - ipred, _SMOOTHING_WINDOW))
    if model and model.is_multiplicative:
        ratio = np.divide(replicate, ipred, out=np.ones_like(ipred), where=ipred > 1e-200)
        return np.asarray(ipred * uniform_filter1d(ratio, _SMOOTHING_WINDOW))
    return replicate


class _Curve(NamedTuple):
    """The time points of one continuous curve."""

    period: int
    origin: float  # the time at x = 0
    time: Floats


def _build_curves(
    records: Records, selected: Ints, is_measured: Mask, *, allow_tad: bool
) -> tuple[Axis, list[_Curve]]:
    """Return a curve per period, or per sampled dosing interval if there are many doses."""
    periods, intervals = design.find_periods(records), design.find_dosing_intervals(records, None)
    intervals = intervals[np.isin(periods.subject[intervals["period"]], selected)]
    use_tad = allow_tad and len(intervals) > _MAX_DOSES * len(selected)
    curves = []
    for period in np.flatnonzero(np.isin(periods.subject, selected)).tolist():
        left, right = intervals.loc[intervals["period"] == period, ["start", "end"]].to_numpy().T
        length = design.compute_time_before(right, left) - left
        if use_tad and left.size:
            sampled = records.time[(periods.index_of_row == period) & is_measured]
            indices = np.unique(np.maximum(np.searchsorted(left, sampled) - 1, 0))
            steps = _make_quadratic_grid(20)
            shown = indices[get_thinned_indices(len(indices), _MAX_DOSES)] if indices.size else [-1]
            curves += [_Curve(period, left[k], left[k] + length[k] * steps) for k in shown]
        elif not use_tad:
            sampled = records.time[(periods.index_of_row == period) & records.observed]
            end = sampled.max() if sampled.size else periods.end[period]
            steps = _make_quadratic_grid(np.clip(_POINTS_PER_CURVE // max(len(left), 1), 6, 50))
            dosed = (left[:, None] + np.outer(length, steps)).ravel()
            uniform = np.linspace(periods.start[period], end, 30 if left.size else 80)
            time = np.unique(np.r_[uniform, sampled, dosed])
            curves.append(_Curve(period, 0, time[time <= end]))
    return "tad" if use_tad else "time", curves


def _make_quadratic_grid(count: int) -> Floats:
    """Return `count` points from 0 to 1, densest near 0."""
    return np.linspace(0, 1, count) ** 2
