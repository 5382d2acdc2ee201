"""The `fit --all-variants` command."""

from collections.abc import Sequence
from pathlib import Path

from stangen.commands.inputs import (
    DataSource,
    PathLike,
    build_settings,
    load_records,
    select_runtime,
)
from stangen.errors import InputError
from stangen.fits.migration import load_migrated_variants
from stangen.fits.resumption import plan_fit
from stangen.fits.study import Study, run_study
from stangen.fits.variant import Variant
from stangen.inference.settings import Settings
from stangen.model.lowering.passes import lower_spec
from stangen.runtime.interface import RuntimeChoice
from stangen.spec.load import SpecSource


def fit_variants(
    spec: SpecSource,
    output: PathLike = "fits",
    *,
    data: DataSource = None,
    overrides: Sequence[str] = (),
    target: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    scheduler: str | None = None,
    chains: int = Settings.chains,
    seed: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    max_draws: int = Settings.max_draws,
    adapt_delta: float | None = None,
    max_treedepth: int = Settings.max_treedepth,
    prior_only: bool = False,
    cores: int | None = None,
    threads: int | None = None,
    runtime: RuntimeChoice = "auto",
) -> Study:
    """Fit every variant of a spec, here or on a Dask cluster.

    Parameters
    ----------
    spec
        Path of a YAML spec, or a mapping with the same content.
    output
        Parent directory of the fits: each variant is saved in `output`/NAME.
    data, overrides, target
        As in `stangen.check`.
    overwrite
        Refit the variants that are already in `output`. Default: skip them.
    resume
        Also extend the fits that did not converge. An interrupted fit always continues.
    scheduler
        Address of a Dask scheduler, to fit on its workers.
    chains, seed, warmup, draws, max_draws, adapt_delta, max_treedepth, prior_only, cores, threads
        As in `stangen.fit`.
    runtime
        As in `stangen.fit`.

    Returns
    -------
    Study
        `fits` and `failures`, both by variant name.

    Examples
    --------
    >>> import stangen
    >>> variants = "variants.prior={wide: {}, narrow: {priors: {KA: 'lognormal(0, 1)'}}}"
    >>> study = stangen.fit_variants(
    ...     "oral_one.yaml", overrides=[variants], chains=1, warmup=20, draws=20, seed=1
    ... )
    >>> sorted(study.fits), study.failures
    (['oral_one_narrow', 'oral_one_wide'], {})
    """
    settings = build_settings(locals())
    directories, errors = {}, {}
    for loaded in load_migrated_variants(spec, data, overrides=overrides, target=target):
        try:
            model = select_runtime(lower_spec(loaded), runtime)
            variant = Variant(loaded, model, load_records(model, data), settings)
            directories[variant] = Path(output, loaded.name)
        except InputError as error:
            errors[loaded.name] = error
    if not directories:
        raise next(iter(errors.values()))
    inputs = [spec, data, *(variant.model.data.file for variant in directories)]
    plans = {
        variant.spec.name: plan_fit(
            variant, directory, inputs, overwrite=overwrite, resume=resume, reuses_fit=True
        )
        for variant, directory in directories.items()
    }
    study = run_study(plans, cores=cores, scheduler=scheduler)
    return Study(study.fits, {**errors, **study.failures})
