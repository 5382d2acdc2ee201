"""YAML 1.2 text to a located document, and back."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.tag import Tag

from stangen.errors import SpecError
from stangen.spec import limits
from stangen.spec.document import Node, SourceText

_NULLS = ("", "~", "null", "Null", "NULL")
_QUOTE_HINT = "Put the whole value in single quotes."
_SYNTAX_HINTS = {
    "'\\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the ``` lines, which are not part of the spec.",
    "could not find expected ':'": "Write `key: value`, with a space after the colon.",
    "mapping values are not allowed": (
        "Line up the keys of one mapping, put a plain space after each key's colon, "
        "and quote text that holds `: `."
    ),
    "expected ',' or": "Close each { and [, and quote an expression with brackets inside them.",
    "escape": "Put a path with backslashes in single quotes, or use forward slashes.",
}


def read_yaml(source: SourceText, start: int = 0) -> Node:
    """Parse `source` from the character index `start`."""
    if len(source.text.encode(errors="replace")) > limits.MAX_SPEC_BYTES:
        cause = f"the spec is larger than {limits.MAX_SPEC_BYTES:,} bytes"
        hint = "Check that this file is the spec, and not the data."
        raise SpecError(replace(source.get_location(0), source_line=""), cause, hint)
    try:
        return _Reader(source, start).read_document()
    except MarkedYAMLError as error:
        problem = str(error.problem)
        # An unclosed bracket or quote is detected on a later line, so report its opening.
        is_unclosed = re.search("expected '[:,]'|end of stream", problem)
        position = (is_unclosed and error.context_mark) or error.problem_mark
        hint = next(
            (hint for symptom, hint in _SYNTAX_HINTS.items() if symptom in problem),
            "Check the indentation, and quote a value that starts with a quote or a symbol.",
        )
        cause = f"bad YAML: {problem}"
        raise SpecError(source.get_location(start + position.index), cause, hint) from None
    except ReaderError as error:
        location = replace(source.get_location(start + error.position), source_line="")
        hint = "Remove it, and save the spec as UTF-8 text."
        raise SpecError(location, "the spec contains a control character", hint) from None
    except (AssertionError, ValueError, OverflowError) as error:  # %YAML 1.3, or "\UFFFFFFFF"
        hint = "Write YAML 1.2."
        raise SpecError(source.get_location(start), f"bad YAML: {error}", hint) from None


class _Reader:
    """Builds nodes from parser events, so that no tag or alias can run or expand unchecked."""

    def __init__(self, source: SourceText, start: int) -> None:
        self.source = source
        self.start = start
        self.events: Iterator[Any] = YAML(typ="safe", pure=True).parse(source.text[start:])
        self.lookahead = next(self.events)
        self.anchors: dict[str, Node] = {}
        self.alias_count = 0
        self.value_count = 0

    def consume_event(self) -> Any:
        event, self.lookahead = self.lookahead, next(self.events, None)
        return event

    def make_node(self, event: Any) -> Node:
        index = self.start + event.start_mark.index
        return Node(None, self.source, index, index)

    def read_document(self) -> Node:
        root = self.make_node(self.consume_event())
        if isinstance(self.consume_event(), events.DocumentStartEvent):
            root = self.read_node(depth=0, in_flow=False)
            self.consume_event()
            if isinstance(self.lookahead, events.DocumentStartEvent):
                cause, hint = "a second YAML document starts here", "Keep one spec in each file."
                raise self.make_node(self.lookahead).make_error(cause, hint)
        return root

    def read_node(self, depth: int, in_flow: bool) -> Node:
        event = self.consume_event()
        node = self.make_node(event)
        if isinstance(event, events.AliasEvent):
            return self.resolve_alias(node, event.anchor, depth)
        if isinstance(event, events.CollectionEndEvent):
            raise node.make_error("YAML splits a value here at its commas and colons", _QUOTE_HINT)
        if event.tag is not None:
            hint = "To negate, write `not BLQ`."
            raise node.make_error("`!` starts a YAML tag, and a spec takes none", hint)
        self.check_limits(node, 1, depth)
        if isinstance(event, events.MappingStartEvent):
            node = node.with_value(self.read_mapping(depth + 1, bool(event.flow_style)))
        elif isinstance(event, events.SequenceStartEvent):
            items = []
            while not isinstance(self.lookahead, events.SequenceEndEvent):
                items.append(self.read_node(depth + 1, bool(event.flow_style)))
            self.consume_event()
            node = node.with_value(items)
        elif event.style or event.value not in _NULLS:
            node = node.with_value(event.value)
            if in_flow and not event.style:
                node = self.rejoin_call(node, event.value)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def check_limits(self, node: Node, value_count: int, depth: int) -> None:
        self.value_count += value_count
        if depth > limits.MAX_NESTING:
            hint = "Flatten it."
            raise node.make_error(f"the spec nests deeper than {limits.MAX_NESTING} levels", hint)
        if self.value_count > limits.MAX_VALUES or self.alias_count > limits.MAX_ALIASES:
            raise node.make_error(
                f"the spec has over {limits.MAX_ALIASES:,} aliases or {limits.MAX_VALUES:,} values",
                "Use fewer aliases, and none that repeat other aliases.",
            )

    def resolve_alias(self, node: Node, anchor: str, depth: int) -> Node:
        if anchor not in self.anchors:
            hint = f"Mark an earlier value with &{anchor}, or remove the `*`."
            raise node.make_error(f"the alias *{anchor} has no complete anchor before it", hint)
        self.alias_count += 1
        depths = [len(path) for path, _ in self.anchors[anchor].walk_tree()]
        self.check_limits(node, len(depths), depth + max(depths))
        return self.anchors[anchor]

    def rejoin_call(self, node: Node, text: str) -> Node:
        """Undo the split of `{error: combined(a, b)}` at its comma."""
        while text.count("(") > text.count(")"):
            if isinstance(self.lookahead, events.CollectionEndEvent):
                break
            if not isinstance(self.lookahead, events.ScalarEvent):
                cause = "YAML splits this value at its commas and brackets"
                raise node.make_error(cause, _QUOTE_HINT)
            if fragment := self.consume_event().value:
                text += f", {fragment}"
        if text != node.value:
            self.skip_empty_scalar()
        return node.with_value(text)

    def skip_empty_scalar(self) -> bool:
        event = self.lookahead
        if isinstance(event, events.ScalarEvent) and not (event.value or event.style):
            self.consume_event()
            return True
        return False

    def read_mapping(self, depth: int, in_flow: bool) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        while not isinstance(self.lookahead, events.MappingEndEvent):
            event = self.consume_event()
            key_node = self.make_node(event)
            if not isinstance(event, events.ScalarEvent) or event.tag is not None:
                raise key_node.make_error("a key must be a plain name", "Write `name: value`.")
            key = event.value
            if in_flow and not event.style and ":" in key and self.skip_empty_scalar():  # {lower:0}
                key, _, text = key.partition(":")
                value = replace(key_node, value=None if text in _NULLS else text)
                value = self.rejoin_call(value, text) if value.value else value
                value = replace(value, start=key_node.start + len(key) + 1)
            else:
                value = self.read_node(depth, in_flow)
            if key in entries:
                hint = f"Keep this or the one on line {entries[key].key_location.line}."
                raise key_node.make_error(f"`{key}` is given twice", hint)
            if key == "<<" and isinstance(value.value, dict):
                inherited |= value.value
            else:
                entries[key] = replace(value, key_start=key_node.start)
        self.consume_event()
        return inherited | entries


def write_yaml(data: Any) -> str:
    """Serialize mappings, lists and strings, with short innermost collections in flow style."""
    yaml = YAML(typ="safe", pure=True)
    yaml.width = 4096
    stream = io.StringIO()
    start = [events.StreamStartEvent(), events.DocumentStartEvent(explicit=False)]
    end = [events.DocumentEndEvent(explicit=False), events.StreamEndEvent()]
    yaml.emit([*start, *_emit_events(data, depth=0), *end], stream)
    return stream.getvalue()


def _emit_events(data: Any, depth: int) -> Iterator[Any]:
    flow = depth > 1 and len(str(data)) < 100 and not re.search(r"'[^']*\([^']*,", str(data))
    if isinstance(data, list):
        flow = flow or all(re.fullmatch(r"[-+.\de]+", str(item)) for item in data)
    if isinstance(data, dict):
        yield events.MappingStartEvent(None, None, True, flow_style=flow or not data)
        for item in data.items():
            for part in item:
                yield from _emit_events(part, depth + 1)
        yield events.MappingEndEvent()
    elif isinstance(data, list):
        yield events.SequenceStartEvent(None, None, True, flow_style=flow or not data)
        for part in data:
            yield from _emit_events(part, depth + 1)
        yield events.SequenceEndEvent()
    else:
        text = "null" if data is None else str(data)
        style = '"' if data in _NULLS or not text.isprintable() else None
        # The emitter reads the tag of an empty scalar, although it is implicit and not written.
        tag = None if text else Tag(suffix="tag:yaml.org,2002:str")
        yield events.ScalarEvent(None, tag, (True, True, True), text, style=style)
