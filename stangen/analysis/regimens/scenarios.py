"""Each regimen at each of its candidate values, simulated on shared subjects and effects."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stangen.analysis.columns import list_required_covariates
from stangen.analysis.draws import JointDraws
from stangen.analysis.prediction.formulas import Formula
from stangen.analysis.prediction.metrics import METRICS
from stangen.analysis.regimens import population
from stangen.analysis.regimens.schedules import Schedule, build_schedule, is_dose_proportional
from stangen.analysis.regimens.simulation import (
    SimulatedExposure,
    draw_population_effects,
    simulate_exposure,
)
from stangen.arrays import Floats, Ints
from stangen.dataset.labels import format_level
from stangen.dataset.records import Records
from stangen.dataset.table import RawDataset
from stangen.errors import DataError
from stangen.inference.inits import build_zero_effects
from stangen.model.model import Model
from stangen.runtime.draws import Draws, count_draws
from stangen.spec.document import Node
from stangen.spec.expression import extract_names

log = logging.getLogger(__name__)

MAX_CANDIDATES = 200
_PROPORTIONAL_METRICS = ("AUC", "Cavg", "Cmax", "Ctrough")


@dataclass(frozen=True, eq=False)
class Scenario:
    regimen: str
    candidate: Mapping[str, float]
    node: Node
    schedule: Schedule

    @property
    def candidate_text(self) -> str:
        return ", ".join(f"{name}={format_level(x)}" for name, x in self.candidate.items())

    @property
    def label(self) -> str:
        return f"{self.regimen} ({self.candidate_text})" if self.candidate else self.regimen


@dataclass(frozen=True, eq=False)
class ScenarioExposure:
    """A scenario's view of a simulation that it may share with scenarios at other doses."""

    scenario: Scenario
    simulated: SimulatedExposure
    scale: Floats  # by subject
    metric_keys: Mapping[str, str]  # the name of each metric in `simulated`

    def get_metrics(self, subjects: Ints | slice, draws: Ints | slice) -> dict[str, Floats]:
        """Return each metric as [draws, subjects]."""
        return {
            name: self.simulated.metrics[key][draws][:, subjects].astype(float)
            * (self.scale[subjects] if name in _PROPORTIONAL_METRICS else 1)
            for name, key in self.metric_keys.items()
        }


def list_periods(node: Node) -> list[Node]:
    return node.value if isinstance(node.value, list) else []


def list_assigned_columns(regimens: Mapping[str, Node]) -> set[str]:
    """Return the columns that every regimen supplies, by `candidates` or `set`."""
    return set.intersection(*(_list_assigned_columns(node) for node in regimens.values()))


def _list_assigned_columns(node: Node) -> set[str]:
    return {name for key in ("candidates", "set") for name in _merge_sections(node, key)}


def _merge_sections(node: Node, key: str) -> dict[str, Node]:
    merged: dict[str, Node] = {}
    for period in list_periods(node):
        for name, child in period.get_section(key).items():
            if merged.setdefault(name, child).to_python() != child.to_python():
                cause = f"`{key}` gives {name} other values in an earlier period"
                raise child.make_key_error(cause, f"`{key}` applies to the whole regimen.")
    return merged


def build_scenarios(
    model: Model,
    fitted: Records,
    table: RawDataset,
    regimens: Mapping[str, Node],
    stale_columns: Sequence[str],
) -> list[Scenario]:
    """`stale_columns` hold the fitted subjects' own doses, so each regimen must assign them."""
    scenarios = []
    for name, node in regimens.items():
        if not (periods := list_periods(node)):
            hint = "Write `{amount: 100, interval: 24, doses: 7}`."
            raise node.make_key_error(f"the regimen `{name}` has no period", hint)
        assigned_columns = {column.casefold() for column in _list_assigned_columns(node)}
        for column in (x for x in stale_columns if x.casefold() not in assigned_columns):
            cause = f"the model reads {column}, which would keep each fitted subject's own dose"
            raise node.make_key_error(cause, f"Add `set: {{{column}: ...}}` to this regimen.")
        for candidate in _list_candidates(model, node):
            subjects = table
            for column, value in candidate.items():
                subjects = population.assign_column(
                    subjects, population.get_model_name(model, column), value
                )
            subjects = population.apply_settings(
                model, subjects, _merge_sections(node, "set"), None
            )
            schedule = build_schedule(model, fitted, subjects, periods)
            scenarios.append(Scenario(name, candidate, node, schedule))
    return scenarios


