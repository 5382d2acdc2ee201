"""Data-dependent analysis: whether IF branches cover every record, and the occasion column."""

from dataclasses import replace

import numpy as np

from stangen.model import tree
from stangen.model.computed_columns import FIRST_RECORD
from stangen.model.tree import ZERO, Call, Expr, Number, Ref, rewrite_tree
from stangen.nonmem.carried import CarriedVariables
from stangen.nonmem.code import (
    CLASS_NUMBER,
    INITIALIZATION_FLAG,
    Interpreter,
    get_carried_name,
    get_default_ref,
    is_unset,
    make_eta_ref,
)
from stangen.nonmem.conditions import simplify_condition
from stangen.nonmem.equations import strip_version
from stangen.nonmem.estimates import CovarianceBlock, Estimate, make_theta_ref
from stangen.nonmem.intervals import INTERVAL_BOUNDS, TRUNCATION_BOUNDS
from stangen.nonmem.priors import build_priors, convert_to_sd


def resolve_placeholders(code: Interpreter, dynamics: list[Expr], observation: Expr) -> None:
    """Translate each unset variable that the model reads, and record a refusal for all else."""
    read = _find_read_placeholders(code, dynamics, observation)[0]
    random_names = _find_random_variables(code)
    zeroed = {get_default_ref(name) for name, is_zeroed in random_names.items() if is_zeroed}
    code.replace_refs(dict.fromkeys(zeroed & read, ZERO))
    carried = sorted(set(map(get_carried_name, read)) - random_names.keys())
    CarriedVariables(code, dynamics, observation).translate_variables(carried)
    # A condition on a carried variable is now one on a column.
    read, unread = _find_read_placeholders(code, dynamics, observation)
    for condition, observed in unread:
        code.refuse_rows(condition, observed=observed)
    for ref in code.collect_refs(*dynamics, observation):
        if ref in code.refusals and (ref in read or not is_unset(ref)):
            code.control.refusals.append(code.refusals[ref])

    def reads_unset(expr: Expr) -> bool:
        return any(is_unset(ref) for ref in code.collect_refs(expr))

    def prune_branch(expr: Expr) -> Expr | None:
        match expr:
            case Call("if", (_, then, otherwise)) if reads_unset(then) != reads_unset(otherwise):
                return otherwise if reads_unset(then) else then
        return None

    code.rewrite_definitions(prune_branch)


def _find_random_variables(code: Interpreter) -> dict[str, bool]:
    """Whether each non-recursive random variable is 0 where all its conditions are false.

    That is NM-TRAN's rule. Its documentation leaves open whether it covers a test of NEWIND or
    A_0FLG. A recursive variable is one that the code reads before it assigns it.
    """
    refs = {ref for expr in code.definitions.values() for ref in tree.iter_references(expr)}
    is_zeroed: dict[str, bool] = {}
    for version, expr in code.definitions.items():
        name = strip_version(version)
        is_random = code.find_elements("ETA", expr) or code.find_elements("EPS", expr)
        if is_random and Ref("constant", f"unset {name}") not in refs:
            is_branch = isinstance(expr, Call) and expr.function == "if"
            tested = code.collect_refs(*expr.arguments[:1]) if isinstance(expr, Call) else {}
            is_initialization = is_branch and {FIRST_RECORD, INITIALIZATION_FLAG} & tested.keys()
            is_reserved = name in ("Y", *TRUNCATION_BOUNDS, *INTERVAL_BOUNDS)
            is_zeroed[name] = is_zeroed.get(name, True) and not (is_initialization or is_reserved)
    return is_zeroed


def _list_class_values(code: Interpreter) -> list[dict[Expr, Expr]]:
    return [{CLASS_NUMBER: Number(number + 1.0)} for number in range(code.class_count)]


