"""Compiles Stan code through cmdstanpy, to a binary that is cached by content.

cmdstanpy's own cache compares only modification times, and has no lock.
"""

import json
import logging
import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import astuple
from functools import cache, partial
from pathlib import Path
from typing import Literal

from stangen.errors import StangenError
from stangen.runtime.cmdstan.cache import compute_digest, get_cache_directory, get_or_build_entry
from stangen.runtime.cmdstan.files import create_temporary_directory
from stangen.runtime.cmdstan.tasks import Command, run_commands
from stangen.runtime.cmdstan.toolchain import CmdStanFork, Toolchain, find_toolchain
from stangen.runtime.cores import count_available_cores

log = logging.getLogger(__name__)

# fast: used for fits. unoptimised: the same without stanc's optimizer, as a test reference.
# stock: exactly what CmdStan's makefile would build, with range checks.
type BuildProfile = Literal["fast", "unoptimised", "stock"]

# -O3 does not speed up the gradient, and levels below -O2 do not shorten the compile.
_OPTIMIZATION_LEVEL = "2"
_COMPILER_FLAGS = [
    "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native",
    "-fno-math-errno",
    "-DSTAN_NO_RANGE_CHECKS",
    "-DNDEBUG",
    "--param=large-function-growth=0",
    "-fno-schedule-insns2",  # saves 10% of the compile; the CPU reorders instructions itself
    "-w",
]

_HEADER = "#include <stan/model/model_header.hpp>\n"

# Characters in a path that make or its shell would interpret.
_MAKE_UNSUPPORTED_PATTERN = r"[^\w./+-]"

# Run in a child process: cmdstanpy takes the toolchain from os.environ and calls os.chdir, which
# would affect this process's other threads.
_COMPILE_SCRIPT = (
    "import cmdstanpy, json, sys; cmdstanpy.compile_stan_file(**json.loads(sys.argv[1]))"
)


def compile_program(
    code: str,
    *,
    build: BuildProfile = "fast",
    threads: bool = False,
    fork: CmdStanFork | None = None,
) -> Path:
    """Return the path of the binary, compiling it on a cache miss. Safe under concurrent calls."""
    toolchain = find_toolchain(fork)
    if build == "fast" and fork and not fork.use_stanc_optimizer:
        build = "unoptimised"
    entry = _get_cache_entry(code, toolchain, build, threads)
    builder = partial(_build_binary, code, toolchain, build, threads)
    return get_or_build_entry(entry, ["model", "variables.json"], builder) / "model"


def read_parameter_names(binary: Path) -> list[str]:
    """The variables of the program's parameters block, in order."""
    return list(json.loads(binary.with_name("variables.json").read_bytes())["parameters"])


def _get_cache_entry(code: str, toolchain: Toolchain, profile: BuildProfile, threads: bool) -> Path:
    # Variants that differ only in their comments share a binary.
    statements = re.sub(r"(?m)^ *//.*", "", code)
    digest = compute_digest(statements, profile, _compute_toolchain_digest(toolchain, threads))
    return get_cache_directory() / "programs" / digest


def _get_make_options(
    toolchain: Toolchain, threads: bool, *, is_stock: bool = False
) -> dict[str, str]:
    options = toolchain.get_make_options() | ({"STAN_THREADS": "true"} if threads else {})
    if not is_stock:
        options |= {"O": _OPTIMIZATION_LEVEL, "CXXFLAGS_OPTIM": " ".join(_COMPILER_FLAGS)}
    return options


@cache
def _query_compile_command(toolchain: Toolchain, threads: bool) -> list[str]:
    options = _get_make_options(toolchain, threads)
    return shlex.split(toolchain.expand_make_expression("$(COMPILE.cpp)", options))


@cache
def _compute_toolchain_digest(toolchain: Toolchain, threads: bool) -> str:
    """The predefined macros identify the compiler version and the CPU's instruction set."""
    compiler = _query_compile_command(toolchain, threads)
    options = _get_make_options(toolchain, threads)
    linker = toolchain.expand_make_expression("$(LINK.cpp) $(LDLIBS)", options)
    with create_temporary_directory() as directory:
        (source := directory / "empty.cpp").touch()
        [macros] = _run_build_commands(toolchain, [[*compiler, "-dM", "-E", source]], directory)
    return compute_digest(
        astuple(toolchain), compiler, linker, _HEADER, sorted(macros.splitlines())
    )


