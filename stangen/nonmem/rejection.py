"""EXIT, as a condition that rejects a draw or refuses a row."""

from stangen.model.tree import ONE, ZERO, Call, Expr, Ref
from stangen.nonmem.code import Interpreter, is_element_of
from stangen.nonmem.equations import select_condition


def translate_exits(code: Interpreter) -> Expr:
    """Return the spec's `reject` condition, which is ZERO if it needs none."""

    def build_condition(expr: Expr) -> Expr:
        match inner := code.resolve_ref(expr):
            case Call("if", (test, then, otherwise)):
                return select_condition(test, build_condition(then), build_condition(otherwise))
        return inner

    condition = build_condition(code.variables.get("EXIT", ZERO))
    refs = code.collect_refs(condition)
    record = next((x for x in code.protocols if "EXIT" in code.control.get_text(x)), code.record)
    if condition == ONE or any(map(_is_observation_level, refs)):
        hint = "Only an EXIT on a condition of parameters and covariates is translated."
        code.control.add_refusal(record, "EXIT", hint)
    elif condition != ZERO and code.is_data_only(condition):
        code.refuse_rows(condition, observed=False)
    elif condition != ZERO:
        return code.add_definition("EXIT()", condition)
    return ZERO


def _is_observation_level(ref: Ref) -> bool:
    return ref.kind in ("state", "time") or ref == Ref("column", "DV") or is_element_of(ref, "EPS")
