"""Breakpoints at estimated switch times, which the program computes at each gradient."""

from stangen.codegen.scope import EmitScope
from stangen.codegen.stan_ir.expression import StanExpression, build_literal, call_library
from stangen.codegen.stan_ir.statements import Assignment, MatrixDeclaration

# Where a switch falls exactly on a record, an empty step would lose its part of the gradient.
SWITCH_ADVANCE = 1e-11


def declare_segment_ends(segments: EmitScope) -> None:
    """Declare `segment_end` and `segment_midpoint`. Each breakpoint ends one segment."""
    context, block = segments.context, segments.block
    exprs = context.plan.estimated_switch_times
    block.set_heading("Estimated switch times")
    times = [segments.emit_vector(expr) for expr in exprs]
    block.add(MatrixDeclaration("switch_times", "n_segments", len(exprs)))
    for column, time in enumerate(times, 1):
        block.add(Assignment(StanExpression(f"switch_times[ : , {column}]", "n_segments"), time))
    block.set_heading(
        "They divide each interval between records into segments. Each switch acts "
        f"{SWITCH_ADVANCE} early, so that it never ties with a record."
    )
    advanced = StanExpression("switch_times") - build_literal(SWITCH_ADVANCE)
    bounds = context["segment_earliest"], context["segment_latest"]
    call = call_library("sort_switch_times", advanced, *bounds)
    ordered = block.declare(
        "sorted_times", StanExpression(call.text, f"{len(exprs) + 2} * n_segments")
    )
    end = block.declare("segment_end", ordered[context["segment_end_rank"]])
    midpoint = 0.5 * (ordered[context["segment_start_rank"]] + end) + SWITCH_ADVANCE
    block.declare("segment_midpoint", midpoint, "where conditions read the time")
