"""The sensitivity of each estimate to the priors, by power scaling (Kallioinen et al. 2024)."""

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from scipy import stats
from scipy.special import softmax

from stangen.arrays import Floats
from stangen.model.distributions import FAMILIES
from stangen.model.joint_prior import BORROWED_WEIGHT
from stangen.model.model import BORROWED, EffectBlock, Model, Parameter
from stangen.model.population import build_covariance_matrix, evaluate_population
from stangen.runtime.draws import Draws

SENSITIVITY_THRESHOLD = 0.05
_POWERS = (0.99, 1.01)


def compute_log_priors(model: Model, population: Draws) -> dict[str, Floats]:
    """Return each stated prior's log density at the draws, up to a constant."""
    if (prior := model.joint_prior) is None:
        return _compute_stated_log_priors(model, population)
    stated = _compute_stated_log_priors(model, population)
    items: list[Parameter | EffectBlock] = [*model.parameters, *model.blocks]
    vague = [stated.pop(item.name, 0) for item in items if model.is_borrowed(item)]
    # A mixture's density is that of either part, divided by the part's conditional probability.
    weight = population[BORROWED_WEIGHT] if prior.is_robust else np.ones(1)
    is_borrowed = weight.min() > 0
    density = prior.compute_log_density(population) if is_borrowed else sum(vague)
    probability = weight if is_borrowed else np.maximum(1 - weight, 1e-16)
    return stated | {"joint_prior": density - np.log(probability)}


def _compute_stated_log_priors(model: Model, population: Draws) -> dict[str, Floats]:
    densities = {}
    for parameter in model.parameters:
        if parameter.prior == BORROWED:
            continue
        inputs = [evaluate_population(model, x, population) for x in parameter.prior.arguments]
        prior = FAMILIES[parameter.prior.name].to_scipy(*inputs)
        lower, upper = parameter.truncation
        mass = (1 if lower is None else prior.sf(lower)) - (0 if upper is None else prior.sf(upper))
        densities[parameter.name] = prior.logpdf(population[parameter.name]) - np.log(mass)
    for block in model.blocks:
        if block.prior is None:
            continue
        matrix = build_covariance_matrix(block, model, population)
        first, *rest = (evaluate_population(model, expr, {}) for expr in block.prior.arguments)
        if block.prior.name == "lkj":
            log_variances = np.log(np.diagonal(matrix, axis1=1, axis2=2)).sum(axis=1)
            densities[block.name] = (first - 1) * (np.linalg.slogdet(matrix)[1] - log_variances)
        else:
            family = stats.wishart if block.prior.name == "wishart" else stats.invwishart
            densities[block.name] = family(float(first), rest[0]).logpdf(np.moveaxis(matrix, 0, -1))
    return densities


def compute_power_scale_sensitivity(values: Floats, log_prior: Floats) -> float:
    """Return ArviZ's power-scaling sensitivity of one quantity."""
    if np.ptp(log_prior) < 1e-6 or np.ptp(values) == 0:
        return 0.0
    lower, upper = (softmax((power - 1) * log_prior)[None] for power in _POWERS)
    with np.errstate(invalid="ignore"):  # rounding can make a squared distance of 0 negative
        sensitivity = array_stats.power_scale_sense(values[None], lower, upper, *_POWERS)
    return float(np.nan_to_num(sensitivity))


def compute_prior_sensitivity(model: Model, posterior: Draws, prior: Draws) -> pd.DataFrame:
    """Return a row for each quantity of `prior`.

    `width` is the posterior IQR over the prior IQR, `prior_cdf` is the prior CDF at the posterior
    median, and `source` names the most influential prior of a sensitive quantity. The likelihood
    is not scaled: given the random effects, its variance makes that estimate mostly noise.
    """
    densities = compute_log_priors(model, posterior)
    joint = np.sum(list(densities.values()), axis=0)
    rows = {}
    for name, prior_draws in prior.items():
        draws, source = posterior[name], ""
        sensitivity = compute_power_scale_sensitivity(draws, joint)
        if sensitivity >= SENSITIVITY_THRESHOLD:
            by_prior = {k: compute_power_scale_sensitivity(draws, v) for k, v in densities.items()}
            source = max(by_prior, key=by_prior.__getitem__)
        width = stats.iqr(draws) / stats.iqr(prior_draws)
        rows[name] = sensitivity, width, np.mean(prior_draws < np.median(draws)), source
    columns = ["sensitivity", "width", "prior_cdf", "source"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)
