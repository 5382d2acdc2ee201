"""What a runtime provides: the log density, NUTS and generated quantities of a Stan program.

Parameter values are constrained and keyed by variable name; names that the program's parameters
block does not declare are ignored. A failure of the runtime raises StangenError.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from stangen.arrays import Floats
from stangen.runtime.draws import Draws, StanData

type RuntimeName = Literal["stanli", "cmdstan"]
type RuntimeChoice = Literal["auto", "stanli", "cmdstan"]


class LogDensity(NamedTuple):
    """A draw that the program rejects has a value of -inf and a gradient of NaN."""

    values: Floats  # [draws], up to a constant, with the Jacobian
    gradients: Floats  # [draws, unconstrained parameters]
    rejections: Counter[str]


@dataclass(frozen=True)
class NutsTuning:
    """The parameters of NUTS that warm-up adapts."""

    step_size: float
    inverse_metric: Floats  # a vector, or a dense matrix


@dataclass(frozen=True)
class NutsRun:
    """One run of all chains. Without `adapt_delta`, each chain keeps its tuning exactly."""

    iterations: int
    max_depth: int
    seed: int  # the runtime derives an independent random stream for each chain
    # If set, the iterations are Stan's default warm-up of the step size and a diagonal metric.
    adapt_delta: float | None = None
    saves_gradients: bool = False


@dataclass(frozen=True)
class UnconstrainedDraws:
    positions: Floats  # [draws, unconstrained parameters]
    gradients: Floats  # of the log density


@dataclass(frozen=True)
class ChainResult:
    # Stan's variables and the sampler's, such as lp__. Stan's warm-up may return only one draw.
    draws: dict[str, Floats]
    tuning: NutsTuning  # after the last iteration
    gradient_count: int  # of all iterations
    rejections: Counter[str]
    unconstrained: UnconstrainedDraws | None = None  # if NutsRun.saves_gradients


class LoadedProgram(Protocol):
    """A program with its data. Results do not depend on `cores`."""

    def compute_log_density(self, parameters: Draws) -> LogDensity: ...

    def sample_chains(
        self,
        inits: Draws,
        tunings: Sequence[NutsTuning],
        run: NutsRun,
        *,
        cores: int = 1,
        on_progress: Callable[[int], None] | None = None,
    ) -> list[ChainResult]:
        """Run one chain for each draw of `inits`, `cores // threads` at a time.

        `on_progress` receives the count of completed iterations, summed over the chains.
        """

    def generate_quantities(
        self, parameters: Draws, *, seed: int = 0, cores: int = 1
    ) -> tuple[dict[str, Floats], Counter[str]]:
        """Return `parameters` with generated quantities (NaN if rejected), and the rejections."""


class Executable(Protocol):
    """A Stan program that one runtime has translated or compiled."""

    @property
    def runtime(self) -> RuntimeName: ...

    def load_data(self, data: StanData, *, threads: int = 1) -> LoadedProgram:
        """Bind `data`, with `threads` threads per chain. Invalid data may raise at first use."""
