"""Matches THETA * covariate factors * EXP(ETA), to declare it as an individual parameter."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from stangen.model.tree import Call, Expr, Ref, make_call, multiply_factors, rewrite_tree, sum_terms
from stangen.nonmem.code import Interpreter, is_element_of
from stangen.nonmem.equations import strip_version

_PLACEHOLDER = Ref("constant", "nothing")


@dataclass
class IndividualMatch:
    """A THETA whose references denote the individual value once it has been matched."""

    name: str | None  # None: named after its $THETA comment
    scale: str | None = None
    effects: list[Ref] = field(default_factory=list)
    factors: list[Expr] = field(default_factory=list)


class IndividualMatcher:
    def __init__(self, code: Interpreter, exprs: list[Expr], rates: list[Expr]) -> None:
        """`rates` are those of the model's expressions that cannot be negative."""
        self.code, self.exprs = code, exprs
        self.individuals: dict[Ref, IndividualMatch] = {}
        self.rates: set[Expr] = set()
        while rates:
            match rate := rates.pop():
                case Call("*" | "/", arguments):
                    rates += arguments
                case Ref("definition", name) if rate not in self.rates:
                    self.rates.add(rate)
                    rates.append(code.definitions[name])
        for name in self._iter_live_definitions():
            if not self._match_product(name, needs_effect=True):
                self._match_sum(name)
        for name in reversed(list(self._iter_live_definitions())):
            if Ref("definition", name) in self._collect_live_refs():
                self._match_product(name, needs_effect=False)

    def _collect_live_refs(self, *roots: Expr) -> dict[Ref, None]:
        factors = [factor for match in self.individuals.values() for factor in match.factors]
        return self.code.collect_refs(*self.exprs, *factors, *roots)

    def _iter_live_definitions(self) -> Iterator[str]:
        for name in self.code.definitions:
            if Ref("definition", name) in self._collect_live_refs():
                yield name

    def _is_used_once(self, theta: Ref, name: str, rest: Expr) -> bool:
        """Whether `theta` is unused once the definition `name` is replaced with `rest`."""
        definitions = self.code.definitions
        expr, definitions[name] = definitions[name], rest
        is_used = theta in self._collect_live_refs()
        definitions[name] = expr
        return not is_used and theta not in self.individuals

    def _match_product(self, name: str, needs_effect: bool) -> bool:
        code = self.code
        factors = code.split_factors(code.definitions[name])
        effects: list[Ref] = []
        for factor in list(factors):
            match factor:
                case Call("exp", (Ref("effect", _) as effect,)) if effect not in effects:
                    effects.append(effect)
                    factors.remove(factor)
        thetas = [ref for ref in factors if isinstance(ref, Ref) and is_element_of(ref, "THETA")]
        if not thetas or (needs_effect and not effects):
            return False
        theta = thetas[0]
        factors.remove(theta)
        estimate = code.get_theta(theta)
        is_rate = Ref("definition", name) in self.rates
        is_positive = estimate.value > 0 and (estimate.lower >= 0 or estimate.is_fixed or is_rate)
        remainder = multiply_factors(factors)
        if (effects and not is_positive) or not self._is_used_once(theta, name, remainder):
            return False
        # A parameter that cannot be negative takes only factors that cannot be, or must not be.
        takes_factors = all(
            self._is_covariate(factor)
            and (is_rate or (isinstance(factor, Call) and factor.function in ("^", "exp")))
            for factor in factors
        )
        if not takes_factors and not effects:
            return False
        scale = "log" if effects else None
        if takes_factors:
            self.individuals[theta] = IndividualMatch(strip_version(name), scale, effects, factors)
            code.definitions[name] = theta
        else:
            self.individuals[theta] = IndividualMatch(None, scale, effects)
            code.definitions[name] = multiply_factors([theta, *factors])
        return True

    def _is_covariate(self, factor: Expr) -> bool:
        refs = self.code.collect_refs(factor)
        is_plain = not any(ref.kind in ("state", "time") or ref in self.individuals for ref in refs)
        return is_plain and any(ref.kind in ("column", "effect") for ref in refs)

    def _find_sums(self, expr: Expr, outer: str = "") -> Iterator[tuple[Expr, str]]:
        if isinstance(expr, Call):
            if expr.function == "+" and outer != "+":
                yield expr, outer
            for argument in expr.arguments:
                yield from self._find_sums(argument, expr.function)

    def _match_sum(self, name: str) -> None:
        """Match THETA + ETA, as on a log or logit scale."""
        code = self.code
        definition = code.definitions[name]
        for part, outer in self._find_sums(definition):
            terms = code.split_terms(part)
            refs = [term for term in terms if isinstance(term, Ref)]
            thetas = [ref for ref in refs if is_element_of(ref, "THETA")]
            effects = list(dict.fromkeys(ref for ref in refs if ref.kind == "effect"))
            if not thetas or not effects:
                continue
            for matched in (thetas[0], *effects):
                terms.remove(matched)
            remainder = _replace_with_sum(definition, part, [_PLACEHOLDER, *terms])
            if self._is_used_once(thetas[0], name, remainder):
                label = None
                if part == definition and not terms:
                    label = strip_version(name)
                elif definition == make_call("exp", part) and outer == "exp":
                    label = f"log_{strip_version(name)}"
                self.individuals[thetas[0]] = IndividualMatch(label, "identity", effects)
                code.definitions[name] = _replace_with_sum(definition, part, [thetas[0], *terms])
                return


def _replace_with_sum(expr: Expr, old: Expr, terms: list[Expr]) -> Expr:
    return rewrite_tree(expr, lambda part: sum_terms(terms) if part == old else None)
