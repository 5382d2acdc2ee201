"""The candidates for the spec's `data.computed`. Only those that the model reads are written."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from graphlib import TopologicalSorter

from stangen.dataset.view import ITEMS
from stangen.model import tree
from stangen.model.computed_columns import FIRST_RECORD, make_previous_ref, parse_previous_ref
from stangen.model.tree import ZERO, Expr, Ref, make_call


class ComputedColumns:
    def __init__(self, get_file_columns: Callable[[], list[str]]) -> None:
        self.exprs: dict[str, Expr] = {}
        self._get_file_columns = get_file_columns
        self._carried_columns: dict[tuple[Expr, Expr], Ref] = {}

    @cached_property
    def first_record_column(self) -> Ref:
        """A column for expressions outside `data.computed`, where first_record is undefined."""
        return self.add_column("IS_FIRST", FIRST_RECORD)

    def add_column(self, stem: str, expr: Expr | None) -> Ref:
        """Add a computed column with an unused name. None reserves the name."""
        used = {name.upper() for name in (*self._get_file_columns(), *ITEMS, *self.exprs)}
        stem = re.sub(r"\W+", "_", stem).strip("_")
        candidates = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(used) + 2))
        name = next(name for name in candidates if name.upper() not in used)
        self.exprs[name] = expr or ZERO
        return Ref("column", name)

    def hold_value(self, stem: str, value: Expr, condition: Expr) -> Ref:
        """Return a column that holds `value` of the latest record that meets `condition`."""
        if (value, condition) not in self._carried_columns:
            column = self._carried_columns[value, condition] = self.add_column(stem, None)
            previous = make_previous_ref(column.name)
            self.exprs[column.name] = make_call("if", condition, value, previous)
        return self._carried_columns[value, condition]

    def select_columns(self, names: Iterable[str]) -> dict[str, Expr]:
        """The computed columns among `names` and those that they read, in evaluation order."""
        pending, graph = list(names), {}
        while pending:
            if (name := pending.pop(0)) in self.exprs and name not in graph:
                refs = list(tree.iter_references(self.exprs[name]))
                graph[name] = [ref.name for ref in refs if ref.name in self.exprs]
                pending += [parse_previous_ref(ref) or ref.name for ref in refs]
        return {name: self.exprs[name] for name in TopologicalSorter(graph).static_order()}
