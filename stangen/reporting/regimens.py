"""The result of a regimen study, and its findings as text."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from stangen.analysis.draws import compute_quantiles
from stangen.analysis.regimens import tables
from stangen.analysis.regimens.study import RegimenStudy, ScenarioSummary
from stangen.errors import InputError
from stangen.reporting.formatting import Finding, format_interval, format_number, format_percent
from stangen.reporting.units import Units

if TYPE_CHECKING:
    import xarray as xr

EXTRAPOLATION_MARK = " †"
_MIN_GROUP_SIZE = 40  # two subjects beyond the 5th percentile
_LOW_ATTAINMENT = 0.5


@dataclass(frozen=True, eq=False)
class RegimenResults:
    """The result of `stangen.regimens`. It prints as its dose table.

    Attributes
    ----------
    exposure, attainment, doses
        The DataFrames that the CSV files of the same names hold.
    draws
        With `keep_draws`, each metric by regimen, draw and subject.
    """

    study: RegimenStudy
    summaries: list[ScenarioSummary]
    interval: float

    @cached_property
    def exposure(self) -> pd.DataFrame:
        return tables.tabulate_exposure(self.study, self.summaries, self.interval)

    @cached_property
    def attainment(self) -> pd.DataFrame:
        return tables.tabulate_attainment(self.study, self.summaries, self.interval)

    @cached_property
    def doses(self) -> pd.DataFrame:
        return tables.tabulate_doses(self.study, self.summaries, self.interval)

    @cached_property
    def draws(self) -> "xr.Dataset":
        if not self.summaries[0].subject_metrics:
            raise InputError("The draws were not kept. Pass keep_draws=True.")
        return tables.build_subject_draws(self.study, self.summaries)

    @cached_property
    def units(self) -> Units:
        return Units.from_fit(self.study.fit)

    @property
    def endpoint(self) -> str:
        return self.study.model.endpoints[0].name

    @cached_property
    def group_labels(self) -> dict[str, str]:
        """Each group's label for display, which is marked if any regimen extrapolates."""
        return {
            label: label.replace("<=", "≤").replace(">=", "≥")
            + EXTRAPOLATION_MARK * any(x.extrapolated[group] for x in self.summaries)
            for group, label in enumerate(self.study.group_labels)
        }

    def describe_rule(self) -> str:
        if required := self.study.content.attainment:
            subjects = f"{format_percent(required)} of subjects"
            return f"The lowest dose at which {subjects} attain the target, or else the closest."
        return "The dose at which most subjects attain the target, and the lowest if several tie."

    def format_doses(self) -> pd.DataFrame:
        doses = self.doses
        cells = {
            "Group": doses["group"].map(self.group_labels),
            "Regimen": doses["regimen"],
            "Dose": doses["candidate"],
            self.units.format_column("AMT").replace("AMT", "Mean amount", 1): doses["amount"].map(
                format_number
            ),
            "Attainment, %": format_percentages(doses),
            "P(best)": doses["probability_best"].map("{:.2f}".format),
        }
        table = pd.DataFrame(cells)
        return table.loc[:, (table != "").any()]

    def format_exposure(self, metric: str) -> pd.DataFrame:
        rows = self.exposure[self.exposure["metric"] == metric]
        table = rows.assign(
            text=[format_interval(*x) for x in rows[["median", "lower", "upper"]].to_numpy()]
        )
        table = table.pivot_table("text", ["regimen", "group"], "percentile", "first", sort=False)
        table = table.rename(columns=lambda x: "Median" if x == 50 else f"{x}th percentile")
        return (
            table.rename(self.group_labels, level=1)
            .rename_axis(index=["Regimen", "Group"], columns=None)
            .reset_index()
        )

    def list_findings(self) -> list[Finding]:
        return [*self._describe_fit(), *self._describe_groups(), *self._describe_doses()]

    def _describe_fit(self) -> Iterator[Finding]:
        fit, count = self.study.fit, self.study.draw_count
        if not fit.converged:
            yield Finding("bad", "The fit has not converged, so do not rely on these results.")
        if fit.metadata.prior_only:
            yield Finding("bad", "The draws are from the prior, and not from a fit to the data.")
        values = np.concatenate([summary.percentiles["AUC"][:, 0] for summary in self.summaries])
        if rejected_count := np.isnan(values).any(axis=0).sum():
            text = f"The model rejects some subject at {rejected_count} of {count} draws"
            yield Finding("bad", f"{text}. They are left out, which may bias the results.")
        if reference := self.study.reference:
            low, high = map(format_number, compute_quantiles(reference.bounds.T)[1])
            metric = self.units.format_metric(self.endpoint, reference.metric.text)
            yield Finding(
                "note" if reference.is_extrapolated else "good",
                f"The reference range of {metric} is {low} to {high}, {reference.description}.",
            )

    def _describe_groups(self) -> Iterator[Finding]:
        for group, label in enumerate(self.group_labels.values()):
            if outside := "; ".join(
                dict.fromkeys(filter(None, (x.extrapolated[group] for x in self.summaries)))
            ):
                yield Finding("note", f"{label} is outside the fitted data: {outside}.")
            if (count := np.sum(self.study.group_index == group)) < _MIN_GROUP_SIZE:
                text = f"{label} has only {count} subjects, which widens its intervals."
                yield Finding("note", f"{text} Raise population.size.")

    def _describe_doses(self) -> Iterator[Finding]:
        required = self.study.content.attainment or _LOW_ATTAINMENT
        short = self.doses[self.doses["median"] < required]
        for regimen, groups in short.groupby("regimen", sort=False)["group"]:
            labels = "; ".join(groups.map(self.group_labels))
            text = f"The best dose, of {regimen}, attains the target in under"
            yield Finding("note", f"{text} {format_percent(required)} of subjects in {labels}.")

    def __str__(self) -> str:
        table = self.format_doses() if len(self.doses) else self.format_exposure("AUC")
        title = (
            f"Target: {self.doses['target'].iloc[0]}. {self.describe_rule()}"
            if len(self.doses)
            else "AUC"
        )
        notes = [finding.text for finding in self.list_findings()]
        footer = f"Brackets hold {format_percent(self.interval)} credible intervals."
        return "\n".join([title, "", table.to_string(index=False), "", footer, *notes])


def format_percentages(table: pd.DataFrame) -> list[str]:
    values = 100 * table[["median", "lower", "upper"]].to_numpy(dtype=float)
    return ["{:.1f} ({:.1f}, {:.1f})".format(*row) for row in values]
