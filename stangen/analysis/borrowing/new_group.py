"""The predictive distribution of a new study's population values, from a fit with group effects."""

from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from stangen.errors import InputError
from stangen.fits.storage import Fit
from stangen.inference.inits import draw_effects
from stangen.model.lowering.parameters import SCALE_RANGES
from stangen.model.model import Model
from stangen.runtime.draws import Draws, count_draws, index_draws

_DRAW_COUNT = 8000  # each posterior draw gets several new groups, which resolves the tails


def predict_new_group(fit: Fit) -> tuple[Model, Draws]:
    """Return the model without its group effects, and draws that have a new group's added."""
    model, population = fit.model, fit.get_population_draws()
    groups = tuple(block for block in model.blocks if block.is_group)
    if not groups:
        hint = "Fit the earlier studies with one, as in `CL_STUDY: {affects: CL, group: STUDY}`."
        raise InputError(f"--new-group needs a fit with a group effect. {hint}")
    indices = np.resize(
        np.arange(count_draws(population)), max(_DRAW_COUNT, count_draws(population))
    )
    draws = dict(index_draws(population, indices))
    effects = draw_effects(
        replace(model, blocks=groups), fit.records, draws, np.random.default_rng(0)
    )
    parameters = {parameter.name: parameter for parameter in model.parameters}
    for effect, affected in {e.name: e.affects for b in groups for e in b.effects}.items():
        if not (affected and all(name in parameters for name in affected)):
            raise InputError(
                f"--new-group cannot add eta_{effect} to a population value: the effect must shift "
                "estimated parameters, without `times`."
            )
        for name in affected:
            value, scale, shift = draws[name], parameters[name].scale, effects[effect][:, 0]
            if scale == "logit":
                draws[name] = expit(logit(value) + shift)
            else:
                draws[name] = value * np.exp(shift) if scale == "log" else value + shift
            lower, upper = (x if np.isfinite(x) else None for x in SCALE_RANGES[scale])
            parameters[name] = replace(parameters[name], lower=lower, upper=upper)
        parameters.pop(f"omega_{effect}", None)
    blocks = tuple(block for block in model.blocks if not block.is_group)
    return replace(model, parameters=tuple(parameters.values()), blocks=blocks), draws
