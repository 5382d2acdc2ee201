"""`data.computed`: columns that are expressions of a record and of the record before it."""

from collections.abc import Mapping

from stangen.model.tree import Expr, Ref, iter_references

FIRST_RECORD = Ref("column", "first_record")  # 1 on a subject's first record, else 0


def make_previous_ref(name: str) -> Ref:
    return Ref("column", f"previous({name})")


def parse_previous_ref(ref: Ref) -> str | None:
    """Return X if `ref` is previous(X)."""
    function, _, argument = ref.name.partition("(")
    return argument.removesuffix(")") if function == "previous" and argument else None


def list_source_columns(computed: Mapping[str, Expr]) -> list[str]:
    """List the data's own columns that the `computed` columns read."""
    refs = (ref for expr in computed.values() for ref in iter_references(expr))
    names = (parse_previous_ref(ref) or ref.name for ref in refs if ref != FIRST_RECORD)
    return [name for name in dict.fromkeys(names) if name not in computed]
