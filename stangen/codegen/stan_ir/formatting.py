"""Indent and wrap Stan code as `stanc --auto-format` does, which rendering cannot call."""

import re
import textwrap

LINE_WIDTH = 100
MAX_ALIGNED_COLUMN = 36  # a continuation line that would start further right gets a hanging indent
_BREAK_TOKENS = re.compile(r'"[^"]*"|[(\[{}\])]|, | (?:[-+?]|\|\||&&|\.?[*/]|\|) ')


def format_stan_code(text: str) -> str:
    lines: list[str] = []
    depth = 0
    for line in filter(None, map(str.strip, text.split("\n"))):
        code, _, comment = line.partition("// ")
        code = code.strip()
        depth -= code.startswith("}")
        indent = "  " * depth
        if not code:
            if lines and not lines[-1].endswith("{") and not lines[-1].lstrip().startswith("//"):
                lines.append("")
            lines += _wrap_comment(indent, comment) or [f"{indent}//"]
        elif comment and len(indent + line) > LINE_WIDTH:
            lines += [*_wrap_comment(indent, comment), *_wrap_code(indent + code)]
        else:
            lines += [indent + line] if comment else _wrap_code(indent + code)
        depth += code.endswith("{")
    return "\n".join(lines) + "\n"


def _wrap_comment(indent: str, text: str) -> list[str]:
    prefix = f"{indent}// "
    hanging = prefix + "  " * text.startswith("- ")
    return textwrap.wrap(
        text, LINE_WIDTH, initial_indent=prefix, subsequent_indent=hanging, break_long_words=False
    )


def _wrap_code(line: str) -> list[str]:
    """Break at the lowest-precedence operator or comma that fits; align to the open bracket."""
    margin = len(line) - len(line.lstrip())
    assignment = re.search(r" [-+]?= |^ *return ", line)
    columns = [assignment.end() if assignment else margin + 4]
    lines = []
    while len(line) > LINE_WIDTH:
        candidates: list[tuple[int, int, list[int]]] = []
        open_columns = list(columns)
        start = len(line) - len(line.lstrip())
        for match in _BREAK_TOKENS.finditer(line, start + 1):
            token = match[0]
            if token in "([{":
                open_columns.append(match.end())
            elif token in ")]}":
                del open_columns[max(1, len(open_columns) - 1) :]
            elif not token.startswith('"'):
                cut = match.start() + (token == ", ") + 2 * (token == " | ")
                if cut > LINE_WIDTH and candidates:
                    break
                tightness = 2 * len(open_columns) + ("*" in token or "/" in token)
                candidates.append((tightness, -cut, list(open_columns)))
        if not candidates:
            break
        _, cut, columns = min(candidates)
        column = columns[-1] if columns[-1] < MAX_ALIGNED_COLUMN else margin + 4 * len(columns)
        lines.append(line[:-cut])
        line = " " * column + line[-cut:].lstrip()
    return [*lines, line]
