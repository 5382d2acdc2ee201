"""Discontinuities in derivatives: comparisons, `if`, `min`, `max` and `abs` that vary with time.

A switch that is piecewise linear in `t` or `tad` has known switch times, which become breakpoints.
Its condition is then constant in each interval, and reads the clock at the interval's midpoint.
Any other switch is located by the step control of an adaptive solver.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice, product

from stangen.model import tree
from stangen.model.dose_history import is_clock
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Compartment, Model
from stangen.model.structure import linear
from stangen.model.structure.linear import find_referenced_states, is_time_dependent
from stangen.model.structure.signs import find_unproven_sign_factor, split_terms, stays_nonnegative
from stangen.model.tree import ONE, TIME, ZERO, Call, Expr, Number, Ref, make_call
from stangen.spec.expression import COMPARISONS

MONITOR_STATE = "switch monitor"  # the space keeps it apart from every name of a spec
MAX_BRANCHES = 64
MAX_FLOOR = 1e-6  # max(x, c) with a smaller c only guards against rounding
_LOGICAL = ("and", "or", "not")
_KINKS = ("min", "max", "abs")
_CLOCK_STATE = Ref("state", "t")


@dataclass(frozen=True)
class _Switch:
    """`node` is not smooth where `left` crosses `right`."""

    node: Call
    left: Expr
    right: Expr

    @property
    def difference(self) -> Expr:
        return tree.subtract(self.left, self.right)


def resolve_switches(model: Model, states: Collection[str]) -> Model:
    """The same model, prepared so that no solver steps over a switch in these states."""
    if model.switch_times or MONITOR_STATE in states:
        return model
    switch_times: list[Expr] = []
    monitored: list[_Switch] = []
    frozen_conditions: set[Expr] = set()
    derivatives = [c.derivative for c in model.compartments if c.name in states]
    for switch in dict.fromkeys(s for expr in derivatives for s in _find_switches(model, expr)):
        if (times := _solve_switch_times(model, switch.difference)) is not None:
            switch_times += times
            if switch.node.function not in _KINKS:
                frozen_conditions.add(switch.node)
        elif not _is_sign_guard(model, switch):
            monitored.append(switch)
    if not (switch_times or frozen_conditions or monitored):
        return model

    def freeze_expression(expr: Expr) -> Expr:
        return _freeze_conditions(model, expr, frozen_conditions)

    compartments = tuple(
        replace(c, derivative=freeze_expression(c.derivative)) if c.name in states else c
        for c in model.compartments
    )
    solver = model.solver
    if monitored:
        rate = freeze_expression(tree.sum_terms(_build_monitor_rate(model, s) for s in monitored))
        compartments += (Compartment(MONITOR_STATE, None, rate, ZERO, None),)
        solver = replace(solver, method="rk45") if solver.is_automatic else solver
    # An error model is evaluated at its records, not between them.
    errors = [endpoint.error for endpoint in model.endpoints if endpoint.error]
    at_records = [expr for error in errors for expr in (*error.arguments, error.df)]
    ranges = tuple(
        r if r.expr in at_records else replace(r, expr=freeze_expression(r.expr))
        for r in model.ranges
    )
    model = replace(model, compartments=compartments, ranges=ranges, solver=solver)
    return replace(model, switch_times=tuple(dict.fromkeys(switch_times)))


def _expand_definition(model: Model, expr: Expr) -> Expr:
    while isinstance(expr, Ref) and expr.kind == "definition":
        expr = model.definitions[expr.name].expr
    return expr


def _inline_time_dependent(model: Model, expr: Expr) -> Expr:
    """Inline the definitions that vary between records. A truth value becomes a comparison."""
    if not is_time_dependent(model, expr):
        return expr
    expr = _expand_definition(model, expr)
    if not isinstance(expr, Call):
        return expr
    arguments = [_inline_time_dependent(model, argument) for argument in expr.arguments]
    truth_count = 1 if expr.function == "if" else len(arguments) * (expr.function in _LOGICAL)
    for index, argument in enumerate(arguments[:truth_count]):
        is_boolean = isinstance(argument, Call) and argument.function in (*COMPARISONS, *_LOGICAL)
        if not is_boolean and is_time_dependent(model, argument):
            arguments[index] = make_call("!=", argument, ZERO)
    return make_call(expr.function, *arguments)


def _find_switches(model: Model, expr: Expr) -> Iterator[_Switch]:
    pending = [_inline_time_dependent(model, expr)]
    while pending:
        node = pending.pop()
        if isinstance(node, Call) and is_time_dependent(model, node):
            pending += node.arguments[::-1]
            if node.function in (*COMPARISONS, *_KINKS):
                yield _Switch(node, *(*node.arguments, ZERO)[:2])
            elif node.function == "floor":  # it jumps where its argument is an integer
                phase = tree.multiply(Number(math.pi), node.arguments[0])
                yield _Switch(node, make_call("sin", phase), ZERO)


def _list_branches(model: Model, expr: Expr) -> Iterator[Expr]:
    """Every smooth expression that this one equals over some interval, and maybe others."""
    if not isinstance(expr, Call) or not is_time_dependent(model, expr):
        yield expr
    elif expr.function in (*COMPARISONS, *_LOGICAL):
        yield from (ZERO, ONE)
    elif expr.function in ("min", "max", "if"):
        for argument in expr.arguments[-2:]:
            yield from _list_branches(model, argument)
    elif expr.function == "abs":
        for branch in _list_branches(model, expr.arguments[0]):
            yield from (branch, tree.negate(branch))
    else:
        choices = (islice(_list_branches(model, a), MAX_BRANCHES + 1) for a in expr.arguments)
        yield from (Call(expr.function, arguments) for arguments in product(*choices))


def _solve_switch_times(model: Model, difference: Expr) -> list[Expr] | None:
    """Times that include every zero crossing; None unless it is piecewise linear in time."""
    branches = list(islice(_list_branches(model, difference), MAX_BRANCHES + 1))
    if find_referenced_states(model, difference) or len(branches) > MAX_BRANCHES:
        return None
    times = []
    for branch in branches:
        # A tad is 0 before the first dose, and then runs from the latest dose.
        clocks = list(dict.fromkeys(filter(is_clock, tree.iter_references(branch))))
        choices = [
            [_CLOCK_STATE]
            if clock == TIME
            else [tree.subtract(_CLOCK_STATE, Ref("dose_time", clock.name)), ZERO]
            for clock in clocks
        ]
        for values in product(*choices):
            substitutions: dict[Expr, Expr] = dict(zip(clocks, values, strict=True))
            in_clock_state = tree.rewrite_tree(branch, substitutions.get)
            form = linear.extract_linear_form(model, in_clock_state, [_CLOCK_STATE.name])
            if form is None:
                return None
            slope = tree.sum_terms(form.coefficients.get(_CLOCK_STATE.name, ()))
            if not any(tree.iter_references(slope)):
                slope = Number(float(evaluate_expression(model, slope, {})))
            else:
                slope = tree.add(slope, Number(1e-100))  # a covariate may make it 0
            if slope == Number(-1):
                times.append(tree.sum_terms(form.source))
            elif slope != ZERO:
                times.append(tree.divide(tree.sum_terms(map(tree.negate, form.source)), slope))
    return times


def _freeze_conditions(model: Model, expr: Expr, conditions: Collection[Expr]) -> Expr:
    """These comparisons read their clocks at the midpoint of the current interval."""

    def read_midpoint(part: Expr) -> Expr | None:
        return Ref("midpoint", part.name) if isinstance(part, Ref) and is_clock(part) else None

    def freeze_part(part: Expr) -> Expr | None:
        if not any(switch.node in conditions for switch in _find_switches(model, part)):
            return part
        if isinstance(part, Ref):
            return tree.rewrite_tree(_expand_definition(model, part), freeze_part)
        inlined = _inline_time_dependent(model, part)
        if inlined in conditions:
            return tree.rewrite_tree(inlined, read_midpoint)
        assert isinstance(inlined, Call)
        if inlined.function == "if" and _has_limited_domain(model, inlined):
            return part  # the condition guards its branch, which rounding could otherwise leave
        if inlined.function in ("if", *_LOGICAL):
            arguments = (tree.rewrite_tree(argument, freeze_part) for argument in inlined.arguments)
            return make_call(inlined.function, *arguments)
        return None

    return tree.rewrite_tree(expr, freeze_part)


def _has_limited_domain(model: Model, expr: Expr) -> bool:
    if not isinstance(expr, Call):
        return False
    if expr.function in ("^", "sqrt", "log", "log10"):
        base = expr.arguments[0]
        reads_clock = any(map(is_clock, tree.iter_references(base)))
        if reads_clock and find_unproven_sign_factor(model, base):
            return True
    return any(_has_limited_domain(model, argument) for argument in expr.arguments)


def _is_sign_guard(model: Model, switch: _Switch) -> bool:
    """Whether the switch only tests against 0 a value that does not cross it."""
    is_kink = switch.node.function in _KINKS
    max_floor = MAX_FLOOR if is_kink else 0
    return any(
        isinstance(floor, Number)
        and abs(floor.value) <= max_floor
        and find_unproven_sign_factor(model, value) is None
        and (is_kink or stays_nonnegative(model, find_referenced_states(model, value)))
        for value, floor in ((switch.left, switch.right), (switch.right, switch.left))
    )


def _build_monitor_rate(model: Model, switch: _Switch) -> Expr:
    """1 / the relative distance to the switch, up to 1e4.

    Integrating it keeps an adaptive solver's steps short near the switch, so that the solver
    samples even a brief excursion past a threshold.
    """
    difference = find_unproven_sign_factor(model, switch.difference) or switch.difference
    squares = [make_call("^", term, Number(2)) for term in split_terms(model, difference)]
    scale = tree.add(tree.sum_terms(squares), ONE if len(squares) == 1 else Number(1e-100))
    distance = tree.add(make_call("^", difference, Number(2)), tree.multiply(Number(1e-8), scale))
    return make_call("sqrt", tree.divide(scale, distance))
