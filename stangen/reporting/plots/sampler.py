"""Plots of draws: traces, priors against posteriors, and calibration ranks."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from matplotlib.figure import Figure

from stangen.analysis.checks.fit_diagnostics import FitSource, get_diagnostics
from stangen.arrays import Floats
from stangen.reporting.calibration import Calibration
from stangen.reporting.plots import style
from stangen.runtime.draws import get_thinned_indices

_MAX_TRACE_DRAWS = 500


def _get_column_count(count: int) -> int:
    return 5 if count > 8 else 4 if count > 6 else 3


@style.apply_style
def traces(fit: FitSource, names: Sequence[str] | None = None) -> Figure:
    """Plot each chain's thinned draws, with a tick at each divergence.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.
    names
        The quantities to plot; by default all estimated population parameters.

    Returns
    -------
    Figure
        A panel for each quantity.

    Examples
    --------
    >>> from stangen import plots
    >>> len(plots.traces("fits/oral_one", ["CL", "V"]).axes)
    2
    """
    diagnostics = get_diagnostics(fit)
    saved, names = diagnostics.fit, names or diagnostics.estimated_names
    population = saved.get_population_draws()
    diverging = np.asarray(saved.posterior["sample_stats"]["diverging"])
    thinned = get_thinned_indices(diverging.shape[1], _MAX_TRACE_DRAWS)
    indices = np.union1d(thinned, np.nonzero(diverging)[1])
    figure, axes = style.create_panels(len(names), _get_column_count(len(names)), 1.35, sharex=True)
    for name, ax in zip(names, axes, strict=True):
        chains = population[name].reshape(diverging.shape)
        ax.plot(indices, chains[:, indices].T, linewidth=0.5, alpha=0.75)
        x = np.nonzero(diverging)[1]
        ax.plot(
            x,
            np.zeros(len(x)),
            "|",
            color=style.BLACK,
            transform=ax.get_xaxis_transform(),
            markersize=12,
        )
        ax.set(title=name)
        ax.locator_params(nbins=3)
    figure.supxlabel("Draw")
    return figure


@style.apply_style
def priors(fit: FitSource, names: Sequence[str] | None = None) -> Figure:
    """Plot prior and posterior densities, over the range of the posterior.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.
    names
        The quantities to plot; by default all estimated population parameters.

    Returns
    -------
    Figure
        A panel for each quantity.

    Examples
    --------
    >>> from stangen import plots
    >>> [ax.get_title() for ax in plots.priors("fits/oral_one", ["CL", "V"]).axes]
    ['CL', 'V']
    """
    diagnostics = get_diagnostics(fit)
    population, names = diagnostics.fit.get_population_draws(), names or diagnostics.estimated_names
    figure, axes = style.create_panels(len(names), _get_column_count(len(names)), 1.3)
    for name, ax in zip(names, axes, strict=True):
        posterior, prior = population[name], diagnostics.prior[name]
        low, high = np.quantile(posterior, [0.005, 0.995])
        prior_low, prior_high = np.quantile(prior, [0.005, 0.995])
        margin = 1.5 * (high - low)
        window = np.clip(prior_low, low - margin, low), np.clip(prior_high, high, high + margin)
        layers = ("prior", prior, style.GREY), ("posterior", posterior, style.BLUE)
        for label, values, color in layers:
            x, density = _estimate_density(values, *window)
            ax.fill_between(x, density, color=color, alpha=0.45, linewidth=0, label=label)
        ax.set(title=name, yticks=[], ylim=(0, None))
        ax.locator_params("x", nbins=4)
        ax.spines["left"].set_visible(False)
    style.add_legend(figure, axes)
    return figure


def _estimate_density(values: Floats, low: float, high: float) -> tuple[Floats, Floats]:
    """Return the KDE of the draws in [low, high], so that wide tails do not set the bandwidth."""
    inside = values[(values >= low) & (values <= high)]
    if len(np.unique(inside)) < 20:
        return np.array([low, high]), np.full(2, len(inside) / len(values) / ((high - low) or 1))
    x, density, _ = array_stats.kde(inside, grid_len=128, bw="scott")
    return x, density * len(inside) / len(values)


@style.apply_style
def rank_ecdf(calibration: Calibration) -> Figure:
    """Plot the ECDF of the calibration ranks minus the uniform CDF, which should be near 0.

    Parameters
    ----------
    calibration
        The result of `stangen.calibrate`.

    Returns
    -------
    Figure
        A panel for each quantity.

    Examples
    --------
    >>> import pandas as pd
    >>> from stangen import plots
    >>> from stangen.reporting.calibration import Calibration
    >>> ranks = pd.DataFrame({"CL": [(k + 0.5) / 50 for k in range(50)]})  # exactly uniform
    >>> len(plots.rank_ecdf(Calibration(ranks, not_converged=0, failures=[])).axes)
    1
    """
    import arviz_plots

    # A trailing space avoids clashes with names like `chain`.
    ranks = {
        f"{name} ": (("chain", "draw"), x.to_numpy()[None]) for name, x in calibration.ranks.items()
    }
    coords = {"chain": [0], "draw": np.arange(len(calibration.ranks))}
    tree = xr.DataTree.from_dict({"prior_sbc": xr.Dataset(ranks, coords)})
    column_count = min(len(ranks), _get_column_count(len(ranks)))
    size = style.WIDTH * min(1, column_count / 3), 0.4 + 2.2 * -(-len(ranks) // column_count)
    options = {"figsize": size, "layout": "constrained"}
    plot = arviz_plots.plot_ecdf_pit(
        tree, backend="matplotlib", col_wrap=column_count, figure_kwargs=options
    )
    return style.detach_arviz_figure(plot)
