"""Summarizes a fit's posterior as a joint prior, in the layout of a prior file."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from stangen.analysis.borrowing.approximation import approximate_draws
from stangen.analysis.borrowing.assessment import get_posterior_weight
from stangen.analysis.borrowing.new_group import predict_new_group
from stangen.dataset.fingerprints import compute_fingerprints
from stangen.errors import InputError
from stangen.fits.storage import Fit
from stangen.model.joint_prior import Coordinate, CoordinateSystem, NormalMixture
from stangen.model.lowering.declarations import declare_names
from stangen.model.lowering.joint_prior import list_covariate_references
from stangen.model.model import Model
from stangen.model.population import get_correlation_indices
from stangen.runtime.draws import Draws, count_draws, get_thinned_indices, index_draws
from stangen.spec.categorical import expand_categorical_covariates
from stangen.spec.document import suggest_name

log = logging.getLogger(__name__)

_MAX_DRAWS = 8000
# Below this, the Monte Carlo error of the correlations moves a later posterior by over 0.1 SD.
MIN_ESS_PER_QUANTITY = 100


def summarize_posterior(
    fit: Fit, names: Sequence[str], new_group: bool
) -> tuple[dict[str, Any], Draws]:
    """Return the content of the prior file, and the draws that it approximates."""
    draws: Draws
    model, draws = fit.model, fit.get_population_draws()
    if new_group:
        model, draws = predict_new_group(fit)
    system = _select_coordinates(model, names)
    draws = index_draws(draws, get_thinned_indices(count_draws(draws), _MAX_DRAWS))
    effective_size = min(fit.summary.loc[system.names, "ess_bulk"].median(), count_draws(draws))
    if effective_size < (required := MIN_ESS_PER_QUANTITY * len(system.names)):
        log.warning(
            "The median ESS of %d is low for %d quantities. For a more precise prior, fit again "
            "with --draws %d.",
            effective_size,
            len(system.names),
            500 * np.ceil(fit.metadata.draws * required / effective_size / 500),
        )
    vectors, _ = system.unconstrain_values(draws)
    transform, mixture = approximate_draws(vectors, effective_size)
    spec = expand_categorical_covariates(fit.spec)
    symbols, declared = declare_names(spec), {item.name: item for item in model.parameters}
    entries = {}
    for index, coordinate in enumerate(system.coordinates):
        name = coordinate.name
        entry: dict[str, Any] = {"lower": coordinate.lower, "upper": coordinate.upper}
        entry |= {key: _round(values[index], 9) for key, values in vars(transform).items()}
        if name in declared:
            entry["unit"] = declared[name].unit or None
            entry["scale"] = declared[name].scale if f"omega_{name}" in system.names else None
            entry["references"] = list_covariate_references(spec, symbols, name) or None
        entries[name] = {key: value for key, value in entry.items() if value is not None}
    earlier = model.joint_prior
    subject_count = len(np.unique(fit.records.subject[fit.records.observed]))
    if earlier and earlier.source_subjects:
        subject_count += round(earlier.source_subjects * earlier.power * get_posterior_weight(fit))
    fingerprints = compute_fingerprints(fit.records, earlier.fingerprints if earlier else ())
    content = {
        "source": {"name": fit.metadata.name, "subjects": subject_count},
        "parameters": entries,
        "components": _list_components(mixture),
        "fingerprints": " ".join(fingerprints),
    }
    return content, {name: draws[name] for name in system.names}


def _select_coordinates(model: Model, names: Sequence[str]) -> CoordinateSystem:
    """Return the coordinates of `names`, or all. A block's name stands for its SDs and pairs."""
    coordinates = {
        item.name: Coordinate(item.name, item.lower, item.upper) for item in model.parameters
    }
    aliases, correlations = {}, []
    for block in model.blocks:
        omegas = [f"omega_{effect.name}" for effect in block.effects]
        omegas = [name for name in omegas if name not in model.constants]
        pairs = tuple(get_correlation_indices(block))
        coordinates |= {name: coordinates.get(name, Coordinate(name, 0, None)) for name in omegas}
        coordinates |= {name: Coordinate(name, -1, 1) for name in pairs}
        correlations.append(pairs)
        if block.prior:
            aliases[block.name] = [*omegas, *pairs]
    for name in names:
        if name not in coordinates and name not in aliases:
            hint = suggest_name(name, [*coordinates, *aliases])
            raise InputError(f"--parameters: the fit does not estimate `{name}`. {hint}")
    selected = {member for name in names or coordinates for member in aliases.get(name, [name])}
    for block, pairs in zip(model.blocks, correlations, strict=True):
        if 0 < len(selected.intersection(pairs)) < len(pairs):
            raise InputError(f"--parameters: name the whole block {block.name}, or no correlation.")
    return CoordinateSystem(
        tuple(item for name, item in coordinates.items() if name in selected),
        tuple(pairs for pairs in correlations if selected.intersection(pairs)),
    )


def _round(value: float, digits: int = 6) -> float:
    return float(f"{value:.{digits}g}")


def _list_components(mixture: NormalMixture) -> list[dict[str, Any]]:
    components = []
    for index in np.argsort(-mixture.weights):
        sd = np.sqrt(np.diag(mixture.covariances[index]))
        correlation = mixture.covariances[index] / np.outer(sd, sd)
        # Rounding must be small against the smallest eigenvalue.
        decimals = 4 - int(np.log10(np.linalg.eigvalsh(correlation)[0]))
        rows = enumerate(correlation.round(decimals).tolist(), 1)
        components.append(
            {
                "weight": _round(mixture.weights[index]),
                "mean": mixture.means[index].round(decimals).tolist(),
                "sd": list(map(_round, sd)),
                "correlation": [row[:length] for length, row in rows],
            }
        )
    return components
