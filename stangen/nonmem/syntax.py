"""Rewrites NM-TRAN's spellings as those that Pharmpy's grammar parses. Code keeps its lines."""

import re

CODE_RECORDS = ("PK", "DES", "ERROR", "PRED", "MIX")
# Pharmpy's only function of two arguments is MOD, in any letter case.
FUNCTION_ALIASES = {"mod": "min", "dmod": "max"}
# $DATA options that Pharmpy's grammar lacks, in upper case. Group 1 is the key.
DATA_OPTION = (
    r"(?<![^\s,])(TRANS\w*|N?RECO?R?D?S?|NULL|LAST20)(?:\s*=\s*|\s+|(?=\())(\([^)]*\)|[^\s,;]+)"
)
_OUTPUT_STATEMENT = re.compile(
    r"(?m)^[ \t]*(IF\s*\([^;\n]*\)\s*)?((WRITE|OPEN|CLOSE|REWIND)\s*\([^()]*(\([^()]*\)[^()]*)*\)"
    r"(?!\s*=)|PRINT\s*\*)(.*&[ \t]*\n)*.*"
)


def normalize_record(name: str, body: str) -> str:
    """NONMEM ignores case outside comments and $DATA, and Pharmpy's grammar does not."""
    if name == "DATA":
        file_name, options = split_data_record(body)
        keywords = r"(?i)(?<=\s)(ign\w*|acc\w*)(?=\s*[=(])|\.[a-z]{2,3}\.(?=.*\))"
        options = re.sub(DATA_OPTION, "", options, flags=re.IGNORECASE)
        return file_name + re.sub(keywords, _uppercase_match, options) + "\n"
    body = re.sub(r"(?m)^[^;\n]*", _uppercase_match, body)
    if name == "INPUT":
        body = body.replace(",", " ")
    if name in CODE_RECORDS:
        body = _OUTPUT_STATEMENT.sub(lambda match: "\n" * match[0].count("\n"), body)
        for alias, function in FUNCTION_ALIASES.items():
            body = re.sub(rf"\b{function.upper()}(?=\s*\()", alias, body)
    if name == "THETA":
        body = re.sub(r"\(\s*([-+.\dE]+)\s*,\s*,\s*([-+.\dE]+)\s*\)", _insert_midpoint, body)
    if name in ("THETA", "OMEGA", "SIGMA"):
        body = re.sub(r"(?m)^[ \t]*;.*", "", body)  # a comment names only a value on its own line
        body = re.sub(r"\bUNINT\b|\bNAMES?\s*\([^)]*\)", "", body)
        block_values = r"\((\d\d?)\)([\sA-Z]*?)VALUES?\s*\(\s*([^,\s]+)[,\s]+([^)]+)\)"
        body = re.sub(block_values, _expand_block_values, body)
        body = re.sub(r"(?m)^[^;\n]*", _expand_shorthands, body)
    return body + "\n"


def split_data_record(body: str) -> tuple[str, str]:
    """Return the text up to the end of the file name, and the options after it."""
    match = re.match(r"""(\s|;.*)*("[^"]*"|'[^']*'|[^\s,;]*)""", body)
    assert match is not None
    return match[0], body[match.end() :]


def _uppercase_match(match: re.Match[str]) -> str:
    return match[0].upper()


def _insert_midpoint(match: re.Match[str]) -> str:
    """(lower,,upper) leaves the initial estimate to NONMEM's search."""
    return f"({match[1]},{(float(match[1]) + float(match[2])) / 2:.15G},{match[2]})"


def _expand_block_values(match: re.Match[str]) -> str:
    """Expand BLOCK(n) VALUES(diagonal, other) into its lower triangle."""
    size, options, diagonal, other = match.groups()
    rows = (f"{other} " * row + diagonal for row in range(int(size)))
    return f"({size}) {options} {' '.join(rows)}"


def _expand_shorthands(line: re.Match[str]) -> str:
    """For Pharmpy: (0, 1)x3 as three values, a label as a comment, and a space after brackets."""
    text = re.sub(r"(\([^()]*\))\s*X(\d{1,3})", lambda match: match[1] * int(match[2]), line[0])
    labeled_value = r"\b(?!NUM)([A-Z]\w*)\s*=\s*((?:\([^()]*\)|[^\s,]+)(?:\s+FIX\w*)?)"
    return re.sub(labeled_value, r"\2 ; \1\n", text).replace(")", ") ")
