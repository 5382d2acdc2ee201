import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from click.testing import CliRunner

import stangen
from stangen.cli import main
from stangen.fits import storage
from tests.helpers.normal_means import SIGMA, SPEC, TABLE, compute_exact_posterior, write_files
from tests.helpers.paths import ROOT_DIRECTORY
from tests.helpers.runtimes import parametrize_runtimes

EXAMPLES = ROOT_DIRECTORY / "examples"
COMMAND = [sys.executable, "-m", "stangen"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    directory = tmp_path / "Zoë's study, 2nd try"
    (directory / "scratch").mkdir(parents=True)
    write_files(directory)
    monkeypatch.chdir(directory)
    monkeypatch.setenv("TMPDIR", str(directory / "scratch"))
    return directory


def run_cli(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if ".checkpoint" not in path.parts)
    return {path: path.read_bytes() for path in paths if path.is_file()}


def test_render_writes_prints_and_checks():
    assert "is missing" in run_cli("render means.yaml --check", status=1)
    run_cli("render means.yaml")
    assert run_cli("render means.yaml -o -") == Path("generated/means.stan").read_text()
    run_cli("render means.yaml --check")
    before = read_files(".")
    diff = run_cli("render means.yaml --check --set priors.MU=cauchy(0,5)", status=1)
    assert "+  real lprior = cauchy_lpdf(MU | 0, 5);" in diff
    assert read_files(".") == before


@pytest.mark.validation
def test_rendered_data_and_inits_run_in_plain_cmdstan():
    from stangen.runtime.cmdstan.build import compile_program

    run_cli("render means.yaml -o . --with-data")
    binary = compile_program(Path("means.stan").read_text())
    inputs = ["data", "file=means.data.json", "init=means.init.json"]
    subprocess.run([binary, "sample", "num_samples=5", *inputs], check=True, capture_output=True)
    assert len(pd.read_csv("output.csv", comment="#")) == 5


def test_render_loads_no_heavy_library():
    script = f"import sys, stangen; stangen.render({str(EXAMPLES / 'somatrogon.yaml')!r})"
    loaded = subprocess.check_output([sys.executable, "-c", f"{script}; print(*sys.modules)"])
    heavy = {b"scipy", b"arviz", b"arviz_stats", b"xarray", b"matplotlib", b"rattler"}
    assert not heavy & set(loaded.split())


def test_check_explains_the_model_and_counts_the_data():
    text = stangen.check(EXAMPLES / "somatrogon.yaml")
    for fact in ("42 subjects", "560 observations", "sums of exponentials", "lag LAG"):
        assert fact in text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("check absent.yaml", "Cannot read the spec"),
        ("check means.yaml --set priors.MU=norml(0,1)", "normal"),
        ("fit means.yaml --chains 0", "chains must be"),
        ("fit means.yaml --adapt-delta 1", "between 0 and 1"),
        ("fit means.yaml -o . --overwrite", "contains the working directory"),
        ("fit means.yaml -o means.csv/fit", "Cannot create"),
        ("simulate means.yaml -o means.csv", "is an input"),
        ("verify scratch --reference means.csv", "not a complete fit"),
    ],
)
def test_bad_usage_exits_2_and_changes_nothing(line, cause):
    before = read_files(".")
    assert cause in run_cli(line, status=2)
    assert read_files(".") == before


def test_a_fit_directory_is_self_contained(working_directory):
    assert "mg" in run_cli("fit means.yaml --seed 3")
    shutil.move("fits/means", working_directory.parent / "moved")
    Path("means.csv").unlink()
    saved = stangen.open_fit(working_directory.parent / "moved")
    header = (saved.path / "summary.csv").read_text().splitlines()[0]
    errors = "mcse_mean,mcse_sd,mcse_q5,mcse_q95,pareto_k"
    assert header == f"name,mean,sd,q5,q50,q95,rhat,ess_bulk,ess_tail,{errors}"
    assert list(saved.summary.index) == ["MU", "omega_MU", "var_MU", "twice"]
    assert list(saved.posterior["posterior"]["subject"]) == list(TABLE["ID"].unique())
    assert (saved.run["format"], saved.run["seed"]) == (2, 3)
    assert saved.run["seconds"].keys() == {"compile", "sample", "total"}
    refit = stangen.fit(saved.path / "spec.yaml", "again", seed=3)
    assert refit.code == saved.code
    pd.testing.assert_frame_equal(refit.summary, saved.summary)


