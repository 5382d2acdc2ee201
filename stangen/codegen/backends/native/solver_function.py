"""The Stan function `solve_amounts`, which holds what `predict` needs only for the solver."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stangen.codegen.functions import FunctionSignature
from stangen.codegen.stan_ir.statements import (
    Declaration,
    Heading,
    MatrixDeclaration,
    Statement,
    StatementList,
)
from stangen.codegen.stan_ir.symbols import find_free_symbols, make_symbol
from stangen.codegen.templates import render_statements
from stangen.schedule.stan_types import Matrix, Real, StanType, Vector


@dataclass(frozen=True)
class SolverFunction:
    body: str
    signature: FunctionSignature
    argument_comments: Mapping[str, str]


def split_solver_statements(
    block: StatementList, model_symbols: Iterable[str], model_code: str
) -> tuple[StatementList, StatementList]:
    """Split `block` into the model's statements and the declarations that only the solver reads.

    The model keeps `model_symbols`, whatever `model_code` reads, and all their dependencies.
    """
    required = {*model_symbols, *_find_references(model_code)}
    model: list[Statement] = []
    solver: list[Statement] = []
    destination = model
    for statement in reversed(block.statements):
        if not isinstance(statement, Heading):  # a heading goes with the statement after it
            is_movable = isinstance(statement, Declaration) and (
                make_symbol(statement.name) not in required
            )
            destination = solver if is_movable else model
            if not is_movable:
                required |= _find_references(render_statements(StatementList([statement])))
        destination.append(statement)
    return StatementList(model[::-1]), StatementList(solver[::-1])


def get_declared_types(block: StatementList) -> dict[str, StanType]:
    types: dict[str, StanType] = {}
    for statement in block.statements:
        match statement:
            case Declaration(name, value):
                types[make_symbol(name)] = Vector(value.size) if value.size else Real()
            case MatrixDeclaration(name, row_count, column_count):
                types[make_symbol(name)] = Matrix(row_count, column_count)
    return types


def _find_references(code: str) -> set[str]:
    """Return the symbols in `code`, with those that it spells as plain identifiers."""
    code = re.sub(r'"[^"\n]*"|//.*', " ", code)
    return find_free_symbols(code) | set(map(make_symbol, re.findall(r"[A-Za-z]\w*", code)))
