"""The embedded runtime: results against closed forms, rejections, crashes and interrupts."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

import stangen
from stangen.errors import InputError, StangenError
from stangen.runtime import selection
from stangen.runtime.interface import NutsRun, NutsTuning
from stangen.runtime.selection import SelectedExecutable
from stangen.runtime.stanli.executable import translate_executable
from stangen.runtime.stanli.pool import map_in_workers
from tests.helpers.normal_means import SPEC, TABLE
from tests.helpers.paths import ROOT_DIRECTORY

PROGRAM = """
data { real<lower=0> limit; }
parameters { real<lower=0> scale; matrix[2, 3] z; }
model {
  if (scale > limit) reject("scale exceeds the limit");
  target += -scale - 0.5 * dot_self(to_vector(z));
}
generated quantities {
  matrix[2, 3] scaled = scale * z;
  real noise = normal_rng(0, limit - scale);
}
"""
UNSUPPORTED_PROGRAM = """
parameters { cholesky_factor_cov[2] factor; }
model { target += -sum(chol2inv(factor)); }
"""
Z = np.arange(18.0).reshape(3, 2, 3) / 10
POINTS = {"scale": np.array([0.5, 3.0, 1.5]), "z": Z, "lp__": np.zeros(3)}


def load_program(limit=2):
    return translate_executable(PROGRAM).load_data({"limit": limit})


def test_log_density_is_exact_and_a_rejected_draw_has_its_message():
    values, gradients, rejections = load_program().compute_log_density(POINTS)
    scale, z = POINTS["scale"][::2], Z[::2].reshape(2, -1, order="F")
    np.testing.assert_allclose(values[::2], np.log(scale) - scale - 0.5 * (z**2).sum(axis=1))
    np.testing.assert_allclose(gradients[::2], np.column_stack([1 - scale, -z]))
    assert values[1] == -np.inf and np.isnan(gradients[1]).all()
    assert rejections == {"scale exceeds the limit": 1}


def test_generated_quantities_keep_their_shape_and_do_not_depend_on_cores():
    points = {name: np.concatenate([values] * 70) for name, values in POINTS.items()}
    outputs, rejections = load_program().generate_quantities(points, seed=1, cores=1)
    expected = POINTS["scale"][:, None, None] * Z * np.array([1, np.nan, 1])[:, None, None]
    np.testing.assert_allclose(outputs["scaled"][-3:], expected)
    assert rejections.total() == 70 and "normal_rng" in next(iter(rejections))
    assert len(set(outputs["noise"][::3])) == 70
    parallel_outputs, _ = load_program().generate_quantities(points, seed=1, cores=2)
    np.testing.assert_array_equal(outputs["noise"], parallel_outputs["noise"])


def test_chains_keep_their_tuning_and_report_gradients_and_rejections():
    inits = {"scale": np.array([0.5, 1]), "z": Z[:2]}
    tunings = [NutsTuning(0.4, np.ones(7)), NutsTuning(0.5, np.eye(7))]
    progress = []
    run = NutsRun(200, 6, seed=1, saves_gradients=True)
    chains = load_program().sample_chains(inits, tunings, run, on_progress=progress.append)
    assert progress[-1] == 400
    for chain, tuning in zip(chains, tunings, strict=True):
        assert set(chain.draws["stepsize__"]) == {tuning.step_size}
        scale, z = chain.draws["scale"], chain.draws["z"].reshape(200, -1, order="F")
        np.testing.assert_allclose(chain.unconstrained.positions, np.c_[np.log(scale), z])
        np.testing.assert_allclose(chain.unconstrained.gradients, np.c_[1 - scale, -z], atol=1e-12)
    chains = load_program().sample_chains(inits, tunings, NutsRun(200, 6, seed=1))
    assert all(list(chain.rejections) == ["scale exceeds the limit"] for chain in chains)


def test_a_crash_is_an_error_and_the_next_call_works():
    with pytest.raises(StangenError, match="stanli runtime crashed with exit status 70"):
        map_in_workers(os._exit, [[70]])
    assert np.isfinite(load_program().compute_log_density(POINTS).values[0])


def test_workers_are_reused_and_import_no_heavy_library():
    assert map_in_workers(os.getpid, [[]]) == map_in_workers(os.getpid, [[]]) != [os.getpid()]
    [modules] = map_in_workers(eval, [["list(__import__('sys').modules)"]])
    assert "stanli" in modules and not {"pandas", "scipy", "pytest"} & set(modules)


@pytest.mark.skipif(sys.platform == "win32", reason="Sends POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_a_busy_worker_ends_with_its_parent(signal_name):
    script = """
