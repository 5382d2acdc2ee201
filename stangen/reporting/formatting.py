"""Findings, estimates and intervals as text."""

from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Finding:
    level: Literal["good", "note", "bad"]
    text: str


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.10g}%"


def format_number(value: float) -> str:
    """Return 3 significant digits, with an exponent only outside [1e-4, 1e7)."""
    if value == 0 or not 1e-4 <= abs(value) < 1e7:
        return f"{value:.3g}"
    return f"{value:.{max(0, 2 - int(np.floor(np.log10(abs(value)))))}f}"


def format_interval(estimate: float, lower: float, upper: float) -> str:
    if np.isnan(estimate):
        return ""
    bounds = "" if np.isnan(lower) else f" ({format_number(lower)}, {format_number(upper)})"
    return format_number(estimate) + bounds
