"""The spec's one namespace, and expressions resolved against it."""

import graphlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from stangen.errors import Location, SpecError
from stangen.model import tree
from stangen.model.dose_history import DoseHistory, parse_dose_history
from stangen.model.evaluate import FUNCTIONS, compute_expression
from stangen.model.model import Definition, RangeConstraint
from stangen.model.tree import TIME, Call, Expr, Label, Number, Ref, iter_references
from stangen.spec import limits
from stangen.spec.document import Node, suggest_name
from stangen.spec.expression import KEYWORDS, SyntaxNode, parse_expression

_RESERVED = ("t", "tad", "last_dose", "TIME", "DV", "AMT", *KEYWORDS)
_FUNCTION_HINTS = {
    "ln": "Write `log(x)`.",
    "pow": "Write `x^y`.",
    "expit": "Write `inv_logit(x)`.",
    "ifelse": "Write `a if condition else b`.",
}


@dataclass(frozen=True)
class ExpressionContext:
    """The kinds of reference that an expression may depend on at one key of the spec."""

    kinds: tuple[str, ...]
    hint: str
    is_inlined: bool = False  # definitions are inlined


_RECORD = ("constant", "column", "population", "effect")
MODEL = ExpressionContext(
    (*_RECORD, "state", "time", "history"), "Only `log_likelihood` and row selections can."
)
LIKELIHOOD = ExpressionContext((*MODEL.kinds, "DV"), "")
RECORD = ExpressionContext(_RECORD, "It can use parameters, constants and columns, such as TIME.")
COVARIATE = ExpressionContext(
    ("constant", "column", "history"), "Use columns and constants, or write a `factor`."
)
COLUMNS = ExpressionContext(
    ("constant", "column"), "It can use columns and constants.", is_inlined=True
)
ROWS = ExpressionContext(("constant", "column", "DV"), COLUMNS.hint, is_inlined=True)
POPULATION = ExpressionContext(
    ("constant", "population"), "It can use parameters and constants.", is_inlined=True
)
CONSTANT = ExpressionContext(("constant",), "It can use numbers and constants.", is_inlined=True)

_KIND_DESCRIPTIONS = {
    "column": "the column `{}`",
    "population": "the estimated parameter `{}`",
    "effect": "the random effect `eta_{}`",
    "state": "the compartment `{}`",
    "time": "`{}`",
    "DV": "`{}`",
    "history": "`{}`",
}


def sort_topologically(
    edges: Mapping[str, list[str]], locations: Mapping[str, Location]
) -> list[str]:
    """Sort the keys after their `edges`, otherwise keeping their order; reject a cycle."""
    graph = {name: [key for key in edges[name] if key in edges] for name in edges}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        cause = f"`{cycle[0]}` depends on itself: {' -> '.join(cycle)}"
        hint = "Break the cycle. A quantity that feeds back on itself is a compartment."
        raise SpecError(locations[cycle[0]], cause, hint) from None
    ordered: dict[str, None] = {}
    pending = list(graph)[::-1]
    while pending:
        if missing := [key for key in graph[pending[-1]] if key not in ordered]:
            pending += missing[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)