def test_only_a_fit_is_overwritten_and_only_with_overwrite():
    assert "NOT CONVERGED" in run_cli("fit means.yaml -o fit --draws 20 --seed 1", status=3)
    Path("scratch/notes.txt").write_text("mine")
    before = read_files(".")
    assert "--overwrite" in run_cli("fit means.yaml -o fit", status=2)
    assert "is not a fit" in run_cli("fit means.yaml -o scratch --overwrite", status=2)
    assert read_files(".") == before
    run_cli("fit means.yaml -o fit --overwrite --seed 2")
    assert json.loads(Path("fit/run.json").read_text())["seed"] == 2
    assert not list(Path().glob(".*"))


def test_verify_catches_a_shift_a_wrong_spread_and_a_missing_name():
    run_cli("fit means.yaml -o fit --seed 1")
    exact = compute_exact_posterior()
    for status, reference in [
        (0, exact),
        (1, exact.assign(mean=exact["mean"] + 0.3 * exact["sd"])),
        (1, exact.assign(sd=1.3 * exact["sd"])),
        (1, exact.replace("twice", "thrice")),
        (2, exact.assign(sd="wide")),
        (2, exact[:0]),
    ]:
        reference.to_csv("reference.csv", index=False)
        run_cli("verify fit --reference reference.csv", status)


def test_simulate_draws_effects_and_errors_of_the_right_size():
    design = pd.DataFrame({"ID": np.repeat(np.arange(2000), 2), "TIME": [0, 1] * 2000})
    inits = ["parameters.MU.init=5", "parameters.omega_MU.init=2"]
    table = stangen.simulate(SPEC, data=design, overrides=inits, seed=1)
    assert (table["PRED"] == 5).all()
    assert (table.groupby("ID")["IPRED"].nunique() == 1).all()
    assert table["IPRED"].std() == pytest.approx(2, rel=0.06)
    assert (table["DV"] - table["IPRED"]).std() == pytest.approx(SIGMA, rel=0.06)
    assert table.equals(stangen.simulate(SPEC, data=design, overrides=inits, seed=1))


def test_simulate_sets_the_censoring_flag_from_the_new_values():
    table = stangen.simulate(EXAMPLES / "rich_pk.yaml", seed=1).query("EVID == 0")
    assert table["BLQ"].any()
    assert ((table["DV"] < 10) == (table["BLQ"] == 1)).all()


def start_long_fit(runtime):
    """Start a fit that overwrites an earlier one, and wait until its chains are sampling."""
    arguments = [
        "fit",
        "means.yaml",
        "-o",
        "fit",
        "--overwrite",
        "--warmup",
        "50",
        "--draws",
        "5000000",
    ]
    process = subprocess.Popen(
        [*COMMAND, *arguments, "--runtime", runtime],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    next(line for line in process.stderr if line.startswith("Drawing"))
    while not (chains := psutil.Process(process.pid).children()):
        time.sleep(0.05)
    return process, chains


@parametrize_runtimes
@pytest.mark.parametrize(
    ("recipient", "signal_number", "status", "expected"),
    [
        ("stangen", signal.SIGINT, 130, "Interrupted"),
        ("stangen", signal.SIGTERM, 130, "Interrupted"),
        ("chain", signal.SIGKILL, 1, "out of memory"),
    ],
)
def test_terminated_run_leaves_no_process_and_preserves_the_earlier_fit(
    recipient, signal_number, status, expected, runtime
):
    run_cli("fit means.yaml -o fit --draws 20", status=3)
    before = read_files(".")
    process, chains = start_long_fit(runtime)
    os.kill(process.pid if recipient == "stangen" else chains[0].pid, signal_number)
    message = process.communicate()[1]
    assert (process.returncode, expected in message, "Traceback" in message) == (
        status,
        True,
        False,
    )
    assert not any(chain.is_running() for chain in chains)
    assert read_files(".") == before


@pytest.mark.validation
def test_a_chain_that_cannot_write_is_not_summarised():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    run_cli("fit means.yaml -o fit --draws 20", status=3)
    before = read_files(".")
    command = [*COMMAND, "fit", "means.yaml", "-o", "fit", "--overwrite", "--runtime", "cmdstan"]
    result = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert (result.returncode, "Error: Chain" in result.stderr) == (1, True)
    assert read_files(".") == before


def test_full_disk_while_saving_preserves_the_earlier_fit(monkeypatch):
    def raise_enospc(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run_cli("fit means.yaml -o fit --draws 20", status=3)
    before = read_files(".")
    monkeypatch.setattr(storage, "_serialize_posterior", raise_enospc)
    assert "No space left" in run_cli("fit means.yaml -o fit --overwrite", status=1)
    assert read_files(".") == before


def test_the_shell_completes_commands():
    words = {"_STANGEN_COMPLETE": "bash_complete", "COMP_WORDS": "stangen ren", "COMP_CWORD": "1"}
    assert subprocess.check_output(COMMAND, env=os.environ | words).split() == [b"plain,render"]
