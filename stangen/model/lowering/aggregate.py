"""`aggregate_data`: its source and shifts, for a model that supports it."""

from stangen.model.lowering.individuals import infer_scale
from stangen.model.lowering.symbol_table import POPULATION, SymbolTable
from stangen.model.model import AggregateData
from stangen.spec.document import suggest_name
from stangen.spec.load import Spec


def lower_aggregate_data(spec: Spec, symbols: SymbolTable) -> AggregateData | None:
    if (entry := spec.content.aggregate_data) is None:
        return None
    root, effects = spec.get_node("aggregate_data"), spec.content.random_effects.values()
    if entry.file is None and entry.table is None:
        raise root.make_key_error("`aggregate_data` has no `file`", "Name the file of arm means.")
    unsupported = [key for key in ("per", "group", "df") if any(getattr(e, key) for e in effects)]
    if spec.content.mixture or unsupported:
        feature = f"a random effect with `{unsupported[0]}`" if unsupported else "a `mixture`"
        cause = f"`aggregate_data` cannot be combined with {feature}"
        raise root.make_key_error(cause, "Remove one of them.")
    estimated = [
        name for name in symbols.list_names("a parameter") if name not in symbols.constants
    ]
    shifts = {}
    for name, node in root.get_section("shifts").items():
        if name not in estimated:
            hint = suggest_name(name, estimated)
            raise node.make_key_error(f"`{name}` is not an estimated parameter", hint)
        if infer_scale(spec, symbols, name) is None:
            hint = "Add `scale: log`, `scale: logit` or `scale: identity` to its entry."
            raise node.make_key_error(f"`{name}` needs a `scale` for its shift", hint)
        shifts[name] = symbols.lower_expression(node, POPULATION)
    file = None if entry.file is None else str(spec.directory / entry.file)
    return AggregateData(file, entry.table, shifts, entry.virtual_subjects)
