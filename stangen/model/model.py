"""The frozen model: what a spec means, with every shorthand and default resolved."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from stangen.errors import Location, SpecError
from stangen.model.tree import Expr, Number, Ref, collect_references

if TYPE_CHECKING:
    from stangen.model.error_models import ErrorModel
    from stangen.model.joint_prior import JointPrior

type Scale = Literal["log", "logit", "identity"]
type Parameterization = Literal["auto", "centered", "semi_centered", "non_centered", "conditional"]


@dataclass(frozen=True)
class Distribution:
    """A Stan distribution. A matrix argument is a list of lists."""

    name: str
    arguments: tuple[Expr, ...]
    is_default: bool = False


BORROWED = Distribution("joint_prior", ())  # the prior of a value that only the joint prior covers


@dataclass(frozen=True)
class Parameter:
    """An estimated population value. Its bounds include those of its prior's support."""

    name: str
    lower: float | None
    upper: float | None
    init: float | None  # None: the median of the truncated prior
    scale: Scale  # identity where the spec needs and states none
    prior: Distribution
    faster_than: str | None  # "disposition" or another parameter
    unit: str
    description: str
    location: Location
    # The bounds that truncate a prior with estimated arguments, which needs normalizing.
    truncation: tuple[float | None, float | None] = (None, None)
    # The prior is a conditional of a multivariate normal, which the bounds truncate as a whole.
    is_jointly_truncated: bool = False


@dataclass(frozen=True)
class Effect:
    """eta_NAME. Its SD, omega_NAME, is a Parameter, a constant, or part of a covariance."""

    name: str
    # Set where the centered form applies: the one parameter it shifts, with its scale.
    centered_on: tuple[Ref, Scale] | None
    affects: tuple[str, ...] = ()  # the parameters that it shifts, unless it has a `times`


@dataclass(frozen=True)
class EffectBlock:
    """Effects that are correlated; an independent effect is a block of one, with no prior."""

    name: str
    effects: tuple[Effect, ...]
    per: str | None
    prior: Distribution | None  # wishart, inv_wishart or lkj
    inits: Mapping[str, float]  # the omega_X and cor_X_Y of this block that have an `init`
    df: Expr | None = None  # makes the effects multivariate Student-t
    is_group: bool = False  # the levels of `per` are groups of subjects, not occasions within one


@dataclass(frozen=True)
class Mixture:
    """Latent classes of subjects; see model/mixture.py."""

    name: str  # also that of the effect, or the column, that holds the class
    labels: tuple[str, ...]
    probabilities: tuple[Expr, ...]  # of population values
    indicators: tuple[str, ...]  # for each class, the definition that is 1 in it
    shifts: Mapping[str, tuple[Expr, ...]] | None = None  # by effect; None unless summed out


@dataclass(frozen=True)
class AggregateData:
    file: str | None  # resolved against the spec's directory; it has priority over `table`
    table: str | None  # CSV text
    shifts: Mapping[str, Expr]  # by estimated parameter, on its link scale
    virtual_subjects: int


@dataclass(frozen=True)
class Compartment:
    name: str
    number: int | None  # CMT in the data; None for a transit compartment
    derivative: Expr  # the total rate of change: flows, clearance and exchange included
    initial: Expr
    volume: Expr | None


@dataclass(frozen=True)
class Route:
    """How doses recorded for one CMT reach one compartment."""

    name: str  # the spec's compartment, which holds the modifiers
    number: int  # CMT on the dose records
    entry_state: str  # that compartment, or the first of its transit chain
    lag: Expr | None
    bioavailability: Expr | None
    duration: Expr | None
    rate: Expr | None
    always_zero_order: bool = False  # doses_from with a duration: infused whatever RATE says
    # Savic's model, where no chain of compartments represents it: doses reach `entry_state` after
    # a gamma-distributed delay, with shape transit_count + 1 and mean transit_time.
    transit_count: Expr | None = None
    transit_time: Expr | None = None

    @property
    def modifiers(self) -> list[Expr]:
        exprs = self.lag, self.bioavailability, self.duration, self.rate
        return [e for e in (*exprs, self.transit_count, self.transit_time) if e is not None]


@dataclass(frozen=True)
class Censoring:
    side: Literal["below", "above"]
    when: Expr  # of columns and constants, as is the limit
    limit: Expr


@dataclass(frozen=True)
class IntervalCensoring:
    when: Expr  # of columns and constants, as are the ends
    low: Expr
    high: Expr


@dataclass(frozen=True)
class Truncation:
    lower: Expr | None  # of columns and constants
    upper: Expr | None

    @property
    def limits(self) -> tuple[Expr, Expr]:
        return self.lower or Number(-math.inf), self.upper or Number(math.inf)


@dataclass(frozen=True)
class ResidualError:
    model: "ErrorModel"
    arguments: tuple[Expr, ...]
    df: Expr | None


