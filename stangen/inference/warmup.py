"""Staged warm-up: short pilots, pooled over the chains, until their tuning is stable."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from stangen.arrays import Floats, Ints, Mask
from stangen.inference.chains import ChainRunner, SamplingPhase
from stangen.inference.convergence import compute_split_rhat
from stangen.inference.grid_refinement import (
    CHECKED_DRAW_COUNT,
    adapt_burn_in_grid,
    refine_grid_until_accurate,
)
from stangen.inference.metric import estimate_diagonal_metric, estimate_low_rank_metric
from stangen.inference.posterior import CompiledPosterior
from stangen.inference.reparameterization import estimate_linearization
from stangen.inference.settings import Settings
from stangen.inference.state import SamplerState
from stangen.runtime.draws import Draws, concatenate_draws, get_thinned_indices, index_draws
from stangen.runtime.interface import ChainResult, NutsTuning

# Iterations and tree depth. The first two pilots are burn-in.
PILOTS = [(25, 3), (20, 5), (30, 6), (40, 7), (60, 8), (90, 8), (140, 9), (200, 10)]
BURN_IN_PILOT_COUNT = 2
LONG_PILOT_INDEX = 6
STEP_SIZE_ITERATIONS = 20
ADAPT_DELTA = 0.8
ADAPT_DELTA_AFTER_DIVERGENCES = 0.9
MAX_PILOT_RHAT = 1.12  # about 30 effective draws: with fewer, a pilot has missed the tails
MAX_SCALE_RATIO = 1.5
_MAX_TRANSFORMED_DRAWS = 600
_MIN_CURVATURE = 30  # limits the first pilot's steps in parameters with small gradients


@dataclass(frozen=True)
class PooledWarmupDraws:
    """Pilot draws of all chains, in one parameterization."""

    draws: Draws
    positions: Floats
    gradients: Floats

    def append_draws(self, later: "PooledWarmupDraws") -> "PooledWarmupDraws":
        return PooledWarmupDraws(
            concatenate_draws([self.draws, later.draws]),
            np.concatenate([self.positions, later.positions]),
            np.concatenate([self.gradients, later.gradients]),
        )

    def select_draws(self, index: Ints | Mask | slice) -> "PooledWarmupDraws":
        draws = index_draws(self.draws, index)
        return PooledWarmupDraws(draws, self.positions[index], self.gradients[index])

    def select_finite_draws(self) -> "PooledWarmupDraws":
        return self.select_draws(np.isfinite(self.positions + self.gradients).all(axis=1))

    def thin_draws(self, max_count: int) -> "PooledWarmupDraws":
        return self.select_draws(get_thinned_indices(len(self.positions), max_count))

    def find_z_columns(self, posterior: CompiledPosterior) -> Ints:
        """The columns of the conditional effects, [subjects, effects].

        stanli does not name its unconstrained parameters. The matrix z has no constraint, so its
        elements appear unchanged in the positions, in column-major order.
        """
        z = self.draws[posterior.program.conditional_effects[1]]
        first_elements = z[:, 0, :1]
        start = np.abs(self.positions - first_elements).max(axis=0).argmin()
        return np.asarray(start + np.arange(z[0].size).reshape(z[0].shape, order="F"))


def run_warmup(
    runner: ChainRunner, posterior: CompiledPosterior, inits: Draws, settings: Settings
) -> SamplerState:
    """Return the state after warm-up: positions, tuning and parameterization for sampling."""
    gradients = posterior.sampling_program.compute_log_density(inits).gradients
    metric = 1 / np.clip(np.abs(gradients).mean(axis=0), _MIN_CURVATURE, 1e20)
    state = SamplerState(posterior, inits, [NutsTuning(0.3, metric)] * settings.chains)
    diverged, max_depth = False, settings.max_treedepth
    if not settings.warmup or _adapts_coordinates(posterior):
        state, diverged = _run_pilots(runner, state, settings)
    if settings.warmup:
        adapt_delta = settings.adapt_delta or ADAPT_DELTA
        phase = SamplingPhase("Stan's warm-up", settings.warmup, max_depth, adapt_delta, True)
        state = replace(state, tunings=[NutsTuning(1.0, np.ones(len(metric)))] * settings.chains)
        return state.advance_chains(state.run_phase(runner, phase))
    return _tune_step_size(runner, state, settings, diverged)


def extend_warmup(runner: ChainRunner, state: SamplerState, settings: Settings) -> SamplerState:
    """Run the long pilots. Frequent divergences indicate a region that the short ones missed."""
    state, _ = _run_pilots(runner, state, settings, LONG_PILOT_INDEX)
    return _tune_step_size(runner, state, settings, diverged=True)


def _tune_step_size(
    runner: ChainRunner, state: SamplerState, settings: Settings, diverged: bool
) -> SamplerState:
    max_depth = settings.max_treedepth
    default_delta = ADAPT_DELTA_AFTER_DIVERGENCES if diverged else ADAPT_DELTA
    adapt_delta = settings.adapt_delta or default_delta
    # The rejection rate scales with step_size^2, and a lower rate needs more iterations.
    step_factor = np.sqrt((1 - adapt_delta) / (1 - ADAPT_DELTA))
    iterations = int(np.clip(STEP_SIZE_ITERATIONS / step_factor, STEP_SIZE_ITERATIONS, 100))
    state = state.scale_step_size(step_factor)
    phase = SamplingPhase("Tuning the step size", iterations, max_depth, adapt_delta)
    return state.advance_chains(state.run_phase(runner, phase))


def _adapts_coordinates(posterior: CompiledPosterior) -> bool:
    return posterior.program.is_conditional and not posterior.prior_only


def _run_pilots(
    runner: ChainRunner, state: SamplerState, settings: Settings, first_index: int = 0
) -> tuple[SamplerState, bool]:
    """Return the final state, and whether the last pilot had a divergence."""
    previous: PooledWarmupDraws | None = None
    scales = state.tunings[0].inverse_metric
    scales = np.diag(scales) if scales.ndim == 2 else scales
    for number, (iterations, depth) in enumerate(PILOTS[first_index:], start=first_index + 1):
        iterations = max(iterations, iterations * 4 // settings.chains)
        depth = min(depth, settings.max_treedepth)
        is_past_burn_in = number > BURN_IN_PILOT_COUNT
        phase = SamplingPhase(
            f"Pilot {number}",
            iterations,
            depth,
            ADAPT_DELTA,
            saves_gradients=True,
            is_burn_in=not is_past_burn_in,
        )
        chains = state.run_phase(runner, phase)
        state, posterior = state.advance_chains(chains), state.posterior
        latest = _pool_chains(chains, skip_count=0 if is_past_burn_in else iterations // 2)
        pool = previous.append_draws(latest) if previous else latest
        variance_ratios = estimate_diagonal_metric(pool.positions, pool.gradients) / scales
        log_scale_change = np.abs(np.log(variance_ratios)).max() / 2
        is_stable = is_past_burn_in and bool(log_scale_change < np.log(MAX_SCALE_RATIO))
        is_stable = is_stable and _compute_max_rhat(posterior, chains) < MAX_PILOT_RHAT

        if number in (BURN_IN_PILOT_COUNT, BURN_IN_PILOT_COUNT + 1):
            posterior = posterior.resize_grid(posterior.extract_values(latest.draws)[0])
        posterior = posterior.cover_delays(*posterior.extract_values(latest.draws))
        # A covariance that Stan accepts may be singular to NumPy; the state is then unchanged.
        with suppress(np.linalg.LinAlgError):
            values = posterior.extract_values(latest.thin_draws(CHECKED_DRAW_COUNT).draws)
            check_grid = refine_grid_until_accurate if is_past_burn_in else adapt_burn_in_grid
            posterior = check_grid(posterior, *values)
            is_stable = is_stable and posterior is state.posterior
            if _adapts_coordinates(posterior):
                values = posterior.extract_values(pool.draws)
                z_columns = pool.find_z_columns(posterior)
                estimate = estimate_linearization(runner, posterior, *values, z_columns)
                posterior = replace(posterior, linearisation=estimate or posterior.linearisation)
            if posterior is not state.posterior:
                thinned = pool.thin_draws(_MAX_TRANSFORMED_DRAWS)
                transformed = _transform_pool(runner, thinned, state.posterior, posterior)
                state = state.transform_coordinates(posterior)
                pool = latest = transformed
        metric = scales = estimate_diagonal_metric(pool.positions, pool.gradients)
        if is_past_burn_in:
            cost, previous = _estimate_gradient_microseconds(posterior), latest
            metric = estimate_low_rank_metric(pool.positions, pool.gradients, cost)
        state = state.replace_metric(metric)
        if is_stable:
            break
    return state, any(chain.draws["divergent__"][iterations // 3 :].any() for chain in chains)


def _estimate_gradient_microseconds(posterior: CompiledPosterior) -> float:
    """A rough lower bound. It reads no timing, so that a seed repeats its draws."""
    has_ode = bool(posterior.program.plan.structure.ode_states)
    return 40 + (2.5 if has_ode else 0.25) * int(posterior.records.observed.sum())


def _pool_chains(chains: list[ChainResult], skip_count: int) -> PooledWarmupDraws:
    """Omit chains with a far lower lp__ than the best, whose gradients would dominate."""
    pools = [
        PooledWarmupDraws(chain.draws, points.positions, points.gradients)
        for chain in chains
        if (points := chain.unconstrained)
    ]
    pools = [pool.select_draws(slice(skip_count, None)) for pool in pools]
    best_lp = max((pool.draws["lp__"] for pool in pools), key=np.mean)
    min_lp = best_lp.mean() - 10 * max(best_lp.std(), np.sqrt(pools[0].positions.shape[1]))
    retained = [pool for pool in pools if pool.draws["lp__"].mean() >= min_lp]
    return reduce(PooledWarmupDraws.append_draws, retained).select_finite_draws()


def _compute_max_rhat(posterior: CompiledPosterior, chains: list[ChainResult]) -> float:
    extract = posterior.program.extract_population_draws
    values = [
        np.column_stack([chain.draws["lp__"], *extract(chain.draws).values()]) for chain in chains
    ]
    return float(np.nanmax(compute_split_rhat(np.stack(values)), initial=1))


def _transform_pool(
    runner: ChainRunner, pool: PooledWarmupDraws, old: CompiledPosterior, new: CompiledPosterior
) -> PooledWarmupDraws:
    """Transform `pool` from `old` to `new`. Only the effects change, which are unconstrained."""
    parameters = new.to_stan_parameters(*old.extract_values(pool.draws))
    gradients = new.sampling_program.compute_log_density(parameters).gradients
    runner.gradient_count += len(gradients)
    draws, positions = {**pool.draws, **parameters}, pool.positions.copy()
    if new.linearisation is not old.linearisation:
        positions[:, pool.find_z_columns(old)] = parameters[new.program.conditional_effects[1]]
    return PooledWarmupDraws(draws, positions, gradients).select_finite_draws()
