"""The cost of a gradient, and effective draws per second. Each part yields its table's rows."""

import json
from functools import cache, partial
from pathlib import Path

import numpy as np

import stangen
from benchmarks.cases import EXAMPLES, select_baseline_cases
from benchmarks.runs import (
    CHAINS,
    build_unit_tuning,
    count_parallel_chains,
    prepare_posterior_points,
    run_timed_fit,
    time_gradient,
)
from stangen.inference.inits import build_initial_population, build_zero_effects
from stangen.inference.summary import summarize_draws
from stangen.runtime.cmdstan.cache import compute_digest
from stangen.runtime.draws import concatenate_draws, index_draws
from stangen.runtime.interface import NutsRun

COUNTS_PATH = Path(__file__).with_name("baseline_counts.json")
FIXED_PARAMETERIZATIONS = ("non_centered", "semi_centered", "centered")
MAX_DRAWS = 2000  # per chain, for a fixed parameterization: some would run for an hour
MIN_RATE_FRACTION = 1 / 3  # of `auto`'s rate: slower parameterizations run on one seed only
# The time of a shorter fit depends mostly on which batch first meets the R-hat limit.
SHORT_FIT_SECONDS = 3
SHORT_FIT_SEED_COUNT = 15
POINT_COUNT = 4
MAX_LOG_DENSITY_SD = 0.05  # equals the tolerance of grid refinement


def run_short_fit(case):
    """Return a short fit, which supplies posterior draws and a refined grid."""
    return run_timed_fit(case, 1, draws=25).fit


@cache
def measure_baseline_cost(case):
    """Return the baseline's seconds per gradient, and the SD of its log-density difference."""
    fit = run_short_fit(case)
    posterior, points = prepare_posterior_points(case, fit, "non_centered", 20)
    baseline = case.load_baseline()
    baseline_points = case.to_baseline_parameters(points)
    difference = (
        baseline.compute_log_density(baseline_points).values
        - posterior.sampling_program.compute_log_density(points).values
    )
    if not difference.std() <= MAX_LOG_DENSITY_SD:
        raise RuntimeError(
            f"{case.name}: the log-density difference from the baseline has SD "
            f"{difference.std():.3g}, above {MAX_LOG_DENSITY_SD}"
        )
    baseline_points = case.to_baseline_parameters(
        prepare_posterior_points(case, fit, "non_centered", POINT_COUNT)[1]
    )
    return time_gradient(baseline, baseline_points), difference.std()


def measure_gradients(cases, _options):
    """Microseconds of CPU time per gradient, at posterior draws"""
    for case in select_baseline_cases(cases):
        baseline, difference_sd = measure_baseline_cost(case)
        row = {"Case": case.name, "Baseline": 1e6 * baseline}
        for parameterization in ("auto", "non_centered"):
            posterior, points = prepare_posterior_points(
                case, run_short_fit(case), parameterization, POINT_COUNT
            )
            cost = time_gradient(posterior.sampling_program, points)
            row |= {
                f"`{parameterization}`": 1e6 * cost,
                f"Gain, `{parameterization}`": baseline / cost,
            }
        yield row | {"SD of log-density gap": f"{difference_sd:.0e}"}


def count_baseline_gradients(case, seed):
    """Count the gradients of 500 + 500 NUTS iterations on the non-centered program.

    It has the baseline's density. Counts do not depend on machine load, so they are stored until
    the baseline or its data change.
    """
    key = f"{case.name} {seed}"
    inputs = compute_digest(case.baseline_code, case.table.to_csv(float_format="%.6g"))
    if (saved := _load_counts().get(key)) and saved["inputs"] == inputs:
        return saved
    posterior, _ = prepare_posterior_points(case, run_short_fit(case), "non_centered", 1)
    model, program = posterior.model, posterior.sampling_program
    init = posterior.to_stan_parameters(
        build_initial_population(model), build_zero_effects(model, posterior.records)
    )
    sample_chains = partial(program.sample_chains, cores=count_parallel_chains())
    warmups = sample_chains(
        index_draws(init, [0] * CHAINS),
        [build_unit_tuning(program, init, 1.0)] * CHAINS,
        NutsRun(500, max_depth=10, seed=2 * seed, adapt_delta=0.8),
    )
    chains = sample_chains(
        concatenate_draws([index_draws(warmup.draws, [-1]) for warmup in warmups]),
        [warmup.tuning for warmup in warmups],
        NutsRun(500, max_depth=10, seed=2 * seed + 1),
    )
    retained = [posterior.program.extract_population_draws(chain.draws) for chain in chains]
    summary = summarize_draws(
        {name: np.stack([draws[name] for draws in retained]) for name in retained[0]}
    )
    count = {
        "inputs": inputs,
        "gradients": sum(chain.gradient_count for chain in [*warmups, *chains]),
        "ess": round(summary["ess_bulk"].min(), 1),
        "rhat": round(summary["rhat"].max(), 3),
        "divergences": int(sum(chain.draws["divergent__"].sum() for chain in chains)),
    }
    COUNTS_PATH.write_text(
        json.dumps(_load_counts() | {key: count}, indent=1, sort_keys=True) + "\n"
    )
    return count


