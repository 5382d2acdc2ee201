"""`reject`: conditions on individual values that give a draw zero posterior density."""

from stangen.model.dose_history import parse_dose_history
from stangen.model.lowering.symbol_table import RECORD, SymbolTable
from stangen.model.tree import Expr
from stangen.spec.load import Spec


def lower_rejection(spec: Spec, symbols: SymbolTable) -> Expr | None:
    if (condition := symbols.lower_optional(spec.root, "reject", RECORD)) is None:
        return None
    for ref in symbols.find_leaves(condition):
        if parse_dose_history(ref)[0]:
            cause = f"`reject` cannot depend on `{ref.name}`"
            raise spec.get_node("reject").make_error(cause, RECORD.hint)
    return condition