def _list_candidates(model: Model, node: Node) -> list[dict[str, float]]:
    nodes = _merge_sections(node, "candidates")
    texts = (child.value for _, child in node.walk_tree() if isinstance(child.value, str))
    used = [*itertools.chain(*map(extract_names, texts)), *list_required_covariates(model)]
    for name, child in nodes.items():
        if name.casefold() not in map(str.casefold, used):
            cause = f"the regimen does not use its candidates of {name}"
            raise child.make_key_error(cause, f"Write `amount: {name}`, or remove them.")
    values = [sorted(set(map(float, child.to_python()))) for child in nodes.values()]
    if (count := math.prod(map(len, values))) > MAX_CANDIDATES:
        cause = f"the regimen has {count:,} candidates, and the limit is {MAX_CANDIDATES}"
        raise node.make_key_error(cause, "List fewer values.")
    return [dict(zip(nodes, row, strict=True)) for row in itertools.product(*values)]


def iter_scenario_exposures(
    model: Model,
    fitted: Records,
    scenarios: Sequence[Scenario],
    thresholds: Mapping[str, Formula],
    population_draws: Draws,
    rng: np.random.Generator | None,
) -> Iterator[ScenarioExposure]:
    """Yield every scenario, in any order. Without `rng` the subjects are typical.

    If the model is dose-proportional, scenarios that differ only in amount share one simulation.
    """
    is_proportional = is_dose_proportional(model)
    classes: list[tuple[Schedule, list[Scenario]]] = []
    for scenario in scenarios:
        schedule = scenario.schedule.normalize_amounts() if is_proportional else scenario.schedule
        match = next((x for other, x in classes if other.is_equivalent(schedule, model)), None)
        if match is None:
            classes.append((schedule, match := []))
        match.append(scenario)
    all_records = [_build_records(model, fitted, schedule, x[0]) for schedule, x in classes]
    if rng:
        draws = draw_population_effects(model, all_records[0], population_draws, rng)
    else:
        effects = build_zero_effects(model, all_records[0], count_draws(population_draws))
        draws = JointDraws(model, population_draws, effects)
    for (schedule, members), records in zip(classes, all_records, strict=True):
        if rng:
            log.info("Simulating %s.", ", ".join(dict.fromkeys(x.regimen for x in members)))
        scales = [
            x.schedule.scale if is_proportional else np.ones_like(schedule.scale) for x in members
        ]
        levels = {
            f"{index}:{name}": _divide_threshold(formula.evaluate(member.schedule.table), scale)
            for index, (member, scale) in enumerate(zip(members, scales, strict=True))
            for name, formula in thresholds.items()
        }
        simulated = simulate_exposure(draws, records, schedule, levels)
        for index, (member, scale) in enumerate(zip(members, scales, strict=True)):
            keys = {name: name for name in METRICS} | {x: f"{index}:{x}" for x in thresholds}
            yield ScenarioExposure(member, simulated, scale, keys)
        del simulated  # before the next one is allocated


def _divide_threshold(level: Floats, scale: Floats) -> Floats:
    """Return the threshold for unit doses. Without a dose, the prediction is 0."""
    return np.divide(level, scale, out=np.where(level < 0, -np.inf, np.inf), where=scale > 0)


def _build_records(model: Model, fitted: Records, schedule: Schedule, first: Scenario) -> Records:
    try:
        return schedule.build_records(model, fitted)
    except DataError as error:
        cause = f"the regimen `{first.regimen}` cannot be simulated in this population"
        raise first.node.make_key_error(cause, str(error)) from error
