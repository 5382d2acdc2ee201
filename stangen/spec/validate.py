"""Shorthand expansion, and schema validation with located errors."""

from collections.abc import Callable, Iterator
from typing import Any, get_args

from pydantic import ValidationError

from stangen.errors import SpecError
from stangen.spec.document import KeyPath, Node, format_key_path, suggest_name
from stangen.spec.schema import Section, SpecContent

_KEY_SYNONYMS = {
    "alag": "lag",
    "tlag": "lag",
    "f": "bioavailability",
    "fix": "value",
    "fixed": "value",
    "min": "lower",
    "max": "upper",
    "initial": "init",
    "init": "initial",
    "ode": "derivative",
    "rtol": "rel_tol",
    "atol": "abs_tol",
}
_EXPECTED_TYPES = {
    "dict_type": ("a mapping", "Write `key: value` entries, with a space after each colon."),
    "string_type": ("one value", "Write a number, name or expression; quote one that holds `: `."),
    "list_type": ("a name or a list of names", "Write `CL` or `[CL, Q]`."),
    "int_parsing": ("an integer", "Write one such as 2."),
    "float_parsing": ("a number", "Write one such as 1e-6."),
    "bool_parsing": ("true or false", "Write `true` or `false`."),
}
_EXPECTED_TYPES["model_type"] = _EXPECTED_TYPES["dict_type"]


def _map_nodes(node: Node, path: str, transform: Callable[[Node], Node]) -> Node:
    """Apply `transform` to the nodes at a dotted `path`, in which * matches any key."""
    if not path:
        return transform(node)
    if not isinstance(node.value, dict):
        return node
    first, _, rest = path.partition(".")
    keys = [key for key in node.value if first in (key, "*")]
    changed = {key: _map_nodes(node.value[key], rest, transform) for key in keys}
    return node.with_value(node.value | changed)


def _make_key_wrapper(key: str) -> Callable[[Node], Node]:
    return lambda node: node.with_value({key: node}) if isinstance(node.value, str) else node


def _wrap_in_list(node: Node) -> Node:
    return node if isinstance(node.value, list | None) else node.with_value([node])


def _expand_effect_list(node: Node) -> Node:
    if isinstance(node.value, dict | None):
        return node
    entries = {}
    for item in node.value if isinstance(node.value, list) else [node]:
        if not isinstance(item.value, str):
            hint = "For options, write a mapping: `CL: {block: Omega}`."
            raise item.make_error("a list of random effects holds only names", hint)
        if item.value in entries:
            raise item.make_error(f"`{item.value}` is listed twice", "Remove one.")
        entries[item.value] = item.with_value({})
    return node.with_value(entries)


def expand_for_merge(root: Node) -> Node:
    """Expand the shorthands whose nested keys a patch can set."""
    root = _map_nodes(root, "data", _make_key_wrapper("file"))
    root = _map_nodes(root, "aggregate_data", _make_key_wrapper("file"))
    root = _map_nodes(root, "joint_prior", _make_key_wrapper("file"))
    root = _map_nodes(root, "solver", _make_key_wrapper("method"))
    return _map_nodes(root, "random_effects", _expand_effect_list)


def expand_shorthands(root: Node) -> Node:
    """Expand every shorthand."""
    root = expand_for_merge(root)
    root = root.with_value({key: n for key, n in root.entries.items() if n.value is not None})
    for path in ("compartments.*", "parameters.*", "random_effects.*", "joint_prior.parameters.*"):
        root = _map_nodes(root, path, lambda n: n.with_value({}) if n.value is None else n)
    for path in ("covariates.*.affects", "random_effects.*.affects", "observations.*.censored"):
        root = _map_nodes(root, path, _wrap_in_list)
    for path in ("data.missing", "data.unused"):
        root = _map_nodes(root, path, _wrap_in_list)
    return _map_nodes(root, "parameters.*", _make_key_wrapper("value"))


def validate_spec(root: Node) -> SpecContent:
    return validate_document(root, SpecContent)


def validate_document[Content: Section](root: Node, schema: type[Content]) -> Content:
    try:
        content = schema.model_validate(root.to_python())
    except ValidationError as error:
        # A misspelt key also makes a required one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise _make_located_error(root, dict(first), schema) from None
    for path, node in root.walk_tree():
        if node.value is None and not node.source.text.startswith(("n", "N", "~"), node.start):
            raise _make_no_value_error(node, path)
    return content


def validate_patch_keys(root: Node) -> None:
    """Reject unknown keys only, as a patch need not be a complete spec."""
    try:
        SpecContent.model_validate(expand_shorthands(root).to_python())
    except ValidationError as error:
        for problem in error.errors():
            if problem["type"] == "extra_forbidden":
                raise _make_located_error(expand_shorthands(root), dict(problem)) from None


def _iter_section_types(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_section_types(argument)


def _list_sibling_keys(path: KeyPath, section: type[Section]) -> list[str]:
    steps = iter(path[:-1])
    for key in steps:
        annotation = section.model_fields[str(key)].annotation
        section = next(_iter_section_types(annotation))
        while getattr(annotation, "__origin__", None) in (dict, list):
            annotation = get_args(annotation)[-1]
            next(steps)
    return list(section.model_fields)


def _make_no_value_error(node: Node, path: KeyPath) -> SpecError:
    hint = "Give it one, or remove the key."
    return node.make_key_error(f"`{format_key_path(path)}` has no value", hint)


def _make_located_error(
    root: Node, problem: dict[str, Any], schema: type[Section] = SpecContent
) -> SpecError:
    path, kind = problem["loc"], problem["type"]
    node, key = root.find_nearest(path), str(path[-1])
    if kind == "extra_forbidden":
        keys = _list_sibling_keys(path, schema)
        synonym = _KEY_SYNONYMS.get(key.lower(), key)
        hint = suggest_name(synonym if synonym in keys else key, keys)
        if key == "prior":
            hint = "Priors go under the top-level key `priors`."
        suffix = f" in `{format_key_path(path[:-1])}`" if path[:-1] else ""
        return node.make_key_error(f"unknown key `{key}`{suffix}", hint)
    if kind in ("missing", "too_short"):
        hint = f"Add `{key}`."
        if key == "observations":
            hint = "Add `observations: {conc: {prediction: central / V, error: additive(SD)}}`."
        return node.make_key_error(f"`{format_key_path(path)}` is missing", hint)
    if node.value is None:
        return _make_no_value_error(node, path)
    if kind == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        hint = suggest_name(str(node.to_python()), choices)
        return node.make_error(f"`{format_key_path(path)}` cannot be `{node.to_python()}`", hint)
    if kind in _EXPECTED_TYPES:
        expected, hint = _EXPECTED_TYPES[kind]
        return node.make_error(f"`{format_key_path(path)}` must be {expected}", hint)
    return node.make_error(f"`{format_key_path(path)}` is not valid", f"{problem['msg']}.")
