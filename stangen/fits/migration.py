"""Migrates the spec of a format-1 fit in memory, so that it describes the model that was fitted."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stangen.dataset.binding import bind_spec_to_data
from stangen.dataset.migration import get_format_1_data_keys
from stangen.fits.metadata import read_run_header
from stangen.model.lowering.declarations import declare_names
from stangen.model.lowering.passes import lower_spec
from stangen.spec.load import Spec, SpecSource, load_spec, load_variants

log = logging.getLogger(__name__)


def load_migrated_spec(source: SpecSource, data: Any = None, **options: Any) -> Spec:
    """As `load_spec`, bound to `data` or its own, and migrated if it is a format-1 fit's."""
    return bind_spec_to_data(load_spec(source, **_add_migration_overrides(source, options)), data)


def load_migrated_variants(source: SpecSource, data: Any = None, **options: Any) -> list[Spec]:
    """As `load_variants`, bound to `data` or their own, and migrated from format 1."""
    specs = load_variants(source, **_add_migration_overrides(source, options))
    return [bind_spec_to_data(spec, data) for spec in specs]


def _add_migration_overrides(source: SpecSource, options: dict[str, Any]) -> dict[str, Any]:
    """The user's overrides come last, so that they have their current meaning."""
    if isinstance(source, Mapping) or (path := Path(source).resolve()).name != "spec.yaml":
        return options
    if (header := read_run_header(path.parent)) is None or header.format != 1:
        return options
    migration = _build_transit_overrides(load_spec(source))
    data_keys = get_format_1_data_keys(lower_spec(load_spec(source, overrides=migration)))
    migration += [f"data.{key}={json.dumps(value)}" for key, value in data_keys.items()]
    if migration:
        log.info("%s has format 1, and is read with: %s", source, "; ".join(migration))
    overrides = options.get("overrides", ())
    overrides = [overrides] if isinstance(overrides, str) else overrides
    return options | {"overrides": [*migration, *overrides]}


def _build_transit_overrides(spec: Spec) -> list[str]:
    """In format 1, `{count: n, mean_time: M}` was n transfers at rate (n + 1) / M."""
    overrides = []
    for name, compartment in spec.root.get_section("compartments").items():
        if not (transit := compartment.get_section("transit")):
            continue
        count = int(declare_names(spec).evaluate_number(transit["count"]))
        key, mean_time = f"compartments.{name}", f"({transit['mean_time'].value})"
        if count:
            scaled_time = json.dumps(f"{mean_time} * {count} / {count + 1}")
            overrides.append(f"{key}.transit={{count: {count - 1}, mean_time: {scaled_time}}}")
        else:
            # The zero term keeps the parameters of mean_time, which an override would prune.
            derivative = compartment.to_python().get("derivative") or 0
            padded_derivative = json.dumps(f"({derivative}) + 0 * {mean_time}")
            overrides += [f"{key}.transit=null", f"{key}.derivative={padded_derivative}"]
    return overrides
