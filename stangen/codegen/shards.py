"""Data variables as arrays with one zero-padded row for each shard of subjects, for reduce_sum."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stangen.arrays import Ints
from stangen.codegen.data_variables import (
    CodegenContext,
    ShardData,
    ShardVariable,
    StanDataVariable,
)
from stangen.codegen.stan_ir.symbols import substitute_symbols
from stangen.schedule.stan_types import Index, Int, StanType

# Their source is, for each shard, the indices of its rows among all rows.
_ROW_COMMENT = "shard by shard, where each stands in ipred, log_lik and replicate"
_PARTITION_VARIABLES: list[StanDataVariable[Sequence[Ints]]] = [
    StanDataVariable("n_shards", Int(lower=1), "", len),
    StanDataVariable("row_index", Index("n_rows", upper="n_rows"), _ROW_COMMENT, np.concatenate),
]


@dataclass(frozen=True)
class ShardEmitter:
    context: CodegenContext
    partition_variables = _PARTITION_VARIABLES

    def get_sharded_symbol(self, symbol: str) -> str:
        """Return the symbol of the array that holds this data variable for every shard."""
        return self.context.symbols.create_symbol("shard", symbol, tag="shard")

    def build_sharded_type(self, variable: ShardVariable) -> StanType:
        padded_shape = (
            substitute_symbols(size, lambda count: f"max({self.get_sharded_symbol(count)})")
            for size in variable.type.shape
        )
        return variable.type.with_shape("n_shards", *padded_shape)

    def emit_argument(self, symbol: str) -> str:
        """Return one shard's slice of a data variable, or any other symbol unchanged."""
        if (variable := self.context.data_variables.get(symbol)) is None:
            return symbol
        sharded_symbol = self.get_sharded_symbol(symbol)
        ranges = (f"1 : {substitute_symbols(s, self.emit_argument)}" for s in variable.type.shape)
        return f"{sharded_symbol}[{', '.join(['shard', *ranges])}]"

    def build_signature(self, arguments: Mapping[str, StanType]) -> dict[str, StanType]:
        """Return the arguments of a function that passes `arguments` for every shard."""
        variables, signature = self.context.data_variables, {}
        for symbol, stan_type in arguments.items():
            if symbol not in variables:
                signature[symbol] = stan_type
                continue
            for name in (variables[symbol].count_symbol, symbol):
                signature[self.get_sharded_symbol(name)] = self.build_sharded_type(variables[name])
        return signature

    def build_stan_data(
        self, variables: Sequence[ShardVariable], shards: Sequence[ShardData], rows: Sequence[Ints]
    ) -> dict[str, Any]:
        """Return the values by symbol. `rows[k]` indexes the rows of shard k among all rows."""
        data = {variable.symbol: variable.compute_value(rows) for variable in _PARTITION_VARIABLES}
        for variable in variables:
            values = [np.asarray(variable.compute_value(shard)) for shard in shards]
            if variable.size:
                padded_size = max(map(len, values))
                values = [np.pad(value, (0, padded_size - len(value))) for value in values]
            data[self.get_sharded_symbol(variable.symbol)] = np.stack(values)
        return data
