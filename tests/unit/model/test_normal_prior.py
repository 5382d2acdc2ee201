import numpy as np
import pytest

from stangen.model.distributions import FAMILIES
from stangen.model.normal_prior import NormalPrior


@pytest.mark.parametrize("family", ["normal", "lognormal"])
@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        *((name, [-np.inf, -9, 0, 0.3, 25, np.inf]) for name in ("cdf", "sf")),
        *((name, [0, 1e-200, 0.1, 0.5, 1, 1.5, np.nan]) for name in ("ppf", "isf")),
    ],
)
def test_normal_prior_equals_scipy(family, method, arguments):
    mu, sigma = np.array([-1.0, 2, 0, 0]), np.array([0.8, 3, 0, -1])
    prior, reference = (
        NormalPrior(mu, sigma, family == "lognormal"),
        FAMILIES[family].to_scipy(mu, sigma),
    )
    with np.errstate(all="ignore"):
        for argument in arguments:
            expected = getattr(reference, method)(argument)
            np.testing.assert_allclose(getattr(prior, method)(argument), expected, rtol=1e-11)