class SymbolTable:
    def __init__(self) -> None:
        self.bindings: dict[str, Expr | None] = {}  # None: the name has no value in the model
        self.categories: dict[str, str] = {}
        self.locations: dict[str, Location] = {}
        self.population: dict[str, Expr] = {}  # the bindings in priors and `derived`
        self.constants: dict[str, float] = {}
        self.definitions: dict[str, Definition] = {}
        self.typical_names: dict[str, str] = {}  # a definition -> its form without random effects
        self.ranges: dict[Expr, RangeConstraint] = {}
        self.positive_columns: set[str] = set()
        self.declared_columns: set[str] = set()
        self.class_name: str | None = None  # of the mixture
        self.class_indicators: dict[str, str] = {}  # a class's label -> its definition
        self.used_names: set[str] = set()
        self.reserved_names: set[str] = set()  # every word of the spec, which new names must avoid
        self._sizes: dict[str, tuple[int, int]] = {}

    def declare_name(self, name: str, category: str, node: Node, binding: Expr | None) -> None:
        if name in self.bindings:
            line = self.locations[name].line
            cause = f"`{name}` is already {self.categories[name]}, on line {line}"
            raise node.make_key_error(cause, "Rename one of them: all names share one namespace.")
        if name in _RESERVED:
            raise node.make_key_error(f"`{name}` is a reserved name", "Choose another name.")
        self.bindings[name], self.categories[name] = binding, category
        self.locations[name] = node.key_location

    def list_names(self, *categories: str) -> list[str]:
        return [name for name, category in self.categories.items() if category in categories]

    def create_unique_name(self, name: str, location: Location) -> str:
        """Return `name`, with a numeric suffix if the spec already uses it."""
        stem, count = name, 1
        while name in self.reserved_names or name in self.locations:
            count += 1
            name = f"{stem}_{count}"
        self.locations[name] = location
        return name

    def require_nonnegative(self, description: str, expr: Expr) -> None:
        if self.fold_constant(expr) is None:
            self.ranges.setdefault(expr, RangeConstraint(description, expr, 0.0, None))

    def get_typical_ref(self, name: str) -> Ref:
        if name not in self.typical_names:
            location = self.locations[name]
            self.typical_names[name] = self.create_unique_name(f"typical_{name}", location)
        return Ref("definition", self.typical_names[name])

    def sort_definitions(self) -> None:
        """Sort the definitions topologically, and check their sizes."""
        dependencies = {
            name: [ref.name for ref in iter_references(definition.expr) if ref.kind == "definition"]
            for name, definition in self.definitions.items()
        }
        order = sort_topologically(dependencies, self.locations)
        self.definitions = {name: self.definitions[name] for name in order}
        for name, definition in self.definitions.items():
            self._sizes[name] = self.check_size(definition.expr, self.locations[name])

    def check_size(self, expr: Expr, location: Location, parent_depth: int = 0) -> tuple[int, int]:
        """Return the term count and depth of `expr` with definitions inlined, within limits."""
        sizes = []
        if isinstance(expr, Ref) and expr.kind == "definition":
            sizes = [self._sizes.get(expr.name, (0, 0))]
        elif isinstance(expr, Call) and parent_depth < limits.MAX_EXPANDED_DEPTH:
            sizes = [self.check_size(child, location, parent_depth + 1) for child in expr.arguments]
        terms = 1 + sum(count for count, _ in sizes)
        depth = 1 + max((height for _, height in sizes), default=0)
        if terms > limits.MAX_EXPANDED_TERMS or parent_depth + depth > limits.MAX_EXPANDED_DEPTH:
            raise SpecError(
                location,
                f"with its equations inlined, this has over {limits.MAX_EXPANDED_TERMS:,} terms "
                f"or is over {limits.MAX_EXPANDED_DEPTH} operations deep",
                "Simplify the equations that it uses.",
            )
        return terms, depth

    def find_leaves(self, expr: Expr, population: bool = False) -> list[Ref]:
        """Return the references in `expr` with definitions inlined."""
        visited: dict[Ref, None] = {}
        pending = list(iter_references(expr))
        while pending:
            if (ref := pending.pop()) not in visited:
                visited[ref] = None
                if ref.kind == "definition" and (inner := self._expand_reference(ref, population)):
                    pending += iter_references(inner)
        return [ref for ref in visited if ref.kind != "definition"]

    def _expand_reference(self, ref: Ref, population: bool) -> Expr | None:
        if population:
            originals = (key for key, typical in self.typical_names.items() if typical == ref.name)
            name = next(originals, ref.name)
            if name in self.population:
                return self.population[name]
        return self.definitions[ref.name].expr if ref.name in self.definitions else None

    def inline_definitions(self, expr: Expr, population: bool = False) -> Expr:
        def expand_definition(part: Expr) -> Expr | None:
            if isinstance(part, Ref) and part.kind == "definition":
                inner = self._expand_reference(part, population)
                return inner and self.inline_definitions(inner, population)
            return None

        return tree.rewrite_tree(expr, expand_definition)

    def fold_constant(self, expr: Expr) -> float | None:
        """Return the value of `expr`, or None unless it has only numbers and constants."""
        if any(ref.kind != "constant" for ref in iter_references(expr)):
            return None
        return float(compute_expression(expr, lambda ref: self.constants[ref.name]))

    def evaluate_number(self, node: Node) -> float:
        value = self.fold_constant(self.lower_expression(node, CONSTANT))
        if value is None or not math.isfinite(value):
            raise node.make_error(f"`{node.value}` is not a finite number", "Check the arithmetic.")
        return value

    def lower_expression(
        self, node: Node, context: ExpressionContext, syntax: SyntaxNode | None = None
    ) -> Expr:
        expr = _Resolver(self, node, context).resolve_syntax(syntax or parse_expression(node))
        self.check_size(expr, node.get_location())
        return self.inline_definitions(expr, context is POPULATION) if context.is_inlined else expr

    def lower_optional(self, entry: Node, key: str, context: ExpressionContext) -> Expr | None:
        node = entry.get_child(key)
        return self.lower_expression(node, context) if node and node.value is not None else None

    def lower_positive(
        self, label: str, node: Node | None, context: ExpressionContext, allow_zero: bool = False
    ) -> Expr | None:
        """Lower `node` and check its sign: now if it is constant, or else at run time."""
        if node is None or node.value is None:
            return None
        value = self.fold_constant(expr := self.lower_expression(node, context))
        if value is not None and not (0 < value < math.inf or (allow_zero and value == 0)):
            hint = f"Make it a finite number, {'0 or more' if allow_zero else 'above 0'}."
            raise node.make_error(f"{label} is {value:g}", hint)
        self.require_nonnegative(label, expr)
        return expr


