"""Weak, moderate and informative priors centred on a run's estimates."""

import math
from dataclasses import replace

from stangen.nonmem.estimates import Estimate

type PriorSet = dict[str, str]  # by strength

STRENGTHS = ("weak", "moderate", "informative")
_DEFAULT_RELATIVE_ERROR = 0.2  # used if the run computed no standard error


def format_number(value: float, digits: int = 6) -> str:
    return f"{value:.{digits}g}"


def format_exact(value: float) -> str:
    return format_number(value, 12)


def format_square_root(value: float) -> str:
    """0.2 for 0.04, but sqrt(10) for 10."""
    root = format_exact(math.sqrt(value))
    return root if len(root) < 10 else f"sqrt({format_exact(value)})"


def convert_to_sd(variance: Estimate) -> Estimate:
    sd = math.sqrt(variance.value)
    error = variance.standard_error and variance.standard_error / (2 * sd)
    return replace(variance, value=sd, lower=0.0, standard_error=error)


def build_priors(estimate: Estimate, *, is_sd: bool = False) -> PriorSet:
    if estimate.prior:
        return dict.fromkeys(STRENGTHS, estimate.prior)
    value = estimate.value
    error = estimate.standard_error or _DEFAULT_RELATIVE_ERROR * (abs(value) or 1)
    # An estimate within two standard errors of zero says little about its order of magnitude.
    if estimate.lower >= 0 and 2 * error < value:
        relative = error / value
        scales = (1.5, max(0.5, 3 * relative), relative)
        prefix = f"lognormal(log({format_number(value, 3)})"
    else:
        scales = (max(1, 2 * abs(value), 10 * error), max(abs(value) / 2, 3 * error), error)
        prefix = f"normal({format_number(value, 3)}"
    priors = [f"{prefix}, {format_number(scale, 2)})" for scale in scales]
    if is_sd:  # a variance that the data cannot support may go to zero
        priors[0] = f"normal(0, {format_number(max(1, 3 * value), 2)})"
    return dict(zip(STRENGTHS, priors, strict=True))
