"""`fit --all-variants`, locally and on a Dask cluster. All the variants share one tiny program."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from click.testing import CliRunner

import stangen
from stangen.cli import main
from stangen.errors import InputError
from stangen.fits import executors
from stangen.fits.executors import run_jobs
from stangen.runtime.cmdstan.tasks import run_commands
from stangen.runtime.cores import count_available_cores

SPEC = """
name: line
data: line.csv
constants: {SCALE: 1}
parameters: {SLOPE: {lower: 0, init: 1}}
observations: {y: {prediction: SCALE * SLOPE * t, error: lognormal(0.1)}}
priors: {SLOPE: "lognormal(0, 10)"}
variants:
  scale:
    one: {}
    zero: {constants: {SCALE: 0}}
    two: {constants: {SCALE: 2}}
    four: {constants: {SCALE: 4}}
    broken: {priors: {SLOPE: null}}
"""
SLOPES = {"line_one": 8, "line_two": 4, "line_four": 2}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "client").mkdir()
    monkeypatch.chdir(tmp_path / "client")
    Path("line.yaml").write_text(SPEC)
    time = np.arange(1, 26)
    pd.DataFrame({"ID": 1, "TIME": time, "DV": 8 * time}).to_csv("line.csv", index=False)


def assert_expected_study(study):
    assert list(study.fits) == list(SLOPES)
    for name, slope in SLOPES.items():
        summary = stangen.open_fit(f"fits/{name}").summary
        assert summary.q50["SLOPE"] == pytest.approx(slope, rel=0.01)
        assert summary.sd["SLOPE"] == pytest.approx(slope * 0.1 / 5, rel=0.15)
    assert "prediction is 0" in str(study.failures["line_zero"])
    assert "prior" in str(study.failures["line_broken"])
    assert sorted(path.name for path in Path("fits").iterdir()) == sorted(SLOPES)


def test_failures_lose_nothing_and_a_rerun_fits_only_what_is_missing():
    assert_expected_study(stangen.fit_variants("line.yaml", chains=2, cores=4, max_draws=2000))
    original_metadata = Path("fits/line_one/run.json").read_bytes()
    Path("fits/line_two").rename("aside")

    arguments = ["fit", "line.yaml", "--all-variants", "--chains", "2", "--max-draws", "2000"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1
    assert "line_zero    FAILED" in result.stdout
    assert Path("fits/line_one/run.json").read_bytes() == original_metadata
    assert stangen.open_fit("fits/line_two").run["seed"] != stangen.open_fit("aside").run["seed"]

    # A stored fit with different inputs is neither reused nor overwritten.
    settings = {"chains": 2, "max_draws": 2000}
    for changed, options in {
        "chains": settings | {"chains": 3},
        "spec.yaml": settings | {"overrides": ["parameters.SLOPE.init=2"]},
        "data.csv": settings | {"data": pd.read_csv("line.csv").head(9)},
    }.items():
        with pytest.raises(InputError, match=f"differs in {changed}"):
            stangen.fit_variants("line.yaml", **options)
    assert Path("fits/line_one/run.json").read_bytes() == original_metadata


def test_jobs_share_the_cores():
    outcomes = run_jobs(lambda _: count_available_cores(), range(5), cores=9, cores_per_job=4)
    assert [outcome.result for outcome in outcomes] == [4] * 5


def test_leaving_the_loop_ends_the_other_jobs_processes(tmp_path):
    def run_job(is_blocking):
        if is_blocking:
            code = "import os, sys, time; os.mkdir(f'{sys.argv[1]}/{os.getpid()}'); time.sleep(600)"
            run_commands([[sys.executable, "-c", code, tmp_path]], tmp_path)
        return wait_until(lambda: [int(path.name) for path in tmp_path.glob("[0-9]*")])

    with closing(run_jobs(run_job, [True, False], cores=2)) as outcomes:
        outcome = next(outcomes)
    assert outcome.job is False
    assert not psutil.pid_exists(outcome.result[0])


def wait_until(condition):
    deadline = time.monotonic() + 900
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@pytest.fixture
def cluster(tmp_path):
    """A scheduler's address and two workers on loopback, each in a separate directory."""

    def start_process(name, module, *arguments):
        (directory := tmp_path / name).mkdir()
        command = [sys.executable, "-m", f"distributed.cli.{module}", *arguments]
        command += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        process = subprocess.Popen(
            command, cwd=directory, env=os.environ | {"TMPDIR": str(directory)}
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        file = tmp_path / "scheduler.json"
        start_process("scheduler", "dask_scheduler", "--port=0", f"--scheduler-file={file}")
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        options = [address, "--nthreads=1", "--no-nanny"]
        yield (
            address,
            [start_process(name, "dask_worker", *options) for name in ("first", "second")],
        )


def test_a_study_on_a_cluster_survives_a_worker_killed_while_it_samples(cluster):
    def is_sampling(worker):
        try:
            children = psutil.Process(worker.pid).children()
            return any("stangen.runtime.stanli.worker" in child.cmdline() for child in children)
        except psutil.NoSuchProcess:
            return False

    address, workers = cluster
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(stangen.fit_variants, "line.yaml", scheduler=address, draws=4000)
        busy = wait_until(lambda: [w for w in workers if is_sampling(w) or running.done()])
        assert not running.done(), running.result()
        busy[0].kill()
        assert_expected_study(running.result(timeout=900))

    single_fit = stangen.fit("line.yaml", "alone", variant=["two"], scheduler=address)
    assert single_fit.summary.q50["SLOPE"] == pytest.approx(4, rel=0.01)


def test_a_fit_resumes_on_another_worker_and_after_its_cluster_is_lost(cluster):
    def count_runs():
        return len(list(Path("remote").glob(".checkpoint/*/*-250.npz")))

    def read_draws(fit):
        return fit.get_population_draws()["SLOPE"]

    address, workers = cluster
    options = {"variant": ["one"], "seed": 1, "draws": 4000}
    expected = stangen.fit("line.yaml", "local", **options)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(stangen.fit, "line.yaml", "remote", scheduler=address, **options)
        wait_until(lambda: count_runs() or running.done())
        shutil.copytree("remote", "copied")
        next(worker for worker in workers if psutil.Process(worker.pid).children()).kill()
        np.testing.assert_array_equal(read_draws(running.result(900)), read_draws(expected))
    resumed = stangen.fit("line.yaml", "copied", scheduler=address, resume=True, **options)
    np.testing.assert_array_equal(read_draws(resumed), read_draws(expected))
    with executors.connect_to_cluster(address) as client:
        assert not client.list_datasets()


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as unresponsive:
        unresponsive.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unresponsive.getsockname()[1]}"
        with pytest.raises(InputError, match=f"No Dask scheduler answers at {address}"):
            stangen.fit_variants("line.yaml", scheduler=address)
