"""The record of post-warm-up draws that were discarded."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Restart:
    """The counts are totals over all chains."""

    cause: Literal["divergences", "grid"]
    draws: int
    divergences: int
