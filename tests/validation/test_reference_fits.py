"""Complete fits against true values, published estimates and reference posteriors."""

import pytest

from scripts import measure_validation as validation
from scripts.measure_validation import get_fit

pytestmark = pytest.mark.validation


@pytest.mark.parametrize("name", validation.REFERENCES)
def test_a_fit_matches_its_reference_posterior(name):
    result = validation.verify_fit(name)
    assert result.passed, str(result)


def test_verify_fails_somatrogon_without_its_weight_effect():
    result = validation.verify_fit("somatrogon_no_weight")
    assert not result.passed
    # Not merely because the two exponents are missing.
    assert (result.table["z_mean"].abs() > result.limit).any(), str(result)


@pytest.mark.parametrize("name", validation.TRUE_VALUES)
def test_a_library_model_recovers_its_true_values(name):
    assert get_fit(name).converged, str(get_fit(name))
    table = validation.measure_recovery(name)
    assert (table.z.abs() <= 3.5).all(), str(table)
    # A posterior as wide as its prior would cover the truth too.
    assert table.width.median() < 0.7, str(table)


@pytest.mark.parametrize("name", validation.ESTIMATES.fit.unique())
def test_a_published_model_agrees_with_its_estimates(name):
    assert get_fit(name).converged, str(get_fit(name))
    table = validation.compare_with_estimates(name)
    assert (table.z.abs() <= 2).all(), table.to_string()


def test_the_stan_reference_posterior_agrees_by_quantiles():
    assert get_fit("one_comp_mm_elim_abs").converged
    table = validation.compare_with_quantiles()
    assert (table.z.abs() <= 3.5).all(), table.to_string()
