"""Selects the runtime of a program, and falls back to the other runtime under `auto`."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TYPE_CHECKING

from stangen.arrays import Floats
from stangen.errors import StangenError, UnsupportedProgramError
from stangen.runtime.draws import Draws, StanData
from stangen.runtime.interface import (
    ChainResult,
    Executable,
    LoadedProgram,
    LogDensity,
    NutsRun,
    NutsTuning,
    RuntimeChoice,
    RuntimeName,
)
from stangen.runtime.stanli.executable import translate_executable

if TYPE_CHECKING:
    from stangen.runtime.cmdstan.toolchain import CmdStanFork

log = logging.getLogger(__name__)


class SelectedExecutable:
    """Under `auto`, it changes to CmdStan for good when stanli first fails to load the program."""

    def __init__(
        self,
        code: str,
        choice: RuntimeChoice = "auto",
        *,
        threads: bool = False,
        fork: "CmdStanFork | None" = None,
        prefers_compiled: bool = False,
    ) -> None:
        self.code, self.choice, self.threads, self.fork = code, choice, threads, fork
        self.prefers_compiled, self.compile_seconds = prefers_compiled, 0.0
        if choice == "cmdstan" or fork:
            self.current = self._build_executable("cmdstan")
            return
        self.current, self._has_tried_compile = self._build_executable("stanli"), False
        if prefers_compiled:
            self.try_compile()

    def try_compile(self) -> None:
        """Under `auto`, change to CmdStan if it can build the program."""
        if self.choice != "auto" or self.runtime == "cmdstan" or self._has_tried_compile:
            return
        self._has_tried_compile = True
        try:
            self.current = self._build_executable("cmdstan")
        except StangenError as error:
            log.warning("Running on stanli, because the compile failed: %s", error)

    @property
    def runtime(self) -> RuntimeName:
        return self.current.runtime

    def find_runtime_version(self) -> str:
        if self.runtime == "stanli":
            return version("stanli")
        from stangen.runtime.cmdstan.toolchain import find_toolchain

        return find_toolchain(self.fork).version

    def load_data(self, data: StanData, *, threads: int = 1) -> LoadedProgram:
        return _SelectedProgram(self, data, threads)

    def switch_to_cmdstan(self, cause: UnsupportedProgramError) -> None:
        if self.choice != "auto":
            raise UnsupportedProgramError(
                f"{cause}\nTry --runtime auto or --runtime cmdstan."
            ) from cause
        log.info("%s\nSwitching to CmdStan.", cause)
        try:
            self.current = self._build_executable("cmdstan")
        except StangenError as error:
            raise StangenError(f"{cause}\nCmdStan failed too: {error}") from error

    def _build_executable(self, runtime: RuntimeName) -> Executable:
        start_time = time.perf_counter()
        executable: Executable
        if runtime == "stanli":
            executable = translate_executable(self.code)
        else:
            executable = _compile_executable(self.code, self.threads, self.fork)
        self.compile_seconds += time.perf_counter() - start_time
        return executable


def _compile_executable(code: str, threads: bool, fork: "CmdStanFork | None") -> Executable:
    from stangen.runtime.cmdstan.executable import compile_executable  # slow to import

    return compile_executable(code, threads=threads, fork=fork)


@dataclass
class _SelectedProgram:
    executable: SelectedExecutable
    data: StanData
    threads: int
    loaded: dict[RuntimeName, LoadedProgram] = field(default_factory=dict)

    def compute_log_density(self, parameters: Draws) -> LogDensity:
        return self._call_program(lambda program: program.compute_log_density(parameters))

    def sample_chains(
        self,
        inits: Draws,
        tunings: Sequence[NutsTuning],
        run: NutsRun,
        *,
        cores: int = 1,
        on_progress: Callable[[int], None] | None = None,
    ) -> list[ChainResult]:
        return self._call_program(
            lambda program: program.sample_chains(
                inits, tunings, run, cores=cores, on_progress=on_progress
            )
        )

    def generate_quantities(
        self, parameters: Draws, *, seed: int = 0, cores: int = 1
    ) -> tuple[dict[str, Floats], Counter[str]]:
        return self._call_program(
            lambda program: program.generate_quantities(parameters, seed=seed, cores=cores)
        )

    def _call_program[Result](self, function: Callable[[LoadedProgram], Result]) -> Result:
        current = self.executable.current
        try:
            if current.runtime not in self.loaded:
                self.loaded[current.runtime] = current.load_data(self.data, threads=self.threads)
            return function(self.loaded[current.runtime])
        except UnsupportedProgramError as error:
            if current.runtime != "stanli":
                raise
            self.executable.switch_to_cmdstan(error)
        return self._call_program(function)
