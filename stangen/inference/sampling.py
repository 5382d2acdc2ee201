"""Samples a model's posterior until it converges, and checks the draws."""

import logging
import secrets
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from stangen.dataset.errors import make_data_error
from stangen.dataset.records import Records
from stangen.dataset.sampling_form import to_sampling_form
from stangen.errors import InputError, StangenError
from stangen.inference import diagnostics, precision
from stangen.inference.aggregate import find_simulation_error
from stangen.inference.chains import ChainRunner, SamplingPhase
from stangen.inference.checkpoint import RunStore
from stangen.inference.divergences import DivergencePolicy
from stangen.inference.draws import PosteriorDraws, collect_draws
from stangen.inference.grid_refinement import (
    ZERO_PREDICTION_HINT,
    find_zero_predictions,
    refine_grid_until_accurate,
)
from stangen.inference.inits import find_inits
from stangen.inference.mixture import draw_classes, find_label_switching
from stangen.inference.posterior import CompiledPosterior
from stangen.inference.restarts import Restart
from stangen.inference.settings import Settings
from stangen.inference.state import SamplerState
from stangen.inference.stopping import StoppingRule
from stangen.inference.summary import summarize_draws
from stangen.inference.threads import choose_threads
from stangen.inference.warmup import run_warmup
from stangen.model.model import Model
from stangen.runtime.cores import count_available_cores, limit_cores

log = logging.getLogger(__name__)

# Observed rows times NUTS iterations at which a compile saves several times its own duration.
LONG_FIT_ROW_ITERATIONS = 100_000_000


@dataclass(frozen=True)
class SamplingResult:
    posterior: CompiledPosterior  # with the final grid and parameterization
    draws: PosteriorDraws
    summary: pd.DataFrame
    converged: bool
    warnings: list[str]
    seed: int
    gradient_count: int
    sample_seconds: float
    resumed_seconds: float  # the part of them that an earlier command spent
    restarts: list[Restart]


def is_long_fit(records: Records, settings: Settings) -> bool:
    """Whether `auto` compiles. It reads no timing, core count or cache, so that a seed repeats."""
    iterations = settings.chains * ((settings.warmup or 250) + (settings.draws or 250))
    return (
        not settings.prior_only
        and int(records.observed.sum()) * iterations >= LONG_FIT_ROW_ITERATIONS
    )


def sample_posterior(
    model: Model,
    records: Records,
    settings: Settings,
    store: RunStore | None = None,
    *,
    limits_mcse: bool = True,
) -> SamplingResult:
    """Without `limits_mcse`, sampling stops as soon as R-hat and ESS pass."""
    with limit_cores(settings.cores or count_available_cores()):
        result = _sample_posterior(*to_sampling_form(model, records), settings, store, limits_mcse)
        if model.mixture:
            result = _restore_classes(result, model, records)
        if model.aggregate and not settings.prior_only:
            warnings = find_simulation_error(
                model, records, result.posterior, *result.draws.thin_draws()
            )
            result = replace(
                result,
                warnings=result.warnings + warnings,
                converged=result.converged and not warnings,
            )
        if not (model.mixture or model.aggregate):
            return result
        sampled = result.posterior
        model = replace(model, solver=sampled.model.solver)
        return replace(result, posterior=replace(sampled, model=model, records=records))


def _restore_classes(result: SamplingResult, model: Model, records: Records) -> SamplingResult:
    """Add the classes to the draws of a fit that summed them out."""
    draws, posterior = result.draws, result.posterior
    pooled = draw_classes(posterior, *draws.pool_chains(), np.random.default_rng(result.seed))
    effects = {name: x.reshape(*draws.stats["lp"].shape, -1) for name, x in pooled.items()}
    warnings = (
        [] if posterior.prior_only else find_label_switching(model, records, draws.population)
    )
    return replace(
        result,
        draws=replace(draws, effects=effects),
        warnings=[*result.warnings, *warnings],
    )


