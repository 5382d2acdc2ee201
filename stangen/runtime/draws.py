"""The types that a runtime exchanges with its callers, and operations on draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stangen.arrays import Floats, Ints

type StanData = Mapping[str, Any]
type Draws = Mapping[str, Floats]  # by variable name; the first axis indexes the draws


def count_draws(draws: Draws) -> int:
    """Return the length of the first axis, or 1 if `draws` has no variables."""
    return len(next(iter(draws.values()), [0]))


def get_thinned_indices(count: int, max_count: int) -> Ints:
    """Return at most `max_count` evenly spaced indices in range(count)."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.int64)


def index_draws(draws: Draws, index: Any) -> dict[str, Floats]:
    return {name: values[index] for name, values in draws.items()}


def concatenate_draws(parts: Sequence[Draws], axis: int = 0) -> dict[str, Floats]:
    return {name: np.concatenate([part[name] for part in parts], axis) for name in parts[0]}
