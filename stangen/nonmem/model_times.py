"""MTIME and MPAST, as switches in time."""

import numpy as np

from stangen.model.tree import TIME, ZERO, Expr, Number, Ref, make_call
from stangen.nonmem.code import Interpreter
from stangen.nonmem.compartments import Entries
from stangen.nonmem.naming import iter_expressions

_RATE_KEYS = ("flows", "volume", "clearance", "exchange", "derivative")


def translate_model_times(code: Interpreter, compartments: Entries, others: list[Expr]) -> None:
    """Replace MPAST(i) with t > MTIME(i), where only rates read it. Elsewhere it stays refused.

    `others` are the model's expressions outside `compartments`.
    """
    model_times = {name: x for name, x in code.variables.items() if name.startswith("MTIME(")}
    at_records = [x for e in compartments.values() for key, x in e.items() if key not in _RATE_KEYS]
    excluded = code.collect_refs(*others, *iter_expressions(at_records), *model_times.values())
    is_reread = isinstance(flag := code.resolve_ref(code.variables.get("MTDIFF", ZERO)), Number)
    is_reread &= flag != ZERO
    for name, model_time in model_times.items():
        ref = Ref("constant", f"refused {name.replace('MTIME', 'MPAST')}")
        if ref not in code.refusals or ref in excluded:
            continue
        code.replace_refs({ref: make_call(">", TIME, model_time)})
        if not is_reread and any(map(code.data.is_time_varying, code.find_columns(model_time))):
            hint = "It changes within a subject, so set MTDIFF = 1 on every record."
            code.control.add_refusal("PK", name, hint)
        # MPAST is 1 throughout if MTIME is 0 or less, even before that time.
        is_negative = make_call("<", Ref("column", "TIME"), ZERO)
        if code.data.cells is not None and np.any(code.data.evaluate_rows(is_negative)):
            code.control.add_refusal("PK", name, "Shift TIME so that it is never negative.")
        code.refuse_rows(is_negative, observed=False)
