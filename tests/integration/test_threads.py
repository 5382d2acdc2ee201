"""Threaded programs against serial ones, and the runtime that a thread count selects."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import stangen
from stangen.errors import StangenError
from stangen.runtime.cmdstan import executable as cmdstan_executable
from stangen.runtime.draws import concatenate_draws
from stangen.runtime.interface import NutsRun, NutsTuning
from tests.helpers.densities import EXAMPLES, build_test_points, compute_densities
from tests.helpers.runtimes import parametrize_runtimes

THREADED = "threading=true"
REFINEMENT_LEVEL = 3  # not refined here; coarser grids are unstable at the test points
ORAL_ONE = EXAMPLES / "oral_one.yaml"
COUNT = EXAMPLES / "count.yaml"
SHORT_FIT = {"chains": 2, "seed": 1, "warmup": 20, "draws": 4, "max_treedepth": 4}
parametrize_solvers = pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("somatrogon", ()),
        ("michaelis_menten", ("solver.method=rk45",)),
        ("michaelis_menten", ()),
        ("inhibit_loss", ()),
        ("transit", ()),
    ],
)


@pytest.fixture(scope="module")
def large_count_table():
    """Enough rows of `count` for stanli to split its likelihood."""
    table = pd.read_csv(EXAMPLES / "data" / "count.csv")
    return pd.concat(
        [table.assign(ID=table.ID + copy * table.ID.max()) for copy in range(60)], ignore_index=True
    )


@pytest.fixture
def compile_requests(monkeypatch):
    """Replace the C++ compile, and record the `threads` argument of each request."""
    requests = []

    def record_request(code, *, threads, fork):
        requests.append(threads)
        return SimpleNamespace(runtime="cmdstan")

    monkeypatch.setattr(cmdstan_executable, "compile_executable", record_request)
    return requests


def assert_densities_match(actual, expected):
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-12, atol=0)
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-10, atol=1e-10)


@parametrize_runtimes
@parametrize_solvers
def test_the_density_is_the_serial_one(name, settings, runtime):
    spec, options = EXAMPLES / f"{name}.yaml", {"runtime": runtime, "grid": REFINEMENT_LEVEL}
    serial = compute_densities(spec, *settings, **options)
    threads = 2 if runtime == "cmdstan" else 1
    for shards in (1, 3, 1000):
        threaded = compute_densities(
            spec, *settings, THREADED, threads=threads, shards=shards, **options
        )
        assert_densities_match(threaded, serial)


@parametrize_runtimes
@parametrize_solvers
@pytest.mark.parametrize("output", ["rows", "subjects"])
def test_outputs_keep_the_order_of_the_rows(name, settings, output, runtime):
    def generate_outputs(*overrides):
        posterior, population, effects = build_test_points(
            EXAMPLES / f"{name}.yaml", *settings, *overrides, runtime=runtime
        )
        program = posterior.load_program(output=output, shards=3, grid=REFINEMENT_LEVEL)
        draws, _ = program.generate_quantities(posterior.to_stan_parameters(population, effects))
        return posterior.program.extract_outputs(draws, posterior.records)

    serial, threaded = generate_outputs(), generate_outputs(THREADED)
    assert all(np.isfinite(values).all() for values in threaded.values())
    for key in serial.keys() - {"replicate"}:
        np.testing.assert_allclose(threaded[key], serial[key], rtol=1e-10, atol=1e-10)


def test_threads_stay_on_stanli_where_it_runs_them(large_count_table, compile_requests):
    posterior = build_test_points(COUNT, data=large_count_table, threads=2)[0]
    assert (posterior.executable.runtime, posterior.threads) == ("stanli", 2)
    assert_densities_match(
        compute_densities(COUNT, data=large_count_table, threads=2),
        compute_densities(COUNT, data=large_count_table),
    )
    assert compile_requests == []


def test_threads_select_cmdstan_where_stanli_is_serial(compile_requests):
    posterior = build_test_points(ORAL_ONE, threads=2)[0]
    assert (posterior.executable.runtime, posterior.threads) == ("cmdstan", 2)
    assert compile_requests == [True]


@pytest.mark.parametrize("runtime", ["auto", "stanli"])
def test_a_fit_without_cmdstan_warns_and_uses_one_thread(runtime, tmp_path, monkeypatch, caplog):
    def fail_to_compile(code, **options):
        raise StangenError("No C++ compiler was found.")

    monkeypatch.setattr(cmdstan_executable, "compile_executable", fail_to_compile)
    fit = stangen.fit(ORAL_ONE, tmp_path, threads=2, runtime=runtime, **SHORT_FIT)
    assert (fit.run["runtime"], fit.run["threads"]) == ("stanli", 1)
    assert "Using 1 thread per chain" in caplog.text


def test_a_threaded_spec_fits_and_predicts_without_a_compile(tmp_path, compile_requests):
    fit = stangen.fit(ORAL_ONE, tmp_path, overrides=[THREADED], cores=64, **SHORT_FIT)
    assert "reduce_sum" in fit.code
    assert np.isfinite(stangen.predict(fit)["IPRED_q50"]).any()
    assert (fit.run["threads"], compile_requests) == (1, [])


def test_threaded_stanli_chains_differ_and_repeat_with_their_seed(large_count_table):
    posterior, *points = build_test_points(
        COUNT, data=large_count_table, count=1, runtime="stanli", threads=2
    )
    program, init = posterior.sampling_program, posterior.to_stan_parameters(*points)
    tuning = NutsTuning(1e-3, np.ones(program.compute_log_density(init).gradients.size))
    inits, run = concatenate_draws([init, init]), NutsRun(iterations=3, max_depth=2, seed=1)
    first, second = (
        [chain.draws["lp__"].tolist() for chain in program.sample_chains(inits, [tuning] * 2, run)]
        for _ in range(2)
    )
    assert first == second
    assert first[0] != first[1]


@pytest.mark.validation
def test_a_threaded_fit_runs_on_cmdstan_and_its_chains_differ(tmp_path):
    fit = stangen.fit(EXAMPLES / "somatrogon.yaml", tmp_path, threads=3, **SHORT_FIT)
    assert (fit.run["runtime"], fit.run["threads"]) == ("cmdstan", 3)
    assert "reduce_sum" in fit.code
    assert fit.get_population_draws()["CL"][0] != fit.get_population_draws()["CL"][4]
