"""Residuals against time, prediction and covariates, and their distribution."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from stangen.analysis import columns
from stangen.analysis.checks.fit_diagnostics import EndpointObservations, FitSource, get_diagnostics
from stangen.arrays import Floats
from stangen.reporting.plots import style
from stangen.reporting.plots.covariates import plot_against_covariate, select_covariates
from stangen.reporting.plots.goodness_of_fit import get_predictions
from stangen.reporting.units import Units

_LIMIT = 4


def _get_residuals(observed: EndpointObservations) -> dict[str, Floats]:
    """Return the residuals that correspond to `get_predictions`."""
    if not observed.diagnostics.model.blocks:
        return {"NPDE": observed.npde[0]}
    return {
        "NPDE": observed.npde[0],
        "Individual residual": observed.compute_residuals("individual"),
    }


def _plot_expected_range(axes: Axes) -> None:
    axes.axhspan(-1.645, 1.645, color=style.GREY, alpha=0.13, lw=0, label="expected 90%")
    axes.set(ylim=(-_LIMIT, _LIMIT))


@style.apply_style
def residuals(fit: FitSource, endpoint: str | None = None) -> Figure:
    """Plot NPDE and individual residuals, which are standard normal under the model.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.
    endpoint
        Name of the endpoint; by default the first.

    Returns
    -------
    Figure
        Both kinds of residual, against time and against the prediction.

    Examples
    --------
    >>> from stangen import plots
    >>> plots.residuals("fits/oral_one").axes[0].get_ylabel()
    'NPDE'
    """
    diagnostics = get_diagnostics(fit)
    observed, units = diagnostics.get_endpoint(endpoint), Units.from_fit(diagnostics.fit)
    kinds, ncols = _get_residuals(observed), len(observed.axes) + 1
    figure, axes = style.create_panels(len(kinds) * ncols, ncols, 2.3, sharey=True)
    times = {units.format_time(axis): observed.get_times(axis) for axis in observed.axes}
    pairs = zip(kinds.items(), get_predictions(observed).items(), strict=True)
    for row, ((kind, scores), (label, predicted)) in enumerate(pairs):
        row_axes = axes[row * ncols : (row + 1) * ncols]
        if observed.is_logarithmic:
            predicted = np.maximum(predicted, observed.dv.min() / 10)
            style.set_log_scale(row_axes[-1].xaxis, predicted)
        x_values = times | {units.format_endpoint(observed.endpoint.name, label): predicted}
        for (name, x), ax in zip(x_values.items(), row_axes, strict=True):
            _plot_expected_range(ax)
            ax.axhline(0, color=style.BLACK, linewidth=0.8)
            style.plot_points(ax, x, np.clip(scores, 0.1 - _LIMIT, _LIMIT - 0.1))
            style.plot_smoother(ax, x, scores)
            ax.set(xlabel=name)
        row_axes[0].set(ylabel=kind)
    style.add_legend(figure, axes)
    return figure


@style.apply_style
def residual_distribution(fit: FitSource, endpoint: str | None = None) -> Figure:
    """Plot QQ plots and histograms of the residuals, against the standard normal.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.
    endpoint
        Name of the endpoint; by default the first.

    Returns
    -------
    Figure
        A QQ plot and a histogram for each kind of residual.

    Examples
    --------
    >>> from stangen import plots
    >>> plots.residual_distribution("fits/oral_one").axes[0].get_xlabel()
    'Normal quantile'
    """
    kinds = _get_residuals(get_diagnostics(fit).get_endpoint(endpoint))
    figure, axes = style.create_panels(2 * len(kinds), 4, 2.1)
    for (kind, scores), qq, histogram in zip(kinds.items(), axes[::2], axes[1::2], strict=True):
        count = len(scores)
        ranks = np.unique(np.ceil(count * stats.norm.cdf(np.linspace(-5, 5, 80))))
        band = stats.norm.ppf(stats.beta.ppf([[0.025], [0.975]], ranks, count + 1 - ranks))
        x = stats.norm.ppf((ranks - 0.5) / count)
        qq.fill_between(x, *band, color=style.GREY, alpha=0.3, lw=0, label="expected 95%")
        style.plot_points(qq, stats.norm.ppf((np.arange(count) + 0.5) / count), np.sort(scores))
        qq.set(xlabel="Normal quantile", ylabel=kind)
        density, edges = np.histogram(
            scores, np.linspace(-_LIMIT, _LIMIT, 17 if count < 500 else 33), density=True
        )
        histogram.stairs(density, edges, fill=True, color=style.BLUE, alpha=0.5)
        x = np.linspace(-_LIMIT, _LIMIT, 81)
        histogram.plot(x, stats.norm.pdf(x), color=style.BLACK, lw=1, label="standard normal")
        histogram.set(
            xlabel=kind, yticks=[], title=f"mean {scores.mean():z.2f}, SD {scores.std():.2f}"
        )
    style.add_legend(figure, axes)
    return figure


@style.apply_style
def residual_covariates(
    fit: FitSource, endpoint: str | None = None, covariates: Sequence[str] | None = None
) -> Figure | None:
    """Plot the NPDE against covariates, at each observation's own value.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.
    endpoint
        Name of the endpoint; by default the first.
    covariates
        Data columns; by default the 5 most associated with the random effects or the residuals.

    Returns
    -------
    Figure
        A panel for each covariate; None without covariates.

    Examples
    --------
    >>> from stangen import plots
    >>> plots.residual_covariates("fits/oral_one", covariates=["WT"]).axes[0].get_ylabel()
    'NPDE'
    """
    diagnostics = get_diagnostics(fit)
    observed, units = diagnostics.get_endpoint(endpoint), Units.from_fit(diagnostics.fit)
    if not (names := select_covariates(diagnostics, covariates)):
        return None
    figure, axes = style.create_panels(len(names), 3, 2.1, sharey=True)
    for name, ax in zip(names, axes, strict=True):
        values = columns.get_column(diagnostics.model, diagnostics.records, name)
        _plot_expected_range(ax)
        plot_against_covariate(ax, values.iloc[observed.rows], observed.npde[0])
        ax.set(xlabel=units.format_column(name))
    axes[0].set(ylabel="NPDE")
    return figure
