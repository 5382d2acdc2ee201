"""Shortens conditions on columns, by enumerating the levels and ranges that they test."""

import itertools
import math
from functools import partial, reduce

import numpy as np

from stangen.arrays import AnyArray
from stangen.model.evaluate import compute_expression
from stangen.model.tree import ONE, ZERO, Call, Expr, Number, Ref, iter_references, make_call
from stangen.nonmem.equations import Equations, fold_call

_MAX_CASES = 20_000
_ORDER_OPERATORS = ("<", "<=", ">", ">=")


def join_conditions(operator: str, conditions: list[Expr]) -> Expr:
    identity: Expr = ONE if operator == "and" else ZERO
    return reduce(partial(fold_call, operator), [identity, *conditions])


def simplify_condition(equations: Equations, condition: Expr) -> Expr:
    """Return an equivalent condition, which is shorter if it compares only columns with numbers."""
    levels: dict[Expr, set[float]] = {}
    pending, visited = [condition], set()
    while pending:
        if id(part := equations.resolve_ref(pending.pop())) in visited:
            continue
        visited.add(id(part))
        match part:
            case Call("and" | "or" | "not", arguments):
                pending += arguments[::-1]
            case Call(operator, (Ref("column") as column, Number(level))) if operator in (
                "==",
                "!=",
                *_ORDER_OPERATORS,
            ):
                levels.setdefault(column, set()).add(level)
            case _:
                return condition
    case_count = math.prod(2 * len(values) + 1 for values in levels.values())
    if case_count > _MAX_CASES:
        return condition
    axes = {column: _list_test_values(sorted(values)) for column, values in levels.items()}
    grid = dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij"), strict=True))
    cache: dict[int, AnyArray] = {}  # by identity, as hashing a shared subtree visits it again

    def evaluate_node(expr: Expr) -> AnyArray:
        if not isinstance(expr := equations.resolve_ref(expr), Call):
            return compute_expression(expr, grid.__getitem__)
        if id(expr) not in cache:
            values = {Ref("column", str(i)): evaluate_node(x) for i, x in enumerate(expr.arguments)}
            cache[id(expr)] = compute_expression(
                Call(expr.function, (*values,)), values.__getitem__
            )
        return cache[id(expr)]

    simplified = _build_decision_tree(evaluate_node(condition), list(axes.items()))
    # n tests have at least 2 n - 1 nodes.
    return simplified if 2 * len([*iter_references(simplified)]) <= len(visited) + 1 else condition


def _list_test_values(levels: list[float]) -> list[float]:
    """Each level, with a value in each open interval before and after it."""
    margin = 1 + 2 * max(map(abs, levels))
    ends = [-margin, *levels, margin]
    return [x for low, high in itertools.pairwise(ends) for x in (low, (low + high) / 2)][1:]


def _build_decision_tree(truth_table: AnyArray, axes: list[tuple[Expr, list[float]]]) -> Expr:
    if truth_table.all() or not truth_table.any():
        return ONE if truth_table.all() else ZERO
    (column, test_values), *rest = axes
    subtrees = [_build_decision_tree(table, rest) for table in truth_table]
    levels = test_values[1::2]

    def compare_column(operator: str, value: float) -> Expr:
        return make_call(operator, column, Number(value)) if math.isfinite(value) else ONE

    # The open intervals between the levels, joined where their subtrees are the same
    ranges: list[tuple[float, float, Expr]] = []
    intervals = itertools.pairwise([-math.inf, *levels, math.inf])
    for (low, high), subtree in zip(intervals, subtrees[::2], strict=True):
        start = ranges.pop()[0] if ranges and ranges[-1][2] == subtree else low
        ranges.append((start, high, subtree))
    exceptions = {
        level: subtree
        for level, subtree in zip(levels, subtrees[1::2], strict=True)
        if [subtree] != [other for low, high, other in ranges if low < level < high]
    }
    cases: dict[Expr, list[Expr]] = {}
    for low, high, subtree in ranges:
        tests = [compare_column("!=", level) for level in exceptions if low < level < high]
        tests += [compare_column(">", low), compare_column("<", high)]
        cases.setdefault(subtree, []).append(join_conditions("and", tests))
    for level, subtree in exceptions.items():
        cases.setdefault(subtree, []).append(compare_column("==", level))
    if len(cases) == 2 and ONE in cases:  # a or (not a and b) is a or b
        return join_conditions("or", [*cases.pop(ONE), *cases])
    terms = [fold_call("and", join_conditions("or", tests), x) for x, tests in cases.items()]
    return join_conditions("or", terms)
