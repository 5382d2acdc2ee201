"""The parts of the program's predict function, from individual parameters to observed rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stangen.codegen.data_variables import CodegenContext
from stangen.codegen.likelihood import EndpointEmitter
from stangen.codegen.scope import EmitScope
from stangen.codegen.stan_ir.expression import StanExpression, build_index_array, build_literal
from stangen.codegen.stan_ir.statements import Assignment, StatementList
from stangen.codegen.switches import declare_segment_ends
from stangen.codegen.templates import render_template
from stangen.model import tree
from stangen.model.model import Solver
from stangen.model.structure.analysis import list_endpoint_expressions
from stangen.model.structure.linear import find_referenced_states
from stangen.model.structure.signs import find_unproven_sign_factor
from stangen.model.tree import Expr
from stangen.schedule.plan import Plan
from stangen.schedule.stan_types import Index, StanType


@dataclass(frozen=True)
class PredictOutput:
    """One vector that a likelihood needs, and its index range in the result of `predict`."""

    name: str
    size: str
    index_range: StanExpression | None  # None if it is the only output


class Predictor:
    """The base of each backend's `predict` function: what the program's templates read."""

    template: str  # the function's body
    functions_template: str | None = None  # Stan functions that the body calls
    transformed_data_template: str | None = None
    transformed_data: Mapping[str, StanType] = {}  # the Stan type of each constant declared there
    parameters: Mapping[str, StanType] = {}  # the solver's own, declared after the model's
    outputs: list[PredictOutput]
    size: str

    def render_functions(self, scope: Mapping[str, object], types: Mapping[str, StanType]) -> str:
        """Return the functions that the body calls. They may read the variables in `types`."""
        return render_template(self.functions_template, scope) if self.functions_template else ""


def build_outputs(endpoints: Sequence[EndpointEmitter]) -> tuple[list[PredictOutput], str]:
    """Return the outputs of `predict`, and their total length."""
    vectors = [(name, rows.size) for rows in endpoints for name in rows.output_expressions]
    sizes = [size for _, size in vectors]
    outputs = [
        PredictOutput(name, size, build_index_range(sizes[: k + 1]) if sizes[1:] else None)
        for k, (name, size) in enumerate(vectors)
    ]
    return outputs, " + ".join(sizes) or "0"


def build_index_range(sizes: Sequence[str]) -> StanExpression:
    """Return the range of the last vector in a concatenation of vectors with these `sizes`."""
    first, last = " + ".join([*sizes[:-1], "1"]), " + ".join(sizes)
    return build_index_array(f"{first} : {last}", sizes[-1])


def create_segment_scope(context: CodegenContext) -> EmitScope:
    segments = EmitScope(
        context, "segment", "n_segments", select_rows=lambda s: s.layout.arrays["segment_row"]
    )
    model, plan = context.plan.model, context.plan
    segments.block.set_heading("Individual values in each segment")
    dependencies = collect_solver_dependencies(plan)
    for name, definition in model.definitions.items():
        ref = tree.Ref("definition", name)
        if ref in dependencies and definition.is_parameter and segments.is_constant_in_segment(ref):
            segments.emit_value(ref)
    if plan.estimated_switch_times:
        declare_segment_ends(segments)
    return segments


def emit_endpoint_outputs(
    rows: EndpointEmitter,
    segments: EmitScope,
    outputs: Sequence[PredictOutput],
    emit_amount: Callable[[EndpointEmitter, EmitScope, str], StanExpression],
) -> EmitScope:
    """Assign an endpoint's values to `predicted`."""
    segment = rows.declare_layout_data("segment", Index(upper="n_segments"))
    scope = EmitScope(
        rows.context,
        rows.name,
        rows.size,
        select_rows=rows.select_rows,
        segments=segments,
        from_segment=lambda value: value[segment],
        record_columns=[h.get_column("last_dose") for h in rows.context.plan.dose_histories],
        emit_state=lambda state: emit_amount(rows, scope, state),
        is_enclosed=True,
    )
    predicted = StanExpression("predicted", "n_predicted", is_autodiff=True)
    for output in outputs:
        if output.name in rows.output_expressions:
            value = scope.emit_vector(rows.output_expressions[output.name])
            target = predicted[output.index_range] if output.index_range else predicted
            scope.block.add(Assignment(target, value))
    return scope


