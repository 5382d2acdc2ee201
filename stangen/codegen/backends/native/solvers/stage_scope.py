"""The scope of one stage of a fixed step, which leaves out of the batch loop whatever it can."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from stangen.codegen.scope import EmitScope
from stangen.codegen.stan_ir.expression import ZERO, StanExpression, build_call
from stangen.codegen.stan_ir.statements import (
    Assignment,
    MatrixDeclaration,
    NonNegativeCheck,
    StatementList,
)
from stangen.model.structure.linear import find_referenced_states, is_time_dependent
from stangen.model.text import format_expression
from stangen.model.tree import Call, Expr, Ref, iter_references

_OPERATOR_WORDS = {"+": "plus", "-": "minus", "*": "times", "/": "over"}


@dataclass(eq=False)
class HoistedTerms:
    """What the stages of one solver compute outside the batch loop.

    Attributes:
        forcing_scope: Evaluates forcing terms for all steps, at `point_count` equal distances.
        setup_block: Precedes the forcing terms and the batch loop.
        check_block: Follows the batch loop.
    """

    forcing_scope: EmitScope
    setup_block: StatementList
    point_count: int
    check_block: StatementList = field(default_factory=StatementList)
    forcing_matrices: dict[Expr, str] = field(default_factory=dict)

    def declare_matrix(self, name: str, value: StanExpression) -> str:
        """Store `value`, a vector by step that depends on `point`, for every point."""
        self.setup_block.add(MatrixDeclaration(name, "n_steps", self.point_count))
        column = StanExpression(f"{name}[ : , point]", "n_steps")
        self.forcing_scope.block.add(Assignment(column, value))
        return name


@dataclass(eq=False, kw_only=True)
class StageScope(EmitScope):
    """Emits one batch. A forcing term, which varies in time but reads no ODE state, is looked up.

    Attributes:
        forcing_index: The batch's steps, and the point within them.
        labels: The subtrees to declare as variables, with their names.
    """

    hoisted: HoistedTerms
    forcing_index: str
    labels: Mapping[Expr, str] = field(default_factory=dict)
    _terms: dict[Expr, StanExpression] = field(default_factory=dict)

    def require_non_negative(self, expr: Expr, message: str) -> None:
        if not self._reads_ode_state(expr):
            self.hoisted.forcing_scope.require_non_negative(expr, message)
            return
        # One check after the loop, as stanli builds a separate program for each branch.
        name = self.symbols.create_symbol("deficit", tag=expr)
        deficit = self.hoisted.setup_block.declare(name, ZERO)
        value = self.bind_temporary("sign_factor", self.emit_vector(expr))
        total = StanExpression(build_call("sum", build_call("abs", value) - value).text)
        self.block.add(Assignment(deficit, build_call("fmax", deficit, total)))
        self.hoisted.check_block.add(NonNegativeCheck(-deficit, message))

    def _reads_ode_state(self, expr: Expr) -> bool:
        ode_states = self.context.plan.structure.ode_states
        return any(state in ode_states for state in find_referenced_states(self.model, expr))

    def _emit_special_case(self, expr: Expr) -> StanExpression | None:
        if expr not in self._terms:
            if (value := self._emit_term(expr)) is None:
                return super()._emit_special_case(expr)
            self._terms[expr] = value
        return self._terms[expr]

    def _emit_term(self, expr: Expr) -> StanExpression | None:
        """Emit `expr` as a variable, if it is worth one."""
        if not (isinstance(expr, Call) or (isinstance(expr, Ref) and expr.kind != "time")):
            return None
        if self._reads_ode_state(expr):
            if isinstance(expr, Ref) and expr.kind == "definition":
                value = self.emit_value(self.model.definitions[expr.name].expr)
                return self.block.bind_name(self._create_stage_symbol(expr.name), value)
            if expr in self.labels:
                name = self.symbols.create_symbol(self.labels[expr], tag=expr)
                self.labels = {k: v for k, v in self.labels.items() if k != expr}
                return self.block.bind_name(name, self.emit_value(expr))
        elif is_time_dependent(self.model, expr):
            if isinstance(expr, Call) or expr.kind in ("definition", "state"):
                return self._emit_forcing_term(expr)
        elif self._is_coefficient(expr):
            return self._emit_coefficient(expr)
        return None

    def _is_coefficient(self, expr: Expr) -> bool:
        is_arithmetic = isinstance(expr, Call) and expr.function in _OPERATOR_WORDS
        return is_arithmetic and any(iter_references(expr)) and self.is_constant_in_segment(expr)

    def _create_stage_symbol(self, label: str, tag: Expr | None = None) -> str:
        return self.symbols.create_symbol(label, self.name, tag=("stage", tag))

    def _emit_coefficient(self, expr: Expr) -> StanExpression:
        assert self.segments
        label = re.sub(r"[-+*/]", lambda m: f" {_OPERATOR_WORDS[m[0]]} ", format_expression(expr))
        label = "_".join(re.findall(r"\w+", label))
        label = label if len(label) < 30 and label[0].isalpha() else "coefficient"
        name = self.symbols.create_symbol(label, tag=expr)
        if name not in self.segments._definitions:
            value = self.hoisted.setup_block.bind_name(name, self.segments.emit_value(expr))
            self.segments._definitions[name] = value
        return self.from_segment(self.segments._definitions[name])

    def _emit_forcing_term(self, expr: Expr) -> StanExpression:
        hoisted, label = self.hoisted, expr.name if isinstance(expr, Ref) else "forcing"
        if expr not in hoisted.forcing_matrices:
            matrix = self.symbols.create_symbol(label, "by_point", tag=expr)
            value = hoisted.forcing_scope.emit_vector(expr)
            hoisted.forcing_matrices[expr] = hoisted.declare_matrix(matrix, value)
        name = self._create_stage_symbol(label, expr)
        return self.read_forcing(name, hoisted.forcing_matrices[expr])

    def read_forcing(self, name: str, matrix: str) -> StanExpression:
        # A copy, as dividing a slice by a number gives C++ that does not compile under --O1.
        value = StanExpression(f"{matrix}[{self.forcing_index}]", "batch_size", is_autodiff=True)
        return self.block.declare(name, value)
