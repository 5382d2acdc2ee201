"""The `fit` command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from stangen.commands.inputs import (
    DataSource,
    PathLike,
    build_settings,
    load_records,
    select_runtime,
)
from stangen.fits.fitting import fit_model
from stangen.fits.migration import load_migrated_spec
from stangen.fits.resumption import plan_fit
from stangen.fits.storage import Fit
from stangen.fits.study import run_study
from stangen.fits.variant import Variant
from stangen.inference.settings import Settings
from stangen.model.lowering.passes import lower_spec
from stangen.runtime.interface import RuntimeChoice
from stangen.spec.load import SpecSource

log = logging.getLogger(__name__)


def fit(
    spec: SpecSource,
    output: PathLike | None = None,
    *,
    data: DataSource = None,
    variant: Sequence[str] = (),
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
) -> Fit:
    """Sample the posterior of a spec, and save the fit.

    Parameters
    ----------
    spec
        Path of a YAML spec, or a mapping with the same content.
    output
        The fit directory. Default: fits/NAME.
    data, variant, overrides, target
        As in `stangen.check`.
    overwrite
        Replace an earlier fit in `output`.
    resume
        Continue the interrupted fit in `output`, or extend one that did not converge.
    scheduler
        Address of a Dask scheduler, to sample on one of its workers.
    chains
        Number of chains.
    seed
        Random seed. Default: a new one, recorded in run.json.
    warmup
        Use Stan's warm-up with this many iterations, in place of the staged warm-up.
    draws
        Draws per chain. Default: until convergence, or 1,000 if `warmup` is set.
    max_draws
        Draws per chain at which an unconverged fit stops.
    adapt_delta
        Target acceptance rate of step size adaptation. Default: set by the warm-up.
    max_treedepth
        Maximum tree depth of NUTS.
    prior_only
        Omit the likelihood.
    cores
        Maximum number of CPU cores. Default: all.
    threads
        Threads per chain. Default: the spare cores, if threading is faster.
    runtime
        "stanli", which needs no compile, "cmdstan", or "auto", which selects one of them.

    Returns
    -------
    Fit
        The saved fit, whether or not it converged: check its `converged`.

    Examples
    --------
    >>> import stangen
    >>> result = stangen.fit("oral_one.yaml", "short_fit", chains=1, warmup=20, draws=20, seed=1)
    >>> result.converged
    False
    >>> list(result.summary.index[:4])
    ['CL', 'V', 'KA', 'SIGMA']
    """
    loaded = load_migrated_spec(spec, data, variant=variant, overrides=overrides, target=target)
    model = select_runtime(lower_spec(loaded), runtime)
    directory = Path("fits", loaded.name) if output is None else Path(output)
    records = load_records(model, data)
    settings = build_settings(locals())
    inputs = [spec, model.data.file, data]
    job = Variant(loaded, model, records, settings)
    plan = plan_fit(job, directory, inputs, overwrite=overwrite, resume=resume)
    if scheduler is None:
        result = plan if isinstance(plan, Fit) else fit_model(plan)
    else:
        study = run_study({loaded.name: plan}, cores=cores, scheduler=scheduler)
        if study.failures:
            raise study.failures[loaded.name]
        result = study.fits[loaded.name]
    if model.joint_prior:
        _log_borrowing(result)
    return result


def _log_borrowing(result: Fit) -> None:
    """A conflict with a joint prior biases the estimates, so it cannot wait for the report."""
    from stangen.analysis.borrowing.assessment import assess_borrowing
    from stangen.reporting.borrowing import describe_borrowing, describe_conflict

    if borrowing := assess_borrowing(result):
        is_biased, text = describe_conflict(borrowing)
        log.info("%s", describe_borrowing(borrowing))
        log.log(logging.WARNING if is_biased else logging.INFO, "%s", text)
