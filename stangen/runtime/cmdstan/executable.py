"""The runtime interface, implemented by a binary that CmdStan has compiled."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from stangen.arrays import Floats
from stangen.runtime.cmdstan import density
from stangen.runtime.cmdstan.build import compile_program
from stangen.runtime.cmdstan.toolchain import CmdStanFork
from stangen.runtime.draws import Draws, StanData
from stangen.runtime.interface import ChainResult, LogDensity, NutsRun, NutsTuning, RuntimeName


def compile_executable(
    code: str, *, threads: bool = False, fork: CmdStanFork | None = None
) -> "CmdStanExecutable":
    return CmdStanExecutable(compile_program(code, threads=threads, fork=fork))


@dataclass(frozen=True)
class CmdStanExecutable:
    binary: Path
    runtime: ClassVar[RuntimeName] = "cmdstan"

    def load_data(self, data: StanData, *, threads: int = 1) -> "CmdStanProgram":
        return CmdStanProgram(self.binary, data, threads)


@dataclass(frozen=True, eq=False)
class CmdStanProgram:
    binary: Path
    data: StanData
    threads: int

    def compute_log_density(self, parameters: Draws) -> LogDensity:
        result = density.compute_log_density_with_rejections(self.binary, self.data, parameters)
        return LogDensity(*result)

    def sample_chains(
        self,
        inits: Draws,
        tunings: Sequence[NutsTuning],
        run: NutsRun,
        *,
        cores: int = 1,
        on_progress: Callable[[int], None] | None = None,
    ) -> list[ChainResult]:
        from stangen.runtime.cmdstan.sampler import sample_chains  # cmdstanpy is slow to import

        arguments = self.binary, self.data, inits, tunings, run
        return sample_chains(*arguments, threads=self.threads, cores=cores, on_progress=on_progress)

    def generate_quantities(
        self, parameters: Draws, *, seed: int = 0, cores: int = 1
    ) -> tuple[dict[str, Floats], Counter[str]]:
        arguments = self.binary, self.data, parameters
        return density.generate_quantities(*arguments, seed=seed, cores=cores)