import os, signal, time
from stangen.runtime.stanli.pool import map_in_workers
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
print(*map_in_workers(os.getpid, [[]]), flush=True)
map_in_workers(time.sleep, [[600]])
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        time.sleep(0.3)
        parent.send_signal(getattr(signal, signal_name))
        parent.communicate(timeout=60)
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def missing_toolchain(monkeypatch):
    def raise_toolchain_error(*arguments, **options):
        raise StangenError("No toolchain is installed.")

    monkeypatch.setattr(selection, "_compile_executable", raise_toolchain_error)


@pytest.mark.usefixtures("missing_toolchain")
def test_a_long_fit_runs_on_stanli_without_a_toolchain():
    assert SelectedExecutable(PROGRAM, prefers_compiled=True).runtime == "stanli"
    with pytest.raises(StangenError, match="No toolchain"):
        SelectedExecutable(PROGRAM, "cmdstan")


@pytest.mark.usefixtures("missing_toolchain")
@pytest.mark.parametrize(("limit", "attempt_count"), [(0, 1), (15_000, 0)])
def test_many_steps_cause_one_compile_attempt(limit, attempt_count, monkeypatch, caplog):
    monkeypatch.setattr("stangen.inference.posterior.MAX_EMBEDDED_BATCHES", limit)
    stangen.simulate(ROOT_DIRECTORY / "examples/michaelis_menten.yaml", typical=True)
    assert caplog.text.count("the compile failed") == attempt_count


@pytest.mark.usefixtures("missing_toolchain")
@pytest.mark.parametrize(("choice", "hint"), [("auto", "No toolchain"), ("stanli", "--runtime")])
def test_an_unsupported_program_names_its_cause(choice, hint):
    program = SelectedExecutable(UNSUPPORTED_PROGRAM, choice).load_data({})
    with pytest.raises(StangenError, match=f"(?s)chol2inv.*{hint}"):
        program.compute_log_density({"factor": np.eye(2)[None]})


@pytest.mark.usefixtures("missing_toolchain")
def test_invalid_data_cause_no_compile():
    with pytest.raises(StangenError, match="limit") as error:
        SelectedExecutable(PROGRAM).load_data({"limit": -1}).compute_log_density(POINTS)
    assert "No toolchain" not in str(error.value)


@pytest.mark.usefixtures("missing_toolchain")
def test_commands_pass_on_their_runtime(tmp_path):
    fit = stangen.fit(SPEC, tmp_path / "fit", data=TABLE, seed=1, draws=50)
    assert (fit.run["runtime"], fit.run["versions"]["stanli"]) == ("stanli", "0.24.0")
    for command in (
        stangen.predict,
        stangen.report,
        lambda fit, **options: stangen.compare([fit], **options),
    ):
        with pytest.raises(StangenError, match="No toolchain"):
            command(fit, runtime="cmdstan")
    for command in (stangen.fit, stangen.simulate, stangen.calibrate):
        with pytest.raises(StangenError, match="No toolchain"):
            command(SPEC, tmp_path / "output", data=TABLE, runtime="cmdstan")
    with pytest.raises(InputError, match="runtime must be one of auto, stanli, cmdstan"):
        stangen.simulate(SPEC, data=TABLE, runtime="fast")


def test_fit_imports_no_heavy_library(tmp_path):
    script = """
import sys, stangen
stangen.fit(stangen.init("oral_two")[0], draws=10, chains=1, seed=1)
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split()
    assert not {b"scipy", b"arviz_stats", b"cmdstanpy", b"matplotlib", b"xarray"} & set(modules)
