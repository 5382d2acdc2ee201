"""A compiled posterior: an executable with its data, solver grid and parameterization."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from stangen.codegen.backends.registry import BACKENDS
from stangen.codegen.conditional import Linearisation
from stangen.codegen.program import Program, generate_program
from stangen.dataset.records import Records
from stangen.errors import InputError, StangenError
from stangen.inference.threads import is_serial_in_stanli
from stangen.model.model import Model
from stangen.model.structure.analysis import SolverKind
from stangen.runtime.draws import Draws, StanData
from stangen.runtime.interface import LoadedProgram
from stangen.runtime.selection import SelectedExecutable
from stangen.schedule.delays import INITIAL_LIMITS, DelayLimits, find_longest_delays
from stangen.schedule.grid import is_too_stiff
from stangen.schedule.shards import compute_shard_count
from stangen.schedule.time_scales import NO_ADAPTATION, AdaptedGrid

log = logging.getLogger(__name__)

# stanli unrolls the solver's loops; beyond these counts, its loads outlast a compile.
MAX_EMBEDDED_BATCHES = 15_000
MAX_EMBEDDED_ADAPTIVE_STEPS = 5_000


@dataclass(frozen=True, eq=False)
class CompiledPosterior:
    model: Model
    records: Records
    program: Program
    executable: SelectedExecutable
    prior_only: bool = False
    threads: int = 1
    refinement_level: int = 0
    reference_values: Mapping[str, float] | None = None  # for sizing the grid; None: the inits
    linearisation: Linearisation | None = None
    delay_limits: DelayLimits = INITIAL_LIMITS
    adapted_grid: AdaptedGrid = NO_ADAPTATION
    earlier_compile_seconds: float = 0  # of the programs that this one replaced

    @classmethod
    def from_model(
        cls,
        model: Model,
        records: Records,
        *,
        prior_only: bool = False,
        threads: int = 1,
        reference_values: Mapping[str, float] | None = None,
        prefers_compiled: bool = False,
    ) -> Self:
        model = replace(model, threading=True) if threads > 1 else model
        program = generate_program(model, records, reference_values)
        if program.plan.structure.numerical_solver is SolverKind.ROSENBROCK:
            model = replace(model, solver=program.model.solver)
        fork = BACKENDS[model.target].cmdstan_fork
        if fork and model.runtime_choice == "stanli":
            raise InputError(f"The target {model.target} needs --runtime cmdstan or auto.")
        is_serial = is_serial_in_stanli(program, records, threads, reference_values)
        executable = SelectedExecutable(
            program.code,
            model.runtime_choice,
            threads=model.threading,
            fork=fork,
            prefers_compiled=prefers_compiled or is_serial,
        )
        if is_serial and executable.runtime == "stanli":
            log.warning("Using 1 thread per chain: this model needs CmdStan for %d.", threads)
            threads = 1
        posterior = cls(model, records, program, executable, prior_only, threads)
        return replace(posterior, reference_values=reference_values)

    @property
    def compile_seconds(self) -> float:
        return self.earlier_compile_seconds + self.executable.compile_seconds

    @property
    def has_fixed_steps(self) -> bool:
        """Whether a coarse grid can make the solution unstable, and not just inexact."""
        structure = self.program.plan.structure
        return structure.uses_fixed_grid and bool(structure.ode_states) and not self.prior_only

    @property
    def has_implicit_steps(self) -> bool:
        return self.program.plan.structure.numerical_solver is SolverKind.ROSENBROCK

    def build_stan_data(self, **options: Any) -> StanData:
        is_compiled = self.executable.runtime == "cmdstan"  # stanli is fastest on large shards
        defaults: dict[str, Any] = {
            "prior_only": self.prior_only,
            "grid": self.refinement_level,
            "delay_limits": self.delay_limits,
            "adapted_grid": self.adapted_grid,
            "shards": compute_shard_count(self.records, self.threads)
            if is_compiled
            else self.threads,
        }
        defaults |= {"reference_values": self.reference_values, "linearisation": self.linearisation}
        return self.program.build_stan_data(self.records, **defaults | options)

    def load_program(self, **options: Any) -> LoadedProgram:
        """Bind the program to `build_stan_data(**options)`."""
        return self.load_data(self.build_stan_data(**options))

    def load_data(self, data: StanData) -> LoadedProgram:
        is_adaptive = self.program.plan.structure.numerical_solver is SolverKind.ADAPTIVE
        batch_count = _get_max_count(data, "n_batches", 0) * _get_max_count(data, "n_passes", 1)
        sweep_count = _get_max_count(data, "n_newton_steps", 0)
        batch_count += sweep_count * _get_max_count(data, "n_cycle_batches", 0)
        if batch_count > MAX_EMBEDDED_BATCHES or (
            is_adaptive and _get_max_count(data, "n_steps", 0) > MAX_EMBEDDED_ADAPTIVE_STEPS
        ):
            self.executable.try_compile()
        return self.executable.load_data(data, threads=self.threads)

    @cached_property
    def sampling_program(self) -> LoadedProgram:
        return self.load_program()

    def to_stan_parameters(self, population: Draws, effects: Draws) -> Draws:
        values = population, effects, self.linearisation
        return self.program.to_stan_parameters(self.records, *values)

    def extract_values(self, draws: Draws) -> tuple[Draws, Draws]:
        """Return the population values and the effects in the sampler's output."""
        return self.program.extract_population_draws(draws), self.program.extract_effects(draws)

    def cover_delays(self, population: Draws, effects: Draws) -> Self:
        """Return `self` if its delay limits are well above these draws, else a copy that is."""
        if self.prior_only or not self.program.backend.has_delay_limits:
            return self
        longest = find_longest_delays(self.program.plan, self.records, population, effects)
        limits = self.delay_limits.cover(longest)
        return self if limits == self.delay_limits else replace(self, delay_limits=limits)

    def resize_grid(self, population: Draws) -> Self:
        # Rates that tie at the inits need not tie in the posterior.
        is_tied = _get_max_count(self.build_stan_data(), "n_passes", 1) > 1
        if not (self.program.has_grid or is_tied) or self.prior_only:
            return self
        if self.adapted_grid.is_settled:
            return self  # its knots divide the steps of the present grid
        medians = compute_medians(population)
        resized = replace(self, reference_values=medians)
        is_stiff = is_too_stiff(self.program.plan, self.records, medians)
        return resized.switch_solver(method="rosenbrock") if is_stiff else resized

    def refine_grid(self, max_level: int) -> Self:
        """Increment the refinement level or, at `max_level`, switch to Stan's adaptive solver."""
        if self.refinement_level < max_level:
            return replace(self, refinement_level=self.refinement_level + 1)
        plan = self.program.plan
        has_run_in = plan.features.steady_states and not self.model.solver.uses_newton
        is_adaptive = plan.structure.numerical_solver is SolverKind.ADAPTIVE
        if has_run_in and is_adaptive and self.model.target == "stan":
            return self.switch_solver(uses_newton=True)
        if not self.model.solver.is_automatic:
            raise StangenError(
                "The predictions do not converge as the solver's grid is refined. If the data have "
                "steady-state doses, check that the model reaches a steady state; otherwise "
                "tighten the tolerances under `solver`."
            )
        return self.switch_solver(method="bdf")

    def switch_solver(self, **changes: Any) -> Self:
        """Return the posterior with these fields of its `Solver`, on that solver's initial grid."""
        solver = replace(self.model.solver, **changes)
        if solver.method != self.model.solver.method and not solver.uses_newton:
            log.info("The solver is too slow or too inaccurate; switching to %s.", solver.method)
        switched = self.from_model(
            replace(self.model, solver=solver),
            self.records,
            prior_only=self.prior_only,
            threads=self.threads,
            reference_values=self.reference_values,
            prefers_compiled=self.executable.prefers_compiled,
        )
        return replace(
            switched,
            earlier_compile_seconds=self.compile_seconds,
            linearisation=self.linearisation,
            delay_limits=self.delay_limits,
        )


def compute_medians(population: Draws) -> dict[str, float]:
    return {name: float(np.median(values)) for name, values in population.items()}


def _get_max_count(data: StanData, name: str, default: int) -> int:
    """Return the count `name`, or its maximum over the shards of a threaded program."""
    return int(np.max(data.get(name, data.get(f"shard_{name}", default))))