@dataclass(frozen=True)
class EventProcess:
    hazard: Expr
    cumulative_hazard: Ref  # the state that integrates it
    is_repeated: bool


@dataclass(frozen=True)
class Endpoint:
    """Exactly one of error, distribution, log_likelihood, events and variance is set."""

    name: str
    prediction: Expr | None  # always set with an error model
    error: ResidualError | None
    distribution: Distribution | None
    log_likelihood: Expr | None
    when: Expr | None  # of columns and constants
    censoring: tuple[Censoring, ...]
    location: Location
    intervals: tuple[IntervalCensoring, ...] = ()
    truncation: Truncation | None = None  # only with a normal error
    events: EventProcess | None = None
    # Set on the rows of virtual subjects, whose `prediction` is the mean of DV; see aggregate.py.
    variance: Expr | None = None


@dataclass(frozen=True)
class Solver:
    method: Literal["auto", "rosenbrock", "rk45", "bdf", "adams", "ckrk"]
    rel_tol: float
    abs_tol: float
    max_steps: int
    uses_newton: bool = False  # an adaptive solver's steady states, in place of a run-in

    @property
    def is_automatic(self) -> bool:
        """Whether stangen may choose the solver, and change it during a fit."""
        return self.method in ("auto", "rosenbrock")  # a spec cannot name the second


@dataclass(frozen=True)
class Definition:
    """An equation, or a parameter's individual value where it differs from the population's."""

    expr: Expr
    is_parameter: bool
    comment: str = ""  # on its declaration in the program


@dataclass(frozen=True)
class RangeConstraint:
    """A draw for which `expr` lies outside [lower, upper] is rejected."""

    description: str  # for the rejection message, such as "the volume of central"
    expr: Expr
    lower: float
    upper: float | None


@dataclass(frozen=True)
class DataRules:
    """How to read the data for this model."""

    file: str | None  # resolved against the spec's directory
    columns: Mapping[str, str]  # the model's name -> the file's name
    ignore: Expr | None
    refuse: Expr | None
    carry: Literal["backward", "forward"]
    time_unit: Literal["s", "min", "h", "d", "week"] | None = None  # for date-times in TIME
    fill: Mapping[str, Literal["forward", "backward"] | float] = field(default_factory=dict)
    # CMT numbers to which a patch gave another meaning: a dose there raises the error.
    renumbered: Mapping[int, SpecError] = field(default_factory=dict)
    missing: tuple[str, ...] | None = None  # None: undeclared, so -99 and -999 are ambiguous
    encoding: str | None = None
    unused: tuple[str, ...] = ()
    reset_on: str | None = None
    computed: Mapping[str, Expr] = field(default_factory=dict)  # in evaluation order

    @property
    def conditions(self) -> list[Expr]:
        return [rule for rule in (self.ignore, self.refuse) if rule is not None]


@dataclass(frozen=True)
class Model:
    name: str
    description: str
    data: DataRules
    constants: Mapping[str, float]
    parameters: tuple[Parameter, ...]
    blocks: tuple[EffectBlock, ...]
    definitions: Mapping[str, Definition]  # in topological order
    derived: Mapping[str, Expr]  # of population values and constants only
    compartments: tuple[Compartment, ...]
    routes: tuple[Route, ...]  # one for every CMT, and one for every doses_from
    initial_time: Expr | None  # of constants and columns
    endpoints: tuple[Endpoint, ...]
    parameterization: Parameterization
    target: Literal["stan", "torsten"]
    threading: bool
    solver: Solver
    locations: Mapping[str, Location]  # where a name is declared, or a column first used
    ranges: tuple[RangeConstraint, ...] = ()
    rejection: Expr | None = None  # a draw for which this is true on any record is rejected
    positive_columns: frozenset[str] = frozenset()  # those of allometric and power covariates
    switch_times: tuple[Expr, ...] = ()  # set by resolve_switches
    runtime_choice: Literal["auto", "stanli", "cmdstan"] = "auto"  # set by the command
    joint_prior: "JointPrior | None" = None
    mixture: Mixture | None = None
    aggregate: AggregateData | None = None
    # By column, the labels or codes that its categorical effects cover.
    category_levels: Mapping[str, Sequence[str | float]] = field(default_factory=dict)

    def is_borrowed(self, item: Parameter | EffectBlock) -> bool:
        """Whether the joint prior covers a parameter, or what a block's own prior applies to."""
        if self.joint_prior is None or item.prior is None:
            return False
        if isinstance(item, Parameter):
            return item.name in self.joint_prior.names
        first, *others = (effect.name for effect in item.effects)
        return (
            f"cor_{first}_{others[0]}" if others else f"omega_{first}"
        ) in self.joint_prior.names

    def collect_dependencies(self, exprs: Iterable[Expr]) -> list[Ref]:
        """Return the references in `exprs`, transitively through definitions, in preorder."""
        return list(collect_references(exprs, lambda name: self.definitions[name].expr))
