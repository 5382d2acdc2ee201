"""The self-contained HTML page of a regimen study."""

import numpy as np
import pandas as pd

from stangen.reporting.formatting import Finding, format_percent
from stangen.reporting.html import embed_csv, embed_plot, render_template
from stangen.reporting.plots import regimens as plots
from stangen.reporting.regimens import RegimenResults, format_percentages


def render_regimens_page(results: RegimenResults) -> str:
    study, level, findings = (
        results.study,
        format_percent(results.interval),
        results.list_findings(),
    )
    targets = list(results.attainment["target"].unique())
    selection = " Of a regimen's candidates, each group has its best." * plots.has_selection(
        results
    )
    exposure_caption = (
        "Points are the median subject, and pale bars span the 5th to the 95th percentile of "
        f"subjects. Whiskers are the {level} credible intervals of those three.{selection}"
    )
    band_caption = (
        f"The median and the central 90% of subjects, over the posterior draws.{selection}"
    )
    content = {
        "name": study.fit.metadata.name,
        "endpoint": results.units.format_endpoint(results.endpoint),
        "subjects": len(study.group_index),
        "draws": study.draw_count,
        "level": level,
        "seed": study.seed,
        "headline": _select_headline(findings),
        "findings": findings,
        "rule": results.describe_rule(),
        "doses": results.format_doses() if targets else None,
        "attainment": {target: _format_attainment(results, target) for target in targets},
        "attainment_plots": [
            embed_plot(
                plots.regimen_attainment(results, target),
                target,
                f"Medians and {level} credible intervals, against each group's mean dose.",
            )
            for target in targets[::-1]
        ],
        "exposure": {
            results.units.format_metric(results.endpoint, metric): results.format_exposure(metric)
            for metric in results.exposure["metric"].unique()
        },
        "exposure_plot": embed_plot(
            plots.regimen_exposure(results), "Exposure by group", exposure_caption
        ),
        "band_plot": embed_plot(
            plots.regimen_curves(results), "The last dosing interval", band_caption
        ),
        "groups": pd.DataFrame(
            {
                "Group": list(results.group_labels.values()),
                "Subjects": np.bincount(study.group_index),
            }
        ),
        "source": study.root.source.text,
        "downloads": {
            x: embed_csv(getattr(results, x), "") for x in ("doses", "attainment", "exposure")
        },
    }
    return render_template("regimens.html", content)


def _select_headline(findings: list[Finding]) -> Finding:
    levels = {finding.level for finding in findings}
    if "bad" in levels:
        return Finding("bad", "Do not choose a dose from these results.")
    if "note" in levels:
        return Finding("note", "These results have limits.")
    return Finding(
        "good", "The fit converged, and every group is within the fitted covariate range."
    )


def _format_attainment(results: RegimenResults, target: str) -> pd.DataFrame:
    rows = results.attainment[results.attainment["target"] == target]
    table = rows.assign(text=format_percentages(rows))
    table = table.pivot_table("text", "regimen", "group", "first", sort=False)
    return (
        table.rename(columns=results.group_labels)
        .rename_axis(index="Regimen", columns=None)
        .reset_index()
    )
