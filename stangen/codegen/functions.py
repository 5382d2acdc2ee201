"""Infer the arguments of a generated Stan function from the variables that its body reads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from stangen.codegen.stan_ir.symbols import find_free_symbols
from stangen.schedule.stan_types import StanType


@dataclass(frozen=True)
class FunctionSignature:
    arguments: dict[str, StanType]
    sizes: dict[str, str]  # the counts that the function takes from its arguments, as Stan code


def infer_arguments(body: str, types: Mapping[str, StanType]) -> dict[str, StanType]:
    """Return the entries of `types` that a function with this `body` must take as arguments."""
    free_symbols = find_free_symbols(body)
    return {symbol: stan_type for symbol, stan_type in types.items() if symbol in free_symbols}


def infer_signature(
    body: str, types: Mapping[str, StanType], data_symbols: Collection[str]
) -> FunctionSignature:
    """Infer the arguments, except for counts that the size of one of `data_symbols` gives."""
    arguments, sizes = infer_arguments(body, types), {}
    for symbol, stan_type in arguments.items():
        # The size of an autodiff vector could cost it the struct-of-arrays form.
        if symbol in data_symbols and len(stan_type.shape) == 1:
            count, _, excess = stan_type.shape[0].partition(" + ")
            if count in arguments and count not in sizes and excess in ("", "1"):
                sizes[count] = f"size({symbol})" + (excess and f" - {excess}")
    return FunctionSignature({k: v for k, v in arguments.items() if k not in sizes}, sizes)
