"""`data.computed`, in evaluation order."""

from dataclasses import replace

from stangen.model.computed_columns import FIRST_RECORD, make_previous_ref
from stangen.model.dose_history import QUANTITIES
from stangen.model.lowering.symbol_table import ROWS, SymbolTable, sort_topologically, validate_name
from stangen.model.tree import Expr, Number, Ref, iter_references, rewrite_tree
from stangen.spec.document import Node
from stangen.spec.expression import KEYWORDS, SyntaxNode, extract_names, parse_expression
from stangen.spec.load import Spec

_RESERVED_NAMES = (
    *("ID", "TIME", "DV", "EVID", "MDV", "CMT", "AMT", "RATE", "II", "ADDL", "SS", "t"),
    *(FIRST_RECORD.name, *QUANTITIES, *KEYWORDS),
)


def lower_computed_columns(spec: Spec, symbols: SymbolTable) -> dict[str, Expr]:
    data = spec.content.data
    if not data.computed:
        return {}
    nodes = spec.get_node("data").get_section("computed")
    early_names = {*extract_names(data.ignore or ""), data.reset_on, *data.fill, *data.columns}
    for name, node in nodes.items():
        validate_name(name, node)
        if name in symbols.bindings or name in _RESERVED_NAMES:
            category = symbols.categories.get(name, "a reserved name")
            raise node.make_key_error(f"`{name}` is already {category}", "Choose another name.")
        if name in early_names:
            cause = f"`{name}` is computed after `columns`, `ignore`, `reset_on` and `fill` apply"
            raise node.make_key_error(cause, "Use only the file's columns under those keys.")

    def substitute_constant(expr: Expr) -> Expr | None:
        is_constant = isinstance(expr, Ref) and expr.kind == "constant"
        return Number(symbols.fold_constant(expr) or 0.0) if is_constant else None

    computed = {}
    for name, node in nodes.items():
        syntax = _resolve_previous_calls(symbols, node, parse_expression(node))
        expr = symbols.lower_expression(node, ROWS, syntax)
        computed[name] = rewrite_tree(expr, substitute_constant)
    dependencies = {
        name: [ref.name for ref in iter_references(expr)] for name, expr in computed.items()
    }
    locations = {name: node.key_location for name, node in nodes.items()}
    return {name: computed[name] for name in sort_topologically(dependencies, locations)}


def _resolve_previous_calls(symbols: SymbolTable, node: Node, syntax: SyntaxNode) -> SyntaxNode:
    """Replace each call previous(X) with a name of that spelling, which lowers to a column."""
    if syntax.kind == "label":
        cause = "a computed column cannot compare labels"
        raise node.make_error(cause, "Code that column as numbers.", syntax.offset)
    arguments = tuple(_resolve_previous_calls(symbols, node, item) for item in syntax.arguments)
    if (syntax.kind, syntax.text) != ("call", "previous"):
        return replace(syntax, arguments=arguments)
    match syntax.arguments:
        case (SyntaxNode("name", name),) if name not in (*symbols.bindings, FIRST_RECORD.name, "t"):
            return replace(syntax, kind="name", text=make_previous_ref(name).name, arguments=())
    hint = "Write one such as `previous(WT)`."
    raise node.make_error("`previous` takes the name of a column", hint, syntax.offset)
