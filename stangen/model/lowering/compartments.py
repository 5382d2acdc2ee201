"""Compartments as derivatives, and the routes by which doses reach them."""

import math
from dataclasses import replace

from stangen.model.lowering.symbol_table import MODEL, RECORD, SymbolTable
from stangen.model.model import Compartment, Route
from stangen.model.tree import ZERO, Expr, Number, Ref, add, divide, multiply, subtract, sum_terms
from stangen.spec import limits
from stangen.spec.document import Node, suggest_name
from stangen.spec.load import Spec

_MODIFIER_ALLOWS_ZERO = {"lag": True, "bioavailability": True, "duration": False, "rate": False}


class _SystemBuilder:
    def __init__(self, spec: Spec, symbols: SymbolTable) -> None:
        self.symbols = symbols
        self.entries = spec.root.get_section("compartments")
        self.volumes = {
            name: symbols.lower_positive(f"the volume of {name}", node.get_child("volume"), MODEL)
            for name, node in self.entries.items()
        }
        self.gains: dict[str, list[Expr]] = {name: [] for name in self.entries}
        self.losses: dict[str, list[Expr]] = {name: [] for name in self.entries}

    def lower_rate(self, description: str, node: Node) -> Expr:
        return self.symbols.lower_positive(description, node, MODEL, allow_zero=True) or ZERO

    def add_flow(self, source: str, destination: str, rate: Expr) -> None:
        flux = multiply(rate, Ref("state", source))
        self.losses[source].append(flux)
        if destination != "out":
            self.gains[destination].append(flux)

    def add_clearance(self, source: str, destination: str, clearance: Expr, node: Node) -> None:
        if (volume := self.volumes[source]) is None:
            hint = f"Give `{source}` a `volume`, or write first-order rates under `flows`."
            raise node.make_key_error(f"this clearance needs the volume of `{source}`", hint)
        self.add_flow(source, destination, divide(clearance, volume))

    def validate_destination(self, name: str, other: str, node: Node, *extra_choices: str) -> None:
        choices = [key for key in self.entries if key != name] + list(extra_choices)
        if other not in choices:
            hint = suggest_name(other, choices)
            raise node.make_key_error(f"`{other}` is not another compartment", hint)

    def add_connections(self, name: str, entry: Node) -> None:
        for other, node in entry.get_section("flows").items():
            self.validate_destination(name, other, node, "out")
            self.add_flow(name, other, self.lower_rate(f"the flow from {name} to {other}", node))
        if (clearance := entry.get_child("clearance")) and clearance.value is not None:
            rate = self.lower_rate(f"the clearance of {name}", clearance)
            self.add_clearance(name, "out", rate, clearance)
        for other, node in entry.get_section("exchange").items():
            self.validate_destination(name, other, node)
            if name in self.entries[other].get_section("exchange"):
                cause = f"the exchange between `{name}` and `{other}` is given on both sides"
                raise node.make_key_error(cause, "It runs both ways already: remove one.")
            rate = self.lower_rate(f"the exchange between {name} and {other}", node)
            self.add_clearance(name, other, rate, node)
            self.add_clearance(other, name, rate, node)

    def add_transit(self, name: str, entry: Node) -> tuple[str, Expr | None, Expr | None]:
        """Return the state that receives doses and, unless a chain delays them, count and time."""
        node, symbols = entry.entries["transit"], self.symbols
        count_node, time_node = node.entries["count"], node.entries["mean_time"]
        count = symbols.lower_expression(count_node, RECORD)
        value = symbols.fold_constant(symbols.inline_definitions(count))
        if value is not None and not 0 <= value < math.inf:
            cause = f"there cannot be {value:g} transit compartments"
            raise count_node.make_error(cause, "Give a finite number, 0 or more.")
        room = limits.MAX_COMPARTMENTS - len(self.gains)
        if value is not None and value.is_integer() and value < room:
            return self.add_transit_chain(name, node, int(value)), None, None
        for key in ("duration", "rate"):
            if (child := entry.get_child(key)) and child.value is not None:
                cause = f"`{key}` is for infusions, which need a constant integer transit `count`"
                raise child.make_key_error(cause, f"Remove it, or give an integer below {room}.")
        symbols.require_nonnegative(f"the transit count of {name}", count)
        mean_time = symbols.lower_positive(f"the transit time of {name}", time_node, RECORD)
        if {"AMT", "last_dose"} & {ref.name for ref in symbols.find_leaves(mean_time or ZERO)}:
            cause = "`mean_time` applies to all doses in transit, so it cannot read a dose's amount"
            raise time_node.make_error(cause, "Give the dose level in a column on every record.")
        return name, count, mean_time

    def add_transit_chain(self, name: str, node: Node, count: int) -> str:
        """Add the chain ahead of compartment `name`, and return the state that receives doses.

        As in Savic et al. (2007), that state precedes the `count` transit compartments, so
        count + 1 transfers at rate (count + 1) / mean_time give a mean delay of mean_time.
        """
        description, time_node = f"the transit time of {name}", node.entries["mean_time"]
        mean_time = self.symbols.lower_positive(description, time_node, MODEL) or ZERO
        rate = divide(Number(float(count + 1)), mean_time)
        chain = [
            self.symbols.create_unique_name(f"{name}_transit{index + 1}", node.key_location)
            for index in range(count + 1)
        ]
        for state in chain:
            self.gains[state], self.losses[state] = [], []
        for state, next_state in zip(chain, [*chain[1:], name], strict=False):
            self.add_flow(state, next_state, rate)
        return chain[0]

    def build_compartment(self, name: str, number: int | None) -> Compartment:
        derivative = sum_terms(self.gains[name])
        for flux in self.losses[name]:
            derivative = subtract(derivative, flux)
        if name not in self.entries:
            return Compartment(name, None, derivative, ZERO, None)
        entry = self.entries[name]
        extra_term = self.symbols.lower_optional(entry, "derivative", MODEL) or ZERO
        derivative = add(derivative, extra_term)
        self.symbols.check_size(derivative, entry.key_location)
        initial = self.symbols.lower_optional(entry, "initial", RECORD) or ZERO
        return Compartment(name, number, derivative, initial, self.volumes[name])


