"""Decides how many draws each chain needs."""

import math

import pandas as pd

from stangen.inference import diagnostics, precision
from stangen.inference.settings import Settings
from stangen.inference.summary import DrawsByChain

BATCH_DRAWS = 1000  # over all chains
# Of the draw count between checks. Frequent checks would favor stopping on a lucky estimate.
MIN_GROWTH, MAX_GROWTH = 1.25, 2.0
MAX_EFFECT_VALUES = 50_000_000  # of the individual effects: 400 MB


class StoppingRule:
    """Counts are per chain. Without `limits_mcse`, only R-hat and ESS must pass."""

    def __init__(self, settings: Settings, limits_mcse: bool) -> None:
        self.settings, self.limits_mcse = settings, limits_mcse
        self.batch_size = max(BATCH_DRAWS // settings.chains, 100)
        self.required_count = settings.fixed_draws or min(self.batch_size, settings.max_draws)
        self.expected_count = self.required_count  # at the end of the fit, for its time estimate
        self._precision_limit = 0

    def require_more_draws(
        self, summary: pd.DataFrame, effects: DrawsByChain, has_converged: bool
    ) -> bool:
        """Raise `required_count` unless these draws suffice, and return whether it rose."""
        count = self.required_count
        max_count = self.settings.fixed_draws or self._compute_max_count(effects)
        shortfall = 0.0
        if self.limits_mcse:
            shortfall = precision.compute_shortfalls(summary).to_numpy().max()
        if has_converged:
            self._precision_limit = self._precision_limit or precision.MAX_DRAWS_FACTOR * count
            max_count = min(max_count, self._precision_limit)
        else:
            shortfall = max(shortfall, diagnostics.estimate_shortfall(summary))
        if count >= max_count or (has_converged and shortfall <= 1):
            return False
        growth = min(max(shortfall, MIN_GROWTH), MAX_GROWTH)
        batch_count = math.ceil(count * growth / self.batch_size)
        self.required_count = min(batch_count * self.batch_size, max_count)
        self.expected_count = max(round(min(count * shortfall, max_count)), self.required_count)
        return True

    def _compute_max_count(self, effects: DrawsByChain) -> int:
        """The default `max_draws` is lowered where the effects would not fit in memory."""
        max_draws = self.settings.max_draws
        values_per_draw = sum(values[:, 0].size for values in effects.values())
        if max_draws != Settings.max_draws or not values_per_draw:
            return max_draws
        return min(max_draws, max(MAX_EFFECT_VALUES // values_per_draw, 1000))
