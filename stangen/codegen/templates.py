"""The Jinja environment, and the Stan library in templates/functions.

In a template, `$name` references a data variable or library function, and `@name` declares a local
variable that takes the role of the data variable `name`.
"""

import re
from collections.abc import Mapping
from functools import cache

import jinja2.ext

from stangen import resources
from stangen.codegen.stan_ir.statements import StatementList
from stangen.codegen.stan_ir.symbols import (
    define_symbol,
    find_free_symbols,
    make_symbol,
    parse_size,
    sanitize_comment,
)
from stangen.dataset.doses import TIME_RELATIVE_TOLERANCE

_DIRECTORY = resources.get_resource_directory("templates")
_LIBRARY_TEMPLATES = {
    make_symbol(path.stem): f"functions/{path.name}"
    for path in sorted(_DIRECTORY.glob("functions/*.j2"))
}


class _SymbolSyntax(jinja2.ext.Extension):
    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        source = re.sub(r"\$(\w+)", lambda match: make_symbol(match[1]), source)
        return re.sub(r"@(\w+)", lambda match: define_symbol(match[1]), source)


@cache
def _create_environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(_DIRECTORY)
    environment = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, extensions=[_SymbolSyntax]
    )
    environment.globals["time_tolerance"] = TIME_RELATIVE_TOLERANCE
    environment.filters |= {
        "comment": sanitize_comment,
        "define": define_symbol,
        "size": parse_size,
    }
    return environment


def render_template(template: str, variables: Mapping[str, object]) -> str:
    return _create_environment().get_template(template).render(variables)


def render_statements(block: StatementList) -> str:
    return str(
        vars(_create_environment().get_template("statements.j2").module)["statements"](block)
    )


def link_library(fragment: str) -> dict[str, str]:
    """Return the library functions that `fragment` needs by symbol, each after its callees."""
    functions: dict[str, str] = {}
    called_symbols = find_free_symbols(fragment)
    for symbol, template in _LIBRARY_TEMPLATES.items():
        if symbol in called_symbols:
            definition = render_template(template, {})
            functions |= link_library(definition) | {symbol: definition}
    return functions
