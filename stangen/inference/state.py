"""The position and tuning of each chain between two sampling phases."""

from dataclasses import dataclass, replace
from typing import Self

from stangen.arrays import Floats
from stangen.inference.chains import ChainRunner, SamplingPhase, get_last_draws
from stangen.inference.posterior import CompiledPosterior
from stangen.runtime.draws import Draws
from stangen.runtime.interface import ChainResult, NutsTuning


@dataclass(frozen=True)
class SamplerState:
    posterior: CompiledPosterior
    last_draws: Draws  # the sampler's output for each chain's latest draw
    tunings: list[NutsTuning]

    def run_phase(self, runner: ChainRunner, phase: SamplingPhase) -> list[ChainResult]:
        program = self.posterior.sampling_program
        return runner.run_phase(program, self.last_draws, self.tunings, phase)

    def advance_chains(self, chains: list[ChainResult]) -> Self:
        """Continue each chain from its last draw, so that R-hat can still detect separate modes."""
        last_draws = get_last_draws(chains)
        return replace(self, last_draws=last_draws, tunings=[chain.tuning for chain in chains])

    def transform_coordinates(self, posterior: CompiledPosterior) -> Self:
        """Express the chains' positions in the parameterization of `posterior`."""
        parameters = posterior.to_stan_parameters(*self.posterior.extract_values(self.last_draws))
        return replace(self, posterior=posterior, last_draws={**self.last_draws, **parameters})

    def scale_step_size(self, factor: float) -> Self:
        tunings = [replace(tuning, step_size=tuning.step_size * factor) for tuning in self.tunings]
        return replace(self, tunings=tunings)

    def replace_metric(self, inverse_metric: Floats) -> Self:
        tunings = [replace(tuning, inverse_metric=inverse_metric) for tuning in self.tunings]
        return replace(self, tunings=tunings)
