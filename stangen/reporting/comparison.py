"""A comparison of fits as text and Markdown."""

import re

import pandas as pd

from stangen.analysis.comparison.tables import ComparisonData
from stangen.reporting.borrowing import describe_tipping_points, format_tipping_table
from stangen.reporting.formatting import format_interval, format_percent


class Comparison(ComparisonData):
    """The result of `stangen.compare`."""

    def table(self) -> pd.DataFrame:
        """Return all results as text, with a column for each fit or table of external estimates."""
        columns = {}
        with_unit = {name: f"{name} ({unit})" for name, unit in self.units.items() if unit}
        for label in self.estimates.columns.unique(0):
            rows = self.estimates[label].itertuples()
            cells = {with_unit.get(name, name): format_interval(*row) for name, *row in rows}
            is_fit = label in self.sampling.index
            columns[label] = cells | (self._format_diagnostics(label) if is_fit else {})
        order = list(columns[self.sampling.index[0]])
        table = pd.DataFrame(columns, index=order)
        if len(self.borrowing):
            labels = table.columns.drop(self.borrowing.index).append(self.borrowing.index)
            table = pd.concat([format_tipping_table(self.borrowing), table])[labels]
        return table.fillna("")

    def _format_diagnostics(self, label: str) -> dict[str, str]:
        run = self.sampling.loc[label]
        cells = {
            "Converged": "yes" if run["converged"] else "NO",
            "Maximum R-hat": f"{run['rhat']:.3f}",
            "Minimum bulk ESS": f"{run['ess_bulk']:.0f}",
            "Minimum tail ESS": f"{run['ess_tail']:.0f}",
            "Sampling seconds": f"{run['seconds']:.1f}",
            "Bulk ESS per second": f"{run['ess_per_second']:.3g}",
            "Bulk ESS per 1,000 gradients": f"{run['ess_per_1000_gradients']:.3g}",
            "Divergences": f"{run['divergences']:.0f}",
        }
        for unit, ranking in self.loo.items():
            row = ranking.loc[label]
            deficit = f"{abs(row['difference']):.1f} ({row['difference_se']:.1f})"
            high_k = f"{row['high_k']:.0f} of {row['points']:.0f} (k > {row['k_limit']:.2f})"
            cells |= {
                f"LOO by {unit}: elpd (SE)": f"{row['elpd']:.1f} ({row['se']:.1f})",
                f"LOO by {unit}: behind the best (SE)": deficit if row["difference"] else "best",
                f"LOO by {unit}: effective parameters": f"{row['p_loo']:.1f}",
                f"LOO by {unit}: Pareto k above its limit": high_k,
            }
        return cells

    def notes(self) -> list[str]:
        """Return the conclusions and warnings that follow the table."""
        notes = [f"Estimates are means with {format_percent(self.interval)} intervals."]
        for unit, ranking in self.loo.items():
            if len(ranking) > 1:
                deficit = -ranking["difference"]
                is_worse = (deficit > 4) & (deficit > 2 * ranking["difference_se"])
                worse = ", ".join(ranking.index[is_worse])
                notes.append(
                    f"By {unit}, {deficit.idxmin()} predicts clearly better than {worse}."
                    if worse
                    else f"By {unit}, no fit predicts clearly better than another."
                )
            if unreliable := list(ranking.index[ranking["high_k"] > 0]):
                labels = ", ".join(unreliable) if len(unreliable) < len(ranking) else "each fit"
                notes.append(
                    f"Some {unit}s have a high Pareto k, so elpd may be too high for {labels}."
                )
        notes += describe_tipping_points(self.borrowing, self.estimates)
        if failed := list(self.sampling.index[~self.sampling["converged"]]):
            notes.append(f"Not converged, and therefore unreliable: {', '.join(failed)}.")
        return notes

    def to_markdown(self) -> str:
        def escape_markdown(text: object) -> str:
            return re.sub(r"([\\|*`<\[&])", r"\\\1", " ".join(str(text).split()))

        table = self.table()
        header = ["", *table.columns]
        rows = [header, ["---"] * len(header), *table.reset_index().to_numpy()]
        lines = [f"| {' | '.join(map(escape_markdown, row))} |" for row in rows]
        return "\n".join([*lines, "", *map(escape_markdown, self.notes()), ""])

    def __str__(self) -> str:
        return "\n".join([self.table().to_string(line_width=160), "", *self.notes()])
