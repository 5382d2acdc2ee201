"""Simulation-based calibration (Talts et al. 2018; Modrak et al. 2023).

A prior draw has a uniform rank in the posterior of the data that were simulated from it.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats

from stangen.analysis.arms import simulate_arm_means
from stangen.analysis.checks.intervals import find_intervals
from stangen.analysis.columns import compute_censoring_limits
from stangen.analysis.draws import JointDraws
from stangen.analysis.events import list_event_endpoints, replace_events, simulate_events
from stangen.arrays import Floats
from stangen.dataset.records import Records
from stangen.errors import InputError, StangenError
from stangen.fits.executors import run_jobs
from stangen.inference.evaluation import evaluate_model
from stangen.inference.inits import draw_effects
from stangen.inference.sampling import sample_posterior
from stangen.inference.settings import Settings
from stangen.model.model import Model
from stangen.model.population import compute_initial_values, draw_from_prior
from stangen.model.structure.analysis import list_endpoint_expressions
from stangen.model.tree import Ref
from stangen.runtime.draws import Draws, get_thinned_indices, index_draws

log = logging.getLogger(__name__)

FALSE_POSITIVE_RATE = 0.01  # of a correct model, over all quantities together
MAX_FAILURE_FRACTION = 0.05
LOG_LIKELIHOOD = "log likelihood"
_MAX_RANKED_DRAWS = 200


@dataclass(frozen=True)
class CalibrationData:
    ranks: pd.DataFrame  # a row for each fitted simulation: the true value's rank, in [0, 1]
    not_converged: int
    failures: list[str]

    @property
    def table(self) -> pd.DataFrame:
        """For each quantity: ArviZ's test of uniformity, and the 90% intervals' coverage."""
        ranks = self.ranks
        p_values = array_stats.uniformity_test(ranks.to_numpy().T)[0]
        coverage = ((ranks > 0.05) & (ranks < 0.95)).mean()
        table = pd.DataFrame({"mean_rank": ranks.mean(), "coverage": coverage, "p": p_values})
        return table.assign(uniform=table["p"] >= FALSE_POSITIVE_RATE / len(table))

    @property
    def passed(self) -> bool:
        max_failures = MAX_FAILURE_FRACTION * (len(self.ranks) + len(self.failures))
        return bool(self.table["uniform"].all()) and len(self.failures) <= max_failures


@dataclass(frozen=True, eq=False)
class SimulatedTrial:
    model: Model
    records: Records  # with simulated observations
    population: Draws  # the true values, as one draw
    effects: Draws
    settings: Settings


def run_calibration(
    model: Model,
    records: Records,
    truth: tuple[Model, Records],
    count: int,
    settings: Settings,
    scheduler: str | None,
) -> CalibrationData:
    """Fit `model` to `count` datasets simulated from `truth`, which may be another model."""
    rng = np.random.default_rng(settings.seed)
    population, effects, simulated = _simulate_from_prior(*truth, count, rng)
    if not np.array_equal(records.observed, truth[1].observed):
        raise InputError("The two specs must observe the same rows of the data.")
    if not population.keys() & compute_initial_values(model).keys():
        raise InputError("The two specs have no estimated parameter in common.")
    datasets = [_replace_observations(model, records, dv) for dv in simulated]
    if list_event_endpoints(model) != list_event_endpoints(truth[0]):
        raise InputError("The two specs must have the same `hazard` endpoints.")
    for endpoint in list_event_endpoints(model):
        events = simulate_events(JointDraws(truth[0], population, effects), truth[1], endpoint, rng)
        datasets = [replace_events(model, x, endpoint, events, k) for k, x in enumerate(datasets)]
    if arms := records.arms:
        if not truth[1].arms or not np.array_equal(arms.observed, truth[1].arms.observed):
            raise InputError("The two specs must have the same `aggregate_data`.")
        means = np.full((count, len(arms.dv)), np.nan)
        means[:, arms.observed] = simulate_arm_means(truth[0], truth[1].arms, population, rng)
        datasets = [
            replace(x, arms=replace(arms, dv=dv)) for x, dv in zip(datasets, means, strict=True)
        ]
    trials = [
        SimulatedTrial(
            model,
            dataset,
            index_draws(population, [index]),
            index_draws(effects, [index]),
            replace(settings, seed=int(rng.integers(2**31)), cores=None),
        )
        for index, dataset in enumerate(datasets)
    ]
    results, failures = {}, []
    for outcome in run_jobs(_compute_ranks, trials, cores=settings.cores, scheduler=scheduler):
        if outcome.result is not None:
            results[trials.index(outcome.job)] = outcome.result
        elif isinstance(outcome.error, StangenError):
            failures.append(str(outcome.error))
        elif outcome.error:
            raise outcome.error
        log.info("Fitted %d of %d simulations.", len(results) + len(failures), count)
    if len(results) < 2:
        raise StangenError(f"The simulations could not be fitted: {failures[0]}")
    ranks = pd.DataFrame([results[index][0] for index in sorted(results)])
    return CalibrationData(ranks, sum(not converged for _, converged in results.values()), failures)


def _simulate_from_prior(
    model: Model, records: Records, count: int, rng: np.random.Generator
) -> tuple[Draws, Draws, Floats]:
    for endpoint in model.endpoints:
        dependencies = model.collect_dependencies(list_endpoint_expressions(endpoint))
        if Ref("column", "DV") in dependencies or endpoint.log_likelihood is not None:
            raise InputError(
                f"{endpoint.name} cannot be simulated: it needs an `error`, `distribution` or "
                "`hazard` that does not read DV."
            )
    if not records.observed.any() or not compute_initial_values(model):
        raise InputError("Calibration needs an estimated parameter, and rows with EVID 0.")
    # Rejected draws are outside the prior's support, so surplus draws replace them.
    population = draw_from_prior(model, 3 * count, rng)
    effects = draw_effects(model, records, population, rng)
    seed = int(rng.integers(2**31))
    outputs = evaluate_model(model, records, population, effects, seed=seed)
    is_event_row = np.isin(records.endpoint[records.observed], list_event_endpoints(model))
    dv = np.where(is_event_row, 0 * outputs["ipred"], outputs["replicate"])
    usable = np.flatnonzero(np.isfinite(dv).all(axis=1))[:count]
    if len(usable) < count:
        raise StangenError("The model is undefined at most prior draws. Tighten priors or bounds.")
    return index_draws(population, usable), index_draws(effects, usable), dv[usable]


def _replace_observations(model: Model, records: Records, simulated: Floats) -> Records:
    dv = np.full(len(records.time), np.nan)
    dv[records.observed] = simulated
    lower, upper = compute_censoring_limits(model, records)
    censored = (dv > upper).astype(np.int64) - (dv < lower)
    limit = np.select([censored < 0, censored > 0], [lower, upper], np.nan)
    columns = {**records.columns, "DV": dv}
    low, high = (ends[0] for ends in find_intervals(model, records, dv[None]))
    low[censored != 0] = high[censored != 0] = np.nan
    records = replace(records, interval_low=low, interval_high=high, columns=columns)
    dv = np.where(np.isnan(low), dv, (low + high) / 2)
    return replace(records, dv=dv, censored=censored, limit=limit)


def _compute_ranks(trial: SimulatedTrial) -> tuple[dict[str, float], bool]:
    posterior = sample_posterior(trial.model, trial.records, trial.settings, limits_mcse=False)
    draws, rng = posterior.draws, np.random.default_rng(trial.settings.seed)
    shape = draws.stats["lp"].shape
    # Thin to nearly independent draws, since autocorrelation makes the ranks non-uniform.
    min_ess = np.nan_to_num(posterior.summary[["ess_bulk", "ess_tail"]].min().min())
    max_count = int(np.clip(min_ess / 2, 10, _MAX_RANKED_DRAWS))
    indices = np.unravel_index(get_thinned_indices(shape[0] * shape[1], max_count), shape)
    population, effects = (index_draws(x, indices) for x in (draws.population, draws.effects))

    estimated = list(compute_initial_values(trial.model))
    names = [name for name in estimated if name in trial.population]
    pairs = {name: (trial.population[name][0], population[name]) for name in names}
    shared = [
        k for k, v in effects.items() if np.shape(trial.effects.get(k, ()))[1:] == v.shape[1:]
    ]
    pairs |= {f"first eta_{k}": (trial.effects[k][0, 0], effects[k][:, 0]) for k in shared}
    if names == estimated and len(shared) == len(effects):
        # Unlike a parameter's rank, this one detects a posterior that ignores the data.
        theta = {k: np.concatenate([trial.population[k], population[k]]) for k in names}
        eta = {k: np.concatenate([trial.effects[k], effects[k]]) for k in shared}
        outputs = evaluate_model(trial.model, trial.records, theta, eta, output="subjects")
        total = np.nan_to_num(outputs["subject_log_lik"].sum(axis=1), nan=-np.inf)
        pairs[LOG_LIKELIHOOD] = total[0], total[1:]
    ranks = {
        name: float(np.sum(samples < truth) + rng.random()) / (len(samples) + 1)
        for name, (truth, samples) in pairs.items()
    }
    return ranks, posterior.converged