def _build_binary(
    code: str, toolchain: Toolchain, profile: BuildProfile, threads: bool, entry: Path
) -> None:
    (source := entry / "model.stan").write_text(code, encoding="utf-8")
    [variables] = _run_build_commands(toolchain, [[toolchain.stanc, "--info", source]], entry)
    (entry / "variables.json").write_text(variables[variables.index("{\n") :], encoding="utf-8")

    options = _get_make_options(toolchain, threads, is_stock=profile == "stock")
    # make would write dependency files and out-of-date libraries into the user's CmdStan. So
    # there are no such targets, and the libraries are plain linker arguments.
    library_targets = ["SUNDIALS_TARGETS", "MPI_TARGETS", "TBB_TARGETS"]
    expression = " ".join(f"$({name})" for name in library_targets)
    options["LDLIBS"] = toolchain.expand_make_expression(expression, options)
    options |= dict.fromkeys(["STAN_TARGETS", "CMDSTAN_MAIN", *library_targets], "")
    with create_temporary_directory(_MAKE_UNSUPPORTED_PATTERN) as directory:
        if profile == "stock":
            del options["CMDSTAN_MAIN"]
        else:
            (runtime := directory / "runtime").symlink_to(_precompile_runtime(toolchain, threads))
            options |= {
                "CMDSTAN_MAIN_O": f"{runtime}/main.o",
                "PRECOMPILED_HEADERS": "false",
                "CXXFLAGS_PROGRAM": f"-include {runtime}/header.hpp",
                "LDFLAGS_OPTIM": "-s",
            }
        arguments = {
            "src": str(shutil.copy(source, directory)),
            "stanc_options": {"O1": True} if profile == "fast" else {},
            "cpp_options": options,
        }
        log.info("Compiling the program.")
        command = [sys.executable, "-P", "-c", _COMPILE_SCRIPT, json.dumps(arguments)]
        try:
            _run_build_commands(toolchain, [command], directory)
        except StangenError as error:
            if profile != "fast" or "model.hpp" not in str(error):
                raise
            # stanc's optimizer can give an inlined function's variables conflicting C++ types.
            log.info("The optimized C++ does not compile; building without stanc's optimizer.")
            _build_binary(code, toolchain, "unoptimised", threads, entry)
        else:
            shutil.copy(directory / "model", entry)


def _precompile_runtime(toolchain: Toolchain, threads: bool) -> Path:
    """Precompile the header and CmdStan's main.o: Eigen's alignment must match the model's.

    Through cmdstanpy, make would write both into the user's CmdStan, whatever their flags.
    """

    def build_runtime(directory: Path) -> None:
        log.info("Precompiling Stan's library: a minute or two and 1 GB, once.")
        header = directory / "header.hpp"
        header.write_text(_HEADER, encoding="utf-8")
        compiler = _query_compile_command(toolchain, threads)
        main: Command = [*compiler, "src/cmdstan/main.cpp", "-o", directory / "main.o"]
        gch: Command = [*compiler, "-x", "c++-header", header, "-o", directory / "header.hpp.gch"]
        _run_build_commands(toolchain, [main, gch], directory)

    entry = get_cache_directory() / "runtimes" / _compute_toolchain_digest(toolchain, threads)
    return get_or_build_entry(entry, ["header.hpp", "header.hpp.gch", "main.o"], build_runtime)


def _run_build_commands(
    toolchain: Toolchain, commands: Sequence[Command], directory: Path
) -> list[str]:
    env = toolchain.build_environment() | {
        "CMDSTAN": str(toolchain.cmdstan),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    cores = count_available_cores()
    results = run_commands(commands, directory, cores, cwd=toolchain.cmdstan, env=env)
    for command, result in zip(commands, results, strict=True):
        if "No space left on device" in result.stdout:
            raise StangenError(
                f"The disk filled up while compiling into {directory}.\n"
                "Free 3 GB, or set STANGEN_CACHE and TMPDIR to directories on another disk."
            )
        if result.returncode:
            errors = [line[:400] for line in result.stdout.splitlines() if "error:" in line][:10]
            name = "cmdstanpy" if command[0] == sys.executable else Path(command[0]).name
            raise StangenError(
                f"{name} failed with CmdStan {toolchain.version} "
                f"in {toolchain.cmdstan}:\n" + ("\n".join(errors) or result.stdout[-3000:])
            )
    return [result.stdout for result in results]
