"""A YAML document as a tree of strings, each with its source location."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from stangen.errors import Location, SpecError

type KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class SourceText:
    name: str
    text: str

    def get_location(self, index: int) -> Location:
        start = self.text.rfind("\n", 0, index) + 1
        line = self.text[start:].partition("\n")[0]
        return Location(self.name, self.text.count("\n", 0, index) + 1, index - start + 1, line)


@dataclass(frozen=True)
class Node:
    """Scalars stay text until the schema types them, so a name such as 001 or NO survives."""

    value: "dict[str, Node] | list[Node] | str | None"
    source: SourceText
    start: int
    key_start: int

    @property
    def entries(self) -> "dict[str, Node]":
        return self.value if isinstance(self.value, dict) else {}

    @property
    def key_location(self) -> Location:
        return self.source.get_location(self.key_start)

    def get_location(self, offset: int = 0) -> Location:
        """Locate the character at `offset` of a scalar, skipping quotes and line folds."""
        text, index = self.source.text, self.start
        if not isinstance(self.value, str):
            return self.key_location
        for character in "".join(self.value[: offset + 1].split()):
            index = text.find(character, index) + 1 or index
        is_past_end = offset >= len(self.value)
        return self.source.get_location(index if is_past_end else max(index - 1, self.start))

    def with_value(self, value: "dict[str, Node] | list[Node] | str | None") -> "Node":
        return replace(self, value=value)

    def get_section(self, key: str) -> "dict[str, Node]":
        return self.entries[key].entries if key in self.entries else {}

    def get_child(self, key: str | int) -> "Node | None":
        if isinstance(self.value, list) and isinstance(key, int):
            return self.value[key]
        return self.entries.get(str(key))

    def find_nearest(self, path: KeyPath) -> "Node":
        """Return the node at `path`, or its deepest existing ancestor."""
        child = self.get_child(path[0]) if path else None
        return child.find_nearest(path[1:]) if child else self

    def walk_tree(self, path: KeyPath = ()) -> "Iterator[tuple[KeyPath, Node]]":
        yield path, self
        children = enumerate(self.value) if isinstance(self.value, list) else self.entries.items()
        for key, child in children:
            yield from child.walk_tree((*path, key))

    def to_python(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.to_python() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.to_python() for child in self.value]
        return self.value

    def make_error(self, cause: str, hint: str, offset: int = 0) -> SpecError:
        return SpecError(self.get_location(offset), cause, hint)

    def make_key_error(self, cause: str, hint: str) -> SpecError:
        return SpecError(self.key_location, cause, hint)


def format_key_path(path: KeyPath) -> str:
    return ".".join(key for key in path if isinstance(key, str))


def suggest_name(name: str, choices: Iterable[str], default_hint: str = "") -> str:
    """Return a hint: the closest match to `name`, else `default_hint`, else the `choices`."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if matches := difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.7):
        return f"Did you mean `{by_lowercase[matches[0]]}`?"
    if default_hint or not by_lowercase:
        return default_hint or "Remove it."
    names = list(by_lowercase.values())
    return f"Use one of: {', '.join(names[:20])}{', ...' if names[20:] else '.'}"
