"""Runs a regimens file on a fit, and summarizes each draw over the subjects of each group."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from stangen.analysis import columns
from stangen.analysis.draws import isolate_prediction, load_population_draws
from stangen.analysis.prediction.formulas import EXPOSURE_QUANTITIES, Formula
from stangen.analysis.prediction.tables import select_endpoints
from stangen.analysis.regimens import groups, population, reference, scenarios
from stangen.analysis.regimens.reference import ReferenceRange
from stangen.analysis.regimens.scenarios import Scenario, ScenarioExposure
from stangen.analysis.regimens.schema import PopulationSection, read_regimens_file
from stangen.arrays import AnyArray, Floats, Ints
from stangen.dataset.cells import Column
from stangen.dataset.table import RawDataset
from stangen.errors import InputError
from stangen.fits.storage import Fit
from stangen.runtime.draws import concatenate_draws
from stangen.spec.document import Node
from stangen.spec.load import SpecSource

PERCENTILES = (5, 50, 95)
ALL_TARGETS = "all targets"
_CHUNK_VALUES = 250_000


@dataclass(frozen=True, eq=False)
class ScenarioSummary:
    """Each array starts with an axis of groups. A rejected draw is NaN."""

    scenario: Scenario
    percentiles: dict[str, Floats]  # by metric: [groups, PERCENTILES, draws]
    attainment: dict[str, Floats]  # by target: [groups, draws]
    mean_dose: Floats  # the amount for each unit of time, in the last period
    mean_total: Floats  # the amount of all periods
    mean_amount: Floats  # of the last dose
    extrapolated: list[str]
    band_times: Floats
    bands: Floats  # [groups, PERCENTILES, band_times]
    subject_metrics: dict[str, AnyArray] = field(default_factory=dict)  # [draws, subjects]


class RegimenStudy:
    """A regimens file, validated against a fit. Nothing is simulated until `run_scenarios`."""

    def __init__(self, fit: Fit, source: SpecSource, draw_count: int, seed: int) -> None:
        self.fit, self.draw_count, self.seed = fit, draw_count, seed
        self.content, self.root = content, root = read_regimens_file(source)
        self.directory = Path() if isinstance(source, Mapping) else Path(source).parent
        try:
            endpoint = select_endpoints(fit.model, content.endpoint, need_prediction=True)[0]
        except InputError as error:
            raise root.find_nearest(("endpoint",)).make_error("no endpoint", str(error)) from None
        self.model = isolate_prediction(fit.model, endpoint)
        self.population_draws = load_population_draws(fit, draw_count)
        self.input_paths: list[Path] = []
        population.validate_assignments(self.model, root)
        regimens = root.get_section("regimens")
        table = self._build_population(content.population, root, regimens, stream=0)
        index, self.group_labels = groups.assign_groups(
            self.model, table, root.get_section("groups")
        )
        self.table, self.group_index = self._sort_subjects(table, index)
        self.scenarios = self._build_scenarios(content.population, self.table, regimens)
        self.targets = [self._parse_formula(x, is_target=True) for x in self._list_nodes("targets")]
        self.extra_metrics = [self._parse_formula(x) for x in self._list_nodes("metrics")]
        self.reference = self._build_reference() if content.reference else None
        if self.reference:
            self.extra_metrics.append(self.reference.metric)

    @property
    def group_subjects(self) -> list[Ints]:
        return [np.flatnonzero(self.group_index == k) for k in range(len(self.group_labels))]

    def _list_nodes(self, key: str) -> list[Node]:
        return scenarios.list_periods(node) if (node := self.root.get_child(key)) else []

    def _create_rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream])

    def _build_population(
        self, section: PopulationSection, parent: Node, regimens: Mapping[str, Node], stream: int
    ) -> RawDataset:
        if section.source != "fit":
            self.input_paths.append(self.directory / section.source)
        return population.build_population(
            self.model,
            population.tabulate_fitted_subjects(self.fit.model, self.fit.records),
            section,
            parent.get_child("population") or parent.with_value({}),
            self.directory,
            scenarios.list_assigned_columns(regimens),
            self._create_rng(stream),
        )

    def _sort_subjects(self, table: RawDataset, index: Ints) -> tuple[RawDataset, Ints]:
        """Make similar subjects adjacent, which the stratification of their effects relies on."""
        matches = map(table.find_column, columns.list_required_covariates(self.model))
        keys = [pd.factorize(column.levels, sort=True)[0] for column in matches if column]
        order = np.lexsort([*sorted(keys, key=np.max, reverse=True), index])
        return population.select_subjects(table, order), index[order]

    def _build_scenarios(
        self, section: PopulationSection, table: RawDataset, regimens: Mapping[str, Node]
    ) -> list[Scenario]:
        fitted = self.fit.records
        stale = columns.find_dose_columns(self.model, fitted) if section.source == "fit" else []
        stale = [name for name in stale if name not in section.set]
        return scenarios.build_scenarios(self.model, fitted, table, regimens, stale)

    def _parse_formula(self, node: Node, *, is_target: bool = False) -> Formula:
        """Parse with the columns that every scenario has, and check the cells that it reads."""
        tables = [scenario.schedule.table for scenario in self.scenarios]
        shared = [
            x for x in tables[0].columns if all(x.header in other.headers for other in tables)
        ]
        table = RawDataset(
            tables[0].source, tables[0].line_label, tables[0].line, shared, tables[0].ragged
        )
        names = population.create_namespace(self.model, table, EXPOSURE_QUANTITIES)
        formula = (Formula.from_target if is_target else Formula.from_node)(node, names)
        if not set(formula.quantities) - {"interval"}:
            raise node.make_error(
                "a metric must read a predicted quantity", names.suggest_names("")
            )
        formula.evaluate(table, dict.fromkeys(formula.quantities, np.ones(1)))
        return formula

    def _build_reference(self) -> ReferenceRange:
        section, node = self.content.reference, self.root.entries["reference"]
        assert section
        reference.validate_reference_keys(node)
        metric = self._parse_formula(node.entries["metric"])
        if section.range:
            bounds = np.tile(np.array(section.range)[:, None], self.draw_count)
            return ReferenceRange(metric, bounds, "as stated")
        regimens = {"reference": node.entries["regimen"]}
        table = self._build_population(section.population, node, regimens, stream=2)
        table, _ = self._sort_subjects(table, np.zeros(len(table.line), np.int64))
        scenario, *others = self._build_scenarios(section.population, table, regimens)
        if others:
            raise scenario.node.make_key_error("a reference has no candidates", "Give one dose.")
        reference.validate_intervals(metric, scenario, self.scenarios)
        names = population.create_namespace(
            self.model, scenario.schedule.table, EXPOSURE_QUANTITIES
        )
        reference_metric, all_subjects = (
            Formula.from_node(metric.node, names),
            np.arange(len(table.line)),
        )
        (exposure,) = self._simulate_scenarios([scenario], [reference_metric], stream=3)
        parts = [
            _compute_percentiles(reference_metric.evaluate(subjects, metrics), section.percentiles)
            for _, subjects, metrics in self._iter_chunks(exposure, all_subjects)
        ]
        low, high = section.percentiles
        description = f"percentiles {low:g} to {high:g} of the reference population"
        if outside := groups.describe_extrapolation(
            scenario.schedule.table, self._get_fitted_columns(), all_subjects
        ):
            description += f", which is extrapolated: {outside}"
        return ReferenceRange(metric, np.hstack(parts), description, bool(outside))

    def _get_fitted_columns(self) -> dict[str, Column]:
        """Return the model's covariates and the grouping columns, on all the fitted rows."""
        model, records = self.fit.model, self.fit.records
        names = [*columns.list_required_covariates(self.model), *self.content.groups]
        return {
            name: Column.from_cells(name, columns.get_column(model, records, name))
            for name in names
            if name in records.columns or columns.find_column_header(model, records, name)
        }

    def _simulate_scenarios(
        self, selected: list[Scenario], formulas: list[Formula], stream: int
    ) -> Iterator[ScenarioExposure]:
        thresholds = {name: x for formula in formulas for name, x in formula.thresholds.items()}
        draws, rng = self.population_draws, self._create_rng(stream)
        return scenarios.iter_scenario_exposures(
            self.model, self.fit.records, selected, thresholds, draws, rng
        )

    def _iter_chunks(
        self, exposure: ScenarioExposure, subjects: Ints
    ) -> Iterator[tuple[slice, RawDataset, dict[str, Floats]]]:
        """Yield slices of the draws, with the covariates and metrics of adjacent `subjects`."""
        schedule, step = exposure.scenario.schedule, max(1, _CHUNK_VALUES // len(subjects))
        table = population.select_subjects(schedule.table, subjects)
        for start in range(0, self.draw_count, step):
            draws = slice(start, start + step)
            metrics = exposure.get_metrics(slice(subjects[0], subjects[-1] + 1), draws)
            yield draws, table, metrics | {"interval": schedule.interval[subjects, -1]}

    def run_scenarios(self, *, keep_subjects: bool = False) -> list[ScenarioSummary]:
        summaries, formulas = {}, [*self.targets, *self.extra_metrics]
        for exposure in self._simulate_scenarios(self.scenarios, formulas, stream=1):
            summaries[exposure.scenario] = summary = self._summarize_scenario(exposure)
            if keep_subjects:
                metrics = exposure.get_metrics(slice(None), slice(None))
                summary.subject_metrics.update(
                    {k: x.astype(np.float32) for k, x in metrics.items()}
                )
            del exposure  # so that its simulation is freed before the next
        return [summaries[scenario] for scenario in self.scenarios]

    def _summarize_scenario(self, exposure: ScenarioExposure) -> ScenarioSummary:
        schedule, simulated = exposure.scenario.schedule, exposure.simulated
        percentiles, attainment = zip(
            *(self._summarize_group(exposure, rows) for rows in self.group_subjects), strict=True
        )
        total = (schedule.amount * np.maximum(schedule.dose_count, 1)).sum(axis=1)
        doses = pd.DataFrame(
            [schedule.amount[:, -1] / schedule.interval[:, -1], total, schedule.amount[:, -1]]
        ).T
        mean_dose, mean_total, mean_amount = doses.groupby(self.group_index).mean().to_numpy().T
        fitted = self._get_fitted_columns()
        bands = [
            pd.DataFrame(
                np.concatenate(simulated.band_curves[:, rows] * exposure.scale[rows, None])
            )
            .quantile(np.divide(PERCENTILES, 100))
            .to_numpy()
            for rows in self.group_subjects
        ]
        return ScenarioSummary(
            exposure.scenario,
            {name: np.stack([group[name] for group in percentiles]) for name in percentiles[0]},
            {name: np.stack([group[name] for group in attainment]) for name in attainment[0]},
            mean_dose,
            mean_total,
            mean_amount,
            extrapolated=[
                groups.describe_extrapolation(schedule.table, fitted, x)
                for x in self.group_subjects
            ],
            band_times=simulated.band_times,
            bands=np.array(bands),
        )

    def _summarize_group(
        self, exposure: ScenarioExposure, subjects: Ints
    ) -> tuple[dict[str, Floats], dict[str, Floats]]:
        percentiles, attainment = [], []
        for draws, table, metrics in self._iter_chunks(exposure, subjects):
            metrics |= {x.text: x.evaluate(table, metrics) for x in self.extra_metrics}
            is_met = {target.text: target.evaluate(table, metrics) for target in self.targets}
            if limits := self.reference:
                is_met[limits.target_text] = limits.find_inside(metrics[limits.metric.text], draws)
            if len(is_met) > 1:
                is_met[ALL_TARGETS] = np.prod(list(is_met.values()), axis=0)
            del metrics["interval"]
            percentiles.append({name: _compute_percentiles(x) for name, x in metrics.items()})
            attainment.append({name: values.mean(axis=1) for name, values in is_met.items()})
        return concatenate_draws(percentiles, axis=1), concatenate_draws(attainment)


def _compute_percentiles(values: Floats, levels: Sequence[float] = PERCENTILES) -> Floats:
    """Return [levels, draws] over the subjects on axis 1."""
    # Hazen's rule is unbiased for stratified samples. NumPy sorts faster than it partitions.
    return np.asarray(np.percentile(np.sort(values), levels, axis=1, method="hazen"))
