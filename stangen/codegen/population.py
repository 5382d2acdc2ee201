"""The population part of a program: parameters, their bounds and priors, and random effects."""

from dataclasses import dataclass
from graphlib import TopologicalSorter

from stangen.codegen.backends.native.solvers.modes import RateConstants
from stangen.codegen.conditional import apply_link, build_link_expressions
from stangen.codegen.data_variables import CodegenContext
from stangen.codegen.effects import build_effect_groups
from stangen.codegen.group_offsets import list_group_offsets
from stangen.codegen.joint_prior import JointPriorEmitter
from stangen.codegen.scope import emit_population_expression
from stangen.codegen.stan_ir.expression import StanExpression, build_call, build_literal
from stangen.codegen.stan_ir.statements import Declaration, StatementList
from stangen.codegen.stan_ir.symbols import find_free_symbols, sanitize_comment
from stangen.model.model import Distribution, EffectBlock, Parameter, Scale
from stangen.model.population import get_correlation_indices
from stangen.model.structure.disposition import find_disposition_network
from stangen.model.tree import Call, Expr, Number, Ref, RefKind
from stangen.schedule.stan_types import Matrix, Real, StanType


@dataclass(frozen=True)
class ParameterDeclaration:
    name: str
    lower: StanExpression | None
    upper: StanExpression | None
    comment: str


@dataclass(frozen=True)
class PriorTerm:
    density: str
    truncation: str | None
    is_default: bool


@dataclass(frozen=True)
class BoundFunction:
    """A Stan function that returns the fastest disposition rate, as a lower bound."""

    name: str
    arguments: list[str]
    block: StatementList
    value: StanExpression


