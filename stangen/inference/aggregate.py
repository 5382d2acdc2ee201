"""Checks that a fit had enough virtual subjects for its aggregate data."""

from dataclasses import replace

import numpy as np

from stangen.dataset.arms import append_virtual_subjects
from stangen.dataset.records import Records
from stangen.inference.posterior import CompiledPosterior
from stangen.model.model import Model
from stangen.runtime.draws import Draws
from stangen.schedule.time_scales import NO_ADAPTATION

CHECK_FACTOR = 8
# The SD over draws of the error in the log density bounds the shift of any estimate, in SDs.
MAX_SIMULATION_ERROR = 0.2


def find_simulation_error(
    model: Model, records: Records, posterior: CompiledPosterior, population: Draws, effects: Draws
) -> list[str]:
    """Return a warning if many more virtual subjects change the log density at these draws."""
    assert model.aggregate is not None
    parameters, densities = posterior.to_stan_parameters(population, effects), []
    for factor in (1, CHECK_FACTOR):
        _, extended = append_virtual_subjects(model, records, factor)
        # An adapted grid belongs to one set of subjects.
        variant = replace(posterior, records=extended, adapted_grid=NO_ADAPTATION)
        densities.append(variant.sampling_program.compute_log_density(parameters).values)
    if (error := np.std(densities[1] - densities[0])) <= MAX_SIMULATION_ERROR:
        return []
    count = model.aggregate.virtual_subjects
    return [
        f"Not converged: the simulation error of the aggregate data may shift the estimates by "
        f"{error:.2f} SD, above {MAX_SIMULATION_ERROR}. Raise aggregate_data.virtual_subjects from "
        f"{count}, as to {4 * count}."
    ]
