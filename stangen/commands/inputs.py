"""Loads the inputs of a command: its spec, data and sampler settings."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from stangen.dataset.reader import find_unused_headers, read_records
from stangen.dataset.records import Records
from stangen.errors import InputError
from stangen.fits.migration import load_migrated_spec
from stangen.fits.storage import Fit
from stangen.inference.settings import Settings
from stangen.model.lowering.passes import lower_spec
from stangen.model.model import Model
from stangen.runtime.interface import RuntimeChoice
from stangen.spec.load import SpecSource

log = logging.getLogger(__name__)

type PathLike = str | os.PathLike[str]
type DataSource = str | Path | pd.DataFrame | None


def load_model(
    source: SpecSource,
    variant: Sequence[str],
    overrides: Sequence[str],
    target: str | None,
    data: DataSource = None,
) -> Model:
    spec = load_migrated_spec(source, data, variant=variant, overrides=overrides, target=target)
    return lower_spec(spec)


def select_runtime[Source: (Model, Fit)](source: Source, runtime: RuntimeChoice) -> Source:
    """Return a model or a fit whose program runs on `runtime`."""
    if runtime not in (choices := get_args(RuntimeChoice.__value__)):
        raise InputError(f"runtime must be one of {', '.join(choices)}, not {runtime!r}.")
    return source if runtime == source.runtime_choice else replace(source, runtime_choice=runtime)


def load_records(
    model: Model, data: DataSource, *, need_dv: bool = True, fitted: Records | None = None
) -> Records:
    """Read the records, and log what was dropped or filled in."""
    records = read_records(model, data, need_dv=need_dv, fitted=fitted)
    for note in records.notes:
        log.warning("%s", note)
    if headers := find_unused_headers(model, records):
        log.info("Columns that the model does not read: %s.", ", ".join(headers))
    return records


def build_settings(arguments: Mapping[str, Any]) -> Settings:
    """Select the sampler settings from a command's `locals()`, which must have all of them."""
    return Settings(**{field.name: arguments[field.name] for field in fields(Settings)})
