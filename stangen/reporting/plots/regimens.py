"""Plots of a regimen study: exposure by group, attainment against dose, and curves."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from stangen.analysis.draws import compute_quantiles
from stangen.analysis.regimens.study import ScenarioSummary
from stangen.errors import InputError
from stangen.reporting.plots import style
from stangen.reporting.regimens import RegimenResults


def has_selection(results: RegimenResults) -> bool:
    return len(results.doses) > 0 and any(x.scenario.candidate for x in results.summaries)


def _select_series(results: RegimenResults) -> dict[str, list[ScenarioSummary]]:
    """Return each regimen's scenario in each group, which is its best candidate if it has one."""
    series, count = {}, len(results.group_labels)
    for summary in results.summaries:
        scenario = summary.scenario
        if not (scenario.candidate and has_selection(results)):
            series[scenario.label] = [summary] * count
        elif (label := f"{scenario.regimen} (best)") not in series:
            own = {
                x.scenario.candidate_text: x
                for x in results.summaries
                if x.scenario.regimen == scenario.regimen
            }
            best = results.doses.loc[results.doses["regimen"] == scenario.regimen, "candidate"]
            series[label] = [own[text] for text in best]
    return series


def _get_color(index: int) -> str:
    return style.COLORS[index % len(style.COLORS)]


def _get_column_count(count: int) -> int:
    return 2 if count in (1, 2, 4) else 3


@style.apply_style
def regimen_exposure(results: RegimenResults, metrics: Sequence[str] | None = None) -> Figure:
    """Plot each regimen's exposure percentiles by group, with their credible intervals.

    Parameters
    ----------
    results
        The result of `stangen.regimens`.
    metrics
        By default AUC, Cmax, Ctrough, and those that the regimens file adds or matches.

    Returns
    -------
    Figure
        A panel for each metric.

    Examples
    --------
    >>> import stangen
    >>> from stangen import plots
    >>> daily = {"amount": 100, "interval": 24, "doses": 3}
    >>> results = stangen.regimens("fits/oral_one", {"regimens": {"daily": daily}}, draws=20)
    >>> len(plots.regimen_exposure(results).axes)
    3
    """
    study, series, available = (
        results.study,
        _select_series(results),
        results.summaries[0].percentiles,
    )
    matched = study.reference.metric.text if study.reference else None
    metrics = metrics or [x for x in available if x not in ("Cavg", "Tmax") or x == matched]
    if unknown := [metric for metric in metrics if metric not in available]:
        raise InputError(f"There is no metric {unknown[0]}. Choose from: {', '.join(available)}.")
    groups = np.arange(len(results.group_labels))
    height = 0.7 + 0.17 * len(groups) * (len(series) + 1)
    figure, axes = style.create_panels(
        len(metrics), _get_column_count(len(metrics)), height, sharey=True
    )
    for metric, ax in zip(metrics, axes, strict=True):
        if study.reference and metric == matched:
            bounds = compute_quantiles(study.reference.bounds.T)[1]
            ax.axvspan(*bounds, color=style.GREY, alpha=0.18, lw=0, label="reference range")
        extent = []
        for index, (label, summaries) in enumerate(series.items()):
            values = np.array([x.percentiles[metric][k] for k, x in enumerate(summaries)])
            lower, median, upper = compute_quantiles(values.T, results.interval)  # [3, groups]
            y, color = groups + (index + 1) / (len(series) + 1) - 0.5, _get_color(index)
            ax.hlines(y, median[0], median[2], color=color, alpha=0.25, linewidth=8)
            staggered = y + np.array([[0.16], [0], [0.16]]) / (len(series) + 1)
            ax.hlines(staggered.ravel(), lower.ravel(), upper.ravel(), color=color, linewidth=1.1)
            ax.plot(median[1], y, "o", color=color, markersize=4.5, label=label)
            extent += [lower.min(), upper.max()]
        ax.set(xlabel=results.units.format_metric(results.endpoint, metric))
        ax.set_yticks(groups, list(results.group_labels.values()))
        ax.set_ylim(len(groups) - 0.5, -0.5)
        if 0 < 10 * min(extent) < max(extent):
            style.set_log_scale(ax.xaxis, extent)
    style.add_legend(figure, axes)
    return figure


