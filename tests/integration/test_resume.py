"""An interrupted or unconverged fit continues from its checkpoint, and gives the same draws."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from filelock import FileLock

import stangen
from stangen.cli import main
from stangen.errors import InputError
from stangen.inference import diagnostics
from stangen.runtime import progress
from stangen.runtime.cmdstan.files import create_temporary_directory
from stangen.runtime.stanli.executable import StanliProgram
from tests.helpers.normal_means import write_files
from tests.helpers.runtimes import parametrize_runtimes


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)


class RunRecorder:
    """Records the length of each run of NUTS, and interrupts the run at `interrupted_index`."""

    def __init__(self, monkeypatch):
        self.lengths, self.interrupted_index = [], None
        sample_chains = StanliProgram.sample_chains

        def record_run(program, inits, tunings, run, **options):
            if len(self.lengths) == self.interrupted_index:
                self.interrupted_index = None
                raise KeyboardInterrupt
            self.lengths.append(run.iterations)
            return sample_chains(program, inits, tunings, run, **options)

        monkeypatch.setattr(StanliProgram, "sample_chains", record_run)

    def interrupt_fit(self, index, **options):
        self.lengths, self.interrupted_index = [], index
        with pytest.raises(KeyboardInterrupt):
            stangen.fit("means.yaml", "out", **options)


@pytest.fixture
def recorder(monkeypatch):
    return RunRecorder(monkeypatch)


def assert_same_draws(actual, expected):
    assert actual.run["gradients"] == expected.run["gradients"]
    assert actual.posterior.equals(expected.posterior)


@pytest.mark.parametrize(
    ("index", "options"), [(5, {}), (-1, {"draws": 750}), (-2, {"warmup": 100, "draws": 750})]
)
def test_a_resumed_fit_samples_only_the_missing_runs(recorder, index, options):
    expected = stangen.fit("means.yaml", "whole", seed=1, **options)
    expected_lengths = recorder.lengths
    recorder.interrupt_fit(index % len(expected_lengths), seed=1, **options)
    with pytest.raises(InputError, match="unfinished"):
        stangen.open_fit("out")
    assert_same_draws(stangen.fit("means.yaml", "out", resume=True, **options), expected)
    assert recorder.lengths == expected_lengths
    assert not Path("out/.checkpoint").exists()


@parametrize_runtimes
def test_a_killed_fit_gives_the_same_draws(runtime):
    command = [sys.executable, "-m", "stangen", "fit", "means.yaml", "-o", "out", "--draws", "2500"]
    with subprocess.Popen(
        [*command, "--runtime", runtime], stderr=subprocess.PIPE, text=True
    ) as process:
        line = next(line for line in process.stderr if line.startswith("Drawing 501"))
        process.kill()
    assert re.search(r"\d s and [\d,]+ gradients so far, about \d+ \w+ left", line)
    result = CliRunner().invoke(main, [*command[3:], "--runtime", runtime, "--resume"])
    assert "Resuming the fit in out" in result.output
    resumed = stangen.open_fit("out")
    options = {"draws": 2500, "runtime": runtime, "seed": resumed.run["seed"]}
    assert_same_draws(resumed, stangen.fit("means.yaml", "whole", **options))


def test_a_truncated_run_is_sampled_again(recorder):
    expected = stangen.fit("means.yaml", "whole", seed=1)
    expected_count = len(recorder.lengths)
    recorder.interrupt_fit(6, seed=1)
    for path, size in zip(Path("out").rglob("*.npz"), [0, 3, 900], strict=False):
        path.write_bytes(path.read_bytes()[:size])
    assert_same_draws(stangen.fit("means.yaml", "out", resume=True), expected)
    assert len(recorder.lengths) == expected_count + 3


def test_an_unconverged_fit_is_extended(recorder, monkeypatch):
    monkeypatch.setattr(diagnostics, "MIN_ESS", 1e6)
    stangen.fit("means.yaml", "out", seed=1, max_draws=500)
    recorder.lengths = []
    extended = stangen.fit("means.yaml", "out", max_draws=500, resume=True)
    assert recorder.lengths == [250, 250]
    assert_same_draws(extended, stangen.fit("means.yaml", "whole", seed=1, max_draws=1000))


def test_a_converged_fit_is_kept(recorder):
    expected = stangen.fit("means.yaml", "out", seed=1, resume=True)
    recorder.lengths = []
    assert stangen.fit("means.yaml", "out", resume=True).run == expected.run
    assert not recorder.lengths


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": 2}, "seed"),
        ({"chains": 2}, "chains"),
        ({"overrides": ["constants.SPOIL=2"]}, "spec.yaml"),
    ],
)
def test_other_inputs_never_use_the_checkpoint(recorder, options, cause):
    recorder.interrupt_fit(8, seed=1)
    options = {"seed": 1, "draws": 20} | options
    with pytest.raises(InputError, match=f"differs in {cause}"):
        stangen.fit("means.yaml", "out", resume=True, **options)
    actual = stangen.fit("means.yaml", "out", **options)
    assert_same_draws(actual, stangen.fit("means.yaml", "whole", **options))


def test_a_kill_while_saving_leaves_only_complete_fits():
    for name in (".out.0123abcd", ".out.4567abcd"):
        Path(name).mkdir()
    Path(".out.4567abcd/run.json").touch()
    stangen.fit("means.yaml", "out", draws=20)
    assert [path.name for path in Path().glob(".out.*")] == [".out.4567abcd"]


def test_only_abandoned_temporary_directories_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    locks = [tmp_path / f"stangen-{name}" / "in-use.lock" for name in ("abandoned", "active")]
    for lock in locks:
        lock.parent.mkdir()
        lock.touch()
    with FileLock(locks[1]):
        for lock in locks:
            os.utime(lock, (0, 0))
        with create_temporary_directory():
            np.testing.assert_equal([lock.parent.exists() for lock in locks], [False, True])


def test_a_long_step_logs_the_time_left(caplog, monkeypatch):
    clock = iter([0, 10, 60])
    monkeypatch.setattr(progress, "perf_counter", lambda: next(clock))
    with caplog.at_level(logging.INFO, "stangen"), progress.show_progress("Pilot 1", 100) as update:
        update(4)
        update(25)
    assert caplog.messages == ["Pilot 1.", "  25% of this step; about 3 min left."]
