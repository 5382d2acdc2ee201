"""Population values by the spec's names: initial values, prior draws and covariances."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stangen.arrays import Floats, Mask
from stangen.errors import SpecError
from stangen.model.distributions import FAMILIES
from stangen.model.evaluate import evaluate_expression
from stangen.model.joint_prior import JointPrior
from stangen.model.lowering.symbol_table import sort_topologically
from stangen.model.model import BORROWED, EffectBlock, Model, Parameter
from stangen.model.normal_prior import NormalPrior
from stangen.model.structure.disposition import compute_faster_than_bound, find_disposition_network
from stangen.model.tree import Expr, Ref

_MAX_PRIOR_DRAWS = 5_000_000
_MASS_DRAW_COUNT = 20_000


def evaluate_population(model: Model, expr: Expr, values: Mapping[str, ArrayLike]) -> Floats:
    known = {Ref("population", name): value for name, value in values.items()}
    return evaluate_expression(model, expr, known)


def get_correlation_indices(block: EffectBlock) -> dict[str, tuple[int, int]]:
    """Map each cor_X_Y of `block` to its row and column."""
    pairs = itertools.combinations(enumerate(block.effects), 2)
    return {f"cor_{a.name}_{b.name}": (i, j) for (i, a), (j, b) in pairs}


def build_covariance_matrix(
    block: EffectBlock, model: Model, values: Mapping[str, ArrayLike]
) -> Floats:
    """Return the covariance matrix of `block` on the last two axes."""
    known = {**model.constants, **values}
    size, pairs = len(block.effects), get_correlation_indices(block)
    names = [f"omega_{effect.name}" for effect in block.effects] + list(pairs)
    arrays = np.broadcast_arrays(*(np.asarray(known[name], dtype=float) for name in names))
    sd = np.stack(arrays[:size], axis=-1)
    matrix = sd[..., :, None] * sd[..., None, :]
    for (i, j), correlation in zip(pairs.values(), arrays[size:], strict=True):
        matrix[..., i, j] *= correlation
        matrix[..., j, i] *= correlation
    return np.asarray(matrix)


def _sort_parameters(model: Model, *, with_bounds: bool) -> list[Parameter]:
    """Sort topologically by prior arguments and, if `with_bounds`, by `faster_than`."""

    def list_dependencies(parameter: Parameter) -> list[str]:
        exprs = list(parameter.prior.arguments)
        if with_bounds and parameter.faster_than == "disposition":
            network = find_disposition_network(model, parameter)
            exprs += [network.get_exit_rate(state) for state in network.states]
            exprs += [network.get_rate(a, b) for a in network.states for b in network.states]
        elif with_bounds and parameter.faster_than:
            exprs.append(Ref("population", parameter.faster_than))
        return [ref.name for ref in model.collect_dependencies(exprs)]

    by_name = {parameter.name: parameter for parameter in model.parameters}
    dependencies = {name: list_dependencies(parameter) for name, parameter in by_name.items()}
    return [by_name[name] for name in sort_topologically(dependencies, model.locations)]


def _freeze_prior(model: Model, parameter: Parameter, values: Mapping[str, ArrayLike]) -> Any:
    arguments = [evaluate_population(model, expr, values) for expr in parameter.prior.arguments]
    if (name := parameter.prior.name) in ("normal", "lognormal"):
        return NormalPrior(arguments[0], arguments[1], is_lognormal=name == "lognormal")
    return FAMILIES[name].to_scipy(*arguments)


def _compute_prior_quantile(
    model: Model,
    parameter: Parameter,
    values: Mapping[str, ArrayLike],
    probability: ArrayLike,
    minimum: float = -math.inf,
) -> Floats:
    """Return a quantile of the truncated prior; NaN if it has no mass or invalid arguments."""
    low = max(minimum, -math.inf if parameter.lower is None else parameter.lower)
    high = math.inf if parameter.upper is None else parameter.upper
    bounds = low, high
    if parameter.is_jointly_truncated and np.ndim(probability):
        low, high = -math.inf, math.inf  # the whole draw is rejected outside the bounds
    with np.errstate(all="ignore"):
        prior = _freeze_prior(model, parameter, values)
        below, above = prior.cdf(low), prior.sf(high)
        # Far in the upper tail the CDF rounds to 1, so work from the nearer end.
        value = np.where(
            below <= 0.5,
            prior.ppf(below + probability * (prior.cdf(high) - below)),
            prior.isf(above + (1 - np.asarray(probability)) * (prior.sf(low) - above)),
        )
    is_valid = (value >= bounds[0]) & (value <= bounds[1]) & np.isfinite(value)
    return np.asarray(np.where(is_valid, value, np.nan), dtype=float)


def _evaluate_block_prior(model: Model, block: EffectBlock) -> list[Floats]:
    exprs = block.prior.arguments if block.prior else ()
    return [evaluate_expression(model, expr, {}) for expr in exprs]


def _compute_block_inits(model: Model, block: EffectBlock) -> dict[str, float]:
    inits = dict.fromkeys(get_correlation_indices(block), 0.0)
    if block.prior and block.prior.name != "lkj":
        df, scale = _evaluate_block_prior(model, block)
        # The median of each variance's marginal prior.
        if block.prior.name == "wishart":
            factor = FAMILIES["chi_square"].to_scipy(df).median()
        else:
            factor = FAMILIES["inv_chi_square"].to_scipy(df - len(block.effects) + 1).median()
        for effect, variance in zip(block.effects, np.diag(scale), strict=True):
            inits[f"omega_{effect.name}"] = math.sqrt(factor * variance)
    return inits | dict(block.inits)


def _compute_borrowed_inits(model: Model, prior: JointPrior) -> dict[str, float]:
    """Return the joint prior's center, except where the spec's bounds or inits rule it out."""
    center = prior.compute_center()
    for block in model.blocks:
        correlations = get_correlation_indices(block)
        if block.inits.keys() & correlations:  # a mix of both need not be positive definite
            center = {name: value for name, value in center.items() if name not in correlations}
        center |= block.inits
    for parameter in model.parameters:
        if parameter.name in center and not _is_within_bounds(parameter, center[parameter.name]):
            center[parameter.name] = math.nan
    return center


def _is_within_bounds(parameter: Parameter, values: ArrayLike) -> Mask:
    low = -math.inf if parameter.lower is None else parameter.lower
    high = math.inf if parameter.upper is None else parameter.upper
    return np.asarray((low < np.asarray(values, float)) & (np.asarray(values, float) < high))


def compute_initial_values(model: Model) -> dict[str, float]:
    """Return each parameter's `init`, or else the median of its truncated prior."""
    values: dict[str, float] = {}
    for block in model.blocks:
        values |= _compute_block_inits(model, block)
    if model.joint_prior and model.joint_prior.weight > 0:
        values |= _compute_borrowed_inits(model, model.joint_prior)
    values |= {p.name: p.init for p in model.parameters if p.init is not None}
    for parameter in _sort_parameters(model, with_bounds=True):
        name, minimum = parameter.name, -math.inf
        if parameter.faster_than:
            minimum = float(compute_faster_than_bound(model, parameter, values))
        is_centered = name in values and values[name] > minimum
        if parameter.init is None and not is_centered and parameter.prior != BORROWED:
            values[name] = float(_compute_prior_quantile(model, parameter, values, 0.5, minimum))
        if not values[name] > minimum:
            cause = f"the prior of `{name}` has no median within its bounds"
            hint = "Give it an `init`, and check the prior."
            if parameter.faster_than:
                cause = f"`faster_than` needs `{name}` to start above {minimum:.4g}"
                hint = "Raise its `init`, or change those of the parameters that bound it."
            raise SpecError(parameter.location, cause, hint)
    return {parameter.name: values[parameter.name] for parameter in model.parameters} | values


