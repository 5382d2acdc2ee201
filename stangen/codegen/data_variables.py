"""The data variables that a program may read: their types, comments and values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stangen.arrays import Ints
from stangen.codegen.stan_ir.expression import StanExpression
from stangen.codegen.stan_ir.symbols import (
    StanSymbolTable,
    find_free_symbols,
    make_symbol,
    parse_size,
)
from stangen.dataset.records import Records
from stangen.schedule.layout import EventArrays
from stangen.schedule.layout_variables import LAYOUT_COUNTS, list_layout_arrays
from stangen.schedule.plan import Plan
from stangen.schedule.stan_types import COUNT, Int, StanType


@dataclass(frozen=True, eq=False)
class ShardData:
    """The records and event arrays of one shard of subjects."""

    records: Records
    layout: EventArrays
    rows: Ints  # indices of the records to predict, sorted by endpoint


class StanDataVariable[Source]:
    """A variable of the data block, and the function that computes its value from a `Source`."""

    def __init__(
        self, name: str, stan_type: StanType, comment: str, compute: Callable[[Source], Any]
    ) -> None:
        self.symbol, self.comment, self._compute = make_symbol(name), comment, compute
        self.type = stan_type.with_shape(*map(parse_size, stan_type.shape))
        self.size = self.type.shape[0] if self.type.shape else None
        # The count variable in its size; a count variable is its own.
        self.count_symbol = min(find_free_symbols(self.size or self.symbol), default="")
        self.bound_symbols = find_free_symbols(parse_size(str(self.type.upper or "")))
        # Indices and flags; a bound on a time could reject a rounding error.
        self.has_bounds = isinstance(stan_type, Int) or stan_type.upper is not None

    def compute_value(self, source: Source) -> Any:
        value = self._compute(source)
        return value + self.type.origin if self.type.origin else value


type ShardVariable = StanDataVariable[ShardData]


class CodegenContext:
    """The state that all emitters of one program share.

    `context[name]` is the expression for a declared data variable. Only the variables that the
    rendered code references reach the data block.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.symbols = plan, StanSymbolTable()
        self.data_variables: dict[str, ShardVariable] = {}
        for name, (array_name, comment) in LAYOUT_COUNTS.items():
            self.declare_array_count(name, array_name, comment)
        comment = "batch k is every subject's step k"
        self.declare_data(
            "n_batches", COUNT, comment, lambda s: len(s.layout.arrays["batch_start"]) - 1
        )
        comment = "doses, ADDL doses included"
        self.declare_data("n_doses", COUNT, comment, lambda shard: len(shard.layout.doses))
        if plan.has_estimated_lag:
            self.data_variables[
                make_symbol("n_doses")
            ].comment += ", repeated where they may enter under other parameters"
        comment = "1, or 8 where rates tie"
        self.declare_data("n_passes", Int(lower=1, upper=8), comment, lambda s: s.layout.pass_count)
        comment = "diagonal k holds item k of every group that sum_by_group adds up"
        self.declare_data(
            "n_diagonals", COUNT, comment, lambda s: len(s.layout.arrays["diagonal_start"]) - 1
        )
        for size, arrays in list_layout_arrays(plan).items():
            for name, (stan_type, comment) in arrays.items():
                self.declare_layout_array(name, stan_type.with_shape(size), comment)

    def __getitem__(self, name: str) -> StanExpression:
        variable = self.data_variables[make_symbol(name)]
        return StanExpression(variable.symbol, variable.size, is_int=isinstance(variable.type, Int))

    def list_data_variables(self) -> list[ShardVariable]:
        """Return the variables in declaration order, but with each array after its count."""
        variables, order = self.data_variables.values(), list(self.data_variables)
        return sorted(variables, key=lambda v: (order.index(v.count_symbol), v.size is not None))

    def declare_data(
        self, name: str, stan_type: StanType, comment: str, compute: Callable[[ShardData], Any]
    ) -> StanExpression:
        """Declare a data variable unless `name` is declared already, and return its expression."""
        variable = StanDataVariable(name, stan_type, comment, compute)
        self.data_variables.setdefault(variable.symbol, variable)
        return self[name]

    def declare_layout_array(self, name: str, stan_type: StanType, comment: str = "") -> None:
        """Declare the data variable that holds `EventArrays.arrays[name]`."""
        self.declare_data(name, stan_type, comment, lambda shard: shard.layout.arrays[name])

    def declare_array_count(self, name: str, array_name: str, comment: str) -> None:
        """Declare the data variable that holds the length of `EventArrays.arrays[array_name]`."""
        self.declare_data(name, COUNT, comment, lambda shard: len(shard.layout.arrays[array_name]))