def _assign_cmt_numbers(spec: Spec) -> dict[str, int]:
    name_by_cmt: dict[int, str] = {}
    for position, (name, compartment) in enumerate(spec.content.compartments.items(), 1):
        node, number = spec.get_node("compartments", name, "cmt"), compartment.cmt or position
        if name == "out":
            raise node.make_key_error("`out` means elimination", "Choose another name.")
        if position > limits.MAX_COMPARTMENTS:
            cause = f"there are over {limits.MAX_COMPARTMENTS} compartments"
            raise node.make_key_error(cause, "Use fewer.")
        if name_by_cmt.setdefault(number, name) != name:
            cause = f"`{name_by_cmt[number]}` and `{name}` are both CMT {number}"
            hint = "Give each its own `cmt`; by default it is the compartment's position."
            raise node.make_key_error(cause, hint)
    return {name: number for number, name in name_by_cmt.items()}


def lower_compartments(
    spec: Spec, symbols: SymbolTable
) -> tuple[tuple[Compartment, ...], tuple[Route, ...]]:
    numbers, system = _assign_cmt_numbers(spec), _SystemBuilder(spec, symbols)
    routes, shared = [], []
    for name, entry in system.entries.items():
        compartment = spec.content.compartments[name]
        system.add_connections(name, entry)
        state, count, mean_time = name, None, None
        if compartment.transit:
            state, count, mean_time = system.add_transit(name, entry)
        lag, fraction, duration, rate = (
            symbols.lower_positive(f"the {key} of {name}", entry.get_child(key), RECORD, allow_zero)
            for key, allow_zero in _MODIFIER_ALLOWS_ZERO.items()
        )
        route = Route(name, numbers[name], state, lag, fraction, duration, rate)
        routes.append(route := replace(route, transit_count=count, transit_time=mean_time))
        if (source := compartment.doses_from) is not None:
            node = entry.entries["doses_from"]
            system.validate_destination(name, source, node)
            if (origin := spec.content.compartments[source].doses_from) is not None:
                hint = "Name the compartment that the data's dose records name."
                raise node.make_error(f"`{source}` takes its own doses from `{origin}`", hint)
            is_infused = duration is not None
            shared.append(replace(route, number=numbers[source], always_zero_order=is_infused))
    compartments = tuple(system.build_compartment(name, numbers.get(name)) for name in system.gains)
    return compartments, (*routes, *shared)
