"""Straight-line Stan code, as data for templates/statements.j2 to render."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

from stangen.codegen.stan_ir.expression import StanExpression


class Statement:
    macro: ClassVar[str]  # the macro in templates/statements.j2 that renders it


@dataclass(frozen=True)
class Declaration(Statement):
    macro = "declaration"
    name: str
    value: StanExpression
    comment: str = ""


@dataclass(frozen=True)
class MatrixDeclaration(Statement):
    macro = "matrix_declaration"
    name: str
    row_count: str
    column_count: int


@dataclass(frozen=True)
class RowLoop(Statement):
    """Declares a vector that Stan must compute in a loop; `value` is its element n."""

    macro = "row_loop"
    name: str
    size: str
    value: StanExpression


@dataclass(frozen=True)
class Assignment(Statement):
    macro = "assignment"
    target: StanExpression
    value: StanExpression
    operator: str = "="


@dataclass(frozen=True)
class PassResult(Statement):
    """Assigns `value` if there is one pass, and otherwise adds it with the pass's weight."""

    macro = "pass_result"
    target: StanExpression
    value: StanExpression


@dataclass(frozen=True)
class NonNegativeCheck(Statement):
    macro = "non_negative_check"
    value: StanExpression
    message: str


@dataclass(frozen=True)
class Heading(Statement):
    macro = "heading"
    text: str


@dataclass
class StatementList:
    statements: list[Statement] = field(default_factory=list)
    _declared_values: dict[str, StanExpression] = field(default_factory=dict)
    _pending_heading: str = ""

    def set_heading(self, text: str) -> None:
        """Set the comment above the next statement. It is dropped if no statement follows."""
        self._pending_heading = text

    def add(self, statement: Statement) -> None:
        if self._pending_heading:
            self.statements.append(Heading(self._pending_heading))
            self._pending_heading = ""
        if isinstance(statement, Assignment) and statement.target.size:
            # A factor of 0 folds a vector expression to a scalar.
            statement = replace(statement, value=statement.value.as_vector(statement.target.size))
        self.statements.append(statement)

    def declare(self, name: str, value: StanExpression, comment: str = "") -> StanExpression:
        if name not in self._declared_values:
            self.add(Declaration(name, value, comment))
            self._declared_values[name] = value
        # Two different values under one name would give a wrong program.
        assert self._declared_values[name].text == value.text, (self._declared_values[name], value)
        return StanExpression(name, value.size, is_autodiff=True)

    def bind_name(self, name: str, value: StanExpression, comment: str = "") -> StanExpression:
        """Declare `value` as `name`, unless it is a literal or a variable."""
        is_atomic = value.literal_value is not None or not any(c in value.text for c in " ([-")
        return value if is_atomic else self.declare(name, value, comment)
