"""Fragments of Stan code carry the variables and library functions that they reference."""

from stangen.codegen.render import infer_arguments
from stangen.codegen.stan_ir.expression import StanExpression, call_library
from stangen.codegen.stan_ir.symbols import StanSymbolTable, define_symbol, make_symbol
from stangen.codegen.templates import link_library
from stangen.schedule.stan_types import Real


def test_arguments_exclude_local_variables_and_plain_words():
    time, rate, dose = map(make_symbol, ["time", "rate", "dose"])
    body = f"real {define_symbol('rate')} = 1 / {time}; return dose * {rate};"
    assert list(infer_arguments(body, dict.fromkeys([time, rate, dose], Real()))) == [time]


def test_library_functions_are_linked_after_their_callees():
    names = ["is_positive", "sum_by_group", "compute_sorting_weights"]
    functions = link_library(f"{call_library(names[-1], StanExpression('elements'))};")
    assert list(functions) == list(map(make_symbol, names))


def test_user_names_avoid_fixed_symbols_and_reserved_words():
    symbols = StanSymbolTable()
    user_symbols = map(symbols.get_user_symbol, ["n_steps", "target", "CL"])
    code = " ".join([make_symbol("n_steps"), *user_symbols])
    symbols.assign_identifiers(code, [])
    assert symbols.resolve_symbols(code) == "n_steps n_steps_ target_ CL"
