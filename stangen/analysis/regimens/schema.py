"""The keys of a regimens file, and its reader."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated

from pydantic import Field

from stangen.spec.document import Node
from stangen.spec.load import SpecSource, read_source
from stangen.spec.schema import Section
from stangen.spec.validate import validate_document
from stangen.spec.yaml_text import read_yaml

MAX_SUBJECTS = 1_000_000

type Finite = Annotated[float, Field(allow_inf_nan=False)]
type Percentile = Annotated[float, Field(ge=0, le=100)]


class PopulationSection(Section):
    size: Annotated[int, Field(ge=1, le=MAX_SUBJECTS)] | None = None
    source: str = Field(default="fit", alias="from")
    where: str | None = None
    set: dict[str, str] = {}


class PeriodSection(Section):
    amount: str
    interval: str
    doses: str
    compartment: str | None = None
    duration: str | None = None
    rate: str | None = None
    candidates: dict[str, Annotated[list[Finite], Field(min_length=1)]] = {}
    set: dict[str, str] = {}


class ReferenceSection(Section):
    metric: str
    range: Annotated[list[Finite], Field(min_length=2, max_length=2)] | None = None
    population: PopulationSection = PopulationSection()
    regimen: list[PeriodSection] = []
    percentiles: Annotated[list[Percentile], Field(min_length=2, max_length=2)] = [5, 95]


class RegimensContent(Section):
    population: PopulationSection = PopulationSection()
    regimens: Annotated[dict[str, list[PeriodSection]], Field(min_length=1)]
    groups: dict[str, list[str]] = {}
    targets: list[str] = []
    metrics: list[str] = []
    reference: ReferenceSection | None = None
    attainment: Annotated[float, Field(gt=0, le=1)] | None = None
    endpoint: str | None = None


def read_regimens_file(source: SpecSource) -> tuple[RegimensContent, Node]:
    """Return the validated content, and the same tree with the location of every value."""
    root = read_yaml(read_source(source))
    if not isinstance(root.value, dict):
        hint = "Write `regimens: {daily: {amount: 100, interval: 24, doses: 7}}`."
        raise root.make_error("a regimens file must be a mapping with the key `regimens`", hint)
    root = _expand_shorthands(root)
    return validate_document(root, RegimensContent), root


def _expand_shorthands(root: Node) -> Node:
    def wrap_in_list(node: Node) -> Node:
        return node if isinstance(node.value, list | None) else node.with_value([node])

    def wrap_entries(node: Node, keys: tuple[str, ...] | None = None) -> Node:
        wrapped = {k: wrap_in_list(x) for k, x in node.entries.items() if not keys or k in keys}
        return node.with_value(node.entries | wrapped) if node.entries else node

    entries = dict(wrap_entries(root, ("targets", "metrics")).entries)
    if (groups := entries.get("groups")) and isinstance(groups.value, list | str):
        names = wrap_in_list(groups).value or []  # each is grouped by its levels
        by_name = {str(x.value): x.with_value([]) for x in names if isinstance(x, Node)}
        entries["groups"] = groups.with_value(by_name)
    for key, keys in (("regimens", None), ("groups", None), ("reference", ("regimen",))):
        if key in entries:
            entries[key] = wrap_entries(entries[key], keys)
    return root.with_value(entries)