def _sample_posterior(
    model: Model, records: Records, settings: Settings, store: RunStore | None, limits_mcse: bool
) -> SamplingResult:
    if not model.parameters and not model.blocks:
        raise InputError(
            "Every parameter is fixed, so there is nothing to fit. Use `stangen simulate`, or "
            "give a parameter a prior in place of its value."
        )
    seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
    threads = choose_threads(model, records, settings)
    posterior = CompiledPosterior.from_model(
        model,
        records,
        prior_only=settings.prior_only,
        threads=threads,
        prefers_compiled=is_long_fit(records, settings),
    )
    compile_seconds, rng = posterior.compile_seconds, np.random.default_rng(seed)
    runner = ChainRunner(rng, count_available_cores(), store)
    posterior, inits = find_inits(posterior, settings.chains, rng)
    restarts: list[Restart] = []
    while True:
        state = run_warmup(runner, posterior, inits, settings)
        state, draws, summary, failures = _draw_until_converged(
            runner, state, settings, restarts, limits_mcse
        )
        posterior = state.posterior
        if posterior.program.backend.has_delay_limits:
            posterior = posterior.cover_delays(*draws.pool_chains())
        posterior = refine_grid_until_accurate(posterior, *draws.pool_chains(), is_final=True)
        if posterior is state.posterior:
            break
        log.info("The solver's grid was too coarse or too short; restarting on a larger one.")
        restarts.append(Restart("grid", draws.stats["lp"].size, draws.divergences))
        inits = state.transform_coordinates(posterior).last_draws
    if (is_zero := find_zero_predictions(posterior, *draws.thin_draws()).any(axis=0)).any():
        cause = "The fit is not valid: in the posterior the prediction falls to 1e-250 or less. "
        raise StangenError(str(make_data_error(records, is_zero, cause + ZERO_PREDICTION_HINT)))
    seconds = runner.seconds - (posterior.compile_seconds - compile_seconds)

    stats, max_depth = draws.stats, settings.max_treedepth
    warnings = diagnostics.describe_failures(failures, summary, draws.draws_per_chain)
    if not failures:
        warnings += precision.describe_imprecise_estimates(summary)
    warnings += diagnostics.collect_sampler_warnings(stats, max_depth, draws.rejections)
    warnings += diagnostics.describe_discarded_divergences(restarts)
    if not settings.prior_only:
        warnings += diagnostics.find_boundary_estimates(model, draws.population)
    is_divergent = stats["diverging"].mean() > diagnostics.MAX_DIVERGENT_FRACTION
    converged, gradient_count = not (failures or is_divergent), runner.gradient_count
    return SamplingResult(
        posterior,
        draws,
        summary,
        converged,
        warnings,
        seed,
        gradient_count,
        seconds,
        runner.resumed_seconds,
        restarts,
    )


def _draw_until_converged(
    runner: ChainRunner,
    state: SamplerState,
    settings: Settings,
    restarts: list[Restart],
    limits_mcse: bool,
) -> tuple[SamplerState, PosteriorDraws, pd.DataFrame, list[str]]:
    """Add draws until convergence or the maximum. Also return the convergence failures."""
    rule, policy = StoppingRule(settings, limits_mcse), DivergencePolicy(runner, settings, restarts)
    batches: list[PosteriorDraws] = []
    seconds_per_draw = 0.0
    while True:
        while (completed := sum(batch.draws_per_chain for batch in batches)) < rule.required_count:
            count = min(rule.batch_size, rule.required_count - completed)
            label = f"Drawing {completed + 1:,} to {completed + count:,} per chain"
            remaining = seconds_per_draw * (rule.expected_count - completed) or None
            phase = SamplingPhase(label, count, settings.max_treedepth, remaining_seconds=remaining)
            start_seconds = runner.seconds
            chains = state.run_phase(runner, phase)
            seconds_per_draw = (runner.seconds - start_seconds) / count
            state = state.advance_chains(chains)
            batches.append(collect_draws(state.posterior, chains))
            if retuned := policy.retune_sampler(state, batches):
                # Discard all draws: selecting batches without divergences would bias the sample.
                state, batches = retuned, []

        draws = PosteriorDraws.from_batches(batches)
        batches = [draws]
        summary = summarize_draws(draws.population or {"lp__": draws.stats["lp"]})
        model = state.posterior.model
        failures = diagnostics.find_convergence_failures(model, summary, draws.effects, draws.stats)
        if not rule.require_more_draws(summary, draws.effects, has_converged=not failures):
            return state, draws, summary, failures
