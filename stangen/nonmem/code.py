"""Symbolic execution of NONMEM's abbreviated code: each assignment becomes an equation."""

import math
import re
from collections.abc import Callable
from functools import partial, reduce

from stangen.errors import SpecError
from stangen.model import tree
from stangen.model.computed_columns import FIRST_RECORD, make_previous_ref
from stangen.model.tree import ONE, TIME, ZERO, Call, Expr, Number, Ref, make_call, negate
from stangen.nonmem.conditions import simplify_condition
from stangen.nonmem.control import DEFAULT_HINT, ControlStream, ParseTree, get_subtrees
from stangen.nonmem.dataset import Dataset
from stangen.nonmem.equations import Equations, fold_call, select_condition
from stangen.nonmem.estimates import (
    CovarianceBlock,
    Estimate,
    Estimates,
    find_block,
    list_comments,
    list_labels,
    make_theta_ref,
)
from stangen.nonmem.reserved import is_assignable
from stangen.nonmem.syntax import FUNCTION_ALIASES
from stangen.nonmem.verbatim import classify_verbatim_lines

_OPERATORS = {
    **{"add_op": "+", "sub_op": "-", "mul_op": "*", "div_op": "/", "pow_op": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"land": "and", "lor": "or"},
}
_FUNCTIONS = {
    **{name: name for name in ("exp", "log", "log10", "sqrt", "sin", "cos", "abs")},
    "loggamma": "lgamma",
    "phi": "Phi",
}
_ESTIMATION_STEP_VALUES = {
    "ICALL": Number(2.0),
    **dict.fromkeys(("NPDE_MODE", "COMACT", "PRED_IGNORE_DATA_TEST"), ZERO),
}
# A_0FLG, which is 1 on a subject's first record and on reset records.
INITIALIZATION_FLAG = Ref("column", "A_0FLG")
CLASS_NUMBER = Ref("constant", "MIXNUM")
_NEWIND = Ref("constant", "refused NEWIND")
# The values of CALLFL that the calling protocol phrases stand for
_PROTOCOL_PHRASES = {
    "NON-?EVENT|ADDITIONAL|LAGGED": -2,
    "EVERY": -1,
    "NEW|OBS": 0,
    "ONCE|IND|IR": 1,
}
_PROTECTED_MINIMUM = Number(2.8e-103)  # what NONMEM's protected functions put in place of zero

type Variables = dict[str, Expr]


def make_eta_ref(number: int) -> Ref:
    return Ref("effect", f"ETA({number})")


def get_subscript(ref: Ref) -> int:
    return int(ref.name.partition("(")[2][:-1])


def is_element_of(expr: Expr, kind: str) -> bool:
    """Whether `expr` is a reference to an element of `kind`: THETA, ETA, EPS or SIGMA."""
    return isinstance(expr, Ref) and expr.name.startswith(f"{kind}(")


def is_unset(expr: Expr) -> bool:
    return isinstance(expr, Ref) and expr.name.startswith("unset ")


def get_carried_name(expr: Expr) -> str:
    """The variable whose previous value an unset reference stands for."""
    assert isinstance(expr, Ref)
    return expr.name.split()[-1]


def get_default_ref(name: str) -> Ref:
    """The value of `name` where no branch of an IF assigns it."""
    return Ref("constant", f"unset default {name}")


def _build_odd_extension(value: Expr, build: Callable[[Expr], Expr]) -> Expr:
    """build(x) for x >= 0, and -build(-x) otherwise: Fortran rounds towards 0."""
    return fold_call("if", fold_call(">=", value, ZERO), build(value), negate(build(negate(value))))


def _build_truncation(value: Expr) -> Expr:
    return _build_odd_extension(value, partial(fold_call, "floor"))


def _build_remainder(dividend: Expr, divisor: Expr) -> Expr:
    return _build_odd_extension(dividend, lambda x: fold_call("mod", x, fold_call("abs", divisor)))


