"""The simulations and statistics of one fit that the plots and the report share."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import ndtri

from stangen.analysis import draws as joint_draws
from stangen.analysis import individuals
from stangen.analysis.checks import vpc
from stangen.analysis.checks.binning import Bins
from stangen.analysis.checks.intervals import round_to_midpoints
from stangen.analysis.checks.kaplan_meier import EventCheck, build_event_check
from stangen.analysis.checks.missed_covariates import Association, measure_associations
from stangen.analysis.checks.npde import compute_npde
from stangen.analysis.checks.sensitivity import compute_prior_sensitivity
from stangen.analysis.columns import compute_censoring_limits, tabulate_candidate_covariates
from stangen.analysis.draws import (
    DEFAULT_INTERVAL,
    MAX_BATCH_VALUES,
    JointDraws,
    compute_quantiles,
    get_quantile_levels,
)
from stangen.arrays import Floats, Ints, Mask
from stangen.dataset.doses import expand_doses
from stangen.errors import InputError
from stangen.fits.storage import Fit, open_fit
from stangen.model.distributions import FAMILIES
from stangen.model.model import Endpoint
from stangen.model.population import draw_from_prior
from stangen.runtime.draws import Draws, count_draws, get_thinned_indices, index_draws

type Axis = Literal["time", "tad"]

_MIN_REPLICATES, _MAX_REPLICATES = 200, 500
_TYPICAL_DRAW_COUNT = 41


class FitDiagnostics:
    """A fit with cached simulations. Pass one instance to several plots to simulate only once.

    Parameters
    ----------
    fit
        A fit, or the path of its directory.
    seed
        Seed of the simulations.
    interval
        Probability of the credible intervals and of the profiles' bands.

    Examples
    --------
    >>> from stangen import plots
    >>> review = plots.Review("fits/oral_one")
    >>> figures = [plots.vpc(review), plots.residuals(review)]
    """

    def __init__(
        self, fit: "str | os.PathLike[str] | Fit", seed: int = 0, interval: float = DEFAULT_INTERVAL
    ) -> None:
        get_quantile_levels(interval)
        self.interval = interval
        self.fit = open_fit(fit)
        self.model, self.records, self.seed = self.fit.model, self.fit.records, seed
        self.rows = np.flatnonzero(self.records.observed)
        batch_size = MAX_BATCH_VALUES // len(self.rows)
        self.replicate_count = int(np.clip(batch_size, _MIN_REPLICATES, _MAX_REPLICATES))

    def create_rng(self, stream: int) -> np.random.Generator:
        """Return an independent stream, so that results do not depend on the order of the plots."""
        return np.random.default_rng([self.seed, stream])

    @cached_property
    def draws(self) -> JointDraws:
        return joint_draws.load_fitted_draws(self.fit, 1000)

    @cached_property
    def prior(self) -> Draws:
        return draw_from_prior(self.model, 4000, self.create_rng(0))

    @cached_property
    def sensitivity(self) -> pd.DataFrame:
        population = self.fit.get_population_draws()
        thinned = index_draws(population, get_thinned_indices(count_draws(population), 4000))
        return compute_prior_sensitivity(self.model, thinned, self.prior).loc[self.estimated_names]

    @cached_property
    def shrinkage(self) -> dict[str, float]:
        return individuals.compute_shrinkage(self.draws, self.records)

    @cached_property
    def covariates(self) -> pd.DataFrame:
        return tabulate_candidate_covariates(self.model, self.records)

    @cached_property
    def effect_means(self) -> dict[str, "pd.Series[float]"]:
        return individuals.compute_effect_means(self.draws, self.records)

    @cached_property
    def associations(self) -> list[Association]:
        """Of each covariate with each random effect, and with each endpoint's residuals."""
        responses = {f"eta_{name}": means for name, means in self.effect_means.items()}
        for name, observed in self.endpoints.items():
            scores, subject = (
                observed.compute_residuals("population"),
                self.records.subject[observed.rows],
            )
            responses[f"the residuals of {name}"] = pd.Series(scores, subject)
        return measure_associations(self.covariates, responses)

    @cached_property
    def estimated_names(self) -> list[str]:
        return [name for name in self.fit.summary.index if name in self.prior]

    @cached_property
    def endpoints(self) -> dict[str, "EndpointObservations"]:
        """The endpoints that have observations and can be simulated, by name."""
        rng, records, count = self.create_rng(1), self.records, self.replicate_count
        fitted, individual = self._simulate_rows(self.draws.thin_to(count), rng)
        new, typical = fitted, individual
        if self.model.blocks:
            new_subjects = joint_draws.draw_new_subjects(self.fit, records, count, rng)
            new, _ = self._simulate_rows(new_subjects, rng)
            thinned = self.draws.thin_to(_TYPICAL_DRAW_COUNT)
            _, typical = self._simulate_rows(thinned.remove_effects(), rng)
        fitted, new = (round_to_midpoints(self.model, records, x, self.rows) for x in (fitted, new))
        lower, upper = (x[self.rows] for x in compute_censoring_limits(self.model, records))
        observations = {}
        for index, endpoint in enumerate(self.model.endpoints):
            mask = records.endpoint[self.rows] == index
            if mask.any() and (endpoint.error or endpoint.distribution):
                observations[endpoint.name] = EndpointObservations(
                    self,
                    index,
                    self.rows[mask],
                    individual[mask],
                    typical[mask],
                    _drop_rejected_draws(fitted[:, mask]),
                    _drop_rejected_draws(new[:, mask]),
                    lower[mask],
                    upper[mask],
                )
        return observations

    @cached_property
    def event_checks(self) -> dict[str, EventCheck]:
        """The Kaplan-Meier VPC of each hazard endpoint that has observations, by name."""
        rng, records, checks = self.create_rng(20), self.records, {}
        for index, endpoint in enumerate(self.model.endpoints):
            if endpoint.events and records.find_observed_rows(index).any():
                draws = joint_draws.draw_new_subjects(self.fit, records, _MIN_REPLICATES, rng)
                checks[endpoint.name] = build_event_check(draws, records, index, rng)
        return checks

    def _simulate_rows(self, draws: JointDraws, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Return replicates of the observed rows, and their median ipred (or replicate mean)."""
        replicates, predictions = [], []
        for batch in draws.iter_batches(len(self.rows)):
            outputs = draws.evaluate_rows(self.records, self.rows[batch], rng)
            median, simulated = compute_quantiles(outputs["ipred"])[1], outputs["replicate"]
            mean = np.nansum(simulated, axis=0) / np.maximum((~np.isnan(simulated)).sum(axis=0), 1)
            replicates.append(simulated)
            predictions.append(np.where(np.isnan(median), mean, median))
        return np.hstack(replicates), np.concatenate(predictions)

    def get_endpoint(self, name: str | None) -> "EndpointObservations":
        """Return the observations of the endpoint `name`; by default of the first endpoint."""
        if (name := name or next(iter(self.endpoints), None)) not in self.endpoints:
            known = ", ".join(self.endpoints) or "none"
            raise InputError(f"There is no endpoint {name} to plot. Choose from: {known}.")
        return self.endpoints[name]


def _drop_rejected_draws(replicates: Floats) -> Floats:
    return replicates[~np.isnan(replicates).any(axis=1)]


type FitSource = str | os.PathLike[str] | Fit | FitDiagnostics


def get_diagnostics(fit: FitSource) -> FitDiagnostics:
    return fit if isinstance(fit, FitDiagnostics) else FitDiagnostics(fit)


@dataclass(frozen=True, eq=False)
class EndpointObservations:
    """One endpoint's observations, with the model's predictions and replicates of them."""

    diagnostics: FitDiagnostics
    index: int
    rows: Ints
    individual: Floats
    typical: Floats
    fitted_replicates: Floats  # [draws, rows], of the fitted subjects
    new_replicates: Floats  # of new subjects on the same design
    lower: Floats  # censoring limits
    upper: Floats

    @property
    def endpoint(self) -> Endpoint:
        return self.diagnostics.model.endpoints[self.index]

    @property
    def censored(self) -> Ints:
        return self.diagnostics.records.censored[self.rows]

    @property
    def dv(self) -> Floats:
        """The observed values, with each censored value replaced by its limit."""
        records = self.diagnostics.records
        return np.where(self.censored == 0, records.dv[self.rows], records.limit[self.rows])

    @property
    def is_discrete(self) -> bool:
        distribution = self.endpoint.distribution
        return distribution is not None and FAMILIES[distribution.name].is_discrete

    @property
    def is_relative(self) -> bool:
        error = self.endpoint.error
        return not error.model.is_additive if error else bool(self.dv.min() > 0)

    @property
    def is_logarithmic(self) -> bool:
        """Whether the values are positive and span enough range for a log axis."""
        return self.is_relative and bool(0 < 20 * self.dv.min() < self.dv.max())

    @cached_property
    def axes(self) -> list[Axis]:
        """The x axes to plot: time after dose first, if samples follow repeated doses."""
        records = self.diagnostics.records
        doses = expand_doses(records)
        dosed = np.isin(records.subject[self.rows], records.subject[doses.record])
        if dosed.mean() < 0.95 or np.allclose(self.get_times("tad"), self.get_times("time")):
            return ["time"]
        return ["tad", "time"]

    def select_bins(self, axis: Axis, bins: Bins) -> Bins:
        """A count applies to every axis; edges apply only to the first, whose scale they have."""
        return bins if axis == self.axes[0] or isinstance(bins, int | np.integer) else None

    def get_times(self, axis: Axis) -> Floats:
        records = self.diagnostics.records
        return (records.time if axis == "time" else records.columns["tad"])[self.rows]

    def compute_residuals(self, level: Literal["population", "individual"]) -> Floats:
        """Return each observation's rank among its replicates, as a normal score.

        Ties and censored values get a random rank within their range, so under the model these
        are standard normal for any kind of endpoint.
        """
        replicates = self.new_replicates if level == "population" else self.fitted_replicates
        below, at_most = (replicates < self.dv).sum(axis=0), (replicates <= self.dv).sum(axis=0)
        first = np.select([self.censored < 0, self.censored > 0], [0, at_most], below)
        last = np.select([self.censored < 0, self.censored > 0], [below, len(replicates)], at_most)
        rank = self.diagnostics.create_rng(2).uniform(first, last + 1)
        return np.asarray(ndtri(rank / (len(replicates) + 1)))

    @cached_property
    def npde(self) -> Floats:
        """[1 + replicates, observations]; row 0 is of the data."""
        subject, rng = self.diagnostics.records.subject[self.rows], self.diagnostics.create_rng(6)
        return compute_npde(self.build_vpc_data("time").values, subject, rng)

    def build_vpc_data(self, axis: Axis, rows: Mask | None = None) -> vpc.VpcData:
        """Return the data and replicates, censored alike. `rows` is a mask over the records."""
        mask = slice(None) if rows is None else rows[self.rows]
        values = np.vstack([self.dv, self.new_replicates])
        is_censored = (values < self.lower) | (values > self.upper)
        is_censored[0] |= self.censored != 0
        return vpc.VpcData(
            self.get_times(axis)[mask],
            np.clip(values, self.lower, self.upper)[:, mask],
            is_censored[:, mask].astype(float),
            self.typical[mask],
            self.is_relative,
            self.is_discrete,
        )
