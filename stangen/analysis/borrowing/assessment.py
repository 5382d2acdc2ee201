"""How much a fit borrowed from its joint prior, and whether its data conflict with that prior."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from stangen.fits.storage import Fit
from stangen.model.joint_prior import BORROWED_WEIGHT, JointPrior

CONFLICT_LEVEL = 0.01  # two-sided, over all borrowed quantities together
_MIN_WEIGHT = 0.05  # below it, too few draws describe the posterior under the borrowed part
_MIN_VARIANCE_REDUCTION = 0.1  # a smaller one is within Monte Carlo error


@dataclass(frozen=True, eq=False)
class Borrowing:
    prior: JointPrior
    posterior_weight: float
    # By quantity. `subjects`: the prior's worth in subjects of this study; inf if they add too
    # little to measure. `conflict`: the data's deviation from the prior, in standard errors.
    table: pd.DataFrame

    @property
    def subjects(self) -> float:
        return float(self.table["subjects"].median())

    @property
    def conflicts(self) -> list[str]:
        limit = -ndtri(CONFLICT_LEVEL / (2 * len(self.table)))
        return list(self.table.index[self.table["conflict"].abs() > limit])


def get_posterior_weight(fit: Fit) -> float:
    assert fit.model.joint_prior is not None
    return float(fit.summary["mean"][BORROWED_WEIGHT]) if fit.model.joint_prior.is_robust else 1.0


def assess_borrowing(fit: Fit) -> Borrowing | None:
    """Compare the prior's and the posterior's moments on the scale where the prior is normal."""
    if (prior := fit.model.joint_prior) is None or fit.metadata.prior_only:
        return None
    draws, weight = fit.get_population_draws(), get_posterior_weight(fit)
    scores, _ = prior.transform.compute_scores(prior.system.unconstrain_values(draws)[0])
    prior_mean, prior_variance = prior.mixture.compute_moments()
    borrowed = draws[BORROWED_WEIGHT] if prior.is_robust else np.ones(len(scores))

    def compute_moments(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = np.average(scores, axis=0, weights=weights)
        return mean, np.average((scores - mean) ** 2, axis=0, weights=weights)

    subjects = np.zeros(len(prior.names))
    if weight >= _MIN_WEIGHT:
        mean, variance = compute_moments(borrowed)
        reduction = 1 - variance / prior_variance
        subject_count = len(np.unique(fit.records.subject[fit.records.observed]))
        # Precisions add, so this is the prior's precision over that from the data.
        ratio = (1 - reduction) / np.maximum(reduction, _MIN_VARIANCE_REDUCTION)
        subjects = np.where(
            reduction < _MIN_VARIANCE_REDUCTION, np.inf, weight * subject_count * ratio
        )
        # Over data drawn from the prior, the posterior mean has the variance that the data remove.
        shift_variance = prior_variance * np.maximum(reduction, _MIN_VARIANCE_REDUCTION)
    if weight < 0.5:
        mean, variance = compute_moments(1 - borrowed)
        shift_variance = prior_variance + variance
    columns = {"subjects": subjects, "conflict": (mean - prior_mean) / np.sqrt(shift_variance)}
    return Borrowing(prior, weight, pd.DataFrame(columns, index=prior.names))


def tabulate_borrowing(fits: Mapping[str, Fit]) -> pd.DataFrame:
    """Return a row for each fit that has a joint prior, in order of increasing borrowing."""
    rows = {
        label: (item.prior.weight, item.prior.power, item.posterior_weight, item.subjects)
        for label, fit in fits.items()
        if (item := assess_borrowing(fit))
    }
    columns = ["weight", "power", "posterior_weight", "subjects"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).sort_values(columns[:2])
