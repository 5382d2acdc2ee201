"""Each endpoint's rows, the model's outputs for them, and their likelihood."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from stangen.arrays import Ints
from stangen.codegen.data_variables import CodegenContext, ShardData
from stangen.codegen.error_scale import INFINITY, ErrorScale
from stangen.codegen.replicates import (
    ROW_INDEX,
    Argument,
    ReplicateEmitter,
    index_argument,
    is_scalar_only,
)
from stangen.codegen.scope import emit_population_expression, is_population_level
from stangen.codegen.stan_ir.expression import (
    StanExpression,
    build_call,
    build_index_array,
    build_literal,
    call_library,
)
from stangen.codegen.stan_ir.statements import StatementList
from stangen.codegen.stan_ir.translation import LOG_FLOOR, translate_expression
from stangen.dataset.events import find_last_of_subject
from stangen.dataset.records import Records
from stangen.model.distributions import FAMILIES
from stangen.model.error_models import PREDICTION
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import Endpoint, EventProcess
from stangen.model.tree import Call, Expr, Ref
from stangen.schedule.stan_types import COUNT, Int, StanType, Vector

SD_FLOOR = 1e-100  # keeps a censored row with a prediction of 0 finite
_FAMILIES_WITH_VECTOR_DENSITY = ("normal", "student_t")  # see templates/functions
_ROW_KINDS = ("quantified", "below", "above", "between", "unobserved")
_COUNT_COMMENTS = {
    "quantified": "the first of them, which have a measured value",
    "below": "the next, censored below their limit",
    "above": "the next, censored above their limit",
    "between": "the next, censored to an interval",
}


def classify_rows(records: Records, rows: Ints) -> Ints:
    censored = records.censored[rows]
    quantified = records.observed[rows] & ~np.isnan(records.dv[rows])  # a design has no DV
    is_interval = quantified & ~np.isnan(records.interval_low[rows])
    return np.select([censored < 0, censored > 0, is_interval, quantified], [1, 2, 3, 0], 4)


def argsort_program_rows(records: Records, rows: Ints) -> Ints:
    """Return the indices that sort `rows` by endpoint and kind, without rows of no endpoint."""
    order = np.lexsort((classify_rows(records, rows), records.endpoint[rows]))
    return order[records.endpoint[rows[order]] >= 0]


@dataclass(frozen=True)
class LikelihoodTerm:
    """The log likelihood of a range of an endpoint's rows, vectorized and for row n."""

    rows: StanExpression
    vectorized: StanExpression | None  # None where Stan's function is not vectorized
    elementwise: StanExpression | None  # needed unless both of the others are set
    by_row: StanExpression | None = None  # the log density of each DV, if it needs no loop


