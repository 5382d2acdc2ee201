"""The retained draws of all chains, in the model's own variables."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stangen.arrays import Ints
from stangen.inference.grid_refinement import CHECKED_DRAW_COUNT
from stangen.inference.posterior import CompiledPosterior
from stangen.inference.summary import DrawsByChain
from stangen.runtime.draws import Draws, concatenate_draws, get_thinned_indices, index_draws
from stangen.runtime.interface import ChainResult

# Stan's names for the sampler's statistics, and ArviZ's.
_ARVIZ_NAMES = {
    "lp__": "lp",
    "accept_stat__": "acceptance_rate",
    "stepsize__": "step_size",
    "treedepth__": "tree_depth",
    "n_leapfrog__": "n_steps",
    "divergent__": "diverging",
    "energy__": "energy",
}


@dataclass(frozen=True)
class PosteriorDraws:
    """Draws after the warm-up, each array [chains, draws, ...]."""

    population: DrawsByChain
    effects: DrawsByChain
    stats: DrawsByChain
    rejections: Counter[str]

    @property
    def draws_per_chain(self) -> int:
        return int(self.stats["lp"].shape[1])

    @property
    def divergences(self) -> int:
        return int(self.stats["diverging"].sum())

    @classmethod
    def from_batches(cls, batches: Sequence["PosteriorDraws"]) -> "PosteriorDraws":
        return cls(
            concatenate_draws([batch.population for batch in batches], axis=1),
            concatenate_draws([batch.effects for batch in batches], axis=1),
            concatenate_draws([batch.stats for batch in batches], axis=1),
            sum((batch.rejections for batch in batches), Counter()),
        )

    def pool_chains(self) -> tuple[Draws, Draws]:
        """Return the population values and the effects, one chain after another."""
        return self._select_draws(np.arange(self.stats["lp"].size))

    def thin_draws(self) -> tuple[Draws, Draws]:
        """Return the population values and effects of evenly spaced draws."""
        return self._select_draws(get_thinned_indices(self.stats["lp"].size, CHECKED_DRAW_COUNT))

    def _select_draws(self, pooled_indices: Ints) -> tuple[Draws, Draws]:
        indices = np.unravel_index(pooled_indices, self.stats["lp"].shape)
        return index_draws(self.population, indices), index_draws(self.effects, indices)


def collect_draws(posterior: CompiledPosterior, chains: list[ChainResult]) -> PosteriorDraws:
    def stack_chains(extract: Callable[[Draws], Draws]) -> DrawsByChain:
        parts = [extract(chain.draws) for chain in chains]
        return {name: np.stack([part[name] for part in parts]) for name in parts[0]}

    population = stack_chains(posterior.program.extract_population_draws)
    effects = stack_chains(posterior.program.extract_effects)
    stats = stack_chains(lambda draws: {new: draws[old] for old, new in _ARVIZ_NAMES.items()})
    rejections: Counter[str] = sum((chain.rejections for chain in chains), Counter())
    return PosteriorDraws(population, effects, stats, rejections)
