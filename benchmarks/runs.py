"""Timed fits and gradients on either runtime, and the peak memory of a command."""

import resource
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

import stangen
from stangen.commands.inputs import select_runtime
from stangen.dataset.reader import read_records
from stangen.fits.storage import Fit
from stangen.inference.grid_refinement import refine_grid_until_accurate
from stangen.inference.posterior import CompiledPosterior, compute_medians
from stangen.model.lowering.passes import lower_spec
from stangen.runtime.cores import count_available_cores
from stangen.runtime.draws import count_draws, get_thinned_indices, index_draws
from stangen.runtime.interface import NutsRun, NutsTuning
from stangen.spec.load import load_spec

MEGABYTE = 1e6
CHAINS = 4
_TEMPORARY_DIRECTORY = TemporaryDirectory(prefix="stangen-benchmarks-")


def get_temporary_path(name):
    return Path(_TEMPORARY_DIRECTORY.name, name)


def get_cpu_seconds():
    """Return the CPU time of this process and its children, including running stanli workers."""
    running_seconds = 0
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            running_seconds += sum(child.cpu_times()[:2])
    terminated = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + running_seconds + terminated.ru_utime + terminated.ru_stime


def time_call(action, *arguments, **options):
    start_time = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start_time


def build_command(*arguments):
    return [sys.executable, "-m", "stangen", "--quiet", *map(str, arguments)]


def measure_peak_memory(command, poll_seconds=0.02):
    """Return the peak resident memory of `command` and its descendant processes, in bytes."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            processes = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in processes))
        time.sleep(poll_seconds)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def count_parallel_chains():
    return min(CHAINS, count_available_cores())


def build_posterior(case, parameterization="auto", solver="auto"):
    overrides = [f"parameterization={parameterization}", f"solver.method={solver}"]
    model = select_runtime(lower_spec(load_spec(case.spec, overrides=overrides)), case.runtime)
    return CompiledPosterior.from_model(model, read_records(model, case.table))


@dataclass(frozen=True)
class TimedFit:
    fit: Fit
    cpu: float

    @property
    def seconds(self):
        return self.fit.metadata.seconds.sample

    @property
    def ess(self):
        return self.fit.summary["ess_bulk"].min()

    @property
    def rate(self):
        return self.ess / self.seconds


@cache
def run_timed_fit(case, seed, parameterization="auto", **settings):
    build_posterior(case, parameterization)  # excludes the compile from the CPU time
    directory = get_temporary_path(
        "_".join(map(str, [case.name, seed, parameterization, *settings.values()]))
    )
    options = {
        "data": case.table,
        "overrides": [f"parameterization={parameterization}"],
        "seed": seed,
        "runtime": case.runtime,
    }
    start_time = get_cpu_seconds()
    fit = stangen.fit(case.spec, directory, **options, **settings)
    return TimedFit(fit, get_cpu_seconds() - start_time)


def prepare_posterior_points(case, fit, parameterization, count):
    """Return the posterior in `parameterization` with a checked grid, and `count` draws."""
    population, effects = fit.get_population_draws(), fit.get_effect_draws()
    solver = fit.metadata.solver.replace("rosenbrock", "auto")  # a spec cannot name it
    posterior = replace(
        build_posterior(case, parameterization, solver),
        refinement_level=fit.metadata.grid or 0,
        reference_values=compute_medians(population),
    ).cover_delays(population, effects)
    posterior = refine_grid_until_accurate(posterior, population, effects)  # a fit stores no knots
    indices = get_thinned_indices(fit.metadata.chains * fit.metadata.draws, count)
    values = index_draws(population, indices), index_draws(effects, indices)
    return posterior, posterior.to_stan_parameters(*values)


def build_unit_tuning(program, points, step_size):
    """Return a tuning with the identity metric."""
    gradients = program.compute_log_density(index_draws(points, [0])).gradients
    return NutsTuning(step_size, np.ones(gradients.shape[1]))


def time_gradient(program, points, budget=0.5, clock=get_cpu_seconds, cores=1):
    """Return the seconds per leapfrog step, averaged over `points`, excluding start-up time.

    The step size is so small that a chain stays at its point and always reaches `max_depth`.
    """
    tunings = [build_unit_tuning(program, points, 1e-7)]

    def time_chain(init, iterations):
        start_time, run = clock(), NutsRun(iterations, max_depth=6, seed=1)
        [chain] = program.sample_chains(init, tunings, run, cores=cores)
        return clock() - start_time, chain.gradient_count + iterations

    time_chain(index_draws(points, [0]), 2)  # excludes imports and loading from the first point
    costs = []
    for index in range(count_draws(points)):
        init, iterations = index_draws(points, [index]), 2
        first = last = time_chain(init, iterations)
        while last[0] - first[0] < max(budget, first[0] / 2):
            iterations *= 3
            last = time_chain(init, iterations)
        costs.append((last[0] - first[0]) / (last[1] - first[1]))
    return float(np.mean(costs))
