"""Provides a compiled program to users of cmdstanpy."""

import shutil
from pathlib import Path
from typing import Any

import cmdstanpy

from stangen.runtime.cmdstan.build import compile_program
from stangen.runtime.cmdstan.cache import compute_digest, get_cache_directory, get_or_build_entry
from stangen.runtime.cmdstan.toolchain import CmdStanFork, find_toolchain


class CmdStanModelWithInputs(cmdstanpy.CmdStanModel):
    """A `CmdStanModel` with values for the `data` and `inits` arguments of its methods."""

    data: dict[str, Any]
    inits: dict[str, Any]


def export_cmdstan_model(
    code: str, *, threads: bool = False, fork: CmdStanFork | None = None
) -> CmdStanModelWithInputs:
    binary = compile_program(code, threads=threads, fork=fork)

    def copy_model_files(directory: Path) -> None:
        # The source beside `binary` may have the comments of another variant.
        (directory / "model.stan").write_text(code, encoding="utf-8")
        shutil.copy(binary, directory)

    entry = get_cache_directory() / "exports" / compute_digest(code, binary)
    get_or_build_entry(entry, ["model.stan", "model"], copy_model_files)
    if not fork:  # cmdstanpy runs stanc and stansummary from there
        cmdstanpy.set_cmdstan_path(str(find_toolchain().cmdstan))
    return CmdStanModelWithInputs(stan_file=entry / "model.stan", exe_file=entry / "model")