def _draw_block_prior(
    model: Model, block: EffectBlock, count: int, rng: np.random.Generator
) -> dict[str, Floats]:
    if block.prior is None:
        return {}
    from scipy import stats

    first, *rest = _evaluate_block_prior(model, block)
    if block.prior.name == "lkj":
        # The correlations of a Wishart with df = 2 eta + size - 1 are LKJ(eta).
        size = len(block.effects)
        df, scale = 2 * float(first) + size - 1, np.eye(size)
    else:
        df, scale = float(first), rest[0]
    family: Any = stats.invwishart if block.prior.name == "inv_wishart" else stats.wishart
    matrix = np.reshape(family(df, scale).rvs(count, random_state=rng), (count, *scale.shape))
    sd = np.sqrt(np.diagonal(matrix, axis1=1, axis2=2))
    draws = {
        name: matrix[:, i, j] / (sd[:, i] * sd[:, j])
        for name, (i, j) in get_correlation_indices(block).items()
    }
    if block.prior.name != "lkj":
        draws |= {f"omega_{effect.name}": sd[:, i] for i, effect in enumerate(block.effects)}
    return draws


def draw_from_prior(model: Model, draw_count: int, rng: np.random.Generator) -> dict[str, Floats]:
    """Sample all population values, rejecting every joint draw that violates a `faster_than`."""
    prior = model.joint_prior
    if prior is None or not prior.is_robust:
        return _draw_part(model, prior.names if prior else (), draw_count, rng)[0]
    counts = rng.multinomial(draw_count, prior.part_weights)
    pairs = zip(_list_borrowed_names(prior), counts, strict=True)
    parts = [_draw_part(model, names, count, rng)[0] for names, count in pairs]
    order = rng.permutation(draw_count)
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def _list_borrowed_names(prior: JointPrior) -> list[list[str]]:
    """Return what each part of a robust prior borrows, in the order of `part_weights`."""
    singles = [[name for name in prior.names if name != single] for single in prior.single_names]
    return [prior.names, [], *singles]