@dataclass(eq=False)
class EndpointEmitter:
    """Emits the data variables, likelihood terms and replicate of one endpoint."""

    context: CodegenContext
    endpoint: Endpoint
    output_expressions: dict[str, Expr] = field(default_factory=dict)  # predict outputs, by symbol

    def __post_init__(self) -> None:
        model = self.context.plan.model
        self.is_only_endpoint = len(model.endpoints) == 1
        self.name = "obs" if self.is_only_endpoint else self.endpoint.name
        self.endpoint_index = model.endpoints.index(self.endpoint)
        self.size = self._declare_row_count(None, f"rows of {self.endpoint.name}")
        sides: list[str] = [limit.side for limit in self.endpoint.censoring]
        sides += ["between"] if self.endpoint.intervals else []
        self.scale = ErrorScale()
        self._kinds = [kind for kind in _ROW_KINDS if kind == "quantified" or kind in sides]
        self.block = StatementList()
        self.replicates = ReplicateEmitter(self.size, self._create_local_symbol)
        self.terms: list[LikelihoodTerm] = []
        self.prediction: StanExpression | None = None
        self.replicate: StanExpression | None = None
        self.variance: StanExpression | None = None  # of DV, on the rows of virtual subjects
        endpoint = self.endpoint
        if endpoint.prediction is not None:
            self.prediction = self._request_output(
                "prediction", endpoint.prediction, is_vector=True
            )
        if endpoint.error:
            self._add_error_model()
        elif endpoint.distribution:
            self._add_distribution()
        elif endpoint.log_likelihood is not None:
            value = self._request_output("log_likelihood", endpoint.log_likelihood, is_vector=True)
            rows = self._build_row_range("quantified")
            self._add_vector_term(rows, value[rows])
        elif endpoint.events:
            self._add_events(endpoint.events)
        elif endpoint.variance is not None:
            self.variance = self._request_output("variance", endpoint.variance, is_vector=True)

    def _list_outputs(self) -> list[StanExpression]:
        return [StanExpression(name, self.size, True) for name in self.output_expressions]

    def get_row_mask(self, shard: ShardData) -> np.ndarray:
        return np.asarray(shard.records.endpoint[shard.rows] == self.endpoint_index)

    def select_rows(self, shard: ShardData) -> Ints:
        return np.asarray(shard.rows[self.get_row_mask(shard)])

    def declare_data(
        self, label: str, stan_type: StanType, comment: str, compute: Callable[[ShardData], object]
    ) -> StanExpression:
        """Declare a data variable with an element of `stan_type` for each row."""
        name = self.context.symbols.create_symbol(self.name, label)
        return self.context.declare_data(name, stan_type.with_shape(self.size), comment, compute)

    def declare_layout_data(
        self, label: str, stan_type: StanType, comment: str = ""
    ) -> StanExpression:
        """Declare this endpoint's part of the event array obs_`label`."""

        def compute_value(shard: ShardData) -> object:
            return shard.layout.arrays[f"obs_{label}"][self.get_row_mask(shard)]

        return self.declare_data(label, stan_type, comment, compute_value)

    def _declare_row_count(self, kind: str | None, comment: str) -> str:
        """Declare the number of rows of `kind`, or of all rows if it is None."""

        def count_rows(shard: ShardData) -> int:
            kinds = classify_rows(shard.records, self.select_rows(shard))
            return int((kinds == _ROW_KINDS.index(kind)).sum()) if kind else len(kinds)

        symbol = self.context.symbols.create_symbol("n", self.name, *([kind] if kind else []))
        return self.context.declare_data(symbol, COUNT, comment, count_rows).text

    def _build_row_range(self, kind: str) -> StanExpression:
        kinds = self._kinds[: self._kinds.index(kind) + 1]
        counts = [self._declare_row_count(k, _COUNT_COMMENTS[k]) for k in kinds]
        first, last = " + ".join([*counts[:-1], "1"]), " + ".join(counts)
        return build_index_array(f"{first} : {last}", counts[-1])

    def _create_local_symbol(self, label: str) -> str:
        parts = (label,) if self.is_only_endpoint else (self.name, label)
        return self.context.symbols.create_symbol(*parts, tag="likelihood")

    def _request_output(self, label: str, expr: Expr, *, is_vector: bool = False) -> StanExpression:
        if is_population_level(self.context, expr) and not is_vector:
            return emit_population_expression(self.context, expr)
        existing = (symbol for symbol, other in self.output_expressions.items() if other == expr)
        name = next(existing, self._create_local_symbol(label))
        self.output_expressions[name] = expr
        return StanExpression(name, self.size, is_autodiff=True)

    def _declare_dv(self, *, is_discrete: bool = False) -> StanExpression:
        def compute_dv(shard: ShardData) -> object:
            records, rows = shard.records, self.select_rows(shard)
            limit, side = records.limit[rows], records.censored[rows]
            if is_discrete:
                limit = np.where(side < 0, np.ceil(limit) - 1, np.floor(limit))
            values = [
                records.dv[rows],
                limit,
                limit,
                records.interval_low[rows],
                np.ones(len(rows)),
            ]
            dv = np.choose(classify_rows(records, rows), values)
            return dv.astype(np.int64) if is_discrete else self.scale.prepare_data(dv)

        is_censored = self.endpoint.censoring or self.endpoint.intervals
        comment = "DV, or the limit of a censored row" if is_censored else "DV"
        return self._declare_scaled("dv", Int() if is_discrete else Vector(), comment, compute_dv)

    def _declare_scaled(
        self, label: str, stan_type: StanType, comment: str, compute: Callable[[ShardData], object]
    ) -> StanExpression:
        if self.scale.is_logged:
            label, comment = f"log_{label}", f"log of {comment}"
        return self.declare_data(label, stan_type, comment, compute)

    def _declare_interval_high(self) -> StanExpression:
        def compute_high(shard: ShardData) -> object:
            high = shard.records.interval_high[self.select_rows(shard)]
            return self.scale.prepare_data(np.nan_to_num(high, nan=1))

        comment = "the upper end of a censoring interval"
        return self._declare_scaled("high", Vector(), comment, compute_high)

    def _evaluate_rows(self, expr: Expr, shard: ShardData) -> np.ndarray:
        rows = self.select_rows(shard)
        columns = {Ref("column", k): v[rows] for k, v in shard.records.columns.items()}
        return np.broadcast_to(
            evaluate_expression(self.context.plan.model, expr, columns), rows.shape
        )

    def _add_error_model(self) -> None:
        error, mean = self.endpoint.error, self.prediction
        assert error is not None
        assert mean is not None
        values: dict[Expr, StanExpression] = {PREDICTION: mean}
        for argument, expr in zip(error.model.arguments, error.arguments, strict=True):
            value = self._request_output(argument.stan_name, expr)
            values[Ref(PREDICTION.kind, argument.name)] = value
        sd = translate_expression(error.model.sd_expression, values.get)
        if error.model.has_vanishing_sd:
            sd += SD_FLOOR
        power = value if error.model.scale == "box_cox" else None
        self.scale = scale = ErrorScale(error.model.requires_positive_dv, power)
        sd = self.block.bind_name(self._create_local_symbol("error_sd"), sd)
        if scale.is_logged:
            symbol = self._create_local_symbol(f"{error.model.scale}_prediction")
            mean = self.block.declare(symbol, scale.transform_prediction(mean))
        if power or self.endpoint.truncation:
            self._add_truncated_terms(mean, sd.as_vector(self.size))
            return
        df = [] if error.df is None else [self._request_output("df", error.df)]
        family, arguments = "student_t" if df else "normal", [*df, mean, sd]
        self._add_terms(family, self._declare_dv(), arguments)
        # The SD is NaN wherever an input of the error model is.
        inputs = [value for value in arguments if value.size]
        self.replicate = scale.invert_draws(self.replicates.emit_draws(family, arguments, inputs))

    def _emit_truncation_limit(self, side: str, sign: int) -> StanExpression:
        """Emit a limit on the error's scale. A Box-Cox transform has a limited range of its own."""
        if (expr := getattr(self.endpoint.truncation, side, None)) is None:
            limit = build_literal(sign * INFINITY)
        else:
            limit = self._declare_scaled(
                side,
                Vector(),
                f"the {side} limit of the truncation",
                lambda shard: self.scale.prepare_data(self._evaluate_rows(expr, shard)),
            )
        value = self.scale.transform_data(limit).as_vector(self.size)
        return self.block.bind_name(self._create_local_symbol(f"{side}_limit"), value)

    def _add_truncated_terms(self, mean: StanExpression, sd: StanExpression) -> None:
        """Add the terms of a normal error, each divided by the probability of the whole range."""
        lower, upper = (
            self._emit_truncation_limit("lower", -1),
            self._emit_truncation_limit("upper", 1),
        )
        mass = call_library("normal_log_masses", lower, upper, mean, sd)
        log_mass = self.block.declare(self._create_local_symbol("log_mass"), mass)
        prepared = self._declare_dv()
        for kind in self._kinds:
            rows = self._build_row_range(kind)
            value, moments = self.scale.transform_data(prepared[rows]), (mean[rows], sd[rows])
            if kind == "quantified":
                density = call_library("normal_log_densities", value, *moments)
                term = self.scale.add_log_jacobian(density, prepared[rows])
            elif kind == "between":
                high = self.scale.transform_data(self._declare_interval_high()[rows])
                term = call_library("normal_log_masses", value, high, *moments)
            else:
                ends = (lower[rows], value) if kind == "below" else (value, upper[rows])
                term = call_library("normal_log_masses", *ends, *moments)
            self._add_vector_term(rows, term - log_mass[rows])
        draws = call_library("truncated_normals_rng", lower, upper, mean, sd)
        self.replicate = self.scale.invert_draws(draws)

    def _add_vector_term(self, rows: StanExpression, by_row: StanExpression) -> None:
        self.terms.append(LikelihoodTerm(rows, build_call("sum", by_row), None, by_row))

    def _add_events(self, events: EventProcess) -> None:
        """An event adds its log hazard, and a subject's last row subtracts the whole integral."""

        def find_last_rows(shard: ShardData) -> object:
            records = shard.records
            is_last = find_last_of_subject(
                records.subject, records.find_observed_rows(self.endpoint_index)
            )
            return is_last[self.select_rows(shard)].astype(float)

        hazard = self._request_output("hazard", events.hazard, is_vector=True)
        total = self._request_output("cumulative_hazard", events.cumulative_hazard, is_vector=True)
        rows = self._build_row_range("quantified")
        if events.is_repeated:
            total *= self.declare_data(
                "is_last", Vector(), "1 on a subject's last row", find_last_rows
            )
        log_hazard = build_call("log", hazard[rows] + LOG_FLOOR)
        self._add_vector_term(rows, self._declare_dv()[rows] * log_hazard - total[rows])

    def _add_distribution(self) -> None:
        distribution = self.endpoint.distribution
        assert distribution is not None
        family = FAMILIES[distribution.name]
        arguments: list[Argument] = []
        for label, kind, expr in zip(
            family.arguments, family.kinds, distribution.arguments, strict=True
        ):
            if kind == "int":
                arguments.append(self._declare_integer_argument(label, expr))
            elif isinstance(expr, Call) and expr.function == "list":
                items = enumerate(expr.arguments, 1)
                arguments.append([self._request_output(f"{label}{k}", item) for k, item in items])
            else:
                arguments.append(self._request_output(label, expr))
        dv = self._declare_dv(is_discrete=family.is_discrete)
        self._add_terms(distribution.name, dv, arguments)
        inputs = self._list_outputs()
        self.replicate = self.replicates.emit_draws(distribution.name, arguments, inputs)

    def _declare_integer_argument(self, label: str, expr: Expr) -> StanExpression:
        def compute_value(shard: ShardData) -> object:
            return np.nan_to_num(self._evaluate_rows(expr, shard)).round().astype(np.int64)

        return self.declare_data(label, Int(), "", compute_value)

    def _add_terms(
        self, family: str, observed: StanExpression, arguments: Sequence[Argument]
    ) -> None:
        def emit_log_probability(
            kind: str, index: StanExpression, limit: StanExpression = observed
        ) -> StanExpression:
            value, values = limit[index], [index_argument(item, index) for item in arguments]
            density = "lpmf" if observed.is_int else "lpdf"
            suffix = {"below": "lcdf", "above": "lccdf"}.get(kind, density)
            if suffix == "lccdf" and family == "normal":
                # Stan's normal_lccdf is -inf past 8 SDs; the mirrored lcdf stays exact.
                suffix, value, values[0] = "lcdf", -value, -values[0]
            condition = " | " + ", ".join(map(str, values)) if values else ""
            return StanExpression(f"{family}_{suffix}({value}{condition})")

        for kind in self._kinds:
            rows, by_row = self._build_row_range(kind), None
            vectors = [index_argument(x, rows).as_vector(str(rows.size)) for x in arguments]
            if kind == "between":
                high = self._declare_interval_high()
                if family == "normal":
                    ends = observed[rows], high[rows]
                    self._add_vector_term(rows, call_library("normal_log_masses", *ends, *vectors))
                else:
                    cdfs = (emit_log_probability("below", ROW_INDEX, x) for x in (high, observed))
                    self.terms.append(LikelihoodTerm(rows, None, build_call("log_diff_exp", *cdfs)))
                continue
            vectorized = None if is_scalar_only(family) else emit_log_probability(kind, rows)
            if kind == "quantified" and family in _FAMILIES_WITH_VECTOR_DENSITY:
                by_row = call_library(f"{family}_log_densities", observed[rows], *vectors)
                by_row = self.scale.add_log_jacobian(by_row, observed[rows])
            elementwise = emit_log_probability(kind, ROW_INDEX)
            self.terms.append(LikelihoodTerm(rows, vectorized, elementwise, by_row))
