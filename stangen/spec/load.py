"""A file or a mapping to a validated spec, with its variant and settings applied."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from stangen.errors import InputError, Location, SpecError
from stangen.spec import limits, patch, variants
from stangen.spec.document import Node, SourceText
from stangen.spec.schema import PriorFile, SpecContent
from stangen.spec.validate import (
    expand_for_merge,
    expand_shorthands,
    validate_document,
    validate_spec,
)
from stangen.spec.yaml_text import read_yaml, write_yaml

type SpecSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Spec:
    name: str  # with the patch names appended
    variant: tuple[str, ...]  # the patch taken from each axis
    content: SpecContent
    root: Node  # the same content, with the location of every value
    directory: Path  # the base of a relative data path
    renumbered: Mapping[int, SpecError]

    def get_node(self, *path: str | int) -> Node:
        return self.root.find_nearest(path)

    def to_yaml(self, data_file: str, aggregate_table: str | None = None) -> str:
        """Serialize this variant as a standalone spec that reads the UTF-8 file `data_file`."""
        content = self.root.to_python()
        if aggregate_table is not None:
            content["aggregate_data"].pop("file", None)
            content["aggregate_data"]["table"] = aggregate_table
        data = content.get("data", {}) | {"file": data_file}
        data.pop("encoding", None)
        return write_yaml({"name": self.name} | content | {"name": self.name, "data": data})


def load_spec(
    source: SpecSource,
    *,
    variant: Sequence[str] = (),
    overrides: Sequence[str] = (),
    target: str | None = None,
) -> Spec:
    """Read a spec. `variant` names patches, and `overrides` are `dotted.key=value` settings."""
    base_spec = _BaseSpec(source, overrides, target)
    return base_spec.build_variant(variants.select_patches(base_spec.axes, variant))


def load_variants(
    source: SpecSource, *, overrides: Sequence[str] = (), target: str | None = None
) -> list[Spec]:
    """Load every variant of a spec, the default first."""
    base_spec = _BaseSpec(source, overrides, target)
    return [base_spec.build_variant(variant) for variant in variants.list_variants(base_spec.axes)]


def _to_json_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


def read_source(source: SpecSource) -> SourceText:
    if isinstance(source, Mapping):
        try:
            text = json.dumps(source, indent=1, default=_to_json_value, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            message = f"A spec contains only mappings, lists, text and numbers: {error}"
            raise InputError(message) from None
        return SourceText("<spec>", text)
    name = os.fspath(source)
    try:
        with Path(name).open(encoding="utf-8-sig") as file:
            return SourceText(name, file.read(limits.MAX_SPEC_BYTES + 1))
    except OSError as error:
        raise InputError(f"Cannot read the spec {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        lines = error.object[: error.start].split(b"\n")
        location = Location(name, len(lines), len(lines[-1]) + 1)
        raise SpecError(location, "the spec is not UTF-8 text", "Save it as UTF-8.") from None


def _embed_prior_file(root: Node, path: Path) -> Node:
    """Replace `joint_prior.file` by its content, so that a stored spec needs no other file."""
    node = root.entries["joint_prior"]
    if not path.is_file():
        hint = "`stangen prior FIT -o FILE` writes one. The path is relative to the spec."
        raise node.entries["file"].make_error(f"there is no file {path}", hint)
    source = read_source(path)
    content = read_yaml(source)
    if "components" not in content.entries:
        hint = "Name the output of `stangen prior FIT -o FILE`."
        raise node.entries["file"].make_error(f"{path} is not a joint prior", hint)
    if len(source.text) + len(root.source.text) > 0.9 * limits.MAX_SPEC_BYTES:
        cause = (
            f"the spec and its joint prior are near the limit of {limits.MAX_SPEC_BYTES:,} bytes"
        )
        raise node.entries["file"].make_error(cause, "Borrow fewer quantities, with --parameters.")
    expanded = expand_shorthands(root.with_value({"joint_prior": content})).entries["joint_prior"]
    validate_document(expanded, PriorFile)
    options = {key: node.entries[key] for key in ("weight", "power") if key in node.entries}
    embedded = node.with_value(options | expanded.entries)
    return root.with_value(root.entries | {"joint_prior": embedded})


class _BaseSpec:
    """A spec and its axes, before any variant's patches are applied."""

    def __init__(self, source: SpecSource, overrides: Sequence[str], target: str | None) -> None:
        root = read_yaml(read_source(source))
        if not isinstance(root.value, dict):
            cause = "a spec must be a mapping, with keys such as `parameters` and `observations`"
            hint = "Check that this file is the spec. `stangen init` writes one to start from."
            raise root.make_error(cause, hint)
        path = Path("model") if isinstance(source, Mapping) else Path(source)
        self.directory = path.parent
        self.default_name = re.sub(r"\W+", "_", path.stem)
        settings = [overrides] if isinstance(overrides, str) else list(overrides)
        self.settings = [setting for setting in settings if not re.match(r"variants\b", setting)]
        root = reduce(patch.apply_override, [s for s in settings if s not in self.settings], root)
        if target is not None:
            self.settings.append(f"target={target}")
        entries = {key: node for key, node in root.entries.items() if key != "variants"}
        self.base = expand_for_merge(root.with_value(entries))
        self.axes = variants.read_axes(root.get_child("variants"), self.base)

    def build_variant(self, variant: tuple[str, ...]) -> Spec:
        root = change = self.base
        for patches, name in zip(self.axes.values(), variant, strict=True):
            root = patch.merge_patch(root, patches[name])
            change = patches[name].get_child("compartments") or change
        for setting in self.settings:
            root = patch.apply_override(root, setting)
            if setting.startswith("compartments") and change is self.base:
                change = Node(None, SourceText(patch.COMMAND_LINE, setting), 0, 0)
        root = expand_shorthands(patch.prune_unused_entries(self.base, root))
        content = validate_spec(root)
        if content.joint_prior and content.joint_prior.file is not None:
            root = _embed_prior_file(root, self.directory / content.joint_prior.file)
            content = validate_spec(root)
        name = "_".join([content.name or self.default_name, *variant])
        if not variants.is_file_name(name):
            cause = f"`{name}` cannot be a file name"
            raise root.find_nearest(("name",)).make_error(cause, variants.FILE_NAME_HINT)
        renumbered = dict(patch.find_renumbered_cmts(self.base, root, change))
        return Spec(name, variant, content, root, self.directory, renumbered)
