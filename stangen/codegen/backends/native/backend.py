"""The backend for `target: stan`."""

from collections.abc import Sequence

from stangen.arrays import Ints
from stangen.codegen.backends.base import Backend
from stangen.codegen.backends.native.predictor import NativePredictor
from stangen.codegen.data_variables import CodegenContext
from stangen.codegen.likelihood import EndpointEmitter
from stangen.dataset.records import Records
from stangen.model.structure.analysis import SolverKind, Structure, describe_solvers
from stangen.schedule.layout import EventArrays, build_event_arrays
from stangen.schedule.time_scales import TimeScaleEstimator


class NativeBackend(Backend):
    @property
    def has_delay_limits(self) -> bool:
        return self.plan.schedules_in_stan or bool(self.plan.transit_routes)

    @staticmethod
    def is_vectorized(structure: Structure) -> bool:
        return structure.numerical_solver is not SolverKind.ADAPTIVE

    def build_event_arrays(
        self, records: Records, rows: Ints, time_scales: TimeScaleEstimator, refinement_level: int
    ) -> EventArrays:
        return build_event_arrays(self.plan, records, rows, time_scales, refinement_level)

    def create_predictor(
        self, context: CodegenContext, endpoints: Sequence[EndpointEmitter]
    ) -> NativePredictor:
        return NativePredictor(context, endpoints)

    def describe_solvers(self) -> list[str]:
        return describe_solvers(self.plan.model)
