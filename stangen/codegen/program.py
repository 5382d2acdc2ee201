"""A generated program, and the mapping between its Stan variables and the spec's names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stangen.arrays import Floats, Ints
from stangen.codegen import conditional
from stangen.codegen.backends.base import Backend
from stangen.codegen.backends.registry import create_backend
from stangen.codegen.conditional import Linearisation
from stangen.codegen.data_variables import ShardData
from stangen.codegen.effects import EffectGroup
from stangen.codegen.group_offsets import compute_group_offsets
from stangen.codegen.likelihood import argsort_program_rows
from stangen.codegen.render import RenderedProgram, render_program
from stangen.codegen.run_variables import OutputMode, RunData
from stangen.codegen.shards import ShardEmitter
from stangen.dataset.levels import build_effect_levels
from stangen.dataset.records import Records
from stangen.model.joint_prior import BORROWED_WEIGHT
from stangen.model.model import Model
from stangen.model.population import (
    build_covariance_matrix,
    evaluate_population,
    get_correlation_indices,
)
from stangen.schedule.delays import INITIAL_LIMITS, DelayLimits
from stangen.schedule.grid import is_too_stiff
from stangen.schedule.plan import Plan, make_plan
from stangen.schedule.shards import split_rows
from stangen.schedule.time_scales import NO_ADAPTATION, AdaptedGrid, TimeScaleEstimator

type Values = Mapping[str, ArrayLike]


def generate_program(
    model: Model, records: Records | None, reference_values: Mapping[str, float] | None = None
) -> "Program":
    """Return the program for the event types in `records`, or for all types if it is None.

    It has the stiff solver if that is faster at `reference_values`, or else at the inits.
    """
    backend = create_backend(make_plan(model, records))
    if is_too_stiff(backend.plan, records, reference_values):
        stiff_model = replace(model, solver=replace(model.solver, method="rosenbrock"))
        backend = create_backend(make_plan(stiff_model, records))
    return Program(backend, render_program(backend))


@dataclass(frozen=True, eq=False)
class Program:
    backend: Backend
    rendered: RenderedProgram

    @property
    def plan(self) -> Plan:
        return self.backend.plan

    @property
    def model(self) -> Model:
        return self.plan.model

    @property
    def code(self) -> str:
        return self.rendered.code

    @property
    def has_grid(self) -> bool:
        return self.plan.has_grid

    @property
    def is_conditional(self) -> bool:
        return bool(self.rendered.linearisation_variables)

    @property
    def conditional_effects(self) -> tuple[EffectGroup, str]:
        """The conditional effect group, and the identifier of the Stan matrix that holds its z."""
        emitter = self.rendered.population
        group = next(group for group in emitter.groups if group.parameterization == "conditional")
        return group, self._get_identifier(group.get_sampled_symbol(emitter.symbols))

    def _get_identifier(self, symbol: str) -> str:
        return self.rendered.context.symbols.resolve_symbols(symbol)

    def _get_user_identifier(self, name: str) -> str:
        return self._get_identifier(self.rendered.context.symbols.get_user_symbol(name))

    def build_stan_data(
        self,
        records: Records,
        *,
        rows: Ints | None = None,
        prior_only: bool = False,
        output: OutputMode = "none",
        grid: int = 0,
        reference_values: Mapping[str, float] | None = None,
        linearisation: Linearisation | None = None,
        shards: int = 1,
        delay_limits: DelayLimits = INITIAL_LIMITS,
        adapted_grid: AdaptedGrid = NO_ADAPTATION,
    ) -> dict[str, Any]:
        """Return Stan's data. The solver grid is sized at `reference_values`, or else the inits."""
        rendered, rows = self.rendered, _select_rows(records, rows)
        rows = rows[argsort_program_rows(records, rows)]
        run = RunData(records, rendered.program_id, prior_only, output, rows)
        data = {variable.symbol: variable.compute_value(run) for variable in rendered.run_variables}
        if self.is_conditional:
            source = self._resolve_linearisation(records, None if prior_only else linearisation)
            data |= {v.symbol: v.compute_value(source) for v in rendered.linearisation_variables}
        rows_key = rows.tobytes()
        reference_items = tuple((reference_values or {}).items())
        data |= _build_event_data(
            self, records, rows_key, grid, reference_items, shards, delay_limits, adapted_grid
        )
        return {self._get_identifier(symbol): value for symbol, value in data.items()}

    def _resolve_linearisation(
        self, records: Records, value: Linearisation | None
    ) -> Linearisation:
        sizes = records.subject_count, len(self.conditional_effects[0].names)
        parameter_count = len(self.rendered.population.link_values)
        return value or Linearisation.create_uninformative(*sizes, parameter_count)

    def to_stan_parameters(
        self,
        records: Records,
        population: Values,
        effects: Values,
        linearisation: Linearisation | None = None,
    ) -> dict[str, Floats]:
        """Return the values of Stan's parameters block, with a leading axis of draws."""
        model, emitter = self.model, self.rendered.population
        shapes = [
            *map(np.shape, population.values()),
            *(np.shape(e)[:-1] for e in effects.values()),
        ]
        (draw_count,) = np.broadcast_shapes((1,), *shapes)
        draws = {
            k: np.broadcast_to(np.asarray(v, float), draw_count) for k, v in population.items()
        }
        values = {emitter.symbols.get_user_symbol(p.name): draws[p.name] for p in model.parameters}
        for block in model.blocks:
            if block.prior:
                matrix = build_covariance_matrix(block, model, draws)
                if block.prior.name == "lkj":
                    cholesky = np.linalg.cholesky(matrix)
                    matrix = cholesky / np.linalg.norm(cholesky, axis=-1, keepdims=True)
                values[emitter.get_matrix_symbol(block)] = matrix
        for group in emitter.groups:
            shape = draw_count, len(build_effect_levels(records, group.per).labels)
            columns = [np.broadcast_to(effects[name], shape) for name in group.names]
            eta = np.stack(columns, axis=-1).astype(float)
            sampled = self._to_sampled_effects(records, group, eta, draws, effects, linearisation)
            values[group.get_sampled_symbol(emitter.symbols)] = sampled
        return {self._get_identifier(symbol): value for symbol, value in values.items()}

    def _to_sampled_effects(
        self,
        records: Records,
        group: EffectGroup,
        eta: Floats,
        population: Values,
        effects: Values,
        linearisation: Linearisation | None,
    ) -> Floats:
        model = self.model
        if group.parameterization in ("centered", "semi_centered"):
            for column, effect in enumerate(group.effects):
                if effect.centered_on and group.parameterization == "centered":
                    center = conditional.apply_link(*effect.centered_on)
                    eta[..., column] += np.reshape(
                        evaluate_population(model, center, population), (-1, 1)
                    )
            return eta
        matrix = group.compute_covariance(model, population, len(eta))
        if group.parameterization == "non_centered":
            return np.linalg.solve(np.linalg.cholesky(matrix), eta.swapaxes(1, 2)).swapaxes(1, 2)
        linearisation = self._resolve_linearisation(records, linearisation)
        theta = conditional.compute_link_values(model, population)
        offsets = compute_group_offsets(model, records, effects, eta.shape)
        return linearisation.standardize_effects(eta, matrix, theta, offsets)

    def extract_population_draws(self, stan_draws: Mapping[str, Floats]) -> dict[str, Floats]:
        """Return every estimated and derived population quantity, by its name in the spec."""
        model, get_identifier = self.model, self._get_user_identifier
        names = [parameter.name for parameter in model.parameters]
        names += [f"omega_{effect.name}" for block in model.blocks for effect in block.effects]
        names += [name for block in model.blocks for name in get_correlation_indices(block)]
        values = {n: stan_draws[get_identifier(n)] for n in names if n not in model.constants}
        for block in model.blocks:
            matrix = build_covariance_matrix(block, model, values)
            for k, effect in enumerate(block.effects):
                if f"omega_{effect.name}" in values:
                    values[f"var_{effect.name}"] = matrix[:, k, k]
            for name, (i, j) in get_correlation_indices(block).items():
                values["cov" + name.removeprefix("cor")] = matrix[:, i, j]
        names = list(model.derived)
        names += [BORROWED_WEIGHT] if model.joint_prior and model.joint_prior.is_robust else []
        return values | {name: stan_draws[get_identifier(name)] for name in names}

    def extract_effects(self, stan_draws: Mapping[str, Floats]) -> dict[str, Floats]:
        symbols = self.rendered.context.symbols
        return {
            name: stan_draws[self._get_identifier(group.get_eta_symbol(symbols))][:, :, column]
            for group in self.rendered.population.groups
            for column, name in enumerate(group.names)
        }

    def extract_outputs(
        self, stan_draws: Mapping[str, Floats], records: Records, rows: Ints | None = None
    ) -> dict[str, Floats]:
        """Return the outputs by row, with NaN where a row has none, or else those by subject."""
        if "subject_log_lik" in stan_draws:
            names = ("subject_log_lik", "class_probability")
            return {name: stan_draws[name] for name in names if name in stan_draws}
        rows = _select_rows(records, rows)
        order, outputs = argsort_program_rows(records, rows), {}
        draw_count = len(next(iter(stan_draws.values()), ()))
        for name in ("ipred", "log_lik", "replicate"):
            outputs[name] = np.full((draw_count, len(rows)), np.nan)
            if len(order):
                outputs[name][:, order] = stan_draws[name]
        return outputs


