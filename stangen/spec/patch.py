"""Changes to a spec: JSON merge patches, --set, and pruning of entries left unused."""

from collections.abc import Iterator
from dataclasses import replace

from stangen.errors import SpecError
from stangen.spec.document import Node, SourceText, suggest_name
from stangen.spec.expression import extract_names
from stangen.spec.validate import expand_for_merge
from stangen.spec.yaml_text import read_yaml

COMMAND_LINE = "--set"
_DOSE_KEYS = {"lag", "bioavailability", "duration", "rate", "transit"}


def merge_patch(target: Node | None, patch: Node) -> Node:
    """Apply a JSON merge patch (RFC 7386)."""
    if not isinstance(patch.value, dict):
        return patch
    entries = dict(target.entries) if target else {}
    for key, change in patch.value.items():
        if change.value is None:
            entries.pop(key, None)
        else:
            entries[key] = merge_patch(entries.get(key), change)
    return (target if target and isinstance(target.value, dict) else patch).with_value(entries)


def apply_override(root: Node, setting: str) -> Node:
    """Apply `dotted.key=value`. The value replaces what is there, and null removes it."""
    source = SourceText(COMMAND_LINE, setting)
    keys, _, text = setting.partition("=")
    path = [key.strip() for key in keys.split(".")]
    if not text.strip() or not all(path):
        hint = "Write `--set dotted.key=value`, or `--set dotted.key=null` to remove the key."
        raise SpecError(source.get_location(0), "a setting needs a key and a value", hint)
    value = read_yaml(source, start=len(keys) + 1)
    if path == ["data"] and isinstance(value.value, str):
        return expand_for_merge(_replace_at_path(root, ["data", "file"], value, 0))
    return expand_for_merge(_replace_at_path(root, path, value, 0))


def _replace_at_path(parent: Node, path: list[str], value: Node, start: int) -> Node:
    key, *rest = path
    entries = dict(parent.entries)
    key_node = Node({}, value.source, start, start)
    if isinstance(parent.value, list) or len(path) > 8:
        raise key_node.make_error(f"`{key}` cannot be set individually", "Set its parent value.")
    if value.value is None and key not in entries:
        hint = suggest_name(key, entries, "Check the key.")
        raise key_node.make_error(f"there is no `{key}` to remove", hint)
    if rest:
        child = entries.get(key, key_node)
        entries[key] = _replace_at_path(child, rest, value, start + len(key) + 1)
    elif value.value is None:
        del entries[key]
    else:
        entries[key] = replace(value, key_start=start)
    return parent.with_value(entries)


def _find_used_names(root: Node) -> set[str]:
    """Return the names that the spec references, explicitly or through a random effect."""
    names = set(root.get_section("covariates"))
    for key, node in root.get_section("covariates").items():
        if (form := node.get_child("form")) and form.value == "categorical":
            entries = {**root.get_section("parameters"), **root.get_section("priors")}
            names |= {name for name in entries if name.startswith(f"{key}_")}
    effects = root.get_section("random_effects")
    names |= {name for name, node in effects.items() if "affects" not in node.entries}
    names |= {f"omega_{name}" for name in effects}
    blocks = {name: b.to_python() for name in effects if (b := effects[name].get_child("block"))}
    names |= {f"cor_{a}_{b}" for a in blocks for b in blocks if blocks[a] == blocks[b]}
    for path, node in root.walk_tree():
        is_prose = (
            len(path) < 1
            or path[0] == "name"
            or path[-1] in ("description", "unit", "file", "table")
        )
        if isinstance(node.value, str) and not is_prose:
            names |= extract_names(node.value)
    return names


def _find_fixed_parameters(root: Node) -> set[str]:
    entries = root.get_section("parameters").items()
    return {name for name, n in entries if isinstance(n.value, str) or "value" in n.entries}


def prune_unused_entries(before: Node, after: Node) -> Node:
    """Remove the parameters and priors that are used in `before` but not in `after`."""
    old_priors, used = before.get_section("priors"), _find_used_names(before)
    removed = set(before.get_section("parameters")) - set(after.get_section("parameters"))
    removed -= {f"omega_{name}" for name in after.get_section("random_effects")}  # still estimated
    removed |= _find_fixed_parameters(after) - _find_fixed_parameters(before)
    new_priors = after.get_section("priors")
    obsolete = {name for name in removed if new_priors.get(name) is old_priors.get(name)}
    after = _remove_entries(after, "priors", obsolete)
    while unused := (used - _find_used_names(after)):
        after = _remove_entries(_remove_entries(after, "parameters", unused), "priors", unused)
        used -= unused
    return after


def _remove_entries(root: Node, section: str, names: set[str]) -> Node:
    if not (entries := root.get_section(section)):
        return root
    remaining = {name: node for name, node in entries.items() if name not in names}
    return root.with_value(root.entries | {section: root.entries[section].with_value(remaining)})


def _get_cmt_numbers(root: Node) -> dict[str, str]:
    return {
        name: str(node.entries["cmt"].to_python() if "cmt" in node.entries else position)
        for position, (name, node) in enumerate(root.get_section("compartments").items(), 1)
    }


def find_renumbered_cmts(
    before: Node, after: Node, change: Node
) -> Iterator[tuple[int, SpecError]]:
    """Yield each CMT number that `change` reassigns, with the error to raise for a dose to it.

    The error is raised immediately if the spec itself shows that the compartment is dosed.
    """
    old, new = _get_cmt_numbers(before), _get_cmt_numbers(after)
    name_by_cmt = {number: name for name, number in new.items()}
    entries, new_entries = before.get_section("compartments"), after.get_section("compartments")
    sources = [n.to_python() for entry in entries.values() if (n := entry.get_child("doses_from"))]
    explicit = {name for name, node in new_entries.items() if node.get_child("cmt")}
    for position, (name, number) in enumerate(old.items()):
        new_name = name_by_cmt.get(number)
        is_deliberate = new_name in explicit or (name in explicit and new[name] != number)
        if new_name == name or is_deliberate or not (name in new or new_name in old):
            continue
        moved = name if name in new else str(new_name)
        cause = f"this change renumbers `{moved}` from CMT {old[moved]} to CMT {new[moved]}"
        hint = f"State its number in the data, as in `{moved}: {{cmt: {old[moved]}}}`."
        error = change.make_key_error(cause, hint)
        if position == 0 or name in sources or _DOSE_KEYS & set(entries[name].entries):
            raise error
        if number.isdecimal():
            yield int(number), error
