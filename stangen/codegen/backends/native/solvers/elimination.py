"""Sparse Gaussian elimination, written out so that each matrix entry is one vector."""

from collections.abc import Mapping
from dataclasses import dataclass

from stangen.codegen.stan_ir.expression import ZERO, StanExpression, build_call, build_sum
from stangen.codegen.stan_ir.statements import Assignment, StatementList
from stangen.codegen.stan_ir.symbols import StanSymbolTable

type Entries = dict[tuple[str, str], StanExpression]  # by row and column


@dataclass(frozen=True)
class SparseFactors:
    """The LU factors of diagonal - coupling. The entries of `lower` and `upper` are negated."""

    inverse_pivots: dict[str, StanExpression]  # in the order of elimination
    lower: Entries
    upper: Entries

    def solve_in_place(self, block: StatementList, values: Mapping[str, StanExpression]) -> None:
        """Replace the right-hand sides in the variables `values` by the solution."""

        def sum_row(entries: Entries, state: str) -> StanExpression:
            terms = (e * values[column] for (row, column), e in entries.items() if row == state)
            return build_sum([values[state], *terms])

        for state in self.inverse_pivots:
            if (total := sum_row(self.lower, state)) != values[state]:
                block.add(Assignment(values[state], total))
        for state, inverse_pivot in reversed(self.inverse_pivots.items()):
            block.add(Assignment(values[state], sum_row(self.upper, state) * inverse_pivot))


def factorize_matrix(
    block: StatementList,
    symbols: StanSymbolTable,
    diagonal: Mapping[str, StanExpression],
    coupling: Entries,
) -> SparseFactors:
    """Declare the factors of diagonal - coupling.

    Pivots are on the diagonal, which dominates in a compartmental system. Markowitz's rule orders
    them, so a tissue is eliminated before the blood that it exchanges with, and nothing fills in.
    """
    remaining, states, factors = dict(coupling), list(diagonal), SparseFactors({}, {}, {})

    def list_neighbors(pivot: str) -> tuple[list[str], list[str]]:
        others = [state for state in states if state != pivot]
        rows = [state for state in others if (state, pivot) in remaining]
        return rows, [state for state in others if (pivot, state) in remaining]

    def count_updates(pivot: str) -> int:
        rows, columns = list_neighbors(pivot)
        return len(rows) * len(columns)

    def declare(value: StanExpression, *parts: str) -> StanExpression:
        return block.bind_name(symbols.create_symbol(*parts, tag=id(block)), value)

    while states:
        pivot = min(states, key=count_updates)
        rows, columns = list_neighbors(pivot)
        states.remove(pivot)
        value = build_call("inv", diagonal[pivot] - remaining.get((pivot, pivot), ZERO))
        factors.inverse_pivots[pivot] = inverse_pivot = declare(value, pivot, "inverse_pivot")
        for column in columns:
            factors.upper[pivot, column] = declare(remaining[pivot, column], "upper", pivot, column)
        for row in rows:
            lower = declare(remaining[row, pivot] * inverse_pivot, "lower", row, pivot)
            factors.lower[row, pivot] = lower
            for column in columns:
                update = lower * factors.upper[pivot, column]
                remaining[row, column] = remaining.get((row, column), ZERO) + update
    return factors
