"""Decides whether divergences restart the sampling, and retunes the sampler if so."""

import logging
from collections.abc import Sequence

from stangen.inference.chains import ChainRunner
from stangen.inference.draws import PosteriorDraws
from stangen.inference.grid_stability import refine_unstable_grid
from stangen.inference.restarts import Restart
from stangen.inference.settings import Settings
from stangen.inference.state import SamplerState
from stangen.inference.warmup import extend_warmup

log = logging.getLogger(__name__)

RARE_DIVERGENCE_FRACTION = 0.003
MIN_STEP_SIZE_FACTOR = 0.2  # of the adapted step size; remaining divergences are reported


class DivergencePolicy:
    """Each run that it discards is appended to `restarts`."""

    def __init__(self, runner: ChainRunner, settings: Settings, restarts: list[Restart]) -> None:
        self.runner, self.settings, self.restarts = runner, settings, restarts
        self._step_factor = MIN_STEP_SIZE_FACTOR if settings.warmup else 1.0
        self._has_extended_warmup = False

    def retune_sampler(
        self, state: SamplerState, batches: Sequence[PosteriorDraws]
    ) -> SamplerState | None:
        """Return the state to restart from, or None if `batches` can be kept."""
        divergences = sum(batch.divergences for batch in batches)
        draw_count = sum(batch.draws_per_chain for batch in batches) * self.settings.chains
        is_rare = divergences <= RARE_DIVERGENCE_FRACTION * draw_count
        is_first_batch = len(batches) == 1 and self._step_factor == 1
        is_tolerated = not divergences or (is_rare and not is_first_batch)
        if is_tolerated or self._step_factor <= MIN_STEP_SIZE_FACTOR:
            return None
        posterior = state.posterior
        if not is_rare:
            values = PosteriorDraws.from_batches(batches).pool_chains()
            posterior = refine_unstable_grid(posterior, *values)
        has_new_grid = posterior is not state.posterior
        extends_warmup = not (is_rare or has_new_grid or self._has_extended_warmup)
        remedy = "a longer warm-up" if extends_warmup else "a smaller step size"
        log.info("%d divergences; restarting with %s.", divergences, remedy)
        self.restarts.append(Restart("divergences", draw_count, divergences))
        factor = 0.7 if is_rare or extends_warmup else 0.5
        self._step_factor *= factor
        if extends_warmup:
            self._has_extended_warmup = True
            return extend_warmup(self.runner, state, self.settings)
        if has_new_grid:
            state = state.transform_coordinates(posterior)
        return state.scale_step_size(factor)
