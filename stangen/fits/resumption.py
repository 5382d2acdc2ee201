"""Decides what a command still has to sample, given what its output directory holds."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from stangen.dataset.csv_format import format_csv
from stangen.errors import InputError
from stangen.fits.checkpoints import Checkpoint, open_checkpoint
from stangen.fits.migration import load_migrated_spec
from stangen.fits.staging import validate_destination
from stangen.fits.storage import Fit, open_fit, serialize_inputs
from stangen.fits.variant import Variant
from stangen.inference.settings import Settings

log = logging.getLogger(__name__)


def plan_fit(
    variant: Variant,
    directory: Path,
    inputs: Sequence[object],
    *,
    overwrite: bool,
    resume: bool,
    reuses_fit: bool = False,
) -> Fit | Checkpoint:
    """Return the finished fit of `variant` in `directory`, or else the checkpoint to sample in.

    `inputs` are the command's spec and data files, which `overwrite` does not change.
    """
    if (resume or reuses_fit) and not overwrite and (directory / "run.json").exists():
        fit = _open_matching_fit(variant, directory, resume)
        if not resume or (fit.converged and (variant.settings.draws or 0) <= fit.metadata.draws):
            log.info("%s is finished already.", variant.spec.name)
            return fit
        variant, overwrite = (
            replace(variant, settings=_extend_settings(variant.settings, fit)),
            True,
        )
    texts = serialize_inputs(variant.spec, variant.records)
    validate_destination(directory, overwrite, texts, inputs)
    return open_checkpoint(variant, directory, resume=resume, overwrite=overwrite)


def _extend_settings(requested: Settings, fit: Fit) -> Settings:
    """Double the draws, unless `requested` already allows more than `fit` was given."""
    stored, count = fit.metadata.settings, fit.metadata.draws
    requested = replace(requested, seed=fit.metadata.seed)
    if requested.fixed_draws:
        is_larger = requested.fixed_draws > count
        return requested if is_larger else replace(requested, draws=2 * count)
    is_larger = requested.max_draws > (stored.fixed_draws or stored.max_draws)
    return requested if is_larger else replace(requested, max_draws=2 * count)


def _open_matching_fit(variant: Variant, directory: Path, resume: bool) -> Fit:
    fit = open_fit(directory)
    requested = asdict(variant.settings)
    stored = asdict(fit.metadata.settings) | {"seed": fit.metadata.seed}
    ignored = {"cores", "threads"} | ({"seed"} if variant.settings.seed is None else set())
    if resume:
        ignored |= {"draws", "max_draws"}
    elif stored["max_draws"] > requested["max_draws"]:  # it was extended
        ignored.add("max_draws")
    changed = [key for key in requested if key not in ignored and requested[key] != stored[key]]
    spec_text = serialize_inputs(variant.spec, variant.records)["spec.yaml"]
    if load_migrated_spec(directory / "spec.yaml").to_yaml("data.csv") != spec_text:
        changed.append("spec.yaml")
    # Format 1 stored formula-like cells unescaped, so equal data may differ in their bytes.
    data_text = format_csv(variant.records.table)
    is_same_file = data_text.encode() == (directory / "data.csv").read_bytes()
    if not is_same_file and data_text != format_csv(fit.records.table):
        changed.append("data.csv")
    if changed:
        raise InputError(
            f"{directory} holds a fit that differs in {', '.join(changed)}. Rename that directory, "
            "or pass --overwrite to replace the earlier fits."
        )
    return fit
