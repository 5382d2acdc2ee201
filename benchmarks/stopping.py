"""How often a fit that reports convergence disagrees with a long reference run."""

import shutil

import numpy as np

import stangen
from benchmarks.runs import CHAINS, run_timed_fit
from stangen.inference.summary import summarize_draws

CASE_NAMES = ("fresh_sparse", "fresh_iv_two")
SEEDS = range(1, 101)
REFERENCE_SEEDS = range(101, 107)
REFERENCE_DRAWS = 8000  # per chain


def summarize_reference(fits):
    """Pool the chains of independent fits."""
    draws = [fit.get_population_draws() for fit in fits]
    return summarize_draws(
        {name: np.concatenate([d[name].reshape(CHAINS, -1) for d in draws]) for name in draws[0]}
    )


def verify_seed(case, seed, reference):
    fit = run_timed_fit(case, seed).fit
    inflated = reference.assign(sd=reference["sd"] / 0.7)
    result = {
        "converged": fit.converged,
        "failed": fit.converged and not stangen.verify(fit, reference).passed,
        "warned": any("imprecise" in warning for warning in fit.metadata.warnings),
        "detected": not stangen.verify(fit, inflated).table["agrees"].all(),
        "draws": fit.metadata.draws,
    }
    shutil.rmtree(fit.path)
    return result


def measure_stopping_rule(cases, _options):
    """Default fits on seeds 1 to 100, verified against six pooled fits of 4 x 8,000 draws"""
    for case in (case for case in cases if case.name in CASE_NAMES):
        fits = [run_timed_fit(case, seed, draws=REFERENCE_DRAWS).fit for seed in REFERENCE_SEEDS]
        reference = summarize_reference(fits)
        results = [verify_seed(case, seed, reference) for seed in SEEDS]
        yield {
            "Case": case.name,
            "Converged": sum(result["converged"] for result in results),
            "Of these, fail `verify`": sum(result["failed"] for result in results),
            "Warn of an imprecise spread": sum(result["warned"] for result in results),
            "Fail if the SDs are 30% low": sum(result["detected"] for result in results),
            "Median draws per chain": np.median([result["draws"] for result in results]),
        }
