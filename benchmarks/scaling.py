"""Scaling with data size. Each size runs in a new process, so that its peak memory is its own."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.cases import EXAMPLES, replicate_subjects
from benchmarks.runs import (
    MEGABYTE,
    get_temporary_path,
    measure_peak_memory,
    time_call,
    time_gradient,
)
from scripts.simulate_example_data import format_csv, simulate_dataset
from stangen.commands.inputs import load_model, select_runtime
from stangen.dataset.reader import read_records
from stangen.inference.evaluation import evaluate_model
from stangen.inference.posterior import CompiledPosterior
from stangen.runtime.draws import index_draws
from tests.helpers.densities import draw_test_points

SPEC = EXAMPLES / "oral_one.yaml"
SIZES = ((200, 30), (2000, 30), (200, 300))  # subjects, and doses per subject
PREDICTION_DRAWS = 100


def _simulate_irregular_doses(subjects, days):
    """Simulate daily doses at irregular times, one per row, so that they form no dose series."""
    times = 24 * days * np.arange(1, 7) / 6 - 13
    # Simulating every subject would take longer than the measurements.
    table = replicate_subjects(simulate_dataset("oral_one", 10, days=days, times=times), subjects)
    table = table.reset_index(drop=True)
    rows = table.loc[table.index.repeat(table.ADDL + 1)]
    day = rows.groupby(level=0).cumcount()
    delay = np.random.default_rng(0).uniform(0, 2, len(rows)).round(2) * (day > 0)
    rows = rows.assign(TIME=rows.TIME + rows.II * day + delay)
    return rows.drop(columns=["II", "ADDL"]).sort_values(["ID", "TIME"], ignore_index=True)


def _measure_costs(data_path, runtime):
    model = select_runtime(load_model(SPEC, [], [], None), runtime)
    # Untimed, because the one-time loading of templates does not depend on the data size.
    posterior = CompiledPosterior.from_model(model, read_records(model, data_path))
    start_time = time.perf_counter()
    records = read_records(model, data_path)
    program = replace(posterior, records=records).sampling_program
    preparation_seconds = time.perf_counter() - start_time
    population, effects = draw_test_points(model, records, PREDICTION_DRAWS)
    point = posterior.to_stan_parameters(index_draws(population, [0]), index_draws(effects, [0]))
    return {
        "Preparation, ms": 1e3 * preparation_seconds,
        "Load, ms": 1e3 * time_call(program.compute_log_density, point),
        "Gradient, us": 1e6 * time_gradient(program, point),
        "Prediction, ms": 1e3 * time_call(evaluate_model, model, records, population, effects),
    }


def measure_scaling(_cases, options):
    """Scaling with data size: `oral_one` with irregular daily doses and six samples per subject

    Load is the time to the first gradient, without the compile. Prediction is of 100 draws, with
    its own load. Memory is the peak over all four steps, on one chain, summed over the processes.
    """
    data_path, costs_path = get_temporary_path("scaling.csv"), get_temporary_path("costs.json")
    base = None
    for subjects, days in SIZES:
        data_path.write_text(format_csv(_simulate_irregular_doses(subjects, days)))
        if base is None:  # excludes the compiler from the peak memory
            model = select_runtime(load_model(SPEC, [], [], None), options.runtime)
            CompiledPosterior.from_model(model, read_records(model, data_path))
        command = [sys.executable, "-m", __name__, data_path, options.runtime, costs_path]
        peak = measure_peak_memory(command)
        costs = json.loads(costs_path.read_text()) | {"Memory, MB": peak / MEGABYTE}
        base = base or costs
        cells = {name: f"{cost:,.0f} ({cost / base[name]:.1f}x)" for name, cost in costs.items()}
        yield {"Subjects": subjects, "Doses each": days} | cells


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(_measure_costs(*sys.argv[1:3])))
