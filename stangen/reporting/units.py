"""Units for axis labels and tables. They are labels only, and are never converted."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from stangen.dataset.units import parse_time_unit
from stangen.fits.storage import Fit


@dataclass(frozen=True)
class Units:
    time: str
    endpoints: Mapping[str, str]
    columns: Mapping[str, str]  # by the model's name and by the file's, in lower case

    @classmethod
    def from_fit(cls, fit: Fit) -> Self:
        """Without a stated time unit, use the one of rates such as L/h, if they all agree."""
        content, rules = fit.spec.content, fit.model.data
        stated = content.data.units if content.data else {}
        columns = {
            key.casefold(): unit
            for name, unit in stated.items()
            for key in (name, rules.columns.get(name, name))
        }
        parts = (part for p in fit.model.parameters for part in re.split("[/*]", p.unit))
        implied = {*filter(None, map(parse_time_unit, parts))}
        time = (
            rules.time_unit or columns.get("time") or (implied.pop() if len(implied) == 1 else "")
        )
        return cls(time, {name: x.unit for name, x in content.observations.items()}, columns)

    def get_column_unit(self, name: str) -> str:
        return self.columns.get(name.casefold(), "")

    def format_column(self, name: str) -> str:
        return append_unit(name, self.get_column_unit(name))

    def format_time(self, axis: str) -> str:
        return append_unit("Time" if axis == "time" else "Time after dose", self.time)

    def format_endpoint(self, endpoint: str, text: str | None = None) -> str:
        return append_unit(text or endpoint, self.endpoints.get(endpoint, ""))

    def format_metric(self, endpoint: str, metric: str) -> str:
        unit = self.endpoints.get(endpoint, "")
        if metric == "AUC":
            return append_unit(metric, unit and self.time and f"{self.time}·{unit}")
        if re.fullmatch(r"Tmax|time_above\([^()]*\)", metric):
            return append_unit(metric, self.time)
        return append_unit(metric, unit * (metric in ("Cavg", "Cmax", "Ctrough")))


def append_unit(text: str, unit: str) -> str:
    return f"{text} ({unit})" if unit else text
