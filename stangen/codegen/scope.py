"""Emit expressions at one of three levels: population, segment, or points within segments.

Each value is computed at the coarsest level that determines it, and looked up from finer ones.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from stangen.arrays import Ints
from stangen.codegen.conditions import ConditionEmitter
from stangen.codegen.data_variables import CodegenContext, ShardData
from stangen.codegen.effects import get_effect_group
from stangen.codegen.stan_ir.expression import (
    ONE,
    ZERO,
    StanExpression,
    build_call,
    call_library,
)
from stangen.codegen.stan_ir.statements import (
    NonNegativeCheck,
    StatementList,
)
from stangen.codegen.stan_ir.symbols import sanitize_comment
from stangen.codegen.stan_ir.translation import (
    BOOLEAN_FUNCTIONS,
    NAMED_POWERS,
    translate_call,
    translate_expression,
)
from stangen.dataset.levels import build_effect_levels
from stangen.model.dose_history import DoseHistory, parse_dose_history
from stangen.model.evaluate import evaluate_expression
from stangen.model.structure.linear import is_time_dependent
from stangen.model.structure.signs import is_positive
from stangen.model.text import format_expression
from stangen.model.tree import Call, Expr, Number, Ref, iter_references
from stangen.schedule.segments import get_history_array_name
from stangen.schedule.stan_types import Index, Vector

_CONDITION_FUNCTIONS = (*BOOLEAN_FUNCTIONS, "if")
_DATA_FUNCTIONS = (*_CONDITION_FUNCTIONS, "min", "max")  # precomputed if they read only data
_OPERATOR_WORDS = {
    "==": "is",
    "!=": "is_not",
    "<": "below",
    "<=": "up_to",
    ">": "above",
    ">=": "from",
}
_HISTORY_COMMENTS = {
    "is_dosed": "1 after the first dose",
    "dose_time": "time of the latest dose",
    "last_dose": "amount of the latest dose",
}


def emit_population_expression(context: CodegenContext, expr: Expr) -> StanExpression:
    """Emit an expression of population parameters and constants, with its equations inlined."""

    def emit_reference(part: Expr) -> StanExpression | None:
        if not isinstance(part, Ref):
            return None
        if part.kind == "definition":
            return translate_expression(
                context.plan.model.definitions[part.name].expr, emit_reference
            )
        symbol = context.symbols.get_user_symbol(part.name)
        return StanExpression(symbol, is_autodiff=part.kind == "population")

    return translate_expression(expr, emit_reference)


def is_population_level(context: CodegenContext, expr: Expr) -> bool:
    kinds = {ref.kind for ref in context.plan.model.collect_dependencies([expr])}
    return kinds <= {"population", "constant", "definition"}


@dataclass(eq=False)
class EmitScope:
    """Emits expressions for each segment or, if `segments` is set, for points within segments.

    Attributes:
        select_rows: Returns the record index of each point, if the points have records.
        from_segment: Maps a value by segment to its value at these points.
        record_columns: Columns to read from the point's record even if they are known by segment.
        is_enclosed: Whether the statements have their own braces, and so their own names.
        is_in_step: Emits 0 where an adaptive solver evaluates beyond the end of its step, else 1.
    """

    context: CodegenContext
    name: str
    size: str | None  # None in an ODE's right-hand side, which is scalar
    block: StatementList = field(default_factory=StatementList)
    select_rows: Callable[[ShardData], Ints] | None = None
    segments: "EmitScope | None" = None
    from_segment: Callable[[StanExpression], StanExpression] = lambda value: value
    record_columns: Collection[str] = ()
    emit_time: Callable[[], StanExpression] | None = None
    emit_state: Callable[[str], StanExpression] = lambda name: ZERO
    is_enclosed: bool = False
    is_in_step: Callable[[], StanExpression] = lambda: ONE
    _definitions: dict[str, StanExpression] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.symbols, self.model = self.context.symbols, self.context.plan.model
        self._conditions = ConditionEmitter(self)

    def emit_value(self, expr: Expr) -> StanExpression:
        return translate_expression(expr, self._emit_special_case)

    def emit_vector(self, expr: Expr) -> StanExpression:
        assert self.size is not None
        return self.emit_value(expr).as_vector(self.size)

    def require_non_negative(self, expr: Expr, message: str) -> None:
        value = self.is_in_step() * self.emit_value(expr)
        self.block.add(
            NonNegativeCheck(
                self.bind_temporary(
                    f"{expr.name}_factor" if isinstance(expr, Ref) else "sign_factor", value
                ),
                message,
            )
        )

    def is_constant_in_segment(self, expr: Expr) -> bool:
        model = self.model
        columns = set(self.context.plan.segment_columns) - set(self.record_columns)
        return not is_time_dependent(model, expr) and all(
            (ref.kind != "column" or ref.name in columns)
            and (ref.kind != "effect" or get_effect_group(model, ref.name).per in (None, *columns))
            for ref in model.collect_dependencies([expr])
        )

    def _emit_special_case(self, expr: Expr) -> StanExpression | None:
        if isinstance(expr, Ref):
            return self._emit_reference(expr)
        if not isinstance(expr, Call):
            return None
        if (result := self.emit_precomputed(expr)) is not None:
            return result
        if expr.function == "^" and (result := self._emit_positive_power(*expr.arguments)):
            return result
        if self.size is None or is_population_level(self.context, expr):
            return None
        if expr.function == "hill_curve":
            return self._emit_hill_curve(expr)
        return self._conditions.emit_call(expr) if expr.function in _CONDITION_FUNCTIONS else None

    def emit_precomputed(self, expr: Call) -> StanExpression | None:
        """Emit `expr` if it is a condition on data alone, or a switch that is set by segment."""
        if expr.function in _DATA_FUNCTIONS and self._is_data_condition(expr):
            return self._emit_from_segments(expr) or self._declare_data_expression(expr)
        reads_midpoint = any(ref.kind == "midpoint" for ref in iter_references(expr))
        if reads_midpoint and self.segments and self.is_constant_in_segment(expr):
            name = self.symbols.create_symbol("switch", tag=expr)
            if name not in self.segments._definitions:
                value = self.segments.block.bind_name(name, self.segments.emit_value(expr))
                self.segments._definitions[name] = value
            return self.from_segment(self.segments._definitions[name])
        return None

    def _emit_from_segments(self, expr: Expr) -> StanExpression | None:
        if self.segments and self.is_constant_in_segment(expr):
            return self.from_segment(self.segments.emit_value(expr))
        return None

    def _emit_reference(self, ref: Ref) -> StanExpression:
        context = self.context
        if (result := self._emit_from_segments(ref)) is not None:
            return result
        match ref.kind:
            case "population" | "constant":
                return emit_population_expression(context, ref)
            case "definition":
                return self._emit_definition(ref.name)
            case "effect":
                return self._emit_effect(ref.name)
            case "state":
                return self.emit_state(ref.name)
            case "time" if self.emit_time:
                return self.emit_time()
            case "time":
                return self._declare_data_expression(Ref("column", "TIME"))
        quantity, history = parse_dose_history(ref)
        is_midpoint = ref.kind == "midpoint"
        if history is None:
            return (
                context["segment_midpoint"] if is_midpoint else self._declare_data_expression(ref)
            )
        if ref.kind == "dose_time":
            return self._declare_history(history, "dose_time")
        if quantity == "last_dose" and not self.segments and history in context.plan.dose_histories:
            return self._declare_history(history, "last_dose")
        if quantity == "tad" and (is_midpoint or (self.emit_time and not self.select_rows)):
            time = self.emit_time() if self.emit_time else context["segment_midpoint"]
            elapsed = time - self.from_segment(self._declare_history(history, "dose_time"))
            return self.from_segment(self._declare_history(history, "is_dosed")) * elapsed
        return self._declare_data_expression(ref)

    def _declare_history(self, history: DoseHistory, quantity: str) -> StanExpression:
        key = get_history_array_name(history, quantity)
        comment = _HISTORY_COMMENTS[quantity]
        comment += f" to {history.compartment}" if history.compartment else ""
        name, stan_type = self.symbols.create_symbol(key), Vector("n_segments")
        return self.context.declare_data(name, stan_type, comment, lambda s: s.layout.arrays[key])

    def _emit_definition(self, name: str) -> StanExpression:
        if name not in self._definitions:
            definition = self.model.definitions[name]
            parts = (name, "i") if definition.is_parameter else (name,)
            tag = "enclosed" if self.is_enclosed else self
            value = self.emit_value(definition.expr)
            symbol = self.symbols.create_symbol(*parts, tag=tag)
            self._definitions[name] = self.block.declare(symbol, value, definition.comment)
        return self._definitions[name]

    def _emit_effect(self, name: str) -> StanExpression:
        select_rows, group = self.select_rows, get_effect_group(self.model, name)
        assert select_rows is not None

        def compute_levels(shard: ShardData) -> Ints:
            return build_effect_levels(shard.records, group.per).index_of_row[select_rows(shard)]

        index_symbol = self.symbols.create_symbol(self.name, group.per or "subject", tag="level")
        stan_type = Index(str(self.size), upper=group.get_count_symbol(self.symbols))
        level = self.context.declare_data(index_symbol, stan_type, "", compute_levels)
        text = f"{group.get_eta_symbol(self.symbols)}[{level}, {group.names.index(name) + 1}]"
        tag = "enclosed" if self.is_enclosed else self.name
        symbol = self.symbols.create_symbol("eta", name, tag=tag)
        return self.block.declare(symbol, StanExpression(text, self.size, is_autodiff=True))

    def _is_data_condition(self, expr: Expr) -> bool:
        """Whether Python evaluates `expr`, as Stan has no vector comparisons and no strings."""
        refs = list(iter_references(expr))
        histories = self.context.plan.dose_histories
        follows_doses = any(Ref("column", h.get_column("last_dose")) in refs for h in histories)
        if not refs or any(ref.kind != "column" for ref in refs) or follows_doses:
            return False
        in_segment = {self.is_constant_in_segment(ref) for ref in refs}
        return in_segment == {True} or (self.select_rows is not None and in_segment == {False})

    def _declare_data_expression(self, expr: Expr) -> StanExpression:
        select_rows, model = self.select_rows, self.model
        assert select_rows is not None

        def compute_value(shard: ShardData) -> np.ndarray:
            columns, rows = shard.records.columns, select_rows(shard)
            values = {ref: columns[ref.name][rows] for ref in iter_references(expr)}
            return evaluate_expression(model, expr, values)

        text = format_expression(expr)
        label = re.sub(r"[=!<>]=|[<>]", lambda match: _OPERATOR_WORDS[match[0]], text)[:40]
        parts = (self.name, label) if self.segments else (label,)
        name = self.symbols.create_symbol(*parts, tag=expr)
        comment = "" if isinstance(expr, Ref) else sanitize_comment(text)
        return self.context.declare_data(name, Vector(str(self.size)), comment, compute_value)

    def _emit_positive_power(self, base: Expr, exponent: Expr) -> StanExpression | None:
        """Emit exp(exponent * log(base)), as pow disables Stan's vectorized autodiff."""

        def emit_power() -> StanExpression:
            power = self.emit_value(exponent)
            return build_call("exp", power * build_call("log", self.emit_value(base)))

        match base, exponent:
            case (
                Call("/", (Ref("column", column), Number() | Ref("constant", _))),
                Ref("population" | "constant", coefficient),
            ) if column in self.model.positive_columns and self.size:
                factor, comment = emit_power(), f"({format_expression(base)})^{coefficient}"
                name = self.symbols.create_symbol(coefficient, "factor", tag=(self, base))
                return self.block.declare(name, factor, comment)
        is_named_power = isinstance(exponent, Number) and exponent.value in NAMED_POWERS
        is_vector = self.size and not is_population_level(self.context, base)
        return (
            emit_power()
            if is_vector and not is_named_power and is_positive(self.model, base)
            else None
        )

    def _emit_hill_curve(self, expr: Call) -> StanExpression:
        level, half, exponent = (self.emit_value(argument) for argument in expr.arguments)
        assert self.size is not None
        if exponent.is_autodiff or exponent.size or exponent.literal_value is not None:
            return translate_call(expr, [level, half, exponent])
        level, half = (
            self.bind_temporary(name, argument.as_vector(self.size))
            for name, argument in (("level", level), ("half_level", half))
        )
        return call_library("hill_curve", level, half, exponent)

    def bind_temporary(self, name: str, value: StanExpression) -> StanExpression:
        return self.block.bind_name(self.symbols.create_symbol(name, tag=object()), value)
