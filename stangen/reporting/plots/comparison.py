"""Plots across the fits of a comparison."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from stangen.fits.storage import Fit
from stangen.model.population import compute_initial_values
from stangen.reporting.comparison import Comparison
from stangen.reporting.plots import style
from stangen.runtime.draws import get_thinned_indices

_MAX_TRACE_DRAWS = 200


@style.apply_style
def forest(comparison: Comparison, names: Sequence[str] | None = None) -> Figure:
    """Plot each quantity's mean and interval in each fit, and any external estimates.

    Parameters
    ----------
    comparison
        The result of `stangen.compare`.
    names
        The quantities to plot; by default all.

    Returns
    -------
    Figure
        A panel for each quantity.

    Examples
    --------
    >>> import stangen
    >>> from stangen import plots
    >>> comparison = stangen.compare(["fits/oral_one"], loo=False)
    >>> [ax.get_title() for ax in plots.forest(comparison, ["CL", "V"]).axes]
    ['CL', 'V']
    """
    estimates = comparison.estimates if names is None else comparison.estimates.loc[list(names)]
    labels = list(estimates.columns.unique(0))
    y = -np.arange(len(labels))
    colors = [style.BLUE if x in comparison.sampling.index else style.ORANGE for x in labels]
    height = 0.6 + 0.18 * len(labels)
    figure, axes = style.create_panels(len(estimates), 5, height, width=12, sharey=True)
    for (name, row), ax in zip(estimates.iterrows(), axes, strict=True):
        mean, low, high = row.to_numpy(dtype=float).reshape(-1, 3).T
        ax.hlines(y, low, high, colors=colors)
        ax.scatter(mean, y, c=colors, s=14)
        ax.set(title=name, ylim=(y[-1] - 0.6, 0.6))
        ax.locator_params("x", nbins=3)
    axes[0].set_yticks(y, labels)
    return figure


@style.apply_style
def traces_across(fits: Mapping[str, Fit], names: Sequence[str] | None = None) -> Figure:
    """Plot the chains of several fits side by side, on a common scale.

    Parameters
    ----------
    fits
        The fits, by label.
    names
        The quantities to plot; by default all estimated population parameters.

    Returns
    -------
    Figure
        A row for each quantity.

    Examples
    --------
    >>> import stangen
    >>> from stangen import plots
    >>> fits = {"base": stangen.open_fit("fits/oral_one")}
    >>> [ax.get_ylabel() for ax in plots.traces_across(fits, ["CL", "V"]).axes]
    ['CL', 'V']
    """
    estimated = (name for fit in fits.values() for name in compute_initial_values(fit.model))
    names = names or list(dict.fromkeys(estimated))
    width = max(6, 1.7 * len(fits))
    figure, axes = style.create_panels(len(names), 1, 0.95, width=width)
    for index, fit in enumerate(fits.values()):
        population = fit.get_population_draws()
        thinned = get_thinned_indices(fit.metadata.draws, _MAX_TRACE_DRAWS)
        x = index + np.linspace(-0.46, 0.46, len(thinned))
        for name, ax in zip(names, axes, strict=True):
            if name in population:
                ax.set_prop_cycle(color=style.COLORS)
                chains = population[name].reshape(fit.metadata.chains, -1)
                ax.plot(x, chains[:, thinned].T, linewidth=0.5, alpha=0.75)
    for name, ax in zip(names, axes, strict=True):
        ax.set(ylabel=name, xticks=[], xlim=(-0.5, len(fits) - 0.5))
    axes[0].xaxis.tick_top()
    axes[0].set_xticks(range(len(fits)), list(fits), fontsize=8)
    return figure
