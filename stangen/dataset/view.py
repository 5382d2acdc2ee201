"""A view of a raw data set for one model: column look-up by spec name, and row conditions."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from difflib import get_close_matches

import numpy as np

from stangen.arrays import AnyArray, Floats, Mask
from stangen.dataset.cells import AMBIGUOUS_NUMBER, Column
from stangen.dataset.errors import DataErrorCollector
from stangen.dataset.records import Records
from stangen.dataset.table import RawDataset
from stangen.errors import DataError, InputError, SpecError
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Model
from stangen.model.tree import Call, Expr, Label, Ref, rewrite_tree

DOSE_ITEMS = ("AMT", "RATE", "II", "ADDL", "SS")
ITEMS = ("ID", "TIME", "DV", "EVID", "MDV", "CMT", *DOSE_ITEMS)


def get_compartment_numbers(model: Model) -> dict[str, int]:
    return {state.name: state.number for state in model.compartments if state.number is not None}


def parse_label_comparison(expr: Expr) -> tuple[str, str] | None:
    """The column and the label, if the expression compares the two."""
    match expr:
        case Call(_, (Ref("column", name), Label(text)) | (Label(text), Ref("column", name))):
            return name, text
    return None


def walk_subtrees(model: Model, exprs: Iterable[Expr]) -> Iterator[Expr]:
    """Yield every node of `exprs` and of their definitions. A label comparison is a leaf."""
    pending = list(exprs)
    refs = model.collect_dependencies(pending)
    pending += [model.definitions[ref.name].expr for ref in refs if ref.kind == "definition"]
    while pending:
        yield (expr := pending.pop())
        if isinstance(expr, Call) and not parse_label_comparison(expr):
            pending += expr.arguments


def find_compared_labels(model: Model, exprs: Iterable[Expr]) -> dict[str, set[str]]:
    """Return the labels that `exprs` compares each column with."""
    labels: dict[str, set[str]] = {}
    for name, text in filter(None, map(parse_label_comparison, walk_subtrees(model, exprs))):
        labels.setdefault(name, set()).add(text)
    return labels


def list_column_names(model: Model, exprs: Iterable[Expr]) -> list[str]:
    return [ref.name for ref in model.collect_dependencies(exprs) if ref.kind == "column"]


@dataclass(eq=False)
class DatasetView:
    model: Model
    table: RawDataset
    fitted: Records | None = None  # the fit's records, if `table` is new data for that fit
    is_stored: bool = False  # a fit's own data, which skip the ambiguity checks

    def __post_init__(self) -> None:
        table = self.table
        self.row_count = len(table.line)
        self.all_rows = np.ones(self.row_count, dtype=bool)
        self.resolved: dict[str, Floats] = {}  # values that replace a column's own cells
        self.filled: dict[str, Column] = {}
        self.notes: list[str] = []
        ids = self.get_column("ID")
        # A spreadsheet or a DataFrame turns the ID 7 into 7.0.
        self.ids = ids.map_cells(lambda cell: re.sub(r"^(\d+)\.0+$", r"\1", cell), object)
        self.ids[ids.missing] = ""
        self.errors = DataErrorCollector(table.source, table.line_label, table.line, self.ids)
        self.add_error = self.errors.add_error

    def replace_table(self, table: RawDataset) -> "DatasetView":
        """Return a view of `table` that shares this view's notes and error messages."""
        view = replace(self, table=table)
        view.notes, view.errors.messages = self.notes, self.errors.messages
        return view

    def get_header(self, name: str) -> str:
        return self.model.data.columns.get(name, name)

    def find_column(self, name: str) -> Column | None:
        return self.table.find_column(self.get_header(name))

    def has_column(self, name: str) -> bool:
        return name in self.model.data.computed or self.find_column(name) is not None

    def get_column(self, name: str) -> Column:
        """A column that the table lacks reads as all missing."""
        if name in self.filled:
            return self.filled[name]
        return self.find_column(name) or Column(name, [""], np.zeros(self.row_count, int))

    def require_columns(self, names: Iterable[str]) -> None:
        """Raise an InputError if a column in `names` is absent and has no default."""
        required = [name for name in dict.fromkeys(names) if name not in self.resolved]
        if absent := [name for name in required if not self.has_column(name)]:
            raise self.make_missing_column_error(absent)

    def make_missing_column_error(self, names: list[str]) -> InputError:
        model, source, name = self.model, self.table.source, names[0]
        headers, candidates = self.table.headers, list(self.table.headers)
        cause = f"{source} has no column {self.get_header(name)}"
        if name in model.locations and name not in (*ITEMS, *model.data.columns):
            cause = f"{name} is neither defined in the spec nor a column of {source}"
            candidates += [*model.constants, *model.definitions]
            candidates += [candidate.name for candidate in model.parameters + model.compartments]
        spellings = {candidate.casefold(): candidate for candidate in candidates}
        matches = get_close_matches(self.get_header(name).casefold(), spellings, n=1, cutoff=0.5)
        hint = f"Did you mean {spellings[matches[0]]}? " if matches else ""
        hint += f"The columns are {', '.join(headers)}; "
        hint += f"data: {{columns: {{{name}: ...}}}} names the one to use."
        if names[1:]:
            hint += f" Also not found: {', '.join(map(self.get_header, names[1:]))}."
        if name in model.locations:
            return SpecError(model.locations[name], cause, hint)
        return DataError(f"{cause}.\n{hint}")

    def get_values(self, name: str) -> Floats:
        return self.resolved[name] if name in self.resolved else self.get_column(name).numbers

    def read_numbers(self, name: str, rows: Mask) -> Floats:
        """Return the values of column `name`, and report its non-numeric cells in `rows`."""
        values = self.get_values(name)
        if not (np.isnan(values) & rows).any():
            return values
        column = self.get_column(name)
        if (invalid := column.non_numeric & np.isnan(values) & rows).any():
            ambiguous = column.map_cells(lambda cell: bool(AMBIGUOUS_NUMBER.fullmatch(cell)))
            self.add_error(invalid & ~ambiguous, f"{column.header} is not a number.", column.text)
            self.add_error(
                invalid & ambiguous,
                f"{column.header} could be a decimal or thousands. Save it without thousands "
                "marks, with commas between cells and points in decimals.",
                column.text,
            )
        return values

    def is_data(self, expr: Expr) -> bool:
        data_kinds = ("column", "constant", "definition")
        return all(ref.kind in data_kinds for ref in self.model.collect_dependencies([expr]))

    def evaluate_expr(self, expr: Expr, missing: float = np.nan) -> Floats:
        """An expression of columns and constants, on every row. An empty DV is always NaN."""
        values: dict[Ref, AnyArray] = {}

        def resolve_node(node: Expr) -> Expr | None:
            if isinstance(node, Call) and (comparison := parse_label_comparison(node)):
                placeholder = Ref("column", f"test {len(values)}")
                equal = self.get_column(comparison[0]).text == comparison[1]
                values[placeholder] = (equal == (node.function == "==")).astype(float)
                return placeholder
            if isinstance(node, Ref) and node.kind == "definition":
                return rewrite_tree(self.model.definitions[node.name].expr, resolve_node)
            if isinstance(node, Ref) and node.kind == "column":
                cells = self.get_values(node.name)
                values[node] = np.where(np.isnan(cells) & (node.name != "DV"), missing, cells)
            return None

        resolved = rewrite_tree(expr, resolve_node)
        with np.errstate(all="ignore"):
            result = evaluate_expression(self.model, resolved, values)
        return np.broadcast_to(result, self.row_count).astype(float)

    def evaluate_condition(self, condition: Expr, rows: Mask, role: str) -> Mask:
        """Return where `condition` is true. Report a missing operand if 0 would make it true."""
        true, false = self._evaluate_three_valued(condition)
        if (undecided := rows & ~true & ~false).any():
            true_at_zero = self.evaluate_expr(condition, missing=0) != 0
            for name in self._list_numeric_columns(condition):
                self.read_numbers(name, undecided)
                if name != "DV":  # every dose record lacks one
                    cause = f"{self.get_header(name)} is missing, so {role} cannot be decided."
                    self.add_error(undecided & true_at_zero & self.get_column(name).missing, cause)
        return true

    def _list_numeric_columns(self, expr: Expr) -> list[str]:
        nodes = walk_subtrees(self.model, [expr])
        return [node.name for node in nodes if isinstance(node, Ref) and node.kind == "column"]

    def _evaluate_three_valued(self, condition: Expr) -> tuple[Mask, Mask]:
        """Return the (true, false) masks in Kleene logic, in which a NaN operand is unknown."""
        match condition:
            case Ref("definition", name):
                return self._evaluate_three_valued(self.model.definitions[name].expr)
            case Call("not", (inner,)):
                true, false = self._evaluate_three_valued(inner)
                return false, true
            case Call("and" | "or", (left, right)):
                true, false = self._evaluate_three_valued(left)
                right_true, right_false = self._evaluate_three_valued(right)
                if condition.function == "and":
                    return true & right_true, false | right_false
                return true | right_true, false & right_false
        known = self.all_rows
        for name in self._list_numeric_columns(condition):
            known = known & ~np.isnan(self.get_values(name))
        true = self.evaluate_expr(condition) != 0
        return known & true, known & ~true