class PopulationEmitter:
    def __init__(self, context: CodegenContext) -> None:
        self.context, self.symbols = context, context.symbols
        self._get_symbol = context.symbols.get_user_symbol
        self.model = model = context.plan.model
        self.groups = build_effect_groups(model)
        self.group_offsets = list_group_offsets(model)
        self.bound_functions: list[BoundFunction] = []
        declarations = {
            self._get_symbol(p.name): self._declare_parameter(p) for p in model.parameters
        }
        dependencies = {
            name: find_free_symbols(str(p.lower)) & declarations.keys()
            for name, p in declarations.items()
        }
        order = list(TopologicalSorter(dependencies).static_order())
        order.sort(
            key=lambda name: (1, 0) if dependencies[name] else (0, list(declarations).index(name))
        )
        self.parameters = [declarations[name] for name in order]
        self.priors, self.vague_priors = self._emit_priors(False), self._emit_priors(True)
        self.joint_prior = JointPriorEmitter(self, model.joint_prior) if model.joint_prior else None
        self.derived = {
            self._get_symbol(name): self.emit_expression(expr)
            for name, expr in model.derived.items()
        }
        self.link_values = [self.emit_expression(expr) for expr in build_link_expressions(model)]

    def get_symbol_types(self) -> dict[str, StanType]:
        """Return the population values, effects and constants that a function can take."""
        scalars = [self._get_symbol(p.name) for p in self.model.parameters]
        for block in self.model.blocks:
            scalars += self.get_omega_symbols(block)
            scalars += [symbol for symbol, _, _ in self.get_correlation_symbols(block)]
        types: dict[str, StanType] = dict.fromkeys(scalars, Real())
        for group in self.groups:
            shape = group.get_count_symbol(self.symbols), len(group.names)
            types[group.get_eta_symbol(self.symbols)] = Matrix(*shape)
        return types | {self._get_symbol(name): Real() for name in self.model.constants}

    def emit_expression(self, expr: Expr) -> StanExpression:
        return emit_population_expression(self.context, expr)

    def get_matrix_symbol(self, block: EffectBlock) -> str:
        """Return the Stan parameter that holds a block's covariances or correlations."""
        if block.prior and block.prior.name == "lkj":
            return self.symbols.create_symbol("L", block.name)
        return self.symbols.create_symbol(block.name, tag="block")

    def get_omega_symbols(self, block: EffectBlock) -> list[str]:
        return [self._get_symbol(f"omega_{effect.name}") for effect in block.effects]

    def get_correlation_symbols(self, block: EffectBlock) -> list[tuple[str, int, int]]:
        return [
            (self._get_symbol(name), i + 1, j + 1)
            for name, (i, j) in get_correlation_indices(block).items()
        ]

    def emit_center(self, center: tuple[Ref, Scale] | None) -> StanExpression | None:
        return self.emit_expression(apply_link(*center)) if center else None

    def _declare_parameter(self, parameter: Parameter) -> ParameterDeclaration:
        lower, upper = (
            None if x is None else build_literal(x) for x in (parameter.lower, parameter.upper)
        )
        comments = [parameter.description, parameter.unit]
        if other := parameter.faster_than:
            if other == "disposition":
                bound = self._emit_disposition_bound(parameter)
            else:
                kind: RefKind = "constant" if other in self.model.constants else "population"
                bound = self.emit_expression(Ref(kind, other))
            is_implied = other == "disposition" and (parameter.lower or 0) <= 0
            lower = bound if is_implied or lower is None else build_call("fmax", lower, bound)
            comments.append(f"faster than {other}, which rules out flip-flop")
        comment = sanitize_comment("; ".join(filter(None, comments)))
        return ParameterDeclaration(self._get_symbol(parameter.name), lower, upper, comment)

    def _emit_disposition_bound(self, parameter: Parameter) -> StanExpression:
        network, block = find_disposition_network(self.model, parameter), StatementList()
        rates = RateConstants(network, self.symbols, block, self.emit_expression)
        value = rates.get_eigenvalues(network.states)[0]
        declarations = [s for s in block.statements if isinstance(s, Declaration)]
        last = next((k for k, s in enumerate(declarations) if s.name == value.text), -1)
        block.statements = [*declarations[: last + 1]]
        expressions = [value, *(declaration.value for declaration in declarations[: last + 1])]
        referenced = find_free_symbols(" ".join(map(str, expressions)))
        names = (*(s.name for s in self.model.parameters), *self.model.constants)
        arguments = [symbol for symbol in map(self._get_symbol, names) if symbol in referenced]
        name = self.symbols.create_symbol("fastest_disposition_rate", tag=parameter.name)
        self.bound_functions.append(BoundFunction(name, arguments, block, value))
        return build_call(name, *map(StanExpression, arguments))

    def _emit_priors(self, is_borrowed: bool) -> list[PriorTerm]:
        """Emit the spec's priors of the values that the joint prior covers, or of the others."""
        model = self.model
        return [
            self._emit_prior(self._get_symbol(p.name), p.prior, p.truncation)
            for p in model.parameters
            if model.is_borrowed(p) == is_borrowed
        ] + [
            self._emit_prior(self.get_matrix_symbol(b), b.prior)
            for b in model.blocks
            if b.prior and model.is_borrowed(b) == is_borrowed
        ]

    def _emit_prior(
        self,
        name: str,
        prior: Distribution,
        truncation: tuple[float | None, float | None] = (None, None),
    ) -> PriorTerm:
        arguments = ", ".join(self._emit_prior_argument(limit) for limit in prior.arguments)
        family = "lkj_corr_cholesky" if prior.name == "lkj" else prior.name

        def emit_call(suffix: str, value: object) -> str:
            return f"{family}_{suffix}({value}{' | ' + arguments if arguments else ''})"

        match [None if limit is None else build_literal(limit) for limit in truncation]:
            case [None, None]:
                mass = None
            case [lower, None]:
                mass = emit_call("lccdf", lower)
            case [None, upper]:
                mass = emit_call("lcdf", upper)
            case [lower, upper]:
                mass = f"log_diff_exp({emit_call('lcdf', upper)}, {emit_call('lcdf', lower)})"
        return PriorTerm(emit_call("lpdf", name), mass, prior.is_default)

    def _emit_prior_argument(self, expr: Expr) -> str:
        if not (isinstance(expr, Call) and expr.function == "list"):
            return self.emit_expression(expr).text
        rows = [row.arguments for row in expr.arguments if isinstance(row, Call)]
        off_diagonal = (x for i, row in enumerate(rows) for j, x in enumerate(row) if i != j)
        if all(entry == Number(0) for entry in off_diagonal):
            diagonal = Call("list", tuple(row[i] for i, row in enumerate(rows)))
            return f"diag_matrix({self.emit_expression(diagonal)})"
        return f"[{', '.join(self.emit_expression(Call('list', row)).text[:-1] for row in rows)}]"
