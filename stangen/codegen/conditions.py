"""Comparisons, Boolean operators and conditionals on vectors, as arithmetic on 0/1 flags.

Stan has no vector comparisons, and a loop over rows is slow in both runtimes. Both branches of a
conditional are therefore computed on every row. On rows that do not take a branch, each function
in it that can return NaN or infinity gets `SAFE_ARGUMENT`, so value and gradient stay finite.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stangen.codegen.stan_ir.expression import (
    ONE,
    StanExpression,
    build_call,
    build_literal,
    call_library,
)
from stangen.codegen.stan_ir.translation import (
    BOOLEAN_FUNCTIONS,
    COMPARISON_OPERATORS,
    translate_call,
)
from stangen.model.structure.signs import is_positive
from stangen.model.tree import ZERO, Call, Expr, Number, Ref

if TYPE_CHECKING:
    from stangen.codegen.scope import EmitScope

SAFE_ARGUMENT = build_literal(0.5)  # in the domain of every function of the spec language
_POSITIVE_ARGUMENTS = {"/": 1, "log": 0, "log10": 0, "sqrt": 0, "lgamma": 0, "^": 0}


@dataclass(frozen=True)
class BranchMask:
    """The rows on which an expression's value is used.

    Attributes:
        flag: 1 on those rows, else 0.
        parent: The mask of the enclosing branch.
        shared_references: What both branches read, and so needs only the mask `parent`.
    """

    flag: StanExpression
    parent: "BranchMask | None"
    shared_references: frozenset[Ref]


@dataclass(eq=False)
class ConditionEmitter:
    scope: "EmitScope"
    _values: dict[tuple[Expr, BranchMask | None], StanExpression] = field(default_factory=dict)
    _is_finite_by_name: dict[str, bool] = field(default_factory=dict)

    def emit_call(self, expr: Call, mask: BranchMask | None = None) -> StanExpression:
        """Emit a comparison, `and`, `or`, `not` or `if`."""
        if expr.function != "if":
            return self._emit_flag(expr, mask)
        condition, then, otherwise = expr.arguments
        flag, collect = self._emit_flag(condition, mask), self.scope.model.collect_dependencies
        shared = set(collect([then])) & set(collect([otherwise]))
        return _build_selection(
            flag,
            self._emit_masked(then, _narrow_mask(mask, flag, shared)),
            self._emit_masked(otherwise, _narrow_mask(mask, 1 - flag, shared)),
        )

    def _emit_flag(self, expr: Expr, mask: BranchMask | None) -> StanExpression:
        """Emit 1 where `expr` is not 0, else 0."""
        if isinstance(expr, Ref) and self._is_boolean(expr):
            return self._emit_masked(expr, mask)
        if not (isinstance(expr, Call) and expr.function in BOOLEAN_FUNCTIONS):
            expr = Call("!=", (expr, ZERO))
        if (precomputed := self.scope.emit_precomputed(expr)) is not None:
            return precomputed
        key = expr, None if self._is_finite(expr) else mask
        if key not in self._values:
            self._values[key] = self.scope.bind_temporary("is_true", self._build_flag(*key))
        return self._values[key]

    def _build_flag(self, expr: Call, mask: BranchMask | None) -> StanExpression:
        if expr.function in COMPARISON_OPERATORS:
            return self._build_comparison(expr, mask)
        first = self._emit_flag(expr.arguments[0], mask)
        if expr.function == "not":
            return 1 - first
        if expr.function == "and":
            return first * self._emit_flag(expr.arguments[1], _narrow_mask(mask, first))
        second = self._emit_flag(expr.arguments[1], _narrow_mask(mask, 1 - first))
        return first + (1 - first) * second

    def _build_comparison(self, expr: Call, mask: BranchMask | None) -> StanExpression:
        operator = expr.function
        left, right = (self._emit_masked(argument, mask) for argument in expr.arguments)
        if not (left.size or right.size):
            return translate_call(expr, [left, right])
        is_negated = operator in ("<=", ">=", "==")
        difference = right - left if operator in ("<", ">=") else left - right
        if operator in ("==", "!="):
            difference = build_call("abs", difference)
        if not self._is_finite(expr):
            # Clamps infinity. The inner call replaces NaN, so that only != holds for it.
            bounds = [("fmax", -1), ("fmin", 1)]
            for function, bound in reversed(bounds) if is_negated or operator == "!=" else bounds:
                difference = build_call(function, difference, bound)
        flag = call_library("is_positive", self.scope.bind_temporary("difference", difference))
        return 1 - flag if is_negated else flag

    def _emit_masked(self, expr: Expr, mask: BranchMask | None) -> StanExpression:
        """Emit a value that is exact where `mask` is 1, and finite elsewhere."""
        while mask and expr in mask.shared_references:
            mask = mask.parent
        if mask is None or self._is_finite(expr):
            return self.scope.emit_value(expr)
        if isinstance(expr, Ref):
            if (expr, mask) not in self._values:
                value = self._emit_masked(self.scope.model.definitions[expr.name].expr, mask)
                self._values[expr, mask] = self.scope.bind_temporary(f"{expr.name}_masked", value)
            return self._values[expr, mask]
        assert isinstance(expr, Call)
        if expr.function in (*BOOLEAN_FUNCTIONS, "if"):
            return self.emit_call(expr, mask)
        values = [self._emit_masked(argument, mask) for argument in expr.arguments]
        for index in self._find_unsafe_arguments(expr):
            value = _build_selection(mask.flag, values[index], SAFE_ARGUMENT)
            values[index] = self.scope.bind_temporary("safe_argument", value)
        return translate_call(expr, values)

    def _find_unsafe_arguments(self, expr: Call) -> list[int]:
        """Return the indices of the arguments that may be outside the function's domain."""
        model, arguments = self.scope.model, expr.arguments
        match expr.function:
            case "^" if arguments[1] == Number(2):
                return []
            case name if name in _POSITIVE_ARGUMENTS:
                index = _POSITIVE_ARGUMENTS[name]
                return [] if is_positive(model, arguments[index]) else [index]
            case "exp":
                # A multiple of a time or of a column can overflow; a random effect cannot.
                kinds = {ref.kind for ref in model.collect_dependencies(arguments)}
                return [] if kinds <= {"population", "constant", "definition", "effect"} else [0]
            case "logit":
                return [0]
            case "hill_curve":
                return [] if is_positive(model, arguments[1]) else [0, 1]
        return []

    def _is_finite(self, expr: Expr) -> bool:
        """Whether `expr` is provably finite on every row."""
        if isinstance(expr, Call):
            is_safe = not self._find_unsafe_arguments(expr)
            return is_safe and all(map(self._is_finite, expr.arguments))
        if not (isinstance(expr, Ref) and expr.kind == "definition"):
            return True
        if expr.name not in self._is_finite_by_name:
            definition = self.scope.model.definitions[expr.name]
            self._is_finite_by_name[expr.name] = self._is_finite(definition.expr)
        return self._is_finite_by_name[expr.name]

    def _is_boolean(self, expr: Expr) -> bool:
        if isinstance(expr, Ref) and expr.kind == "definition":
            return self._is_boolean(self.scope.model.definitions[expr.name].expr)
        return isinstance(expr, Call) and expr.function in BOOLEAN_FUNCTIONS


def _narrow_mask(
    mask: BranchMask | None, flag: StanExpression, shared_references: Collection[Ref] = ()
) -> BranchMask:
    return BranchMask((mask.flag if mask else ONE) * flag, mask, frozenset(shared_references))


def _build_selection(
    flag: StanExpression, then: StanExpression, otherwise: StanExpression
) -> StanExpression:
    return flag * then + (1 - flag) * otherwise
