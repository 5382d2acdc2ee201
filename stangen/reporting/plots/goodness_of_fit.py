"""Observations against predictions: goodness of fit and predictive checks."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stangen.analysis import columns
from stangen.analysis.checks import fit_diagnostics
from stangen.analysis.checks.binning import Bins, validate_bins
from stangen.analysis.checks.fit_diagnostics import Axis, EndpointObservations, FitSource
from stangen.analysis.checks.vpc import VpcStatistics, compute_vpc
from stangen.arrays import Floats
from stangen.errors import InputError
from stangen.reporting.plots import style
from stangen.reporting.units import Units


def get_predictions(observed: EndpointObservations) -> dict[str, Floats]:
    if not observed.diagnostics.model.blocks:
        return {"Prediction": observed.individual}
    return {"Population prediction": observed.typical, "Individual prediction": observed.individual}


def plot_observations(axes: Axes, x: Floats, y: Floats, censored: Floats, color: str) -> None:
    style.plot_points(axes, x[censored == 0], y[censored == 0], color, label="observed")
    if censored.any():
        options = {"marker": "x", "markeredgewidth": 0.8, "label": "censored, at its limit"}
        style.plot_points(axes, x[censored != 0], y[censored != 0], style.ORANGE, **options)


@style.apply_style
def goodness_of_fit(fit: FitSource, endpoint: str | None = None) -> Figure:
    """Plot the observations against population and individual predictions.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.
    endpoint
        Name of the endpoint; by default the first.

    Returns
    -------
    Figure
        A panel for each kind of prediction.

    Examples
    --------
    >>> from stangen import plots
    >>> [ax.get_xlabel().split()[0] for ax in plots.goodness_of_fit("fits/oral_one").axes]
    ['Population', 'Individual']
    """
    observed = fit_diagnostics.get_diagnostics(fit).get_endpoint(endpoint)
    levels, dv = get_predictions(observed), observed.dv
    name, units = observed.endpoint.name, Units.from_fit(observed.diagnostics.fit)
    figure, axes = style.create_panels(len(levels), 2, 3.6, sharex=True, sharey=True)
    plotted = np.concatenate([dv, *levels.values()])
    floor = dv.min() / 10 if observed.is_logarithmic else -np.inf
    plotted = np.maximum(plotted, floor)
    for (label, predicted), ax in zip(levels.items(), axes, strict=True):
        plot_observations(ax, np.maximum(predicted, floor), dv, observed.censored * 1.0, style.BLUE)
        limits = [plotted.min(), plotted.max()]
        ax.plot(limits, limits, color=style.BLACK, linewidth=0.9, label="identity")
        ax.set(xlabel=units.format_endpoint(name, label))
        for axis in (ax.xaxis, ax.yaxis) if observed.is_logarithmic else ():
            style.set_log_scale(axis, plotted)
        style.plot_smoother(ax, np.maximum(predicted, floor), dv)
    axes[0].set(ylabel=units.format_endpoint(name, f"Observed {name}"))
    style.add_legend(figure, axes)
    return figure


@style.apply_style
def vpc(
    fit: FitSource,
    endpoint: str | None = None,
    *,
    axis: Axis | None = None,
    corrected: bool | None = None,
    by: str | None = None,
    bins: Bins = None,
) -> Figure:
    """Plot a visual predictive check: percentiles of the data against those of simulated trials.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.
    endpoint
        Name of the endpoint; by default the first.
    axis
        "time" or "tad" (time after dose); by default "tad" if samples follow repeated doses.
    corrected
        Whether to apply prediction correction; by default yes with `by`, and else both ways.
    by
        A data column to stratify by. A continuous column is split at its median.
    bins
        A count of equally filled bins, or their edges; by default automatic.

    Returns
    -------
    Figure
        A panel for each stratum and correction.

    Examples
    --------
    >>> from stangen import plots
    >>> [ax.get_title() for ax in plots.vpc("fits/oral_one", bins=5).axes]
    ['As observed', 'Prediction-corrected']
    """
    validate_bins(bins)
    diagnostics = fit_diagnostics.get_diagnostics(fit)
    observed, units = diagnostics.get_endpoint(endpoint), Units.from_fit(diagnostics.fit)
    if (axis := axis or observed.axes[0]) not in ("time", "tad"):
        raise InputError(f'axis is "time" or "tad", not {axis!r}.')
    groups = columns.split_strata(diagnostics.model, diagnostics.records, by) if by else {"": None}
    corrections = [corrected] if corrected is not None else [True] if by else [False, True]
    # Correction does nothing for counts, or where every subject has the same prediction.
    if observed.is_discrete or len(diagnostics.records.subject_ids) == 1:
        corrections = [False]
    panels = {
        ", ".join(filter(None, [label, "prediction-corrected" * correct])): (data, correct)
        for label, rows in groups.items()
        if (data := observed.build_vpc_data(axis, rows)).x.size
        for correct in corrections
    }
    has_limit = bool(np.isfinite(observed.lower).any() or np.isfinite(observed.upper).any())
    ncols = 2 if len(panels) in (1, 2, 4) else 3
    figure, panel_axes = style.create_panels(len(panels), ncols, 4.2 if has_limit else 3.2)
    axes: list[Axes] = []
    for (title, (data, correct)), ax in zip(panels.items(), panel_axes, strict=True):
        table, bottom = compute_vpc(data, corrected=correct, bins=bins), ax
        if has_limit and (cell := ax.get_subplotspec()):
            grid = cell.subgridspec(2, 1, height_ratios=[3, 1])
            ax.remove()
            ax = figure.add_subplot(grid[0])
            bottom = figure.add_subplot(grid[1], sharex=ax, ylabel="Censored, %")
            _plot_band(bottom, table.x, 100 * table.censored, style.ORANGE, "-")
            ax.tick_params(labelbottom=False)
        _plot_vpc_statistics(ax, table, data.x, observed.is_logarithmic)
        ax.set(title=title if by else (title or "as observed").capitalize())
        ax.set(
            ylabel=units.format_endpoint(observed.endpoint.name)
            if table.points is not None
            else "Fraction"
        )
        bottom.set(xlabel=units.format_time(axis))
        axes.append(ax)
    style.add_legend(figure, axes)
    return figure


def _plot_vpc_statistics(axes: Axes, table: VpcStatistics, x: Floats, is_logarithmic: bool) -> None:
    if table.points is None:
        for (name, values), color in zip(table.statistics.items(), style.COLORS, strict=False):
            _plot_band(axes, table.x, values, color, "-", name, line=color)
        return
    style.plot_points(axes, x, table.points, style.GREY)
    for name, values in table.statistics.items():
        label = "median" if name == "median" else "5th, 95th percentile"
        color, dashes = (style.ORANGE, "-") if name == "median" else (style.BLUE, "--")
        _plot_band(axes, table.x, values, color, dashes, label)
    if is_logarithmic and table.points.min() > 0:
        style.set_log_scale(axes.yaxis, table.points)
        highest = max(np.quantile(rows, 0.975, axis=0).max() for rows in table.statistics.values())
        lowest = min(np.quantile(rows, 0.025, axis=0).min() for rows in table.statistics.values())
        bottom = np.clip(lowest, table.points.min() / 30, table.points.min())
        axes.set_ylim(bottom / 1.3, 1.3 * max(highest, table.points.max()))


def _plot_band(
    axes: Axes,
    x: Floats,
    values: Floats,
    color: str,
    dashes: str,
    name: str = "",
    line: str = style.BLACK,
) -> None:
    low, high = np.quantile(values[1:], [0.025, 0.975], axis=0)
    options = {"color": color, "alpha": 0.28, "label": name and f"simulated {name}"}
    if len(x) > 1:
        axes.fill_between(x, low, high, linewidth=0, **options)  # type: ignore[arg-type]
    else:
        axes.vlines(x, low, high, linewidth=20, **options)  # type: ignore[arg-type]
    label = name and f"observed {name}"
    axes.plot(x, values[0], dashes, color=line, marker=".", lw=1.2, label=label)
