"""Forest plots of covariate effects, on the parameters and on exposure."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stangen.analysis import individuals
from stangen.analysis.checks.fit_diagnostics import FitSource, get_diagnostics
from stangen.analysis.prediction.tables import select_endpoints
from stangen.analysis.regimens import covariate_effects
from stangen.analysis.regimens.covariate_effects import TypicalRegimen
from stangen.reporting.formatting import format_interval
from stangen.reporting.plots import style
from stangen.reporting.units import Units

_REFERENCE_BAND = (0.8, 1.25)
_RATIO_LABEL = "Ratio to the reference subject (shaded: 0.8 to 1.25)"
_EXPOSURE_DRAW_COUNT = 500


def _plot_forest(axes: Axes, rows: pd.DataFrame, labels: list[str], *, is_ratio: bool) -> None:
    y = -np.arange(len(rows))
    axes.hlines(y, rows["lower"], rows["upper"], color=style.BLUE, linewidth=2)
    axes.plot(rows["median"], y, "o", color=style.BLUE, markersize=5)
    axes.axvline(int(is_ratio), color=style.BLACK, linewidth=0.8)
    axes.set_yticks(y, labels)
    axes.set(ylim=(y[-1] - 0.6, 0.6))
    for position, row in zip(
        y.tolist(), rows[["median", "lower", "upper"]].to_numpy(), strict=True
    ):
        axes.text(
            1.02, position, format_interval(*row), transform=axes.get_yaxis_transform(), va="center"
        )
    if is_ratio:
        axes.axvspan(*_REFERENCE_BAND, color=style.GREY, alpha=0.15, linewidth=0)


def _scale_ratios(axes: Axes, rows: pd.DataFrame) -> None:
    limits = [
        min(rows["lower"].min(), _REFERENCE_BAND[0]),
        max(rows["upper"].max(), _REFERENCE_BAND[1]),
    ]
    if 0 < limits[0] < limits[1] / 5:
        style.set_log_scale(axes.xaxis, limits)
    axes.set(xlabel=_RATIO_LABEL)


def _label_contrasts(rows: pd.DataFrame, units: Units) -> list[str]:
    pairs = rows[["covariate", "contrast"]].to_numpy()
    return [f"{name} {contrast} {units.get_column_unit(name)}".strip() for name, contrast in pairs]


@style.apply_style
def covariate_forest(fit: FitSource) -> Figure | None:
    """Plot the typical parameters at each covariate's extremes, relative to the median subject.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.

    Returns
    -------
    Figure
        Medians and credible intervals; None if the model has no covariate effect.

    Examples
    --------
    >>> from stangen import plots
    >>> plots.covariate_forest("fits/oral_one").axes[0].get_xlabel()
    'Ratio to the reference subject (shaded: 0.8 to 1.25)'
    """
    diagnostics = get_diagnostics(fit)
    table = individuals.compute_covariate_effects(
        diagnostics.draws, diagnostics.records, diagnostics.interval
    )
    if table.empty:
        return None
    # Differences have units, so each parameter gets its own axis.
    groups = list(table.groupby(table["parameter"].mask(table["is_ratio"], ""), sort=False))
    heights = [len(rows) + 2 for _, rows in groups]
    height = 0.24 * float(np.mean(heights))
    figure, axes = style.create_panels(len(groups), 1, height, width=8, height_ratios=heights)
    for (parameter, rows), ax in zip(groups, axes, strict=True):
        contrasts = _label_contrasts(rows, Units.from_fit(diagnostics.fit))
        labels = [
            f"{name} at {text}" for name, text in zip(rows["parameter"], contrasts, strict=True)
        ]
        _plot_forest(ax, rows, labels, is_ratio=not parameter)
        if parameter:
            ax.set(xlabel=f"Change in {parameter}")
        else:
            _scale_ratios(ax, rows)
    return figure


@style.apply_style
def exposure_forest(fit: FitSource, endpoint: str | None = None) -> Figure | None:
    """Plot AUC, Cmax and Ctrough at each covariate's extremes, relative to the median subject.

    All subjects get the same regimen: the median amount, interval and count of the data's doses.

    Parameters
    ----------
    fit
        A fit, the path of its directory, or a `Review`.
    endpoint
        Name of the endpoint; by default the first with a prediction.

    Returns
    -------
    Figure
        Medians and credible intervals; None without doses, or if no covariate changes exposure.

    Examples
    --------
    >>> from stangen import plots
    >>> [ax.get_title("left") for ax in plots.exposure_forest("fits/oral_one").axes]
    ['AUC', 'Cmax', 'Ctrough']
    """
    diagnostics = get_diagnostics(fit)
    index = select_endpoints(diagnostics.model, endpoint, need_prediction=True)[0]
    if (regimen := covariate_effects.find_typical_regimen(diagnostics.records)) is None:
        return None
    draws, units = diagnostics.draws.thin_to(_EXPOSURE_DRAW_COUNT), Units.from_fit(diagnostics.fit)
    table = covariate_effects.compute_exposure_effects(
        draws, diagnostics.records, index, regimen, diagnostics.interval
    )
    if table.empty:
        return None
    groups = list(table.groupby("metric", sort=False))
    height = 0.24 * (len(table) / len(groups) + 1.5)
    figure, axes = style.create_panels(len(groups), 1, height, width=8, sharex=True)
    for (metric, rows), ax in zip(groups, axes, strict=True):
        _plot_forest(ax, rows, _label_contrasts(rows, units), is_ratio=True)
        ax.set_title(str(metric), loc="left")
    _scale_ratios(axes[-1], table)
    name = diagnostics.model.endpoints[index].name
    figure.suptitle(f"{name} {_describe_regimen(regimen, units)}", fontsize="medium")
    return figure


def _describe_regimen(regimen: TypicalRegimen, units: Units) -> str:
    amount = f"{regimen.amount:.4g} {units.get_column_unit('AMT')}".strip()
    interval = f"{regimen.interval:.4g} {units.time}".strip()
    if regimen.dose_count == 1:
        return f"over {interval} after a single dose of {amount}"
    count = f"after {regimen.dose_count:.0f}" if regimen.dose_count else "at steady state of"
    return f"{count} doses of {amount}, every {interval}"
