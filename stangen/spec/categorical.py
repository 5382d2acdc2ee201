"""Expands a categorical covariate into one effect, with its own coefficient, for each level."""

import math
import re
from dataclasses import replace

from stangen.spec.document import Node
from stangen.spec.load import Spec
from stangen.spec.validate import expand_shorthands, validate_spec


def parse_code(level: str) -> float | None:
    """Return a level's number, or None if it is a label."""
    try:
        return number if math.isfinite(number := float(level)) else None
    except ValueError:
        return None


def list_categorical_keys(spec: Spec) -> list[str]:
    return [key for key, item in spec.content.covariates.items() if item.form == "categorical"]


def read_levels(spec: Spec, key: str) -> list[float] | list[str]:
    """Return the reference level and then the others: as numbers if all are, else as labels."""
    covariate, node = spec.content.covariates[key], spec.get_node("covariates", key)
    if not (covariate.column or "").isidentifier() or covariate.reference is None:
        cause = f"the categorical effect `{key}` needs a `column` name and a `reference` level"
        hint = "Write `{column: SEX, form: categorical, reference: M, affects: CL}`."
        raise node.make_key_error(cause, hint)
    texts = [re.sub(r"^(['\"])(.*)\1$", r"\2", covariate.reference), *(covariate.levels or ())]
    codes = [code for code in map(parse_code, texts) if code is not None]
    return list(dict.fromkeys(codes)) if len(codes) == len(texts) else list(dict.fromkeys(texts))


def replace_root(spec: Spec, root: Node) -> Spec:
    root = expand_shorthands(root)
    return replace(spec, root=root, content=validate_spec(root))


def expand_categorical_covariates(spec: Spec) -> Spec:
    """A level's coefficient takes the entries of the covariate's key, unless it has its own."""
    for key, covariate in spec.content.covariates.items():
        if covariate.levels is not None and covariate.form != "categorical":
            node = spec.get_node("covariates", key, "levels")
            raise node.make_key_error("`levels` needs `form: categorical`", "Remove it.")
    if not (keys := list_categorical_keys(spec)):
        return spec
    sections = {
        name: spec.root.get_section(name) for name in ("covariates", "parameters", "priors")
    }
    for key in keys:
        effects = _build_level_effects(spec, key)
        node = spec.get_node("covariates", key)
        sections["covariates"] = _replace_entry(sections["covariates"], key, effects)
        for section in ("parameters", "priors"):
            entries = sections[section]
            shared = entries.get(key) or (node.with_value({}) if section == "parameters" else None)
            names = [name for name in effects if name not in {*entries, *spec.content.constants}]
            if section == "priors":
                fixed = [
                    k for k, entry in sections["parameters"].items() if entry.get_child("value")
                ]
                names = [name for name in names if name not in fixed]
            sections[section] = _replace_entry(entries, key, {n: shared for n in names if shared})
    changed = {name: spec.get_node(name).with_value(entries) for name, entries in sections.items()}
    return replace_root(spec, spec.root.with_value(spec.root.entries | changed))


def _replace_entry(entries: dict[str, Node], key: str, new: dict[str, Node]) -> dict[str, Node]:
    """Put `new` at the position of `key`, or else at the end."""
    parts = [new if name == key else {name: node} for name, node in entries.items()]
    return {name: node for part in (*parts, new) for name, node in part.items()}


def _build_level_effects(spec: Spec, key: str) -> dict[str, Node]:
    covariate, node = spec.content.covariates[key], spec.get_node("covariates", key)
    _, *levels = read_levels(spec, key)
    if not levels:
        cause = f"the categorical effect `{key}` has no level other than its reference"
        raise node.make_key_error(cause, "Name data that hold one, or list them: `levels: [F]`.")
    scales = {getattr(spec.content.parameters.get(name), "scale", "") for name in covariate.affects}
    form = node.entries["form"].with_value("shift" if scales == {"logit"} else "exponential")
    effects: dict[str, Node] = {}
    for level in levels:
        text = level if isinstance(level, str) else f"{level:.15g}"
        suffix = re.sub(r"^-|-$", "_minus_", text.replace("+", "_plus_"))
        name = f"{key}_{re.sub(r'[^A-Za-z0-9]+', '_', suffix).strip('_')}"
        if name in (*effects, *spec.content.covariates, f"{key}_") or {'"', "'"} <= set(text):
            cause = f"the level {text} of {covariate.column} gives no coefficient name of its own"
            raise node.make_key_error(cause, "Recode it with the letters A-Z and digits.")
        quote = "" if isinstance(level, float) else "'" if '"' in text else '"'
        test = node.entries["column"].with_value(f"{covariate.column} == {quote}{text}{quote}")
        entries = {"column": test, "form": form, "affects": node.entries["affects"]}
        effects[name] = node.with_value(entries)
    return effects
