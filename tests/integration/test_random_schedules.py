"""Seeded mixtures of events, structures and changing covariates, against the oracle.

A program holds only what its model and data need, so each case stands for one form of program.
"""

from dataclasses import dataclass, field

import numpy as np
import pytest
from scipy import stats

from tests.helpers import oracle
from tests.helpers import structures as s
from tests.helpers.predictions import (
    RK45,
    assert_gradient_matches_differences,
    compute_density_near_inits,
    predict_on_initial_grid,
    predict_row_batches,
    predict_typical_values,
)
from tests.helpers.schedules import BOLUSES, DOSE_SERIES, EVERY_EVENT, generate_random_table

RESTARTS = (*BOLUSES, "ss", "ss2", "reset")
GIVEN_RATES = (*RESTARTS, "rate", "constant")
NO_SUPERPOSITION = tuple(event for event in EVERY_EVENT if event != "ss2")
NO_STEADY_STATE = tuple(event for event in EVERY_EVENT if event not in ("ss", "ss2", "constant"))


@dataclass
class Case:
    structure: s.Structure
    events: tuple = EVERY_EVENT
    varying: bool = True
    keys: dict = field(default_factory=dict)
    subject_count: int | None = None

    @property
    def is_exact(self):
        return self.structure.system.matrix is not None and not self.keys

    @property
    def tolerances(self):
        return {"rtol": 1e-9, "atol": 1e-12} if self.is_exact else {"rtol": 1e-5, "atol": 1e-6}

    def generate_table(self, seed, ties=True):
        subjects = self.subject_count or (120 if self.is_exact else 60)
        return generate_random_table(
            self.structure, seed, subjects, self.events, self.varying, ties
        )


def add_lag(structure):
    return structure.add_modifiers("lag", "bioavailability")


CASES = {
    "boluses": Case(s.THREE_COMPARTMENT.add_modifiers("bioavailability"), RESTARTS, varying=False),
    "varying series": Case(s.TWO_COMPARTMENT, DOSE_SERIES),
    "lagged varying boluses": Case(add_lag(s.EFFECT), RESTARTS),
    "oral": Case(s.ORAL.add_modifiers()),
    "three": Case(s.THREE_COMPARTMENT.add_modifiers()),
    "transit": Case(s.TRANSIT.add_modifiers()),
    "short turnover": Case(s.TURNOVER.add_modifiers(), NO_STEADY_STATE, subject_count=12),
    "short saturable": Case(s.SATURABLE, (*BOLUSES, "rate", "reset"), subject_count=12),
    "short rk45": Case(s.ORAL.add_modifiers(), NO_STEADY_STATE, keys=RK45, subject_count=12),
}
EXHAUSTIVE = (
    {
        "lagged boluses": Case(add_lag(s.INTRAVENOUS), BOLUSES, varying=False),
        "parallel": Case(s.PARALLEL),
        "turnover": Case(s.TURNOVER.add_modifiers(), NO_SUPERPOSITION),
        "saturable": Case(s.SATURABLE.add_modifiers()),
        "rk45": Case(s.THREE_COMPARTMENT.add_modifiers(), keys=RK45),
    }
    | {
        f"{base.name} {name}{' varying' * varying}": Case(modify(base), events, varying)
        for base in (
            s.INTRAVENOUS,
            s.TWO_COMPARTMENT,
            s.EFFECT,
            s.RECYCLING,
            s.TURNOVER,
            s.SATURABLE,
        )
        for name, modify, all_events in [
            ("boluses", lambda structure: structure, BOLUSES),
            ("series", lambda structure: structure, DOSE_SERIES),
            ("lagged", add_lag, RESTARTS),
            ("given rates", lambda structure: structure, GIVEN_RATES),
            ("every event", s.Structure.add_modifiers, EVERY_EVENT),
        ]
        for events in [tuple(e for e in all_events if e != "ss2" or base is not s.TURNOVER)]
        for varying in (False, True)
    }
    | {
        f"{base.name} {method}": Case(
            base.add_modifiers(), NO_SUPERPOSITION, keys={"solver": {"method": method}}
        )
        for base in (s.TURNOVER, s.SATURABLE)
        for method in ("rk45", "bdf")
    }
)
parametrize_cases = pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=name) for name, case in CASES.items()]
    + [
        pytest.param(case, id=name, marks=pytest.mark.validation)
        for name, case in EXHAUSTIVE.items()
    ],
)


@pytest.mark.parametrize(("carry", "seed"), [("backward", 1), ("forward", 2)])
@parametrize_cases
def test_predictions_match_the_oracle(case, carry, seed):
    table = case.generate_table(seed)
    spec = case.structure.build_spec(data={"carry": carry}, **case.keys)
    expected = oracle.predict_rows(case.structure.system, table, carry)
    np.testing.assert_allclose(predict_typical_values(spec, table), expected, **case.tolerances)


@parametrize_cases
def test_a_batch_of_rows_matches_the_oracle(case):
    """A single subject lacks most of the kinds of event that the program was written for."""
    table, rng = case.generate_table(seed=5), np.random.default_rng(5)
    expected = np.asarray(oracle.predict_rows(case.structure.system, table))
    samples = np.flatnonzero(table.EVID == 0)
    subject_ids = table.ID.to_numpy()[samples]
    batches = [samples[subject_ids == subject_id] for subject_id in np.unique(subject_ids)[:12]]
    batches.append(rng.choice(samples, 20, replace=False))
    actual = predict_row_batches(case.structure.build_spec(**case.keys), table, batches)
    rows = np.concatenate(batches)
    np.testing.assert_allclose(np.concatenate(actual), expected[rows], **case.tolerances)


@parametrize_cases
def test_gradient_matches_finite_differences(case):
    table = case.generate_table(seed=3, ties=False)  # a dose that ties with a sample is a kink
    noise = np.random.default_rng(3).normal(size=len(table))
    table["DV"] = np.where(
        table.EVID == 0, oracle.predict_rows(case.structure.system, table) + noise, 0
    )
    # An adaptive solver's steps move with the parameters, so its differences are noisier.
    accuracy = {"tolerance": 1e-3} if case.keys else {}
    assert_gradient_matches_differences(case.structure.build_spec(**case.keys), table, **accuracy)


@parametrize_cases
def test_the_sampled_likelihood_is_that_of_the_predictions(case):
    """Stan optimises the code that the sampler runs separately from the code that predicts.

    On one grid the two must agree to rounding; the first test compares predictions with the oracle.
    """
    table = case.generate_table(seed=4)
    noise = np.random.default_rng(4).normal(size=len(table))
    table["DV"] = np.where(
        table.EVID == 0, oracle.predict_rows(case.structure.system, table) + noise, 0
    )
    spec = case.structure.build_spec(**case.keys)
    at_inits = np.zeros((1, len(spec["priors"])))
    posterior, prior = (
        compute_density_near_inits(spec, table, at_inits, prior_only=prior_only)[0][0]
        for prior_only in (False, True)
    )
    residuals = (table.DV[table.EVID == 0] - predict_on_initial_grid(spec, table)).to_numpy()
    # An adaptive solver takes other steps when it also tracks gradients.
    absolute_tolerance = 1e-3 if case.keys else 1e-7
    assert posterior - prior == pytest.approx(
        stats.norm.logpdf(residuals).sum(), abs=absolute_tolerance
    )
