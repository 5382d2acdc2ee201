"""$MIX and MIXNUM, as the spec's latent classes."""

from stangen.model.tree import ONE, ZERO, Call, Expr, Label, Number, Ref, make_call
from stangen.nonmem.code import CLASS_NUMBER, Interpreter
from stangen.nonmem.conditions import join_conditions
from stangen.nonmem.equations import fold_call
from stangen.spec import limits

_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


def read_class_probabilities(code: Interpreter) -> dict[str, Expr]:
    """Run $MIX, whose variables are its own, and return P(i) by class label."""
    control = code.control
    if "MIX" not in control.texts:
        return {}
    code.run_record("MIX")
    variables, code.variables = code.variables, {}
    code.assigning_records.clear()
    count = code.resolve_ref(variables.get("NSPOP", ZERO))
    if not (isinstance(count, Number) and count.value in range(2, limits.MAX_CLASSES + 1)):
        hint = f"Set NSPOP to a number from 2 to {limits.MAX_CLASSES}."
        raise control.make_refusal("MIX", "NSPOP", hint)
    code.class_count = int(count.value)
    probabilities = {}
    for number in range(1, code.class_count + 1):
        value = variables.get(f"P({number})") or variables.get(f"MIXP({number})")
        if value is None:
            control.add_error("MIX", "", f"$MIX does not define P({number})", "Define it.")
        elif any(ref.kind not in ("population", "definition") for ref in code.collect_refs(value)):
            hint = "A class probability may depend only on THETA, and not on data."
            control.add_refusal("MIX", f"P({number})", hint)
        probabilities[f"class{number}"] = value or ZERO
    return probabilities


def replace_class_number(code: Interpreter, labels: list[str]) -> None:
    """Replace MIXNUM with tests of the class, which keep the name of its placeholder."""
    tests = [make_call("==", CLASS_NUMBER, Label(label)) for label in labels]

    def replace_node(expr: Expr) -> Expr | None:
        match expr:
            case Call(operator, (left, Number() as right)) if (
                left == CLASS_NUMBER and operator in _COMPARISONS
            ):
                selected: list[Expr] = [
                    test
                    for number, test in enumerate(tests, 1)
                    if fold_call(operator, Number(float(number)), right) == ONE
                ]
                return join_conditions("or", selected)
            case Ref() if expr == CLASS_NUMBER:
                value: Expr = Number(float(len(tests)))
                for number in range(len(tests) - 1, 0, -1):
                    value = make_call("if", tests[number - 1], Number(float(number)), value)
                return value
        return None

    code.rewrite_definitions(replace_node)
