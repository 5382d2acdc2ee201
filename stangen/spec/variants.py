"""The axes of named patches, and the choice of one patch from each."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from stangen.errors import SpecError
from stangen.spec import limits
from stangen.spec.document import KeyPath, Node, SourceText, format_key_path, suggest_name
from stangen.spec.validate import expand_for_merge, validate_patch_keys

type Axes = dict[str, dict[str, Node]]

_SYNTAX_HINT = "Write `variants: {axis: {first: {}, second: {parameterization: centered}}}`."


def is_file_name(name: str) -> bool:
    is_safe = bool(re.fullmatch(r"\w[\w.-]*", name))
    return is_safe and len(name.encode()) <= limits.MAX_FILE_NAME_BYTES


FILE_NAME_HINT = (
    f"Use up to {limits.MAX_FILE_NAME_BYTES} letters, digits, `_`, `-` and `.`, "
    "starting with a letter or digit."
)


def read_axes(variants: Node | None, base: Node) -> Axes:
    if variants is None or variants.value is None:
        return {}
    if not isinstance(variants.value, dict):
        raise variants.make_error("`variants` must be a mapping of axes", _SYNTAX_HINT)
    axes: Axes = {}
    patch_names: set[str] = set()
    for axis, patches in variants.value.items():
        if not patches.entries:
            raise patches.make_key_error(f"the axis `{axis}` has no named patches", _SYNTAX_HINT)
        for name, patch in patches.entries.items():
            if name.casefold() in patch_names:
                hint = "Make patch names unique across axes."
                raise patch.make_key_error(f"two patches are named `{name}`", hint)
            patch_names.add(name.casefold())
            axes.setdefault(axis, {})[name] = _validate_patch(name, patch, base)
    if (count := math.prod(map(len, axes.values()))) > limits.MAX_VARIANTS:
        cause = f"the axes make {count:,} variants, and the limit is {limits.MAX_VARIANTS:,}"
        raise variants.make_key_error(cause, "Split the study into several specs.")
    _validate_disjoint_axes(axes)
    _validate_removals(axes, base)
    return axes


def _validate_patch(name: str, patch: Node, base: Node) -> Node:
    if not is_file_name(name):
        raise patch.make_key_error(f"`{name}` cannot be part of a file name", FILE_NAME_HINT)
    if not isinstance(patch.value, dict | None):
        raise patch.make_error(f"the patch `{name}` must be a mapping of spec keys", _SYNTAX_HINT)
    for key in ("name", "variants"):
        if key in patch.entries:
            raise patch.entries[key].make_key_error(f"a patch cannot set `{key}`", "Remove it.")
    expanded = expand_for_merge(patch.with_value(patch.entries))
    effects = patch.get_child("random_effects")
    if effects and isinstance(effects.value, list | str):
        old, new = base.get_section("random_effects"), expanded.get_section("random_effects")
        omitted = [effect for effect in old if effect not in new]
        if omitted and (not new or set(new) & set(old)):
            raise effects.make_key_error(
                f"a list in a patch adds random effects, so this would keep `{omitted[0]}`",
                f"To remove it, write `random_effects: {{{omitted[0]}: null}}`; "
                "to keep it, list only the new effects.",
            )
    validate_patch_keys(expanded)
    return expanded


def _iter_settings(patch: Node) -> Iterator[tuple[KeyPath, Node]]:
    return ((path, node) for path, node in patch.walk_tree() if path)


def _validate_disjoint_axes(axes: Axes) -> None:
    axis_by_path: dict[KeyPath, tuple[str, bool]] = {}
    for axis, patches in axes.items():
        for patch in patches.values():
            for path, node in _iter_settings(patch):
                replaces = not isinstance(node.value, dict)
                other, other_replaces = axis_by_path.get(path, (axis, False))
                if other != axis and (replaces or other_replaces):
                    cause = f"the axes `{other}` and `{axis}` both set `{format_key_path(path)}`"
                    hint = "Set it on one axis only, or join the two axes."
                    raise node.make_key_error(cause, hint)
                axis_by_path[path] = (other, replaces or other_replaces)


def _validate_removals(axes: Axes, base: Node) -> None:
    """A misspelt removal would otherwise fit the unchanged model under another name."""
    settings = [
        item for axis in axes.values() for patch in axis.values() for item in _iter_settings(patch)
    ]
    known = {path for path, _ in base.walk_tree()}
    known |= {path for path, node in settings if node.value is not None}
    for path, node in settings:
        is_name = len(path) == 2 and path[0] not in (
            "priors",
            "data",
            "solver",
            "joint_prior",
            "aggregate_data",
        )
        if is_name and path not in known:
            section, name = map(str, path)
            hint = suggest_name(name, base.get_section(section), "To add it, write `{}`.")
            raise node.make_key_error(f"there is no `{format_key_path(path)}` to remove", hint)


def select_patches(axes: Axes, requested: Sequence[str]) -> tuple[str, ...]:
    """Return one patch name per axis: the one in `requested`, or else the axis's first."""
    text = requested if isinstance(requested, str) else ",".join(requested)
    source = SourceText("--variant", text)
    axis_of = {name: axis for axis, patches in axes.items() for name in patches}
    selected: dict[str, str] = {}
    for match in re.finditer(r"[^,\s]+", source.text):
        name, location = match[0], source.get_location(match.start())
        if name not in axis_of:
            hint = suggest_name(name, axis_of) if axes else "This spec has no `variants`."
            raise SpecError(location, f"no patch is named `{name}`", hint)
        if (other := selected.setdefault(axis_of[name], name)) != name:
            cause = f"`{other}` and `{name}` are both on the axis `{axis_of[name]}`"
            raise SpecError(location, cause, "Choose one patch from each axis.")
    return tuple(selected.get(axis, next(iter(patches))) for axis, patches in axes.items())


def list_variants(axes: Axes) -> list[tuple[str, ...]]:
    variants: dict[str, tuple[str, ...]] = {}
    for variant in itertools.product(*axes.values()):
        if variants.setdefault("_".join(variant).casefold(), variant) != variant:
            cause = f"two variants would both be named `{'_'.join(variant)}`"
            raise next(iter(axes.values()))[variant[0]].make_key_error(cause, "Rename a patch.")
    return list(variants.values())