def add_range_checks(
    segments: EmitScope,
    modifiers: Sequence[tuple[EmitScope, Expr]],
    observed: Sequence[tuple[EndpointEmitter, EmitScope]],
    solver_scope: EmitScope | None,
) -> None:
    """Reject a draw that makes a rate, volume, lag or SD negative, unless bounds rule that out."""
    plan = segments.context.plan
    model, solved_states, checked = plan.model, set(plan.structure.states), set()
    segments.block.set_heading("")
    if model.rejection is not None:
        sign = tree.make_call("if", model.rejection, tree.Number(-1.0), tree.ZERO)
        segments.require_non_negative(sign, "the spec's reject condition is true")
    for constraint in model.ranges:
        expr, lower, upper = constraint.expr, constraint.lower, constraint.upper
        # An SD or a dose modifier applies only to the rows that use it.
        owners = [scope for scope, modifier in modifiers if modifier == expr]
        owners += [s for rows, s in observed if expr in list_endpoint_expressions(rows.endpoint)]
        margins = {f"is below {lower:g}": tree.subtract(expr, tree.Number(lower))}
        if upper is not None:
            margins[f"is above {upper:g}"] = tree.subtract(tree.Number(upper), expr)
        for cause, margin in margins.items():
            factor = find_unproven_sign_factor(model, margin)
            if factor is None or not solved_states.issuperset(
                find_referenced_states(model, factor)
            ):
                continue
            if segments.is_constant_in_segment(factor):
                scopes = [segments]
            else:
                scopes = owners or [s for rows, s in observed if _is_in_scope(rows, s, factor)]
                if solver_scope and not owners and _is_known_between_records(segments, factor):
                    scopes.append(solver_scope)
            for scope in scopes:
                if (scope, factor) not in checked:
                    checked.add((scope, factor))
                    scope.require_non_negative(factor, f"{constraint.description} {cause}")


def _is_in_scope(rows: EndpointEmitter, scope: EmitScope, expr: Expr) -> bool:
    model = rows.context.plan.model
    available = model.collect_dependencies(list_endpoint_expressions(rows.endpoint))
    refs = model.collect_dependencies([expr])
    inputs = [ref for ref in refs if ref.kind in ("column", "effect")]
    if any(ref.kind == "midpoint" for ref in refs):
        return False
    return all(ref in available or scope.is_constant_in_segment(ref) for ref in inputs)


def _is_known_between_records(segments: EmitScope, expr: Expr) -> bool:
    """Whether the solved derivatives read every column and effect that `expr` reads."""
    plan = segments.context.plan
    refs = set(plan.model.collect_dependencies([expr])) - collect_solver_dependencies(plan)
    return not any(ref.kind in ("column", "effect") for ref in refs)


def collect_solver_dependencies(plan: Plan) -> set[tree.Ref]:
    solved = [c.derivative for c in plan.model.compartments if c.name in plan.structure.states]
    return set(plan.model.collect_dependencies(solved))


def format_solver_controls(solver: Solver) -> list[str]:
    """Return the tolerance and step-limit arguments of an adaptive ODE solver."""
    tolerances = map(build_literal, (solver.rel_tol, solver.abs_tol))
    return [*(tolerance.as_real().text for tolerance in tolerances), str(solver.max_steps)]


def create_start_scope(segments: EmitScope, size: str, block: StatementList) -> EmitScope:
    """Create the scope of the times at which compartments take their initial values."""
    context = segments.context
    return EmitScope(
        context,
        "start",
        size,
        block,
        segments=segments,
        from_segment=lambda value: value[context["start_segment"]],
        emit_time=lambda: context["start_time"],
    )
