"""Compiling and running a small program with CmdStan."""

import os
import secrets
import shutil
import signal
import tempfile
from concurrent.futures import CancelledError, Future
from subprocess import CompletedProcess

import numpy as np
import psutil
import pytest

from stangen.errors import StangenError
from stangen.runtime.cmdstan import density
from stangen.runtime.cmdstan.executable import compile_executable
from stangen.runtime.cmdstan.tasks import run_commands
from stangen.runtime.cmdstan.toolchain import find_toolchain
from stangen.runtime.cores import CoreQuota, apply_core_quota
from stangen.runtime.draws import index_draws
from stangen.runtime.interface import NutsRun, NutsTuning

PROGRAM = """\
// A first comment
data { real mu; }
parameters { real<lower=0> s; matrix[2, 3] x; }
model {
  if (s > 100) reject("s is too large");
  target += exponential_lpdf(s | 2) + normal_lpdf(to_vector(x) | mu, 1);
}
generated quantities { matrix[3, 2] transposed = s * x'; }
"""

POINTS = {"s": np.array([0.5, 101, 3]), "x": np.arange(18.0).reshape(3, 2, 3)}
INITS = index_draws(POINTS, [0, 2])
TUNINGS = [NutsTuning(0.3, np.ones(7)), NutsTuning(0.2, np.eye(7) + 0.1)]
ENDLESS_RUN = NutsRun(iterations=10**9, max_depth=10, seed=1)


def read_modification_times(directory):
    return {path: path.lstat().st_mtime for path in directory.rglob("*")}


def find_binary_processes(program):
    return [child for child in psutil.Process().children() if child.name() == program.binary.name]


@pytest.fixture(scope="module", autouse=True)
def temporary_directory_with_special_characters(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("Müller, Zoë")))
        monkeypatch.setenv("STAN_NUM_THREADS", "many")
        yield


@pytest.fixture(scope="module")
def build_result():
    """The code, executable and modified CmdStan files of a build that misses the cache."""
    code, cmdstan = f"{PROGRAM}/* {secrets.token_hex()} */\n", find_toolchain().cmdstan
    before = read_modification_times(cmdstan)
    executable = compile_executable(code)
    yield code, executable, before.items() ^ read_modification_times(cmdstan).items()
    shutil.rmtree(executable.binary.parent)
    executable.binary.parent.with_suffix(".lock").unlink(missing_ok=True)


@pytest.fixture
def executable(build_result):
    return build_result[1]


@pytest.fixture
def program(executable):
    return executable.load_data({"mu": 1})


def test_compiling_does_not_modify_cmdstan(build_result):
    assert build_result[2] == set()


def test_a_comment_changes_no_binary(build_result, executable):
    assert compile_executable(build_result[0].replace("first", "second")) == executable


def test_log_density_and_gradient_with_a_rejected_draw_between(program):
    lp, gradient, rejections = program.compute_log_density(POINTS)
    s, x = POINTS["s"][::2], POINTS["x"][::2]
    constant = np.log(2) - 3 * np.log(2 * np.pi)
    kernel = np.log(s) - 2 * s - ((x - 1) ** 2).sum(axis=(1, 2)) / 2
    np.testing.assert_allclose(lp[::2], constant + kernel)
    np.testing.assert_allclose(gradient[::2, 0], 1 - 2 * s)
    np.testing.assert_allclose(gradient[0, 1:], (1 - x[0]).ravel(order="F"))
    assert lp[1] == -np.inf
    assert rejections == {"s is too large (model.stan, line 5)": 1}


def test_a_rejected_draw_needs_no_message_from_cmdstan(executable, program, monkeypatch):
    """CmdStan before 2.34.1 exits with an error status and discards the exception's text."""

    def run_without_messages(*arguments):
        return [CompletedProcess([], result.returncode, "") for result in run_commands(*arguments)]

    monkeypatch.setattr(density, "run_commands", run_without_messages)
    assert list(np.isfinite(program.compute_log_density(POINTS).values)) == [True, False, True]
    with pytest.raises(StangenError, match="The program stopped"):
        executable.load_data({}).compute_log_density(POINTS)


def test_generated_quantities_keep_their_shape_and_order(program):
    rng = np.random.default_rng(0)
    points = {"s": rng.uniform(1, 2, 250), "x": rng.normal(size=(250, 2, 3))}
    outputs, _ = program.generate_quantities(points, cores=2)
    expected = points["s"][:, None, None] * points["x"].transpose(0, 2, 1)
    np.testing.assert_allclose(outputs["transposed"], expected, rtol=1e-14)


