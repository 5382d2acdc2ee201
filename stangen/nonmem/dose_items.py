"""$PK code that reads an event item, at the times when an ADDL or lagged dose enters.

By default $PK is not called then, so such a dose takes its parameters from the next record.
CALLFL=-2 adds a call with the dose record's items. A spec reads AMT in a dose modifier from the
dose record, and every other item from the next record.
"""

from stangen.model.tree import ZERO, Expr, Ref, make_call
from stangen.nonmem.code import Interpreter
from stangen.nonmem.compartments import Entries
from stangen.nonmem.naming import iter_expressions

_EVENT_ITEMS = ("AMT", "RATE", "II", "ADDL", "SS", "CMT", "EVID", "MDV", "DV")
_ENTRY_MODIFIERS = ("bioavailability", "duration", "rate")


def validate_dose_items(code: Interpreter, compartments: Entries) -> None:
    """Refuse an item that NONMEM and the spec would read from different records."""
    modifiers: list[Expr] = []
    kinetics: list[Expr] = []
    for entry in compartments.values():
        for key, value in entry.items():
            if key not in ("lag", "initial"):
                exprs = modifiers if key in _ENTRY_MODIFIERS else kinetics
                exprs += iter_expressions(value)

    def find_items(exprs: list[Expr]) -> set[str]:
        return {item for item in _EVENT_ITEMS if Ref("column", item) in code.collect_refs(*exprs)}

    if code.protocols.get("PK") == -2:
        items = find_items(kinetics) | (find_items(modifiers) - {"AMT"})
        hint = "Copy the value to a covariate column on every record, and read that."
    else:
        items = find_items(modifiers) & {"AMT"}
        hint = (
            "NONMEM reads it from the next record. Set CALLFL=-2 to read the dose's own AMT, "
            "or read a dose column that is set on every record."
        )
    if not items:
        return
    has_addl = make_call(">", Ref("column", "ADDL"), ZERO)
    lags = (entry.get("lag", ZERO) for entry in compartments.values())
    is_lagged = any(code.resolve_ref(lag) != ZERO for lag in lags)
    may_have_addl = code.data.is_usable("ADDL") and (
        code.data.cells is None or code.has_rows(has_addl, observed=False)
    )
    if not (is_lagged or may_have_addl):
        code.refuse_rows(has_addl, observed=False)
        return
    for item in sorted(items):
        cause = f"{item} in $PK cannot be translated for ADDL or lagged doses"
        code.control.add_error("PK", item, cause, hint)
