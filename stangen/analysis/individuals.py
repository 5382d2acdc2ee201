"""Individual parameters, shrinkage and covariate effects, computed without running Stan."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from stangen.analysis import columns
from stangen.analysis.draws import (
    DEFAULT_INTERVAL,
    JointDraws,
    build_quantile_columns,
    compute_quantiles,
)
from stangen.arrays import Ints
from stangen.dataset.levels import build_effect_levels
from stangen.dataset.records import Records
from stangen.dataset.view import ITEMS, list_column_names, walk_subtrees
from stangen.model.dose_history import is_clock
from stangen.model.evaluate import evaluate_expression
from stangen.model.model import EffectBlock, Model
from stangen.model.population import build_covariance_matrix
from stangen.model.tree import ONE, Call, Expr, Number, Ref, iter_references

_PER_RECORD_COLUMNS = {Ref("column", "DV"), Ref("column", "AMT")}
# The distribution of a call, by its function and the distributions of its non-constant arguments.
_DISTRIBUTION_RULES: dict[tuple[str, ...], str] = {
    **{(function, "normal"): "normal" for function in ("+", "-", "neg", "if")},
    **{(function, "lognormal"): "lognormal" for function in ("*", "/", "if")},
    ("if", "lognormal", "lognormal"): "lognormal",
    ("exp", "normal"): "lognormal",
}


def list_individual_parameters(model: Model) -> list[Ref]:
    """Return the state-independent parameters, and equations that read a covariate or effect."""
    refs = []
    for name, entry in model.definitions.items():
        reached = model.collect_dependencies([entry.expr])
        if any(r.kind == "state" or is_clock(r) or r in _PER_RECORD_COLUMNS for r in reached):
            continue
        is_individual = any(r.kind in ("effect", "column") for r in iter_references(entry.expr))
        is_estimated = any(ref.kind in ("effect", "population") for ref in reached)
        is_typical = name.removeprefix("typical_") in model.definitions.keys() - {name}
        is_class = model.mixture is not None and name in model.mixture.indicators
        if is_estimated and not (is_typical or is_class) and (entry.is_parameter or is_individual):
            refs.append(Ref("definition", name))
    return refs


def _get_population_values(draws: JointDraws) -> dict[Ref, Any]:
    return {Ref("population", name): x[:, None] for name, x in draws.population.items()}


def build_parameter_table(
    draws: JointDraws, records: Records, interval: float = DEFAULT_INTERVAL
) -> pd.DataFrame:
    """Return parameter quantiles at the first observation of each subject or occasion."""
    model = draws.model
    groupings = [block.per for block in model.blocks]
    levels = {per: build_effect_levels(records, per).index_of_row for per in groupings}
    keys = pd.DataFrame(dict(enumerate([records.subject, *levels.values()])))
    observed_first = keys.iloc[np.argsort(~records.observed, kind="stable")]
    rows = np.sort(observed_first.drop_duplicates().index.to_numpy())
    values = columns.get_row_values(records, rows) | _get_population_values(draws)
    etas = {
        effect.name: draws.effects[effect.name][:, levels[block.per][rows]]
        for block in model.blocks
        for effect in block.effects
    }
    values |= {Ref("effect", name): eta for name, eta in etas.items()}
    table: dict[str, Any] = {"ID": np.array(records.subject_ids)[records.subject[rows]]}
    column_order = [*filter(None, levels), "TIME", *columns.list_model_covariates(model, records)]
    table |= {name: records.columns[name][rows] for name in column_order}
    for ref in list_individual_parameters(model):
        samples = np.broadcast_to(evaluate_expression(model, ref, values), (draws.size, len(rows)))
        table |= build_quantile_columns(ref.name, samples, interval)
    for name, samples in etas.items():
        table |= build_quantile_columns(f"eta_{name}", samples, interval)
    return pd.DataFrame(table)


def find_informed_levels(model: Model, records: Records, effect: str, per: str | None) -> Ints:
    """Return the subjects or occasions in which the effect's multiplier is not always 0."""
    eta, is_active = Ref("effect", effect), np.zeros(len(records.time), dtype=bool)
    uses = [x for x in _iter_subexpressions(model) if isinstance(x, Call) and eta in x.arguments]
    for use in uses:
        factor = use.arguments[0]
        kinds = {ref.kind for ref in model.collect_dependencies([factor])}
        if use.function == "*" and kinds <= {"column", "constant"}:
            is_active |= evaluate_expression(model, factor, columns.get_row_values(records)) != 0
        else:
            is_active[:] = True
    return np.unique(build_effect_levels(records, per).index_of_row[is_active | (not uses)])


def _iter_subexpressions(model: Model) -> Iterator[Expr]:
    return walk_subtrees(model, [Ref("definition", name) for name in model.definitions])


def _list_subject_blocks(model: Model) -> list[EffectBlock]:
    """Return the blocks other than those of groups, and the one that encodes a mixture's class."""
    class_name = model.mixture and model.mixture.name
    return [block for block in model.blocks if not block.is_group and block.name != class_name]


