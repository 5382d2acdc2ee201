"""The Stan declarations of the arrays that layout.py and segments.py fill.

The data block lists the variables that a program reads in the order of these tables.
"""

from stangen.schedule.plan import Plan
from stangen.schedule.stan_types import Index, StanType, Vector

# Each count variable, with an array of that length and its comment.
LAYOUT_COUNTS = {
    "n_segments": ("segment_row", "runs of a subject's records over which no covariate changes"),
    "n_breakpoints": (
        "breakpoint_time",
        "times at which something is observed or a covariate changes",
    ),
    "n_steps": ("step_order", "intervals that the solution advances by, stored batch by batch"),
    "n_knots": (
        "knot_dose",
        "dose entries and infusion stops, once for each interval that they may fall in",
    ),
    "n_pairs": ("pair_knot", "ordered pairs of knots in one interval"),
    "n_starts": ("start_time", "times at which compartments take their initial values"),
}
TIME, DURATION, FLAG = Vector(), Vector(lower=0), Vector(lower=0, upper=1)
SEGMENT, BREAKPOINT, STEP = (
    Index(upper="n_segments"),
    Index(upper="n_breakpoints"),
    Index(upper="n_steps"),
)


def list_layout_arrays(plan: Plan) -> dict[str, dict[str, tuple[StanType, str]]]:
    """Return the type and comment of each array, grouped by the expression for its length."""
    rank = Index(upper=f"{len(plan.estimated_switch_times) + 2} * n_segments")
    step_offset, knot = Index(upper="n_steps + 1"), Index(upper="n_knots")
    item_offset = Index(upper="n_doses + 1" if plan.uses_superposition else "n_pairs + 1")
    batch_comment = "where each batch begins; subjects with more steps come first"
    return {
        "n_batches + 1": {"batch_start": (step_offset, batch_comment)},
        "n_segments": {
            "segment_midpoint": (TIME, "a time inside it, at which conditions read t and tad"),
            "segment_earliest": (TIME, "start of the fixed interval that contains it"),
            "segment_latest": (TIME, "end of that interval"),
            "segment_start_rank": (rank, "index of its start in sorted_times"),
            "segment_end_rank": (rank, "index of its end in sorted_times"),
        },
        "n_breakpoints": {
            "breakpoint_time": (TIME, "in order within each subject and reset"),
            "breakpoint_step": (STEP, "the step that ends at it"),
            "breakpoint_segment": (SEGMENT, "whose parameters drive the interval that ends at it"),
            "breakpoint_previous": (BREAKPOINT, "where that interval starts"),
        },
        "n_steps": {
            "step_time": (TIME, "when it begins"),
            "step_length": (TIME, ""),
            "step_segment": (SEGMENT, "whose parameters drive it"),
            "step_carryover": (FLAG, "0 where the compartments are emptied first, else 1"),
            "step_ss_interval": (
                DURATION,
                "II in the cycle that stands for a steady state, else 1e100",
            ),
            "step_is_ss2": (FLAG, "1 where SS = 2 adds a steady state"),
            "step_ss2_source": (STEP, "the step that holds that steady state"),
            "step_previous": (STEP, "the subject's step before it"),
            "step_is_contiguous": (FLAG, "0 where the clock restarts, else 1"),
            "step_group_rank": (STEP, "its position in a diagonal of doses"),
            "step_order": (STEP, "the steps in order of subject and time"),
            "step_rank": (STEP, "its position in that order"),
        },
        "n_diagonals + 1": {"diagonal_start": (item_offset, "where each diagonal begins")},
        "n_knots": {
            "knot_dose": (Index(upper="n_doses"), ""),
            "knot_is_stop": (FLAG, ""),
            "knot_sign": (
                Vector(lower=-1, upper=1),
                "1 where an infusion starts, -1 where it stops",
            ),
            "knot_breakpoint": (BREAKPOINT, "the end of its interval"),
            "knot_start_slack": (TIME, "a rounding tolerance; -1e150 in the first interval"),
            "knot_end_slack": (TIME, "a rounding tolerance; 1e150 in the last interval"),
            "knot_deadline": (TIME, "the latest time that the intervals cover"),
            "knot_position": (DURATION, "among the knots of its interval, from 0"),
            "knot_group_rank": (knot, "its position in a diagonal of pairs"),
            "knot_end_step": (STEP, "the step that ends at its position"),
            "knot_next_step": (STEP, "the step that begins there"),
        },
        "n_pairs": {"pair_knot": (knot, ""), "pair_other": (knot, "")},
        "n_starts": {
            "start_time": (TIME, ""),
            "start_step": (STEP, ""),
            "start_segment": (SEGMENT, ""),
        },
        "n_doses": {
            "dose_time": (TIME, "before any lag"),
            "dose_elapsed": (DURATION, "time from the dose to the end of its step"),
            "dose_first_knot": (knot, "the first candidate for its entry"),
            "dose_last_knot": (knot, "the last one"),
            "dose_min_lag": (TIME, "it enters in this step if its lag is above this"),
            "dose_max_lag": (TIME, "and not above this"),
            "dose_lag_limit": (TIME, "the longest lag that its steps cover"),
            "dose_record_segment": (SEGMENT, "that of its dose record"),
            "dose_segment": (SEGMENT, "that in which it enters"),
            "dose_step": (STEP, "the step that begins with it"),
            "dose_stop_step": (STEP, "the step that begins when its infusion stops"),
            "dose_interval": (DURATION, "II of a steady-state dose, else 1e100"),
            "dose_series_interval": (
                DURATION,
                "time between the doses of a regular series that this one ends",
            ),
            "dose_series_duration": (DURATION, "that time x their number; 1e100 at steady state"),
        },
    }