def _load_counts():
    return json.loads(COUNTS_PATH.read_text()) if COUNTS_PATH.exists() else {}


def list_baseline_counts(cases, options):
    """The baselines under Stan's own warm-up: 4 chains of 500 + 500"""
    for case in select_baseline_cases(cases):
        for seed in options.seeds:
            count = count_baseline_gradients(case, seed)
            yield {
                "Case": case.name,
                "Seed": seed,
                "Gradients": count["gradients"],
                "Smallest bulk ESS": count["ess"],
                "Largest R-hat": f"{count['rhat']:.3f}",
                "Divergences": count["divergences"],
            }


def measure_ess_rates(cases, options):
    """Smallest bulk ESS per second of sampling, warm-up included: medians over the seeds

    A baseline's time is its gradient count on the fast program times its own gradient's cost,
    divided by the number of chains that run in parallel.
    """
    for case in select_baseline_cases(cases):
        fits = [run_timed_fit(case, seed) for seed in options.seeds]
        rates = [timed.rate for timed in fits]
        gradient_counts = [count_baseline_gradients(case, seed) for seed in options.seeds]
        cpu = (
            np.array([count["gradients"] for count in gradient_counts])
            * measure_baseline_cost(case)[0]
        )
        per_cpu = np.median([count["ess"] for count in gradient_counts] / cpu)
        yield {
            "Case": case.name,
            "Baseline, s": np.median(cpu) / count_parallel_chains(),
            "Baseline, ESS/s": per_cpu * count_parallel_chains(),
            "stangen, s": np.median([timed.seconds for timed in fits]),
            "stangen, ESS/s": np.median(rates),
            "Range": f"{min(rates):.3g} to {max(rates):.3g}",
            "Gain": np.median(rates) / (per_cpu * count_parallel_chains()),
            "Gain in CPU time": np.median([timed.ess / timed.cpu for timed in fits]) / per_cpu,
            "Converged": f"{sum(timed.fit.converged for timed in fits)} of {len(fits)}",
        }


def compute_median_rate(fits):
    return np.median([timed.rate for timed in fits])


def compare_parameterizations(cases, options):
    """`auto` against the fixed parameterizations: ESS per second, medians over the seeds

    A fixed parameterization stops at 2,000 draws per chain; * means unconverged on some seed.
    A case that `auto` fits in under 3 s runs every parameterization on 15 seeds.
    A rate in parentheses was below a third of `auto` on the first seed, and ran on no other.
    `auto` is verified against the reference posterior, or else the converged fixed fit of most ESS.
    """
    for case in cases:
        seeds = list(options.seeds)
        is_short = (
            np.median([run_timed_fit(case, seed).seconds for seed in seeds]) < SHORT_FIT_SECONDS
        )
        if is_short:
            seeds += range(max(seeds) + 1, max(seeds) + 1 + SHORT_FIT_SEED_COUNT - len(seeds))
        fits = {"auto": [run_timed_fit(case, seed) for seed in seeds]}
        for parameterization in FIXED_PARAMETERIZATIONS:
            fit = partial(
                run_timed_fit, case, parameterization=parameterization, max_draws=MAX_DRAWS
            )
            min_rate = MIN_RATE_FRACTION * compute_median_rate(fits["auto"])
            is_competitive = fit(seeds[0]).rate >= min_rate
            fits[parameterization] = [
                fit(seed) for seed in (seeds if is_competitive or is_short else seeds[:1])
            ]
        rates = {
            parameterization: compute_median_rate(runs) for parameterization, runs in fits.items()
        }
        row = {"Case": case.name, "Seeds": len(seeds)}
        for parameterization, rate in rates.items():
            runs = fits[parameterization]
            text = f"{rate:.3g}" + "*" * any(not timed.fit.converged for timed in runs)
            row[f"`{parameterization}`"] = text if len(runs) == len(seeds) else f"({text})"
        converged_fits = [
            timed
            for parameterization in FIXED_PARAMETERIZATIONS
            for timed in fits[parameterization]
            if timed.fit.converged
        ]
        verdict = "nothing to verify against"
        if case.reference or converged_fits:
            reference = (
                EXAMPLES / "reference" / f"{case.reference}.csv"
                if case.reference
                else max(converged_fits, key=lambda timed: timed.ess).fit.summary
            )
            passed = sum(stangen.verify(timed.fit, reference).passed for timed in fits["auto"])
            verdict = f"{passed} of {len(seeds)}"
        best = max(rates[parameterization] for parameterization in FIXED_PARAMETERIZATIONS)
        yield row | {"`auto` / best": rates["auto"] / best, "Passes `verify`": verdict}