def compute_part_log_masses(model: Model) -> list[float]:
    """Return the log mass that each part of a robust prior has within the bounds."""
    assert model.joint_prior is not None
    rng, masses = np.random.default_rng(0), []
    for names in _list_borrowed_names(model.joint_prior):
        stated = [p for p in model.parameters if model.is_borrowed(p) and p.name not in names]
        acceptance_rate = _draw_part(model, names, _MASS_DRAW_COUNT, rng)[1]
        masses.append(math.log(acceptance_rate) + sum(_compute_log_mass(model, p) for p in stated))
    return masses


def _compute_log_mass(model: Model, parameter: Parameter) -> float:
    """Of a prior within its bounds; 0 where the program or the acceptance rate includes it."""
    kinds = {ref.kind for ref in model.collect_dependencies(parameter.prior.arguments)}
    if "population" in kinds or parameter.is_jointly_truncated:
        return 0
    low = -math.inf if parameter.lower is None else parameter.lower
    high = math.inf if parameter.upper is None else parameter.upper
    with np.errstate(all="ignore"):
        prior = _freeze_prior(model, parameter, {})
        masses = prior.cdf(high) - prior.cdf(low), prior.sf(low) - prior.sf(high)
        return math.log(masses[int(prior.cdf(low) > 0.5)])


def _draw_part(
    model: Model, borrowed: Sequence[str], draw_count: int, rng: np.random.Generator
) -> tuple[dict[str, Floats], float]:
    """Draw `borrowed` from the joint prior, and the rest from theirs. Add the acceptance rate."""
    order = _sort_parameters(model, with_bounds=False)
    batches: list[dict[str, Floats]] = []
    batch_size, accepted_count, proposed_count = max(draw_count, 1), 0, 0
    while order or model.blocks:
        draws: dict[str, Floats] = {}
        for block in model.blocks:
            if not (borrowed and model.is_borrowed(block)):
                draws |= _draw_block_prior(model, block, batch_size, rng)
        if borrowed and (joint := model.joint_prior):
            values = joint.convert_scores(joint.mixture.draw_points(batch_size, rng))
            draws |= {name: values[name] for name in borrowed}
        for parameter in order:
            if (name := parameter.name) in draws:
                draws[name] = np.where(
                    _is_within_bounds(parameter, draws[name]), draws[name], np.nan
                )
            else:
                probability = rng.uniform(size=batch_size)
                draws[name] = _compute_prior_quantile(model, parameter, draws, probability)
        valid = {parameter.name: np.isfinite(draws[parameter.name]) for parameter in order}
        for parameter in order:
            if parameter.faster_than:
                bound = compute_faster_than_bound(model, parameter, draws)
                valid[parameter.name] &= draws[parameter.name] > bound
        is_accepted = np.logical_and.reduce([np.ones(batch_size, dtype=bool), *valid.values()])
        batches.append({name: values[is_accepted] for name, values in draws.items()})
        accepted_count += int(is_accepted.sum())
        proposed_count += batch_size
        if accepted_count >= draw_count:
            draws = {k: np.concatenate([batch[k] for batch in batches])[:draw_count] for k in draws}
            return draws, accepted_count / proposed_count
        if proposed_count > max(_MAX_PRIOR_DRAWS, 100 * draw_count):
            worst = min(valid, key=lambda name: valid[name].sum())
            fraction = f"{accepted_count} of {proposed_count:,}"
            cause = f"only {fraction} prior draws of `{worst}` are within its bounds"
            hint = "Move its prior into the range that its bounds and `faster_than` allow."
            raise SpecError(model.locations[worst], cause, hint)
        batch_size = min(4 * batch_size, 200_000)
    return {}, 1
