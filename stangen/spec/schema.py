"""The keys of a spec. Validation and the JSON Schema for editors both come from here."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, GetJsonSchemaHandler, WithJsonSchema


@dataclass(frozen=True, eq=False)
class Shorthand:
    """Adds a short form to the JSON Schema. It is expanded before validation."""

    schema: dict[str, Any] | None = None  # None: a single item instead of the list

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Any:
        full = handler(core)
        return {"anyOf": [full, self.schema or full["items"]]}


type Expression = Annotated[str, WithJsonSchema({"type": ["string", "number"]})]
type Text = Annotated[str, WithJsonSchema({"type": ["string", "number"]})]
type Names = Annotated[list[str], Shorthand()]
type Tolerance = Annotated[float, Field(gt=0, lt=1)]
type Finite = Annotated[float, Field(allow_inf_nan=False)]
type Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_EMPTY = Shorthand({"type": "null"})


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Data(Section):
    file: str | None = None
    """A path, relative to the spec."""
    columns: dict[str, Text] = {}
    """The file's name for each column that the model calls something else."""
    ignore: Expression | None = None
    """Rows for which this is true are left out."""
    refuse: Expression | None = None
    """Rows for which this is true are an error, as the model does not cover them."""
    carry: Literal["backward", "forward"] = "backward"
    """Whether the record that ends an interval drives it, as in NONMEM, or its first."""
    fill: dict[str, Expression] = {}
    """What stands in for a column's missing values: a number, forward or backward."""
    time_unit: Literal["s", "min", "h", "d", "week"] | None = None
    """The model's unit of time, where TIME holds dates or clock times."""
    missing: Annotated[list[Text], Shorthand()] | None = None
    """Further codes that mean missing, such as -99. An empty list says that -99 is a number."""
    units: dict[str, Text] = {}
    """The unit of each column, for plots and tables."""
    encoding: str | None = None
    """The encoding of a text or SAS file, such as cp1252. By default UTF-8."""
    unused: Names = []
    """Columns with a conventional meaning, such as BLQ, that this model deliberately leaves out."""
    reset_on: str | None = None
    """A column whose change within a subject resets the compartments; TIME may start again."""
    computed: dict[str, Expression] = {}
    """Further columns, as expressions of columns, first_record and previous(COLUMN)."""


class Transit(Section):
    count: Expression
    """The number of transit compartments: 0 or more. It may be fractional or estimated."""
    mean_time: Expression
    """The mean delay, over count + 1 transfers at rate (count + 1) / mean_time."""


class Compartment(Section):
    flows: dict[str, Expression] = {}
    """First-order rates to other compartments, or to out."""
    volume: Expression | None = None
    clearance: Expression | None = None
    """Elimination at clearance x amount / volume."""
    exchange: dict[str, Expression] = {}
    """Two-way clearances with other compartments that have volumes."""
    derivative: Expression | None = None
    """Any further rate of change."""
    initial: Expression | None = None
    """The value at initial_time and after a reset."""
    cmt: Annotated[int, Field(ge=1, le=9999)] | None = None
    """Its number in the data, where that is not its position."""
    doses_from: str | None = None
    """It also receives this compartment's doses."""
    lag: Expression | None = None
    bioavailability: Expression | None = None
    duration: Expression | None = None
    """The length of an infusion with RATE = -2."""
    rate: Expression | None = None
    """The rate of an infusion with RATE = -1."""
    transit: Transit | None = None


class Parameter(Section):
    lower: Expression | None = None
    upper: Expression | None = None
    init: Expression | None = None
    """Where chains start, and what simulate uses. By default the prior's median."""
    value: Expression | None = None
    """Fixes the parameter."""
    scale: Literal["log", "logit", "identity"] | None = None
    """The link that random effects work on."""
    faster_than: str | None = None
    """Bounds it below by the fastest disposition rate (disposition) or another parameter."""
    unit: Text = ""
    description: Text = ""


class Covariate(Section):
    column: Expression | None = None
    """A column, or an expression of columns."""
    form: (
        Literal[
            "allometric", "power", "proportional", "exponential", "additive", "shift", "categorical"
        ]
        | None
    ) = None
    reference: Expression | None = None
    """The column's value at which the effect vanishes."""
    levels: list[Text] | None = None
    """The other levels of a categorical column. By default those in the data."""
    factor: Expression | None = None
    """Any multiplier, in place of column, form and reference."""
    affects: Names


class RandomEffect(Section):
    affects: Names | None = None
    """The parameters that it shifts; by default the one of its own name."""
    times: Expression | None = None
    """Multiplies the effect."""
    per: str | None = None
    """A column: one draw for each of its levels within a subject."""
    group: str | None = None
    """A column: one draw for each of its levels, shared by all subjects of that level."""
    block: str | None = None
    """Effects that share a block are correlated."""
    df: Expression | None = None
    """Makes the effect Student-t."""


class Censored(Section):
    when: Expression
    below: Expression | None = None
    above: Expression | None = None
    between: list[Expression] | None = None
    """The two ends of an interval."""


class Truncated(Section):
    lower: Expression | None = None
    upper: Expression | None = None