class Interpreter(Equations):
    def __init__(
        self,
        control: ControlStream,
        data: Dataset,
        estimates: Estimates,
        states: list[str],
        *,
        is_single_subject: bool,
    ) -> None:
        super().__init__()
        self.control, self.data, self.estimates, self.states = control, data, estimates, states
        self.variables: Variables = {}
        # By placeholder. An unsupported construct is an error only if the model depends on it.
        self.refusals: dict[Ref, SpecError] = {}
        # The terms of the spec's `data.refuse`, by whether they apply only to observations
        self._refused_rows: dict[bool, list[Expr]] = {False: [ZERO], True: [ZERO]}
        self.unobserved_compartments: list[Expr] = []  # the CMT tests that F leaves out
        self.record = self.record_text = ""
        self.is_single_subject = is_single_subject  # then ETA is the residual error
        self.class_count = 0  # NSPOP
        self.protocols: dict[str, int] = {}  # CALLFL, by record
        self.assigning_records: dict[str, set[str]] = {}  # by variable
        declarations = re.findall(r"\b(?:INTEGER|DOWHILE)\s+(\w+)", control.get_text("ABBREVIATED"))
        self._integer_names = set(declarations)
        self._verbatim_values: Variables = {}
        self._correlated_etas: dict[int, Expr] = {}
        self._call_condition: Expr | None = None  # where $PK is called, if not on every record
        is_reset = make_call(">=", Ref("column", "EVID"), Number(3.0))
        data.computed.add_column(INITIALIZATION_FLAG.name, make_call("or", FIRST_RECORD, is_reset))
        self.replacements: dict[str, str] = {}
        for kind, record, labels in (
            ("THETA", "THETA", [theta.comment for theta in estimates.thetas]),
            ("ETA", "OMEGA", list_comments(estimates.omegas)),
            ("EPS", "SIGMA", list_comments(estimates.sigmas)),
        ):
            for number, label in enumerate(labels, 1):
                if label in list_labels(control, record):
                    self.replacements.setdefault(f"{kind}({label})", f"{kind}({number})")

    def run_record(self, record: str) -> None:
        self.record, self.record_text = record, self.control.get_text(record)
        self._read_protocol()
        assigned, refused = classify_verbatim_lines(self.record_text)
        for line in refused:
            self.control.add_error(record, line, f"verbatim code in ${record} cannot be translated")
        for name in assigned:
            self._verbatim_values[name] = ref = Ref("constant", f"refused verbatim {name}")
            cause = f"verbatim code that assigns {name} cannot be translated"
            self.refusals[ref] = self.control.make_error(record, name, cause)
        if re.search(r"\bPRED_IGNORE_DATA\b", self.record_text):
            self._run_ignore_pass()
        for parsed_record in self.control.get_records(record):
            self._run_statements(parsed_record.root, self.variables)

    def _read_protocol(self) -> None:
        """Read CALLFL, or the phrase in parentheses that stands for it."""
        protocol, word = -1, "CALLFL"
        if match := re.search(r"\bCALLFL\s*=\s*([-+]?\d+)", self.record_text):
            protocol = int(match[1])
        elif match := re.match(r"\s*\((.*?)\)", self.record_text):
            word = match[1]
            matches = (x for phrase, x in _PROTOCOL_PHRASES.items() if re.search(phrase, word))
            protocol = next(matches, -1 if not word.strip() else 2)
        if protocol not in ((-2, -1, 0, 1) if self.record == "PK" else (-1, 0)):
            self.control.add_refusal(self.record, word)
        self.protocols[self.record] = protocol
        is_new_time = make_call("!=", Ref("column", "TIME"), make_previous_ref("TIME"))
        conditions: dict[int, Expr] = {
            1: FIRST_RECORD,
            0: make_call("or", FIRST_RECORD, is_new_time),
        }
        self._call_condition = conditions.get(protocol) if self.record == "PK" else None

    def _run_ignore_pass(self) -> None:
        """NONMEM's first pass over the data drops the rows where PRED_IGNORE_DATA is not 0."""
        variables: Variables = {"ICALL": Number(-1.0), "PRED_IGNORE_DATA_TEST": ONE}
        variables["PRED_IGNORE_DATA"] = ZERO
        for record in self.control.get_records(self.record):
            self._run_statements(record.root, variables)
        match value := self.inline_refs(variables["PRED_IGNORE_DATA"]):
            case _ if self.record not in ("PK", "PRED") or not self.is_data_only(value):
                self.control.add_refusal(self.record, "PRED_IGNORE_DATA")
            case Call("if", (condition, Number(1), Number(0))):
                self.data.ignore_rows(condition)
            case _ if value != ZERO:
                self.data.ignore_rows(fold_call("!=", value, ZERO))

    def find_variable(self, *names: str) -> Expr | None:
        """The value of the first of `names` that the code or the data define."""
        for name in names:
            if name in self.variables or self.data.is_usable(name):
                return self._resolve_symbol(name, self.variables)
        return None

    def find_elements(self, kind: str, *exprs: Expr) -> list[Ref]:
        """The elements of `kind`, such as EPS, that `exprs` depend on."""
        return [ref for ref in self.collect_refs(*exprs) if is_element_of(ref, kind)]

    def get_theta(self, ref: Ref) -> Estimate:
        return self.estimates.thetas[get_subscript(ref) - 1]

    def has_rows(self, condition: Expr, *, observed: bool) -> bool:
        return bool(self.data.evaluate_rows(self.inline_refs(condition), observed=observed).any())

    def refuse_rows(self, condition: Expr, *, observed: bool) -> None:
        """Add `condition`, which no row of the run's data meets, to the spec's `data.refuse`."""
        self._refused_rows[observed].append(self.inline_refs(condition))

    def build_refuse_condition(self) -> Expr:
        any_row, observation = (
            simplify_condition(self, reduce(partial(fold_call, "or"), dict.fromkeys(conditions)))
            for conditions in self._refused_rows.values()
        )
        items = (make_call("==", Ref("column", item), ZERO) for item in ("EVID", "MDV"))
        return fold_call("or", any_row, fold_call("and", make_call("and", *items), observation))

    def _run_statements(self, block: ParseTree, variables: Variables) -> None:
        for node in get_subtrees(block):
            if node.rule == "statement":
                self._run_statement(get_subtrees(node)[0], variables)

    def _run_statement(self, node: ParseTree, variables: Variables) -> None:
        if node.rule == "assignment":
            target, value = get_subtrees(node)
            name = self._normalize_name(target)
            self._assign_variable(name, self._translate_expression(value, variables), variables)
        elif node.rule == "logical_if":
            self._run_branches([node], variables)
        elif node.rule == "block_if":
            self._run_branches(get_subtrees(node)[:-1], variables)
        elif node.rule == "exit":
            variables["EXIT"] = self.add_definition("EXIT", ONE)
        elif node.rule == "return" and "PRED_IGNORE_DATA_TEST" in variables:
            variables["RETURN"] = ONE
        else:
            self.control.add_refusal(self.record, re.split(r"\s*[(\d]", str(node).strip())[0])

    def _assign_variable(self, name: str, value: Expr, variables: Variables) -> None:
        if (name == "PRED_IGNORE_DATA" and "RETURN" in variables) or not is_assignable(
            name, self.control.get_text("ABBREVIATED")
        ):
            self.control.add_refusal(self.record, name)
        if name.partition("(")[0] in self._integer_names:
            value = _build_truncation(value)
        self.assigning_records.setdefault(name, set()).add(self.record)
        variables[name] = self.add_definition(name, self._verbatim_values.get(name, value))

    def _run_branches(self, branches: list[ParseTree], variables: Variables) -> None:
        if not branches:
            return
        branch, test = branches[0], branches[0].find("bool_expr")
        condition = self._translate_condition(test, variables) if test else ONE
        if condition == ZERO and "ICALL" in str(test):
            self._refuse_data_edits(branch, test, variables)
        then, otherwise = dict(variables), dict(variables)
        if condition != ZERO and branch.rule == "logical_if":
            self._run_statement(get_subtrees(branch)[-1], then)
        elif condition != ZERO:
            self._run_statements(branch, then)
        if condition != ONE:
            self._run_branches(branches[1:], otherwise)
        if isinstance(condition, Number):
            variables |= then if condition.value else otherwise
            return
        for name in then | otherwise:
            if then.get(name) != otherwise.get(name):
                values = [side.get(name) or self._get_default(name) for side in (then, otherwise)]
                variables[name] = self.add_definition(name, make_call("if", condition, *values))

    def _refuse_data_edits(self, block: ParseTree, test: ParseTree, variables: Variables) -> None:
        """An initialization block, run when ICALL is 0 or 1, may rewrite the data set."""
        initializations = (variables | {"ICALL": icall} for icall in (ZERO, ONE))
        if all(self._translate_expression(test, values) == ZERO for values in initializations):
            return
        for node in block.tree_walk():
            if node.rule == "assignable" and self._normalize_name(node) in self.data.labels:
                hint = "Transform the column in the data file."
                self.control.add_refusal(self.record, self._normalize_name(node), hint)

    def _get_default(self, name: str) -> Expr:
        value = self._get_value(name, {})
        if not isinstance(value, Ref):
            return value
        self.refusals[get_default_ref(name)] = self.refusals[value]
        return get_default_ref(name)

    def _get_value(self, name: str, variables: Variables) -> Expr:
        """The value of `name`. NONMEM carries an unassigned one over from the previous record."""
        if name in variables:
            return variables[name]
        if name in ("F_FLAG", "EXIT") or name.startswith("A_0("):
            return ZERO
        ref = Ref("constant", f"unset {name}")
        cause = f"{name} is not set on every record before it is used, so it cannot be translated"
        hint = (
            "Set it on every record. A value is carried from the previous record only if it "
            "depends on no ETA, compartment or earlier estimated value."
        )
        if self.data.cells is None:
            hint += f" If the data do so already, put them at {self.data.path}."
        self.refusals.setdefault(ref, self.control.make_error(self.record, name, cause, hint))
        return ref

    def defer_refusal(self, word: str, hint: str = DEFAULT_HINT) -> Ref:
        """A placeholder for `word`, which is refused only if the model depends on it."""
        ref = Ref("constant", f"refused {word}")
        self.refusals.setdefault(ref, self.control.make_refusal(self.record, word, hint))
        return ref

    def _normalize_name(self, node: ParseTree) -> str:
        name = re.sub(r"[\s&]", "", str(node))
        name = self.replacements.get(name, name)
        stem, _, index = name.removesuffix(")").partition("(")
        if stem == "A_INITIAL":
            stem, name = "A_0", f"A_0({index})"
        if stem in ("A", "A_0", "DADT") and index.lower() in self.states:
            return f"{stem}({self.states.index(index.lower()) + 1})"
        return name

    def _resolve_symbol(self, name: str, variables: Variables) -> Expr:
        if name in variables:
            return variables[name]
        if name in self._verbatim_values:
            return self._verbatim_values[name]
        if self.data.is_usable(name) or name in ("EVID", "MDV"):
            label = self.data.labels[name] if self.data.is_usable(name) else name
            return self._read_column(Ref("column", label), variables)
        if name in self.control.replacements.selections:
            return self._select_element(name, variables)
        if indexed := re.fullmatch(r"(\w+)\((\d+)(?:,\2)?\)", name):
            return self._resolve_element(indexed[1], int(indexed[2])) or self.defer_refusal(name)
        if name == "T" and self.record == "DES":
            return TIME
        if name == "MIXNUM" and self.class_count:
            return CLASS_NUMBER
        if name == "A_0FLG":
            return self._read_column(INITIALIZATION_FLAG, variables)
        if name in _ESTIMATION_STEP_VALUES:
            return _ESTIMATION_STEP_VALUES[name]
        is_assigned = re.search(rf"\b{re.escape(name)}\s*=(?!=)", self.record_text)
        return self._get_value(name, variables) if is_assigned else self.defer_refusal(name)

    def _read_column(self, column: Ref, variables: Variables) -> Expr:
        """$PK holds the items of the record with which it was last called."""
        if self._call_condition is None or "PRED_IGNORE_DATA_TEST" in variables:
            return column
        suffix = "FIRST" if self._call_condition == FIRST_RECORD else "AT_NEW_TIME"
        return self.data.hold_column(column, self._call_condition, suffix)

    def _select_element(self, name: str, variables: Variables) -> Expr:
        """ETA(OCC) or ETA(OCC_CL), where REPLACE lists the element for each value of OCC."""
        kind, _, label = name.removesuffix(")").partition("(")
        labels = [label, *label.split("_", 1), *label.rsplit("_", 1)]
        if not (item := next(filter(self.data.is_usable, labels), None)):
            return self.defer_refusal(name)
        column = self._resolve_symbol(item, variables)
        value: Expr = ZERO
        for level, number in reversed([*enumerate(self.control.replacements.selections[name], 1)]):
            element = self._resolve_symbol(f"{kind}({number})", variables) if number else ZERO
            value = fold_call("if", make_call("==", column, Number(float(level))), element, value)
        return self.add_definition(f"{kind}_{label}", value)

    def _resolve_element(self, kind: str, number: int) -> Expr | None:
        if kind == "ETA" and self.is_single_subject:
            kind = "EPS"
        if kind == "THETA" and 0 < number <= len(self.estimates.thetas):
            return make_theta_ref(number)
        if kind == "A" and self.record != "PK" and 0 < number <= len(self.states):
            return Ref("state", self.states[number - 1])
        blocks = self.estimates.omegas if kind == "ETA" else self.estimates.sigmas
        location = find_block(blocks, number)
        if kind not in ("ETA", "EPS", "ERR", "SIGMA") or not location:
            return None
        variance = location[0].get_variance(location[1])
        if any(row == location[1] for row, _ in location[0].loadings):
            return self._build_correlated_eta(number, *location)
        if variance.is_fixed and variance.value == 0:
            return ZERO
        if kind == "SIGMA":
            return make_call("^", self.build_residual_sd(number), Number(2.0))
        return make_eta_ref(number) if kind == "ETA" else Ref("constant", f"EPS({number})")

    def _build_correlated_eta(self, number: int, block: CovarianceBlock, position: int) -> Expr:
        if number not in self._correlated_etas:
            terms = [
                tree.multiply(loading, make_eta_ref(number - position + column))
                for (row, column), loading in block.loadings.items()
                if row == position
            ]
            value = tree.sum_terms([*terms, make_eta_ref(number)])
            self._correlated_etas[number] = self.add_definition(f"ETA{number}", value)
        return self._correlated_etas[number]

    def build_residual_sd(self, number: int) -> Expr:
        block, position = self.estimates.locate_sigma(number)
        if (variance := block.get_variance(position)).is_fixed:
            return Number(math.sqrt(variance.value))
        ref = Ref("population", f"SIGMA({block.copies[0][position]})")
        # An inverse-Wishart prior is on the variance, which is then the parameter.
        return make_call("sqrt", ref) if block.inverse_wishart else ref

    def _translate_condition(self, node: ParseTree, variables: Variables) -> Expr:
        """NEWIND is 0 or 1 on a subject's first record, and 2 on the others."""
        condition = self._translate_expression(node, variables)
        if _NEWIND not in self.collect_refs(condition) or self.is_single_subject:
            return condition
        cases = [self.substitute_values(condition, {_NEWIND: Number(n)}) for n in (0.0, 1.0, 2.0)]
        if cases[0] != cases[1]:
            return condition
        by_protocol = {1: cases[1], -1: select_condition(FIRST_RECORD, cases[1], cases[2])}
        return by_protocol.get(self.protocols[self.record], condition)

    def _translate_expression(self, node: ParseTree, variables: Variables) -> Expr:
        children = get_subtrees(node)
        translate = partial(self._translate_expression, variables=variables)
        match node.rule:
            case "number":
                return Number(float(str(node).replace("D", "E")))
            case "symbol":
                return self._resolve_symbol(self._normalize_name(node), variables)
            case "img" if function := FUNCTION_ALIASES.get(str(children[0]).strip()):
                return make_call(function, *map(translate, children[1:]))
            case "img" if children[0].rule == "mod":
                return _build_remainder(*map(translate, children[1:]))
            case "img":
                return self._translate_function(children[0], translate(children[1]))
            case "instruction_unary":
                value = translate(children[1])
                if children[0].rule == "lnot":
                    return fold_call("not", value)
                return negate(value) if children[0].rule == "neg_op" else value
            case "instruction_infix":
                left, right = map(translate, children[::2])
                operator = _OPERATORS[children[1].rule]
                if operator == "^" and children[0].rule == "number" and "-" in str(children[0])[:1]:
                    # Pharmpy's grammar reads -2**X as (-2)**X.
                    return negate(make_call("^", negate(left), right))
                if operator == "/" and (log_odds := self._match_log_odds(left, right)):
                    return make_call("inv_logit", log_odds)
                is_constant = isinstance(left, Number) and isinstance(right, Number)
                if is_constant and operator in "+-*/^":
                    return make_call(operator, left, right)
                return fold_call(operator, left, right)
        return translate(children[0])

    def _match_log_odds(self, numerator: Expr, denominator: Expr) -> Expr | None:
        """x, where the quotient is exp(x) / (1 + exp(x)): an ETA in x is not lognormal."""
        odds = self.resolve_ref(numerator)
        match odds, self.resolve_ref(denominator):
            case Call("exp", (log_odds,)), Call("+", terms):
                if {self.resolve_ref(term) for term in terms} == {ONE, odds}:
                    return log_odds
        return None

    def _translate_function(self, name: ParseTree, argument: Expr) -> Expr:
        match name.rule:
            case "exp" if argument == ZERO:
                return ONE
            case "pexp":
                return make_call("exp", make_call("min", argument, Number(100.0)))
            case "plog" | "plog10":
                return make_call(name.rule[1:], make_call("max", argument, _PROTECTED_MINIMUM))
            case "psqrt":
                return make_call("sqrt", make_call("max", argument, ZERO))
            case "pnp" | "png":
                return make_call(
                    "max", argument, _PROTECTED_MINIMUM if name.rule == "pnp" else ZERO
                )
            case "int":
                return _build_truncation(argument)
            case "phe":
                return make_call("min", argument, Number(100.0))
            case rule if rule in _FUNCTIONS:
                return make_call(_FUNCTIONS[rule], argument)
        return self.defer_refusal(str(name))
