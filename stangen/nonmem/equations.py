"""Definitions in single-assignment form, and the algebra for matching patterns in them."""

from collections.abc import Callable, Mapping
from functools import partial, reduce

from stangen.model import tree
from stangen.model.evaluate import compute_expression
from stangen.model.tree import ONE, ZERO, Call, Expr, Number, Ref, make_call

_ARITHMETIC = {"+": tree.add, "-": tree.subtract, "*": tree.multiply, "/": tree.divide}


def fold_call(function: str, *arguments: Expr) -> Expr:
    """Build the call, with constant folding."""
    match function, arguments:
        case "if", (Number(condition), then, otherwise):
            return then if condition else otherwise
        case "if", (_, then, otherwise) if then == otherwise:
            return then
        case "and" | "or", (Number(value), other) | (other, Number(value)):
            return other if bool(value) == (function == "and") else Number(float(bool(value)))
        case "neg", (inner,):
            return tree.negate(inner)
    if all(isinstance(argument, Number) for argument in arguments):
        value = float(compute_expression(Call(function, arguments), lambda _: 0))
        if abs(value) < float("inf"):
            return Number(value)
    return _ARITHMETIC.get(function, lambda *operands: make_call(function, *operands))(*arguments)


def select_condition(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """`then if condition else otherwise` for truth values, in terms of `and` and `or`."""
    if then == otherwise:
        return then
    if then == ONE:
        return fold_call("or", otherwise, condition)
    opposite = make_call("not", condition)
    return fold_call("or", fold_call("and", condition, then), fold_call("and", opposite, otherwise))


def strip_version(name: str) -> str:
    """Each assignment to X defines a version of its own, named X#n."""
    return name.partition("#")[0]


class Equations:
    def __init__(self) -> None:
        self.definitions: dict[str, Expr] = {}  # in dependency order

    def add_definition(self, name: str, expr: Expr) -> Ref:
        version = f"{name}#{len(self.definitions)}"
        self.definitions[version] = expr
        return Ref("definition", version)

    def resolve_ref(self, expr: Expr) -> Expr:
        """Follow references to definitions until `expr` is no longer one."""
        while isinstance(expr, Ref) and expr.kind == "definition":
            expr = self.definitions[expr.name]
        return expr

    def collect_refs(self, *exprs: Expr) -> dict[Ref, None]:
        return tree.collect_references(exprs, self.definitions.__getitem__)

    def rewrite_definitions(self, replacement: Callable[[Expr], Expr | None]) -> None:
        for name, expr in self.definitions.items():
            self.definitions[name] = tree.rewrite_tree(expr, replacement)

    def replace_refs(self, replacements: Mapping[Expr, Expr]) -> None:
        self.rewrite_definitions(lambda x: replacements.get(x) if isinstance(x, Ref) else None)

    def build_read_condition(self, expr: Expr, ref: Ref) -> Expr:
        """A condition on columns that holds wherever `expr` may read `ref`."""
        cache: dict[Expr, Expr] = {ref: ONE}

        def build_condition(part: Expr) -> Expr:
            if part not in cache:
                match self.resolve_ref(part):
                    case Call("if", (test, *sides)) if self._is_decided_by_data(test, ref):
                        cache[part] = select_condition(test, *map(build_condition, sides))
                    case Call(_, arguments):
                        conditions = dict.fromkeys(map(build_condition, arguments))
                        cache[part] = reduce(partial(fold_call, "or"), conditions)
                    case inner:
                        cache[part] = ONE if inner == ref else ZERO
            return cache[part]

        return build_condition(expr)

    def _is_decided_by_data(self, test: Expr, ref: Ref) -> bool:
        return self.is_data_only(test) and ref not in self.collect_refs(test)

    def find_columns(self, *exprs: Expr) -> list[str]:
        return [ref.name for ref in self.collect_refs(*exprs) if ref.kind == "column"]

    def is_data_only(self, expr: Expr) -> bool:
        return all(ref.kind in ("column", "definition") for ref in self.collect_refs(expr))

    def inline_refs(self, expr: Expr) -> Expr:
        def inline_ref(part: Expr) -> Expr | None:
            resolved = self.resolve_ref(part)
            return None if resolved is part else self.inline_refs(resolved)

        return tree.rewrite_tree(expr, inline_ref)

    def substitute_values(self, expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
        """Substitute `values` into `expr`. Unaffected definitions remain references."""
        cache = dict(values)

        def substitute_node(part: Expr) -> Expr:
            if part not in cache:
                cache[part] = part
                if isinstance(part, Call):
                    arguments = tuple(map(substitute_node, part.arguments))
                    if arguments != part.arguments:
                        cache[part] = fold_call(part.function, *arguments)
                elif isinstance(part, Ref) and part.kind == "definition":
                    inner = self.definitions[part.name]
                    if (value := substitute_node(inner)) != inner:
                        is_zero_or_one = self.resolve_ref(value) in (ZERO, ONE)
                        cache[part] = self.resolve_ref(value) if is_zero_or_one else value
            return cache[part]

        return substitute_node(expr)

    def split_terms(self, expr: Expr) -> list[Expr]:
        """The terms of a sum, resolving definitions."""
        match self.resolve_ref(expr):
            case Call("+", (left, right)):
                return self.split_terms(left) + self.split_terms(right)
            case Call("-", (left, right)):
                return [*self.split_terms(left), tree.negate(right)]
            case Ref() | Call("log", _) as inner:
                return [inner]
        return [expr]

    def split_factors(self, expr: Expr) -> list[Expr]:
        """The factors of a product, resolving definitions: a and exp(b) for exp(log(a) + b)."""
        match self.resolve_ref(expr):
            case Call("*", (left, right)):
                return self.split_factors(left) + self.split_factors(right)
            case Call("/", (left, right)) if not self.is_data_only(left):
                return [*self.split_factors(left), tree.divide(ONE, right)]
            case Call("exp", (power,)):
                terms = self.split_terms(power)
                return [factor for term in terms for factor in self._split_exponential(term)]
            case Call("if", (condition, then, otherwise)):
                first, second, shared = self.split_factors(then), self.split_factors(otherwise), []
                for factor in list(first):
                    if factor in second:
                        shared.append(factor)
                        first.remove(factor)
                        second.remove(factor)
                if shared:
                    products = map(tree.multiply_factors, (first, second))
                    return [*shared, fold_call("if", condition, *products)]
            case Number(1):
                return []
            case Ref() | Call("^", _) as inner:
                return [inner]
        return [expr]

    def _split_exponential(self, term: Expr) -> list[Expr]:
        match term:
            case Call("log", (inner,)):
                return self.split_factors(inner)
            case Call("*", (power, Call("log", (base,))) | (Call("log", (base,)), power)):
                return [make_call("^", base, power)]
        return [make_call("exp", term)]
