"""Stan's univariate distributions: their arguments, supports and scipy equivalents."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np

# An "int" comes from columns and constants alone; a "vector" is written [a, b].
type ArgumentKind = Literal["real", "positive", "probability", "int", "vector"]


@dataclass(frozen=True)
class Family:
    """Every family has an _rng function in Stan, and an _lpdf or _lpmf."""

    signature: str  # the arguments as `name:kind`; the default kind is positive
    lower: float | str | None = None  # a bound of the support: a number or an argument name
    build: Callable[..., Any] | None = None  # from scipy.stats and the arguments; None if discrete
    upper: float | str | None = None
    has_cdf: bool = True  # Stan has its _lcdf and _lccdf

    @property
    def arguments(self) -> tuple[str, ...]:
        return tuple(argument.partition(":")[0] for argument in self.signature.split())

    @property
    def kinds(self) -> tuple[ArgumentKind, ...]:
        kinds = (argument.partition(":")[2] or "positive" for argument in self.signature.split())
        return tuple(cast(ArgumentKind, kind) for kind in kinds)

    @property
    def is_discrete(self) -> bool:
        return self.build is None

    def to_scipy(self, *arguments: Any) -> Any:
        """Return the frozen scipy distribution for `arguments` in Stan's parameterization."""
        from scipy import stats

        assert self.build is not None
        return self.build(stats, *arguments)


def _build_skew_double_exponential(stats: Any, mu: Any, sigma: Any, tau: Any) -> Any:
    scale = sigma / (2 * np.sqrt(tau * (1 - tau)))
    return stats.laplace_asymmetric(np.sqrt(tau / (1 - tau)), mu, scale)


FAMILIES: dict[str, Family] = {
    "normal": Family("mu:real sigma", None, lambda s, mu, sigma: s.norm(mu, sigma)),
    "std_normal": Family("", None, lambda s: s.norm()),
    "student_t": Family("nu mu:real sigma", None, lambda s, nu, mu, sigma: s.t(nu, mu, sigma)),
    "cauchy": Family("mu:real sigma", None, lambda s, mu, sigma: s.cauchy(mu, sigma)),
    "double_exponential": Family("mu:real sigma", None, lambda s, mu, b: s.laplace(mu, b)),
    "logistic": Family("mu:real sigma", None, lambda s, mu, sigma: s.logistic(mu, sigma)),
    "gumbel": Family("mu:real beta", None, lambda s, mu, beta: s.gumbel_r(mu, beta)),
    "skew_normal": Family("xi:real omega alpha:real", None, lambda s, x, w, a: s.skewnorm(a, x, w)),
    "exp_mod_normal": Family(
        "mu:real sigma lambda", None, lambda s, mu, sd, rate: s.exponnorm(1 / (sd * rate), mu, sd)
    ),
    "skew_double_exponential": Family(
        "mu:real sigma tau:probability", None, _build_skew_double_exponential
    ),
    "von_mises": Family("mu:real kappa", None, lambda s, mu, kappa: s.vonmises(kappa, mu)),
    "lognormal": Family("mu:real sigma", 0, lambda s, mu, sd: s.lognorm(sd, scale=np.exp(mu))),
    "chi_square": Family("nu", 0, lambda s, nu: s.chi2(nu)),
    "inv_chi_square": Family("nu", 0, lambda s, nu: s.invgamma(nu / 2, scale=0.5)),
    "scaled_inv_chi_square": Family(
        "nu sigma", 0, lambda s, nu, sigma: s.invgamma(nu / 2, scale=nu * sigma**2 / 2)
    ),
    "exponential": Family("beta", 0, lambda s, beta: s.expon(scale=1 / beta)),
    "gamma": Family("alpha beta", 0, lambda s, alpha, beta: s.gamma(alpha, scale=1 / beta)),
    "inv_gamma": Family("alpha beta", 0, lambda s, alpha, beta: s.invgamma(alpha, scale=beta)),
    "weibull": Family("alpha sigma", 0, lambda s, alpha, b: s.weibull_min(alpha, scale=b)),
    "frechet": Family("alpha sigma", 0, lambda s, alpha, b: s.invweibull(alpha, scale=b)),
    "rayleigh": Family("sigma", 0, lambda s, sigma: s.rayleigh(scale=sigma)),
    "loglogistic": Family("alpha beta", 0, lambda s, a, b: s.fisk(b, scale=a), has_cdf=False),
    "pareto": Family("y_min alpha", "y_min", lambda s, y_min, a: s.pareto(a, scale=y_min)),
    "pareto_type_2": Family("mu:real lambda alpha", "mu", lambda s, mu, b, a: s.lomax(a, mu, b)),
    "beta": Family("alpha beta", 0, lambda s, alpha, beta: s.beta(alpha, beta), 1),
    "beta_proportion": Family(
        "mu:probability kappa", 0, lambda s, mu, kappa: s.beta(mu * kappa, (1 - mu) * kappa), 1
    ),
    "uniform": Family("alpha:real beta:real", "alpha", lambda s, a, b: s.uniform(a, b - a), "beta"),
    "bernoulli": Family("theta:probability", 0, upper=1),
    "bernoulli_logit": Family("alpha:real", 0, upper=1, has_cdf=False),
    "binomial": Family("N:int theta:probability", 0, upper="N"),
    "binomial_logit": Family("N:int alpha:real", 0, upper="N"),  # lowered to binomial
    "beta_binomial": Family("N:int alpha beta", 0, upper="N"),
    "hypergeometric": Family("N:int a:int b:int", 0, upper="N", has_cdf=False),
    "discrete_range": Family("l:int u:int", "l", upper="u"),
    "poisson": Family("lambda", 0),
    "poisson_log": Family("alpha:real", 0, has_cdf=False),
    "neg_binomial": Family("alpha beta", 0),
    "neg_binomial_2": Family("mu phi", 0),
    "neg_binomial_2_log": Family("eta:real phi", 0, has_cdf=False),
    "beta_neg_binomial": Family("r alpha beta", 0),
    "yule_simon": Family("alpha", 1),
    "categorical": Family("theta:vector", 1, has_cdf=False),
    "categorical_logit": Family("beta:vector", 1, has_cdf=False),
    "ordered_logistic": Family("eta:real c:vector", 1, has_cdf=False),
    "ordered_probit": Family("eta:real c:vector", 1, has_cdf=False),
}

# The open interval that an argument of each kind lies in.
ARGUMENT_RANGES: dict[ArgumentKind, tuple[float, float]] = {
    "positive": (0, math.inf),
    "probability": (0, 1),
}
