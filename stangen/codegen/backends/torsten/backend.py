"""The backend for `target: torsten`."""

from collections.abc import Sequence

from stangen.arrays import Ints
from stangen.codegen.backends.base import Backend, ForkRequirement
from stangen.codegen.backends.torsten.layout import build_event_table
from stangen.codegen.backends.torsten.plan import TorstenPlan, make_torsten_plan
from stangen.codegen.backends.torsten.predictor import TorstenPredictor
from stangen.codegen.data_variables import CodegenContext
from stangen.codegen.likelihood import EndpointEmitter
from stangen.dataset.records import Records
from stangen.model.structure.analysis import Structure
from stangen.schedule.layout import EventArrays
from stangen.schedule.plan import Plan
from stangen.schedule.time_scales import TimeScaleEstimator


class TorstenBackend(Backend):
    plan: TorstenPlan
    cmdstan_fork = ForkRequirement(
        name="Torsten",
        variable="STANGEN_TORSTEN",
        marker_glob="stan/lib/stan_math/stan/math/torsten/*",
        hint="Set STANGEN_TORSTEN to its cmdstan directory, or use --target stan, "
        "which gives the same posterior.",
        use_stanc_optimizer=False,  # it does not reach Torsten's solvers, where the time goes
    )

    def __init__(self, plan: Plan) -> None:
        super().__init__(make_torsten_plan(plan))

    @staticmethod
    def is_vectorized(structure: Structure) -> bool:
        return not structure.states

    def build_event_arrays(
        self, records: Records, rows: Ints, time_scales: TimeScaleEstimator, refinement_level: int
    ) -> EventArrays:
        return build_event_table(self.plan, records, rows, time_scales, refinement_level)

    def create_predictor(
        self, context: CodegenContext, endpoints: Sequence[EndpointEmitter]
    ) -> TorstenPredictor:
        return TorstenPredictor(context, self.plan, endpoints)

    def describe_solvers(self) -> list[str]:
        labels = (
            f"{k} {state or 'unused'}" for k, state in enumerate(self.plan.compartment_order, 1)
        )
        return [f"Torsten's {self.plan.solver_function}, with compartments {', '.join(labels)}."]
