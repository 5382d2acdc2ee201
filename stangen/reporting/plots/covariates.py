"""Plots of random effects, against covariates and against each other."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stangen.analysis import columns
from stangen.analysis.checks.fit_diagnostics import FitDiagnostics, FitSource, get_diagnostics
from stangen.arrays import Floats
from stangen.errors import InputError
from stangen.reporting.plots import style
from stangen.reporting.units import Units

_MAX_COVARIATES = 5
_MAX_PAIRS = 16


@style.apply_style
def effects(fit: FitSource, covariates: Sequence[str] | None = None) -> Figure | None:
    """Plot each subject's posterior mean random effects against covariates.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.
    covariates
        Data columns; by default the 5 most associated with the random effects or the residuals.

    Returns
    -------
    Figure
        A panel for each effect and covariate; None without effects or without covariates.

    Examples
    --------
    >>> from stangen import plots
    >>> plots.effects("fits/oral_one", ["WT"]).axes[0].get_ylabel()
    'eta_CL'
    """
    diagnostics = get_diagnostics(fit)
    table, etas, units = (
        diagnostics.covariates,
        diagnostics.effect_means,
        Units.from_fit(diagnostics.fit),
    )
    if not (names := select_covariates(diagnostics, covariates)) or not etas:
        return None
    is_wide = len(names) < len(etas) <= 4  # the longer dimension is horizontal, if it fits
    pairs = [(eta, name) for eta in etas for name in names]
    if is_wide:
        pairs = [(eta, name) for name in names for eta in etas]
    ncols = len(etas if is_wide else names)
    figure, axes = style.create_panels(len(pairs), ncols, 1.7, width=min(style.WIDTH, 3.3 * ncols))
    for (eta, name), ax in zip(pairs, axes, strict=True):
        plot_against_covariate(ax, table[name][etas[eta].index], np.asarray(etas[eta]))
        ax.set(xlabel=units.format_column(name), ylabel=f"eta_{eta}")
    return figure


def select_covariates(diagnostics: FitDiagnostics, names: Sequence[str] | None) -> list[str]:
    known = list(diagnostics.covariates.columns)
    if unknown := set(names or ()) - set(known):
        raise InputError(f"{', '.join(unknown)}: not among the covariates {', '.join(known)}.")
    ranked = dict.fromkeys([*(x.covariate for x in diagnostics.associations), *known])
    return list(names or list(ranked)[:_MAX_COVARIATES])


def plot_against_covariate(axes: Axes, x: "pd.Series[float]", response: Floats) -> None:
    known = x.notna().to_numpy()
    values, y = x.to_numpy()[known], response[known]
    axes.axhline(0, color=style.BLACK, linewidth=0.8)
    levels, codes = np.unique(values, return_inverse=True)
    if len(levels) > columns.MAX_CATEGORICAL_LEVELS and x.dtype.kind == "f":
        style.plot_points(axes, values, y)
        style.plot_smoother(axes, values, y)
    elif len(levels):
        x_ticks = np.arange(len(levels))
        style.plot_points(axes, codes + np.random.default_rng(0).uniform(-0.15, 0.15, len(y)), y)
        means = [y[codes == tick].mean() for tick in x_ticks]
        axes.hlines(means, x_ticks - 0.3, x_ticks + 0.3, color=style.ORANGE)
        axes.set_xticks(x_ticks, [columns.format_level(level)[:12] for level in levels])


@style.apply_style
def effect_pairs(fit: FitSource) -> Figure | None:
    """Plot the subjects' posterior mean random effects against each other.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.

    Returns
    -------
    Figure
        A panel for each of up to 16 pairs, the most correlated first; None without a pair.

    Examples
    --------
    >>> from stangen import plots
    >>> plots.effect_pairs("fits/oral_one").axes[0].get_title()
    'r = ...'
    """
    means = get_diagnostics(fit).effect_means
    table = pd.DataFrame({name: eta.groupby(level=0).mean() for name, eta in means.items()})
    correlations = table.corr(min_periods=3)
    pairs = {(x, y): correlations[x][y] for x, y in combinations(table.columns, 2)}
    shown = sorted((x for x in pairs if np.isfinite(pairs[x])), key=lambda x: -abs(pairs[x]))[
        :_MAX_PAIRS
    ]
    if not shown:
        return None
    figure, axes = style.create_panels(len(shown), 3 if len(shown) <= 6 else 4, 2.1)
    for pair, ax in zip(shown, axes, strict=True):
        x, y = table[list(pair)].dropna().to_numpy().T
        style.plot_points(ax, x, y)
        style.plot_smoother(ax, x, y)
        ax.set(xlabel=f"eta_{pair[0]}", ylabel=f"eta_{pair[1]}", title=f"r = {pairs[pair]:.2f}")
    return figure
