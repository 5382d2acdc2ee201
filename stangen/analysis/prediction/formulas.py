"""Users' expressions of data columns and predicted quantities, in the spec's language."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from stangen.analysis.prediction.metrics import METRICS
from stangen.arrays import AnyArray, Floats, Mask
from stangen.dataset.errors import DataErrorCollector
from stangen.dataset.labels import format_levels, normalize_label
from stangen.dataset.table import RawDataset
from stangen.dataset.view import parse_label_comparison
from stangen.errors import DataError
from stangen.model.evaluate import FUNCTIONS, compute_expression
from stangen.model.text import format_expression
from stangen.model.tree import ONE, Call, Expr, Label, Number, Ref, iter_references, rewrite_tree
from stangen.spec.document import Node, suggest_name
from stangen.spec.expression import COMPARISONS, SyntaxNode, parse_expression

log = logging.getLogger(__name__)

TIME_ABOVE = "time_above"
EXPOSURE_QUANTITIES = (*METRICS, TIME_ABOVE, "interval")


@dataclass(frozen=True)
class Namespace:
    """The names that a formula may use."""

    quantities: Sequence[str]  # with TIME_ABOVE if that function is available
    headers: Sequence[str]
    find_header: Callable[[str], str | None]
    constants: Mapping[str, float]

    def suggest_names(self, name: str) -> str:
        columns = f"numbers or the data's columns: {', '.join(self.headers)}."
        start = f"Compare {', '.join(self.quantities)} with" if self.quantities else "Use"
        return suggest_name(name, [*self.quantities, *self.headers], f"{start} {columns}")


@dataclass(frozen=True)
class Formula:
    node: Node
    expr: Expr  # a predicted quantity is a Ref of the kind "definition"
    thresholds: Mapping[str, "Formula"]  # the argument of each time_above(x), by that text

    @classmethod
    def from_node(cls, node: Node, names: Namespace) -> Self:
        thresholds: dict[str, Formula] = {}

        def lower_syntax(syntax: SyntaxNode) -> Expr:
            name, arguments = syntax.text, tuple(map(lower_syntax, syntax.arguments))
            is_labelled = any(isinstance(argument, Label) for argument in arguments)
            if is_labelled and not (
                name in ("==", "!=") and parse_label_comparison(Call(name, arguments))
            ):
                cause = "a label can only be compared with a column"
                raise node.make_error(cause, 'Write it as in `SEX == "F"`.', syntax.offset)
            match syntax.kind:
                case "number":
                    return Number(float(name))
                case "label":
                    return Label(name[1:-1])
                case "name" if name in names.quantities and name != TIME_ABOVE:
                    return Ref("definition", name)
                case "name" if header := names.find_header(name):
                    return Ref("column", header)
                case "name" if name in names.constants:
                    return Number(names.constants[name])
                case "operator":
                    return Call(name, arguments)
                case "call" if name in FUNCTIONS and FUNCTIONS[name][0] == len(arguments):
                    return Call(name, arguments)
                case "call" if name == TIME_ABOVE and name in names.quantities:
                    level = cls(node, arguments[0], {}) if len(arguments) == 1 else None
                    if level is None or level.quantities:
                        hint = f"Write `{name}(2)` or `{name}(4 * MIC)`."
                        cause = f"{name} takes one threshold, of numbers and columns"
                        raise node.make_error(cause, hint, syntax.offset)
                    thresholds[metric := f"{name}({format_expression(level.expr)})"] = level
                    return Ref("definition", metric)
            cause = f"`{name}` has no meaning here"
            raise node.make_error(cause, names.suggest_names(name), syntax.offset)

        expr = lower_syntax(parse_expression(node))
        if isinstance(expr, Label):
            raise node.make_error("expected a number, but found a label", "Remove the quotes.")
        return cls(node, expr, thresholds)

    @classmethod
    def from_target(cls, node: Node, names: Namespace) -> Self:
        """Parse a condition on predicted quantities, such as `Ctrough > 10`."""
        target = cls.from_node(node, names)
        if not target.is_condition or not target.quantities:
            cause = "a target is a comparison of a predicted quantity"
            raise node.make_error(cause, names.suggest_names(""))
        return target

    @property
    def text(self) -> str:
        return " ".join(str(self.node.value).split())

    @property
    def is_condition(self) -> bool:
        operators = (*COMPARISONS, "and", "or", "not")
        return isinstance(self.expr, Call) and self.expr.function in operators

    @property
    def quantities(self) -> list[str]:
        return [ref.name for ref in iter_references(self.expr) if ref.kind == "definition"]

    @property
    def headers(self) -> list[str]:
        own = [ref.name for ref in iter_references(self.expr) if ref.kind == "column"]
        return own + [header for level in self.thresholds.values() for header in level.headers]

    def evaluate(self, table: RawDataset, samples: Mapping[str, Floats] | None = None) -> Floats:
        """Return a value for each row of `table`, or [draws, rows] given `samples` of that shape.

        The result is NaN where a quantity that it reads is NaN.
        """
        values = {Ref("definition", name): (samples or {})[name] for name in self.quantities}
        is_undefined = np.isnan(sum(values.values()))

        def replace_label_comparison(expr: Expr) -> Expr | None:
            if not isinstance(expr, Call) or not (comparison := parse_label_comparison(expr)):
                return None
            flag = Ref("constant", str(len(values)))
            values[flag] = 1.0 * self._match_label(table, *comparison)
            return Call(expr.function, (flag, ONE))

        def get_value(ref: Ref) -> Floats:
            return values[ref] if ref in values else read_numbers(table, ref.name, f"`{self.text}`")

        result = compute_expression(rewrite_tree(self.expr, replace_label_comparison), get_value)
        return np.where(is_undefined, np.nan, result + np.zeros(len(table.line)))

    def _match_label(self, table: RawDataset, header: str, label: str) -> Mask:
        column = table.columns[table.headers.index(header)]
        is_equal = np.asarray(column.text == label)
        if (is_missing := column.missing & ~is_equal).any():
            raise make_row_error(table, is_missing, f"`{self.text}` needs a value in {header}.")
        key = normalize_label(label)
        if (is_variant := column.map_cells(lambda x: normalize_label(x) == key) & ~is_equal).any():
            cause = f'{header} differs only in spelling from "{label}" in `{self.text}`.'
            raise make_row_error(table, is_variant, cause, column.text)
        if not is_equal.any():
            levels = format_levels(sorted(set(column.text)))
            log.warning('%s is never "%s" in `%s`. It holds %s.', header, label, self.text, levels)
        return is_equal


def read_numbers(table: RawDataset, header: str, reader: str) -> Floats:
    """Return a column that `reader`, as named in the error message, needs in every row."""
    column = table.columns[table.headers.index(header)]
    if (is_missing := np.isnan(column.numbers)).any():
        raise make_row_error(
            table, is_missing, f"{reader} needs a number in {header}.", column.text
        )
    return column.numbers


def make_row_error(
    table: RawDataset, rows: Mask, cause: str, values: AnyArray | None = None
) -> DataError:
    """Return an error that lists the lines of `rows`, each once."""
    indices = np.flatnonzero(rows)
    errors = DataErrorCollector(table.source, table.line_label, table.line, np.full(len(rows), ""))
    errors.add_error(indices[np.unique(table.line[indices], return_index=True)[1]], cause, values)
    return errors.build_error()
