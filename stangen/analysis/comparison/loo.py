"""Leave-one-out cross-validation by Pareto-smoothed importance sampling."""

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from stangen.analysis.comparison.psis import compute_psis_loo
from stangen.analysis.draws import load_fitted_draws
from stangen.analysis.importance import Proposal, WhitenedEffects
from stangen.arrays import Floats
from stangen.errors import InputError
from stangen.fits.storage import Fit
from stangen.model.distributions import FAMILIES

_DRAW_COUNT_RANGE = (400, 2000)
_PROPOSAL_COUNT_RANGE = (8, 24)
_MIN_DRAWS = 100
_MAX_VALUES = 20_000_000  # inputs and outputs of the program, which bounds the run time


def tabulate_observations(fit: Fit) -> pd.DataFrame:
    """Return the identifying columns of each observed row, sorted independently of file order."""
    records = fit.records
    is_discrete = [
        endpoint.distribution is not None and FAMILIES[endpoint.distribution.name].is_discrete
        for endpoint in fit.model.endpoints
    ]
    columns = {
        "ID": np.array(records.subject_ids)[records.subject],
        "TIME": records.time,
        "DV": np.where(records.censored == 0, records.dv, records.limit),
        "censored": np.where(np.isnan(records.interval_low), records.censored, 2),
        "discrete": np.array(is_discrete)[records.endpoint],
    }
    return pd.DataFrame(columns)[records.observed].sort_values(list(columns))


def compute_observation_loo(fit: Fit) -> pd.DataFrame:
    """Return elpd, pareto_k and p_loo of each observation, given its subject's other ones."""
    _validate_draws(fit)
    rows = tabulate_observations(fit).index.to_numpy()
    draws = load_fitted_draws(fit, int(np.clip(_MAX_VALUES // (3 * len(rows)), *_DRAW_COUNT_RANGE)))
    rng = np.random.default_rng(0)
    parts = [
        _compute_pointwise_loo(draws.evaluate_rows(fit.records, rows[batch], rng)["log_lik"])
        for batch in draws.iter_batches(len(rows))
    ]
    return pd.concat(parts).set_axis(rows)


def compute_subject_loo(fit: Fit, seed: int = 0) -> pd.DataFrame:
    """Return elpd, pareto_k and p_loo of each observed subject, with its effects integrated out."""
    _validate_draws(fit)
    records = fit.records
    width = sum(eta.shape[1] for eta in fit.get_effect_draws().values()) + len(records.subject_ids)
    draw_count = np.clip(_MAX_VALUES // (_PROPOSAL_COUNT_RANGE[1] * width), *_DRAW_COUNT_RANGE)
    draws = load_fitted_draws(fit, int(draw_count))
    effects = WhitenedEffects(draws, records)
    posterior_z = effects.to_z(draws.effects)[None]
    proposal = Proposal.from_draws(effects, posterior_z)
    weights = proposal.compute_log_weights(posterior_z)
    if effects.dimension:
        count = int(np.clip(_MAX_VALUES // (draws.size * width), *_PROPOSAL_COUNT_RANGE))
        batches = proposal.iter_weighted_batches(count, np.random.default_rng(seed))
        weights = np.concatenate([weights, *(batch for _, batch in batches)])
    # LOO weights a draw by 1 / likelihood. With the posterior z included among the proposals,
    # 1 / mean weight is an unbiased estimate of that for any number of proposals.
    table = _compute_pointwise_loo(_log_mean_exp(weights))
    if effects.dimension:
        table["p_loo"] = _log_mean_exp(_log_mean_exp(weights[1:])) - table["elpd"]
    observed = np.unique(records.subject[records.observed])
    return table.set_axis(list(records.subject_ids)).iloc[observed].sort_index()


def _validate_draws(fit: Fit) -> None:
    if fit.metadata.prior_only:
        raise InputError(f"{fit.path} is drawn from the prior, so it has no LOO. Pass --no-loo.")
    if fit.metadata.chains * fit.metadata.draws < _MIN_DRAWS:
        raise InputError(f"LOO needs {_MIN_DRAWS} draws, and {fit.path} has fewer. Pass --no-loo.")


def _log_mean_exp(log_values: Floats) -> Floats:
    """Return log(mean(exp(log_values))) over axis 0, ignoring the NaN of rejected draws."""
    defined = ~np.isnan(log_values)
    total = logsumexp(np.where(defined, log_values, -np.inf), axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(total - np.log(defined.sum(axis=0)))


def get_pareto_k_limit(draw_count: int) -> float:
    """Return the largest k at which this many draws are reliable (Vehtari et al. 2024)."""
    return float(min(1 - 1 / np.log10(draw_count), 0.7))


def _compute_pointwise_loo(log_lik: Floats) -> pd.DataFrame:
    results, counts = np.empty((log_lik.shape[1], 3)), np.sum(~np.isnan(log_lik), axis=0)
    ordered = np.sort(log_lik.T)  # the NaN of rejected draws come last
    for count in np.unique(counts):
        values = ordered[counts == count, :count]
        part = compute_psis_loo(values)
        # A constant log likelihood, as far below a censoring limit, has no Pareto tail to fit.
        part[values[:, count // 20] - values[:, 0] < 1e-9, 1] = 0
        results[counts == count] = part
    table = pd.DataFrame(results, columns=["elpd", "pareto_k", "p_loo"])
    return table.assign(k_limit=get_pareto_k_limit(len(log_lik)))


def compare_elpd(pointwise: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Return each fit's total elpd, and its paired difference from the best fit."""
    best = max(pointwise.values(), key=lambda table: table["elpd"].sum())["elpd"].to_numpy()
    rows = {}
    for label, table in pointwise.items():
        elpd = table["elpd"].to_numpy()
        rows[label] = {
            "elpd": elpd.sum(),
            "se": np.sqrt(len(elpd) * elpd.var()),
            "difference": np.sum(elpd - best),
            "difference_se": np.sqrt(len(elpd) * np.var(elpd - best)),
            "p_loo": table["p_loo"].sum(),
            "high_k": int(np.sum(~(table["pareto_k"] <= table["k_limit"]))),
            "k_limit": table["k_limit"].min(),
            "points": len(elpd),
        }
    return pd.DataFrame.from_dict(rows, orient="index")