def test_chains_keep_their_tuning_and_return_gradients(program, caplog):
    run, counts = NutsRun(iterations=30, max_depth=5, seed=1, saves_gradients=True), []
    chains = program.sample_chains(INITS, TUNINGS, run, cores=2, on_progress=counts.append)
    for chain, tuning in zip(chains, TUNINGS, strict=True):
        s, x = chain.draws["s"], chain.draws["x"].reshape(30, 6, order="F")
        assert set(chain.draws["stepsize__"]) == {tuning.step_size}
        np.testing.assert_allclose(chain.unconstrained.positions, np.c_[np.log(s), x], atol=1e-13)
        np.testing.assert_allclose(chain.unconstrained.gradients, np.c_[1 - 2 * s, 1 - x])
    assert counts[-1] == 60
    assert not caplog.records


def test_draws_depend_on_the_seed_and_chain_but_not_on_cores(program):
    def sample_values(seed, cores):
        inits, run = index_draws(POINTS, [0, 0]), NutsRun(iterations=5, max_depth=5, seed=seed)
        chains = program.sample_chains(inits, TUNINGS[:1] * 2, run, cores=cores)
        return [chain.draws["x"].tolist() for chain in chains]

    first, second = sample_values(seed=1, cores=1)
    assert sample_values(seed=1, cores=2) == [first, second]
    assert first not in [second, *sample_values(seed=2, cores=2)]


def test_warmup_adapts_the_step_size_and_metric(program):
    run = NutsRun(iterations=1000, max_depth=10, seed=1, adapt_delta=0.8)
    [chain] = program.sample_chains(INITS, [NutsTuning(0.001, np.full(7, 50.0))], run)
    variances = [np.pi**2 / 6, *np.ones(6)]  # log(s) has a Gumbel distribution
    np.testing.assert_allclose(chain.tuning.inverse_metric, variances, rtol=0.5)
    assert 0.2 < chain.tuning.step_size < 1.5
    assert chain.gradient_count > 1000


def test_errors_include_stans_message(executable):
    with pytest.raises(StangenError, match="variable name=mu"):
        executable.load_data({}).compute_log_density(POINTS)
    with pytest.raises(StangenError, match=r"(?s)Chain 1 stopped.*variable name=mu"):
        executable.load_data({}).sample_chains(INITS, TUNINGS, ENDLESS_RUN)
    with pytest.raises(StangenError, match=r"(?s)stanc failed.*undeclared"):
        compile_executable("model { undeclared ~ normal(0, 1); }")


def test_an_invalid_step_size_is_named(program):
    with pytest.raises(StangenError, match=r"could not start chain 1.*step_size"):
        program.sample_chains(INITS, [NutsTuning(0, np.ones(7))], ENDLESS_RUN)


def test_a_failed_chain_stops_the_other_chains(program):
    with pytest.raises(StangenError, match=r"(?s)Chain 2 stopped.*s is too large"):
        program.sample_chains(POINTS, TUNINGS, ENDLESS_RUN, cores=2)
    assert not find_binary_processes(program)


def test_a_killed_chain_reports_its_signal(program):
    def kill_chain(completed):
        for process in find_binary_processes(program) if completed else []:
            process.kill()

    with pytest.raises(StangenError, match="run out of memory"):
        program.sample_chains(INITS, TUNINGS, ENDLESS_RUN, on_progress=kill_chain)


@pytest.mark.parametrize("expected_error", [KeyboardInterrupt, CancelledError])
def test_an_interrupt_leaves_no_chain_running(program, expected_error):
    quota, is_sent = CoreQuota(1, Future()), False

    def interrupt_once(completed):
        nonlocal is_sent
        if completed and not is_sent:
            is_sent = True
            if expected_error is KeyboardInterrupt:
                os.kill(os.getpid(), signal.SIGINT)
            else:
                quota.cancellation.set_result(None)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    with apply_core_quota(quota), pytest.raises(expected_error):
        program.sample_chains(INITS, TUNINGS, ENDLESS_RUN, on_progress=interrupt_once)
    signal.signal(signal.SIGINT, handler)
    assert not find_binary_processes(program)


@pytest.mark.validation
def test_a_private_toolchain_installs_and_compiles_under_a_non_ascii_path_with_spaces(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("CMDSTAN", raising=False)
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path)
    monkeypatch.setenv("STANGEN_CACHE", str(tmp_path / "Zoë Müller" / "my cache"))
    executable = compile_executable(PROGRAM)
    assert executable.binary.is_relative_to(tmp_path)
    assert np.isfinite(executable.load_data({"mu": 1}).compute_log_density(POINTS).values[0])
