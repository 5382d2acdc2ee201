"""Decomposition of derivatives into linear terms and first-order rates."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from stangen.model import tree
from stangen.model.dose_history import is_clock
from stangen.model.model import Model
from stangen.model.tree import ONE, ZERO, Call, Expr, Number, Ref, make_call, negate, sum_terms

type Terms = tuple[Expr, ...]


@dataclass(frozen=True)
class LinearForm:
    """source + the sum of coefficient x state. Terms stay apart, so that flows can be paired."""

    coefficients: Mapping[str, Terms]
    source: Terms

    def scale_by(self, operator: str, factor: Expr) -> "LinearForm":
        operation = tree.multiply if operator == "*" else tree.divide

        def scale_terms(terms: Terms) -> Terms:
            return tuple(operation(term, factor) for term in terms)

        coefficients = {state: scale_terms(terms) for state, terms in self.coefficients.items()}
        return LinearForm(coefficients, scale_terms(self.source))

    def add_form(self, other: "LinearForm") -> "LinearForm":
        coefficients = dict(self.coefficients)
        for state, terms in other.coefficients.items():
            coefficients[state] = (*coefficients.get(state, ()), *terms)
        return LinearForm(coefficients, (*self.source, *other.source))


def find_referenced_states(model: Model, *exprs: Expr) -> list[str]:
    return [ref.name for ref in model.collect_dependencies(exprs) if ref.kind == "state"]


def is_time_dependent(model: Model, *exprs: Expr) -> bool:
    """Whether any of `exprs` varies between two records."""
    return any(ref.kind == "state" or is_clock(ref) for ref in model.collect_dependencies(exprs))


def extract_linear_form(model: Model, expr: Expr, states: Collection[str]) -> LinearForm | None:
    """Decompose `expr` by state; None if it is not linear in `states`."""

    def is_constant(part: Expr) -> bool:
        return not any(state in states for state in find_referenced_states(model, part))

    def decompose_part(part: Expr) -> LinearForm | None:
        if is_constant(part):
            return LinearForm({}, () if part == ZERO else (part,))
        match part:
            case Ref("state", name):
                return LinearForm({name: (ONE,)}, ())
            case Ref("definition", name):
                return decompose_part(model.definitions[name].expr)
            case Call("neg", (inner,)):
                return decompose_part(make_call("*", inner, Number(-1)))
            case Call("-", (left, right)):
                return decompose_part(make_call("+", left, make_call("neg", right)))
            case Call("+", (left, right)):
                first, second = decompose_part(left), decompose_part(right)
                return first and second and first.add_form(second)
            case Call("*" | "/" as operator, (left, right)) if is_constant(right):
                form = decompose_part(left)
                return form and form.scale_by(operator, right)
            case Call("*", (left, right)) if is_constant(left):
                return decompose_part(make_call("*", right, left))
            case Call("if", (condition, then, otherwise)) if is_constant(condition):
                first, second = decompose_part(then), decompose_part(otherwise)
                return first and second and _build_conditional_form(condition, first, second)
        return None

    return decompose_part(expr)


def _build_conditional_form(condition: Expr, then: LinearForm, otherwise: LinearForm) -> LinearForm:
    def select_terms(first: Terms, second: Terms) -> Terms:
        term = make_call("if", condition, sum_terms(first), sum_terms(second))
        return (term,) if first or second else ()

    coefficients = {
        state: select_terms(then.coefficients.get(state, ()), otherwise.coefficients.get(state, ()))
        for state in {**then.coefficients, **otherwise.coefficients}
    }
    return LinearForm(coefficients, select_terms(then.source, otherwise.source))


@dataclass(frozen=True)
class Network:
    """Linear compartments as first-order rates, each keyed (from, to) or by its compartment."""

    states: tuple[str, ...]
    transfers: Mapping[tuple[str, str], Expr]  # mass-conserving: the origin loses the inflow
    gains: Mapping[tuple[str, str], Expr]  # no loss to the origin, as in an effect compartment
    losses: Mapping[str, Expr]
    sources: Mapping[str, Expr]

    def get_rate(self, origin: str, target: str) -> Expr:
        link = (origin, target)
        return tree.add(self.transfers.get(link, ZERO), self.gains.get(link, ZERO))

    def get_exit_rate(self, origin: str, *, leaving: Collection[str] = ()) -> Expr:
        """Return the total rate out of `origin`, excluding transfers to the states in `leaving`."""
        transfers = [r for (a, b), r in self.transfers.items() if a == origin and b not in leaving]
        return sum_terms((self.losses.get(origin, ZERO), *transfers))


def build_network(forms: Mapping[str, LinearForm]) -> Network:
    """Pair each inflow with its outflow, so that a slow loss rate suffers no cancellation."""
    transfers, gains, losses = {}, {}, {}
    for origin, origin_form in forms.items():
        outflows = [negate(term) for term in origin_form.coefficients.get(origin, ())]
        for target, form in forms.items():
            paired, unpaired = [], []
            for term in form.coefficients.get(origin, ()) if target != origin else ():
                if term in outflows:
                    outflows.remove(term)
                    paired.append(term)
                else:
                    unpaired.append(term)
            transfers[origin, target] = sum_terms(paired)
            gains[origin, target] = sum_terms(unpaired)
        losses[origin] = sum_terms(outflows)
    sources = {state: sum_terms(form.source) for state, form in forms.items()}

    transfers, gains = _drop_zero_rates(transfers), _drop_zero_rates(gains)
    losses, sources = _drop_zero_rates(losses), _drop_zero_rates(sources)
    return Network(tuple(forms), transfers, gains, losses, sources)


def _drop_zero_rates[Key](rates: Mapping[Key, Expr]) -> dict[Key, Expr]:
    return {key: rate for key, rate in rates.items() if rate != ZERO}
