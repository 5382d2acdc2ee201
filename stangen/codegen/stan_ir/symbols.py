"""Symbols: delimited tokens that stand for identifiers until a program is fully rendered.

A fragment of code therefore carries the variables and library functions that it references.
A fixed symbol holds its identifier. A symbol for a name from the spec holds a serial number, and
gets its identifier last, so that it collides with no other identifier in the program.
"""

import re
from collections.abc import Callable, Collection, Hashable

# Private-use characters, which sanitize_comment removes from users' text.
_START, _END = "\ue000", "\ue001"
_DEFINITION = "\ue002"  # precedes a symbol where the code declares it
RESERVED_WORDS = frozenset(
    """array auto break cholesky_factor_corr cholesky_factor_cov column_stochastic_matrix complex
    complex_matrix complex_row_vector complex_vector continue corr_matrix cov_matrix data else
    export extern false fatal_error for functions generated get_lp if in increment_log_prob int
    jacobian lower matrix model multiplier offset ordered parameters positive_ordered print profile
    quantities real reject repeat return row_stochastic_matrix row_vector simplex static struct
    sum_to_zero_matrix sum_to_zero_vector target then transformed true tuple typedef unit_vector
    until upper var vector void while""".split()  # noqa: SIM905
)
# stanc passes these through, and the C library's macros of the same names then break the compile.
C_MACROS = re.compile(
    r"E(2BIG|ACCES|ADV|AGAIN|BUSY|CHILD|COMM|DOM|EXIST|FAULT|INTR|INVAL|IO|LOOP|MFILE|MLINK|NODATA"
    r"|OF|PERM|PIPE|PROTO|RANGE|RESTART|STALE|TIME|USERS)|DOMAIN|HUGE|INFINITY|NAN|NULL|NZERO|SING"
    r"|[PT]LOSS|(OV|UND)ERFLOW|errno|std(in|out|err)"
)


def make_symbol(name: str) -> str:
    """Return the fixed symbol for an identifier. Other text, such as a symbol, is unchanged."""
    return _START + name + _END if name.isidentifier() else name


def parse_size(size: str) -> str:
    """Return a size such as "n_steps + 1" with its identifiers as symbols."""
    return " ".join(map(make_symbol, size.split(" ")))


def define_symbol(name: str) -> str:
    """Return the text that declares `name` as a local variable of a fragment."""
    return _DEFINITION + make_symbol(name)


def find_free_symbols(fragment: str) -> set[str]:
    """Return the symbols that `fragment` references and does not declare."""
    symbols = {_START + tail.partition(_END)[0] + _END for tail in fragment.split(_START)[1:]}
    return {symbol for symbol in symbols if _DEFINITION + symbol not in fragment}


def substitute_symbols(fragment: str, get_replacement: Callable[[str], str]) -> str:
    head, *tails = fragment.replace(_DEFINITION, "").split(_START)
    parts = (tail.partition(_END) for tail in tails)
    return head + "".join(get_replacement(_START + key + _END) + rest for key, _, rest in parts)


def sanitize_comment(text: str) -> str:
    """Return a user's text as one printable line, which cannot end a Stan comment."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


class StanSymbolTable:
    """The symbols for names that come from the spec, and the identifiers assigned to them."""

    def __init__(self) -> None:
        self._symbols: dict[Hashable, str] = {}
        self._preferred_names: dict[str, str] = {}
        self._identifiers: dict[str, str] = {}

    def get_user_symbol(self, name: str) -> str:
        """Return the symbol for a name in the spec. It has priority over created symbols."""
        return self._intern_symbol(name, name)

    def create_symbol(self, *parts: str, tag: Hashable = None) -> str:
        """Return the symbol named after `parts`. `tag` distinguishes symbols with equal parts."""
        preferred_name = "_".join(self._preferred_names.get(part, part) for part in parts)
        return self._intern_symbol((parts, tag), preferred_name)

    def _intern_symbol(self, key: Hashable, preferred_name: str) -> str:
        symbol = self._symbols.setdefault(key, f"{_START}{len(self._symbols)}{_END}")
        self._preferred_names[symbol] = preferred_name
        return symbol

    def assign_identifiers(self, program: str, reserved_symbols: Collection[str]) -> None:
        """Give each symbol an identifier that differs from every other word of `program`."""
        code = re.sub(r'"[^"\n]*"|//.*', " ", program)
        taken = {*RESERVED_WORDS, *map(self.resolve_symbols, reserved_symbols)}
        taken.update(re.findall(r"(?<![\w.])[A-Za-z]\w*", code))
        for key in sorted(
            self._symbols, key=lambda key: (self._symbols[key] not in code, isinstance(key, tuple))
        ):
            symbol = self._symbols[key]
            stem = re.sub(r"[^A-Za-z0-9]+", "_", self._preferred_names[symbol]).strip("_")
            stem = stem if stem[:1].isalpha() else f"x{stem}"
            identifier, attempt = stem, 1
            while identifier in taken or C_MACROS.fullmatch(identifier):
                identifier, attempt = f"{stem}_{attempt if attempt > 1 else ''}", attempt + 1
            taken.add(identifier)
            self._identifiers[symbol] = identifier

    def resolve_symbols(self, fragment: str) -> str:
        """Return `fragment` as Stan code. Call `assign_identifiers` first."""
        return substitute_symbols(fragment, lambda s: self._identifiers.get(s, s[1:-1]))