@style.apply_style
def regimen_attainment(results: RegimenResults, target: str | None = None) -> Figure:
    """Plot the percentage of subjects who attain a target against the dose.

    Parameters
    ----------
    results
        The result of `stangen.regimens`.
    target
        The text of a target; by default all targets together.

    Returns
    -------
    Figure
        A panel for each group.

    Examples
    --------
    >>> import stangen
    >>> from stangen import plots
    >>> flat = {"amount": "D", "interval": 24, "doses": 3, "candidates": {"D": [50, 100]}}
    >>> design = {"regimens": {"flat": flat}, "targets": "Ctrough > 1"}
    >>> results = stangen.regimens("fits/oral_one", design, draws=20)
    >>> plots.regimen_attainment(results).axes[0].get_title()
    'all'
    """
    targets = list(results.summaries[0].attainment)
    if (target := target or next(reversed(targets), "")) not in targets:
        raise InputError(
            f"There is no target {target}. Choose from: {', '.join(targets) or 'none'}."
        )
    labels, units = list(results.group_labels.values()), results.units
    intervals = np.concatenate([x.scenario.schedule.interval[:, -1] for x in results.summaries])
    is_rate = np.ptp(intervals) > 0  # amounts at different intervals are not comparable
    xlabel = units.format_column("AMT").replace("AMT", "Mean dose", 1)
    xlabel += f" per {units.time or 'unit of time'}" * int(is_rate)
    regimens = list(dict.fromkeys(summary.scenario.regimen for summary in results.summaries))
    figure, axes = style.create_panels(
        len(labels), _get_column_count(len(labels)), 2.5, sharey=True
    )
    for group, ax in enumerate(axes):
        for index, regimen in enumerate(regimens):
            own = [x for x in results.summaries if x.scenario.regimen == regimen]
            x = np.array([(x.mean_dose if is_rate else x.mean_amount)[group] for x in own])
            values = np.array([summary.attainment[target][group] for summary in own])
            lower, median, upper = 100 * compute_quantiles(values.T, results.interval)
            is_curve, order = len(own[0].scenario.candidate) == 1, np.argsort(x)
            ax.vlines(x, lower, upper, color=_get_color(index), linewidth=1.1)
            line_format = "o-" if is_curve else "D"
            ax.plot(
                x[order],
                median[order],
                line_format,
                color=_get_color(index),
                markersize=4.5,
                label=regimen,
            )
        if required := results.study.content.attainment:
            ax.axhline(100 * required, color=style.GREY, linestyle="--", lw=0.9, label="required")
        ax.set(title=labels[group], xlabel=xlabel, ylim=(-3, 103))
    figure.supylabel("Subjects, %")
    style.add_legend(figure, axes)
    return figure


@style.apply_style
def regimen_curves(results: RegimenResults) -> Figure:
    """Plot the median and the central 90% of subjects over the last dosing interval.

    Parameters
    ----------
    results
        The result of `stangen.regimens`.

    Returns
    -------
    Figure
        A panel for each group.

    Examples
    --------
    >>> import stangen
    >>> from stangen import plots
    >>> daily = {"amount": 100, "interval": 24, "doses": 3}
    >>> results = stangen.regimens("fits/oral_one", {"regimens": {"daily": daily}}, draws=20)
    >>> plots.regimen_curves(results).axes[0].get_xlabel()
    'Time after dose (h)'
    """
    labels, series = list(results.group_labels.values()), _select_series(results)
    figure, axes = style.create_panels(
        len(labels), _get_column_count(len(labels)), 2.6, sharey=True
    )
    for group, ax in enumerate(axes):
        for index, (label, summaries) in enumerate(series.items()):
            times, (low, median, high) = summaries[group].band_times, summaries[group].bands[group]
            ax.fill_between(times, low, high, color=_get_color(index), alpha=0.16, linewidth=0)
            ax.plot(times, median, color=_get_color(index), linewidth=1.3, label=label)
        ax.set(title=labels[group], xlabel=results.units.format_time("tad"))
    bands = np.hstack(
        [x.bands[k] for summaries in series.values() for k, x in enumerate(summaries)]
    )
    lowest, top = np.nanmin(bands[0]), np.nanmax(bands[2])
    if lowest >= 0 and np.nanmin(bands[1]) < top / 20:
        limits = max(lowest, top / 1e4), 1.3 * top
        style.set_log_scale(axes[0].yaxis, limits)
        axes[0].set_ylim(*limits)
    figure.supylabel(results.units.format_endpoint(results.endpoint))
    style.add_legend(figure, axes)
    return figure
