"""The time to a first result, against the time that stock CmdStan takes to build a model."""

import os
import secrets
import shlex
import shutil
import subprocess
import time
from functools import cache
from statistics import median

import stangen
from benchmarks.cases import CASES_BY_NAME, select_baseline_cases
from benchmarks.runs import build_command, build_posterior, get_temporary_path, time_call
from stangen.cli import EXIT_NOT_CONVERGED
from stangen.runtime.cmdstan.toolchain import find_toolchain
from stangen.runtime.selection import SelectedExecutable


def _expand_make_expression(expression):
    toolchain = find_toolchain()
    return shlex.split(toolchain.expand_make_expression(expression, toolchain.get_make_options()))


def _run_build_command(command):
    toolchain = find_toolchain()
    env = toolchain.build_environment()
    result = subprocess.run(command, cwd=toolchain.cmdstan, env=env, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr[-3000:]}")


@cache
def _precompile_stock_header():
    """conda-forge's CmdStan disables the precompiled header that a stock `make build` creates."""
    header = get_temporary_path("stock_header.hpp")
    header.write_text("#include <stan/model/model_header.hpp>\n")
    compiler = _expand_make_expression("$(COMPILE.cpp)")
    _run_build_command([*compiler, "-x", "c++-header", header, "-o", f"{header}.gch"])
    return header


def time_stock_build(code):
    """Return the seconds of CmdStan's translate, compile and link commands, with default flags.

    They run without make, which would write into the CmdStan directory.
    """
    source, cpp, model_object, binary = (
        get_temporary_path(f"stock{suffix}") for suffix in (".stan", ".cpp", ".o", "")
    )
    source.write_text(code)
    compiler, linker = map(_expand_make_expression, ["$(COMPILE.cpp)", "$(LINK.cpp)"])
    libraries = _expand_make_expression(
        "$(CMDSTAN_MAIN_O) $(LDLIBS) $(SUNDIALS_TARGETS) $(MPI_TARGETS) $(TBB_TARGETS)"
    )
    header_flags = ["-include", _precompile_stock_header(), "-Werror=invalid-pch"]
    commands = [
        [find_toolchain().stanc, f"--o={cpp}", source],
        [*compiler, *header_flags, cpp, "-o", model_object],
        [*linker, model_object, *libraries, "-o", binary],
    ]
    return sum(time_call(_run_build_command, command) for command in commands)


def measure_compile_times(cases, options):
    """Seconds to translate (stanli) or compile (CmdStan), with headers precompiled

    The baseline has CmdStan's own flags.
    """
    for case in select_baseline_cases(cases):
        # The unique comment causes a cache miss.
        code = f"{build_posterior(case).program.code}/* {secrets.token_hex()} */\n"
        executable = SelectedExecutable(code, options.runtime)
        if executable.runtime == "cmdstan":
            shutil.rmtree(executable.current.binary.parent)
        baseline_seconds = time_stock_build(case.baseline_code)
        yield {
            "Case": case.name,
            "Baseline": baseline_seconds,
            "stangen": executable.compile_seconds,
            "Ratio": executable.compile_seconds / baseline_seconds,
        }


def _time_first_fit(name, options):
    """Return the table cells of the library model `name`."""
    directory = get_temporary_path(f"startup_{name}")
    spec, fit_directory = stangen.init(name, directory)[0], directory / "fit"
    env = os.environ | {"STANGEN_CACHE": str(directory / "cache")}

    def time_command(*arguments):
        command, start_time = (
            build_command(*arguments, "--runtime", options.runtime),
            time.perf_counter(),
        )
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        if result.returncode not in (0, EXIT_NOT_CONVERGED):
            raise RuntimeError(f"`stangen {arguments[0]}` failed on {name}:\n{result.stderr}")
        return time.perf_counter() - start_time

    seconds = time_command("fit", spec, "-o", fit_directory, "--seed", 1)
    metadata = stangen.open_fit(fit_directory).metadata
    row = {
        "Model": f"`{name}`",
        "Runtime": metadata.runtime,
        "Converged": "yes" if metadata.converged else "**no**",
        "`fit`, s": seconds,
    }
    if options.times_outputs:
        row["`report`, s"] = time_command("report", fit_directory)
        row["`predict`, s"] = time_command("predict", fit_directory, "-o", directory / "out.csv")
    shutil.rmtree(directory)
    return row


def measure_startup(_cases, options):
    """Wall time of `stangen fit` with an empty cache and seed 1, against a stock CmdStan build

    The build is of the somatrogon baseline alone: CmdStan's header and main are already compiled.
    """
    if not (names := [name for name in stangen.library() if name in options.case_names]):
        return
    build_seconds, rows = time_stock_build(CASES_BY_NAME["somatrogon"].baseline_code), []
    for name in names:
        row = _time_first_fit(name, options)
        rows.append(
            row | {"Build, s": build_seconds, "`fit` / build": row["`fit`, s"] / build_seconds}
        )
        yield rows[-1]
    medians = {
        column: "" if isinstance(value, str) else median(row[column] for row in rows)
        for column, value in rows[0].items()
    }
    yield medians | {"Model": "**Median**"}