def _select_rows(records: Records, rows: Ints | None) -> Ints:
    return np.flatnonzero(records.observed) if rows is None else np.asarray(rows, np.int64)


@lru_cache(maxsize=4)
def _build_event_data(
    program: Program,
    records: Records,
    rows_key: bytes,
    refinement_level: int,
    reference_items: tuple[tuple[str, float], ...],
    shard_count: int,
    delay_limits: DelayLimits,
    adapted_grid: AdaptedGrid,
) -> dict[str, Any]:
    """Return the shard variables by symbol. Cached, as every warm-up phase needs the same data."""
    rows, plan = np.frombuffer(rows_key, np.int64), program.plan
    reference_values = dict(reference_items)
    time_scales = TimeScaleEstimator(plan, records, reference_values, delay_limits, adapted_grid)

    def build_shard(rows: Ints) -> ShardData:
        arrays = program.backend.build_event_arrays(records, rows, time_scales, refinement_level)
        return ShardData(records, arrays, rows)

    unsplit, variables = build_shard(rows), program.rendered.data_variables
    if not plan.model.threading:
        return {variable.symbol: variable.compute_value(unsplit) for variable in variables}
    # The copies of a subject belong to one shard, as do the virtual subjects of an arm.
    originals = replace(records, subject=records.owner)
    partition = split_rows(originals, rows, unsplit.layout, shard_count)
    shards = [build_shard(rows[part]) for part in partition] if len(partition) > 1 else [unsplit]
    return ShardEmitter(program.rendered.context).build_stan_data(variables, shards, partition)
