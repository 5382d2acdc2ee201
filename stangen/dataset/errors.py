"""Collects a data set's validation errors into one DataError."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stangen.arrays import AnyArray, Ints
from stangen.dataset.records import Items
from stangen.errors import DataError

type Rows = Sequence[int] | AnyArray  # row indices, or a mask

MAX_ROWS_SHOWN = 10


@dataclass
class DataErrorCollector:
    source: str
    line_label: str
    line: Ints
    subject: AnyArray  # each row's ID as text
    messages: list[str] = field(default_factory=list)

    def add_error(self, rows: Rows, cause: str, values: AnyArray | None = None) -> None:
        """Record `cause` unless `rows` is empty. `values` has one cell to display per table row."""
        indices = np.unique(np.arange(len(self.line))[rows if len(rows) else slice(0)])
        if not indices.size:
            return
        lines = [cause]
        for row in indices[:MAX_ROWS_SHOWN]:
            subject = f", subject {self.subject[row]}" if self.subject[row] else ""
            value = "" if values is None else f": {str(values[row])[:60] or '(empty)'}"
            lines.append(f"  {self.line_label} {self.line[row]}{subject}{value}")
        if (hidden_count := indices.size - MAX_ROWS_SHOWN) > 0:
            last_line = self.line[indices[-1]]
            lines.append(f"  and {hidden_count:,} more, up to {self.line_label} {last_line}")
        if (message := "\n".join(lines)) not in self.messages:
            self.messages.append(message)

    def build_error(self) -> DataError:
        if len(self.messages) == 1:
            return DataError(f"{self.source}: {self.messages[0]}")
        heading = f"{self.source} has {len(self.messages)} problems:"
        return DataError("\n".join([heading, *self.messages]))

    def raise_if_any(self) -> None:
        if self.messages:
            raise self.build_error()


def make_data_error(records: Items, rows: Rows, cause: str) -> DataError:
    """Return an error that lists the line and subject of `rows`, which must not be empty."""
    subjects = np.array(records.subject_ids, dtype=object)[records.subject]
    errors = DataErrorCollector(records.source, records.line_label, records.line, subjects)
    errors.add_error(rows, cause)
    return errors.build_error()
