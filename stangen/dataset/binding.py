"""Completes a spec with what only its data determine: category levels, and the meaning of `pi`."""

from pathlib import Path

import pandas as pd

from stangen.dataset.labels import format_level, format_levels
from stangen.dataset.reader import read_retained_rows
from stangen.dataset.view import DatasetView
from stangen.model.lowering.passes import lower_spec
from stangen.spec.categorical import list_categorical_keys, parse_code, read_levels, replace_root
from stangen.spec.document import Node
from stangen.spec.expression import extract_names
from stangen.spec.load import Spec
from stangen.spec.patch import merge_patch

MAX_LEVELS = 50
_NAME_SECTIONS = ("constants", "parameters", "compartments", "equations", "derived")
_PROSE_KEYS = ("name", "description", "unit", "file", "table")


def bind_spec_to_data(spec: Spec, data: str | Path | pd.DataFrame | None) -> Spec:
    """Return `spec` with `levels` for each categorical covariate, and any column `pi` declared."""
    covariates = spec.content.covariates
    keys = [key for key in list_categorical_keys(spec) if covariates[key].levels is None]
    pi_node = _find_undeclared_pi(spec)
    if not (keys or pi_node):
        return spec
    has_data = data is not None or spec.content.data.file is not None
    view = read_retained_rows(lower_spec(_keep_data_rules(spec)), data) if has_data else None
    for key in keys:
        levels = _find_data_levels(spec, key, view) if view else _find_named_levels(spec, key)
        node = spec.get_node("covariates", key)
        value = node.with_value([node.with_value(level) for level in levels])
        spec = _set_value(spec, ("covariates", key, "levels"), value)
    if pi_node and view and (column := view.find_column("pi")):
        if column.header != "pi":
            raise pi_node.make_error(
                f"`pi` could be the number, or the column {column.header}",
                f"Write `constants: {{pi: 3.141592653589793}}`, or else {column.header}.",
            )
        spec = _set_value(spec, ("data", "columns", "pi"), pi_node.with_value("pi"))
    return spec


def _set_value(spec: Spec, path: tuple[str, ...], value: Node) -> Spec:
    for key in reversed(path):
        value = value.with_value({key: value})
    return replace_root(spec, merge_patch(spec.root, value))


def _find_undeclared_pi(spec: Spec) -> Node | None:
    data = spec.content.data
    declared = [name for section in _NAME_SECTIONS for name in spec.root.get_section(section)]
    if "pi" in (*declared, *data.columns, *data.computed):
        return None
    for path, node in spec.root.walk_tree():
        is_expression = isinstance(node.value, str) and path[-1] not in _PROSE_KEYS
        if is_expression and "pi" in extract_names(str(node.value)):
            return node
    return None


def _keep_data_rules(spec: Spec) -> Spec:
    """Return a spec with no model, which selects the same rows of the data."""
    root, data = spec.root, spec.root.get_section("data")
    reader_keys = ("file", "columns", "ignore", "encoding", "missing", "unused")
    sections = {"data": {key: node for key, node in data.items() if key in reader_keys}}
    names = extract_names(spec.content.data.ignore or "")
    while True:
        for section in ("constants", "parameters", "equations"):
            sections[section] = {k: n for k, n in root.get_section(section).items() if k in names}
        nodes = [node for entries in list(sections.values())[1:] for node in entries.values()]
        if names >= (
            used := extract_names(" ".join(str(n.to_python()) for n in nodes).replace("'", " "))
        ):
            break
        names |= used
    sections["observations"] = {"rows": root.with_value({"log_likelihood": root.with_value("0")})}
    return replace_root(spec, root.with_value({k: root.with_value(v) for k, v in sections.items()}))


def _find_data_levels(spec: Spec, key: str, view: DatasetView) -> list[str]:
    reference, *_ = read_levels(spec, key)
    name, node = str(spec.content.covariates[key].column), spec.get_node("covariates", key)
    if name in spec.content.data.computed:
        cause = f"the levels of the computed column `{name}` are not in the file"
        raise node.make_key_error(cause, "List them, as in `levels: [2, 3]`.")
    view.require_columns([name])
    column = view.get_column(name)
    levels = list(map(format_level, sorted(set(column.levels[~column.missing]))))
    matches = [level for level in levels if reference in (level, parse_code(level))]
    if len(levels) > MAX_LEVELS or not matches:
        cause = f"{column.header} never holds the reference level {format_level(reference)}"
        cause = f"{column.header} has over {MAX_LEVELS} levels" if matches else cause
        raise node.entries["reference"].make_error(cause, f"It holds {format_levels(levels)}.")
    return [level for level in levels if level not in matches]


def _find_named_levels(spec: Spec, key: str) -> list[str]:
    """Without data, the levels are those that have a coefficient under their own name."""
    names = {**spec.content.parameters, **spec.content.priors}
    return [name.removeprefix(f"{key}_") for name in names if name.startswith(f"{key}_")]
