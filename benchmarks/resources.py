"""The memory of a complete fit, and the time of each command."""

import secrets
import subprocess
import time
from functools import cache

import stangen
from benchmarks.cases import EXAMPLES
from benchmarks.runs import (
    MEGABYTE,
    build_command,
    get_temporary_path,
    measure_peak_memory,
    time_call,
)
from scripts.simulate_example_data import format_csv, simulate_dataset
from stangen.runtime.selection import SelectedExecutable
from tests.helpers.control_streams import CASES, TABLE

SPEC = EXAMPLES / "oral_one.yaml"
SMALL_TRIAL, LARGE_TRIAL = 24, 2000


@cache
def _write_trial(subjects):
    path = get_temporary_path(f"{subjects}.csv")
    path.write_text(format_csv(simulate_dataset("oral_one", subjects)))
    return path


@cache
def _fit_trial(subjects, runtime):
    """Run `stangen fit`, and return the fit directory, the wall time and the peak memory."""
    [code] = stangen.render(SPEC, data=_write_trial(subjects)).values()
    SelectedExecutable(code, runtime)  # excludes a compile from the time and the memory
    directory, start_time = get_temporary_path(f"fit{subjects}"), time.perf_counter()
    arguments = ["--data", _write_trial(subjects), "--seed", 1, "--runtime", runtime]
    peak = measure_peak_memory(build_command("fit", SPEC, *arguments, "-o", directory))
    return directory, time.perf_counter() - start_time, peak


def measure_memory(_cases, options):
    """A complete fit of `oral_one`: the peak of resident memory, summed over its processes"""
    for subjects in (SMALL_TRIAL, LARGE_TRIAL):
        directory, seconds, peak = _fit_trial(subjects, options.runtime)
        draws = stangen.open_fit(directory).metadata.draws
        yield {"Subjects": subjects, "Draws/chain": draws, "s": seconds, "MB": peak / MEGABYTE}


def _build_calls(subjects, runtime):
    """Map each command to its CLI arguments and a Python call that takes an output path."""
    data, fit = _write_trial(subjects), _fit_trial(subjects, runtime)[0]
    summary, stream = fit / "summary.csv", get_temporary_path("run1.ctl")
    stream.write_text(CASES["advan1"].text)
    TABLE.to_csv(get_temporary_path("data.csv"), index=False)
    spec_arguments = [SPEC, "--data", data]
    runtime_arguments = ["--runtime", runtime]
    return {
        "render": (
            ["render", *spec_arguments, "-o"],
            lambda out: stangen.render(SPEC, out, data=data),
        ),
        "check": (["check", *spec_arguments], lambda _: stangen.check(SPEC, data=data)),
        "simulate": (
            ["simulate", *spec_arguments, *runtime_arguments, "-o"],
            lambda out: stangen.simulate(SPEC, out, data=data, runtime=runtime),
        ),
        "fit": (None, lambda out: stangen.fit(SPEC, out, data=data, seed=1, runtime=runtime)),
        "verify": (["verify", fit, "--reference", summary], lambda _: stangen.verify(fit, summary)),
        "predict": (
            ["predict", fit, *runtime_arguments, "-o"],
            lambda out: stangen.predict(fit, out, runtime=runtime),
        ),
        "report": (
            ["report", fit, *runtime_arguments, "-o"],
            lambda out: stangen.report(fit, out, runtime=runtime),
        ),
        "compare": (
            ["compare", fit, *runtime_arguments],
            lambda _: stangen.compare(fit, runtime=runtime),
        ),
        "init": (["init", "oral_one", "-o"], lambda out: stangen.init("oral_one", out)),
        "import": (["import", stream, "-o"], lambda out: stangen.import_nonmem(stream, out)),
        "schema": (["schema"], lambda _: stangen.schema()),
    }


def measure_commands(_cases, options):
    """Seconds for each command, and for its function once imported: `oral_one`, compiled already"""
    calls = {
        subjects: _build_calls(subjects, options.runtime) for subjects in (SMALL_TRIAL, LARGE_TRIAL)
    }

    def make_output_path():
        return get_temporary_path(secrets.token_hex(4)) / "out"

    for name in calls[SMALL_TRIAL]:
        calls[SMALL_TRIAL][name][1](make_output_path())
        row = {"Command": f"`{name}`"}
        for subjects, by_name in calls.items():
            arguments, function = by_name[name]
            seconds = _fit_trial(subjects, options.runtime)[1]
            if arguments:
                command = build_command(*arguments, *[make_output_path()] * (arguments[-1] == "-o"))
                seconds = time_call(subprocess.run, command, check=True, capture_output=True)
            row[f"Command, {subjects:,} subjects"] = seconds
            row[f"Function, {subjects:,} subjects"] = time_call(function, make_output_path())
        yield row


def measure_calibration(_cases, options):
    """Seconds for `stangen.calibrate`: 20 simulations of `count`, compiled already"""
    spec = EXAMPLES / "count.yaml"
    SelectedExecutable(*stangen.render(spec).values(), options.runtime)
    yield {
        "s": time_call(
            stangen.calibrate, spec, simulations=20, seed=options.seeds[0], runtime=options.runtime
        )
    }
