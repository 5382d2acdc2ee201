"""The backend for each value of the spec's `target`."""

from stangen.codegen.backends.base import Backend
from stangen.codegen.backends.native.backend import NativeBackend
from stangen.codegen.backends.torsten.backend import TorstenBackend
from stangen.schedule.plan import Plan

BACKENDS: dict[str, type[Backend]] = {"stan": NativeBackend, "torsten": TorstenBackend}


def create_backend(plan: Plan) -> Backend:
    """A model with no compartments to solve has the same program for every target."""
    return BACKENDS[plan.model.target](plan) if plan.structure.states else NativeBackend(plan)
