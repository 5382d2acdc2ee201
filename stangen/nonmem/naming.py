"""Spec names for THETAs, ETAs and definitions, and formatting of expressions as spec text."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from stangen.model.text import format_expression
from stangen.model.tree import Call, Expr, Number, Ref, iter_references, rewrite_tree
from stangen.nonmem.code import Interpreter
from stangen.nonmem.equations import strip_version
from stangen.spec import limits
from stangen.spec.expression import KEYWORDS


def iter_expressions(entry: Any) -> Iterator[Expr]:
    """The expressions in `entry`, a nest of mappings and lists."""
    if isinstance(entry, Call | Ref | Number):
        yield entry
    elif isinstance(entry, dict | list):
        for value in entry.values() if isinstance(entry, dict) else entry:
            yield from iter_expressions(value)


def extract_first_identifier(comment: str) -> str:
    """CL from `1. CL (L/h)`."""
    match = re.search(r"(?<![^\s.:)\]-])[A-Za-z][A-Za-z0-9_]*", comment)
    return match[0] if match else ""


class NameAllocator:
    def __init__(self, code: Interpreter, reserved: Iterable[str]) -> None:
        self.code = code
        self.used_names = {name.upper() for name in (*reserved, *KEYWORDS, "t", "tad", "last_dose")}
        self.by_ref: dict[Ref, str] = {}

    def allocate_name(self, *preferred: str | None) -> str:
        """The first unused name in `preferred`, or else the last one with a numeric suffix."""
        candidates = [
            name[: limits.MAX_NAME_LENGTH - 10]
            for name in preferred
            if name and not re.match(r"(eta|omega|var|cor|cov)_", name)
        ]
        candidates += [f"{candidates[-1]}_{i}" for i in range(2, len(self.used_names) + 3)]
        name = next(name for name in candidates if name.upper() not in self.used_names)
        self.used_names.add(name.upper())
        return name

    def name_equations(self, exprs: list[Expr]) -> list[Ref]:
        """Name the final and the shared definitions that `exprs` use. The others are inlined."""
        definitions = self.code.definitions
        dependencies = self.code.collect_refs(*exprs)
        live = [ref for name in definitions if (ref := Ref("definition", name)) in dependencies]
        users = (*exprs, *(definitions[ref.name] for ref in live))
        use_counts = Counter(ref for expr in users for ref in iter_references(expr))
        latest = {strip_version(ref.name): ref for ref in live}
        named = []
        for ref in reversed(live):
            name, expr = strip_version(ref.name), definitions[ref.name]
            is_final = latest[name] == ref and not re.fullmatch(r"Y|MU_\d+|ALAG\d+|S\d+|.*\)", name)
            is_shared = use_counts[ref] > 1 and isinstance(expr, Call)
            if isinstance(expr, Ref) or not (is_final or is_shared):
                continue
            self.by_ref[ref] = self.allocate_name(re.sub(r"\W", "", name))
            named.append(ref)
        return named[::-1]

    def rename_refs(self, expr: Expr) -> Expr:
        def rename_ref(part: Expr) -> Expr | None:
            if isinstance(part, Ref) and part in self.by_ref:
                return Ref(part.kind, self.by_ref[part])
            if isinstance(part, Ref) and part.kind == "definition":
                return self.rename_refs(self.code.definitions[part.name])
            return None

        return rewrite_tree(expr, rename_ref)

    def format_expressions(self, entry: Any) -> Any:
        """Nested mappings and lists with their expressions as text."""
        if isinstance(entry, dict):
            return {key: self.format_expressions(value) for key, value in entry.items()}
        if isinstance(entry, list):
            return [self.format_expressions(value) for value in entry]
        is_expression = isinstance(entry, Call | Ref | Number)
        return format_expression(self.rename_refs(entry)) if is_expression else entry
