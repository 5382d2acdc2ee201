"""The report's sections on events, mixtures, aggregate data and a joint prior."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pandas as pd

from stangen.analysis import columns
from stangen.analysis.arms import simulate_arm_means
from stangen.analysis.borrowing.assessment import assess_borrowing
from stangen.analysis.checks.fit_diagnostics import FitDiagnostics
from stangen.analysis.classes import compute_class_memberships
from stangen.analysis.draws import load_population_draws
from stangen.reporting.borrowing import describe_borrowing, format_borrowing_table
from stangen.reporting.html import EmbeddedPlot, embed_plot
from stangen.reporting.plots.model_checks import plot_arm_means, plot_kaplan_meier
from stangen.reporting.units import Units

_ARM_REPLICATE_COUNT = 200
_MAX_TABLE_ROWS = 200


@dataclass(frozen=True, eq=False)
class Section:
    title: str
    caption: str
    plots: list[EmbeddedPlot] = field(default_factory=list)
    table: pd.DataFrame | None = None


def iter_model_sections(diagnostics: FitDiagnostics, strata: Sequence[str]) -> Iterator[Section]:
    fit, model, records = diagnostics.fit, diagnostics.model, diagnostics.records
    time_label = Units.from_fit(fit).format_time("time")
    for name, check in diagnostics.event_checks.items():
        plots = [
            embed_plot(plot_kaplan_meier(time_label, check, {"": None}), "Kaplan-Meier VPC", "")
        ]
        for column in strata:
            masks = columns.split_strata(model, records, column)
            masks = {label: rows for label, rows in masks.items() if rows[check.end_rows].any()}
            title = f"Kaplan-Meier VPC, in strata of {column}"
            plots.append(embed_plot(plot_kaplan_meier(time_label, check, masks), title, ""))
        caption = (
            "The line is the data. It should stay mostly inside the band, which covers 95% of "
            f"{len(check.follow_up) - 1} simulated trials of this design."
        )
        yield Section(f"Checks of {name}", caption, plots)
    if arms := records.arms:
        population = load_population_draws(fit, _ARM_REPLICATE_COUNT)
        simulated = simulate_arm_means(model, arms, population, diagnostics.create_rng(21))
        plot = embed_plot(plot_arm_means(time_label, model, arms, simulated), "Published means", "")
        caption = "Each bar covers 95% of the means of simulated arms of the same size."
        yield Section("Aggregate data", caption, [plot])
    if model.mixture and not fit.metadata.prior_only:
        probabilities = compute_class_memberships(fit).set_axis(model.mixture.labels, axis=1)
        table = (
            probabilities.map("{:.2f}".format).rename_axis("ID").reset_index(allow_duplicates=True)
        )
        counts = ", ".join(f"{total:.1f} {label}" for label, total in probabilities.sum().items())
        caption = f"Each subject's posterior probability of each class. They sum to {counts}."
        caption += f" The first {_MAX_TABLE_ROWS} are shown." * (len(table) > _MAX_TABLE_ROWS)
        yield Section(f"Classes of {model.mixture.name}", caption, table=table[:_MAX_TABLE_ROWS])
    if borrowing := assess_borrowing(fit):
        caption = f"{describe_borrowing(borrowing)} That is the median over these quantities."
        yield Section("Borrowing", caption, table=format_borrowing_table(borrowing))
