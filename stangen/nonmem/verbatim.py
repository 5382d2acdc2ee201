"""Verbatim Fortran lines, by their effect on the model."""

import re

from stangen.nonmem.reserved import is_harmless_variable

_DECLARATION = re.compile(r"(REAL|INTEGER|LOGICAL|CHARACTER|DOUBLE\s*PRECISION)\b")
_HARMLESS_STATEMENT = re.compile(
    r"$|(FIRST|MAIN|LAST|CONTINUE)$|C(\s+[^=\s]|$)|(USE|SAVE|COMMON|PRINT)\b(?!\s*=)"
    r"|(\d+\s+FORMAT|WRITE|OPEN|CLOSE|REWIND|CALL\s+FLUSH|FLUSH)\s*\("
)
_CONDITION = r"IF\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\s*"


def classify_verbatim_lines(text: str) -> tuple[set[str], list[str]]:
    """Return the user's variables that verbatim lines assign, and the lines with other effects.

    `text` is a code record in upper case. Declarations and output leave the model unchanged, as
    does an IF or DO block that holds only verbatim lines.
    """
    user_names = set(re.findall(r"(?m)^\s*(\w+)\s*=", text))
    shared_names = set(re.findall(r"\w+", " ".join(re.findall(r'"\s*COMMON.*', text))))
    assigned: set[str] = set()
    refused: list[str] = []
    open_blocks: list[str] = []
    for line in filter(None, map(str.strip, re.sub(r'&[ \t]*\n\s*"', "", text).split("\n"))):
        if not line.startswith('"'):
            refused += open_blocks
            continue
        statement = line[1:].partition("!")[0].strip()
        action = re.sub(rf"^(ELSE\s*)?{_CONDITION}", "", statement)
        if _DECLARATION.match(statement):
            user_names.update(set(re.findall(r"\w+", statement)) - shared_names)
        elif re.fullmatch(r"END\s*(IF|DO)", statement) and open_blocks:
            open_blocks.pop()
        elif statement.startswith("ELSE") and action in ("ELSE", "THEN") and open_blocks:
            continue
        elif action == "THEN" or re.match(r"DO\s+[A-Z]\w*\s*=", statement):
            open_blocks.append(line)
            assigned.update(re.findall(r"^DO\s+(\w+)", statement))
        elif (target := re.match(r"(\w+)\s*=", action)) and target[1] in user_names:
            assigned.add(target[1])
        elif not (
            _HARMLESS_STATEMENT.match(action) or (target and is_harmless_variable(target[1]))
        ):
            refused.append(line)
    return assigned, refused