class Observation(Section):
    prediction: Expression | None = None
    """What DV measures."""
    unit: str = ""
    """The unit of DV, for plots and tables."""
    error: str | None = None
    df: Expression | None = None
    """Makes the error Student-t."""
    distribution: str | None = None
    """A Stan distribution of DV, in place of error."""
    log_likelihood: Expression | None = None
    """The row's log likelihood, in place of error."""
    hazard: Expression | None = None
    """The rate of events, in place of error. DV is 1 at an event, and 0 at the end of follow-up."""
    events: Literal["single", "repeated"] | None = None
    """Whether follow-up ends at the first event, as it does by default."""
    when: Expression | None = None
    """Selects this endpoint's rows."""
    censored: Annotated[list[Censored], Shorthand()] = []
    truncated: Truncated | None = None
    """The range outside which no value is observed. With censored, this is M4."""


class Solver(Section):
    method: Literal["auto", "rk45", "bdf", "adams", "ckrk"] = "auto"
    rel_tol: Tolerance = 1e-8
    abs_tol: Tolerance = 1e-10
    max_steps: Annotated[int, Field(ge=1, le=1_000_000_000)] = 100_000


class AggregateData(Section):
    file: str | None = None
    """Rows as in data, with one ID for each arm, its size in N, and DV as the mean."""
    table: str | None = None
    """Those rows as CSV text, in place of a file."""
    shifts: dict[str, Expression] = {}
    """By parameter, the difference of these arms, on its link scale."""
    virtual_subjects: Annotated[int, Field(ge=16, le=8192)] = 128
    """The number simulated for each arm."""


class Mixture(Section):
    name: str
    """Expressions test the class as in POP == "slow"."""
    classes: dict[str, Expression]
    """The probability of each class."""


class PriorSource(Section):
    name: Text = ""
    subjects: Annotated[int, Field(ge=1)] | None = None


class PriorCoordinate(Section):
    """A value is unconstrained by its bounds to u, and then transformed to a score."""

    lower: Finite | None = None
    upper: Finite | None = None
    center: Finite = 0
    width: Positive = 1
    skew: Finite = 0
    tail: Positive = 1
    """score = sinh(tail * asinh((u - center) / width) - skew), which is u by default."""
    unit: Text = ""
    scale: Literal["log", "logit", "identity"] | None = None
    references: dict[str, Text] = {}
    """By column, the covariate values at which it is the typical value."""


class PriorComponent(Section):
    """A multivariate normal distribution of the scores."""

    weight: Positive = 1
    mean: list[Finite]
    sd: list[Positive]
    correlation: list[list[Finite]] = []
    """The rows of the lower triangle. By default the scores are independent."""


class PriorFile(Section):
    source: PriorSource = PriorSource()
    parameters: dict[str, Annotated[PriorCoordinate, _EMPTY]] = {}
    components: list[PriorComponent] = []
    fingerprints: Text = ""
    """Hashes of the earlier subjects' observations."""


class JointPrior(PriorFile):
    file: str | None = None
    """The output of `stangen prior`, relative to the spec. It replaces the keys that it has."""
    weight: Annotated[float, Field(ge=0, le=1)] = 1
    """Its prior probability. The rest goes to this spec's priors."""
    power: Annotated[float, Field(gt=0, le=1)] = 1
    """Discounts the earlier data."""


class SpecContent(Section):
    """A pharmacometric model for stangen."""

    model_config = ConfigDict(title="stangen spec")

    name: Text = ""
    """Gives file names. By default the spec's own file name."""
    description: Text = ""
    data: Annotated[Data, Shorthand({"type": "string"})] = Data()
    aggregate_data: Annotated[AggregateData, Shorthand({"type": "string"})] | None = None
    """Published means of arms, which add to the likelihood."""
    compartments: dict[str, Annotated[Compartment, _EMPTY]] = {}
    """The states, in CMT order."""
    parameters: dict[
        str, Annotated[Parameter, Shorthand({"type": ["number", "string", "null"]})]
    ] = {}
    """Population parameters. A bare number is fixed."""
    constants: dict[str, Expression] = {}
    """Numbers passed as data, so that changing one needs no recompile."""
    covariates: dict[str, Covariate] = {}
    """Covariate effects, each keyed by its coefficient."""
    random_effects: Annotated[
        dict[str, Annotated[RandomEffect, _EMPTY]],
        Shorthand({"type": "array", "items": {"type": "string"}}),
    ] = {}
    """The entry X defines eta_X, with standard deviation omega_X."""
    mixture: Mixture | None = None
    """Latent classes of subjects, which a fit sums out."""
    equations: dict[str, Expression] = {}
    """Named expressions, in any order."""
    derived: dict[str, Expression] = {}
    """Expressions of population values, reported with the estimates."""
    initial_time: Expression | None = None
    """When initial values hold; by default at each subject's first record."""
    observations: Annotated[dict[str, Observation], Field(min_length=1)]
    """One entry per endpoint."""
    priors: dict[str, str] = {}
    """A Stan distribution for each estimated quantity."""
    joint_prior: Annotated[JointPrior, Shorthand({"type": "string"})] | None = None
    """An earlier posterior as the prior of the quantities that it covers."""
    prior_correlations: dict[str, dict[str, Expression]] = {}
    """Correlations between normal priors, which make them one multivariate normal."""
    reject: Expression | None = None
    """A draw for which this is true on any record is rejected."""
    parameterization: Literal[
        "auto", "centered", "semi_centered", "non_centered", "conditional"
    ] = "auto"
    target: Literal["stan", "torsten"] = "stan"
    threading: bool = False
    """Renders the likelihood through reduce_sum."""
    solver: Annotated[Solver, Shorthand({"type": "string"})] = Solver()
    variants: dict[str, dict[str, dict[str, Any] | None]] = {}
    """Axes of named JSON merge patches."""
