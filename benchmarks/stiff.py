"""Fits by the Rosenbrock solver, against what Stan's bdf solver would take for their gradients."""

from dataclasses import replace
from functools import partial

import pandas as pd

from benchmarks.cases import EXAMPLES, Case, read_example_data
from benchmarks.runs import build_posterior, get_cpu_seconds, run_timed_fit
from scripts.simulate_example_data import TRUE_VALUES
from stangen.runtime.draws import get_thinned_indices, index_draws
from tests.helpers import stiff

STIFF_MODELS = ("stiff_tmdd", "binding_kinetics", "pbpk", "membrane_target")
POINT_COUNT = 10


def time_bdf_gradient(case, fit):
    """Return the CPU seconds of one gradient under bdf, averaged over draws of `fit`."""
    posterior = build_posterior(case, solver="bdf")
    indices = get_thinned_indices(fit.metadata.chains * fit.metadata.draws, POINT_COUNT)
    draws = (index_draws(d, indices) for d in (fit.get_population_draws(), fit.get_effect_draws()))
    points, program = posterior.to_stan_parameters(*draws), posterior.sampling_program
    program.compute_log_density(index_draws(points, [0]))  # excludes loading
    start_time = get_cpu_seconds()
    program.compute_log_density(points)
    return (get_cpu_seconds() - start_time) / POINT_COUNT


def compute_largest_z(fit, true_values):
    """Return the largest distance of a posterior mean from its true value, in posterior SDs."""
    summary = fit.summary.loc[list(true_values)]
    return ((summary["mean"] - pd.Series(true_values)) / summary["sd"]).abs().max()


def _build_case(name):
    """Return the case and its true values."""
    if name in TRUE_VALUES:
        load_table = partial(read_example_data, name)
        return Case(name, EXAMPLES / f"{name}.yaml", load_table), TRUE_VALUES[name]
    case = Case(name, stiff.build_membrane_target_spec(), stiff.simulate_membrane_target_trial)
    return case, stiff.MEMBRANE_TARGET_VALUES


def measure_stiff_fits(_cases, options):
    """CPU time of a stiff fit, against bdf's gradient time multiplied by the gradient count"""
    for name in (name for name in STIFF_MODELS if name in options.case_names):
        case, true_values = _build_case(name)
        case = replace(case, runtime=options.runtime)
        for seed in options.seeds:
            run = run_timed_fit(case, seed)
            metadata, bdf_seconds = run.fit.metadata, time_bdf_gradient(case, run.fit)
            yield {
                "Model": f"`{name}`",
                "Seed": seed,
                "Converged": "yes" if metadata.converged else "**no**",
                "Largest z": compute_largest_z(run.fit, true_values),
                "Seconds": run.seconds,
                "Gradients": metadata.gradients,
                "CPU, s": run.cpu,
                "`bdf` gradient, ms": 1000 * bdf_seconds,
                "Gain": bdf_seconds * metadata.gradients / run.cpu,
            }