def compute_effect_means(draws: JointDraws, records: Records) -> dict[str, "pd.Series[float]"]:
    """Return each effect's posterior means at its informed levels, indexed by subject."""
    means = {}
    for block in _list_subject_blocks(draws.model):
        subject = build_effect_levels(records, block.per).subject
        for name in (effect.name for effect in block.effects):
            levels = find_informed_levels(draws.model, records, name, block.per)
            means[name] = pd.Series(draws.effects[name][:, levels].mean(axis=0), subject[levels])
    return means


def compute_shrinkage(draws: JointDraws, records: Records) -> dict[str, float]:
    """Return 1 - SD(posterior mean eta) / omega for each effect, as NONMEM defines it."""
    shrinkage = {}
    for block in (block for block in _list_subject_blocks(draws.model) if block.df is None):
        for k, name in enumerate(effect.name for effect in block.effects):
            levels = find_informed_levels(draws.model, records, name, block.per)
            omega = build_covariance_matrix(block, draws.model, draws.population)[..., k, k] ** 0.5
            if len(levels) > 1:
                means = draws.effects[name][:, levels].mean(axis=0)
                shrinkage[name] = float(1 - means.std(ddof=1) / np.mean(omega))
    return shrinkage


def find_lognormal_effects(model: Model) -> set[str]:
    """Return the effects whose SD has a CV%: those that make some definition lognormal."""
    names = [effect.name for block in model.blocks if not block.df for effect in block.effects]
    return {name for name in names if _is_lognormal(model, Ref("effect", name))}


def _is_lognormal(model: Model, eta: Ref) -> bool:
    @cache
    def get_distribution(expr: Expr) -> str:
        """Return "normal", "lognormal" or "other" as only `eta` varies; "" for a constant."""
        match expr:
            case Ref("definition", name):
                return get_distribution(model.definitions[name].expr)
            case Call("*", (Ref("column") | Call("==" | "!=" | "<" | ">" | "<=" | ">="), term)) if (
                term == eta
            ):
                return "normal"  # switched on by an indicator
            case Call(function, args) if inputs := [*filter(None, map(get_distribution, args))]:
                return _DISTRIBUTION_RULES.get((function, *inputs), "other")
        return "normal" if expr == eta else ""

    for part in _iter_subexpressions(model):
        # A named exp(eta) may be only a step of a logit or Box-Cox transform.
        match part:
            case Call("/", (top, Call("+", (Number(1), Ref() as x) | (Ref() as x, Number(1))))):
                if top in (x, ONE) and get_distribution(x) == "lognormal":
                    return False
            case Call("-", (Call("^", (base, _)), Number(1))):
                if get_distribution(base) == "lognormal":
                    return False
    return any(get_distribution(entry.expr) == "lognormal" for entry in model.definitions.values())


def select_covariate_levels(records: Records) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return each column's median or mode, and its 5th and 95th percentiles or its levels."""
    # Each subject counts once, however many records they have.
    weights = 1 / np.bincount(records.subject)[records.subject]
    baseline: dict[str, Any] = {}
    levels: dict[str, list[Any]] = {}
    for name, cells in records.columns.items():
        is_known = ~pd.isna(cells)
        counts = pd.Series(weights[is_known]).groupby(cells[is_known]).sum()
        if counts.empty:
            baseline[name], levels[name] = np.nan, []
        elif cells.dtype.kind != "f" or len(counts) <= columns.MAX_CATEGORICAL_LEVELS:
            baseline[name], levels[name] = counts.idxmax(), list(counts.index[:12])
        else:
            low, baseline[name], high = np.quantile(
                cells[is_known], [0.05, 0.5, 0.95], weights=weights[is_known], method="inverted_cdf"
            )
            levels[name] = [low, high]
    return baseline, levels


def compute_covariate_effects(
    draws: JointDraws, records: Records, interval: float = DEFAULT_INTERVAL
) -> pd.DataFrame:
    """Return each typical parameter at a covariate's extremes, relative to the median subject.

    The change is a ratio, or a difference where the parameter is not always positive.
    """
    model, rows = draws.model, []
    baseline, levels = select_covariate_levels(records)
    values = _get_population_values(draws) | {Ref("effect", name): 0.0 for name in draws.effects}
    values |= {Ref("column", name): value for name, value in baseline.items()}
    for ref in list_individual_parameters(model):
        reference = evaluate_expression(model, ref, values)
        is_ratio = bool(np.all(reference > 0))
        for name in (name for name in list_column_names(model, [ref]) if name not in ITEMS):
            for level in levels[name]:
                shifted = evaluate_expression(model, ref, values | {Ref("column", name): level})
                if not np.array_equal(shifted, reference):
                    change = np.ravel(shifted / reference if is_ratio else shifted - reference)
                    contrast = " vs ".join(map(columns.format_level, (level, baseline[name])))
                    rows.append(
                        (ref.name, name, contrast, is_ratio, *compute_quantiles(change, interval))
                    )
    names = ["parameter", "covariate", "contrast", "is_ratio", "lower", "median", "upper"]
    return pd.DataFrame(rows, columns=names)
