"""$MODEL, whose records are joined and whose compartments need no name."""

import re

from stangen.nonmem.control import ControlStream
from stangen.spec import limits

_ATTRIBUTES = (
    *("DEFDOSE", "DEFOBSERVATION", "NODOSE", "NOOFF"),
    *("INITIALOFF", "EQUILIBRIUM", "EXCLUDE"),
)
_UNTRANSLATED_ATTRIBUTES = ("INITIALOFF", "EQUILIBRIUM")
_TOKEN = re.compile(r"""\([^)]*\)|"[^"]*"|'[^']*'|[^\s,=()]+""")


def _expand_keyword(word: str, keywords: tuple[str, ...]) -> str | None:
    """NM-TRAN accepts a keyword's first three or more letters."""
    matches = [keyword for keyword in keywords if len(word) >= 3 and keyword.startswith(word)]
    return matches[0] if len(matches) == 1 else None


def _expand_option(word: str) -> str | None:
    aliases = {"NCM": "NCOMPARTMENTS", "NCOMPS": "NCOMPARTMENTS", "NPARAMS": "NPARAMETERS"}
    options = ("COMPARTMENT", "NCOMPARTMENTS", "NPARAMETERS", "NEQUILIBRIUM", "LINK", "I_SS")
    return _expand_keyword(aliases.get(word, word), options)


def read_compartments(control: ControlStream) -> list[tuple[str, list[str]]]:
    """The name and the attributes of each compartment, in order."""
    control.require_record("MODEL")
    tokens = _TOKEN.findall(control.get_text("MODEL"))
    compartments: list[tuple[str, list[str]]] = []
    count = 0
    while tokens:
        word = tokens.pop(0)
        option = _expand_option(word)
        value = tokens.pop(0) if option and tokens and not _expand_option(tokens[0]) else ""
        if option == "COMPARTMENT":
            compartments.append(_read_compartment(control, value, len(compartments) + 1))
        elif option == "NCOMPARTMENTS" and value.isdigit():
            count = min(int(value), limits.MAX_COMPARTMENTS + 1)
        elif option != "NPARAMETERS" and value != "0":
            control.add_refusal("MODEL", word)
    return compartments + [(f"COMP{n + 1}", []) for n in range(len(compartments), count)]


def _read_compartment(control: ControlStream, text: str, number: int) -> tuple[str, list[str]]:
    names: list[str] = []
    attributes: list[str] = []
    for word in _TOKEN.findall(text.strip("()")):
        attribute = _expand_keyword(word, _ATTRIBUTES)
        if attribute in _UNTRANSLATED_ATTRIBUTES or (names and not attribute):
            control.add_refusal("MODEL", word)
        elif attribute:
            attributes.append(attribute)
        else:
            names.append(word)
    return (names[0] if names else f"COMP{number}"), attributes
