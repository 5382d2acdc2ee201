"""Finds the user's CmdStan, or installs a private one. An installation is never modified."""

import asyncio
import logging
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stangen.errors import InputError, StangenError
from stangen.runtime.cmdstan.cache import get_cache_directory, get_or_build_entry
from stangen.runtime.cmdstan.tasks import run_command

log = logging.getLogger(__name__)

PRIVATE_VERSION = "2.39"
MIN_VERSION = (2, 33)


@dataclass(frozen=True)
class Toolchain:
    cmdstan: Path
    version: str
    prefix: Path | None = None  # of the private installation, which has its own compiler

    @property
    def stanc(self) -> Path:
        return self.cmdstan / "bin" / "stanc"

    def get_make_options(self) -> dict[str, str]:
        """Return the makefile variables that select the installation's compiler."""
        if self.prefix is None:
            return {}
        compiler = min(self.prefix.glob("bin/*-*-*-*++"), key=lambda path: "c++" in path.name)
        # A relative path, because the makefile does not quote this one.
        return {"CXX": compiler.name, "TBB_INC": "../../include"}

    def expand_make_expression(self, expression: str, options: Mapping[str, str]) -> str:
        """Evaluate `expression` in CmdStan's makefile, with the variables in `options`."""
        settings = [f"{name}={value}" for name, value in options.items()]
        # Passed as a variable's value for `print-` to expand: the make of macOS has no --eval.
        query = [f"STANGEN=$(info stangen-value {expression})", "print-STANGEN"]
        command = ["make", "-s", *settings, *query]
        result = run_command(command, cwd=self.cmdstan, env=self.build_environment())
        values: list[str] = re.findall(r"^stangen-value (.*)$", result.stdout, re.MULTILINE)
        if result.returncode or not values:
            raise StangenError(f"make could not read {self.cmdstan}/makefile:\n{result.stdout}")
        return values[-1]  # make also expands it while the makefile is only partly read

    def build_environment(self) -> dict[str, str]:
        if self.prefix is None:
            return dict(os.environ)
        inherited = {name: os.environ[name] for name in ("HOME", "TMPDIR") if name in os.environ}
        return inherited | {"PATH": f"{self.prefix / 'bin'}{os.pathsep}{os.defpath}"}


class CmdStanFork(Protocol):
    """A CmdStan with extra Stan functions, which the user must install."""

    name: str
    variable: str  # the environment variable that names its directory
    marker_glob: str  # matches files that stock CmdStan lacks
    hint: str  # ends the error message if it is missing
    use_stanc_optimizer: bool


def find_toolchain(fork: CmdStanFork | None = None) -> Toolchain:
    if fork:
        return _find_fork_toolchain(fork)
    installed = sorted(
        (_read_version(directory), directory)
        for directory in Path.home().glob(".cmdstan/cmdstan-*")
    )
    entry = get_cache_directory() / f"cmdstan-{PRIVATE_VERSION}"
    # cmdstanpy sets CMDSTAN to the newest installation even if that is unusable, and
    # `build_cmdstan_model` sets it to the private one. Neither value overrides the search.
    defaults = [entry / "bin/cmdstan", *(directory for _, directory in installed[-1:])]
    if (configured := os.environ.get("CMDSTAN")) and Path(configured) not in defaults:
        return _load_user_toolchain(Path(configured), "CMDSTAN")
    for version, directory in reversed(installed):
        if version >= MIN_VERSION and (directory / "bin/stanc").exists():
            return _load_user_toolchain(directory, "CMDSTAN")
    if _read_version(entry):  # the private installation has its makefile under bin/cmdstan
        raise InputError(
            f"{entry} is a CmdStan that stangen did not install. Set CMDSTAN to use it, or set "
            "STANGEN_CACHE to another directory."
        )
    artifacts = ["bin/cmdstan/bin/stanc", "bin/cmdstan/makefile", "bin/make"]
    cmdstan = get_or_build_entry(entry, artifacts, _install_cmdstan) / "bin/cmdstan"
    return Toolchain(cmdstan, _format_version(_read_version(cmdstan)), prefix=entry)


def _find_fork_toolchain(fork: CmdStanFork) -> Toolchain:
    variable = fork.variable if os.environ.get(fork.variable) else "CMDSTAN"
    directory = os.environ.get(variable)
    if not directory or not any(Path(directory).glob(fork.marker_glob)):
        cause = f"{directory} has no {fork.name}" if directory else "none is set"
        raise InputError(f"The program needs {fork.name}'s CmdStan, and {cause}.\n{fork.hint}")
    return _load_user_toolchain(Path(directory), variable)


def _load_user_toolchain(directory: Path, variable: str) -> Toolchain:
    version = _read_version(directory)
    if not version:
        problem = "is not a CmdStan directory"
    elif version < MIN_VERSION:
        actual, minimum = map(_format_version, (version, MIN_VERSION))
        problem = f"is CmdStan {actual}, and {minimum} or later is needed"
    elif not (directory / "bin/stanc").exists():
        problem = "is not built yet (run `make build` there)"
    else:
        return Toolchain(directory.resolve(), _format_version(version))
    hint = " Unset it, and stangen installs its own." if variable == "CMDSTAN" else ""
    raise InputError(f"{variable} names {directory}, which {problem}.{hint}")


def _read_version(directory: Path) -> tuple[int, ...]:
    makefile = directory / "makefile"
    text = makefile.read_bytes() if makefile.is_file() else b""
    match = re.search(rb"^CMDSTAN_VERSION := (\d+)\.(\d+)\.(\d+)", text, re.MULTILINE)
    return tuple(map(int, match.groups())) if match else ()


def _format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _install_cmdstan(prefix: Path) -> None:
    import rattler

    async def install_packages() -> None:
        packages = await rattler.solve(
            ["conda-forge"],
            [f"cmdstan {PRIVATE_VERSION}.*"],
            gateway=rattler.Gateway(cache_dir=get_cache_directory() / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        package_cache = get_cache_directory() / "packages"
        await rattler.install(packages, prefix, cache_dir=package_cache, show_progress=False)

    message = "No CmdStan found. Installing CmdStan %s and a C++ compiler from conda-forge into %s."
    log.info(message, PRIVATE_VERSION, prefix)
    try:
        # In a thread, because a notebook's own thread already runs an event loop.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, install_packages()).result()
    except Exception as error:  # rattler's errors share no base class
        raise StangenError(
            f"Could not install CmdStan from conda-forge: {error}\n"
            "Check the network and the free disk space, or set CMDSTAN to a CmdStan directory."
        ) from error
    # The installer writes the prefix into GCC's link rule, where a space would split it.
    prefix_bytes = os.fsencode(prefix)
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        if (escaped := re.sub(rb"([ %])", rb"\\\1", prefix_bytes)) != prefix_bytes:
            rule = specs.read_bytes()
            specs.unlink()  # it may be a hard link into the package cache
            specs.write_bytes(rule.replace(prefix_bytes, escaped))
