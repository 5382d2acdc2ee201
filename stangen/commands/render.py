"""The `render` command."""

import difflib
import math
from collections.abc import Sequence
from pathlib import Path

from stangen.codegen.program import Program, generate_program
from stangen.commands.inputs import DataSource, PathLike, load_records
from stangen.commands.outputs import validate_output_path, write_text
from stangen.dataset.records import Records
from stangen.dataset.sampling_form import to_sampling_form
from stangen.errors import InputError, StangenError
from stangen.fits.migration import load_migrated_spec, load_migrated_variants
from stangen.model.lowering.passes import lower_spec
from stangen.model.model import Model
from stangen.schedule.delays import find_declared_limits
from stangen.schedule.shards import compute_shard_count
from stangen.schedule.time_scales import NO_ADAPTATION
from stangen.spec.load import SpecSource

EXPORT_THREAD_COUNT = 8  # sets a threaded program's shard count; fewer threads also work


def render(
    spec: SpecSource,
    output: PathLike | None = None,
    *,
    data: DataSource = None,
    variant: Sequence[str] = (),
    overrides: Sequence[str] = (),
    target: str | None = None,
    all_variants: bool = False,
    with_data: bool = False,
    check: bool = False,
) -> dict[str, str]:
    """Generate the Stan program of a spec. Needs no CmdStan.

    Parameters
    ----------
    spec
        Path of a YAML spec, or a mapping with the same content.
    output
        Directory to write the files into. Default: write nothing.
    data, variant, overrides, target
        As in `stangen.check`.
    all_variants
        Render a program for every variant.
    with_data
        Add NAME.data.json and NAME.init.json, for CmdStan. The solver's grid and the limits on
        lags and durations in them are checked near the inits.
    check
        Write nothing, and raise `StangenError` with a diff if the files in `output` are stale.

    Returns
    -------
    dict
        The text of each file, by file name.

    Examples
    --------
    >>> import stangen
    >>> list(stangen.render("oral_one.yaml", "generated", with_data=True))
    ['oral_one.stan', 'oral_one.data.json', 'oral_one.init.json']
    """
    if check and output is None:
        raise InputError("--check compares files, so it needs an output directory.")
    if all_variants and variant:
        raise InputError("Give --variant or --all-variants, not both.")
    if all_variants:
        specs = load_migrated_variants(spec, data, overrides=overrides, target=target)
    else:
        specs = [
            load_migrated_spec(spec, data, variant=variant, overrides=overrides, target=target)
        ]
    files = {}
    for loaded in specs:
        model = lower_spec(loaded)
        has_data = with_data or data is not None or model.data.file is not None
        model, records = to_sampling_form(model, load_records(model, data) if has_data else None)
        program = generate_program(model, records)
        files[f"{loaded.name}.stan"] = program.code
        if with_data and records:
            inputs = _serialize_stan_inputs(model, program, records)
            files |= {f"{loaded.name}.{kind}.json": text for kind, text in inputs.items()}
    if output is not None and check:
        if diff := "".join(_diff_file(Path(output, name), text) for name, text in files.items()):
            raise StangenError(f"{diff}These files are stale. Render again without --check.")
    elif output is not None:
        for name in files:
            validate_output_path(Path(output, name))
        for name, text in files.items():
            write_text(Path(output, name), text)
    return files


def _diff_file(path: Path, text: str) -> str:
    if not path.is_file():
        return f"{path} is missing.\n"
    saved = path.read_bytes().decode(errors="replace").splitlines(keepends=True)
    return "".join(
        difflib.unified_diff(saved, text.splitlines(keepends=True), str(path), "rendered")
    )


def _serialize_stan_inputs(model: Model, program: Program, records: Records) -> dict[str, str]:
    from stanio.json import dump_stan_json

    from stangen.inference.grid_export import INITIAL_LEVEL, find_export_grid
    from stangen.inference.inits import build_initial_population, build_zero_effects
    from stangen.runtime.draws import index_draws

    population, effects = build_initial_population(model), build_zero_effects(model, records)
    inits = index_draws(program.to_stan_parameters(records, population, effects), 0)
    shard_count = compute_shard_count(records, EXPORT_THREAD_COUNT)
    # Nothing raises the limits outside stangen, so they must cover every possible draw.
    limits = find_declared_limits(program.plan, records)
    level, adapted_grid = INITIAL_LEVEL, NO_ADAPTATION
    has_finite_limit = program.backend.has_delay_limits and any(
        0 < x < math.inf for x in limits[:2]
    )
    if model.target == "stan" and (program.has_grid or has_finite_limit):
        level, adapted_grid = find_export_grid(model, records, limits)
    data = program.build_stan_data(
        records, grid=level, shards=shard_count, delay_limits=limits, adapted_grid=adapted_grid
    )
    return {"data": dump_stan_json(data) + "\n", "init": dump_stan_json(inits) + "\n"}