def _find_read_placeholders(
    code: Interpreter, dynamics: list[Expr], observation: Expr
) -> tuple[set[Ref], list[tuple[Expr, bool]]]:
    """Return the unset references that some record reads, and where the others would be read.

    Each of the latter is a condition, and whether it applies only to observations.
    """
    read: set[Ref] = set()
    unread: dict[tuple[Expr, bool], None] = {}
    roots = [*((root, False) for root in dynamics), (observation, True)]
    if classes := _list_class_values(code):
        roots = [
            (code.substitute_values(x, values), flag) for x, flag in roots for values in classes
        ]
    for expr, observed in roots:
        for ref in filter(is_unset, code.collect_refs(expr)):
            condition = simplify_condition(code, code.build_read_condition(expr, ref))
            if code.data.cells is None or code.has_rows(condition, observed=observed):
                read.add(ref)
            else:
                unread[code.inline_refs(condition), observed] = None
    return read, list(unread)


def merge_occasions(code: Interpreter, block: CovarianceBlock, exprs: list[Expr]) -> str | None:
    """Merge the copies of a SAME block, and return the column that selects among them."""
    first_copy: dict[Expr, Expr] = {
        make_eta_ref(number): make_eta_ref(first)
        for copy in block.copies
        for number, first in zip(copy, block.copies[0], strict=True)
    }
    copy_of = {make_eta_ref(n): index for index, copy in enumerate(block.copies) for n in copy}

    def find_copies(*roots: Expr) -> set[int]:
        return {copy_of[ref] for ref in code.collect_refs(*roots) if ref in copy_of}

    def merge_copies(expr: Expr) -> Expr:
        return rewrite_tree(expr, first_copy.get)

    if not find_copies(*exprs):
        return None
    columns = [ref for ref in code.collect_refs(*exprs) if ref.kind == "column"]
    # A subject is in one class, so the classes may share one copy.
    selectors: dict[str | None, list[dict[Expr, Expr]]] = {None: _list_class_values(code)}
    for column in columns if code.data.cells is not None else ():
        levels = np.unique(code.data.evaluate_rows(column))
        if len(levels) <= 2 * len(block.copies):
            selectors[column.name] = [{column: Number(float(level))} for level in levels]
    for selector, rows in selectors.items():
        used = [find_copies(*(code.substitute_values(e, row) for e in exprs)) for row in rows]
        if not rows or max(map(len, used)) > 1 or len(set().union(*used)) < sum(map(len, used)):
            continue
        simplified = {}
        for name, expr in code.definitions.items():
            if any(ref in first_copy for ref in code.collect_refs(*tree.iter_references(expr))):
                cases = (code.substitute_values(expr, row) for row in rows)
                values = {merge_copies(code.resolve_ref(case)) for case in cases}
                is_single_eta = len(values) == 1 and values <= set(first_copy)
                simplified[name] = values.pop() if is_single_eta else merge_copies(expr)
        code.definitions |= simplified
        return selector if len(rows) > 1 else None
    has_prior = block.inverse_wishart is not None
    if code.data.cells is not None and block.size == 1 and not has_prior:
        _share_sd(code, block)
        return None
    hint = "Select them by one column, as in IF (OCC.EQ.1) IOV = ETA(3)."
    if code.data.cells is None:
        hint = f"Put the data at {code.data.path}."
    cause = "no column identifies the occasions of this SAME block, so it cannot be translated"
    code.control.add_error("OMEGA", "SAME", cause, hint)
    return None


def _share_sd(code: Interpreter, block: CovarianceBlock) -> None:
    """Replace each copy of a SAME block of one ETA with their SD times a standard normal effect."""
    estimates, numbers = code.estimates, [copy[0] for copy in block.copies]
    sd = convert_to_sd(block.get_variance(0))
    prior = None if sd.is_fixed else build_priors(sd, is_sd=True)["weak"]
    estimates.thetas.append(replace(sd, comment=f"SD_ETA{numbers[0]}", prior=prior))
    theta = make_theta_ref(len(estimates.thetas))
    code.replace_refs({ref: tree.multiply(theta, ref) for ref in map(make_eta_ref, numbers)})
    index = next(index for index, other in enumerate(estimates.omegas) if other is block)
    estimates.omegas[index : index + 1] = [
        CovarianceBlock([copy], {(0, 0): Estimate(1.0, is_fixed=True)}) for copy in block.copies
    ]
