"""Fits several variants concurrently, and saves each as soon as it finishes."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from stangen.dataset.sampling_form import to_sampling_form
from stangen.errors import StangenError
from stangen.fits.checkpoints import Checkpoint
from stangen.fits.executors import run_jobs
from stangen.fits.fitting import sample_fit, save_fit
from stangen.fits.shared_checkpoints import SchedulerStore, share_checkpoints
from stangen.fits.storage import Fit
from stangen.fits.variant import Variant
from stangen.inference.checkpoint import RunStore
from stangen.inference.posterior import CompiledPosterior
from stangen.inference.sampling import is_long_fit
from stangen.inference.threads import choose_threads
from stangen.runtime.cores import count_available_cores

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Job:
    variant: Variant
    store: RunStore


@dataclass(frozen=True)
class Study:
    """The fits and the failures, by variant."""

    fits: Mapping[str, Fit]
    failures: Mapping[str, BaseException]

    @property
    def converged(self) -> bool:
        return not self.failures and all(fit.converged for fit in self.fits.values())

    def __str__(self) -> str:
        width = max(map(len, [*self.fits, *self.failures]))
        statuses = {name: _format_status(fit) for name, fit in self.fits.items()}
        statuses |= {name: _format_failure(error) for name, error in self.failures.items()}
        return "\n".join(f"{name:{width}}  {status}" for name, status in statuses.items())


def run_study(
    plans: Mapping[str, Fit | Checkpoint], *, cores: int | None = None, scheduler: str | None = None
) -> Study:
    """Finish the fit of each checkpoint. `plans` is by variant name."""
    fits = {name: plan for name, plan in plans.items() if isinstance(plan, Fit)}
    pending = {name: plan for name, plan in plans.items() if isinstance(plan, Checkpoint)}
    variants = [checkpoint.variant for checkpoint in pending.values()]
    failures: dict[str, BaseException] = {}
    # Each fit gets the cores that it could use alone, so that their times can be compared.
    quota = max((job.settings.chains * (job.settings.threads or 1) for job in variants), default=1)
    with ExitStack() as stack:
        stores: list[RunStore] = list(pending.values())
        release_checkpoint = None
        if scheduler is None:
            _precompile_variants(variants, cores)
        elif pending:
            stores = [SchedulerStore(checkpoint.key) for checkpoint in pending.values()]
            release_checkpoint = stack.enter_context(
                share_checkpoints(scheduler, [*pending.values()])
            )
        jobs = map(_Job, variants, stores)
        outcomes = run_jobs(
            _sample_job, jobs, cores=cores, scheduler=scheduler, cores_per_job=quota
        )
        for outcome in stack.enter_context(closing(outcomes)):
            checkpoint = pending[name := outcome.job.variant.spec.name]
            if release_checkpoint:
                release_checkpoint(checkpoint)
            if outcome.error is not None:
                failures[name], status = outcome.error, _format_failure(outcome.error)
                if ((directory := checkpoint.directory.parent) / "run.json").exists():
                    log.warning("%s failed, so %s still holds the earlier fit.", name, directory)
            else:
                fits[name] = save_fit(checkpoint, outcome.result or {})
                status = _format_status(fits[name])
            log.info("[%d/%d] %s: %s", len(fits) + len(failures), len(plans), name, status)
    return Study({name: fits[name] for name in plans if name in fits}, failures)


def _precompile_variants(variants: Sequence[Variant], cores: int | None) -> None:
    """A compile uses one core, so several run at once. A failure recurs in the variant's fit."""
    if len(variants) > 1 and (cores or count_available_cores()) > 1:
        with closing(run_jobs(_compile_variant, variants, cores=cores)) as outcomes:
            list(outcomes)


def _compile_variant(variant: Variant) -> None:
    settings = replace(variant.settings, threads=variant.settings.threads or 1)
    threads = choose_threads(variant.model, variant.records, settings)
    is_long = is_long_fit(variant.records, settings)
    CompiledPosterior.from_model(
        *to_sampling_form(variant.model, variant.records), threads=threads, prefers_compiled=is_long
    )


def _sample_job(job: _Job) -> dict[str, bytes]:
    log.info("Fitting %s.", job.variant.spec.name)
    settings = replace(job.variant.settings, cores=None)
    return sample_fit(replace(job.variant, settings=settings), job.store)


def _format_status(fit: Fit) -> str:
    metadata, status = fit.metadata, "converged" if fit.converged else "NOT CONVERGED"
    counts = f"{metadata.draws:,} draws per chain, {metadata.divergences:,} divergences"
    return f"{status}: {counts}, {metadata.seconds.sample:.1f} s, in {fit.path}"


def _format_failure(error: BaseException) -> str:
    return f"FAILED: {error if isinstance(error, StangenError) else repr(error)}"
