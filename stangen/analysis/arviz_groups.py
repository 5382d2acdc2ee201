"""A fit with the groups that ArviZ's LOO and predictive plots read."""

import numpy as np
import xarray as xr

from stangen.analysis.columns import compute_censoring_limits
from stangen.analysis.draws import JointDraws
from stangen.errors import InputError
from stangen.fits.storage import Fit
from stangen.runtime.draws import concatenate_draws, get_thinned_indices, index_draws

_MAX_VALUES = 25_000_000  # of each group by default, which is 200 MB


def build_inference_data(fit: Fit, draws: int | None, seed: int) -> xr.DataTree:
    """Return every group at the same `draws` of each chain; the variable is DV."""
    if draws is not None and draws < 1:
        raise InputError(f"draws must be 1 or more, not {draws}.")
    records, chains, chain_length = fit.records, fit.metadata.chains, fit.metadata.draws
    rows = np.flatnonzero(records.observed)
    draw_indices = get_thinned_indices(
        chain_length, draws or max(100, _MAX_VALUES // (chains * len(rows)))
    )
    pooled = (np.arange(chains)[:, None] * chain_length + draw_indices).ravel()
    population, effects = (
        index_draws(x, pooled) for x in (fit.get_population_draws(), fit.get_effect_draws())
    )
    joint, rng = JointDraws(fit.model, population, effects), np.random.default_rng(seed)
    batches = [joint.evaluate_rows(records, rows[x], rng) for x in joint.iter_batches(len(rows))]
    outputs = concatenate_draws(batches, axis=1)
    lower, upper = (limits[rows] for limits in compute_censoring_limits(fit.model, records))

    labels = {
        "ID": np.array(records.subject_ids)[records.subject],
        "TIME": records.time,
        "endpoint": np.array([endpoint.name for endpoint in fit.model.endpoints])[records.endpoint],
        "censored": records.censored,
    }
    coords = {"observation": np.arange(len(rows))} | {
        k: ("observation", x[rows]) for k, x in labels.items()
    }
    tree = fit.posterior.isel(draw=draw_indices, missing_dims="ignore")
    observed = np.where(records.censored == 0, records.dv, records.limit)[rows]
    tree["observed_data"] = xr.Dataset({"DV": ("observation", observed)}, coords)
    by_group = {
        "log_likelihood": outputs["log_lik"],
        "posterior_predictive": np.clip(outputs["replicate"], lower, upper),
    }
    for group, array in by_group.items():
        variable = ("chain", "draw", "observation"), array.reshape(chains, len(draw_indices), -1)
        tree[group] = xr.Dataset(
            {"DV": variable}, {**coords, "chain": np.arange(chains), "draw": draw_indices}
        )
    return tree
