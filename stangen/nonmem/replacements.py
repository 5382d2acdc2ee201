"""$ABBREVIATED REPLACE: substitutions of text, and elements that a data item selects."""

import re
from dataclasses import dataclass, field

_OPERAND = r"""(?:"[^"]*"|'[^']*'|(?:\([^)]*\)|[^\s=(])+)"""
_SEQUENCE = re.compile(r"(\d+)(?:\s*(?:TO|:)\s*(\d+)(?:\s*BY\s*(-?\d+))?)?")


@dataclass
class Replacements:
    substitutions: dict[str, str] = field(default_factory=dict)
    # ETA(OCC) -> the subscript for each value of OCC from 1, where 0 is none
    selections: dict[str, list[int]] = field(default_factory=dict)

    def substitute_text(self, code: str) -> str:
        for old, new in self.substitutions.items():
            tokens = r"[ \t]*".join(map(re.escape, re.findall(r"\w+|\S", old)))
            pattern = rf"(?<!\w){tokens}" + r"(?!\w)" * (old[-1] != ")")
            code = re.sub(pattern, new.replace("\\", r"\\"), code)
        return code


def parse_sequence(text: str) -> list[int] | None:
    """Expand a list such as `1, 4 TO 10 BY 3`, or return None if `text` is not one."""
    numbers: list[int] = []
    for part in filter(str.strip, text.split(",")):
        if not (match := _SEQUENCE.fullmatch(part.strip())):
            return None
        start, end, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1) or 1
        if step < 0:
            start, end = max(start, end), min(start, end)
        direction = 1 if end >= start else -1
        numbers += range(start, end + direction, direction * abs(step))[:1000]
    return numbers


def read_replacements(text: str) -> Replacements:
    """`text` is that of the $ABBREVIATED records."""
    replacements = Replacements()
    for match in re.finditer(rf"\bREPLACE\s+({_OPERAND})\s*=\s*({_OPERAND})", text):
        old, new = re.sub(r"""[\s"']""", "", match[1]), match[2].strip("\"'")
        left, right = (re.fullmatch(r"(\w+)\((.*)\)", side) for side in (old, new))
        numbers = parse_sequence(right[2]) if right else None
        if not (left and right and numbers):
            replacements.substitutions |= {old: new} if old else {}
        elif len(labels := left[2].split(",")) == len(numbers):
            for label, number in zip(labels, numbers, strict=True):
                replacements.substitutions[f"{left[1]}({label})"] = f"{right[1]}({number})"
        elif left[1] == right[1]:
            replacements.selections[old] = numbers
    return replacements
