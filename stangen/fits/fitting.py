"""Samples one model and saves the result as a fit directory."""

import platform
import time
from collections.abc import Mapping

from stangen.fits.checkpoints import Checkpoint
from stangen.fits.metadata import FORMAT_VERSION, RunMetadata, Timings
from stangen.fits.staging import stage_directory
from stangen.fits.storage import Fit, open_fit, serialize_fit
from stangen.fits.variant import Variant
from stangen.inference.checkpoint import RunStore
from stangen.inference.sampling import sample_posterior
from stangen.resources import VERSION


def fit_model(checkpoint: Checkpoint) -> Fit:
    return save_fit(checkpoint, sample_fit(checkpoint.variant, checkpoint))


def sample_fit(variant: Variant, store: RunStore) -> dict[str, bytes]:
    """Return the content of each file of the fit, by name."""
    start_time, spec, settings = time.perf_counter(), variant.spec, variant.settings
    result = sample_posterior(variant.model, variant.records, settings, store)
    posterior, draws = result.posterior, result.draws
    elapsed = time.perf_counter() - start_time + result.resumed_seconds
    metadata = RunMetadata(
        format=FORMAT_VERSION,
        name=spec.name,
        runtime=posterior.executable.runtime,
        versions={
            "stangen": VERSION,
            posterior.executable.runtime: posterior.executable.find_runtime_version(),
            "python": platform.python_version(),
        },
        seed=result.seed,
        chains=settings.chains,
        threads=posterior.threads,
        draws=draws.draws_per_chain,
        prior_only=settings.prior_only,
        converged=result.converged,
        divergences=draws.divergences,
        discarded_divergences=sum(restart.divergences for restart in result.restarts),
        restarts=result.restarts,
        gradients=result.gradient_count,
        seconds=Timings(
            compile=posterior.compile_seconds, sample=result.sample_seconds, total=elapsed
        ),
        solver=posterior.model.solver.method,
        grid=posterior.refinement_level if posterior.program.has_grid else None,
        settings=settings,
        notes=list(variant.records.notes),
        warnings=result.warnings,
    )
    return serialize_fit(spec, result, metadata)


def save_fit(checkpoint: Checkpoint, files: Mapping[str, bytes]) -> Fit:
    """A fit that has not converged keeps its checkpoint, from which it can be extended."""
    directory = checkpoint.directory.parent
    texts = {name: files[name].decode() for name in ("spec.yaml", "data.csv")}
    with stage_directory(directory, checkpoint.overwrite, texts) as staging:
        for name, content in files.items():
            (staging / name).write_bytes(content)
    if (fit := open_fit(directory)).converged:
        checkpoint.delete_files()
    return fit
