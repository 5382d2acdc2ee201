"""The `check` command, and its description of a model."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from stangen.codegen.program import generate_program
from stangen.commands.inputs import DataSource, load_model
from stangen.dataset.labels import MAX_LEVELS_SHOWN, find_categorical_covariates, format_level
from stangen.dataset.reader import find_unused_headers, read_records
from stangen.dataset.records import Records
from stangen.dataset.sampling_form import to_sampling_form
from stangen.errors import DataError, InputError
from stangen.model.description import (
    describe_compartments,
    describe_endpoint,
    describe_equations,
    describe_joint_prior,
    format_distribution,
)
from stangen.model.model import BORROWED, Model
from stangen.model.population import compute_initial_values
from stangen.model.text import format_expression, format_number_literal
from stangen.spec.load import SpecSource


def check(
    spec: SpecSource,
    *,
    data: DataSource = None,
    variant: Sequence[str] = (),
    overrides: Sequence[str] = (),
    target: str | None = None,
) -> str:
    """Validate a spec and its data, and describe the model. Compiles nothing.

    Parameters
    ----------
    spec
        Path of a YAML spec, or a mapping with the same content.
    data
        Path of a data file, or a DataFrame, in place of the spec's data.
    variant
        Names of the variant patches to apply.
    overrides
        Changes to the spec, each as "dotted.key=value".
    target
        The backend, "stan" or "torsten". Default: the spec's.

    Returns
    -------
    str
        The equations, parameters, priors, solver and data counts. An invalid spec or data set
        raises `InputError`.

    Examples
    --------
    >>> import stangen
    >>> print(stangen.check("oral_one.yaml"))
    oral_one is valid.
    ...
      Doses with CMT 1 enter depot
    ...
    """
    model = load_model(spec, variant, overrides, target, data)
    has_data = data is not None or model.data.file is not None
    records = _read_data_or_design(model, data) if has_data else None
    parts = [f"{model.name} is valid."]
    parts += [
        "\n  ".join([title, *lines]) for title, lines in describe_model(model, records).items()
    ]
    return "\n\n".join(parts)


def _read_data_or_design(model: Model, data: DataSource) -> Records:
    """Read the data for a fit, or as a design if their DV column is present and empty."""
    try:
        return read_records(model, data)
    except DataError:
        with suppress(InputError):
            design = read_records(model, data, need_dv=False)
            cells = design.table.get(model.data.columns.get("DV", "DV"))
            is_sample = design.evid == 0
            if cells is not None and design.observed.any() and cells[is_sample].isna().all():
                note = "DV is empty, so the data are a design: they can be simulated, not fitted."
                return replace(design, notes=(*design.notes, note))
        raise


def describe_model(model: Model, records: Records | None) -> dict[str, list[str]]:
    """The lines of each non-empty section, by title."""
    solved_model, solved_records = to_sampling_form(model, records)
    program = generate_program(solved_model, solved_records)
    solver = program.backend.describe_solvers()
    if solved_records:
        program.build_stan_data(solved_records)
    routes = [route for route in model.routes if not records or route.number in records.cmt]
    sections = {
        "Compartments": describe_compartments(model, routes),
        "Equations": describe_equations(model),
        "Observations": (
            line for endpoint in model.endpoints for line in describe_endpoint(endpoint)
        ),
        "Parameters": _describe_parameters(model),
        "Constants": (
            f"{name} = {format_number_literal(v)}" for name, v in model.constants.items()
        ),
        f"Random effects (parameterization: {model.parameterization})": _describe_effects(model),
        "Joint prior": describe_joint_prior(model),
        "Derived": (f"{name} = {format_expression(expr)}" for name, expr in model.derived.items()),
        "Rejected where": [format_expression(model.rejection)] if model.rejection else [],
        "Computed columns": (
            f"{name} = {format_expression(expr)}" for name, expr in model.data.computed.items()
        ),
        "Solver": solver,
        "Data": _describe_data(model, records) if records else ["None named, so none checked."],
    }
    return {title: body for title, lines in sections.items() if (body := list(lines))}


def _describe_parameters(model: Model) -> Iterator[str]:
    inits = compute_initial_values(model)
    for parameter in model.parameters:
        parts = [f"{parameter.name} ~ {format_distribution(parameter.prior)}"]
        for side, bound in (("above", parameter.lower), ("below", parameter.upper)):
            parts += [] if bound is None else [f"{side} {format_number_literal(bound)}"]
        parts += [f"faster than {parameter.faster_than}"] if parameter.faster_than else []
        yield ", ".join(
            [*parts, f"starts near {inits[parameter.name]:.4g} {parameter.unit}".strip()]
        )


def _describe_effects(model: Model) -> Iterator[str]:
    for block in model.blocks:
        if model.mixture and block.name == model.mixture.name:
            yield f"eta_{block.name}: per subject; it encodes the class, which a fit sums out"
            continue
        names = ", ".join(f"eta_{effect.name}" for effect in block.effects)
        is_replaced = (
            model.joint_prior and model.is_borrowed(block) and model.joint_prior.weight == 1
        )
        distribution = BORROWED if is_replaced else block.prior
        prior = f", in {block.name} ~ {format_distribution(distribution)}" if distribution else ""
        level = f"group of subjects by {block.per}" if block.is_group else block.per or "subject"
        tails = f", Student-t with df {format_expression(block.df)}" if block.df else ""
        yield f"{names}: per {level}{tails}{prior}"


def _describe_data(model: Model, records: Records) -> Iterator[str]:
    count = len(records.subject_ids)
    yield f"{records.source}: {len(records.time):,} rows, {count:,} subject{'s' * (count > 1)}"
    if (dosed := np.isin(records.evid, (1, 4))).any():
        kinds = {
            "additional doses": records.addl.sum(),
            "infusions": (records.rate != 0).sum(),
            "at steady state": (records.ss > 0).sum(),
            "resets": (records.evid >= 3).sum(),
        }
        details = "".join(f", {count:,} {kind}" for kind, count in kinds.items() if count)
        yield f"{dosed.sum():,} dose records{details}"
    for index, endpoint in enumerate(model.endpoints):
        rows = records.observed & (records.endpoint == index)
        censored = np.count_nonzero(records.censored[rows])
        yield f"{endpoint.name}: {rows.sum():,} observations, {censored:,} censored"
    if (arms := records.arms) and model.aggregate:
        shifts = "".join(
            f"; {k} shifted by {format_expression(v)}" for k, v in model.aggregate.shifts.items()
        )
        names = ", ".join(arms.subject_ids)
        yield f"Aggregate data: {arms.observed.sum():,} means of the arms {names}{shifts}"
    if unused := int(((records.evid == 0) & ~records.observed).sum()):
        yield f"{unused:,} rows with EVID 0 are not fitted: they have no DV, or an MDV of 1"
    yield from _format_level_counts(model, records)
    if headers := find_unused_headers(model, records):
        yield f"Columns that the model does not read: {', '.join(headers)}"
    yield from records.notes


def _format_level_counts(model: Model, records: Records) -> Iterator[str]:
    for name in sorted(find_categorical_covariates(model)):
        levels = pd.Series(records.columns[name])
        counts = pd.Series(records.subject).groupby(levels.mask(levels == "")).nunique()
        parts = [f"{format_level(level)} {count:,}" for level, count in counts.items()]
        if len(parts) > MAX_LEVELS_SHOWN:
            parts[MAX_LEVELS_SHOWN:] = [f"and {len(parts) - MAX_LEVELS_SHOWN:,} more levels"]
        yield f"Subjects by {name}: {', '.join(parts)}"
