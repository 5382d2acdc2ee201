"""Convergence criteria and sampler warnings."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from stangen.inference.convergence import compute_split_rhat
from stangen.inference.restarts import Restart
from stangen.inference.summary import DrawsByChain
from stangen.model.model import Model
from stangen.model.structure.disposition import compute_faster_than_bound

MAX_RHAT = 1.01
MIN_ESS = 400
MAX_AUXILIARY_RHAT = 1.05  # lp__ and the individual effects
MAX_DIVERGENT_FRACTION = 0.01  # of the draws
MIN_BFMI = 0.3  # the default bfmi_threshold of arviz_stats.diagnose


def find_convergence_failures(
    model: Model, summary: pd.DataFrame, effects: DrawsByChain, stats: DrawsByChain
) -> list[str]:
    """Return a message for each convergence criterion that fails, worst values first."""
    failures = []
    if stuck := [item.name for item in model.parameters if summary["sd"].get(item.name) == 0]:
        failures.append(f"posterior SD of {', '.join(stuck)} is 0")
    for column, label, limit in [
        ("rhat", "R-hat", MAX_RHAT),
        ("ess_bulk", "bulk ESS", MIN_ESS),
        ("ess_tail", "tail ESS", MIN_ESS),
    ]:
        sign, side, digits = (1, "above", 3) if column == "rhat" else (-1, "below", 0)
        failing = summary[column][sign * summary[column] > sign * limit]
        worst = failing.sort_values(ascending=sign < 0)[:4]
        worst = worst if digits else worst // 1  # an ESS of 399.6 must not print as 400
        if listed := ", ".join(f"of {name} is {value:.{digits}f}" for name, value in worst.items()):
            remainder = f" (and {len(failing) - 4} more)" if len(failing) > 4 else ""
            failures.append(f"{label} {listed}, {side} {limit}{remainder}")
    threshold = f"above {MAX_AUXILIARY_RHAT}"
    if not (rhat := compute_split_rhat(stats["lp"][..., None])[0]) <= MAX_AUXILIARY_RHAT:
        failures.append(f"R-hat of lp__ is {rhat:.3f}, {threshold}")
    for name, values in effects.items():
        if count := int((~(compute_split_rhat(values) <= MAX_AUXILIARY_RHAT)).sum()):
            failures.append(f"R-hat of eta_{name} is {threshold} at {count} of its levels")
    return failures


def estimate_shortfall(summary: pd.DataFrame) -> float:
    """The factor on the draws at which ESS should pass."""
    return float(np.nan_to_num(MIN_ESS / summary[["ess_bulk", "ess_tail"]].min().min()))


def describe_failures(failures: list[str], summary: pd.DataFrame, draws: int) -> list[str]:
    hint = (
        "R-hat above 1.1 usually indicates a multimodal posterior or non-identifiable parameters: "
        "inspect the trace plots (`stangen report`), then tighten priors, fix or bound the listed "
        "parameters, or simplify the model."
        if summary["rhat"].max() > 1.1
        else "More draws should resolve this: repeat the command with --resume. "
        "Tighter priors on the listed parameters improve mixing."
    )
    status = f"Not converged after {draws:,} draws per chain, so do not rely on these estimates"
    return [f"{status}: {'; '.join(failures)}. {hint}"] if failures else []


def collect_sampler_warnings(
    stats: DrawsByChain, max_depth: int, rejections: Counter[str]
) -> Iterator[str]:
    divergent = stats["diverging"]
    if count := int(divergent.sum()):
        text = f"{count:,} of {divergent.size:,} draws ended in a divergent transition, so the "
        if divergent.mean() > MAX_DIVERGENT_FRACTION:
            text += "estimates may be biased and the fit does not count as converged. "
        else:
            text += "tails of the posterior may be under-explored. "
        if rejections:
            text += f"Stan rejected some proposals: {rejections.most_common(1)[0][0]}. "
            text += "Bounds that keep the model defined would prevent that. "
        yield text + "Try tighter priors, fewer random effects, or --adapt-delta 0.999."
    if (fraction := np.mean(stats["tree_depth"] >= max_depth)) > 0.05:
        yield (
            f"{fraction:.0%} of the draws reached the maximum tree depth of {max_depth}. This "
            "reduces efficiency, not validity, and often indicates strongly correlated "
            "parameters. Try a higher --max-treedepth, or tighter priors."
        )
    with np.errstate(all="ignore"):
        bfmi = np.min(
            np.mean(np.diff(stats["energy"]) ** 2, axis=1) / stats["energy"].var(axis=1, ddof=1)
        )
    if bfmi < MIN_BFMI:
        yield (
            f"Low E-BFMI ({bfmi:.2f} < {MIN_BFMI}): the tails of the variances may be "
            "under-explored. Try `parameterization: auto`, or priors with lighter tails."
        )


def describe_discarded_divergences(restarts: Sequence[Restart]) -> Iterator[str]:
    if divergence_count := sum(restart.divergences for restart in restarts):
        draw_count = sum(restart.draws for restart in restarts)
        yield (
            f"Sampling restarted {len(restarts)} time{'s' * (len(restarts) > 1)} with a new "
            f"tuning or a finer grid: {divergence_count:,} of the {draw_count:,} discarded "
            "draws diverged. The retained draws may under-explore the region where that occurred."
        )


def find_boundary_estimates(model: Model, population: DrawsByChain) -> Iterator[str]:
    """Yield a warning for each parameter whose posterior is concentrated at a bound."""
    for parameter in model.parameters:
        value = population[parameter.name]
        bounds: dict[str, float | np.ndarray | None] = {
            f"its lower bound of {parameter.lower or 0:g}": parameter.lower,
            f"its upper bound of {parameter.upper or 0:g}": parameter.upper,
        }
        if parameter.faster_than:
            bound = compute_faster_than_bound(model, parameter, population)
            bounds[f"the bound faster_than: {parameter.faster_than}"] = bound
        for description, limit in bounds.items():
            if limit is None:
                continue
            distance = np.abs(value - limit)
            # Relative to the median distance, because a long tail inflates any other scale.
            if np.mean(distance < 0.2 * np.median(distance)) > 0.08:
                yield (
                    f"The posterior of {parameter.name} is concentrated at {description}, so the "
                    "bound and the prior influence its estimate. Check that the bound is intended."
                )
