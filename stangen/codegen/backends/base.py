"""The interface between a backend and the rest of stangen."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from stangen.arrays import Ints
from stangen.codegen.data_variables import CodegenContext
from stangen.codegen.likelihood import EndpointEmitter
from stangen.codegen.predict import Predictor
from stangen.dataset.records import Records
from stangen.model.structure.analysis import Structure
from stangen.schedule.layout import EventArrays
from stangen.schedule.plan import Plan
from stangen.schedule.time_scales import TimeScaleEstimator


@dataclass
class ForkRequirement:
    """The CmdStan that a backend needs. It satisfies the runtime's `CmdStanFork` protocol."""

    name: str
    variable: str
    marker_glob: str
    hint: str
    use_stanc_optimizer: bool


class Backend(ABC):
    """Generates the solver code and event data of one plan."""

    cmdstan_fork: ClassVar[ForkRequirement | None] = None  # None: stock CmdStan

    def __init__(self, plan: Plan) -> None:
        """A subclass may adapt the plan to its solvers, or raise InputError if it cannot."""
        self.plan = plan

    @property
    def has_delay_limits(self) -> bool:
        """Whether the data cover lags and durations only up to a limit."""
        return False

    @staticmethod
    @abstractmethod
    def is_vectorized(structure: Structure) -> bool:
        """Whether the program advances all subjects at once, so that threads gain little."""

    @abstractmethod
    def build_event_arrays(
        self, records: Records, rows: Ints, time_scales: TimeScaleEstimator, refinement_level: int
    ) -> EventArrays:
        """Build the arrays that the program reads to predict `rows`."""

    @abstractmethod
    def create_predictor(
        self, context: CodegenContext, endpoints: Sequence[EndpointEmitter]
    ) -> Predictor:
        """Build the statements of the Stan function `predict`."""

    @abstractmethod
    def describe_solvers(self) -> list[str]:
        """Return sentences that say which solver handles each compartment."""