def validate_name(name: str, node: Node) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > limits.MAX_NAME_LENGTH:
        length = limits.MAX_NAME_LENGTH
        hint = f"Use up to {length} of A-Z, a-z, digits and _, starting with a letter."
        raise node.make_key_error(f"`{name}` cannot be a name", hint)


@dataclass(frozen=True)
class _Resolver:
    symbols: SymbolTable
    node: Node
    context: ExpressionContext

    def make_error(self, syntax: SyntaxNode, cause: str, hint: str) -> SpecError:
        return self.node.make_error(cause, hint, syntax.offset)

    def resolve_syntax(self, syntax: SyntaxNode) -> Expr:
        match syntax.kind, syntax.text:
            case "number", text:
                return Number(float(text))
            case "name", _:
                return self.check_dependencies(self.resolve_name(syntax), syntax)
            case "label", _:
                cause = "a quoted label can only be compared with a column"
                hint = 'Write a comparison such as `SEX == "F"`, or remove the quotes.'
                raise self.make_error(syntax, cause, hint)
            case "list", _:
                hint = "Group with parentheses."
                raise self.make_error(syntax, "a list is not allowed here", hint)
            case "call", "typical":
                return self.check_dependencies(self.resolve_typical(syntax), syntax)
            case "call", "tad" | "last_dose":
                return self.check_dependencies(self.resolve_dose_history(syntax), syntax)
            case "call", _:
                return self.resolve_call(syntax)
            case _, "==" | "!=" if any(operand.kind == "label" for operand in syntax.arguments):
                return self.resolve_label_comparison(syntax)
        arguments = tuple(map(self.resolve_syntax, syntax.arguments))
        return tree.negate(arguments[0]) if syntax.text == "neg" else Call(syntax.text, arguments)

    def resolve_name(self, syntax: SyntaxNode) -> Expr:
        symbols, name = self.symbols, syntax.text
        symbols.used_names.add(name)
        if name == "t":
            return TIME
        if self.context is POPULATION and name in symbols.population:
            return symbols.population[name]
        if name in symbols.bindings:
            if (binding := symbols.bindings[name]) is None:
                cause = f"`{name}` is {symbols.categories[name]}, which cannot be used here"
                hint = "Replace the name with its expression."
                if name == symbols.class_name:
                    hint = (
                        f'Compare it with a label: `{name} == "{min(symbols.class_indicators)}"`.'
                    )
                raise self.make_error(syntax, cause, hint)
            return binding
        if name == "pi" and name not in symbols.declared_columns:
            return Number(math.pi)
        if name.startswith(("eta_", "omega_")) or "column" not in self.context.kinds:
            hint = "Add it to `random_effects`." if "eta_" in name else self.context.hint
            hint = suggest_name(name, symbols.bindings, hint)
            raise self.make_error(syntax, f"unknown name `{name}`", hint)
        if name not in symbols.locations:
            symbols.locations[name] = self.node.get_location(syntax.offset)
        return Ref("column", name)

    def check_dependencies(self, expr: Expr, syntax: SyntaxNode) -> Expr:
        for ref in self.symbols.find_leaves(expr, self.context is POPULATION):
            kind: str = "DV" if ref == Ref("column", "DV") else ref.kind
            if parse_dose_history(ref)[1] not in (None, DoseHistory()):
                kind = "history"
            if kind not in self.context.kinds:
                via = "" if ref == expr else f", as it does through `{syntax.text}`"
                cause = f"this cannot depend on {_KIND_DESCRIPTIONS[kind].format(ref.name)}{via}"
                raise self.make_error(syntax, cause, self.context.hint)
        return expr

    def resolve_typical(self, syntax: SyntaxNode) -> Expr:
        categories = self.symbols.categories
        match syntax.arguments:
            case (SyntaxNode("name", name) as inner,) if categories.get(name) == "a parameter":
                binding = self.resolve_name(inner)
                is_individual = isinstance(binding, Ref) and binding.kind == "definition"
                return self.symbols.get_typical_ref(name) if is_individual else binding
        hint = "Write `typical(CL)`."
        raise self.make_error(syntax, "`typical` takes the name of a parameter", hint)

    def resolve_dose_history(self, syntax: SyntaxNode) -> Expr:
        match syntax.arguments:
            case (SyntaxNode("name", name),) if name in self.symbols.list_names("a compartment"):
                column = DoseHistory(name).get_column(syntax.text)
                self.symbols.locations.setdefault(column, self.node.get_location(syntax.offset))
                return Ref("column", column)
        hint = f"Write `{syntax.text}(depot)`, or `{syntax.text}` for doses to any compartment."
        raise self.make_error(syntax, f"`{syntax.text}` takes the name of a compartment", hint)

    def resolve_call(self, syntax: SyntaxNode) -> Expr:
        name, argument_count = syntax.text, len(syntax.arguments)
        if name not in FUNCTIONS:
            hint = _FUNCTION_HINTS.get(name.lower()) or suggest_name(name, [*FUNCTIONS, "typical"])
            if name in self.symbols.bindings:
                hint = f"To multiply, write `{name} * (...)`."
            raise self.make_error(syntax, f"unknown function `{name}`", hint)
        count = FUNCTIONS[name][0]
        is_variadic = name in ("min", "max") and 2 < argument_count <= limits.MAX_EXPRESSION_DEPTH
        if argument_count != count and not is_variadic:
            cause = f"`{name}` takes {count} argument{'s' * (count > 1)}, not {argument_count}"
            hint = f"Write `{name}({('x', 'a, b', 'c, c50, n')[count - 1]})`."
            raise self.make_error(syntax, cause, hint)
        arguments = tuple(map(self.resolve_syntax, syntax.arguments))
        if name == "mod":
            dividend, divisor = arguments
            quotient = tree.make_call("floor", tree.make_call("/", dividend, divisor))
            return tree.subtract(dividend, tree.multiply(divisor, quotient))
        expr = Call(name, arguments[:count])
        for argument in arguments[count:]:
            expr = Call(name, (expr, argument))
        return expr

    def resolve_label_comparison(self, syntax: SyntaxNode) -> Expr:
        other, label = sorted(syntax.arguments, key=lambda operand: operand.kind == "label")
        if other.kind == "name" and other.text == self.symbols.class_name:
            indicators = self.symbols.class_indicators
            if (text := label.text[1:-1]) not in indicators:
                cause = f"`{other.text}` has no class `{text}`"
                raise self.make_error(label, cause, suggest_name(text, indicators))
            flag = self.check_dependencies(Ref("definition", indicators[text]), other)
            return flag if syntax.text == "==" else tree.make_call("not", flag)
        column = self.resolve_syntax(other)
        if not (isinstance(column, Ref) and column.kind == "column"):
            return self.resolve_syntax(label)  # raises
        return Call(syntax.text, (column, Label(label.text[1:-1])))
