"""The tables of a regimen study: medians and credible intervals over the posterior draws."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from stangen.analysis.draws import compute_quantiles
from stangen.analysis.prediction.targets import select_best_candidate
from stangen.analysis.regimens.study import PERCENTILES, RegimenStudy, ScenarioSummary
from stangen.arrays import Floats

if TYPE_CHECKING:
    import xarray as xr

_ESTIMATE = ["median", "lower", "upper"]
_GROUP_DETAILS = ["subjects", "extrapolated"]


def _summarize_draws(values: Floats, interval: float) -> list[float]:
    lower, median, upper = compute_quantiles(values, interval)
    return [median, lower, upper]


def _describe_group(study: RegimenStudy, summary: ScenarioSummary, group: int) -> list[Any]:
    return [int(np.sum(study.group_index == group)), summary.extrapolated[group]]


def tabulate_exposure(
    study: RegimenStudy, summaries: list[ScenarioSummary], interval: float
) -> pd.DataFrame:
    rows = [
        [
            summary.scenario.label,
            label,
            metric,
            percentile,
            *_summarize_draws(values[group, index], interval),
            *_describe_group(study, summary, group),
        ]
        for summary in summaries
        for group, label in enumerate(study.group_labels)
        for metric, values in summary.percentiles.items()
        for index, percentile in enumerate(PERCENTILES)
    ]
    keys = ["regimen", "group", "metric", "percentile"]
    return pd.DataFrame(rows, columns=[*keys, *_ESTIMATE, *_GROUP_DETAILS])


def tabulate_attainment(
    study: RegimenStudy, summaries: list[ScenarioSummary], interval: float
) -> pd.DataFrame:
    rows = [
        [
            summary.scenario.label,
            label,
            target,
            *_summarize_draws(values[group], interval),
            *_describe_group(study, summary, group),
        ]
        for summary in summaries
        for group, label in enumerate(study.group_labels)
        for target, values in summary.attainment.items()
    ]
    return pd.DataFrame(rows, columns=["regimen", "group", "target", *_ESTIMATE, *_GROUP_DETAILS])


def list_choices(summaries: list[ScenarioSummary]) -> list[list[ScenarioSummary]]:
    """Return the candidates of each regimen that has some, or else all regimens as one choice."""
    choices: dict[str, list[ScenarioSummary]] = {}
    for summary in summaries:
        if summary.scenario.candidate:
            choices.setdefault(summary.scenario.regimen, []).append(summary)
    return list(choices.values()) or [summaries]


def tabulate_doses(
    study: RegimenStudy, summaries: list[ScenarioSummary], interval: float
) -> pd.DataFrame:
    """Return the best candidate of each choice in each group, for all the targets together."""
    rows, required = [], study.content.attainment
    for choice in list_choices(summaries) if summaries[0].attainment else []:
        target = list(choice[0].attainment)[-1]
        for group, label in enumerate(study.group_labels):
            ordered = sorted(choice, key=lambda x: (x.mean_dose[group], x.mean_total[group]))
            attainment = np.array([summary.attainment[target][group] for summary in ordered])
            attainment = attainment[:, ~np.isnan(attainment).any(axis=0)]
            best = int(select_best_candidate(compute_quantiles(attainment.T)[1], required))
            summary = ordered[best]
            rows.append(
                [
                    summary.scenario.regimen,
                    label,
                    summary.scenario.candidate_text,
                    summary.mean_amount[group],
                    target,
                    *_summarize_draws(attainment[best], interval),
                    np.mean(select_best_candidate(attainment, required) == best),
                    *_describe_group(study, summary, group),
                ]
            )
    keys = ["regimen", "group", "candidate", "amount", "target"]
    return pd.DataFrame(rows, columns=[*keys, *_ESTIMATE, "probability_best", *_GROUP_DETAILS])


def build_subject_draws(study: RegimenStudy, summaries: list[ScenarioSummary]) -> "xr.Dataset":
    """Return each metric as [regimen, draw, subject], with the subjects' groups and covariates."""
    import xarray as xr

    variables = {
        name: (
            ("regimen", "draw", "subject"),
            np.stack([x.subject_metrics[name] for x in summaries]),
        )
        for name in summaries[0].subject_metrics
    }
    coords: dict[str, Any] = {
        "regimen": [summary.scenario.label for summary in summaries],
        "draw": np.arange(study.draw_count),
        "subject": np.arange(len(study.group_index)) + 1,
        "group": ("subject", np.array(study.group_labels)[study.group_index]),
        "amount": (("regimen", "subject"), [x.scenario.schedule.amount[:, -1] for x in summaries]),
        "extrapolated": (
            ("regimen", "subject"),
            [np.array(summary.extrapolated)[study.group_index] for summary in summaries],
        ),
    }
    for column in study.table.columns:
        if column.header and column.header not in {*coords, *variables}:
            coords[column.header] = ("subject", column.levels)
    return xr.Dataset(variables, coords)
