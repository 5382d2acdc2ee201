"""The plots of `report`, `regimens`, `compare` and `calibrate`, each as a function."""

from stangen.analysis.checks.fit_diagnostics import FitDiagnostics as Review
from stangen.reporting.plots.comparison import forest, traces_across
from stangen.reporting.plots.covariates import effect_pairs, effects
from stangen.reporting.plots.forests import covariate_forest, exposure_forest
from stangen.reporting.plots.goodness_of_fit import goodness_of_fit, vpc
from stangen.reporting.plots.profiles import new_profiles, profiles
from stangen.reporting.plots.regimens import regimen_attainment, regimen_curves, regimen_exposure
from stangen.reporting.plots.residuals import residual_covariates, residual_distribution, residuals
from stangen.reporting.plots.sampler import priors, rank_ecdf, traces

__all__ = [
    "Review",
    "covariate_forest",
    "effect_pairs",
    "effects",
    "exposure_forest",
    "forest",
    "goodness_of_fit",
    "new_profiles",
    "priors",
    "profiles",
    "rank_ecdf",
    "regimen_attainment",
    "regimen_curves",
    "regimen_exposure",
    "residual_covariates",
    "residual_distribution",
    "residuals",
    "traces",
    "traces_across",
    "vpc",
]
